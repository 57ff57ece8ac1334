"""`show`."""

import shlex
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

from celery import Celery
from rich.console import RenderableType
from rich.text import Text

from .._ledger.status import Status
from ..clients._http.trace import ADVICE
from . import output, tree, words

_PHASES = ("dns", "connect", "tls", "first_byte")


def show(app: Celery, status: Status, as_json: bool) -> None:
    if as_json:
        output.say_json(status)
        return
    facts = [(Text(name, "bold"), value) for name, value in _facts(status) if value]
    output.say(output.table(facts))
    _section("Timeline", _timeline(status, output.console().width))
    _section("Last failed HTTP call", *_failed_call(status.failed_call))
    _section("Effects in doubt", *status.uncertain)
    _section("Reviewed effects", *_reviews(status))
    _section("Workflow", tree.around(app, status))
    _section("Next", *_next(status))


def _section(title: str, *parts: RenderableType | None) -> None:
    if present := [part for part in parts if part is not None]:
        output.say("", Text(title, "bold"), *present)


def _when(moment: datetime | None, remark: str = "") -> str:
    if moment is None:
        return ""
    return f"{words.instant(moment)} ({remark or words.duration(words.between(moment)) + ' ago'})"


def _facts(status: Status) -> Iterator[tuple[str, Text | str]]:
    yield "Task", status.name or ""
    yield "Id", status.id
    yield "State", output.state(status.state).append(" (forced)" if status.forced else "")
    yield "Tasks", words.counts(status.tasks or {})
    yield "Reason", words.reason(status)
    yield "Cancelled by", status.cancelled_by or ""
    yield "Error", status.error or ""
    yield "Note", status.note or ""
    yield "Stage", status.stage or ""
    yield "Progress", words.progress(status)
    yield "Confirmed", words.plural(status.confirmed, "item") if status.confirmed else ""
    yield "Activity", words.last_safe_point(status)
    yield "Worker", status.worker or ""
    yield "Queue", status.queue or ""
    yield "Attempts", str(status.attempts) if status.attempts > 1 else ""
    yield "Labels", words.labels(status)
    yield "Queued", _when(status.queued_at)
    yield "Started", _when(status.started_at)
    yield "Ended", _when(status.ended_at)
    if status.deadline and status.ended_at:
        spare = (status.deadline - status.ended_at).total_seconds()
        side = "before" if spare > 0 else "after"
        yield "Deadline", _when(status.deadline, f"ended {words.duration(abs(spare))} {side} it")
    else:
        yield "Deadline", _when(status.deadline, words.time_left(status))


def _timeline(status: Status, width: int) -> RenderableType | None:
    """From the send to the deadline, or to the end if that is later."""
    if status.started_at is None:
        return None
    origin, end = min(status.queued_at or status.started_at, status.started_at), status.ended_at
    whole = max(words.between(origin, end), words.between(origin, status.deadline or origin), 0.001)
    cells = 40 if width >= 110 else 24

    def cell(moment: datetime, later: float = 0) -> int:
        share = words.between(origin, moment + timedelta(seconds=later)) / whole
        return min(cells, round(cells * share))

    def row(
        name: str, state: str, start: datetime, took: float, budget: float | None
    ) -> list[Text | str]:
        first = min(cell(start), cells - 1)
        used = max(cell(start, took), first + 1)
        allowed = max(cell(start, budget or 0), used)
        track = "·" * first + "█" * (used - first) + "░" * (allowed - used)
        bar = Text(track.ljust(cells, "·"), output.colour(state))
        of = "" if budget is None else f" of {words.duration(budget)}"
        return [bar, words.duration(took) + of, output.state(state), name]

    started = status.started_at
    allowed = words.between(started, status.deadline) if status.deadline else None
    rows = [
        row("(queued)", "", origin, words.between(origin, started), None),
        row("(whole task)", status.state, started, words.between(started, end), allowed),
        *(row(s.name, s.state, s.started_at, s.duration, s.budget) for s in status.stages),
    ]
    return output.table(rows, whole=3)


def _failed_call(call: Mapping[str, Any] | None) -> Iterator[str]:
    if not call:
        return
    yield f"{call['method']} {call['host']}{call['path']}"
    after = words.duration(call.get("end", 0))
    limit = f": its {call['timed_out']} limit ran out" if "timed_out" in call else ""
    yield f"{call.get('error', 'Failed')} after {after}, in the phase {call['phase']}{limit}"
    if done := [f"{phase} at {words.duration(call[phase])}" for phase in _PHASES if phase in call]:
        yield f"Got through {', '.join(done)}"
    if call.get("safe_next") in ADVICE:
        yield ADVICE[call["safe_next"]]


def _reviews(status: Status) -> Iterator[str]:
    for review in status.reviews:
        found = "happened" if review.happened else "did not happen"
        yield f"{review.key} {found}, said {review.by} at {words.instant(review.at)}"


def _next(status: Status) -> Iterator[str]:
    id = shlex.quote(status.id)
    if status.state == "stopping" and not status.note:
        yield f"If it does not stop: budget cancel {id} --force"
    elif status.final and status.resumable and status.state != "completed":
        if status.uncertain:
            yield f"budget resolve {id} KEY --happened (or --absent)"
        if status.queued_at:
            late = status.deadline is not None and status.deadline <= words.now()
            yield f"budget resume {id}" + (" --budget DURATION" if late else "")
