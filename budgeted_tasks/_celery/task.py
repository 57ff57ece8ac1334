"""The base class."""

import math
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, ClassVar, NamedTuple, cast

from celery import Celery, Task
from celery.exceptions import ImproperlyConfigured, TaskPredicate
from kombu.utils.imports import symbol_by_name

from .._ledger.status import Status
from .._resuming.journal import Journal, NeedsReview
from .._scopes import blocks, clock, values
from .._scopes.scope import (
    DEFAULT_GRACE,
    DeadlineExceeded,
    Run,
    Scope,
    Stopped,
    budget_title,
    current,
)
from .._scopes.values import Duration
from . import endings, header, private, sender
from .attempt import Attempt
from .binding import NOT_INSTALLED, Binding, binding_of, installed
from .ladder import Watch
from .request import BudgetedRequest, pool_name
from .settling import NO_FALLBACK

OPTIONS = ("budget", "grace", "needs", "fallback", "resumable")


#: By task id: the progress of the eager task that is running here, which its retries share.
_eager_journals: ContextVar[dict[str, Journal]] = ContextVar("budgeted_tasks.journals")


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
        asked = header.Asked.by({**options, "headers": headers})
        passed_on = asked.header or header.Header()
        deadline = min(asked.deadline, passed_on.lineage.deadline, blocks.inherited().deadline)
        # Celery runs an eager retry through here again, with these headers.
        own = min(
            passed_on.own if options.get("retries") else math.inf,
            clock.unix() + self.budget_limits.budget,
        )
        if min(deadline, own) != math.inf:
            lineage = header.nameless(deadline)
            headers = {
                **(headers or {}),
                header.NAME: header.encode(header.Header(lineage, own=own)),
            }
        token = None if options.get("retries") else _eager_journals.set({})
        try:
            return super().apply(*args, headers=headers, **options)
        finally:
            if token:
                _eager_journals.reset(token)

    def start_strategy(self, app: Celery, consumer: Any, **kwargs: Any) -> Any:
        own = symbol_by_name(cast(Any, type(self)).Request)
        bases = (BudgetedRequest,) if issubclass(BudgetedRequest, own) else (own, BudgetedRequest)
        known = {
            "binding": binding_of(app),
            "pool": consumer.pool,
            "pool_kind": pool_name(consumer.pool),
        }
        self.Request = type(own.__name__, bases, known)
        handle = super().start_strategy(app, consumer, **kwargs)

        def receive(message: Any, *args: Any, **options: Any) -> Any:
            # An idle consumer notices a shutdown only at its next event, which may be the very task
            # that has left it. Celery would keep that until the worker's other tasks have ended.
            return message.requeue() if Watch.draining else handle(message, *args, **options)

        return receive if self.resumable else handle


def _set_tracer(task: BudgetedTask, tracer: Callable[..., Any] | None) -> None:
    def trace(id: str, args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
        assert tracer is not None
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
        return _call_here(task, body)

    call.is_bounded = True  # type: ignore[attr-defined]
    return call


def _call_here(task: BudgetedTask, body: Callable[[], Any]) -> Any:
    """A direct or eager call: like a block, with no record."""
    request, outer, limits = task.request, current.get(), task.budget_limits
    limit, title, lineage = clock.now() + limits.budget, budget_title(limits.budget), None
    raw = (request.headers or {}).get(header.NAME) if request.is_eager else None
    shared = math.inf
    if raw is not None:
        sent = header.decode(raw)
        shared = sent.lineage.deadline - clock.epoch
        lineage = blocks.inherited().add(*sent.lineage.frames())
        limit = min(limit, sent.own - clock.epoch)
        limit, title = (shared, "the shared deadline") if shared < limit else (limit, title)
    run = outer.run if outer else Run(task.name, limits.grace_in(installed(task.app)))
    journal = run.journal
    if not journal or request.is_eager:
        new = Journal(request.id or str(uuid.uuid4()), lambda: binding_of(task.app).ledger)
        run.journal = (
            _eager_journals.get({}).setdefault(new.task_id, new) if request.is_eager else new
        )
        run.journal.new_attempt()
    try:
        with Scope(outer or run, limit, title, lineage=lineage) as scope:
            scope.check()
            if limits.needs > scope.stops_at - clock.now() + 0.001:
                raise DeadlineExceeded(
                    f"{task.name} did not start: it needs {values.span(limits.needs)}"
                )
            result = body()
            if scope.interrupted:
                raise scope.interrupted  # As in a worker, swallowing a stop does not undo it.
            if run.journal is not journal and run.journal.doubts:
                raise NeedsReview(endings.in_doubt(task.name, sorted(run.journal.doubts)))
            return result
    except Stopped as stopped:
        # As from a worker, the sender of an eager task finds the shared deadline in its result.
        if stopped.cause == "deadline" and clock.now() >= shared - 0.002:  # Headers round it.
            raise DeadlineExceeded(stopped.reason) from stopped
        raise
    except Exception as error:
        late = run.overdue and run.overdue[0] is error
        if run.overdue and late and not isinstance(error, DeadlineExceeded | TaskPredicate):
            raise DeadlineExceeded(
                f"{run.overdue[1].ran_out()}, and raised {type(error).__name__}"
            ) from error
        raise
    finally:
        run.journal = journal
