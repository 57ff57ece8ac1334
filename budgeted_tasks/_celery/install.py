"""Wires the library into an app."""

from functools import cached_property, partial
from typing import Any

from celery import Celery, Task
from celery.app.amqp import AMQP
from celery.utils.serialization import strtobool
from kombu.utils.imports import symbol_by_name

from .._scopes import blocks
from . import eager, logs, on_commit, private, publishing, sender, waiting, worker
from .binding import ATTRIBUTE, Binding, binding_of, installed
from .cancelling import StoringControl
from .task import BudgetedTask

blocks.sender_lineage = sender.lineage_here
blocks.stage_observers.append(logs.around_stage)


class _PublishingAMQP(AMQP):
    @cached_property
    def send_task_message(self) -> Any:
        return partial(publishing.send, binding_of(self.app), super().send_task_message)


def install(app: Celery, all_tasks: bool | str = False) -> None:
    """Wire an app. Opens no connection, and reads settings only at first use.

    `all_tasks=True` mixes `BudgetedTask` into each of your tasks, whatever its base class.
    Calling it again is harmless.
    """
    if not isinstance(app, Celery):
        raise TypeError(f"install takes your Celery app; got {app!r}")
    try:
        wanted = strtobool(all_tasks.strip() or "no") if isinstance(all_tasks, str) else all_tasks
    except TypeError:
        raise ValueError(f"all_tasks must be true or false; got {all_tasks!r}") from None
    binding = installed(app)
    if binding is None:
        binding = Binding(app)
        setattr(app, ATTRIBUTE, binding)
        _install_copies(binding)
        _extend(app, "amqp", _PublishingAMQP)
        _extend(app, "control", StoringControl)
        private.for_each_backend(app, partial(waiting.adapt_backend, binding))
        eager.adapt_workflows()
        app.steps["worker"].add(worker.Step)
        _on_register(private.registry(app), partial(_prepare, binding))
    binding.all_tasks |= bool(wanted)
    for task in list(private.registry(app).values()):
        _prepare(binding, task)


def _install_copies(binding: Binding) -> None:
    """A spawned pool child gets its app by pickle: a new one, made from these keywords."""
    app = binding.app
    keywords, parts = app.__reduce_keys__, {"amqp": app.amqp_cls, "control": app.control_cls}

    def with_install() -> dict[str, Any]:
        again = partial(install, all_tasks=binding.all_tasks)
        others = [fixup for fixup in app.fixups if getattr(fixup, "func", None) is not install]
        return {**keywords(), **parts, "fixups": [*others, again]}

    app.__reduce_keys__ = with_install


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


def _prepare(binding: Binding, task: Any) -> None:
    if lacking := _lacking(binding, task):
        kind = type(task)
        names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
        task.__class__ = type(kind.__name__, (kind, lacking), names)
        if binding.app.finalized:  # Otherwise finalizing binds it, once the settings are there.
            task.bind(binding.app)
    on_commit.adapt()  # Any task may be the first `DjangoTask`.


def _lacking(binding: Binding, task: Any) -> type | None:
    """The base class that a task must be given."""
    if type(task).__bases__ == (BudgetedTask,) and private.decorator_options(task):
        # `base=BudgetedTask` must not cost a task the app's own base class, such as DjangoTask.
        own: type = binding.app.Task
        stock = own.__bases__ == (Task,) and own.__module__ == Task.__module__
        return None if stock else own
    wanted = (
        binding.all_tasks
        and isinstance(task, Task)
        and not isinstance(task, BudgetedTask)
        and not task.name.startswith("celery.")
        # Another strategy, such as one that runs tasks in batches, may never start an attempt.
        and task.Strategy == Task.Strategy
    )
    return BudgetedTask if wanted else None
