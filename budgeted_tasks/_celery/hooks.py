"""Tells the task's hooks, Celery's signals, monitors and the log of an ending."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Celery, signals, states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError

from .._ledger.ledger import Record
from .._ledger.status import status_of
from .._scopes.blocks import detached
from .._scopes.scope import current
from . import logs, messages, private
from .workflow import UNLOCK, Message

logger = logging.getLogger("budgeted_tasks")


def guarded(hook: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    """A hook that raises must neither keep the others from running nor have them run again."""
    try:
        hook(*args, **kwargs)
    except Exception:
        logger.exception("%s raised", getattr(hook, "__qualname__", "A hook"))


@contextmanager
def standing_in(app: Celery, message: Message) -> Iterator[Context]:
    """Make a message the current request, as if its task were running here."""
    task = app.tasks.get(message["task"]) or app.tasks[UNLOCK]
    request, token = messages.context(message), current.set(None)
    private.push_task(task)
    task.request_stack.push(request)
    try:
        yield request
    finally:
        task.request_stack.pop()
        private.pop_task()
        current.reset(token)


def info_of(error: BaseException) -> ExceptionInfo:
    try:
        raise error
    except BaseException:
        return ExceptionInfo()


def call(
    app: Celery,
    record: Record,
    message: Message,
    error: BaseException,
    *,
    events: str | None,
    traced: bool,
    ran: bool,
) -> None:
    """`events` is the worker's name if it sends task events; `ran`, whether the body ran here."""
    task = app.tasks.get(record["name"])
    tells = record["state"] != "completed" and not traced
    revoked = isinstance(error, TaskRevokedError)
    with standing_in(app, message) as request, detached():
        if task is not None and tells:
            id, args, kwargs = request.id, request.args, request.kwargs
            if revoked:
                signals.task_revoked.send(sender=task, request=request, **_revoked(record))
            elif messages.has_hook(task, "on_failure") or signals.task_failure.has_listeners(task):
                info = info_of(error)
                guarded(task.on_failure, error, id, args, kwargs, info)
                signals.task_failure.send(
                    sender=task,
                    task_id=id,
                    exception=error,
                    args=args,
                    kwargs=kwargs,
                    traceback=error.__traceback__,
                    einfo=info,
                )
            if ran:
                state = states.REVOKED if revoked else states.FAILURE
                guarded(task.after_return, state, error, id, args, kwargs, None)
        if (
            events
            and (tells or record.get("cause") == "adopted")
            and getattr(task, "send_events", True)
        ):
            guarded(_send_event, app, events, record, error)
        logs.observe(record, error=error if tells and not revoked else None)
        if messages.is_budgeted(task) and messages.has_hook(task, "on_outcome"):
            guarded(task.on_outcome, status_of(record))


def _revoked(record: Record) -> dict[str, Any]:
    return {
        "terminated": record.get("forced", False),
        "signum": None,
        "expired": record.get("cause") == "expires",
    }


def _send_event(app: Celery, hostname: str, record: Record, error: BaseException) -> None:
    kind, fields = "task-failed", {"exception": repr(error)}
    if record["state"] == "completed":
        kind, fields = "task-succeeded", {}
    elif isinstance(error, TaskRevokedError):
        kind, fields = "task-revoked", {**fields, **_revoked(record)}
    with app.events.default_dispatcher(hostname=hostname) as dispatcher:
        dispatcher.send(kind, uuid=record["id"], name=record["name"], **fields)
