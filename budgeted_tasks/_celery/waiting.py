"""Keeps a caller's `get()` true on Redis, where Celery waits for results to be pushed."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import redis
from celery import states
from celery.backends.redis import RedisBackend
from celery.result import ResultSet

from .._ledger.ledger import LedgerUnavailable
from . import private
from .binding import Binding
from .calls import read

#: How long a caller waits before it reads once more. Quicker results cost no second read.
_AGAIN = 0.25


def adapt_backend(binding: Binding, backend: Any) -> None:
    if isinstance(backend, RedisBackend):
        for name in ("wait_for_pending", "iter_native"):  # For one result, and for a group.
            setattr(backend, name, partial(_wait, backend, getattr(backend, name)))
        private.screen_pushes(backend, partial(_is_outdated, binding, backend))


def _is_outdated(binding: Binding, backend: Any, pushed: dict[str, Any]) -> bool:
    """A push can lie unread for long, while another process resumes its task."""
    if pushed["status"] in states.PROPAGATE_STATES:
        id = pushed["task_id"]
        with suppress(redis.RedisError, LedgerUnavailable):
            if backend.get_task_meta(id, cache=False).get("date_done") != pushed.get("date_done"):
                return "since" in (read(binding, id) or {})
    return False


def _wait(backend: Any, wait: Callable[..., Any], result: Any, *args: Any, **options: Any) -> Any:
    """Celery subscribes and then reads the result, without waiting for the subscription to hold.
    One that is stored in between is never heard of, and a stop stores several in a row."""
    given, due = dict(options), time.monotonic() + _AGAIN

    def on_message(meta: dict[str, Any]) -> None:
        nonlocal due
        given["on_message"](meta)
        due = max(due, time.monotonic() + _AGAIN)  # A read would overtake the messages that follow.

    def on_interval() -> None:
        nonlocal due
        if given.get("on_interval"):
            given["on_interval"]()
        if time.monotonic() >= due:
            due = math.inf
            with suppress(redis.RedisError):  # Celery reads again itself when it reconnects.
                _read_again(backend, result)

    options.update(on_interval=on_interval, on_message=given.get("on_message") and on_message)
    return wait(result, *args, **options)


def _read_again(backend: Any, result: Any) -> None:
    if not isinstance(result, ResultSet):
        result.ready()
        return
    ids = {member.id for member in result.results if not member.on_ready.ready}
    for _, meta in backend.get_many(ids, interval=0, max_iterations=1):
        backend.result_consumer.on_state_change(meta, None)
