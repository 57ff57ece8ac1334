"""Direct and eager calls of a budgeted task: like a block, with no record."""

import math
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from celery.canvas import Signature
from celery.exceptions import TaskPredicate

from .._resuming.journal import Journal, NeedsReview
from .._scopes import blocks, clock, values
from .._scopes.lineage import NOTHING
from .._scopes.scope import DeadlineExceeded, Run, Scope, Stopped, budget_title, current
from . import endings, header
from .binding import binding_of, installed

#: By task id: the progress of the eager task that is running here, which its retries share.
_journals: ContextVar[dict[str, Journal]] = ContextVar("budgeted_tasks.journals")
#: The task that `apply` is about to call. Any other call is a direct one.
_applying: ContextVar[str | None] = ContextVar("budgeted_tasks.applying", default=None)


@cache
def adapt_workflows() -> None:
    """Celery hands an eager workflow's options to each of its tasks, or for a chord to none."""
    for name in ("chain", "group", "chord"):
        kind = Signature.TYPES[name]
        kind.apply = _under_one_deadline(kind.apply)


def _under_one_deadline(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def apply(workflow: Any, /, *args: Any, **options: Any) -> Any:
        given = {**workflow.options, **options} if installed(workflow.app) else {}
        deadline = header.Asked.by(given).deadline
        if deadline == math.inf:
            return stock(workflow, *args, **options)
        with blocks.passing_on(blocks.inherited().add(*header.nameless(deadline).frames())):
            return stock(workflow, *args, **options)

    return apply


def apply(
    task: Any, stock: Callable[..., Any], args: Any, headers: Any, options: dict[str, Any]
) -> Any:
    """Celery runs an eager retry through `apply` again, with the headers that it is given here."""
    asked, retry = header.Asked.by({**options, "headers": headers}), options.get("retries")
    passed_on = asked.header or header.Header()
    deadline = min(asked.deadline, passed_on.lineage.deadline, blocks.inherited().deadline)
    own = min(passed_on.own if retry else math.inf, clock.unix() + task.budget_limits.budget)
    if min(deadline, own) != math.inf:
        sent = header.Header(header.nameless(deadline), own=own)
        headers = {**(headers or {}), header.NAME: header.encode(sent)}
    token = None if retry else _journals.set({})
    around, applying = current.get(), _applying.set(task.name)
    try:
        return stock(*args, headers=headers, **options)
    finally:
        current.set(around)
        _applying.reset(applying)
        if token:
            _journals.reset(token)


def call(task: Any, body: Callable[[], Any]) -> Any:
    """Under `apply`, it leaves in force what the tasks that Celery calls next should inherit."""
    if _applying.get() != task.name:
        return _run(task, body, None)
    _applying.set(None)
    raw = (task.request.headers or {}).get(header.NAME)
    sent = header.Header() if raw is None else header.decode(raw)
    try:
        result = _run(task, body, sent)
    except TaskPredicate:
        raise
    except Exception:
        current.set(Scope(Run(), lineage=NOTHING))
        raise
    if task.request.callbacks:
        current.set(blocks.passing_on(blocks.inherited().add(*sent.lineage.frames())))
    return result


def _run(task: Any, body: Callable[[], Any], sent: header.Header | None) -> Any:
    """`sent` is `None` for a direct call."""
    outer, limits = current.get(), task.budget_limits
    limit, lineage, shared = clock.now() + limits.budget, None, math.inf
    if sent:
        limit, shared = min(limit, sent.own - clock.epoch), sent.lineage.deadline - clock.epoch
        lineage = blocks.inherited().add(*sent.lineage.frames())
    elif (
        outer is None or outer.limit == math.inf
    ):  # A plain task may be calling it, as in `chunks`.
        shared = blocks.inherited().deadline - clock.epoch
    title = "the shared deadline" if shared < limit else budget_title(limits.budget)
    run = outer.run if outer else Run()
    name, grace, journal = run.name, run.grace, run.journal
    if not name:  # No task is running around this one.
        run.name, run.grace = task.name, limits.grace_in(installed(task.app))
    if not journal or sent:
        new = Journal(task.request.id or str(uuid.uuid4()), lambda: binding_of(task.app).ledger)
        run.journal = _journals.get({}).setdefault(new.task_id, new) if sent else new
        run.journal.new_attempt()
    try:
        with Scope(outer or run, min(limit, shared), title, lineage=lineage) as scope:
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
    except (DeadlineExceeded, TaskPredicate):
        raise
    except Exception as error:
        if late := endings.overdue_scope(run, error):
            raise DeadlineExceeded(endings.raised_late(late, error)) from error
        raise
    finally:
        run.name, run.grace, run.journal = name, grace, journal
