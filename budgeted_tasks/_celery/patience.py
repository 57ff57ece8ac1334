"""What follows a body waits out an outage of the Redis that Celery shares with the ledger. Celery
would turn a return into a failure, and drop the next step or the chord."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import redis
from celery.backends.redis import RedisBackend

from .._ledger.ledger import LedgerUnavailable
from .._ledger.presence import PAUSE
from . import sender
from .binding import Binding

_settling = ContextVar("budgeted_tasks.settling", default=False)


@contextmanager
def settling() -> Iterator[None]:
    """Calls made inside wait, though no attempt runs here."""
    token = _settling.set(True)
    try:
        yield
    finally:
        _settling.reset(token)


def waited(binding: Binding) -> bool:
    """After a failed call: wait for Redis if this thread may. Returns whether to try again."""
    while (sender.running.get() or _settling.get()) and binding.server and binding.server.shared:
        time.sleep(PAUSE)
        with suppress(LedgerUnavailable):
            binding.ledger.run("read")
            return True
    return False


def adapt_backend(binding: Binding, backend: Any) -> None:
    """Each command is repeated by itself: Celery makes a chord's error of any that it catches."""
    if isinstance(backend, RedisBackend):
        client = backend.client
        client.execute_command = partial(_patiently, binding, client.execute_command)
        client.pipeline = partial(_pipeline, binding, client.pipeline)


class _Pipeline(redis.client.Pipeline):
    binding: Binding

    def execute(self, raise_on_error: bool = True) -> Any:
        commands, execute = self.command_stack, super().execute

        def once() -> Any:
            self.command_stack = list(commands)  # A failure empties it.
            return execute(raise_on_error)

        return once() if self.watching else _patiently(self.binding, once)


def _pipeline(binding: Binding, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    pipeline = make(*args, **kwargs)
    pipeline.__class__, pipeline.binding = _Pipeline, binding
    return pipeline


def _patiently(binding: Binding, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    while True:
        try:
            return call(*args, **kwargs)
        except redis.AuthenticationError:
            raise
        except (redis.ConnectionError, redis.TimeoutError):
            attempt = sender.running.get()
            in_body = attempt and attempt.entered and not attempt.ending
            if in_body or not waited(binding):
                raise
