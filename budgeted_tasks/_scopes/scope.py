"""The one kind of scope behind a task's budget, a block, a stage and a shield."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from . import clock
from .lineage import NOTHING, Lineage
from .values import span

Cause = Literal["cancel", "deadline", "requeue", "lost"]

DEFAULT_GRACE = 5.0

_RANK = {"requeue": 0, "cancel": 1, "deadline": 1, "lost": 2}


class Stopped(BaseException):
    """Raised at a safe point when the work should stop. Clean up and let it pass.

    It is no `Exception`, so `except Exception` and `autoretry_for` cannot swallow it.
    """

    __module__ = "budgeted_tasks"

    def __init__(self, cause: Cause, reason: str = "") -> None:
        super().__init__(cause, reason)
        self.cause = cause
        self.reason = reason

    def __str__(self) -> str:
        return self.reason or self.cause


class DeadlineExceeded(Exception):
    """A task, a block or a stage ran out of time."""

    # Not a TimeoutError: `AsyncResult.get` would take a stored one for its own timeout.
    __module__ = "budgeted_tasks"


class Stop(NamedTuple):
    cause: Cause
    at: float
    reason: str = ""


@dataclass
class StageRun:
    name: str
    budget: float
    started: float
    ended: float | None = None
    #: "running", "completed", "failed", "timed_out" or "stopped".
    state: str = "running"


class Run:
    """What all the scopes of one attempt share. An outermost block outside a task has its own.

    Other threads only call `request_stop` and read; single assignments need no lock.
    """

    def __init__(
        self, name: str = "", grace: float = DEFAULT_GRACE, *, in_worker: bool = False
    ) -> None:
        self.name = name
        self.grace = grace
        #: Whether it is an attempt that the ledger records, not a block or a direct call.
        self.in_worker = in_worker
        self.stop: Stop | None = None
        #: From this time on, safe points leave their fast path.
        self.alert_at = math.inf
        #: Called by each safe point that has left its fast path.
        self.probe: Callable[[], object] | None = None
        #: When Celery's own limit is due. It shortens `remaining()` but raises no `Stopped`.
        self.cap = math.inf
        self.wakers: set[Callable[[], object]] = set()
        #: Whether an `on_stop` callback has run, so that an error may be the stop's doing.
        self.woken = False
        #: An error that left a stage or block after its limit had passed, and that scope.
        self.overdue: tuple[BaseException, Scope] | None = None
        #: How many writes the clients have sent, by which an effect knows that it sent none.
        self.writes_sent = 0
        #: Where `iterate`, `step` and `effect` keep their progress.
        self.journal: Any = None

        # What the status shows. Call `changed()` after writing to these.
        self.last_safe_point: float | None = None
        self.stages: list[StageRun] = []
        self.progress: tuple[float, float | None] | None = None
        #: Writes whose outcome is in doubt, each in a few words that hold no secret.
        self.uncertain: list[str] = []
        #: While an effect is under way: how many came before it. Its key stands for the rest.
        self.uncertain_shown: int | None = None
        #: The trace of the last HTTP call that failed, as plain JSON values.
        self.failed_call: dict[str, Any] | None = None
        self.changed: Callable[[], object] = lambda: None
        #: Like `changed`, but writes at once, for what must outlive a kill in the next moment.
        self.flush: Callable[[], object] = lambda: None

    def request_stop(self, cause: Cause, reason: str = "") -> None:
        """Stop the whole run at its next safe point. The first cause wins, but a requeue is no
        ending and gives way to one, and a run that has lost its lease has no say at all."""
        if self.stop is None or _RANK[cause] > _RANK[self.stop.cause]:
            self.stop = Stop(cause, clock.now(), reason)
            self.alert_at = -math.inf
            for wake in tuple(self.wakers):
                wake()

    @property
    def stage(self) -> str | None:
        """The stage that is running, else the one in which the run stopped or failed."""
        stages = self.stages[::-1]
        for stage in stages:
            if stage.ended is None:
                return stage.name
        return stages[0].name if stages and stages[0].state != "completed" else None


class Scope:
    """A stretch of work with a limit. Its limit is never later than its parent's, except by
    `grace` under a shield."""

    __slots__ = (
        "interrupted",
        "limit",
        "lineage",
        "own",
        "parent",
        "run",
        "shield",
        "slack",
        "title",
        "unshielded",
    )

    def __init__(
        self,
        parent: "Scope | Run",
        own: float = math.inf,
        title: str = "",
        *,
        lineage: Lineage | None = None,
        shield: bool = False,
    ) -> None:
        outer = parent if isinstance(parent, Scope) else None
        self.parent: Scope | None = outer
        self.run: Run = parent.run if isinstance(parent, Scope) else parent
        #: This scope's own limit, and how a message names it: "its 30 s budget".
        self.own = own
        self.title = title
        self.shield = shield
        #: What tasks sent from here inherit; `None` leaves that to the sender's message.
        self.lineage: Lineage | None = lineage or (outer.lineage if outer else None)
        self.unshielded: float = min(own, outer.unshielded) if outer else own
        #: When safe points here start to raise, unless a stop is requested.
        self.limit: float = min(own, outer.limit) if outer else own
        #: How long they stay quiet after a stop is requested.
        self.slack: float = outer.slack if outer else 0.0
        if shield:
            self.lineage = NOTHING
            self.slack = self.run.grace
            self.limit = self.unshielded + self.slack
        #: The first `Stopped` that was raised on this scope's account.
        self.interrupted: Stopped | None = None

    @property
    def stops_at(self) -> float:
        """When safe points here start to raise, as things stand."""
        stop = self.run.stop
        return self.limit if stop is None else min(self.limit, stop.at + self.slack)

    def check(self) -> None:
        """Raise `Stopped` for the outermost scope whose time is up."""
        run = self.run
        if run.probe is not None:
            run.probe()
        now = clock.now()
        if now < self.stops_at:
            return
        scope, owner, slack = self, self, 0.0
        while True:
            if now >= scope.own + slack:
                owner = scope
            if scope.shield:
                slack = run.grace
            if scope.parent is None:
                break
            scope = scope.parent
        stop = run.stop
        if stop and now >= stop.at + slack and stop.at <= scope.own:
            owner, stopped = scope, Stopped(stop.cause, stop.reason)
        else:
            stopped = Stopped("deadline", owner.ran_out())
        owner.interrupted = owner.interrupted or stopped
        raise stopped

    def ran_out(self) -> str:
        stage = self.run.stage
        where = f' in stage "{stage}"' if stage and f'"{stage}"' not in self.title else ""
        return f"{self.run.name or 'The block'} ran out of {self.title}{where}"

    def __enter__(self) -> "Scope":
        current.set(self)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        """Leave a block: turn the `Stopped` that its own limit raised into `DeadlineExceeded`."""
        # An abandoned generator leaves its block whenever it is collected, even in another task.
        inside = current.get()
        while inside is not None and inside is not self:
            inside = inside.parent
        if inside is self:
            current.set(self.parent)
        if isinstance(error, Exception):
            if clock.now() >= self.own:
                self.run.overdue = (error, self)
        elif (
            isinstance(error, Stopped | BaseExceptionGroup)
            and self.interrupted is not None
            and self.interrupted.cause == "deadline"
            and not self._outer_interrupted()
        ):
            exceeded = DeadlineExceeded(self.interrupted.reason)
            if hasattr(error, "trace"):  # Of the HTTP call that was cut short.
                vars(exceeded)["trace"] = error.trace
            raise exceeded from error

    def _outer_interrupted(self) -> bool:
        outer = self.parent
        while outer is not None and outer.interrupted is None:
            outer = outer.parent
        # Under a shield, a stop from further out is old news until the grace is over.
        return outer is not None and self.parent is not None and clock.now() >= self.parent.stops_at


def budget_title(seconds: float) -> str:
    return f"its {span(seconds)} budget"


current: ContextVar[Scope | None] = ContextVar("budgeted_tasks.scope", default=None)
