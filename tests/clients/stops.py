"""Ways to stop a block, shared by the clients' tests."""

import signal
import threading
import time
from contextlib import contextmanager

import pytest

import budgeted_tasks as bt
from budgeted_tasks._scopes.scope import current
from tests.harness import wait_until


def cancel_now():
    current.get().run.request_stop("cancel")


@contextmanager
def meanwhile(condition, action):
    """Do `action` on another thread once `condition()` holds."""
    thread = threading.Thread(target=lambda: (wait_until(condition), action()), daemon=True)
    thread.start()
    try:
        yield
    finally:
        thread.join()


@contextmanager
def cancelled(when=None, grace=5):
    """A block with no deadline, which must end in the `Stopped` of a cancel."""
    with pytest.raises(bt.Stopped) as caught, bt.budget():
        run = current.get().run
        run.grace = grace
        if when is None:
            yield run
        else:
            with meanwhile(when, lambda: run.request_stop("cancel")):
                yield run
    assert caught.value.cause == "cancel"


@contextmanager
def timed_out(seconds=0.15):
    with pytest.raises(bt.DeadlineExceeded), bt.budget(seconds):
        yield current.get().run


def after(seconds):
    when = time.monotonic() + seconds
    return lambda: time.monotonic() >= when


class SoftLimit(Exception):
    pass


@contextmanager
def soft_limit(when):
    """Raise from a signal handler as Celery's soft limit does. The block must end with that."""

    def handler(*_):
        raise SoftLimit

    main = threading.main_thread().ident
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with (
            pytest.raises(SoftLimit),
            meanwhile(when, lambda: signal.pthread_kill(main, signal.SIGUSR1)),
        ):
            yield
    finally:
        signal.signal(signal.SIGUSR1, before)
