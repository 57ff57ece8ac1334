"""Keeps a worker from forking a pool process while the reaper runs hooks or writes a result: the
child would inherit each lock that they hold, locked for ever."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

#: A hook that takes longer than this cannot be allowed to starve the pool.
_PATIENCE = 5.0

_turn = threading.Condition()
#: Guarded by `_turn`: the threads that hold forks off, and whether one waits or is under way.
_busy: set[int] = set()
_forking = False


@contextmanager
def held_off() -> Iterator[None]:
    with _turn:
        _turn.wait_for(lambda: not _forking)
        _busy.add(threading.get_ident())
    try:
        yield
    finally:
        with _turn:
            _busy.discard(threading.get_ident())
            _turn.notify_all()


def _before() -> None:
    global _forking
    with _turn:
        _forking = True
        _turn.wait_for(lambda: _busy <= {threading.get_ident()}, _PATIENCE)


def _in_parent() -> None:
    global _forking
    with _turn:
        _forking = False
        _turn.notify_all()


def _in_child() -> None:
    global _turn, _busy, _forking
    _turn, _busy, _forking = threading.Condition(), set(), False


def guard() -> None:
    """Call it last: the hooks that run before a fork do so in reverse order, and `logging` has one
    that takes the lock which a busy thread may need."""
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
