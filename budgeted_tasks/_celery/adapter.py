"""Celery as the engine sees it."""

import logging
from collections.abc import Mapping, Sequence

from .._engine.backlog import Backlog
from .._engine.queue import Stored, Witness
from .._ledger.ledger import Ledger
from .._ledger.records import Ending, Kind, Send
from . import signposts
from .binding import Binding
from .patches import backend, broker
from .results import stored
from .results.settlement import Settlement
from .send import branches, intercepting, kept, messages
from .worker import databases, hooks

logger = logging.getLogger("budgeted_tasks")


class CeleryQueue:
    """`_engine/queue.py` says what each method does."""

    def __init__(self, binding: Binding) -> None:
        self._binding, self._app = binding, binding.app

    @property
    def ledger(self) -> Ledger:
        return self._binding.ledger

    @property
    def backlog(self) -> Backlog:
        return self._binding.backlog

    def tasks(self) -> Mapping[str, tuple[Kind, str]]:
        return {
            name: (messages.kind_of(self._app, name) or "plain", messages.traits_of(task))
            for name, task in dict(self._app.tasks).items()
        }

    def point_to_ledger(self) -> None:
        signposts.put_up(self._binding)

    def stored(self, name: str, id: str) -> Stored | None:
        return stored.read(self._app, name, id)

    def stored_ending(self, name: str, id: str) -> Ending | None:
        return stored.ending(self._app, name, id)

    def ending_since(self, name: str, id: str, since: int) -> Ending | None:
        return stored.ending_since(self._app, name, id, since)

    def forget(self, name: str, ids: Sequence[str]) -> None:
        stored.forget(self._app, name, ids)

    def drop_pushes(self, name: str, ids: Sequence[str]) -> None:
        backend.drop_buffered(stored.backend_of(self._app, name), ids)

    def resend(self, send: Send) -> None:
        message, countdown = kept.recall(self._binding, send), None
        if send.attempt.survives and send.attempt.dead:
            message["retries"] = message.get("retries", 0) + 1
            countdown = getattr(self._app.tasks.get(send.name), "default_retry_delay", None)
        if send.started:
            message["expires"] = None  # It limits the wait for a first start, which is over.
        intercepting.send_again(self._binding, message, send, countdown=countdown)

    def settlement(self, send: Send, witness: Witness) -> Settlement:
        message = witness.message or kept.recall(self._binding, send)
        return Settlement(self._binding, send, message, witness.error)

    def end_cancelled_branches(self, steps: Sequence[Send]) -> None:
        branches.end_cancelled(self._binding, steps)

    def restore_messages(self, worker: str) -> None:
        # Other brokers do it themselves when the connection drops, or cannot be made to.
        with self._app.connection_for_read() as connection:
            if connection.transport.driver_type != "redis":
                return
            connection.ensure_connection(max_retries=0)  # The reaper asks again, and must not wait.
            if count := broker.restore_marked(connection.default_channel, worker):
                logger.warning("A dead worker's %d messages are back in their queues", count)

    def tidy(self) -> None:
        hooks.guarded(databases.close)
