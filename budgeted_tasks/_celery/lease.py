"""An attempt's dealings with the ledger: getting the lease, keeping it, and giving it up."""

import logging
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from .._ledger.ledger import LedgerUnavailable, Record, ms, present
from .._ledger.presence import PAUSE, Hold
from .._ledger.status import report_of
from .._scopes import clock
from .._scopes.lineage import tag_of
from .._scopes.scope import Run
from . import header, hooks, ladder, logs, messages, patience, publishing, recording
from .binding import Binding
from .endings import Ending
from .header import Header
from .settling import release_early
from .workflow import Message

logger = logging.getLogger("budgeted_tasks")

#: Under this name in a request's properties, the main process puts a `Briefing`.
BRIEFING = "budgeted_tasks"
#: How long a message waits in its process, for the ledger or for an earlier attempt.
PATIENCE = 2.0


def _nothing() -> None:
    pass


class Briefing(NamedTuple):
    """What only a worker's main process knows of an attempt."""

    attempt: str
    pool: str = "solo"
    #: The worker's name, if it sends task events.
    events: str | None = None
    serializer: str | None = None
    #: The time limits on the worker's command line.
    soft_limit: float | None = None
    hard_limit: float | None = None

    @classmethod
    def of(cls, message: Message) -> "Briefing":
        given = (message.get("properties") or {}).get(BRIEFING)
        return cls(*given) if given else cls(secrets.token_urlsafe(9))


