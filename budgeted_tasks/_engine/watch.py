"""What a worker's main process knows and does about one attempt in its pool."""

import logging
import math
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from .._ledger.records import Cancel, Death, Ending, Json, News
from .._scopes import clock
from .._scopes.critical import takes_a_lock
from .._scopes.lineage import tag_of
from .._scopes.values import span
from .._scopes.watchdog import Alarm
from .endings import MAX_DEATHS
from .lease import Lease

if TYPE_CHECKING:
    from .presence import Presence

logger = logging.getLogger("budgeted_tasks")

#: Time for a process that is being killed to be gone, so that it stores no result after all.
DYING = 0.2


class Watch:
    """It passes news on, kills the attempt's process at the ladder's last rung, and tells the
    ledger what that process cannot. Its owner keeps it alive: the presence has a weak reference."""

    #: The pool process, and how to kill it. Set when the pool has accepted the task.
    pid: int | None = None
    kill: Callable[[], object] | None = None
    #: Called when the ledger has the attempt's start.
    on_start: Callable[[], object] | None = None

    #: What the attempt has said of itself.
    started = returned = False
    #: Why it could not start, if it must wait for the ledger.
    waits: str | None = None
    #: Its latest report that the ledger lacks, and whether that should not wait for a heartbeat.
    report: str | None = None
    urgent = False
    #: The ending for which its process was killed, or signalled.
    ending: Ending | None = None

    closed = False
    #: Whether an extension came too late for the attempt, which had begun to stop.
    _stays = False
    _own = _shared = _forced = _armed_for = math.inf
    _grace = _signalled = 0.0
    _alarm: Alarm | None = None
    _heard = News()

    def __init__(
        self, presence: "Presence", attempt: str, name: str, id: str, lease: Callable[[], Lease]
    ) -> None:
        self._presence, self.attempt, self._make_lease = presence, attempt, lease
        self._id, self._name = id, f"{name}[{id}]"
        #: Guards `closed`. The pool hands a process its next task only after `close`.
        self._lock = threading.RLock()
        presence.watches[attempt] = self

    @cached_property
    def lease(self) -> Lease:
        """Made only for an attempt that lasts."""
        return self._make_lease()

    @property
    def tag(self) -> str:
        return tag_of(self._id)

    @property
    def is_running(self) -> bool:
        return self.started and not (self.returned or self.closed)

    def catch_up(self) -> None:
        self._presence.lines.collect(self.pid)

    @takes_a_lock
    def close(self) -> None:
        with self._lock:
            self.closed = True
        if self._alarm:
            self._alarm.cancel(wait=False)
        self.on_start = self.kill = self._alarm = None

    def note(self, kind: str, *details: Any) -> None:
        if kind == "started":
            self._own, self._shared, self._grace = details
            self.started = True
            if self.on_start:
                self.on_start()
        elif kind == "stays":
            self._own, self._shared = details
            self._stays, self._armed_for = True, math.inf
        elif kind == "returned":
            self.returned = True
        elif kind == "report":
            self.report, self.urgent = details[0], self.urgent or details[1]
        elif kind == "waits":
            self.waits = details[0]
        elif kind == "died":
            self.died(Death(Ending("unknown")))
        elif kind == "unrecorded":
            self.returned = True
            self._presence.queue.backlog.later(partial(self._finish, self.lease, *details))
        elif kind == "settled":
            self._presence.queue.backlog.later(partial(self._settled, *details))

    def _settled(self, rows: list[Json]) -> None:
        """It keeps the watch alive, as `_finish` does."""
        self._presence.queue.ledger.settled_as_json(self._presence.id, rows)

    def _finish(self, lease: Lease, ending: Json, at: int, report: str | None) -> None:
        """While this call waits, it keeps the watch alive, and so the row from seeming a stray."""
        lease.leave_arguments()
        lease.finish(ending, at, report, with_message=True)  # A reaper will call its hooks.

    def hear(self, news: News) -> None:
        """Take in a push, or this attempt's part of a heartbeat's reply."""
        heard = self._heard
        self._heard = news = news.latest_deadlines(heard)._replace(
            cancel=news.cancel or heard.cancel,
            superseded=news.superseded or heard.superseded,
            drain=news.drain or heard.drain,
        )
        if news != heard and not self.closed:
            if self.kill and news.cancel and news.cancel.signal == signal.SIGKILL:
                news = news._replace(cancel=None)  # As on stock Celery, it must not clean up.
            self._presence.lines.send(self.attempt, self.pid, news)
            self.catch_up()
            self.arm()

    @takes_a_lock
    def arm(self) -> None:
        """Set the last rung. Call it once the attempt has lasted a moment, and again at will."""
        with self._lock:
            if not (self.kill and self.is_running):
                return
            if self._heard.cancel:
                self._obey(self._heard.cancel)
            if (due := self._due()) < self._armed_for:
                self._armed_for, self._alarm = due, self._alarm or Alarm(self._last_rung, self._due)
                self._alarm.set(due)

    def _deadlines(self) -> tuple[float, float]:
        """Its own and the shared one. A process that holds its GIL has heard of no extension."""
        moved = News() if self._stays else self._heard
        return max(self._own, (moved.own or 0) / 1000), max(
            self._shared, (moved.deadline or 0) / 1000
        )

    def _due(self) -> float:
        return min(min(self._deadlines()) + 2 * self._grace - clock.epoch, self._forced)

    def _obey(self, cancel: Cancel) -> None:
        if cancel.ladder:
            wait = 0 if cancel.signal == signal.SIGKILL else 2 * self._grace
            if clock.now() + wait < self._forced:  # The alarm may have been put off.
                self._forced, self._armed_for = clock.now() + wait, math.inf
        is_own = cancel.signal not in (signal.SIGTERM, signal.SIGKILL)
        if self.pid and cancel.signal and is_own and cancel.signalled > self._signalled:
            self._signalled = cancel.signalled
            self.ending = Ending("cancelled", cancel.reason, forced=True)  # If it dies of it.
            with suppress(ProcessLookupError):
                os.kill(self.pid, cancel.signal)

    def _last_rung(self) -> None:
        """What follows the body is spared: it may be waiting for Redis, to store the result."""
        self.catch_up()
        with self._lock:
            if not (self.kill and self.is_running):
                return
            own, shared = self._deadlines()
            whose = "its own budget" if own < shared else "the shared deadline"
            reason = (
                f"{self._name} ran out of {whose}, and was killed {span(2 * self._grace)} later"
            )
            logger.error("%s did not stop, so its process is killed", self._name)
            self.ending = Ending("timed_out", reason, forced=True)
            self._presence.killed_at = clock.now()
            self.kill()
        self.died(Death(self.ending), dying=True)  # The pool may take seconds to notice.

    def died(self, death: Death, *, dying: bool = False) -> None:
        queue = self._presence.queue
        queue.backlog.insist(partial(self._died, self.lease, death, DYING if dying else 0))

    def _died(self, lease: Lease, death: Death, delay: float) -> None:
        if self.report or (self.started and not self.returned):
            lease.check(self.report)  # It also gives the attempt a row, if Redis has lost that.
        if self.started:  # Otherwise the broker still has the message.
            lease.leave_arguments()
        lease.ledger.died(lease.ticket, death, delay=delay, most=MAX_DEATHS)
