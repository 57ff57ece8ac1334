"""Every use of a name that Celery keeps private. Check these first for a new Celery release."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import celery
from celery import Celery
from celery._state import _task_stack, get_current_worker_task
from celery.app.trace import _install_stack_protection

current_worker_task: Callable[[], Any] = get_current_worker_task

#: A worker runs each message by calling this attribute of its task.
TRACER = "__trace__"


def push_task(task: Any) -> None:
    _task_stack.push(task)


def pop_task() -> None:
    _task_stack.pop()


def protect_request_stack() -> None:
    """Without this, a task with its own `__call__` runs on a copy of its request. A worker that is
    started from the command line has done it; one embedded in a test has not."""
    _install_stack_protection()


def registry(app: Celery) -> Any:
    """The app's tasks, without finalizing it as `app.tasks` would."""
    return app._tasks


def decorator_options(task: Any) -> dict[str, Any]:
    return dict(vars(type(task))) if getattr(task, "_decorated", False) else {}


def was_cancelled(request: Any) -> bool:
    """Whether Celery killed the task itself, at a cold shutdown or a lost connection."""
    return bool(request._already_cancelled)


def call_errbacks(backend: Any, request: Any, error: BaseException) -> None:
    backend._call_task_errbacks(request, error, None)


def around_errbacks(backend: Any, wrap: Callable[[Any], Any]) -> None:
    backend._call_task_errbacks = wrap(backend._call_task_errbacks)


def for_each_backend(app: Celery, adapt: Callable[[Any], None]) -> None:
    """Adapt this thread's result backend, and those that other threads will make."""
    make = app._get_backend

    def adapted() -> Any:
        backend = make()
        adapt(backend)
        return backend

    if app._backend is not None:  # Reading `app.backend` would make one, from the settings.
        adapt(app._backend)
    app._get_backend = adapted


def ready_chord(backend: Any, group: str | None, position: int | None) -> bool:
    """Prepare a chord on Redis to hear of a member whose process died, perhaps after telling it.
    Returns whether to tell it. A live member that is sending the body is done in a moment."""
    client, key = backend.client, partial(backend.get_key_for_group, group)
    if celery.VERSION >= (5, 7):
        # The last member claims the sending of the body, and may have died with the claim.
        if (claim := client.get(key(".c"))) not in (None, b"done", "done"):
            time.sleep(1)
            if client.get(key(".c")) == claim:
                client.delete(key(".c"))
        return True
    # With no claim, a member that is told twice can send the body beside the last, with no results.
    if (
        position is None
        or not backend._chord_zset
        or not client.zcount(key(".j"), position, position)
    ):
        return True
    size = sum(int(client.get(key(part)) or 0) for part in (".s", ".t"))
    if client.zcard(key(".j")) != size:
        return False
    time.sleep(1)
    return bool(client.exists(key(".j")))


def screen_pushes(backend: Any, is_outdated: Callable[[Any], bool]) -> None:
    """Pass over outdated results, both as they are read and as they leave Celery's buffer."""
    consumer, buffer = backend.result_consumer, backend._pending_messages
    hear, take = consumer.on_state_change, buffer.take

    def on_state_change(meta: Any, push: Any) -> None:
        if push is None or not is_outdated(meta):
            hear(meta, push)

    def take_current(*args: Any) -> Any:
        while is_outdated(meta := take(*args)):  # It raises when there is none.
            pass
        return meta

    consumer.on_state_change, buffer.take = on_state_change, take_current


def drop_buffered(backend: Any, ids: list[str]) -> None:
    """Drop the results that were pushed to this process earlier, which `forget` leaves."""
    consumer = getattr(backend, "result_consumer", None)
    if consumer and getattr(consumer, "_pubsub", None):
        # redis-py reads nothing more once it takes itself for unsubscribed from everything.
        consumer.consume_from(__name__)
        while consumer._pubsub.connection.can_read(0.01):
            consumer.drain_events(timeout=0.01)
        consumer.cancel_for(__name__)
    for id in ids:
        with suppress(KeyError):
            backend._pending_messages.total -= len(backend._pending_messages.pop(id))
        if consumer and any(id in waiting for waiting in backend._pending_results):
            consumer.consume_from(id)  # `forget` has unsubscribed a result that still waits.
