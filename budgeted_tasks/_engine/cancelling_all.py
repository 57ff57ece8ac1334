"""Cancels all that is live under a name or some labels."""

import logging
from collections.abc import Iterator, Mapping
from functools import cache, partial

from .._ledger import census
from .._ledger.job_status import status_of_scope
from .._ledger.records import Send
from .._scopes.lineage import tag_of
from . import calls, jobs
from .queue import Queue

logger = logging.getLogger("budgeted_tasks")

#: A cancel reaches whatever its task sends, so a further pass finds only what changed its state
#: between two scans. Others may go on sending tasks that match, and must not keep the call going.
_PASSES = 4


def cancel_all(
    queue: Queue,
    name: str | None,
    labels: Mapping[str, str],
    reason: str | None,
    *,
    force: bool,
    route: str,
) -> int:
    """Returns how many live tasks it has asked to stop that had not been asked before. `route`
    is the caller's, since other apps may use the same names and labels."""

    @cache
    def is_ours(other: str | None) -> bool:
        if not (same := census.is_one_app(queue.ledger, route, other)):
            logger.warning(
                "cancel_all leaves alone what matches but is another app's: that was sent with "
                "another broker, result backend or task_default_queue, and to other workers"
            )
        return same

    cancel = partial(calls.cancel, queue, reason=reason, force=force)
    count = 0
    # Jobs come first. Each is one flag, which also holds for what an open block has yet to send.
    for record, counts in jobs.matching(queue.ledger, name, labels):
        job = status_of_scope(record.id, counts)
        if job and is_ours(record.route) and not job.final:
            cancel([tag_of(job.id)])
            if job.state != "stopping":
                count += sum((job.tasks or {}).get(state, 0) for state in ("queued", "running"))
    seen: set[str] = set()
    for _ in range(_PASSES):
        # All are read before any is cancelled, or a step would end uncounted with the one before.
        found = {
            send.tag: send.cancel is None
            for send in _live(queue, name, labels)
            if send.tag not in seen and not _is_stopping(send, force=force) and is_ours(send.route)
        }
        if not found:
            break
        cancel(found)
        seen.update(found)
        count += sum(found.values())
    return count


def _live(queue: Queue, name: str | None, labels: Mapping[str, str]) -> Iterator[Send]:
    """Queued tasks are read twice, for those that a running one sends just before it ends."""
    for state in ("queued", "running", "queued"):
        for page in queue.ledger.scan([*calls.indexes_of(name, labels), f"state:{state}"]):
            yield from (s for s in page if not s.outcome and labels.items() <= s.labels.items())


def _is_stopping(send: Send, *, force: bool) -> bool:
    cancel = send.cancel
    return bool(cancel and cancel.subtasks and (cancel.ladder or not force))
