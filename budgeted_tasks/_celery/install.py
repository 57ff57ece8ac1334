"""Wires the library into an app."""

import uuid
from functools import cached_property, partial
from typing import Any

from celery import Celery, Task
from celery.app.amqp import AMQP
from kombu.utils.imports import symbol_by_name

from .._resuming import calls as resuming
from .._resuming.journal import Journal
from .._scopes import blocks
from . import private, publishing, sender, worker
from .binding import ATTRIBUTE, Binding, binding_of, installed
from .cancelling import StoringControl
from .task import BudgetedTask

blocks.sender_lineage = sender.lineage_here
resuming.journal_outside_tasks = lambda: Journal(str(uuid.uuid4()), lambda: binding_of(None).ledger)


class _PublishingAMQP(AMQP):
    @cached_property
    def send_task_message(self) -> Any:
        return partial(publishing.send, binding_of(self.app), super().send_task_message)


def install(app: Celery, all_tasks: bool = False) -> None:
    """Wire an app. Opens no connection, and reads settings only at first use.

    `all_tasks=True` mixes `BudgetedTask` into each of your tasks, whatever its base class.
    Calling it again is harmless.
    """
    if not isinstance(app, Celery):
        raise TypeError(f"install takes your Celery app; got {app!r}")
    binding = installed(app)
    if binding is None:
        binding = Binding(app)
        setattr(app, ATTRIBUTE, binding)
        _extend(app, "amqp", _PublishingAMQP)
        _extend(app, "control", StoringControl)
        app.steps["worker"].add(worker.Step)
        _on_register(private.registry(app), partial(_mix, binding))
    binding.all_tasks |= bool(all_tasks)
    for task in list(private.registry(app).values()):
        if _mix(binding, task):
            task.bind(app)


def _extend(app: Celery, part: str, ours: type) -> None:
    """Put our class before the one that the app has for a part, which it makes at first use."""
    theirs = symbol_by_name(getattr(app, f"{part}_cls"))
    both = ours if issubclass(ours, theirs) else type(theirs.__name__, (ours, theirs), {})
    setattr(app, f"{part}_cls", both)
    if (made := vars(app).get(part)) is not None:
        made.__class__ = both
        vars(made).pop("send_task_message", None)


def _on_register(registry: Any, prepare: Any) -> None:
    """Celery has no signal for a new task, and tasks can be added at any time."""
    base = type(registry)

    def add(self: Any, name: str, task: Any) -> None:
        prepare(task)
        base.__setitem__(self, name, task)

    registry.__class__ = type(base.__name__, (base,), {"__setitem__": add})


def _mix(binding: Binding, task: Any) -> bool:
    """Give a task the base class that it lacks."""
    kind = type(task)
    if kind.__bases__ == (BudgetedTask,) and private.decorator_options(task):
        # `base=BudgetedTask` must not cost a task the app's own base class, such as DjangoTask.
        lacking = binding.app.Task
        if lacking.__bases__ == (Task,) and lacking.__module__ == Task.__module__:
            return False
    elif binding.all_tasks and isinstance(task, Task) and not isinstance(task, BudgetedTask):
        lacking = BudgetedTask
        if task.name.startswith("celery."):
            return False
    else:
        return False
    names = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
    }
    task.__class__ = type(kind.__name__, (kind, lacking), names)
    return True
