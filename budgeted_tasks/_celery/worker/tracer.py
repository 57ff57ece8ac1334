"""Stands around Celery's tracer, which in turn comes to `Trace.call` for the task's body."""

import logging
import math
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from types import FrameType
from typing import Any, NoReturn

from billiard.pool import SIG_SOFT_TIMEOUT, soft_timeout_sighandler
from celery import states
from celery.app.trace import TraceInfo, trace_ok_t
from celery.exceptions import Ignore, ImproperlyConfigured, Reject, Retry, SoftTimeLimitExceeded

from ..._engine import endings, header, logs
from ..._engine.attempt import Attempt, Limits
from ..._engine.ladder import Ladder, SoftLimit
from ..._engine.queue import Witness
from ..._engine.settling import Settling
from ..._ledger.connection import LedgerUnavailable
from ..._ledger.exchanges import Start
from ..._ledger.records import Ending, Result, Send
from ..._resuming.journal import NeedsReview
from ..._scopes.lineage import NOTHING
from ..._scopes.scope import Run, Scope, current
from .. import errors
from ..binding import Binding, binding_of
from ..patches import task as patches
from ..results import fallbacks, outage_retry
from ..results.settlement import Settlement
from ..results.stored import forget_unless, is_read_by_id, unstored
from ..send import kept, messages
from ..send.handover import Handover
from ..send.inheritance import running
from . import hooks
from .briefing import BRIEFING, Briefing, lease_for

logger = logging.getLogger("budgeted_tasks")


@cache
def _ignored() -> Any:
    return trace_ok_t(hooks.info_of(Ignore()), TraceInfo(states.IGNORED), None, None)


def _soft_limit_of_others(signum: int, frame: FrameType | None) -> None:
    # For a budgeted task it is late: its body has returned, and the rest must not be cut short.
    if running.get() is None and patches.current_worker_task():
        soft_timeout_sighandler(signum, frame)


_SOFT_LIMIT = SoftLimit(SIG_SOFT_TIMEOUT, SoftTimeLimitExceeded, _soft_limit_of_others)


def _raise(error: Exception) -> NoReturn:
    raise error


def around(
    task: Any, tracer: Callable[..., Any], id: str, args: Any, kwargs: Any, request: dict[str, Any]
) -> Any:
    briefing = (request.get("properties") or {}).get(BRIEFING)
    if briefing is None:  # A broadcast, which runs like a direct call.
        return tracer(id, args, kwargs, request)
    trace = Trace(binding_of(task.app), task, request, Briefing(*briefing))
    return trace.run(partial(tracer, id, args, kwargs, request))


def refuse_if_bypassed(task: Any) -> None:
    """A task that a worker has briefed must never pass for a direct call."""
    if running.get() is None and BRIEFING in (task.request.properties or ()):
        raise ImproperlyConfigured(
            f"Celery ran {task.name} without the tracer that budgeted_tasks gave it, so no "
            "deadline or cancel would hold. Another library may have replaced it"
        )


@cache
def end_before_postrun() -> None:
    def end(signal: dict[str, Any]) -> None:
        trace = running.get()
        if trace and trace.task is signal["task"] and not trace.task.request.is_eager:
            trace.before_postrun(signal)

    patches.before_postrun(end)


