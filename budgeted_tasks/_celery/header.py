"""The `budget` message header. docs/ledger.md gives its format."""

import json
import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._scopes import clock, values
from .._scopes.lineage import BLOCK, NOTHING, TAG_LENGTH, Frame, Lineage

NAME = "budget"
VERSION = 1
MAX_BYTES = 1024
#: Past this many levels of subtasks, the first and the nearest are kept.
MAX_LEVELS = 8

_LATEST = 1e11
_FRAME = re.compile(rf"([bcgs])([\w-]{{{TAG_LENGTH}}})(?:@(-?\d{{1,12}}(?:\.\d+)?))?", re.ASCII)
#: Holds a deadline that came with no scope of its own, as in a header written by hand.
_NAMELESS = "-" * TAG_LENGTH


class Header(NamedTuple):
    lineage: Lineage = NOTHING
    #: Which send of the task this is: the time of the send, in Unix milliseconds.
    gen: int | None = None
    #: The deadline of the task's own budget, on a retry.
    own: float = math.inf
    #: Sent by a caller, so it may reopen a final state.
    call: bool = False
    #: The task has run before.
    again: bool = False


def encode(header: Header) -> dict[str, Any]:
    lineage = header.lineage
    deadline = lineage.deadline
    fields: dict[str, Any] = {"v": VERSION, "deadline": None if deadline == math.inf else deadline}
    fields["scopes"] = _levels(lineage)
    for name, value in (
        ("gen", header.gen),
        ("labels", lineage.labels),
        ("since", lineage.since),
        ("own", header.own != math.inf and header.own),
        ("call", header.call),
        ("again", header.again),
    ):
        if value:
            fields[name] = value
    return fields


def _levels(lineage: Lineage) -> list[str]:
    levels, earliest = [], math.inf
    for level in lineage.levels:
        frames = []
        for frame in level:
            ends = frame.ends
            frames.append(frame.kind + frame.tag + (f"@{ends:.6f}" if ends < earliest else ""))
            earliest = min(earliest, ends)
        levels.append(" ".join(frames))
    return levels


def fit(lineage: Lineage) -> Lineage:
    """Drop scopes, the oldest but one first, until the header is within its limits."""
    if len(lineage.levels) <= 4 and sum(map(len, lineage.levels)) <= 12:
        return lineage
    levels = [list(level) for level in lineage.levels if level]
    widest = Header(gen=10**13, own=_LATEST + 0.123456, call=True, again=True)
    while True:
        fitted = lineage._replace(levels=tuple(map(tuple, levels)))
        size = len(json.dumps(encode(widest._replace(lineage=fitted._replace(since=10**13)))))
        if len(levels) <= MAX_LEVELS and size < MAX_BYTES - 32:
            return fitted
        depth, index = (1, 0) if len(levels) > 2 else (int(len(levels[0]) <= 2), 1)
        dropped = levels[depth].pop(index)
        levels = [level for level in levels if level]
        # The next frame takes over its deadline.
        depth, index = (depth, index) if index < len(levels[depth]) else (depth + 1, 0)
        heir = levels[depth][index]
        levels[depth][index] = heir._replace(deadline=min(heir.deadline, dropped.ends))


def nameless(deadline: float) -> Lineage:
    return NOTHING.add(Frame(BLOCK, _NAMELESS, deadline))


def decode(raw: object) -> Header:
    """Read a header, or raise `ValueError`. A bare duration, from a sender that lacks the library,
    counts from now."""
    if not isinstance(raw, Mapping):
        seconds = values.seconds(raw, 'The header "budget"')
        return Header(nameless(clock.unix() + seconds))
    if raw.get("v") != VERSION:
        raise ValueError(
            f'The header "budget" has version {reprlib.repr(raw.get("v"))}, and this release of '
            f"budgeted_tasks reads version {VERSION}. Upgrade the workers before the senders"
        )
    try:
        if len(raw) > 20 or len(repr(raw)) > MAX_BYTES:
            raise ValueError(f"it is longer than {MAX_BYTES} bytes")
        levels = tuple(tuple(map(_frame, level.split())) for level in raw.get("scopes", ()))
        since, gen = raw.get("since", 0), raw.get("gen")
        if not all(type(time) is int and 0 <= time < _LATEST * 1000 for time in (since, gen or 0)):
            raise ValueError("gen and since must be Unix milliseconds")
        lineage = Lineage(levels or ((),), values.labels(raw.get("labels")), since)
        deadline = _instant(raw.get("deadline"))
        if deadline < lineage.deadline - 1e-5:
            first = (Frame(BLOCK, _NAMELESS, deadline), *lineage.levels[0])
            lineage = lineage._replace(levels=(first, *lineage.levels[1:]))
        own = _instant(raw.get("own"))
        return Header(lineage, gen or None, own, raw.get("call") is True, raw.get("again") is True)
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f'The header "budget" is malformed: {error}') from None


def deadlines(raw: object) -> tuple[float, float]:
    """The shared deadline and the task's own, without the cost of reading the rest."""
    try:
        if isinstance(raw, Mapping) and raw.get("v") == VERSION:
            return _instant(raw.get("deadline")), _instant(raw.get("own"))
        return (math.inf if raw is None else decode(raw).lineage.deadline), math.inf
    except ValueError:
        return math.inf, math.inf  # The attempt fails on it.


def _frame(text: str) -> Frame:
    match = _FRAME.fullmatch(text)
    if match is None:
        raise ValueError(f"{reprlib.repr(text)} is no scope")
    return Frame(match[1], match[2], _instant(float(match[3])) if match[3] else math.inf)


def _instant(value: object) -> float:
    if value is None:
        return math.inf
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _LATEST:
        return value
    raise ValueError(f"a deadline must be Unix seconds; got {reprlib.repr(value)}")


class Asked(NamedTuple):
    """What a call's own options ask for."""

    seconds: float = math.inf
    instant: float = math.inf
    labels: Mapping[str, str] = {}
    #: A whole header that the caller passes on.
    header: Header | None = None

    @classmethod
    def by(cls, options: Mapping[str, Any]) -> "Asked":
        raw = (options.get("headers") or {}).get(NAME)
        header = decode(raw) if isinstance(raw, Mapping) else None
        by_header = math.inf if header else values.limit(raw, 'headers["budget"]')
        return cls(
            min(values.limit(options.get("budget"), "budget"), by_header),
            values.instant(options.get("deadline"), "deadline"),
            values.labels(options.get("labels")),
            header,
        )

    @property
    def deadline(self) -> float:
        if self.seconds == math.inf:
            return self.instant
        return min(self.instant, round(clock.unix() + self.seconds, 3))


NOT_ASKED = Asked()
