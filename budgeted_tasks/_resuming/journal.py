"""Where an attempt's cursors, steps and effects are written: the ledger, or memory."""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._ledger.ledger import Ledger, LedgerUnavailable, Record
from .._scopes import clock
from .._scopes.calls import safe_point, sleep
from .._scopes.scope import Run

#: How long to wait before asking a ledger that is down, or about an effect that is in hand.
PAUSE = 0.25


class NeedsReview(Exception):
    """Going on would be a guess: a person must say whether an effect happened."""

    __module__ = "budgeted_tasks"


class Journal:
    """Keeps progress in memory, for direct calls and eager mode. Only an effect with a scope goes
    to the ledger."""

    def __init__(self, task_id: str, ledger: Callable[[], Ledger]) -> None:
        self.task_id = task_id
        #: The keys of the effects in doubt.
        self.doubts: set[str] = set()
        self._ledger = ledger
        self._identity: dict[str, Any] = {"attempt": secrets.token_urlsafe(9)}
        self._memory: dict[str, Any] = {}
        #: Guards `_in_hand`, so that a requeue never starts just as an effect does.
        self._lock = threading.RLock()
        #: By token, the thread that is between an effect's intent and its outcome.
        self._in_hand: dict[str, int] = {}
        self.new_attempt()

    def new_attempt(self) -> None:
        #: By name, each loop that is under way: its thread, and the key of its item in hand.
        self.loops: dict[str, tuple[int, str]] = {}
        #: By name, each loop that has run to its end: the items of the loops around it.
        self.ended_loops: dict[str, str] = {}

    def read(self, field: str) -> str | None:
        return self._memory.get(field)

    def write(self, field: str, value: str, confirmed: int | None = None) -> None:
        self._memory[field] = value

    def effect(self, op: str, effect: str, scoped: bool, **args: Any) -> Record:
        """One step in an effect's life; `lua/effect.lua` says which."""
        if scoped:
            return self._ledger().run("effect", op=op, effect=effect, **self._identity, **args)
        known: Record = self._memory.get(effect, {"verdict": "new"})
        if op == "done" or known["verdict"] in ("new", "doubt"):
            verdict = {"intend": "doubt", "absent": "new"}.get(op, op)
            self._memory[effect] = {"verdict": verdict, "value": args.get("value")}
        return known if op == "intend" else self._memory[effect]

    @contextmanager
    def in_hand(self, token: str) -> Iterator[bool]:
        """Take an effect in hand; false if another thread has it. The ledger cannot tell that,
        since the threads of an attempt share its lease."""
        thread = threading.get_ident()
        if self._in_hand.get(token) == thread:
            raise RuntimeError("An effect cannot be called from its own do or verify function")
        try:
            with self._lock:
                mine = self._in_hand.setdefault(token, thread) == thread
            yield mine
        finally:
            if self._in_hand.get(token) == thread:
                del self._in_hand[token]
                self._at_rest()

    def _at_rest(self) -> None:
        """Called when progress has been saved, or an effect has been put down."""


class LedgerJournal(Journal):
    """The journal of a resumable task's attempt in a worker."""

    def __init__(
        self,
        task_id: str,
        ledger: Ledger,
        run: Run,
        *,
        tag: str,
        attempt: str,
        later: Callable[[Callable[[], object]], None],
    ) -> None:
        super().__init__(task_id, lambda: ledger)
        self._run = run
        self._identity = {"tag": tag, "attempt": attempt}
        self._later = later
        self._progressed = False
        self._requeue: tuple[str, bool] | None = None

    def read(self, field: str) -> str | None:
        return self._call("journal", field=field).get("value")

    def write(self, field: str, value: str, confirmed: int | None = None) -> None:
        self._call("journal", field=field, value=value, confirmed=confirmed)
        self._progressed = True
        self._at_rest()

    def effect(self, op: str, effect: str, scoped: bool, **args: Any) -> Record:
        asked = clock.now()
        reply = self._call("effect", op=op, effect=effect, **args)
        if op == "intend" and clock.now() > asked + self._ledger().lease / 4:
            # After a stall, the answer may be stale: another attempt may have done the effect.
            reply = self._call("effect", op=op, effect=effect, **args)
        self._progressed |= op == "done"
        return reply

    def requeue(self, reason: str, *, after_progress: bool = False) -> None:
        """Stop the attempt so that another goes on, but never in the middle of an effect.

        `after_progress` keeps a task that gets nowhere from being queued again for ever.
        """
        if self._requeue is None or not after_progress:
            self._requeue = (reason, after_progress)
        self._at_rest()

    def _at_rest(self) -> None:
        if self._requeue and (self._progressed or not self._requeue[1]):
            with self._lock:
                if not self._in_hand:
                    self._run.request_stop("requeue", self._requeue[0])

    def _call(self, script: str, **args: Any) -> Record:
        """Wait out an outage. A stop that ends the wait leaves a write to the backlog."""

        def call() -> Record:
            return self._ledger().run(script, **self._identity, **args)

        writes = "value" in args or args.get("op", "intend") != "intend"
        while True:
            try:
                reply = call()
                break
            except LedgerUnavailable:
                try:
                    sleep(PAUSE)
                except BaseException:
                    if writes:
                        self._later(call)
                    raise
        if reply["verdict"] == "missing":
            # So that a task which catches the error cannot end as completed.
            self.doubts.add("any that it made before the ledger lost its record")
            raise NeedsReview(
                "The ledger has lost this task's record, so going on could repeat work"
            )
        if reply["verdict"] == "lost":
            self._run.request_stop("lost", "The attempt has lost its lease")
            safe_point()
            # Not even a shield lets an attempt write without its lease.
            raise NeedsReview("The attempt has lost its lease, so it can record no progress")
        return reply
