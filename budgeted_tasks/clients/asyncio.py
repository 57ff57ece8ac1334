"""`asyncio.run` for a coroutine that a stop cancels."""

import asyncio
import inspect
from collections.abc import Coroutine
from contextvars import copy_context
from typing import Any, TypeVar

from .._scopes import clock
from .._scopes.calls import on_stop, safe_point
from .._scopes.scope import Stopped, current

__all__ = ["run"]

T = TypeVar("T")

#: How often a coroutine that is inside a shield is looked at after the stop.
_LOOK_EVERY = 0.01


def run(main: Coroutine[Any, Any, T], **options: Any) -> T:
    """Like `asyncio.run`, but a stop cancels `main`, lets it clean up, and raises `Stopped`.

    A `shield()` in `main` puts the cancel off.
    """
    if current.get() is None or not inspect.iscoroutine(main):
        return asyncio.run(main, **options)
    context = copy_context()
    cancelled = False

    def cancel(task: asyncio.Task[Any]) -> None:
        nonlocal cancelled
        scope = context[current]
        if scope is not None and clock.now() < scope.stops_at:
            task.get_loop().call_later(_LOOK_EVERY, cancel, task)
        else:
            cancelled = task.cancel()

    async def watched() -> T:
        task = asyncio.current_task()
        assert task is not None
        with on_stop(lambda: task.get_loop().call_soon_threadsafe(cancel, task)):
            result: T = await main
        return result

    outer = watched()
    try:
        safe_point()
        with asyncio.Runner(**options) as runner:
            result = runner.run(outer, context=context)
    except (asyncio.CancelledError, Exception):
        if cancelled:
            safe_point()
        raise
    except BaseExceptionGroup as group:
        # A `TaskGroup` wraps the `Stopped` of its tasks' safe points.
        if cancelled or group.subgroup(Stopped):
            safe_point()
        raise
    finally:
        # Either may never have started.
        outer.close()
        main.close()
    if cancelled:  # It swallowed the cancel, so its result may be only a part.
        safe_point()
    return result
