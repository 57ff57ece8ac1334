"""The ladder's last rung, which a worker's main process climbs for each attempt in its pool."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from .._ledger.ledger import LedgerUnavailable, Record
from .._ledger.presence import Hold
from .._scopes import clock
from .._scopes.values import span
from .._scopes.watchdog import Alarm
from . import messages
from .binding import Binding
from .endings import Ending
from .ladder import KILL_BODY
from .workflow import Message

logger = logging.getLogger("budgeted_tasks")


class Watch(Hold):
    """A worker's main process keeps one for each attempt in its pool, to kill the attempt's process
    at the last rung, and to ask a resumable one to stop at a shutdown."""

    #: Set for the whole process at a warm shutdown.
    draining = False

    def __init__(
        self,
        binding: Binding,
        tag: str,
        attempt: str,
        *,
        name: str,
        message: Callable[[], Message],
        shared: float,
        own: float,
        grace: float,
        kill: Callable[[], object] | None,
        pid: int,
    ) -> None:
        super().__init__(tag)
        self.binding, self.attempt = binding, attempt
        self._name, self._message, self._grace, self._kill = name, message, grace, kill
        self._shared, self._own, self._forced = shared, own, math.inf
        self._pid, self._alarm = pid, Alarm(self._ring)
        #: Guards `_closed`. The pool hands a process its next task only after `close`.
        self._lock = threading.Lock()
        self._closed = False
        #: The ending for which the process was killed.
        self.ending: Ending | None = None
        binding.presence.holds.add(self)
        self._arm()

    def concerns(self, tag: str) -> bool:
        message = self._message()
        return tag in messages.tags_around(message, messages.lineage_of(message))

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._alarm.cancel(wait=False)
        self.binding.presence.holds.discard(self)

    def _due(self) -> float:
        return min(min(self._shared, self._own) + 2 * self._grace - clock.epoch, self._forced)

    def _arm(self) -> None:
        if self._kill:
            self._alarm.set(self._due())

    def beat(self) -> Record:
        return {**super().beat(), "watch": True, "drain": Watch.draining}

    def hear(self, news: Record) -> None:
        due, flag = self._due(), news.get("flag", {})
        self._own = news.get("own", self._own * 1000) / 1000
        if "force" in flag and flag["force"] >= messages.lineage_of(self._message()).since:
            wait = 0 if flag.get("kill") else 2 * self._grace
            self._forced = min(self._forced, clock.now() + wait)
        if self._due() < due:
            self._arm()

    def _ring(self) -> None:
        assert self._kill is not None
        whose = "its own budget" if self._own < self._shared else "the shared deadline"
        reason = f"{self._name} ran out of {whose}, and was killed {span(2 * self._grace)} later"
        ending = Ending("timed_out", reason, forced=True)
        ledger = self.binding.ledger
        while not self._closed:
            if clock.now() < self._due():
                pass
            elif clock.now() < ledger.failed_at + ledger.lease / 2:
                # A body that has ended may be waiting for Redis, to store its result.
                with self._lock, suppress(ProcessLookupError):
                    if not self._closed:
                        self.ending = ending
                        os.kill(self._pid, KILL_BODY)
            elif self._is_running(ending):
                with self._lock:
                    if not self._closed:
                        logger.error("%s did not stop, so its process is killed", self._name)
                        self.ending = ending
                        self._kill()
                return
            time.sleep(0.25)

    def _is_running(self, ending: Ending) -> bool:
        """Hooks that run after the ending are spared, and so is a message that has not started."""
        ledger, asked = self.binding.ledger, clock.now()
        try:
            # A Redis that was frozen has kept the task waiting too, and fails no call in time.
            ledger.run("read")
            if clock.now() > asked + 0.25:
                ledger.failed_at = clock.now()
            if clock.now() < ledger.failed_at + ledger.lease / 2:
                return False
            reply = ledger.run("doom", tag=self.tag, attempt=self.attempt, ending=ending.fields())
        except LedgerUnavailable:
            return False
        return bool(reply["verdict"] == "doomed")
