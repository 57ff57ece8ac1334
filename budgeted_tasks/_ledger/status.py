"""What a record says to a user. It holds no arguments and no results."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, get_args

from .._scopes import clock
from .._scopes.scope import Run
from .._scopes.values import span
from .ledger import Record, ms, present

State = Literal[
    "queued",
    "running",
    "stopping",
    "completed",
    "failed",
    "cancelled",
    "timed_out",
    "unknown",
    "needs_review",
]
STATES: tuple[State, ...] = get_args(State)
LIVE = frozenset(STATES[:3])
MAX_UNCERTAIN = 100

#: A group's or block's state is the first of these that one of its tasks has.
_PRECEDENCE: tuple[State, ...] = (
    "running",
    "queued",
    "needs_review",
    "unknown",
    "cancelled",
    "timed_out",
    "failed",
    "completed",
)


class Progress(NamedTuple):
    done: float
    total: float | None


@dataclass(frozen=True)
class Stage:
    __module__ = "budgeted_tasks"

    name: str
    #: "running", "completed", "failed", "timed_out" or "stopped".
    state: str
    started_at: datetime
    #: Seconds; so far, for a stage that is running.
    duration: float
    budget: float | None


@dataclass(frozen=True)
class Review:
    """A person's word on an effect that was in doubt."""

    __module__ = "budgeted_tasks"

    key: str
    happened: bool
    by: str
    at: datetime


@dataclass(frozen=True)
class Status:
    """A task, a group or a `budget` block at one moment. docs/api.md describes the fields."""

    __module__ = "budgeted_tasks"

    id: str
    state: State
    name: str | None = None
    stage: str | None = None
    reason: str | None = None
    error: str | None = None
    forced: bool = False
    cancelled_by: str | None = None
    cancelled_at: datetime | None = None
    note: str | None = None
    deadline: datetime | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    worker: str | None = None
    queue: str | None = None
    parent_id: str | None = None
    root_id: str | None = None
    group_id: str | None = None
    queued_at: datetime | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    last_safe_point_at: datetime | None = None
    attempts: int = 0
    progress: Progress | None = None
    confirmed: int = 0
    stages: tuple[Stage, ...] = ()
    uncertain: tuple[str, ...] = ()
    reviews: tuple[Review, ...] = ()
    failed_call: Mapping[str, Any] | None = None
    resumable: bool = False
    tasks: Mapping[str, int] | None = None

    @property
    def final(self) -> bool:
        return self.state not in LIVE


def report_of(run: Run) -> str:
    """What an attempt tells the ledger about itself, which the ledger stores unread."""

    def at(moment: float | None) -> int | None:
        return None if moment is None else ms(moment + clock.epoch)

    stages = [
        [stage.name, stage.state, at(stage.started), at(stage.ended), ms(stage.budget)]
        for stage in tuple(run.stages)
    ]
    report = present(
        safe=at(run.last_safe_point),
        stage=run.stage,
        stages=stages or None,
        progress=run.progress,
        uncertain=run.uncertain[: run.uncertain_shown][:MAX_UNCERTAIN] or None,
        call=run.failed_call,
    )
    return json.dumps(report, separators=(",", ":"), default=float)


def _time(millis: float | None) -> Any:
    return None if millis is None else clock.as_datetime(millis / 1000)


def _deadline(record: Record) -> float:
    deadline: float = min(record.get("deadline", math.inf), record.get("own", math.inf))
    return deadline


_REFUSALS = {
    "expires": "expired before it could start ({queued} queued)",
    "deadline": "did not start: {whose} had run out ({queued} queued)",
    "eta": "did not start: its countdown ends after {whose} runs out",
    "needs": "did not start: it needs {needs}, and {whose} left {left}",
    "amnesia": "has run before, but the ledger has lost its record and its progress",
}


def reason_of(record: Record) -> str | None:
    """Why the task ended. The ledger gives only a cause when it keeps a task from starting."""
    if record.get("cause") not in _REFUSALS:
        return record.get("reason")
    deadline = _deadline(record)
    return f"{record['name']}[{record['id']}] " + _REFUSALS[record["cause"]].format(
        whose="its own budget" if deadline == record.get("own") else "the shared deadline",
        queued=span(max(0, record["ended"] - (record["gen"] or record["created"])) / 1000),
        needs=span(record.get("needs", 0) / 1000),
        left=span((deadline - record["ended"]) / 1000),
    )


def status_of(record: Record) -> Status:
    report = json.loads(record.get("report", "{}"))
    flag, now = record.get("flag", {}), clock.unix() * 1000
    state, deadline, note = record["state"], _deadline(record), None
    if (state == "running" and (flag or now >= deadline)) or (record.get("unsent") and flag):
        state = "stopping"
        note = record.get("note") if flag.get("force") or now >= deadline else None
    if "late" in record:
        note = f"An attempt that had lost its lease ended later, as {record['late']}"
    stages = (
        Stage(
            name,
            "stopped" if end is None and state not in LIVE else stage_state,
            _time(start),
            max(0, (end or record.get("ended", now)) - start) / 1000,
            None if budget is None else budget / 1000,
        )
        for name, stage_state, start, end, budget in report.get("stages", ())
    )
    reviews = (
        Review(review["key"], review["happened"], review["by"], _time(review["at"]))
        for review in record.get("reviews", ())
    )
    return Status(
        id=record["id"],
        state=state,
        name=record["name"],
        stage=report.get("stage"),
        reason=reason_of(record) or flag.get("reason"),
        error=record.get("error"),
        forced=record.get("forced", False),
        cancelled_by=record.get("by") or flag.get("by"),
        cancelled_at=_time(record.get("asked") or flag.get("at")),
        note=note,
        deadline=_time(deadline),
        labels=record.get("labels", {}),
        worker=record.get("worker"),
        queue=record.get("queue"),
        parent_id=record.get("parent_id"),
        root_id=record.get("root_id", record["id"]),
        group_id=record.get("group_id"),
        queued_at=_time(record.get("queued") or record["gen"] or None),
        started_at=_time(record.get("started")),
        ended_at=_time(record.get("ended")),
        last_safe_point_at=_time(report.get("safe")),
        attempts=record.get("attempts", 0),
        progress=Progress(*report["progress"]) if "progress" in report else None,
        confirmed=record.get("confirmed", 0),
        stages=tuple(stages),
        uncertain=(*record.get("doubts", ()), *report.get("uncertain", ())),
        reviews=tuple(reviews),
        failed_call=report.get("call"),
        resumable=record.get("resumable", False),
    )


def status_of_scope(id: str, record: Record) -> Status | None:
    """The status of a group or a block, from its counts by state."""
    pairs = zip(record["counts"][::2], map(int, record["counts"][1::2]), strict=True)
    tasks = {state: count for state, count in pairs if count > 0}
    state = next((state for state in _PRECEDENCE if state in tasks), None)
    if state is None:
        return None
    flag = record.get("flag", {})
    return Status(
        id=id,
        state="stopping" if flag and "resumed" not in flag and state in LIVE else state,
        reason=flag.get("reason"),
        cancelled_by=flag.get("by"),
        tasks=tasks,
    )
