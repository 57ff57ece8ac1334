"""Takes up what is due in the ledger: dead attempts, stopped queued tasks, unsettled endings."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

from celery import states

from .._ledger.ledger import BATCH, LedgerUnavailable, Record
from .._ledger.presence import Hold
from .._scopes import clock
from . import databases, endings, forks, hooks, messages, publishing, recording
from .binding import Binding
from .settling import NO_FALLBACK, Displacement, Settlement, backend_of, stored
from .workflow import Message

logger = logging.getLogger("budgeted_tasks")

#: How often a worker asks what is due, with the default lease.
TICK = 0.25
#: How long a record waits after a failure to settle it, in milliseconds.
RETRY = 2000
#: How many rounds the hooks may fall behind before this worker leaves the reaping to others.
BEHIND = 2400
#: For how many milliseconds an ending waits for a worker that can deal with all of it.
_OTHERS = 600_000


def release(
    binding: Binding,
    records: list[Record],
    message: Message | None = None,
    error: BaseException | None = None,
) -> list[Settlement]:
    """Release the callers of records that this process has leased. `finish` does the rest."""
    hooks.guarded(databases.close)  # Celery 5.5 leaves one open between tasks.
    settlements, done = [], []
    for record in records:
        try:
            outcome = _release(binding, record, message, error)
        except Exception:
            logger.exception("%s[%s] cannot be settled yet", record["name"], record["id"])
            outcome = {"retry": RETRY}
        if isinstance(outcome, Settlement):
            settlements.append(outcome)
        else:
            done.append({"tag": record["tag"], **outcome})
    hooks.guarded(databases.close)
    _let_go(binding, done)
    return settlements


def _release(
    binding: Binding, record: Record, message: Message | None, error: BaseException | None
) -> Settlement | Record:
    meta, foreign = None, record.get("foreign")
    if (
        record["state"] == "running"
        or (record["state"] == "failed" and error is None)
        or record.get("undelivered")
        or record.get("cause") == "adopted"
    ):
        meta = stored(binding, record["name"], record["id"])
    found = endings.in_backend(meta)
    if record["state"] == "running":
        ending, owner = endings.after_death(record, found).fields(), binding.presence.id
        reply = binding.ledger.run(
            "finish", tag=record["tag"], attempt=owner, owner=owner, ending=ending, death=True
        )
        record = reply.get("record", {})
        if reply["verdict"] != "done" or "lease" not in record:
            return {}
    elif record.get("undelivered") and found and not found.stops:
        if "stale" in record:  # The result is an earlier send's.
            recording.forget(backend_of(binding, record["name"]), [record["id"]])
        elif meta and not _is_our_fallback(binding, record, meta):
            return {"state": found.state}  # A worker that lacks the library has run it.
        meta = None
    if record["state"] == "queued":
        message = messages.recall(binding.app, binding.ledger, record)
        countdown = None
        if "survives" in record and "deaths" in record:
            message["retries"] = message.get("retries", 0) + 1
            countdown = getattr(binding.app.tasks.get(record["name"]), "default_retry_delay", None)
        # `expires` limits the wait for a first start, which is over.
        publishing.send_again(binding, {**message, "expires": None}, "resend", countdown=countdown)
        return {}
    if meta and meta["status"] == states.FAILURE and record["state"] == "failed":
        error = meta["result"]
    kind = Displacement if "displaced" in record else Settlement
    settlement = kind.of(binding, record, message, error)
    settlement.release()
    if meta and meta["status"] == states.SUCCESS and settlement.message.get("chord"):
        settlement.tell_chord(states.SUCCESS, meta["result"])  # It may have died before doing so.
    if (
        foreign
        and record.get("kept") == "whole"
        and clock.unix() * 1000 < record["ended"] + _OTHERS
    ):
        return {"retry": RETRY}  # It has hooks, and its own workers may only be restarting.
    return settlement


def _is_our_fallback(binding: Binding, record: Record, meta: dict[str, Any]) -> bool:
    """An earlier try to settle it may have stored that. It can bear no mark: django-celery-results
    keeps only the value."""
    if "deaths" in record:
        return True
    fallback = Settlement.of(binding, record, None).fallback
    return fallback is not NO_FALLBACK and bool(meta["result"] == fallback)


def finish(binding: Binding, settlements: list[Settlement], **how: Any) -> None:
    """Call the hooks of released endings, and give up their leases."""
    for settlement in settlements:
        hooks.guarded(settlement.finish, **how)
    hooks.guarded(databases.close)
    _let_go(binding, [{"tag": settlement.record["tag"]} for settlement in settlements])


def _let_go(binding: Binding, records: list[Record]) -> None:
    if records:
        presence = binding.presence
        presence.insist(lambda: binding.ledger.run("settled", owner=presence.id, records=records))


class Reaper:
    """Two threads in a worker's main process, so that neither a full pool nor a slow hook keeps
    callers waiting."""

    def __init__(self, binding: Binding, events: Callable[[], str | None]) -> None:
        self._binding, self._events = binding, events
        self._stopping = threading.Event()
        self._released: queue.Queue[tuple[list[Settlement], set[Hold]] | None] = queue.Queue(BEHIND)
        self._threads = [
            threading.Thread(target=job, name=f"budget{job.__name__}", daemon=True)
            for job in (self._reap, self._call_hooks)
        ]
        self._names, self._announced = "", -float("inf")

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(5)

    def announce(self) -> None:
        app = self._binding.app
        kinds = {name: messages.kind_of(app, name) or "plain" for name in list(app.tasks)}
        self._names, self._announced = self._binding.ledger.announce(kinds), clock.now()

    def _reap(self) -> None:
        tick, last = min(TICK, self._binding.ledger.lease / 8), False
        while not last:
            last = self._stopping.is_set()  # One more round, for what the shutdown left.
            try:
                while self._round() and not self._stopping.is_set():
                    pass
            except LedgerUnavailable:
                self._announced = -float("inf")  # Redis may come back empty.
            except Exception:
                logger.exception("The reaper failed")
            self._stopping.wait(tick)
        self._released.put(None)

    def _round(self) -> bool:
        binding = self._binding
        if clock.now() > self._announced + 6 * binding.ledger.lease:
            self.announce()
        reply = binding.ledger.run(
            "reap", owner=binding.presence.id, names=self._names, batch=BATCH
        )
        if records := reply.get("records"):
            holds = {Hold(record["tag"]) for record in records}
            binding.presence.holds |= holds
            with forks.held_off():
                released = release(binding, records)
            self._released.put((released, holds))
        return bool(reply["more"])

    def _call_hooks(self) -> None:
        while (batch := self._released.get()) is not None:
            with forks.held_off():
                finish(self._binding, batch[0], events=self._events())
            self._binding.presence.holds -= batch[1]
