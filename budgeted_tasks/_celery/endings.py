"""What an ending means: plain functions from what happened to a state and an exception."""

from typing import Any, Literal, NamedTuple

from celery import states
from celery.exceptions import (
    Ignore,
    Reject,
    Retry,
    SoftTimeLimitExceeded,
    TaskRevokedError,
    TimeLimitExceeded,
    WorkerLostError,
)

from .._ledger.ledger import Record, present
from .._ledger.status import reason_of
from .._resuming.journal import NeedsReview
from .._scopes import clock
from .._scopes.scope import DeadlineExceeded, Run, Scope, Stopped
from .._scopes.values import MAX_REASON

#: A task is given up when its process has died this often with no progress in between.
MAX_DEATHS = 3


class Cancelled(TaskRevokedError):
    """The task, or a step that it waited on, was cancelled."""

    __module__ = "budgeted_tasks"


class OutcomeUnknown(WorkerLostError):
    """The task's process died, and nobody saw how the task ended."""

    __module__ = "budgeted_tasks"


class Ending(NamedTuple):
    #: A final state; or "queued" for another attempt; or "lost" for one that has no say.
    state: str
    reason: str | None = None
    #: The name of the exception that ended the task. Its text may hold secrets.
    error: str | None = None
    forced: bool = False
    by: str | None = None
    #: How a final state came about, where that changes its settling. "soft", "hard": a limit of
    #: Celery's own. "traced": Celery has dealt with the failure. "cut": the task completed but its
    #: workflow will not go on. "adopted": its process died after storing the result.
    cause: Literal["soft", "hard", "traced", "cut", "adopted"] | None = None
    #: For "queued": no message is on its way, so the ledger must send one.
    resend: bool = False
    #: For "lost": how the body ended, to be noted on the record.
    late: str | None = None

    @property
    def stops(self) -> bool:
        """Whether it is ours to tell the result backend, since Celery's tracer will not."""
        return self.state not in ("completed", "failed", "queued")

    def fields(self) -> Record:
        return present(
            state=self.state,
            reason=self.reason and self.reason[: 2 * MAX_REASON].encode(errors="replace").decode(),
            error=self.error,
            forced=self.forced or None,
            by=self.by,
            cause=self.cause,
            resend=self.resend or None,
            late=self.late,
            stops=self.stops or None,
        )


COMPLETED, QUEUED = Ending("completed"), Ending("queued")

_BY_EXCEPTION = {
    DeadlineExceeded: "timed_out",
    SoftTimeLimitExceeded: "timed_out",
    TimeLimitExceeded: "timed_out",
    NeedsReview: "needs_review",
    OutcomeUnknown: "unknown",
}


def of_body(root: Scope, error: BaseException | None, doubts: list[str]) -> Ending:
    """The ending of a body that returned (`error` is `None`) or raised."""
    run, kind = root.run, type(error).__name__ if error else None
    stopped = root.interrupted or (error if isinstance(error, Stopped) else None)
    if run.stop and run.stop.cause == "lost":
        return Ending("lost", late="stopped" if stopped else "failed" if error else "completed")
    if stopped:
        raised = None if isinstance(error, Stopped | BaseExceptionGroup) else kind
        return of_stop(stopped)._replace(error=raised)
    if error is None or isinstance(error, Ignore):
        if doubts:
            return Ending("needs_review", in_doubt(run.name, doubts))
        return COMPLETED
    if isinstance(error, Retry | Reject):
        return QUEUED
    if isinstance(error, DeadlineExceeded | NeedsReview):
        return Ending("needs_review" if isinstance(error, NeedsReview) else "timed_out", str(error))
    if run.woken and run.stop and run.stop.at <= root.own:
        return of_stop(Stopped(run.stop.cause, run.stop.reason))._replace(error=kind)
    if late := (root if clock.now() >= root.own else overdue_scope(run, error)):
        return Ending("timed_out", raised_late(late, error), kind)
    if isinstance(error, SoftTimeLimitExceeded):
        return Ending("timed_out", f"{run.name} reached its soft_time_limit", kind, cause="soft")
    return Ending("failed", error=kind, cause="traced")


def in_doubt(task: str, doubts: list[str]) -> str:
    return f"{task} ended with effects in doubt: {', '.join(doubts[:5])}"


def overdue_scope(run: Run, error: BaseException) -> Scope | None:
    """The stage or block that this error, or its cause, left after its limit had passed."""
    left = run.overdue
    return left[1] if left and (left[0] is error or left[0] is error.__cause__) else None


def raised_late(scope: Scope, error: BaseException) -> str:
    return f"{scope.ran_out()}, and raised {type(error).__name__}"


def of_stop(stopped: Stopped) -> Ending:
    if stopped.cause == "requeue":
        return Ending("queued", resend=True)
    state = {"cancel": "cancelled", "deadline": "timed_out", "lost": "lost"}[stopped.cause]
    return Ending(state, stopped.reason or None)


def in_backend(meta: dict[str, Any] | None) -> Ending | None:
    """The ending that a result backend's entry shows, if it shows one."""
    if meta is None or meta["status"] not in states.READY_STATES:
        return None
    if meta["status"] == states.SUCCESS:
        return COMPLETED
    error = meta["result"]
    state = "cancelled" if meta["status"] == states.REVOKED else _BY_EXCEPTION.get(type(error))
    if state is None:
        return Ending("failed", error=type(error).__name__)
    return Ending(state, str(error))


def after_death(record: Record, stored: Ending | None) -> Ending:
    """The ending of an attempt whose process is gone."""
    doom = record.get("doom", {})
    if stored:
        return stored._replace(cause="adopted")
    if doom.get("forced"):
        return Ending(**{name: doom[name] for name in Ending._fields if name in doom})
    task = f"{record['name']}[{record['id']}]"
    resend = record.get("kept") == "whole" and not record.keys().isdisjoint(
        ("resumable", "parked", "survives")
    )
    if not resend and not record.get("redelivers"):
        return Ending("unknown", f"The process that ran {task} on {record['worker']} died")
    if record.get("deaths", 0) + 1 < MAX_DEATHS:
        return Ending("queued", resend=resend)
    reason = f"The process that ran {task} died {MAX_DEATHS} times without progress"
    if record.get("resumable"):
        reason += f"; {record.get('confirmed', 0)} items were confirmed"
    return Ending("unknown", reason)


def exception_of(record: Record) -> tuple[str, Exception]:
    """The Celery state and the exception that an ending gives to those who wait on it."""
    state, cause, reason = record["state"], record.get("cause"), reason_of(record) or ""
    if state == "cancelled":
        task = f"{record['name']}[{record['id']}] was cancelled"
        return states.REVOKED, Cancelled(f"{task}: {reason}" if reason else task)
    if state == "completed":
        return states.REVOKED, Cancelled(
            f"{record['name']}[{record['id']}] ended its workflow early"
        )
    if cause == "expires":
        return states.REVOKED, TaskRevokedError("expired")
    if cause in ("soft", "hard"):
        return states.FAILURE, (SoftTimeLimitExceeded if cause == "soft" else TimeLimitExceeded)(
            reason
        )
    kind = next((kind for kind, its in _BY_EXCEPTION.items() if its == state), None)
    return states.FAILURE, (kind or RuntimeError)(reason or record.get("error"))
