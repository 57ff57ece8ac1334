"""Reads again what is being watched, whenever the ledger says that it has changed.

All the watchers of an app in one process share two threads and their connections: one listens,
and one reads. Both end soon after the last watcher has left.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import redis

from .._ledger.connection import TIMEOUT, LedgerUnavailable
from .._ledger.counting import Counts
from .._ledger.ledger import batches
from .._ledger.records import Send
from .._ledger.status import Status, status_of
from .._scopes import clock
from .._scopes.lineage import TAG_LENGTH, tag_of
from . import calls, jobs
from .backlog import PAUSE
from .queue import Queue

logger = logging.getLogger("budgeted_tasks")

#: Takes what `status` would give, or raise. It must not block.
Listener = Callable[[Status | Exception | None], object]

#: The least time between two reads, which is all that a busy job costs.
_GAP = 0.02
#: How often a quiet thing is read all the same, in case a push was lost.
_REFRESH = 30.0
#: How long a read asks for the next change to be pushed.
_MARK = 3 * _REFRESH
#: How long the ledger may be down before watchers are told, and how long idle threads stay.
_PATIENCE = _LINGER = 5.0


@dataclass
class _Watched:
    id: str
    listeners: set[Listener] = field(default_factory=set)
    #: Those that were there when the last read began. To a newer one, that may be out of date.
    served: set[Listener] = field(default_factory=set)
    #: The tags of the scopes whose cancel or extension would change it.
    scopes: frozenset[str] = frozenset()
    #: When to read it next, on the real clock.
    due: float = -math.inf
    #: Since when the result backend has been asked about its ending.
    unsure_since: float = math.inf
    #: Since when it could not be read. On a Cluster, others may be read all the while.
    failing_since: float = math.inf


class Changes:
    def __init__(self, queue: Callable[[], Queue]) -> None:
        self._queue = queue
        #: Guards the two fields below, and is notified when something falls due.
        self._lock = threading.Condition()
        self._watched: dict[str, _Watched] = {}
        #: Set when the present threads should end; `None` if there are none.
        self._over: threading.Event | None = None

    def add(self, id: str, listener: Listener) -> None:
        """The listener is called soon, and then after each change."""
        with self._lock:
            if self._over is None:
                over = threading.Event()
                for job in (self._listen, self._read):
                    name = f"budget_watch{job.__name__}"
                    threading.Thread(target=job, args=(over,), name=name, daemon=True).start()
                self._over = over
            self._watched.setdefault(tag_of(id), _Watched(id)).listeners.add(listener)
            self._touch([tag_of(id)])

    def remove(self, id: str, listener: Listener) -> None:
        with self._lock:
            if watched := self._watched.get(tag := tag_of(id)):
                watched.listeners.discard(listener)
                if not watched.listeners:
                    del self._watched[tag]

    def _touch(self, tags: Iterable[str]) -> None:
        for watched in filter(None, map(self._watched.get, tags)):
            watched.due = -math.inf
            self._lock.notify()

    def _hear(self, push: str | None) -> None:
        """`None` if any push may have been missed."""
        with self._lock:
            if push is None:
                self._touch(list(self._watched))
            elif push.startswith("scopes "):
                scopes, watched = push.split()[1:], list(self._watched.items())
                self._touch(tag for tag, each in watched if not each.scopes.isdisjoint(scopes))
                self._touch(scopes)
            else:
                self._touch([push])

    def _listen(self, over: threading.Event) -> None:
        failure = ""
        while not over.is_set():
            try:
                connection = self._queue().ledger.connection
                with connection.client_of(0).pubsub() as pubsub:
                    pubsub.subscribe(connection.channel + "changes")
                    while not over.is_set():
                        if message := pubsub.get_message(timeout=TIMEOUT / 2):
                            # redis-py subscribes again by itself after a reconnect.
                            is_push, failure = message["type"] == "message", ""
                            self._hear(message["data"].decode() if is_push else None)
            except (redis.RedisError, OSError) as error:
                if self._watched and str(error) != failure:
                    logger.warning("Watchers poll until they can subscribe again: %s", error)
                failure = str(error)
                self._hear(None)
                over.wait(2 * PAUSE)

    def _read(self, over: threading.Event) -> None:
        while due := self._next(over):
            try:
                for batch in batches(list(due), 100):
                    found = {each.tag: each for each in self._queue().ledger.read(batch, _MARK)}
                    for tag in batch:
                        self._show(due[tag], found.get(tag))
                        due.pop(tag).failing_since = math.inf
            except Exception as error:
                for watched in due.values():
                    watched.failing_since = min(watched.failing_since, time.monotonic())
                    may_pass = time.monotonic() < watched.failing_since + _PATIENCE
                    self._again(watched, PAUSE)
                    if not (may_pass and isinstance(error, LedgerUnavailable)):
                        self._tell(watched, error)
            time.sleep(_GAP)

    def _show(self, watched: _Watched, found: Send | Counts | None) -> None:
        status = None
        if isinstance(found, Counts):
            status = jobs.status(self._queue(), watched.id, found)
            if found.tally.unsent:
                self._queue().tidy()
        elif found:
            starts = range(1, len(found.scopes), 1 + TAG_LENGTH)
            watched.scopes = frozenset(found.scopes[at : at + TAG_LENGTH] for at in starts)
            if not (status := self._status_of(watched, found)):
                return self._again(watched, _GAP)
        self._again(watched, self._quiet_for(found))
        self._tell(watched, status)

    def _status_of(self, watched: _Watched, send: Send) -> Status | None:
        """As for `status`, the result backend has a say in an ending that is not settled."""
        if not (send.abandoned or send.phase == "settling"):
            watched.unsure_since = math.inf
            return status_of(send)
        queue, now = self._queue(), time.monotonic()
        watched.unsure_since = min(watched.unsure_since, now)
        status = calls.agreed_status(queue, send, now - watched.unsure_since)
        queue.tidy()
        return status

    def _next(self, over: threading.Event) -> dict[str, _Watched]:
        """Wait for some tags to fall due. With none, the threads' work is over."""
        with self._lock:
            while self._watched or self._lock.wait(_LINGER) or self._watched:
                now = time.monotonic()
                if due := {tag: w for tag, w in list(self._watched.items()) if w.due <= now}:
                    for watched in due.values():  # Now, so that a push during the read counts.
                        watched.due, watched.served = math.inf, set(watched.listeners)
                    return due
                soonest = min((each.due for each in list(self._watched.values())), default=now)
                self._lock.wait(min(soonest - now, _LINGER))
            self._over = None
            over.set()
            return {}

    def _again(self, watched: _Watched, seconds: float) -> None:
        with self._lock:
            watched.due = min(watched.due, time.monotonic() + seconds)

    def _tell(self, watched: _Watched, found: Status | Exception | None) -> None:
        with self._lock:
            listeners = watched.served & watched.listeners
        for listener in listeners:
            listener(found)

    def _quiet_for(self, found: Send | Counts | None) -> float:
        """How long until time alone may change a status, which no script would announce."""
        now, times = clock.unix(), []
        if isinstance(found, Send) and found.phase in ("running", "orphaned"):
            # If its worker dies and no other is left, nobody writes that down.
            times = [min(found.deadline, found.own) / 1000, now + self._queue().ledger.lease]
        elif isinstance(found, Counts) and found.job and found.job.lease:
            times = [found.job.lease / 1000]
        return min([_REFRESH, *(time - now + _GAP for time in times if time + _GAP > now)])
