"""Stores cancels, and makes Celery's own revoke commands store them too."""

import getpass
import logging
import signal as signals
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from celery import platforms
from celery.app.control import Control
from celery.utils.functional import maybe_list
from celery.worker.control import Panel

from .._ledger.ledger import LedgerUnavailable, batches
from .._scopes.lineage import tag_of
from . import messages
from .binding import Binding, installed
from .settling import release_early

logger = logging.getLogger("budgeted_tasks")

#: In a revoke command's arguments: its sender has stored the cancel, and these ids are ours.
_STORED = "budgeted"
_COMMANDS = ("revoke", "terminate", "revoke_by_stamped_headers")


def whoami() -> str:
    user = "unknown"
    with suppress(KeyError, OSError):  # A container's user id may have no name.
        user = getpass.getuser()
    return f"{user}@{socket.gethostname()}"


def store(binding: Binding, tags: Iterable[str], *, release: bool = True, **flag: Any) -> set[str]:
    """Store a cancel for each tag. Returns those whose task the ledger answers for."""
    ours: set[str] = set()
    for batch in batches(tags):
        reply = binding.ledger.run("cancel", tags=batch, **{"by": whoami(), **flag})
        ours.update(reply.get("ours", ()))
        for record in reply.get("decided", ()) if release else ():
            release_early(binding, record)
    return ours


def _store_command(
    binding: Binding, command: str, arguments: dict[str, Any], **how: Any
) -> list[str]:
    """Store what a revoke command asks for. Returns the ids that Celery must leave alone."""
    force = command == "terminate" or bool(arguments.get("terminate"))
    kill = force and platforms.signals.signum(arguments.get("signal") or "TERM") == signals.SIGKILL
    ids = [str(id) for id in maybe_list(arguments.get("task_id")) or ()]
    stamps = arguments.get("headers") or {}
    if isinstance(stamps, list | tuple):  # From the command line.
        stamps = dict(stamp.split("=", 1) for stamp in stamps)
    tags = [
        messages.stamp_tag(name, value) for name, all in stamps.items() for value in maybe_list(all)
    ]
    ours = store(
        binding,
        [*tags, *map(tag_of, ids)],
        reason="terminated" if force else "revoked",
        force=force or None,
        kill=kill or None,
        **how,
    )
    return [id for id in ids if tag_of(id) in ours]


class StoringControl(Control):
    """In a process that has called `install`, a revoke needs no worker to be listening."""

    def broadcast(self, command: str, arguments: Any = None, *args: Any, **kwargs: Any) -> Any:
        binding = installed(self.app)
        if command in _COMMANDS and arguments and binding and binding.server:
            try:
                arguments = {**arguments, _STORED: _store_command(binding, command, arguments)}
            except LedgerUnavailable as error:
                logger.warning("The revoke is left to the workers that hear it. %s", error)
        return super().broadcast(command, arguments, *args, **kwargs)


def _hearing(command: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def heard(state: Any, **arguments: Any) -> Any:
        binding, ours = installed(state.app), arguments.pop(_STORED, None)
        if binding is None:
            return stock(state, **arguments)
        ids = maybe_list(arguments.get("task_id")) or ()
        if ours is None:
            # Not released from here: this thread serves the whole worker.
            keep = partial(
                _store_command,
                binding,
                command,
                dict(arguments),
                release=False,
                by="remote control",
            )
            try:
                ours = keep()
            except LedgerUnavailable:
                binding.presence.later(keep)
                ours = [
                    id
                    for id in ids
                    if any(hold.tag == tag_of(id) for hold in tuple(binding.presence.holds))
                ]
        if not ours:
            return stock(state, **arguments)
        # Celery would store REVOKED at once, even for a task that is running on another worker.
        others = set(ids) - set(ours)
        reply = stock(state, **{**arguments, "task_id": list(others)}) if others else None
        return reply or {"ok": f"cancel requested for {', '.join(ours)}"}

    heard.stores_cancels = True  # type: ignore[attr-defined]
    return heard


def hear_revokes() -> None:
    for command in _COMMANDS:
        if not hasattr(Panel.data[command], "stores_cancels"):
            Panel.data[command] = _hearing(command, Panel.data[command])
