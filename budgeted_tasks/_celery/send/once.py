"""A step can run twice, and then sends the chord after it twice. The ledger runs each budgeted
member once, so the chord must have one count, and each plain member must be sent only once too."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..._engine import logs
from ..._ledger.connection import LedgerUnavailable
from ..._ledger.records import is_named
from ..._scopes.lineage import tag_of
from ..binding import Binding
from . import inheritance, messages

logger = logging.getLogger("budgeted_tasks")

#: How soon a sender looks again at a part that another is busy with.
_PAUSE = 0.02


class Once:
    """For one call that sends a group or a chord."""

    def __init__(self, binding: Binding, sender: str) -> None:
        self._binding, self._sender = binding, sender
        #: By group, the tag under which the ledger notes its parts.
        self._tags: dict[str | None, str] = {}
        #: The tag of the chain that the step before them is in.
        self._chain = ""

    def do(self, group: str | None, part: str, action: Callable[[], Any]) -> Any:
        """Do a part of sending a chord, unless another run of the step before it has."""
        tag = self._tags.get(group) or self._tag_for(group)
        if tag is None:
            return action()
        self._tags[group], ledger = tag, self._binding.ledger
        with suppress(LedgerUnavailable):  # Better twice than never.
            while ledger.connection.answers():
                turn = ledger.once(tag, part, self._sender, self._chain)
                if turn == "done":
                    logger.info(
                        "Group %a is being sent again, and its part %a is left out", group, part
                    )
                    return None
                if turn == "mine":
                    break
                logs.waiting("A chord waits for its other sender", f"Its group is {group}")
                time.sleep(_PAUSE)
        result = action()
        self._binding.soon(partial(ledger.once, tag, part, self._sender, self._chain, done=True))
        return result

    def finish(self, group: str | None) -> None:
        """All parts are done, so one note can stand for them."""
        if tag := self._tags.pop(group, None):
            once = self._binding.ledger.once
            self._binding.soon(partial(once, tag, None, self._sender, self._chain, done=True))

    def _tag_for(self, group: str | None) -> str | None:
        """A new send of the workflow, a resume, or another task that links to the chord may use
        the same group again."""
        if not (self._binding.server and inheritance.must_be_sent_once(self._binding.app, group)):
            return None
        request = messages.request_here()
        sent = messages.lenient_header_of(vars(request))
        self._chain = messages.lineage_of(vars(request)).levels[-1][-1].tag
        linker = request.id if inheritance.is_linked(request, group) else ""
        name = f"{sent.send} {sent.lineage.since} {linker} {group}"
        return tag_of(name) if is_named(sent.send) else None
