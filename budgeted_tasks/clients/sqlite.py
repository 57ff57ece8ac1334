"""sqlite3 connections whose statements end at a stop."""

import gc
import math
import re
import sqlite3
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TypeVar

from .._scopes import clock
from .._scopes.calls import on_stop, safe_point
from .._scopes.scope import Scope, Stopped, current
from . import _verbs

__all__ = ["bounded"]

C = TypeVar("C", bound=sqlite3.Connection)

#: The busy timeout counts from each wait's start, so it is this much too long before it is renewed.
_STALE_AFTER = 0.01
#: How often, after the stop, the alarm looks for a statement to interrupt. A shield may hold one.
_LOOK_EVERY = 0.005

_SETS_BUSY_TIMEOUT = re.compile(r"""\bbusy_timeout\s*[=(]\s*['"]?(\d+)""", re.IGNORECASE)


@contextmanager
def bounded(connection: C) -> Iterator[C]:
    """In this block a stop ends the running statement and refuses later ones, except rollbacks.

    Inside, that shows as `sqlite3.OperationalError`; the block raises `Stopped`. Open it inside
    the stage whose limit should apply. It replaces the connection's trace callback.
    """
    if not isinstance(connection, sqlite3.Connection):
        raise TypeError(f"bounded takes a sqlite3.Connection; got {type(connection)}")
    safe_point()
    with cover(connection):
        yield connection


@contextmanager
def cover(connection: sqlite3.Connection) -> Iterator[None]:
    scope = current.get()
    if scope is None:
        yield
        return
    watch = _watches.get(id(connection)) or _Watch(connection)
    with watch.block(scope):
        yield


def _is_stopped(scope: Scope) -> bool:
    return clock.now() >= scope.stops_at


def caused_by_stop(error: BaseException) -> bool:
    """Whether a stop can have caused this error of sqlite3's, or a framework's wrapper of one."""
    code = getattr(error.__cause__ or error, "sqlite_errorcode", 0)
    return code & 0xFF in (sqlite3.SQLITE_INTERRUPT, sqlite3.SQLITE_BUSY)


def _struck_twice(error: BaseException) -> bool:
    earlier = (error.__cause__ or error).__context__
    return isinstance(earlier, Stopped | sqlite3.Error)


class _Watch:
    """The blocks that are open on one connection."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._blocks: list[Scope] = []
        self._in_pragma = False
        self._own_ms = self._busy_ms = self._pragma("busy_timeout")
        self._busy_set_at = -math.inf
        self._verb = ""
        #: The scope whose stop interrupts what may be running. The alarm's thread reads it.
        self._running: Scope | None = None
        self._interrupted = False
        self._refused = False
        self._swallowed: BaseException | None = None

    @contextmanager
    def block(self, scope: Scope) -> Iterator[None]:
        done = threading.Event()

        def interrupt() -> None:
            while not done.is_set():
                if (running := self._running) and _is_stopped(running):
                    self._interrupt()
                done.wait(_LOOK_EVERY)

        error: Exception | None = None
        try:
            self._enter(scope)
            with on_stop(interrupt):
                try:
                    yield
                finally:
                    done.set()
        except Exception as caught:
            error = caught
            raise
        finally:
            swallowed, self._swallowed = self._swallowed, None
            refused, self._refused = self._refused, False
            stopped = error is not None and caused_by_stop(error) and _is_stopped(scope)
            # The error may be that of a commit, or of the rollback that followed another error.
            ending = self._verb in _verbs.COMMITTING or (error and _struck_twice(error))
            with suppress(sqlite3.ProgrammingError):  # Closed inside the block.
                self._leave()
                if stopped and ending:
                    self._connection.rollback()
            if swallowed is not None:
                raise swallowed
            if stopped or refused:
                safe_point()

    def _enter(self, scope: Scope) -> None:
        self._blocks.append(scope)
        self._running = None if _is_stopped(scope) else scope
        self._recover()
        self._limit_lock_waits(scope)
        if len(self._blocks) == 1:
            _watches[id(self._connection)] = self
            trace = self._trace()
            next(trace)
            self._connection.set_trace_callback(trace.send)

    def _leave(self) -> None:
        self._blocks.pop()
        self._busy_set_at = -math.inf
        if self._blocks:
            # Rows that are fetched later are no longer the inner block's.
            if self._running and self._running.stops_at < self._blocks[-1].stops_at:
                self._running = self._blocks[-1]
            self._recover()
            return
        _watches.pop(id(self._connection), None)
        self._connection.set_trace_callback(None)
        self._recover()
        if self._busy_ms != self._own_ms:
            self._set_busy_timeout(self._own_ms)

    def _interrupt(self) -> None:
        self._running, self._interrupted = None, True
        with suppress(sqlite3.ProgrammingError):  # Closed inside the block.
            self._connection.interrupt()

    def _recover(self) -> None:
        """An interrupt fails every statement, a rollback too, while any cursor has rows left."""
        if self._interrupted:
            self._interrupted = False
            try:
                self._pragma("busy_timeout")
            except sqlite3.OperationalError:
                # sqlite3 keeps no list of a connection's cursors.
                for cursor in gc.get_referrers(self._connection):
                    if isinstance(cursor, sqlite3.Cursor):
                        cursor.close()

    def _trace(self) -> Generator[None, str, None]:
        """Takes each statement as it starts.

        sqlite3 drops what a callback raises, and a signal's handler, such as the soft time limit's,
        would raise on a function's first line. A generator resumes inside its `try`.
        """
        while True:
            try:
                while True:
                    self._before((yield))
            except GeneratorExit:
                return
            except BaseException as error:
                self._swallowed = error
                self._interrupt()

    def _before(self, statement: str) -> None:
        if self._in_pragma:
            return
        scope, here = self._blocks[-1], current.get()
        if here is not None and here.stops_at > scope.stops_at:
            scope = here  # A shield.
        self._verb = _verbs.of(statement)
        if self._verb == "pragma" and (own := _SETS_BUSY_TIMEOUT.search(statement)):
            # It took effect when it was compiled.
            self._own_ms = self._busy_ms = int(own[1])
            self._busy_set_at = -math.inf
        self._running = scope
        if self._verb in _verbs.UNWINDING:
            self._running = None
        elif _is_stopped(scope):
            self._refused = True
            self._interrupt()
        else:
            scope.run.writes_sent += self._verb not in _verbs.READING
            if clock.now() >= self._busy_set_at + _STALE_AFTER:
                self._limit_lock_waits(scope)

    def _limit_lock_waits(self, scope: Scope) -> None:
        """An interrupt does not end a wait for a lock."""
        self._busy_set_at = now = clock.now()
        ms = math.ceil(max(0, min(self._own_ms, (scope.stops_at - now) * 1000)))
        if ms != self._busy_ms:
            with suppress(sqlite3.OperationalError):  # Interrupted, as the statement will be.
                self._set_busy_timeout(ms)

    def _set_busy_timeout(self, ms: int) -> None:
        self._busy_ms = self._pragma(f"busy_timeout = {ms}")

    def _pragma(self, text: str) -> int:
        self._in_pragma = True
        try:
            # A cursor made this way has no row factory.
            with closing(sqlite3.Cursor(self._connection)) as cursor:
                return int(cursor.execute(f"PRAGMA {text}").fetchone()[0])
        finally:
            self._in_pragma = False


#: By `id`, since a connection takes neither attributes nor weak references.
_watches: dict[int, _Watch] = {}
