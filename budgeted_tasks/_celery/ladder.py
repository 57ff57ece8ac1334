"""The ladder: the soft limit a grace after a deadline or a forced cancel, the hard limit after two.

Celery's own timers are fixed before a task starts, and cannot be moved for a forced cancel. So
they are left to the task's own limits, and the rungs here raise and kill as they do.
"""

import inspect
import math
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from billiard.pool import SIG_SOFT_TIMEOUT, soft_timeout_sighandler
from celery.exceptions import SoftTimeLimitExceeded

from .._scopes import clock
from .._scopes.scope import Run, Scope, Stopped
from .._scopes.values import span
from .._scopes.watchdog import Alarm
from . import endings, private, sender
from .endings import Ending

_NO_LADDER = "pool cannot interrupt a task, so it stops only at its next safe point"
#: Why a task may stay `stopping` on each pool that cannot climb the whole ladder.
SHORTCOMINGS = {
    "solo": f"The solo {_NO_LADDER}",
    "threads": f"The threads {_NO_LADDER}",
    "other": f"This {_NO_LADDER}",
    "gevent": "The gevent pool has no soft limit, and can end a task only when it yields",
}

#: The soft limit waits for calls into these to return. Cut short, a Redis call can leave its
#: reply for the next one, and a send can leave a record without a message.
_GUARDED = (
    "budgeted_tasks._ledger",
    "budgeted_tasks._celery.publishing",
    "budgeted_tasks._celery.recording",
    "budgeted_tasks._celery.settling",
    "budgeted_tasks._scopes.watchdog",
)
#: How often a safe point yields on gevent, so that a busy task hears cancels and keeps its lease.
_TURN = 0.02
#: How long a computing body may keep the GIL from the thread that hears a cancel or sends the soft
#: limit. That thread needs it two or three times, and Python's default is 5 ms.
_SWITCH = 0.001

#: Kills a pool's process only while a body runs in it, even one that holds the GIL: the kernel
#: decides, by whether the process ignores it.
KILL_BODY = signal.SIGVTALRM

_climbing: "InProcess | None" = None


class _Killed(BaseException):
    """The hard limit on gevent."""


