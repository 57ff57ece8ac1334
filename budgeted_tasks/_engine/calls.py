"""What a caller or an operator asks about a task. `_celery/calls.py` has the public forms."""

import dataclasses
import getpass
import heapq
import math
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from .._ledger import extending
from .._ledger.counting import Counts
from .._ledger.job_status import status_of_scope
from .._ledger.ledger import batches
from .._ledger.records import Ending, Send
from .._ledger.status import STATES, Listed, Status, status_of
from .._scopes import values
from .._scopes.lineage import TAG_LENGTH, tag_of
from . import endings, jobs
from .queue import Queue
from .settling import Settling

#: How long `status` gives a row and the result backend to agree. One is written just after the
#: other, and a caller who has seen either expects to find both.
_CATCH_UP = 0.5
#: How long a worker that looks dead gets to reconnect, in case Redis has only just come back.
_RECONNECT = 1.5


def whoami() -> str:
    user = "unknown"
    with suppress(KeyError, OSError):  # A container's user id may have no name.
        user = getpass.getuser()
    return f"{user}@{socket.gethostname()}"


def polls(seconds: float) -> Iterator[None]:
    until, pause = time.monotonic() + seconds, 0.001
    yield
    while (left := until - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(1.5 * pause, 0.05)
        yield


def read(queue: Queue, id: str) -> Send | Counts | None:
    return next(iter(queue.ledger.read([tag_of(id)])), None)


def cancel(
    queue: Queue,
    tags: Iterable[str],
    *,
    by: str | None = None,
    reason: str | None = None,
    force: bool = False,
    signal: int | None = None,
    revoke: bool = False,
    releases: bool = True,
) -> dict[str, bool]:
    """Store a cancel for each tag. Returns those whose task the ledger answers for, each with
    whether that is a plain task. `releases`: let the callers of queued tasks go now."""
    ours: dict[str, bool] = {}
    for batch in batches(tags):
        reply = queue.ledger.cancel(
            batch,
            by=by or whoami(),
            reason=reason,
            force=force,
            signal=signal,
            revoke=revoke,
            releases=releases,
        )
        ours |= reply.ours
        if releases:
            Settling(queue, reply.ended)
    return ours


def extend(queue: Queue, id: str, seconds: float) -> None:
    """It changes nothing that has ended or is stopping."""
    found = read(queue, id)
    if isinstance(found, Counts) and not found.job:
        raise ValueError(
            f"{id} is a group or an inner block, which cannot be extended by its id. Give the id "
            "of its job, or of one of its live tasks. A job whose block sends only plain tasks "
            "needs a name to be extended"
        )
    shown = status_of_scope(id, found) if isinstance(found, Counts) else found and status_of(found)
    if not (seconds and shown) or shown.final:
        return
    if extending.extend(queue.ledger, tag_of(id), seconds, whoami()) == "far":
        raise ValueError(f"by would put the deadline of {id} more than ten years away")


def status(queue: Queue, id: str) -> Status | None:
    began, shown = time.monotonic(), None
    for _ in polls(math.inf):
        send = read(queue, id)
        if not isinstance(send, Send):
            return jobs.status(queue, id, send) if send else None
        if shown := agreed_status(queue, send, time.monotonic() - began):
            break
    return shown


def agreed_status(queue: Queue, send: Send, waited: float) -> Status | None:
    """A send's status once the result backend agrees. `None`: read the row again in a moment."""
    if send.phase == "done" or (send.follows and not send.started and not send.outcome):
        return status_of(send)
    found, ending = queue.stored_ending(send.name, send.id), send.outcome
    if found and not ending and _has_an_earlier_result(queue, send):
        found = None
    agree = (found is None) == (ending is None) or send.quiet
    agree = agree or bool(ending and ending.state == "completed")
    patience = _RECONNECT if send.abandoned else 0 if agree else _CATCH_UP
    return _shown(send, found) if waited >= patience else None


def _has_an_earlier_result(queue: Queue, send: Send) -> bool:
    stored = queue.stored(send.name, send.id)
    return bool(stored and stored.is_from_before(send))


def _shown(send: Send, found: Ending | None) -> Status:
    """A send's status, with the ending that a reaper would give it where none has yet."""
    shown = status_of(send)
    if send.abandoned:
        found = endings.after_death(send, found)
    elif found is None or found.stops or send.next or (shown.final and not _holds(found, send)):
        return shown
    return dataclasses.replace(
        shown,
        state=found.state,  # type: ignore[arg-type]
        reason=found.reason,
        error=found.error,
        forced=found.forced,
        note=None,
    )


def _holds(found: Ending, send: Send) -> bool:
    """Whether a stored result counts for more than the row's ending. Once a chord's member is being
    settled, it is rather its fallback."""
    falls_back = send.ending.state == "timed_out" and send.body and send.holder
    return send.gives_way_to(found.state) and not send.follows and not falls_back


def find(
    queue: Queue,
    name: str | None,
    state: str | None,
    labels: Mapping[str, str],
    within: str | None = None,
) -> Iterator[Listed]:
    """`within` is the id of a job, a group or a block, or of a workflow's first task."""
    indexes = indexes_of(name, labels) + ([] if within is None else [f"in:{tag_of(within)}"])
    scans = (_scan(queue, [*indexes, *more] or ["all"]) for more in _where(queue, state))
    found = (listed(queue, send) for send in heapq.merge(*scans, key=lambda send: -send.created))
    return (
        each
        for each in found
        if state in (None, each.status.state) and labels.items() <= each.status.labels.items()
    )


def indexes_of(name: str | None, labels: Mapping[str, str]) -> list[str]:
    indexes = [f"label:{key}={value}" for key, value in labels.items()]
    return indexes if name is None else [*indexes, f"name:{name}"]


def _where(queue: Queue, state: str | None) -> list[list[str]]:
    """Where to look for a state, which a status may show before its row does."""
    if state in (None, "completed"):
        return [[]]
    if state == "unknown":
        return [["state:unknown"], ["state:running"]]
    if state != "stopping":
        return [[f"state:{state}"]]
    # An unsent step is stopping while an earlier step of its workflow is.
    roots = {send.root or send.tag for send in _scan(queue, ["state:running"]) if send.cancel}
    return [["state:running"], *(["state:queued", f"in:{root}"] for root in roots)]


def subtasks(queue: Queue, ids: Iterable[str]) -> dict[str, Counter[str]]:
    found = (each for batch in batches(map(tag_of, ids)) for each in queue.ledger.read(batch))
    tasks = [each for each in found if isinstance(each, Send)]
    beneath: dict[str, Counter[str]] = defaultdict(Counter)
    for root in {task.root or task.tag for task in tasks}:
        for send in _scan(queue, [f"in:{root}"]):
            # Each scope is a letter and a tag. The outer ones are those of its senders.
            size, state = 1 + TAG_LENGTH, listed(queue, send).status.state
            for start in range(0, size * send.outer, size):
                beneath[send.scopes[start + 1 : start + size]][state] += 1
    return {task.id: beneath[task.chain or task.tag] for task in tasks}


def _scan(queue: Queue, indexes: list[str]) -> Iterator[Send]:
    waited = False
    for page in queue.ledger.scan(indexes):
        if not waited and any(send.abandoned for send in page):
            time.sleep(_RECONNECT)
            again, waited = queue.ledger.read([send.tag for send in page]), True
            page = [send for send in again if isinstance(send, Send)]
        yield from page


def listed(queue: Queue, send: Send) -> Listed:
    found = queue.stored_ending(send.name, send.id) if send.abandoned else None
    return Listed(send, _shown(send, found))


def state_named(text: str) -> str:
    state = "_".join(values.text(text, "state").lower().replace("-", " ").split())
    state = {"canceled": "cancelled", "timedout": "timed_out"}.get(state, state)
    if state not in STATES:
        raise ValueError(f"state must be one of {', '.join(STATES)}; got {text!r}")
    return state
