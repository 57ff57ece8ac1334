"""On a result backend that cannot count a chord's members, a `chord_unlock` task polls them.

Celery sends that task before the members. We send it after them, so that it bears their send's
token and touches no other send of the body's id, and a chord that is refused has none.
"""

from collections.abc import Callable
from typing import Any

from ..binding import Binding
from . import messages, recording
from .canvas import Message


class Polls:
    """Those of one call that sends a group or a chord."""

    #: The token of the call's members, if any has a header.
    token = ""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._held: list[tuple[Any, Callable[[], object]]] = []
        self._member: tuple[Message, str] | None = None

    def hold(self, body: Any, send: Callable[[], object]) -> None:
        self._held.append((body, send))

    def note(self, member: Message, serializer: str, token: str) -> None:
        if self._held and messages.has_waiters(member):
            self._member, self.token = (member, serializer), token

    def send(self) -> None:
        while self._held:
            body, send = self._held.pop(0)
            if self._member and self._binding.server:  # The poll is a plain task, and can be lost.
                recording.expose_body(self._binding, body, *self._member, self.token)
            send()
