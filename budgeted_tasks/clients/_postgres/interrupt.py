"""Ending a running query from another thread."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import psycopg
from psycopg import generators, pq, waiting
from psycopg.errors import CancellationTimeout

from ..._scopes import clock
from ..._scopes.calls import safe_point
from ..._scopes.scope import DeadlineExceeded, Run, Scope, current
from ..._scopes.watchdog import Alarm
from .._blocking import abandonable

logger = logging.getLogger("budgeted_tasks")

#: How long the server has to answer after a stop, before its socket is shut. At most half a grace.
_PATIENCE = 1.0
#: A cancel that arrives before its query is lost, so it is sent again after this long.
_REPEAT_AFTER = 0.025


def _patience() -> float:
    scope = current.get()
    return min(_PATIENCE, max(scope.run.grace / 2, 0.1)) if scope else _PATIENCE


@contextmanager
def _at_once(action: Callable[[], object]) -> Iterator[None]:
    alarm = Alarm(action)
    try:
        alarm.set(clock.now())
        yield
    finally:
        alarm.cancel()


@contextmanager
def watched(
    connection: psycopg.Connection[Any],
    when: Callable[[Callable[[], object]], AbstractContextManager[None]],
    *,
    cancel: bool,
) -> Iterator[None]:
    """From `when` on, cancel the operation in the block; shut the socket if it still goes on."""
    done = threading.Event()
    patience = _patience()
    # A copy, since libpq may close its own and the number may be used again.
    descriptor = os.dup(connection.fileno())

    def end() -> None:
        ended = _cancel_until(done, connection, patience) if cancel else done.wait(patience)
        if not ended:
            with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
                copy.shutdown(socket.SHUT_RDWR)

    try:
        with when(end):
            try:
                yield
            finally:
                done.set()
    finally:
        os.close(descriptor)


def _cancel_until(
    done: threading.Event, connection: psycopg.Connection[Any], patience: float
) -> bool:
    """Say whether the query ended in time, and left the connection fit for another."""
    give_up = time.monotonic() + patience
    while not done.is_set() and (left := give_up - time.monotonic()) > 0:
        try:
            # A libpq older than 17 ignores the timeout.
            with Scope(Run(), clock.now() + left):
                abandonable(partial(connection.cancel_safe, timeout=left))
        except (CancellationTimeout, DeadlineExceeded):
            return False  # It may yet arrive, and would hit a later query.
        except psycopg.Error as error:
            logger.debug("A query could not be cancelled: %s", error)
        done.wait(_REPEAT_AFTER)
    return done.is_set()


def abandon(connection: psycopg.Connection[Any], gen: Any = None) -> bool:
    """End the query that an exception left running, and say whether the server undid it.

    `gen` is the operation that was being waited for.
    """
    pgconn = connection.pgconn
    if not pgconn.pipeline_status:
        gen = generators.execute(pgconn)
    elif not getattr(gen, "gi_suspended", False):
        return True  # Its own error, such as a bad parameter. Leaving the pipeline does the rest.
    try:
        with watched(connection, _at_once, cancel=True):
            results = waiting.wait(gen, pgconn.socket, interval=0.1)
    except psycopg.Error:
        return not connection.closed
    return any(result.status == pq.ExecStatus.FATAL_ERROR for result in results or ())


def listening(gen: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Put safe points into a wait for notifications, which has no query to cancel."""
    ready = None
    while True:
        if not ready:
            safe_point()
        try:
            wanted = gen.send(ready)
        except StopIteration as end:
            return end.value
        ready = yield wanted
