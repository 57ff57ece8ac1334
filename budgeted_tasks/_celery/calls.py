"""The calls that a caller or an operator makes about a task."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from celery import Celery

from .._engine import calls, cancelling_all, ids, watching
from .._engine.jobs import find as find_jobs
from .._engine.queue import Queue
from .._ledger.records import Send
from .._ledger.status import Listed, Status
from .._scopes import values
from .._scopes.lineage import tag_of
from .._scopes.scope import current
from .._scopes.values import Duration
from . import signposts
from .binding import binding_of
from .identity import default_route


def _queue_of(app: Celery | None) -> Queue:
    binding = binding_of(app)
    signposts.check(binding)
    return binding.queue


def id_meant(id: object, *, app: Celery | None) -> str:
    return ids.one(_queue_of(app).ledger, id)


def status(id: str, *, app: Celery | None = None) -> Status | None:
    """The status of a task, a group, a job or an inner block; `None` for an id with no record.

    Raises `LedgerUnavailable` within seconds if the ledger's Redis is down.
    """
    queue = _queue_of(app)
    return calls.status(queue, ids.one(queue.ledger, id))


def cancel(
    id: str,
    *,
    reason: str | None = None,
    force: bool = False,
    wait: Duration = 0,
    app: Celery | None = None,
) -> Status | None:
    """Ask a task, with its chain and all beneath it, or a group or a block, to stop.

    A queued task is `cancelled` at once and never starts. A running one is `stopping` until a
    safe point stops it; with `force`, Celery's soft and hard limits follow. A finished one keeps
    its state and result, but the rest of its chain is cancelled. For an id with no record the
    request is kept and `None` is returned. Cancelling twice is harmless: the first time and reason
    stand.

    Returns what `status` gives, after waiting up to `wait` for a final state.
    """
    binding = binding_of(app)
    queue, seconds = binding.queue, values.seconds(wait or 0, "wait")
    reason = None if reason is None else values.text(reason, "reason", values.MAX_REASON)
    id = ids.one(queue.ledger, id)
    # With no record to go by, the task may yet be sent under any of the spellings.
    spellings = ids.spellings(id)
    if len(spellings) > 1 and calls.read(queue, id):
        spellings = [id]
    signposts.check_cancel(binding, spellings, reason, bool(force))
    calls.cancel(queue, map(tag_of, spellings), reason=reason, force=bool(force))
    for _ in calls.polls(seconds):
        found = calls.status(queue, id)
        if found and found.final:
            break
    return found


def cancel_all(
    *,
    name: str | None = None,
    labels: Mapping[str, object] | None = None,
    reason: str | None = None,
    force: bool = False,
    app: Celery | None = None,
) -> int:
    """Cancel every live task and job of this app that matches all that is given, with whatever they
    send meanwhile. Returns how many tasks that was, not counting those already being cancelled."""
    wanted = values.labels(labels)
    name = None if name is None else values.text(name, "name", 1000).strip()
    reason = None if reason is None else values.text(reason, "reason", values.MAX_REASON)
    if name == "" or not (name or wanted):
        raise ValueError(
            "cancel_all needs a name or labels that are not empty, such as labels={'customer': 42}"
        )
    queue = _queue_of(app)
    route = default_route(binding_of(app).app, queue.ledger.app)
    return cancelling_all.cancel_all(queue, name, wanted, reason, force=bool(force), route=route)


def watch(
    id: str, *, timeout: Duration | None = None, app: Celery | None = None
) -> Iterator[Status]:
    """Yield the status of a task, a group or a job now, and then as it changes, until it is final.

    It yields nothing for an id with no record. Raises `TimeoutError` after `timeout`.
    """
    binding, seconds = binding_of(app), values.limit(timeout, "timeout")
    return watching.watch(binding.changes, id_meant(id, app=app), seconds)


def extend(id: str, by: Duration, *, app: Celery | None = None) -> Status | None:
    """Move the deadline of a live job, or of a live task and its workflow, later.

    It reaches running and queued tasks, steps yet to be sent, subtasks and retries. A task's id
    also moves that task's own budget. What has ended or is stopping stays as it is. Each call adds
    to the last.

    Returns what `status` then gives.
    """
    binding, seconds = binding_of(app), values.seconds(by, "by")
    if seconds == math.inf:
        raise ValueError("by must be a finite duration, such as '5m'")
    id = id_meant(id, app=app)
    calls.extend(binding.queue, id, seconds)
    binding.open_jobs.renew_all(tag_of(id))  # A block or a task that extends itself knows at once.
    if scope := current.get():
        scope.run.catch_up()
    return calls.status(binding.queue, id)


def find(
    *,
    name: str | None = None,
    state: str | None = None,
    labels: Mapping[str, object] | None = None,
    jobs: bool = False,
    app: Celery | None = None,
) -> Iterator[Status]:
    """Yield the tasks that match all that is given, or else the `jobs`: newest first, a page at a
    time."""
    if jobs:
        return find_jobs(_queue_of(app), *_filter(name, state, labels))
    return (each.status for each in rows(name=name, state=state, labels=labels, app=app))


def jobs_by_route(
    name: str | None,
    state: str | None,
    labels: Mapping[str, object],
    by_route: Callable[[str | None], bool],
    *,
    app: Celery,
) -> Iterator[Status]:
    """As `find` with `jobs`, but only those whose route passes the test."""
    return find_jobs(_queue_of(app), *_filter(name, state, labels), by_route)


def _filter(
    name: str | None, state: str | None, labels: object
) -> tuple[str | None, str | None, dict[str, str]]:
    name = None if name is None else values.text(name, "name", 1000).strip()
    return name, None if state is None else calls.state_named(state), values.labels(labels)


def rows(
    *,
    name: str | None = None,
    state: str | None = None,
    labels: Mapping[str, object] | None = None,
    within: str | None = None,
    app: Celery | None = None,
) -> Iterator[Listed]:
    """As `find`. `within` keeps to the tasks of a job, a group or a block, or to those whose root
    is that task."""
    return calls.find(_queue_of(app), *_filter(name, state, labels), within)


def row(id: str, *, app: Celery | None = None) -> Listed | None:
    """A task's row, by its exact id."""
    queue = _queue_of(app)
    found = calls.read(queue, id)
    return calls.listed(queue, found) if isinstance(found, Send) else None


def subtasks(task_ids: Iterable[str], *, app: Celery | None = None) -> dict[str, Counter[str]]:
    """For each task, the subtasks that its cancel reaches, counted by state. They are those of
    its whole chain, at every level."""
    return calls.subtasks(_queue_of(app), task_ids)
