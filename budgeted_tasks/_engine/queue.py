"""What the engine needs of the task queue. `_celery/adapter.py` gives it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from .._ledger.ledger import Ledger
from .._ledger.records import Ending, Kind, Send
from .backlog import Backlog


class Stored(NamedTuple):
    """A final entry in the result backend."""

    ending: Ending
    result: Any
    #: When, in Unix seconds on the clock of the host that stored it. Not every backend can say.
    at: float | None = None

    def is_from_before(self, send: Send) -> bool:
        return self.at is not None and send.came_after(self.at)


class Witness(NamedTuple):
    """What a process has seen of an ending itself, and so need not read back."""

    message: Mapping[str, Any] | None = None
    error: BaseException | None = None


class Settlement(Protocol):
    """One ending on its way out."""

    send: Send

    @property
    def calls_the_app(self) -> bool:
        """Whether `finish` runs code of the app's, which may take any time."""

    @property
    def needs_a_worker(self) -> bool:
        """Whether even `release` depends on what only a worker is sure to know."""

    @property
    def wants_message(self) -> bool:
        """Whether `finish` should wait for large arguments that only the broker has."""

    def is_own_fallback(self, stored: Stored) -> bool:
        """Whether an earlier try at this settlement may have stored that."""

    def earlier_result(self) -> Stored | None:
        """What the result backend has for the task, from before this ending."""

    def release(self) -> None:
        """Give the ending to the task's callers and to the steps that wait on it. It may run any
        number of times, in any process."""

    def release_again(self) -> None:
        """The same, over what an attempt has stored that no longer had a say."""

    def finish(self) -> None:
        """Call error callbacks and hooks. It runs once, in the worker that holds the row."""


class Queue(Protocol):
    @property
    def ledger(self) -> Ledger: ...

    @property
    def backlog(self) -> Backlog: ...

    def tasks(self) -> Mapping[str, tuple[Kind, str]]:
        """By name, the kind and the traits of each task that this process knows."""

    def point_to_ledger(self) -> None:
        """Let senders know which ledger this worker uses."""

    def stored(self, name: str, id: str) -> Stored | None:
        """A task's entry in the result backend, if that is final and can be read back."""

    def stored_ending(self, name: str, id: str) -> Ending | None:
        """The same, for a caller who must go on when the backend is down."""

    def ending_since(self, name: str, id: str, since: int) -> Ending | None:
        """As `stored_ending`, but not one from before that time."""

    def forget(self, name: str, ids: Sequence[str]) -> None:
        """Clear the result backend of endings that no longer hold."""

    def drop_pushes(self, name: str, ids: Sequence[str]) -> None:
        """Drop the results that the backend has pushed to this process so far."""

    def resend(self, send: Send) -> None:
        """Send a kept message again."""

    def settlement(self, send: Send, witness: Witness) -> Settlement: ...

    def end_cancelled_branches(self, steps: Sequence[Send]) -> None:
        """End each cancelled link or group's member in what these steps answer for."""

    def restore_messages(self, worker: str) -> None:
        """Put the messages that a dead worker had not acknowledged back in their queues."""

    def tidy(self) -> None:
        """Close what hooks and the result backend may have left open in this thread."""
