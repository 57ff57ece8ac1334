"""How a message follows from the task that sends it, and so what it inherits."""

import math
from contextvars import ContextVar
from typing import Any

from celery.utils.functional import maybe_list

from .._scopes import blocks, values
from .._scopes.lineage import NOTHING, Lineage
from .._scopes.scope import current
from . import header, messages, private, workflow
from .header import Asked
from .workflow import UNLOCK, Message

#: The attempt that this thread is running in a worker, from its start to its ending.
running: ContextVar[Any] = ContextVar("budgeted_tasks.attempt", default=None)


def request_here() -> Any:
    """The request of the task that is running here in a worker, if one is."""
    task = private.current_worker_task()
    return None if task is None or task.request.is_eager else task.request


def lineage_here() -> Lineage:
    request = request_here()
    return NOTHING if request is None else messages.lineage_of(vars(request)).beneath()


def passes_something_on(request: Any) -> bool:
    scope = current.get()
    if scope is not None and scope.lineage is not None:
        return scope.lineage is not NOTHING
    return request is not None and header.NAME in vars(request)


def role_of(request: Any, id: str, name: str, retries: int) -> str | None:
    """One of "retry", "replacement", "step", "body" and "link"; `None` for any other send."""
    if request is None:
        return None
    if id == request.id:
        return "retry" if retries > request.retries else "replacement"
    if current.get() is not None:
        return None  # Sent by the task's own code, or by an error callback.
    steps = _next_steps(request)
    return steps.get(id) or steps.get(name)


def _next_steps(request: Any) -> dict[str, str]:
    """What Celery sends when a request's task returns, by id, or by name for a bare link."""
    found: dict[str, str] | None = vars(request).get("budget_next")
    if found is None:
        found = request.budget_next = {}
        follow = [("link", link) for link in maybe_list(request.callbacks) or ()]
        follow += [("step", step) for step in (request.chain or ())[-1:]]
        follow += [("body", body) for body in [_chord_body(request)] if body]
        for role, signature in follow:
            for task in workflow.first_tasks(signature):
                found[task["options"].get("task_id") or task["task"]] = role
    return found


def note_next_steps(task: Any, **_signal: object) -> None:
    """Celery 5.5 takes the next step off the request before it sends it, so look before the run."""
    if task.request.chain:
        _next_steps(task.request)


def _chord_body(request: Any) -> Any:
    return request.args[1] if request.get("task") == UNLOCK else request.chord


def lineage_for(message: Message, request: Any, role: str | None, asked: Asked) -> Lineage:
    """The lineage of a message that `request`, if any, sends in that role."""
    group, deadline = None, math.inf if role == "retry" else asked.deadline
    if role in (None, "link"):
        base = blocks.inherited()
        if asked.header:
            base = _merged(base, asked.header.lineage)
    else:
        base = messages.lineage_of(vars(request))
    if role == "body":  # What was given to one member ends here.
        base = base.upto(workflow.end_of(_chord_body(request)).tag) or base
        group = request.args[0] if request.get("task") == UNLOCK else request.group
    elif role == "replacement":  # It keeps the task's place, but a block around it counts.
        deadline = min(deadline, blocks.inherited().deadline)
    lineage = workflow.place(workflow.signature_of(message), base, group).until(deadline)
    if asked.labels:
        lineage = lineage._replace(labels=values.labels({**lineage.labels, **asked.labels}))
    return header.fit(lineage)


def _merged(around: Lineage, passed_on: Lineage) -> Lineage:
    """A header that the caller passes on, with whatever else is in force where it is sent."""
    known = {frame[:2] for frame in passed_on.frames()}
    more = [frame for frame in around.frames() if frame[:2] not in known]
    lineage = passed_on.add(*more)._replace(labels={**around.labels, **passed_on.labels})
    return lineage.until(around.deadline) if lineage.levels[-1] else lineage
