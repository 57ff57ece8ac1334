"""An attempt's dealings with the ledger, from its own process or from its worker's main one."""

import time
from functools import partial
from typing import Protocol

from .._ledger.exchanges import Check, Start
from .._ledger.records import Json, Kept, News, Result, Send, Terms, Ticket, ms
from .._scopes import clock
from .backlog import PAUSE
from .queue import Queue

#: How long a message waits in its process for an earlier attempt, or its sender, to be done.
PATIENCE = 2.0


class Delivery(Protocol):
    """The message that an attempt is for."""

    @property
    def is_redelivered(self) -> bool: ...

    def record(self, *, running: bool) -> None:
        """Give it a row: it was sent without the ledger or the library, or Redis has lost that."""

    def whole(self) -> Kept | None: ...

    def is_large(self) -> bool:
        """Whether its hooks want its arguments, and those are too large to copy beforehand."""

    def store_again(self, send: Send) -> None:
        """Put the send's ending back in the result backend, over what this attempt stored."""


class Lease:
    """Every method may raise `LedgerUnavailable`."""

    def __init__(self, queue: Queue, ticket: Ticket, terms: Terms, delivery: Delivery) -> None:
        self.ledger, self.ticket = queue.ledger, ticket
        self._terms, self._delivery = terms, delivery

    def acquire(self) -> Start:
        """Ask to start. With any verdict but "run", the message has been dealt with."""
        reply = self._start()
        if reply.verdict == "run":
            return reply
        if reply.verdict in ("soon", "dying"):
            # A retry usually overlaps the attempt that sent it by a moment, and so does a message
            # that the broker brings back after a death.
            give_up, pause = clock.now() + PATIENCE, 0.002
            while reply.verdict in ("soon", "dying") and clock.now() < give_up:
                time.sleep(pause)
                pause = min(2 * pause, PAUSE)
                reply = self._start(impatient=clock.now() >= give_up)
        # An early acknowledgement that came too late is no reason to run a task twice.
        is_spare = self._delivery.is_redelivered and not self._terms.redelivers
        if reply.verdict == "soon" or (reply.verdict in ("busy", "dying") and not is_spare):
            self.park()
        return self._discarded(reply)

    def _discarded(self, reply: Start) -> Start:
        if reply.verdict != "run" and reply.kept == "large":
            self.park(only_keep=True)
        return reply

    def _start(self, *, running: bool = False, impatient: bool = False) -> Start:
        if self._terms.clock:  # It may have waited, or have run for long.
            self._terms = self._terms._replace(clock=ms(time.time()))
        reply = self.ledger.start(self.ticket, self._terms, running=running, impatient=impatient)
        if reply.verdict == "missing":
            self._delivery.record(running=running)
            reply = self.ledger.start(self.ticket, self._terms, running=running, impatient=True)
        if reply.verdict == "run" and (reply.send, reply.try_) != self.ticket[1:3]:
            self.ticket = self.ticket._replace(send=reply.send, try_=reply.try_)
        return reply

    def screen(self, *, revoked: bool) -> Start:
        """Ask whether it may start, but start nothing."""
        reply = self.ledger.screen(self.ticket, self._terms, revoked=revoked)
        if reply.verdict == "missing":
            self._delivery.record(running=False)
            reply = self.ledger.screen(self.ticket, self._terms, revoked=revoked)
        return self._discarded(reply)

    def park(self, *, only_keep: bool = False) -> None:
        """Give the ledger the message, before the broker is told to let go of it. On Redis, two
        copies share one delivery tag, so acknowledging either would lose both."""
        self.ledger.park(self.ticket, self._delivery.whole(), only_keep=only_keep)

    def leave_arguments(self) -> None:
        """For an ending whose hooks a reaper will call, in a worker that may lack the message."""
        if self._delivery.is_large():
            self.park(only_keep=True)

    def check(self, report: str | None = None, *, knows: bool = False) -> News:
        news = self.ledger.beat(self.ticket.worker, [Check(self.ticket, report, knows)]).news[0]
        return self.recovered() if news.missing else news

    def is_lost(self) -> bool:
        """Unlike `check`, this is not taken as a sign that the worker is alive."""
        for send in self.ledger.read([self.ticket.tag]):
            if isinstance(send, Send):
                is_anothers = send.attempt.id not in ("", self.ticket.attempt)
                return bool(send.outcome or send.attempt.dead or is_anothers)
        return False

    def recovered(self) -> News:
        """Record the start of an attempt that is under way."""
        return News(lost=self._start(running=True).verdict != "run")

    def finish(
        self,
        ending: Json,
        at: int | None,
        report: str | None,
        result: Result | None = None,
        *,
        with_message: bool = False,
        **how: bool,
    ) -> tuple[str, Send | None]:
        """As `Ledger.finish`, but it records the start first if Redis has lost that."""
        message = self._delivery.whole() if with_message else None
        finish = partial(
            self.ledger.finish, self.ticket, ending, at, report, result, message, **how
        )
        verdict, send = finish()
        if verdict == "missing" and not self.recovered().lost:
            verdict, send = finish()
        has_stored = ending["state"] in ("completed", "failed", "queued") and not result
        ended = send.outcome if verdict == "lost" and send and send.has_id else None
        if send and ended and ended.stops and has_stored:
            # It stalled after the check of its row, or could not make that check.
            self._delivery.store_again(send)
        return verdict, send