class Lease(Hold):
    """Used by the task's thread, except `beat` and `hear`, which the presence's threads call."""

    def __init__(
        self,
        binding: Binding,
        task: Any,
        message: Message,
        sent: Header,
        briefing: Briefing,
        run: Run,
        on_force: Callable[[bool], object],
    ) -> None:
        super().__init__(tag_of(message["id"]))
        self.binding, self.presence, self.task = binding, binding.presence, task
        self.message, self.sent, self.briefing, self.run = message, sent, briefing, run
        self.attempt, self.gen, self.renewed = briefing.attempt, sent.gen or 0, math.inf
        #: Who cancelled the task.
        self.cancelled_by: str | None = None
        #: Whether `finish` has been called, and the record that it returned.
        self.finished = False
        self.record: Record | None = None
        #: Whether the ending waits in the presence's backlog, which then lets go of the lease.
        self.deferred = False
        #: Whether its worker is shutting down.
        self.draining = False
        #: Whether a caller has sent the task again since this attempt began.
        self.superseded = False
        self._on_force, self._reported = on_force, False
        run.changed, run.flush = self._changed, self._flush

    def acquire(self) -> Record:
        """Ask to start. With any verdict but "run", the message has been dealt with."""
        self.presence.holds.add(self)  # Before the start, so that no push is missed.
        give_up, pause = clock.now() + PATIENCE, 0.002
        while True:
            try:
                reply = self._start()
                if reply["verdict"] != "busy":
                    return reply
                # A retry usually overlaps the attempt that sent it by a moment.
                if not reply["newer"] or clock.now() >= give_up:
                    self._park()
                    return reply
            except LedgerUnavailable:
                # A resumable task would start without its progress and its effects in doubt.
                if self.binding.settings.run_on_outage and not self.task.resumable:
                    self.renewed = -math.inf  # The next heartbeat records the start.
                    return present(verdict="run", own=ms(self.sent.own))
                if clock.now() >= give_up and self._put_back():
                    return {"verdict": "put back"}
            time.sleep(pause)
            pause = min(2 * pause, PAUSE)

    def _start(self, *, running: bool = False) -> Record:
        task, ledger, asked_at = self.task, self.binding.ledger, clock.now()
        args = {
            "tag": self.tag,
            "gen": self.gen or None,
            "reopens": self.sent.call or None,
            "attempt": self.attempt,
            "owner": self.presence.id,
            "worker": self.message.get("hostname"),
            "budget": ms(task.budget_limits.budget),
            "needs": ms(task.budget_limits.needs) or None,
            "learns": task.budget_limits.learns or None,
            "redelivers": task.acks_late or None,
            "survives": messages.retries_a_death(task, self.message) or None,
            "resumable": task.resumable or None,
            "note": ladder.SHORTCOMINGS.get(self.briefing.pool),
            "running": running or None,
        }
        reply = ledger.run("start", **args)
        if reply["verdict"] == "missing":
            self._record_send(running)
            reply = ledger.run("start", **args)
        if reply["verdict"] == "run":
            self.gen, self.renewed = reply["gen"], asked_at
            if "stale" in reply and not running:  # Celery would never overwrite a SUCCESS.
                hooks.guarded(recording.forget, task.backend, [self.message["id"]])
            if reply.get("kept") != "whole" and messages.needs_arguments(task, self.message):
                self._park(quiet=True)  # Its sender knew the task as it used to be.
        return reply

    def _record_send(self, running: bool) -> None:
        """The message was sent without the ledger or the library, or Redis has lost its record."""
        message, sent = self.message, self.sent
        repeated = message.get("retries") or message["delivery_info"].get("redelivered")
        again = running or sent.again or bool(sent.gen and repeated)
        recording.record_send(
            self.binding,
            message,
            sent._replace(gen=self.gen or int(clock.unix() * 1000), again=again),
            self.briefing.serializer or self.task.serializer,
            how="seen",
            reopens=sent.call or None,
            bare=header.NAME not in message or None,
        )

    def _park(self, *, quiet: bool | None = None) -> None:
        serializer = self.briefing.serializer or self.task.serializer
        kept = messages.keep(self.binding.app, self.message, serializer, whole=True)
        self.binding.ledger.run("park", kept, tag=self.tag, gen=self.gen or None, quiet=quiet)

    def _put_back(self) -> bool:
        """Return the message to the queue, so that this process is free for other work."""
        try:
            options = {"countdown": PATIENCE, "serializer": self.briefing.serializer}
            publishing.send_again(self.binding, self.message, "verbatim", **options)
        except Exception:
            return False  # The broker is down too, so the message is safest here.
        # A start that timed out may have taken place all the same.
        given_back = {"tag": self.tag, "attempt": self.attempt, "ending": {"state": "queued"}}
        self.presence.later(lambda: self.binding.ledger.run("finish", **given_back, unused=True))
        logger.warning("%s goes back on the queue: the ledger's Redis is down", self.run.name)
        return True

    def confirm(self) -> None:
        """After a stall or an outage, learn whether this attempt still has a say."""
        fresh = clock.now() < self.renewed + 0.75 * self.binding.ledger.lease
        if fresh and self.presence.listening.is_set():
            return None
        with suppress(LedgerUnavailable):
            if not self.binding.ledger.hangs:
                return self.presence.renew([self])
        while patience.waited(self.binding):
            with suppress(LedgerUnavailable):
                return self.presence.renew([self])

    def finish(self, ending: Ending, *, settled: bool = False) -> Record | None:
        """Record the ending, now or when the ledger is back. Returns the record, if it was now and
        the attempt still had its lease."""
        record_it = partial(self._finish, ending, settled, clock.unix())
        with suppress(LedgerUnavailable):
            if not self.binding.ledger.hangs:
                self.record, self.finished = record_it(self.presence.id), True
                return self.record
        self.finished = self.deferred = True

        def late() -> None:
            record = record_it(None)
            self.presence.holds.discard(self)
            if record and record.get("owner") == self.presence.id:  # Only the reply was lost.
                back = [{"tag": self.tag, "retry": 0}]
                self.binding.ledger.run("settled", owner=self.presence.id, records=back)
            if record and settled and "ended" in record:
                logs.observe(record)

        self.presence.later(late)
        return None

    def _finish(self, ending: Ending, settled: bool, at: float, owner: str | None) -> Record | None:
        run, ledger = self.run, self.binding.ledger
        has_news = run.last_safe_point or run.uncertain or run.failed_call
        args = {
            "tag": self.tag,
            "attempt": self.briefing.attempt,
            "ending": ending.fields(),
            "report": report_of(run) if has_news or self._reported else None,
            "owner": owner,
            "at": ms(at),
            "settled": settled or None,
            "unheard": (settled and not logs.listens(ending.state)) or None,
        }
        reply = ledger.run("finish", **args)
        if reply["verdict"] == "missing" and self._start(running=True)["verdict"] == "run":
            reply = ledger.run("finish", **args)
        self.attempt = None  # From here on, heartbeats renew the lease of the ending.
        record: Record | None = reply.get("record")
        if reply["verdict"] == "done":
            return record
        if record and record["state"] == "unknown" and ending.state in ("completed", "failed"):
            # It stalled between the check of its lease and Celery's write of its result.
            recording.forget(self.task.backend, [record["id"]])
            release_early(self.binding, record, self.message)
        return None

    def close(self) -> None:
        """The attempt is over. A thread that outlives it has nothing more to report."""
        self.run.changed = self.run.flush = _nothing
        if not self.deferred:
            self.presence.holds.discard(self)

    def _changed(self) -> None:
        if not self.dirty:
            self.dirty = self._reported = True
            self.presence.wake(PAUSE)

    def _flush(self) -> None:
        self._changed()
        if self.run.uncertain_shown is None and self.binding.ledger.answers():
            with suppress(LedgerUnavailable):
                self.presence.renew([self])

    def concerns(self, tag: str) -> bool:
        return tag in self._tags

    @cached_property
    def _tags(self) -> set[str]:
        return messages.tags_around(self.message, self.sent.lineage)

    def beat(self) -> Record:
        self.dirty = False
        return {**super().beat(), "report": report_of(self.run)}

    def hear(self, news: Record) -> None:
        if self.attempt is None:
            return
        if news.get("missing"):
            news = {"lost": self._start(running=True)["verdict"] != "run"}
        flag, since = news.get("flag"), self.sent.lineage.since
        if flag and flag["at"] >= since:
            self.cancelled_by = self.cancelled_by or flag.get("by")
            self.run.request_stop("cancel", flag.get("reason", ""))
            if flag.get("force", -1) >= since:
                self._on_force(bool(flag.get("kill")))
        if news.get("tag") == self.tag and news.get("gen", 0) > self.gen:
            self.superseded = True
            logger.info("%s was sent again, and that send waits for this attempt", self.run.name)
        if news.get("lost"):
            self.run.request_stop("lost", "The attempt has lost its lease")
        if news.get("drain") and self.run.journal:
            self.draining = True
            self.run.journal.requeue("Its worker is shutting down")
