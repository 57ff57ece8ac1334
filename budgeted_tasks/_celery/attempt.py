"""One attempt of a budgeted task in a worker: its start, its body and its ending."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent import futures
from functools import cache
from typing import Any, NoReturn

from celery import states
from celery.app.trace import TraceInfo, trace_ok_t
from celery.exceptions import Ignore, Reject, Retry

from .._ledger.ledger import Record
from .._resuming.journal import LedgerJournal, NeedsReview
from .._scopes import clock
from .._scopes.lineage import NOTHING
from .._scopes.scope import Run, Scope, Stopped, budget_title, current
from .._scopes.values import span
from . import endings, header, hooks, ladder, logs, messages, private, reaper, sender
from .binding import Binding
from .endings import Ending
from .header import Header
from .lease import Briefing, Lease
from .settling import Settlement, stored_ending
from .workflow import Message

logger = logging.getLogger("budgeted_tasks")


@cache
def _ignored() -> Any:
    return trace_ok_t(hooks.info_of(Ignore()), TraceInfo(states.IGNORED), None, None)


class Attempt:
    """`trace` stands around Celery's tracer, which in turn comes to `call` for the body."""

    def __init__(self, binding: Binding, task: Any, request: dict[str, Any]) -> None:
        self.binding, self.task, self.id = binding, task, request["id"]
        # Celery 5.5 takes the next step off the request's own list.
        self.message = message = {**request, "chain": list(request.get("chain") or ())}
        self.briefing = Briefing.of(message)
        self._bad_header: ValueError | None = None
        try:
            sent = messages.header_of(message)
        except ValueError as error:
            sent, self._bad_header = Header(messages.lineage_of(message)), error
        if not isinstance(request.get(header.NAME), dict | None) and not self._bad_header:
            # A bare duration must not start anew for a retry or the next step.
            request[header.NAME] = message[header.NAME] = header.encode(sent)
        grace = task.budget_limits.grace_in(binding)
        self.run = Run(f"{task.name}[{self.id}]", grace, in_worker=True)
        self.ladder = ladder.InProcess(self.run, self.briefing.pool)
        self.lease = Lease(binding, task, message, sent, self.briefing, self.run, self.ladder.force)
        #: The deadline of the task's own budget, in Unix seconds.
        self.own = math.inf
        self.entered = False
        #: Set when a retry failed to reach the broker.
        self.unsent = False
        #: Set when the task has sent its replacement, which the ledger may have been down for.
        self.replaced = False
        #: How the messages that the attempt has sent follow from it.
        self._sent: set[str | None] = set()
        self.ending: Ending | None = None
        self._error: BaseException | None = None
        #: A stop, once its waiters have been released. Its hooks come after the tracer's.
        self._released: Settlement | None = None

    def trace(self, tracer: Callable[[], Any]) -> Any:
        """A message that may not run never reaches the tracer, so it touches no result."""
        lease, outcome = self.lease, None
        running, scope = sender.running.set(self), current.set(None)
        try:
            reply = lease.acquire()
            if reply["verdict"] == "run":
                self._open(reply)
                outcome = self._traced(tracer)
                current.set(None)
                if not lease.finished:  # A stop is recorded before the tracer sees it.
                    self._conclude(outcome)
                self._settle()
        finally:
            self.ladder.close()
            current.reset(scope)
            sender.running.reset(running)
            lease.close()
            self._break_cycles(outcome)
        return outcome or _ignored()

    def _break_cycles(self, outcome: Any) -> None:
        """A stop's traceback leads to the tracer's frame, which holds billiard's 400 KB copy of it.
        Each would stay until a full garbage collection."""
        if self.ending and self.ending.stops and outcome and outcome.info:
            for error in (self._error, outcome.info.retval):
                if error is not None:
                    error.__traceback__ = None
        self._error = self._released = None

    def _open(self, reply: Record) -> None:
        task, run, lease, now = self.task, self.run, self.lease, clock.unix()
        lineage = lease.sent.lineage
        self.own = reply["own"] / 1000 if "own" in reply else now + task.budget_limits.budget
        shared = min(lineage.deadline, reply.get("deadline", math.inf) / 1000)
        self._root = Scope(
            run,
            min(self.own, shared) - clock.epoch,
            budget_title(task.budget_limits.budget) if self.own < shared else "the shared deadline",
            lineage=lineage.until(shared).beneath().add(*messages.stamps_of(self.message)),
        )
        self._began = now
        if task.resumable:
            run.journal = LedgerJournal(
                self.id,
                self.binding.ledger,
                run,
                tag=lease.tag,
                attempt=self.briefing.attempt,
                later=lease.presence.later,
            )
            run.journal.doubts.update(reply.get("doubts", ()))
        hard, soft = self.message.get("timelimit") or (None, None)
        soft = soft or task.soft_time_limit or self.briefing.soft_limit
        self.ladder.open(self._root, soft, hard or task.time_limit or self.briefing.hard_limit)

    def _traced(self, tracer: Callable[[], Any]) -> Any:
        try:
            return tracer()
        except Exception as error:  # Most likely, the result backend is down.
            logger.exception("Celery could not finish with %s", self.run.name)
            self._error = self._error or error
            return None
        except BaseException:
            if self.briefing.pool != "prefork":  # There, the main process sees it.
                doom = {"tag": self.lease.tag, "attempt": self.briefing.attempt, "ending": {}}
                self.lease.presence.insist(lambda: self.binding.ledger.run("doom", **doom))
            raise

    def call(self, body: Callable[[], Any]) -> Any:
        """Run the task's body, and turn a stop into something that Celery's tracer can take."""
        self.entered, result, error = True, None, None
        current.set(self._root)
        try:
            if self._bad_header:
                raise self._bad_header
            result = self.ladder.run_body(body)
        except (Exception, Stopped, BaseExceptionGroup) as raised:
            error = raised
        except asyncio.CancelledError as raised:  # No `Exception`, so it would end the process.
            error = futures.CancelledError(*raised.args)
            error.__cause__ = raised
        finally:
            self.ladder.close()
            current.set(None)
        self.lease.confirm()
        doubts = sorted(self.run.journal.doubts) if self.run.journal else []
        ending = self.ladder.ending or endings.of_body(self._root, error, doubts)
        if self.unsent and isinstance(error, Reject) and isinstance(error.reason, Exception):
            error = error.reason  # `retry` rejects the task if the broker refuses the retry.
        self.ending, self._error = ending, error
        stops = ending.stops or ending.resend
        if self.lease.superseded:
            self._give_way(ending, error)
        if error is None and not stops:
            return result
        # What hooks send after a stop or a failure is cleanup, and must run.
        current.set(Scope(Run(), lineage=NOTHING))
        try:
            raise self._stop(ending, error) if stops or error is None else error
        finally:
            error = self._root.interrupted = self.run.overdue = None  # See `_break_cycles`.

    def _give_way(self, ending: Ending, error: BaseException | None) -> None:
        """A newer send's caller must not get this result, unless a workflow goes on with it."""
        waited_on = messages.has_waiters(self.message)
        if ending.state == "failed" or (ending.state == "completed" and not waited_on):
            logger.warning("%s gives way to a newer send", self.run.name, exc_info=error)
            in_workflow = self.message["chain"] or self.message.get("chord")
            if ending.state == "failed" and not in_workflow:  # Otherwise its stand-in calls them.
                hooks.guarded(private.call_errbacks, self.task.backend, self.task.request, error)
            raise Ignore("sent again")

    def _stop(self, ending: Ending, error: BaseException | None) -> Any:
        """Record a stop and release its waiters. Returns what the tracer should see."""
        if ending.state in ("queued", "lost"):
            return Ignore(ending.state)
        if ending.state == "cancelled":
            ending = ending._replace(by=self.lease.cancelled_by)
        elif ending.state == "timed_out" and ending.cause is None:
            queued = span(max(0.0, self._began - (self.lease.gen / 1000 or self._began)))
            times = f"{queued} queued, {span(clock.unix() - self._began)} running"
            ending = ending._replace(reason=f"{ending.reason} ({times})")
        own = error if ending.cause == "soft" or isinstance(error, NeedsReview) else None
        record = self.lease.finish(ending)
        if record and record["state"] != ending.state:
            return Ignore("sent again")
        facts = record or {"id": self.id, "name": self.task.name, **ending.fields()}
        try:
            settlement = Settlement.of(self.binding, facts, self._own_message(facts), own)
            if record:
                settlement.release()
            elif self.lease.deferred and not settlement.end.chord:
                settlement.store(self.message, settlement.error)  # Its caller need not wait.
        except Exception:
            logger.exception("%s is left to be settled later", self.run.name)
            return Ignore(ending.state)
        if record is None:
            return Ignore(ending.state)
        self._released = settlement
        if not settlement.is_failure:
            return Ignore(ending.state)
        request = self.task.request
        request.chain = request.chord = request.errbacks = None  # The settlement has them.
        if settlement.error is not error:
            settlement.error.__cause__ = error
        return settlement.error

    def sending(self, role: str | None, sent: Header, eta: float) -> None:
        """Called for each message that this attempt sends."""
        self._sent.add(role)
        gives_way = self.lease.superseded and not messages.has_waiters(self.message)
        if gives_way and (role == "retry" or self.replaced):
            self.refused(None)
        starts = clock.unix() if eta == math.inf else max(eta, clock.unix())
        if role in ("retry", "replacement") and starts >= min(sent.lineage.deadline, sent.own):
            self.refused({"state": "timed_out"})

    def refused(self, ending: Record | None) -> NoReturn:
        """A retry or a replacement may not be sent, so the task stops now."""
        if ending is None:
            self.run.request_stop("lost")
            stopped = Stopped("lost")
        elif ending["state"] == "cancelled":
            self.lease.cancelled_by = ending.get("by")
            stopped = Stopped("cancel", ending.get("reason", ""))
        else:
            stopped = Stopped("deadline", f"{self._root.ran_out()} before its retry could start")
        self._root.interrupted = self._root.interrupted or stopped
        raise stopped

    def _conclude(self, outcome: Any) -> None:
        """Record a return, a failure or a requeue, now that the result backend holds it."""
        ending = self._as_traced(outcome)
        if ending.cause == "traced":
            settled = not messages.has_waiters(self.message)
        else:
            settled = ending is endings.COMPLETED
        record = self.lease.finish(
            ending, settled=settled and not messages.has_hook(self.task, "on_outcome")
        )
        if record and record.get("resend") and self.lease.draining:
            # On Redis, this worker's last fetch stays open for a second, and gevent fetches for
            # two more. It would take the message back, and keep it until the worker has exited.
            time.sleep(3.2 if self.briefing.pool == "gevent" else 1.2)
        if record and "ended" in record and "lease" not in record:
            logs.observe(record)

    def _as_traced(self, outcome: Any) -> Ending:
        """The body's ending, corrected by what became of it in Celery's tracer."""
        ending, message = self.ending, self.message
        if ending is not None and (ending.state == "lost" or ending.resend):
            return ending
        state = outcome and (outcome.info.state if outcome.info else states.SUCCESS)
        if state == states.REJECTED and self._is_dropped_for_good(outcome.info.retval):
            return Ending("failed", error="Reject")
        if state in (states.RETRY, states.REJECTED) or isinstance(self._error, Retry):
            return endings.QUEUED
        if state == states.IGNORED and self.replaced:
            return endings.QUEUED
        if state in (states.SUCCESS, states.IGNORED):
            if message["chain"]:
                cut = "step" not in self._sent
            else:  # A task may ignore its result after storing it and telling its chord itself.
                cut = (
                    state == states.IGNORED and messages.has_waiters(message) and not self._stored()
                )
            return Ending("completed", cause="cut") if cut else endings.COMPLETED
        if ending is endings.COMPLETED and self._stored() is endings.COMPLETED:
            return ending  # Only a hook failed.
        if outcome:
            self._error = outcome.info.retval
        return Ending("failed", error=type(self._error).__name__, cause=outcome and "traced")

    def _is_dropped_for_good(self, rejection: Reject) -> bool:
        """A rejected task is queued, as the broker may bring it back. But where that cannot happen
        and no deadline would end the wait, its callers would hang."""
        dead_letters = self.binding.app.connection_for_read().transport.driver_type == "amqp"
        comes_back = self.task.acks_late and (rejection.requeue or dead_letters)
        return not comes_back and self._root.own == math.inf

    def _stored(self) -> Ending | None:
        return stored_ending(self.binding, self.task.name, self.id)

    def _own_message(self, record: Record) -> Message | None:
        """`None` if the ending is a replacement's or a newer send's, with waiters of its own."""
        has_its_own = "kept" in record or "stale" in record
        newer = has_its_own and record["gen"] != self.lease.gen and "retry" not in self._sent
        return None if newer else self.message

    def _settle(self) -> None:
        """Do what is left of an ending, if its record is still leased to this process."""
        record, events = self.lease.record, self.briefing.events
        if self._released:
            reaper.finish(self.binding, [self._released], events=events, ran=True)
        elif record and "lease" in record:
            self.lease.renewed = clock.now()
            error = self._error if record["state"] == "failed" else None
            settlements = reaper.release(self.binding, [record], self._own_message(record), error)
            reaper.finish(self.binding, settlements, events=events)
