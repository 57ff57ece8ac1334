"""The base class."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ClassVar, NamedTuple, cast

from celery import Celery, Task
from celery.exceptions import ImproperlyConfigured
from kombu.utils.imports import symbol_by_name

from .._ledger.status import Status
from .._scopes import values
from .._scopes.scope import DEFAULT_GRACE
from .._scopes.values import Duration
from . import eager, messages, private, sender
from .attempt import Attempt
from .binding import NOT_INSTALLED, Binding, binding_of, installed
from .request import BudgetedRequest, pool_name
from .settling import NO_FALLBACK
from .watch import Watch

OPTIONS = ("budget", "grace", "needs", "fallback", "resumable")


class Limits(NamedTuple):
    """A task's options, read."""

    budget: float
    grace: float | None
    needs: float
    learns: bool

    @classmethod
    def of(cls, task: Any) -> "Limits":
        name = task.name or task.__name__
        learns = isinstance(task.needs, str) and task.needs.strip().lower() == "auto"
        limits = cls(
            values.limit(task.budget, f"The budget of {name}"),
            None if task.grace is None else values.seconds(task.grace, f"The grace of {name}"),
            0 if learns else values.seconds(task.needs or 0, f"The needs of {name}"),
            learns,
        )
        if not isinstance(task.resumable, bool):
            raise TypeError(f"resumable must be True or False for {name}; got {task.resumable!r}")
        if limits.needs > limits.budget or math.inf in (limits.needs, limits.grace):
            raise ValueError(f"{name} must have a finite grace, and needs within its budget")
        return limits

    def grace_in(self, binding: Binding | None) -> float:
        if self.grace is not None:
            return self.grace
        return binding.settings.grace if binding else DEFAULT_GRACE


class BudgetedTask(Task):
    """A task that has a deadline, can be cancelled, and always reaches a true final state.

    Use it as `base=`, or as a mixin beside other task classes, in any order.
    """

    __module__ = "budgeted_tasks"

    #: How long the task and its retries may take, from its first start.
    budget: Duration | None = None
    #: The time between the ladder's rungs, and a shield's length. Default: `budget_grace`.
    grace: Duration | None = None
    #: The task does not start with less time left than this. "auto" learns it from recent runs.
    needs: Duration | None = None
    #: What the task hands its chord when it ends `timed_out` or `unknown`.
    fallback: Any = NO_FALLBACK
    #: Whether `iterate`, `step` and `effect` keep their progress, and `resume` can send it again.
    resumable: bool = False

    is_budgeted: ClassVar[bool] = True
    budget_limits: ClassVar[Limits]

    def on_outcome(self, status: Status) -> None:
        """Called in a worker when the task has ended, for any reason.

        It runs once, or again if its process dies first. Tasks sent from here inherit nothing.
        """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.budget_limits = Limits.of(cls)

    @classmethod
    def bind(cls, app: Celery) -> Any:
        bound = super().bind(app)
        cls.budget_limits = Limits.of(cls)  # `task_annotations` may have changed the options.
        if not hasattr(vars(cls).get("__call__"), "is_bounded"):
            cls.__call__ = _bounded(cls, vars(cls).get("__call__"))
        return bound

    def apply_async(self, *args: Any, **options: Any) -> Any:
        if installed(self.app) is None and not self.app.conf.task_always_eager:
            raise ImproperlyConfigured(NOT_INSTALLED)
        return super().apply_async(*args, **options)

    def apply(self, *args: Any, headers: Any = None, **options: Any) -> Any:
        return eager.apply(self, super().apply, args, headers, options)

    def start_strategy(self, app: Celery, consumer: Any, **kwargs: Any) -> Any:
        self.Request = own = symbol_by_name(cast(Any, type(self)).Request)
        stock = super().start_strategy(app, consumer, **kwargs)
        bases = (BudgetedRequest,) if issubclass(BudgetedRequest, own) else (own, BudgetedRequest)
        known = {
            "binding": binding_of(app),
            "pool": consumer.pool,
            "pool_kind": pool_name(consumer.pool),
        }
        self.Request = type(own.__name__, bases, known)
        handle = super().start_strategy(app, consumer, **kwargs)

        def receive(message: Any, *args: Any, **options: Any) -> Any:
            if messages.is_broadcast(app, message.delivery_info.get("exchange")):
                return stock(message, *args, **options)
            # An idle consumer notices a shutdown only at its next event, which may be the very task
            # that has left it. Celery would keep that until the worker's other tasks have ended.
            if Watch.draining and self.resumable:
                return message.requeue()
            return handle(message, *args, **options)

        return receive


def _set_tracer(task: BudgetedTask, tracer: Callable[..., Any] | None) -> None:
    def trace(id: str, args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
        assert tracer is not None
        if messages.is_broadcast(task.app, request["delivery_info"].get("exchange")):
            return tracer(id, args, kwargs, request)  # It then runs like a direct call.
        attempt = Attempt(binding_of(task.app), task, request)
        return attempt.trace(partial(tracer, id, args, kwargs, request))

    task._budgeted_tracer = tracer and trace


setattr(
    BudgetedTask,
    private.TRACER,
    property(lambda task: vars(task).get("_budgeted_tracer"), _set_tracer),
)


def _bounded(cls: Any, own_call: Callable[..., Any] | None) -> Callable[..., Any]:
    """Put the task's scope around its `__call__`, outside all other base classes: a common one
    calls `run` directly rather than `super()`."""

    @wraps(own_call or Task.__call__, updated=())
    def call(task: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner = partial(own_call, task) if own_call else super(cls, task).__call__
        body = partial(inner, *args, **kwargs)
        if type(task) is not cls:
            return body()  # Its subclass has done this already.
        attempt = sender.running.get()
        if attempt is not None and attempt.task is task and not attempt.entered:
            return attempt.call(body)
        return eager.call(task, body)

    call.is_bounded = True  # type: ignore[attr-defined]
    return call
