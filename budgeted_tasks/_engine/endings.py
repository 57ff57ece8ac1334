"""What an ending means: plain functions from what happened to a state."""

from typing import NamedTuple

from .._ledger.records import Ending, Send
from .._resuming.journal import NeedsReview
from .._scopes import clock
from .._scopes.scope import DeadlineExceeded, Run, Scope, Stopped

#: A task is given up when its process has died this often with no progress in between.
MAX_DEATHS = 3

COMPLETED, QUEUED = Ending("completed"), Ending("queued")


class Outcries(NamedTuple):
    """The exceptions by which a task tells its queue something other than that it has failed."""

    #: It is done, and has stored what it wanted to.
    done: type[Exception]
    #: It is to run again.
    again: tuple[type[Exception], ...]
    soft_limit: type[Exception]


def of_body(root: Scope, error: BaseException | None, doubts: list[str], own: Outcries) -> Ending:
    """The ending of a body that returned (`error` is `None`) or raised."""
    run, kind = root.run, type(error).__name__ if error else None
    if stopped := root.interrupted or (error if isinstance(error, Stopped) else None):
        raised = None if isinstance(error, Stopped | BaseExceptionGroup) else kind
        return of_stop(stopped)._replace(error=raised)
    if error is None or isinstance(error, own.done):
        return Ending("needs_review", in_doubt(run.name, doubts)) if doubts else COMPLETED
    if isinstance(error, own.again):
        return QUEUED
    if isinstance(error, DeadlineExceeded | NeedsReview):
        return Ending("needs_review" if isinstance(error, NeedsReview) else "timed_out", str(error))
    if run.woken and run.stop and run.stop.at <= root.own:
        return of_stop(Stopped(run.stop.cause, run.stop.reason))._replace(error=kind)
    if late := (root if clock.now() >= root.own else overdue_scope(run, error)):
        return Ending("timed_out", raised_late(late, error), kind)
    if isinstance(error, own.soft_limit):
        return Ending("timed_out", f"{run.name} reached its soft_time_limit", kind, cause="soft")
    return Ending("failed", error=kind, traced=True)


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


def displaced(id: str) -> Ending:
    return Ending("cancelled", f"another send took the id {id}", cause="displaced")


def after_death(send: Send, stored: Ending | None) -> Ending:
    """The ending of an attempt whose process is gone, given what the result backend has."""
    attempt, death = send.attempt, send.attempt.death
    if stored:
        return stored._replace(cause="adopted")
    if death and death.ending.forced:
        return death.ending
    redelivers = death.redelivers if death else attempt.redelivers
    resend = send.kept == "whole" and bool(
        send.kind == "resumable" or send.copy or attempt.survives
    )
    if not resend and not redelivers:
        return Ending("unknown", f"The process that ran {send} on {send.worker} died")
    if send.deaths + 1 < MAX_DEATHS:
        return Ending("queued", resend=resend)
    reason = f"The process that ran {send} died {MAX_DEATHS} times without progress"
    if send.kind == "resumable":
        reason += f"; {send.confirmed} items were confirmed"
    return Ending("unknown", reason)


def for_steps(send: Send, reason: str | None) -> Ending:
    """What the steps that waited on a send take from its ending."""
    ending = send.ending
    if ending.state == "completed":
        return Ending("cancelled", f"{send} ended its workflow early")
    culprit = (ending.culprit or send.id) if ending.state == "failed" else None
    return Ending(
        ending.state, reason, ending.error, by=ending.by, culprit=culprit, raised=ending.raised
    )
