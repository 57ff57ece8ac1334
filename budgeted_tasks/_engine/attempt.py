"""One attempt at a task, in the process that runs it: its start, its body and its ending."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

from .._ledger.connection import LedgerUnavailable
from .._ledger.exchanges import Start
from .._ledger.records import Cancel, Ending, News, Result, Send, ms
from .._ledger.status import report_of
from .._resuming.journal import LedgerJournal
from .._scopes import clock
from .._scopes.pools import letting_go
from .._scopes.scope import Run, Scope, Stopped, budget_title, current
from .._scopes.values import span
from . import endings, logs
from .backlog import PAUSE
from .header import Header
from .ladder import Ladder
from .lease import Lease
from .lines import Line
from .queue import Queue, Witness
from .settling import Settling, as_it_stands

logger = logging.getLogger("budgeted_tasks")

#: Whose ending is the task's. "own": the attempt's. "late": the attempt's, in place of `unknown`.
#: "superseded": a newer send's. "lost": another attempt's, or it has one already.
Standing = Literal["own", "late", "superseded", "lost"]


#: Takes the error of a call to Redis, may wait, and says whether to try again.
Wait = Callable[[Exception], bool]


class Limits(NamedTuple):
    """In seconds."""

    budget: float
    soft: float | None
    hard: float | None


def _nothing() -> None:
    pass


class Attempt:
    """Used by the task's thread, except `hear` and `tick`, which its line to the worker calls."""

    #: The deadline of the task's own budget, in Unix seconds.
    own = math.inf
    #: The shared deadline, likewise.
    _shared = math.inf
    #: What it has heard of extensions, which may be before it has a scope to move.
    _moved = News()
    root: Scope
    standing: Standing = "own"
    cancel: Cancel | None = None
    #: When it heard that its worker is shutting down.
    draining_since = math.inf
    #: Whether `finish` has been called, and whether its body is over.
    finished = returned = False
    #: The ending that it settles, and since when.
    settles: tuple[Send, float] | None = None
    _dirty = _reported = _armed = False
    _reported_at = -math.inf
    _safe_reported: float | None = None

    def __init__(
        self, queue: Queue, lease: Lease, line: Line, sent: Header, run: Run, ladder: Ladder
    ) -> None:
        self.queue, self.lease, self.sent, self.run, self.ladder = queue, lease, sent, run, ladder
        self.id, self._line = lease.ticket.attempt, line
        #: Guards `returned` and `standing`, so that a new send knows whether a result will come.
        self._lock = threading.Lock()
        self._confirmed_at = clock.now()
        run.changed, run.flush, run.catch_up = self._changed, self._flush, self._catch_up
        line.attach(self)  # Before the start, so that no news is missed.

    def start(self, *, despite_outage: bool) -> Start | None:
        """`None` if the message must wait for the ledger."""
        try:
            return self.lease.acquire()
        except LedgerUnavailable as error:
            if despite_outage:
                self._confirmed_at = -math.inf  # The worker's next heartbeat records the start.
                return Start("run", own=ms(self.sent.own))
            self._line.tell("waits", self.id, str(error))
            return None

    def open(self, start: Start, limits: Limits, *, resumable: bool) -> None:
        run, lineage, ticket = self.run, self.sent.lineage, self.lease.ticket
        if resumable:  # Its sender may not have known.
            lineage = lineage._replace(keeps=True)
        self._began = clock.unix()
        self.own = self._began + limits.budget if start.own is None else start.own / 1000
        if start.deadline / 1000 < lineage.deadline:
            lineage = lineage.until(start.deadline / 1000)
        self._shared = shared = start.moved / 1000 if start.moved else lineage.deadline
        self.root = Scope(
            run,
            min(self.own, shared) - clock.epoch,
            budget_title(limits.budget) if self.own < shared else "the shared deadline",
            lineage=lineage.beneath(),
        )
        if start.moved or self._moved.deadline or self._moved.own:
            self._extend(News(deadline=start.moved))
        if start.superseded:
            self.standing = "superseded"
        if resumable:
            later = self.queue.backlog.later
            run.journal = LedgerJournal(
                str(run.task_id),
                self.queue.ledger,
                run,
                tag=ticket.tag,
                attempt=self.id,
                later=later,
            )
            run.journal.doubts.update(start.doubts)
        self.ladder.open(self.root, limits.soft, limits.hard)
        self._line.tell("started", self.id, self.own, self._shared, run.grace)

    def call(
        self, body: Callable[[], Any], own: endings.Outcries, wait: Wait
    ) -> tuple[Ending, Any, BaseException | None]:
        """Run the body. Returns its ending, its result and its error."""
        result, error, journal = None, None, self.run.journal
        current.set(self.root)
        try:
            if self.is_overtaken():
                self.root.check()
            with letting_go(self.root):
                result = self.ladder.run_body(partial(journal.run, body) if journal else body)
        except (Exception, Stopped, BaseExceptionGroup) as raised:
            error = raised
        except asyncio.CancelledError as raised:  # No `Exception`, so it would end the process.
            error = futures.CancelledError(*raised.args)
            error.__cause__ = raised
        finally:
            self.ladder.close()
            current.set(None)
        self._line.tell("returned", self.id)
        self._confirm(wait)
        with self._lock:
            self.returned = True
        doubts = sorted(journal.doubts) if journal else []
        try:
            ending = self.ladder.ending or endings.of_body(self.root, error, doubts, own)
            return self._explained(ending) if ending.stops else ending, result, error
        finally:
            error = self.root.interrupted = self.run.overdue = (
                None  # Each leads back to this frame.
            )

    def _explained(self, ending: Ending) -> Ending:
        if ending.state == "cancelled" and self.cancel:
            return ending._replace(by=self.cancel.by)
        if ending.state == "timed_out" and ending.cause is None:
            sent = (self.lease.ticket.try_ or math.inf) / 1000
            queued, ran = max(0.0, self._began - sent), clock.unix() - self._began
            return ending._replace(
                reason=f"{ending.reason} ({span(queued)} queued, {span(ran)} running)"
            )
        return ending

    @property
    def _is_young(self) -> bool:
        """Only an attempt that has run for a while can have been taken for dead unawares."""
        return clock.now() < self._confirmed_at + self.queue.ledger.lease / 2

    def is_overtaken(self) -> bool:
        """It has stalled since it asked to start, and another attempt may have done its work."""
        has_stalled = not self._is_young and self._confirmed_at != -math.inf
        if has_stalled and self.queue.ledger.connection.answers():
            with suppress(LedgerUnavailable):
                if (news := self.lease.check()).lost and not news.late:
                    self.hear(news)
                    return True
        return False

    def has_the_say(self) -> bool:
        """Whether its ending will be the task's, as far as the ledger can tell now."""
        may_have_lost = self.standing == "own" and not (self._is_young or self.finished)
        if may_have_lost and not self.queue.ledger.connection.hangs:
            with suppress(LedgerUnavailable):
                return not self.lease.is_lost()
        return self.standing == "own"

    def _confirm(self, wait: Wait) -> None:
        ledger = self.queue.ledger
        if self.standing != "lost" and self._is_young:
            return
        give_up, connection = clock.now() + 2, ledger.connection
        ask = not connection.hangs or wait(LedgerUnavailable(connection.failure))
        while ask:
            try:
                news = self.lease.check()
            except LedgerUnavailable as error:
                ask = wait(error)
                continue
            self.hear(news)
            if not news.late:
                return
            if not news.settling or clock.now() > give_up:
                self.standing = "late"
                return
            time.sleep(0.05)  # A reaper is storing `unknown`, which must not land on this ending.

    def finish(
        self, ending: Ending, *, settled: bool = False, result: Result | None = None
    ) -> tuple[bool, Send | None]:
        """Record the ending. Returns whether it counted, and the send, if the ledger says so now.
        Otherwise the worker records it when the ledger is back.

        With a `result`, that is stored in the same step, or else the attempt is not `finished`.
        """
        run = self.run
        has_news = run.last_safe_point or run.uncertain or run.failed_call or self._reported
        told, report = ending.as_json(), report_of(run) if has_news else None
        if self.standing == "lost":
            told = {"state": "lost", "late": "stopped" if ending.stops else ending.state}
        at, verdict, send = ms(clock.unix()), None, None
        with suppress(LedgerUnavailable):
            if not self.queue.ledger.connection.hangs:
                verdict, send = self.lease.finish(
                    told,
                    at,
                    report,
                    result,
                    holds=True,
                    settled=settled,
                    unheard=settled and not logs.listens(ending.state),
                    knows=self.standing == "superseded",
                )
        self.finished = result is None or verdict in ("done", "lost")
        if self.finished and verdict is None:
            self._line.tell("unrecorded", self.id, told, at, report)
        return verdict in ("done", None), send

    def settle(self, send: Send, witness: Witness) -> Settling:
        self.settles = (send, clock.now()) if send.outcome else None
        return Settling(self.queue, [send], witness, partial(self._line.tell, "settled", self.id))

    def may_store_its_ending(self) -> bool:
        """Whether the ending that it settles is still its id's, as far as the ledger can tell."""
        with suppress(LedgerUnavailable):
            if self.settles and not self.queue.ledger.connection.hangs:
                send = as_it_stands(self.queue, *self.settles)
                return bool(send and not send.aside)
        return True

    def died(self) -> None:
        """Something has been raised that ends the thread, in a pool that would not say so."""
        self._line.tell("died", self.id)

    def close(self) -> None:
        """The attempt is over. A thread that outlives it has nothing more to report."""
        self.ladder.close()
        self.run.changed = self.run.flush = self.run.catch_up = _nothing
        self._line.detach(self)

    def hear(self, news: News) -> None:
        run = self.run
        if cancel := news.cancel:
            self.cancel = cancel
            run.subtasks_cancelled |= cancel.subtasks
            run.request_stop("cancel", cancel.reason or "")
            self.ladder.obey(cancel)
        if news.deadline or news.own:
            self._extend(news)
        if news.superseded:
            self._give_way()
        if news.lost:
            with self._lock:
                if not self.returned:
                    self.standing = "lost"
            if not news.replaced:
                run.request_stop("lost", "The attempt has lost its lease")
        if news.drain:
            self.draining_since = min(self.draining_since, clock.now())
        if news.drain and run.journal and not self.returned:
            run.journal.requeue("Its worker is shutting down")

    def _extend(self, news: News) -> None:
        self._moved = moved = news.latest_deadlines(self._moved)
        if not hasattr(self, "root"):
            return
        own = max(self.own, (moved.own or 0) / 1000)
        shared = max(self._shared, (moved.deadline or 0) / 1000)
        title = "its extended budget" if own < shared else "the extended deadline"
        if self.root.extend(min(own, shared) - clock.epoch, title):
            self.own, self._shared = own, shared
            if moved.deadline:
                self.run.extended[self.sent.lineage.levels[-1][-1].tag] = shared
        else:
            self._line.tell("stays", self.id, self.own, self._shared)

    def _give_way(self) -> None:
        with self._lock:
            if self.returned or self.standing != "own":
                return
            self.standing = "superseded"
        logger.info("%s was sent again, and that send waits for this attempt", self.run.name)
        self.queue.backlog.later(partial(self.lease.check, knows=True))

    def tick(self, *, at_once: bool) -> None:
        """Called several times a second, once the attempt has lasted that long."""
        if not self._armed and hasattr(self, "root"):
            self._armed = True
            self.ladder.arm()
        run, since = self.run, math.inf if at_once else clock.now() - self._reported_at
        if run.sleeps:
            run.last_safe_point = clock.now()
        moved = run.last_safe_point != self._safe_reported
        if since >= PAUSE if self._dirty else moved and since >= self.queue.ledger.lease / 8:
            self._report()

    def _report(self) -> str:
        urgent, self._dirty = self._dirty, False
        self._reported_at, self._safe_reported = clock.now(), self.run.last_safe_point
        report = report_of(self.run)
        self._line.tell("report", self.id, report, urgent)
        return report

    def _changed(self) -> None:
        self._dirty = self._reported = True

    def _flush(self) -> None:
        self._changed()
        if self.run.uncertain_shown is None:
            self._catch_up(self._report())

    def _catch_up(self, report: str | None = None) -> None:
        if self.queue.ledger.connection.answers():
            with suppress(LedgerUnavailable):
                self.hear(self.lease.check(report))
