"""STARTED, RETRY and the states of `update_state` are stored only while the attempt's ending will
be the task's. Otherwise one could land on the task's final state, with nothing to follow it, and
`get()` would wait for ever. Likewise, a stop is stored only while it is its id's ending."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery import states
from celery.backends.redis import RedisBackend, SentinelBackend

from ..._engine import settling
from ..binding import Binding
from ..patches import backend as patches
from ..send import inheritance


def adapt_backend(binding: Binding, backend: Any) -> None:
    if type(backend) in (RedisBackend, SentinelBackend):  # A subclass may store in its own way.
        patches.store_on_condition(backend, partial(_condition, binding))
    else:
        patches.screen_stores(backend, partial(_is_unwanted, binding))
    patches.before_writes(backend, _check_the_ending)


def _check_the_ending() -> None:
    if check := settling.before_writing.get():
        check()


def _condition(binding: Binding, id: str, state: str) -> Callable[[], bool] | None:
    trace = inheritance.running.get()  # A thread that the task has started has none.
    if state in states.READY_STATES:
        is_own = trace and trace.id == id and trace.attempt.settles
        return trace.attempt.may_store_its_ending if trace and is_own else None
    attempts = [trace.attempt] if trace else reversed(binding.attempts())
    return next((each.has_the_say for each in attempts if each.run.task_id == id), None)


def _is_unwanted(binding: Binding, id: str, state: str) -> bool:
    holds = _condition(binding, id, state)
    return holds is not None and not holds()
