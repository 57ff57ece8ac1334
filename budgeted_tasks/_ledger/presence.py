"""A process's presence in the ledger: it renews leases, hears pushes and catches up on calls."""

import json
import logging
import math
import os
import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

import redis

from .._scopes import clock
from .ledger import TIMEOUT, Ledger, LedgerUnavailable, Record, batches, present

logger = logging.getLogger("budgeted_tasks")

#: How soon a changed report is written, and how soon a failed call is tried again.
PAUSE = 0.25


class Hold:
    """A record that this process has leased, or watches. As it is, it holds an ending that is
    being settled; attempts and the ladder extend it."""

    attempt: str | None = None
    #: Set when there is something to write before the next heartbeat.
    dirty = False

    def __init__(self, tag: str) -> None:
        self.tag = tag
        #: When the ledger last confirmed the hold. Never, while its start is under way.
        self.renewed = clock.now()

    def concerns(self, tag: str) -> bool:
        """Whether a cancel of that tag should be pushed to this hold."""
        return False

    def beat(self) -> Record:
        """Its entry in a heartbeat."""
        return present(tag=self.tag, attempt=self.attempt)

    def hear(self, news: Record) -> None:
        """Take in a push, or its part of a heartbeat's reply. Called from another thread."""


class Presence:
    """One for each process and ledger, made after any fork. Its subscription is the connection
    by which others tell a stalled process from a dead one."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.id = secrets.token_urlsafe(9)
        self.pid = os.getpid()
        self.holds: set[Hold] = set()
        self.listening = threading.Event()
        self._backlog: deque[Callable[[], object]] = deque()
        self._wakes: queue.SimpleQueue[float] = queue.SimpleQueue()  # Safe in a signal handler.
        self._pubsub = ledger.client.pubsub()
        self._closed = False
        os.register_at_fork(after_in_child=self._disown)
        for job in (self._listen, self._pulse):
            threading.Thread(target=job, name=f"budget{job.__name__}", daemon=True).start()
        self.listening.wait(TIMEOUT / 4)

    def _disown(self) -> None:
        # A forked child that kept the socket open would make a dead parent look stalled.
        if self._pubsub.connection is not None:
            self._pubsub.connection.disconnect()

    def close(self) -> None:
        """Give the backlog a last chance, and stop."""
        with suppress(LedgerUnavailable):
            self._catch_up()
        self._closed = True
        self.wake()

    def wake(self, delay: float = 0.0) -> None:
        """Have a heartbeat within `delay`."""
        self._wakes.put(clock.now() + delay)

    def insist(self, call: Callable[[], object]) -> None:
        """Make a ledger call now, or else as soon as the ledger is back."""
        try:
            call()
        except LedgerUnavailable:
            self.later(call)

    def later(self, call: Callable[[], object]) -> None:
        self._backlog.append(call)
        self.wake(PAUSE)

    def renew(self, holds: Iterable[Hold]) -> None:
        for batch in batches(holds):
            sent = clock.now()
            reply = self.ledger.run("beat", owner=self.id, holds=[hold.beat() for hold in batch])
            if not reply["heard"]:
                self.listening.clear()  # A failover has left the subscription on the old server.
            for hold, news in zip(batch, reply["news"], strict=True):
                hold.renewed = sent
                if hold in self.holds:
                    hold.hear(news or {})

    def _catch_up(self) -> None:
        while self._backlog:
            call = self._backlog.popleft()
            try:
                call()
            except LedgerUnavailable:
                self._backlog.append(call)
                raise

    def _pulse(self) -> None:
        interval = self.ledger.lease / 4
        due, everything = clock.now() + interval, False
        while not self._closed:
            with suppress(queue.Empty):
                asked = self._wakes.get(timeout=max(0.0, due - clock.now()))
                everything |= asked <= clock.now()
                due = min(due, asked)
                if due > clock.now():
                    continue
            now = clock.now()
            due = now + interval / 2
            stale = now if everything else now - interval / 2
            try:
                self.renew(
                    hold
                    for hold in tuple(self.holds)
                    if hold.renewed <= stale or (hold.dirty and hold.renewed != math.inf)
                )
                everything = False
                self._catch_up()  # Second, so that a call that keeps failing costs no lease.
            except LedgerUnavailable:
                due = clock.now() + PAUSE
            except Exception:
                logger.exception("A heartbeat failed")

    def _listen(self) -> None:
        channels = (self.ledger.channel + self.id, self.ledger.channel + "all")
        again = False
        while not self._closed:
            try:
                self._pubsub.subscribe(*channels)
                if self._pubsub.get_message(timeout=TIMEOUT):
                    self.listening.set()
                    if again:
                        self.wake()  # Ask for what was pushed in the meantime.
                while self.listening.is_set() and not self._closed:
                    message = self._pubsub.get_message(timeout=1.0)
                    if message and message["type"] == "message" and message["data"]:
                        self._deliver(json.loads(message["data"]))
            except (redis.RedisError, OSError):
                self.listening.clear()
                time.sleep(PAUSE)
            except Exception:
                logger.exception("A push could not be read")
            again = True
            self._pubsub.reset()

    def _deliver(self, push: Record) -> None:
        if not push:
            self.wake()
            return
        for hold in tuple(self.holds):
            if hold.concerns(push["tag"]):
                hold.hear(push)
