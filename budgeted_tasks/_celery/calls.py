"""The calls that a caller or an operator makes about a task."""

import dataclasses
import heapq
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from celery import Celery

from .._ledger.ledger import Record
from .._ledger.status import LIVE, STATES, Status, status_of, status_of_scope
from .._scopes import values
from .._scopes.lineage import tag_of
from .._scopes.values import Duration
from . import cancelling, endings
from .binding import Binding, binding_of
from .settling import stored_ending

#: How long `status` gives a record and the result backend to agree. One is written just after
#: the other, and a caller who has seen either expects to find both.
_CATCH_UP = 0.5
#: How long an attempt that looks dead gets to reconnect, in case Redis has only just come back.
_RECONNECT = 1.5


def clean_id(id: object) -> str:
    if isinstance(id, uuid.UUID):
        return str(id)
    text = values.text(getattr(id, "id", id), "id", 1000).strip()
    if not text:
        raise ValueError("id is empty; give a task's, a group's or a block's id, such as result.id")
    return text


def read(binding: Binding, id: str) -> Record | None:
    return next(iter(binding.ledger.read([tag_of(id)])), None)


def polls(seconds: float) -> Iterator[None]:
    until, pause = time.monotonic() + seconds, 0.001
    yield
    while (left := until - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(1.5 * pause, 0.05)
        yield


def _may_have_run(record: Record) -> bool:
    """Whether a stored result would be that of a worker that lacks the library. Once a chord's
    member is being settled, it is rather its fallback."""
    falls_back = record["state"] == "timed_out" and "body" in record and "owner" in record
    return "undelivered" in record and "stale" not in record and not falls_back


def _shown(record: Record, found: endings.Ending | None) -> Status:
    """A record's status, with the ending that a reaper would give it where none has yet."""
    status = status_of(record)
    if record.get("abandoned"):
        found = endings.after_death(record, found)
    elif found is None or found.stops or (status.final and not _may_have_run(record)):
        return status
    changes: dict[str, Any] = {"state": found.state, "reason": found.reason, "error": found.error}
    return dataclasses.replace(status, **changes, forced=found.forced, note=None)


def status(id: str, *, app: Celery | None = None) -> Status | None:
    """The status of a task, a group or a `budget` block; `None` for an id with no record.

    Raises `LedgerUnavailable` within seconds if the ledger's Redis is down.
    """
    binding, id, began = binding_of(app), clean_id(id), time.monotonic()
    for _ in polls(_RECONNECT):
        record = read(binding, id)
        if record is None or "counts" in record:
            return status_of_scope(id, record) if record else None
        live = record["state"] in LIVE
        if not live and not record.get("unsettled"):
            return status_of(record)
        found = stored_ending(binding, record["name"], record["id"])
        agree = (found is None) == live or record.get("quiet") or record["state"] == "completed"
        if not record.get("abandoned") and (agree or time.monotonic() > began + _CATCH_UP):
            break
    assert record is not None
    return _shown(record, found)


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
    request is kept and `None` is returned. Cancelling twice is harmless.

    Returns what `status` gives, after waiting up to `wait` for a final state.
    """
    binding, id, seconds = binding_of(app), clean_id(id), values.seconds(wait or 0, "wait")
    reason = None if reason is None else values.text(reason, "reason", values.MAX_REASON)
    cancelling.store(binding, [tag_of(id)], reason=reason, force=bool(force) or None)
    for _ in polls(seconds):
        found = status(id, app=binding.app)
        if found and found.final:
            break
    return found


def find(
    *,
    name: str | None = None,
    state: str | None = None,
    labels: Mapping[str, object] | None = None,
    app: Celery | None = None,
) -> Iterator[Status]:
    """Yield the statuses that match all that is given, newest first, a page at a time."""
    binding, wanted = binding_of(app), values.labels(labels)
    indexes = [f"label:{key}={value}" for key, value in wanted.items()]
    if name is not None:
        name = values.text(name, "name", 1000).strip()
        indexes.append(f"name:{name}")
    sources = [indexes or ["all"]]
    if state is not None:
        state = state_named(state)
        sources = [[*indexes, *more] for more in _where(binding, state)]
    records = heapq.merge(
        *(_scan(binding, each) for each in sources), key=lambda record: -record["created"]
    )
    found = (_listed(binding, record) for record in records)
    return (
        each
        for each in found
        if state in (None, each.state) and wanted.items() <= each.labels.items()
    )


def _where(binding: Binding, state: str) -> list[list[str]]:
    """Where to look for a state, which a status may show before its record does."""
    if state == "unknown":
        return [["state:unknown"], ["state:running"]]
    if state != "stopping":
        return [[f"state:{state}"]]
    # An unsent step is stopping while an earlier step of its workflow is.
    flagged = (record for record in _scan(binding, ["state:running"]) if "flag" in record)
    roots = {record.get("root", record["tag"]) for record in flagged}
    return [["state:running"], *(["state:queued", f"in:{root}"] for root in roots)]


def inside(id: str, *, app: Celery | None = None) -> Iterator[Status]:
    """The tasks of a group or a block, or those whose root is the given task; newest first."""
    binding = binding_of(app)
    return (_listed(binding, record) for record in _scan(binding, [f"in:{tag_of(clean_id(id))}"]))


def _scan(binding: Binding, indexes: list[str]) -> Iterator[Record]:
    waited = False
    for page in binding.ledger.scan(indexes):
        if not waited and any(record.get("abandoned") for record in page):
            time.sleep(_RECONNECT)
            page, waited = binding.ledger.read([record["tag"] for record in page]), True
        yield from page


def _listed(binding: Binding, record: Record) -> Status:
    found = stored_ending(binding, record["name"], record["id"]) if "abandoned" in record else None
    return _shown(record, found)


def state_named(text: str) -> str:
    state = "_".join(values.text(text, "state").lower().replace("-", " ").split())
    state = {"canceled": "cancelled", "timedout": "timed_out"}.get(state, state)
    if state not in STATES:
        raise ValueError(f"state must be one of {', '.join(STATES)}; got {text!r}")
    return state
