"""How long tasks and stages take, when some runs were never seen to their end. No I/O."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._ledger.status import Status
from . import words

#: A budget is suggested from this many completed runs, at this multiple of their p99.
ENOUGH, HEADROOM = 20, 1.5
_ROUND = (1, 2, 3, 5, 10, 15, 20, 30, 45, 60, 90, 120, 180, 300, 600, 900, 1200, 1800, 2700)


@dataclass(frozen=True, order=True)
class Time:
    seconds: float
    #: The true time is longer than this, by an unknown amount.
    at_least: bool = False


def quantile(times: Sequence[Time], share: float) -> Time | None:
    """The Kaplan-Meier estimate: a run that was cut short hands its weight to the longer ones.

    Where too few runs were seen to their end, all that is known is a lower bound.
    """
    ordered, longer = sorted(times), 1.0
    for index, time in enumerate(ordered):
        if not time.at_least:
            longer *= 1 - 1 / (len(ordered) - index)
            if longer <= 1 - share + 1e-9:
                return time
    return ordered[-1] if ordered else None


def suggestion(times: Sequence[Time]) -> Time | None:
    p99 = quantile(times, 0.99)
    if p99 is None or p99.at_least:
        return p99 if len(times) >= ENOUGH else None
    if sum(not time.at_least for time in times) < ENOUGH:
        return None
    need = HEADROOM * p99.seconds
    return Time(next((step for step in _ROUND if step >= need), 3600 * math.ceil(need / 3600)))


class Subject(NamedTuple):
    task: str
    stage: str | None = None


@dataclass
class Runs:
    """What was seen of one task or stage."""

    states: Counter[str] = field(default_factory=Counter)
    times: list[Time] = field(default_factory=list)
    waits: list[Time] = field(default_factory=list)
    #: The time that the newest run with a limit was given.
    budget: float | None = None


def tally(newest_first: Iterable[Status]) -> dict[Subject, Runs]:
    """By task, each followed by its stages in the order in which they run."""
    found: dict[Subject, Runs] = {}
    for status in newest_first:
        runs = found.setdefault(Subject(status.name or ""), Runs())
        runs.states[status.state] += 1
        start = status.started_at
        if status.queued_at:
            waited = words.between(status.queued_at, start or status.ended_at)
            runs.waits.append(Time(waited, at_least=start is None))
        if start is None:
            continue
        # A resumed task did part of its work earlier, and one that caught a stage's timeout
        # completed only by leaving work undone.
        resumed = status.resumable and status.attempts > 1
        partial = resumed or any(stage.state == "timed_out" for stage in status.stages)
        # A death is recorded some time after it.
        end = (status.last_safe_point_at or start) if status.state == "unknown" else status.ended_at
        runs.times.append(Time(words.between(start, end), partial or status.state != "completed"))
        if runs.budget is None and status.deadline:
            runs.budget = words.between(start, status.deadline)
        for stage in status.stages:
            its = found.setdefault(Subject(status.name or "", stage.name), Runs())
            its.states[stage.state] += 1
            its.times.append(Time(stage.duration, resumed or stage.state != "completed"))
            its.budget = stage.budget if its.budget is None else its.budget
    return dict(sorted(found.items(), key=lambda item: item[0].task))