class InProcess:
    """The rungs that a task's own process climbs."""

    def __init__(self, run: Run, pool: str) -> None:
        global _climbing
        self._run, self._pool, self._began = run, pool, clock.now()
        self._root: Scope | None = None
        self._hard: float | None = None
        self._forced_at = math.inf
        self._alarm = Alarm(self._kill_greenlet if pool == "gevent" else self._soft_limit)
        self._requeue: Alarm | None = None
        #: Guards `_closed`, so that no signal is sent once `close` has returned.
        self._lock = threading.Lock()
        self._closed = self._ours = self._softened = self._deferred = False
        #: Set if the hard limit ended the body.
        self.ending: Ending | None = None
        if pool == "prefork":
            if _climbing is None:  # Not at the process's start: billiard resets handlers after it.
                signal.signal(SIG_SOFT_TIMEOUT, _on_soft_signal)
                signal.signal(KILL_BODY, signal.SIG_IGN)
                sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH))
            _climbing, self._thread = self, threading.get_ident()

    def open(self, root: Scope, soft: float | None, hard: float | None) -> None:
        run, self._root, self._hard = self._run, root, hard
        own = min(soft or math.inf, hard or math.inf)
        run.cap = self._began + own
        if self._pool == "gevent":
            import gevent

            own, self._greenlet = hard or math.inf, gevent.getcurrent()
            run.probe, run.alert_at = self._yield, min(run.alert_at, clock.now() + _TURN)
        elif self._pool != "prefork":
            return
        if run.journal and own != math.inf:
            reason = "Its Celery time limit is near"
            self._requeue = Alarm(lambda: run.journal.requeue(reason, after_progress=True))
            self._requeue.set(self._began + own - min(run.grace, own / 3))
        self._arm()

    def force(self, kill: bool) -> None:
        """Start climbing now, or go to the last rung. Called from another thread."""
        if kill and self._pool == "gevent":  # On prefork, the main process kills.
            self._forced_at = -math.inf
        self._forced_at = min(self._forced_at, clock.now())
        if self._root is not None and self._pool in ("prefork", "gevent"):
            self._arm()

    def _arm(self) -> None:
        assert self._root is not None
        stop, grace = min(self._root.own, self._forced_at), self._run.grace
        hard = self._began + (self._hard or math.inf)
        if self._pool == "gevent":
            self._alarm.set(stop + 2 * grace)
        elif stop < hard:  # The soft limit comes before the task's own hard one, too.
            self._alarm.set(stop + grace if stop + grace < hard - 0.1 else (stop + hard) / 2)

    def run_body(self, body: Callable[[], Any]) -> Any:
        if self._pool == "prefork":
            signal.signal(KILL_BODY, signal.SIG_DFL)
            try:
                return _body(body)
            finally:
                signal.signal(KILL_BODY, signal.SIG_IGN)
        if self._pool != "gevent":
            return _body(body)
        import gevent

        try:
            return body()
        except _Killed:
            self.ending = endings.of_stop(self._stopped())._replace(forced=True)
        except gevent.Timeout as timeout:
            if timeout.seconds != self._hard:
                raise
            self.ending = own_hard_limit(self._run.name, timeout.seconds)

    def close(self) -> None:
        if not self._closed:
            with self._lock:
                self._closed = True
            self._stop_deferring()
            self._alarm.cancel(wait=False)
            if self._requeue:
                self._requeue.cancel(wait=False)

    def _stopped(self) -> Stopped:
        assert self._root is not None
        stop = self._run.stop
        if stop and stop.cause != "requeue" and stop.at <= self._root.own:
            return Stopped(stop.cause, stop.reason)
        return Stopped("deadline", self._root.ran_out())

    def _soft_limit(self) -> None:
        with self._lock:
            if not self._closed:
                self._ours = True
                signal.pthread_kill(self._thread, SIG_SOFT_TIMEOUT)

    def on_signal(self, frame: FrameType | None) -> None:
        if self._softened:
            return  # A second one would cut short the handler of the first.
        if not _may_interrupt(frame):
            # Sending the signal again would not do: a thread gets to send it just when this one
            # waits for Redis. A profile function hears of the very return that allows it.
            self._deferred = True
            sys.setprofile(self._on_call_or_return)
            return
        self._raise_soft()

    def _on_call_or_return(self, frame: FrameType, event: str, _argument: object) -> None:
        if frame.f_code.co_flags & inspect.CO_GENERATOR and event in ("call", "return"):
            return  # Raised as a generator resumes or yields, it would skip its `finally`.
        if _may_interrupt(frame.f_back if event == "return" else frame):
            self._raise_soft()

    def _raise_soft(self) -> None:
        assert self._root is not None
        self._stop_deferring()
        self._softened = clock.now() >= min(self._root.own, self._forced_at)
        if self._ours:
            self._root.interrupted = self._root.interrupted or self._stopped()
        raise SoftTimeLimitExceeded

    def _stop_deferring(self) -> None:
        if self._deferred:
            self._deferred = False
            sys.setprofile(None)

    def _yield(self) -> None:
        import gevent

        gevent.sleep(0.0001)  # A sleep of 0 lets no socket be read.
        if self._run.stop is None:
            self._run.alert_at = clock.now() + _TURN

    def _kill_greenlet(self) -> None:
        import gevent

        def throw() -> None:
            if not self._closed:
                self._greenlet.throw(_Killed)

        while not self._closed:
            gevent.get_hub().loop.run_callback(throw)
            gevent.sleep(0.1)


def _body(body: Callable[[], Any]) -> Any:
    """The soft limit is raised only in what this frame calls."""
    return body()


def _may_interrupt(frame: FrameType | None) -> bool:
    called = False
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_GUARDED):
        if frame.f_code is _body.__code__:
            return called
        frame, called = frame.f_back, True
    return False


def _on_soft_signal(signum: int, frame: FrameType | None) -> None:
    if _climbing is not None and not _climbing._closed:
        _climbing.on_signal(frame)
    elif sender.running.get() is None and private.current_worker_task():
        soft_timeout_sighandler(signum, frame)
    # Otherwise it is late: a body has returned, and what follows it must not be cut short.


def own_hard_limit(task: str, seconds: float) -> Ending:
    reason = f"{task} was killed at its time_limit of {span(seconds)}"
    return Ending("timed_out", reason, "TimeLimitExceeded", forced=True, cause="hard")
