"""The one way into settling, for every ending, from any cause and in any process."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

from .._ledger.connection import LedgerUnavailable
from .._ledger.exchanges import Settled
from .._ledger.records import Ending, Json, Send
from .._scopes import clock
from .._scopes.critical import critical
from . import endings
from .lease import PATIENCE
from .queue import Queue, Settlement, Witness

logger = logging.getLogger("budgeted_tasks")

#: How long a row waits after a failure to settle it.
_RETRY = 2.0
#: How long an ending waits for a worker that knows its hooks, or has the arguments for them.
_OTHERS = 600.0
_UNSEEN = Witness()

#: While an ending is released: what to call just before each write to the result backend.
before_writing: ContextVar[Callable[[], None] | None] = ContextVar(
    "budgeted_tasks.before_writing", default=None
)


class Overtaken(Exception):
    """This process has stalled as it released an ending, and the row has changed meanwhile."""


def as_it_stands(queue: Queue, send: Send, since: float) -> Send | None:
    """A send whose ending this process took up at `since`, and may have stalled on. `None` if it
    has been resumed meanwhile. It is `aside` if its id's result is no longer this ending: the
    steps after it are still to be told."""
    is_late = clock.now() >= since + min(queue.ledger.lease, PATIENCE) / 2
    now = queue.ledger.reread(send) if is_late or send.reserved else None
    if now is None:
        return send
    if now.outcome is None or now.outcome.at != send.ending.at:
        has_ended_late = now.outcome and now.outcome.replaces and now.resumed == send.resumed
        return replace(send, aside=True) if has_ended_late else None
    return replace(send, aside=True) if now.aside else send  # A new send has waited no longer.


class Settling:
    """Releases the callers of sends that the ledger has just given to this process.

    If a worker holds them, `finish` must follow for each of `released`. Otherwise this is a
    caller's process, which only saves its callers the wait for a worker.

    A pool process gives `leave_to_worker` what it cannot tell the ledger. Its worker would
    otherwise take the rows for forgotten, and have their hooks called again.
    """

    @critical
    def __init__(
        self,
        queue: Queue,
        sends: Sequence[Send],
        witness: Witness = _UNSEEN,
        leave_to_worker: Callable[[list[Json]], None] | None = None,
    ) -> None:
        self._queue, self._began, self._leave_to_worker = queue, clock.now(), leave_to_worker
        self._holder = sends[0].holder if sends else None
        self.released: list[Settlement] = []
        over = [settled for send in sends if (settled := self._advance(send, witness))]
        if self._holder:
            self._let_go(over)
        elif over:
            with suppress(LedgerUnavailable):  # They fall due by themselves in a moment.
                queue.ledger.settled(None, [Settled(each.send, again=0) for each in over])

    def _advance(self, send: Send, witness: Witness) -> Settled | None:
        """Returns what to tell the ledger, unless that must wait for the hooks."""
        queue = self._queue
        try:
            if send.phase == "orphaned":
                buried = queue.ledger.bury(send, endings.after_death(send, self._left_by(send)))
                if buried is None:
                    return None
                send = buried
            if send.phase == "resending":
                queue.resend(send)
                return Settled(send)
            return self._release_if_it_stands(send, witness)
        except Exception:
            level = logging.ERROR if self._holder else logging.WARNING
            logger.log(level, "%s is left to be settled later", send, exc_info=True)
            return Settled(send, again=_RETRY)

    def _left_by(self, send: Send) -> Ending | None:
        """The ending that a dead attempt has stored."""
        stored = self._queue.stored(send.name, send.id)
        if stored and stored.is_from_before(send):
            # After a stall, another reaper may have stored an ending since.
            now = self._queue.ledger.reread(send)
            if now and (now.phase, now.holder) == (send.phase, send.holder):
                self._queue.forget(send.name, [send.id])  # Celery would never overwrite a SUCCESS.
            return None
        return stored.ending if stored else None

    def _release_if_it_stands(self, taken: Send, witness: Witness) -> Settled | None:
        def check() -> None:
            if as_it_stands(self._queue, taken, self._began) != send:
                raise Overtaken

        token = before_writing.set(check)
        try:
            while send := as_it_stands(self._queue, taken, self._began):
                try:
                    return self._release(send, witness)
                except Overtaken:
                    logger.warning("%s has changed while this process stalled", send)
        finally:
            before_writing.reset(token)
        return None

    def _release(self, send: Send, witness: Witness) -> Settled | None:
        queue = self._queue
        settlement = queue.settlement(send, witness)
        if not self._holder and settlement.needs_a_worker:
            return Settled(send)
        if send.has_id and send.follows and not send.started:
            queue.forget(send.name, [send.id])  # Celery would never overwrite a SUCCESS.
        elif send.has_id and send.gives_way_to("failed") and send.ending.state != "failed":
            stored = settlement.earlier_result()
            holds = stored and send.gives_way_to(stored.ending.state)
            if stored and holds and not settlement.is_own_fallback(stored):
                if stored.ending.state == "failed":  # The rows of its steps still wait.
                    failure = stored.ending._replace(at=send.ending.at, traced=True)
                    queue.settlement(replace(send, outcome=failure), witness).release()
                return Settled(send, state=stored.ending.state)
        is_overruled = send.late == "completed" and send.ending.cause != "adopted"
        if send.has_id and is_overruled and send.ending.stops:
            queue.forget(send.name, [send.id])  # The success of an attempt that was given up.
        settlement.release()
        if send.next and not send.aside and self._holder:
            queue.forget(send.name, [send.id])  # The next send's caller must not get this result.
        if not self._holder:
            return Settled(send)
        waited = clock.unix() - send.ending.at / 1000
        if send.foreign and send.kept in ("whole", "large") and waited < _OTHERS:
            return Settled(send, again=_RETRY)  # Its own workers may only be restarting.
        if send.kept == "large" and settlement.wants_message:
            if waited < _OTHERS:  # The message's arrival makes it due at once.
                return Settled(send, again=min(max(_RETRY, waited), _OTHERS - waited))
            logger.warning("The message of %s has not come, so its hooks get no arguments", send)
        self.released.append(settlement)
        return None

    def finish(self, settlements: Sequence[Settlement]) -> None:
        """Call the hooks of released endings, and let go of their rows."""
        for settlement in settlements:
            send = settlement.send
            try:
                # A hook that kills each process that calls it must not take every worker in turn.
                if send.deaths < endings.MAX_DEATHS and self._still_holds(send):
                    settlement.finish()
            except Exception:
                logger.exception("The hooks of %s could not be called", send)
        self._let_go([Settled(settlement.send) for settlement in settlements])

    @property
    def _is_late(self) -> bool:
        return clock.now() >= self._began + self._queue.ledger.lease / 2

    def _still_holds(self, send: Send) -> bool:
        """After a stall or an outage, another worker may have called the hooks already."""
        if not self._is_late:
            return True
        try:
            now = self._queue.ledger.reread(send)
        except LedgerUnavailable:
            return True
        return now is None or now.holder == send.holder

    def _let_go(self, settled: Sequence[Settled]) -> None:
        call = partial(self._queue.ledger.settled, self._holder, settled)
        try:
            if settled:
                call()
        except LedgerUnavailable:
            if self._leave_to_worker:
                self._leave_to_worker([each.as_json() for each in settled])
            else:
                self._queue.backlog.later(call)