class Trace:
    """Makes Celery's tracer and one attempt agree on how the task has ended."""

    ending: Ending | None = None
    entered = _ended = False
    _error: BaseException | None = None
    _bad_header: ValueError | None = None
    _settling: Settling | None = None
    #: The state and the error that `task_postrun` is given when the tracer has seen `Ignore`.
    _shown: tuple[str, BaseException] | None = None

    def __init__(
        self, binding: Binding, task: Any, request: dict[str, Any], briefing: Briefing
    ) -> None:
        self._binding, self.task, self.id, self._briefing = binding, task, request["id"], briefing
        # Celery 5.5 takes the next step off the request's own list.
        self.message = message = {**request, "chain": list(request.get("chain") or ())}
        try:
            sent = messages.header_of(message)
        except ValueError as error:
            sent, self._bad_header = messages.lenient_header_of(message), error
        lease = lease_for(binding, task, message, sent, briefing)
        if not isinstance(header.given(request), dict | None) and not self._bad_header:
            # A bare duration must not start anew for a retry or the next step.
            request[header.NAME] = message[header.NAME] = header.encode(sent)
        run = Run(f"{task.name}[{self.id}]", task.budget_limits.grace_in(binding), in_worker=True)
        run.task, run.task_id = task.name, self.id
        line, ladder = binding.line_to(briefing.address), Ladder(run, briefing.pool, _SOFT_LIMIT)
        self.attempt = Attempt(binding.queue, lease, line, sent, run, ladder)
        self.handover = Handover(
            task, message, briefing.serializer or task.serializer, self.attempt
        )

    @property
    def is_in_body(self) -> bool:
        return self.entered and not self.attempt.returned

    def run(self, tracer: Callable[[], Any]) -> Any:
        """A message that may not run never reaches the tracer, so it touches no result."""
        outcome, task = None, self.task
        tokens = running.set(self), current.set(None), hooks.in_task_context.set(True)
        try:
            # A resumable task would start without its progress and its effects in doubt.
            anyway = self._binding.settings.run_on_outage and not task.resumable
            start = self.attempt.start(despite_outage=anyway)
            if start and start.verdict == "run":
                self._open(start)
                outcome = self._traced(tracer)
                info = outcome and (outcome.info or TraceInfo(states.SUCCESS, outcome.retval))
                self._end(info and info.state, info and info.retval)
        finally:
            self.attempt.close()
            running.reset(tokens[0])
            current.reset(tokens[1])
            hooks.in_task_context.reset(tokens[2])
            self._break_cycles(outcome)
        return outcome or _ignored()

    def _open(self, start: Start) -> None:
        task, briefing = self.task, self._briefing
        if start.follows:  # Celery would never overwrite an earlier send's SUCCESS.
            hooks.guarded(forget_unless, task.app, task.name, self.id, self.attempt.is_overtaken)
        if start.send and kept.falls_short(start.kept, task, self.message):
            # Its sender knew the task as it used to be.
            self._binding.backlog.insist(partial(self.attempt.lease.park, only_keep=True))
        hard, soft = self.message.get("timelimit") or (None, None)
        soft = soft or task.soft_time_limit or briefing.soft_limit
        hard = hard or task.time_limit or briefing.hard_limit
        limits = Limits(task.budget_limits.budget, soft, hard)
        self.attempt.open(start, limits, resumable=task.resumable)

    def _break_cycles(self, outcome: Any) -> None:
        """A stop's traceback leads to the tracer's frame, which holds billiard's 400 KB copy of it.
        Each would stay until a full garbage collection."""
        if self.ending and self.ending.stops and outcome and outcome.info:
            for error in (self._error, outcome.info.retval, self._shown and self._shown[1]):
                if error:
                    error.__traceback__ = None
        self._error = self._settling = self._shown = None

    def _traced(self, tracer: Callable[[], Any]) -> Any:
        try:
            return tracer()
        except Exception as error:  # Most likely, the result backend is down.
            logger.exception("Celery could not finish with %s", self.attempt.run.name)
            if (stored := self._stored()) and stored is not endings.COMPLETED:
                # Only a hook has raised: Celery has stored the failure and called the callbacks.
                failure, info = self._error or error, hooks.info_of(error)
                with hooks.standing_in(self._binding.app, self.message) as request:
                    hooks.signal_failure(self.task, request, error, info)
                return trace_ok_t(info, TraceInfo(states.FAILURE, failure), 0, None)
            self._error = self._error or error
            return None
        except BaseException:
            if self._briefing.pool != "prefork":  # There, the pool says so.
                self.attempt.died()
            raise

    def call(self, body: Callable[[], Any]) -> Any:
        """Run the task's body, and turn a stop into something that Celery's tracer can take."""
        self.entered, attempt, request = True, self.attempt, self.task.request
        wait = partial(outage_retry.waited, self._binding)
        ending, result, error = attempt.call(
            partial(_raise, self._bad_header) if self._bad_header else body, errors.OUTCRIES, wait
        )
        if (
            self.handover.retry_unsent
            and isinstance(error, Reject)
            and isinstance(error.reason, Exception)
        ):
            error = error.reason  # `retry` rejects the task if the broker refuses the retry.
        goes_on = ending.state in ("completed", "queued") and messages.has_waiters(self.message)
        if attempt.standing == "late":  # Its workflow has been stopped, and stays so.
            request.chain = request.callbacks = request.chord = request.errbacks = None
        elif attempt.standing == "superseded" and goes_on and not is_read_by_id(self.task):
            request.ignore_result = True  # The newer send's caller must not get this result.
        elif attempt.standing == "superseded":
            logger.warning("%s gives way to a newer send", attempt.run.name, exc_info=error)
            error, ending = error if ending.state == "failed" else None, endings.displaced(self.id)
        self.ending, self._error = ending, error
        stops = ending.stops or ending.resend or attempt.standing == "lost"
        if error is None and not stops:
            if attempt.standing != "superseded" and messages.has_waiters(self.message):
                late = attempt.standing == "late"
                hooks.guarded(partial(fallbacks.drop, self.task, self.message, late=late))
            return result
        current.set(Scope(Run(), lineage=NOTHING))  # What hooks send now is cleanup, and must run.
        try:
            raise self._stop(ending, error) if stops or error is None else error
        finally:
            error = None  # See `_break_cycles`.

    def _stand_aside(self, why: str) -> Any:
        """What makes the tracer store nothing, for an attempt whose ending is not the task's."""
        ignore = Ignore(why)
        self._shown = (states.RETRY if why == "queued" else states.REJECTED, ignore)
        return ignore

    def _stop(self, ending: Ending, error: BaseException | None) -> Any:
        """Record a stop and release its waiters. Returns what the tracer should see."""
        attempt = self.attempt
        if attempt.standing == "lost" or ending.state == "lost":
            return self._give_up(ending)
        if ending.resend:
            return self._stand_aside("queued")
        counted, send = attempt.finish(ending)
        keeps = ending.cause in ("soft", "displaced") or isinstance(error, NeedsReview)
        own = error if keeps else None
        if send is None:
            hooks.guarded(self._release_unrecorded, ending, own)
        elif counted:
            self._settling = attempt.settle(send, self._witness(send, own))
        settlement = self._settling and next(iter(self._settling.released), None)
        if not isinstance(settlement, Settlement) or not settlement.send.has_id:
            return self._stand_aside(ending.state)
        if settlement.error is not error:
            settlement.error.__cause__ = error
        if not settlement.is_failure:
            self._shown = (settlement.state, settlement.error)
            return Ignore(ending.state)
        # The settlement has dealt with the steps, and the tracer calls the error callbacks.
        request, settlement.left_to_tracer = self.task.request, True
        request.chain = request.chord = None
        if attempt.standing != "late":
            request.errbacks = settlement.message.get("errbacks")
        return settlement.error

    def _give_up(self, ending: Ending) -> Any:
        """The attempt has no say. With `acks_late` its message is about to be acknowledged, and the
        task may yet need that."""
        self.attempt.standing = "lost"
        try:
            if self.task.acks_late:
                self.attempt.lease.park()
        except LedgerUnavailable:
            return Reject("The attempt has lost its lease", requeue=True)
        self._record(ending)
        return self._stand_aside("lost")

    def _release_unrecorded(self, ending: Ending, error: BaseException | None) -> None:
        """The ledger is down, but the task's caller need not wait for it."""
        ticket, name = self.attempt.lease.ticket, self.task.name
        send = Send(
            tag=ticket.tag,
            id=self.id,
            name=name,
            send=ticket.send,
            phase="settling",
            outcome=ending,
        )
        settlement = Settlement(self._binding, send, self.message, error)
        if not settlement.end.chord and self.attempt.standing == "own":
            settlement.store(self.message, settlement.error)

    def _witness(self, send: Send, error: BaseException | None) -> Witness:
        """A replacement has a message and waiters of its own."""
        is_replacements = self.handover.replaced and send.kept and not send.is_unsent
        return Witness(None if is_replacements else self.message, error)

    def is_about_to_complete(self, request: Any) -> bool:
        """Whether the tracer is storing its result, and then has no chord to tell, nor a hook to
        call that may yet retry the task."""
        task = self.task
        is_due = self.ending is endings.COMPLETED and not self.attempt.finished
        if not is_due or request is not task.request or request.chord:
            return False
        return not (
            messages.has_hook(task, "on_success") or messages.has_hook(task, "after_return")
        )

    def complete(self, result: Result) -> bool:
        """Returns whether the result has been dealt with."""
        ending, connection = self._as_traced(states.SUCCESS, None), self._binding.ledger.connection
        self._record(ending, result)
        # Celery's own write would wait as long, and then land whatever has become of the task.
        while not self.attempt.finished and connection.is_down:
            if not outage_retry.waited(self._binding, LedgerUnavailable(connection.failure)):
                break
            self._record(ending, result)
        return self.attempt.finished

    def before_postrun(self, signal: dict[str, Any]) -> None:
        """Called with the arguments of `task_postrun`, which it may change."""
        if sys.exc_info()[0] is None:  # Otherwise the tracer is raising, and has more to do.
            try:
                self._end(signal["state"], signal["retval"])
            except Exception:
                logger.exception("%s is left to be settled later", self.attempt.run.name)
        if self._shown:  # celery-progress, for one, would store IGNORED over the true state.
            signal["state"], signal["retval"] = self._shown
        hooks.in_task_context.set(False)

    def _end(self, state: str | None, result: Any) -> None:
        """`state` is the tracer's, or `None` if that has raised."""
        if self._ended:
            return
        self._ended, scope = True, current.set(None)
        try:
            if not self.attempt.finished:  # A stop is recorded before the tracer sees it.
                ended = self._record(self._as_traced(state, result))
                is_news = ended and ended.replaces and self.attempt.standing != "late"
                if is_news and state == states.SUCCESS:
                    hooks.guarded(fallbacks.replace, self.task, self.message, result)
            for call in self.handover.afterwards:
                self._binding.backlog.insist(call)
            if self._settling:
                for settlement in self._settling.released:
                    assert isinstance(settlement, Settlement)
                    settlement.events = self._briefing.events
                self._settling.finish(self._settling.released)
        finally:
            current.reset(scope)

    def _record(self, ending: Ending, result: Result | None = None) -> Ending | None:
        """Record a return, a failure or a requeue, now that the result backend holds it."""
        attempt = self.attempt
        settled = ending is endings.COMPLETED or (
            ending.traced and not messages.has_waiters(self.message)
        )
        if attempt.standing != "superseded" and messages.has_hook(self.task, "on_outcome"):
            settled = False
        counted, send = attempt.finish(ending, settled=settled, result=result)
        if send is None or not counted:
            return None
        if send.holder:
            if send.phase == "resending" and attempt.draining_since < math.inf:
                # On Redis, this worker's last fetch stays open for a second, and gevent fetches for
                # two more. It would take the message back, and keep it until the worker has exited.
                time.sleep(3.2 if self._briefing.pool == "gevent" else 1.2)
            error = self._error if send.outcome and send.outcome.state == "failed" else None
            self._settling = attempt.settle(send, self._witness(send, error))
        elif send.outcome and not send.aside:
            logs.observe(send)
        return send.outcome

    def _as_traced(self, state: str | None, result: Any) -> Ending:
        """The body's ending, corrected by what became of it in Celery's tracer."""
        ending, message = self.ending, self.message
        if ending is not None and (ending.resend or self.attempt.standing == "lost"):
            return ending
        if state == states.REJECTED and self._is_dropped_for_good(result):
            return Ending("failed", error="Reject")
        if state in (states.RETRY, states.REJECTED) or isinstance(self._error, Retry):
            return endings.QUEUED
        if state == states.IGNORED and self.handover.replaced:
            return endings.QUEUED
        if state in (states.SUCCESS, states.IGNORED):
            if self.handover.continued or self.attempt.standing == "late":
                cut = False
            elif message["chain"]:
                cut = not self.handover.stepped
            else:  # A task may ignore its result after storing it and telling its chord itself.
                cut = (
                    state == states.IGNORED and messages.has_waiters(message) and not self._stored()
                )
            return Ending("completed", cause="cut") if cut else endings.COMPLETED
        if ending is endings.COMPLETED and self._stored() is endings.COMPLETED:
            return ending  # Only a hook failed.
        if not state and self._error:
            return unstored(self._binding.app, self._error)
        self._error = result
        return Ending("failed", error=type(result).__name__, traced=bool(state))

    def _is_dropped_for_good(self, rejection: Reject) -> bool:
        """A rejected task is queued, as the broker may bring it back. But where that cannot happen
        and no deadline would end the wait, its callers would hang."""
        dead_letters = self._binding.app.connection_for_read().transport.driver_type == "amqp"
        comes_back = self.task.acks_late and (rejection.requeue or dead_letters)
        return not comes_back and self.attempt.root.own == math.inf

    def _stored(self) -> Ending | None:
        return self._binding.queue.stored_ending(self.task.name, self.id)
