"""Finds jobs, and deletes the records of those that are no longer needed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from .._ledger import jobs
from .._ledger.connection import LedgerUnavailable
from .._ledger.counting import Counts, JobRecord
from .._ledger.job_status import ended_at, status_of_scope
from .._ledger.ledger import BATCH, Ledger, batches
from .._ledger.status import LIVE, Status
from .._scopes import clock
from .queue import Queue

#: How long the ledger keeps what waits for a review, in seconds.
_REVIEW_RETENTION = 30 * 86400


def _read(ledger: Ledger, tags: Sequence[str]) -> dict[str, Counts]:
    return {each.tag: each for each in ledger.read(tags) if isinstance(each, Counts)}


def status(queue: Queue, id: str, counts: Counts) -> Status | None:
    """That of a job, a group or an inner block, once the result backend agrees."""
    asked: set[str] = set()
    with suppress(LedgerUnavailable):  # A full Redis can still be read.
        while _drop_ended_steps(queue, counts, asked):
            counts = _read(queue.ledger, [counts.tag]).get(counts.tag, counts)
    return status_of_scope(id, counts)


def _drop_ended_steps(queue: Queue, counts: Counts, asked: set[str]) -> bool:
    """A worker that ran a plain step in an outage may have died before it could say so. Where only
    such steps keep a job live, their results show it. Returns whether any did."""
    if any(counts.tasks.get(state) for state in LIVE):
        return False
    dropped = False
    for step in counts.tally.unsent:
        if step.tag in asked:
            continue
        asked.add(step.tag)
        ending = queue.ending_since(step.name, step.id, step.created)
        if ending is None:
            return False
        queue.ledger.plain_ended(step.tag, step.send, ending, found=True)
        dropped = True
    return dropped


def find(
    queue: Queue,
    name: str | None,
    state: str | None,
    labels: Mapping[str, str],
    by_route: Callable[[str | None], bool] = lambda _route: True,
) -> Iterator[Status]:
    for job, counts in matching(queue.ledger, name, labels):
        shown = status(queue, job.id, counts)
        if shown and state in (None, shown.state) and by_route(job.route):
            yield shown


def matching(
    ledger: Ledger, name: str | None, labels: Mapping[str, str]
) -> Iterator[tuple[JobRecord, Counts]]:
    indexes = [f"jobs:label:{key}={value}" for key, value in labels.items()]
    indexes.append("jobs" if name is None else f"jobs:name:{name}")
    tags = jobs.newest(ledger, indexes[0])
    while batch := list(islice(tags, BATCH)):
        found = _read(ledger, batch)
        for counts in filter(None, map(found.get, batch)):
            job = counts.job
            if job and name in (None, job.name) and labels.items() <= job.labels.items():
                yield job, counts


def tidy(ledger: Ledger, tags: Sequence[str]) -> None:
    """A job is forgotten with the last of its tasks' rows, whether that is shed or expires. No
    script can tell when that is, since the rows may be on other nodes."""
    for batch in batches(tags):
        found, now = _read(ledger, batch), clock.unix()
        until = {tag: _needed_until(ledger, counts, now) for tag, counts in found.items()}
        keep = {tag: int(time * 1000) for tag, time in until.items() if time > now}
        jobs.tidy(ledger, [tag for tag in batch if tag not in keep], keep)


def _needed_until(ledger: Ledger, counts: Counts, now: float) -> float:
    shown, retention = status_of_scope("", counts), ledger.connection.retention
    if shown and not shown.final:
        return now + max(retention, ledger.lease)
    if not (shown and counts.job and counts.tally.has_rows):
        return now
    if counts.tasks.get("needs_review"):
        retention = max(retention, _REVIEW_RETENTION)
    return ended_at(counts.job, counts) / 1000 + retention
