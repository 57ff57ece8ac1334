"""A clock that moves only when it is told to."""

import math
import threading
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import Self
from unittest import mock

from .._scopes import clock, values, watchdog
from .._scopes.values import Duration


class FakeClock:
    """Inside its `with` block, budgets count this clock, and `bt.sleep` moves it without waiting.

    `time.time`, `time.sleep` and `datetime.now` stay real.
    """

    __module__ = "budgeted_tasks.testing"

    def __init__(self) -> None:
        self._now, self._epoch = clock.now(), clock.epoch
        self._lock = threading.Lock()
        #: One for each `with` block that is open: the fixture's, and the kit's inside it.
        self._exits: list[ExitStack] = []

    def __enter__(self) -> Self:
        self._exits.append(ExitStack())
        self._exits[-1].enter_context(
            mock.patch.multiple(clock, now=lambda: self._now, wait=self._wait, epoch=self._epoch)
        )
        return self

    def __exit__(self, *_error: object) -> None:
        self._exits.pop().close()

    def now(self) -> datetime:
        """The present, for a `deadline=` or an `eta=`."""
        return datetime.fromtimestamp(self._now + self._epoch, UTC)

    def advance(self, duration: Duration) -> None:
        """Let time pass. `on_stop` callbacks that become due are started."""
        seconds = values.seconds(duration, "duration")
        if seconds == math.inf:
            raise ValueError("duration must be finite, such as '1h'")
        self._reach(self._now + seconds)

    def _reach(self, moment: float) -> None:
        with self._lock:
            self._now = max(self._now, moment)
        watchdog.ring_due()

    def _wait(self, event: threading.Event, until: float) -> None:
        if until == math.inf:
            event.wait()  # Only another thread can end this.
        elif not event.is_set():
            self._reach(until)
