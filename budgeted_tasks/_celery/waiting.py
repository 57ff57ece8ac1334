"""Keeps a caller's `get()` from missing a result on Redis.

Celery subscribes and then reads the result, without waiting for the subscription to hold. One that
is stored in between is never heard of, and a stop stores its steps' endings in quick succession.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import redis
from celery.backends.redis import RedisBackend
from celery.result import ResultSet

#: How long a caller waits before it reads once more. Quicker results cost no second read.
_AGAIN = 0.25


def adapt_backend(backend: Any) -> None:
    if isinstance(backend, RedisBackend):
        for name in ("wait_for_pending", "iter_native"):  # For one result, and for a group.
            setattr(backend, name, partial(_wait, backend, getattr(backend, name)))


def _wait(backend: Any, wait: Callable[..., Any], result: Any, *args: Any, **options: Any) -> Any:
    theirs, due = options.pop("on_interval", None), time.monotonic() + _AGAIN

    def on_interval() -> None:
        nonlocal due
        if theirs:
            theirs()
        if time.monotonic() >= due:
            due = math.inf
            members = result.results if isinstance(result, ResultSet) else [result]
            ids = {member.id for member in members if not member.on_ready.ready}
            with suppress(redis.RedisError):  # Celery reads again itself when it reconnects.
                for _, meta in backend.get_many(ids, interval=0, max_iterations=1):
                    backend.result_consumer.on_state_change(meta, None)

    return wait(result, *args, on_interval=on_interval, **options)
