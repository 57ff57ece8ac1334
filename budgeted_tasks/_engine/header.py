"""The `budget` message header. docs/ledger.md gives its format."""

import json
import logging
import math
import os
import re
import reprlib
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, TypeGuard

from .._scopes import clock, values
from .._scopes.lineage import BLOCK, NOTHING, TAG_LENGTH, Frame, Job, Lineage

logger = logging.getLogger("budgeted_tasks")

NAME = "budget"
VERSION = 1
MAX_BYTES = 1024
#: Past this many levels of subtasks, the first and the nearest are kept.
MAX_LEVELS = 8

_LATEST = 1e11
_TOKEN = re.compile(r"[\w-]{0,16}", re.ASCII)
_UNIT = re.compile("[a-z:]", re.IGNORECASE)
_FRAME = re.compile(rf"([bcgs])([\w-]{{{TAG_LENGTH}}})(?:@(-?\d{{1,12}}(?:\.\d+)?))?", re.ASCII)
#: Holds a deadline that came with no scope of its own, as in a header written by hand.
_NAMELESS = "-" * TAG_LENGTH


class Header(NamedTuple):
    lineage: Lineage = NOTHING
    #: Which try of the task this is: the time when it was sent, in Unix milliseconds.
    gen: int | None = None
    #: The deadline of the task's own budget, on a retry.
    own: float = math.inf
    #: Sent by a caller, rather than by a retry or an earlier step.
    call: bool = False
    #: The task has run before.
    again: bool = False
    #: The `gen` of the retry that last changed the task's arguments.
    arguments: int | None = None
    #: For a detached task with steps after it: the lineage that those go on with.
    skipped: Lineage | None = None
    #: The token of the caller's send that the task is part of. Every step of a workflow has it.
    send: str = ""
    #: Its sender could not reach the ledger.
    unrecorded: bool = False

    @property
    def row(self) -> str:
        """Names the message's row, even if its sender wrote no token."""
        return self.send or (f"~{self.gen}" if self.call and self.gen else "")

    @property
    def onward(self) -> Lineage:
        """What the steps after the task inherit."""
        return self.skipped or self.lineage


def encode(header: Header) -> dict[str, Any]:
    lineage = header.lineage
    deadline = lineage.deadline
    fields: dict[str, Any] = {"v": VERSION, "deadline": None if deadline == math.inf else deadline}
    fields["scopes"] = _levels(lineage)
    for name, value in (
        ("gen", header.gen),
        ("send", header.send),
        ("job", lineage.job and lineage.job.id),
        ("labels", lineage.labels),
        ("since", lineage.since),
        ("keeps", lineage.keeps),
        ("own", header.own != math.inf and header.own),
        ("call", header.call),
        ("again", header.again),
        ("unrecorded", header.unrecorded),
        ("arguments", header.arguments),
        ("skipped", header.skipped and encode(Header(header.skipped))),
    ):
        if value:
            fields[name] = value
    return fields


def _levels(lineage: Lineage) -> list[str]:
    """A deadline that is later than an outer one still counts, once that one has been extended."""
    levels = []
    for level in lineage.levels:
        frames = []
        for frame in level:
            ends = frame.ends
            frames.append(frame.kind + frame.tag + (f"@{ends:.6f}" if ends < math.inf else ""))
        levels.append(" ".join(frames))
    return levels


def fit(lineage: Lineage) -> Lineage:
    """Drop scopes, the oldest but one first, until the header is within its limits."""
    if len(lineage.levels) <= 4 and sum(map(len, lineage.levels)) <= 12:
        return lineage
    levels = [list(level) for level in lineage.levels if level]
    widest = Header(
        gen=10**13, own=_LATEST + 0.123456, call=True, again=True, arguments=10**13, send="-" * 8
    )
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


def new_token() -> str:
    return os.urandom(4).hex()


def nameless(deadline: float) -> Lineage:
    return NOTHING.add(Frame(BLOCK, _NAMELESS, deadline))


def given(headers: Mapping[str, Any]) -> Any:
    """The header's value, or `None`. Under a name such as "Budget", which may be the app's own,
    only a duration with a unit is taken for a limit."""
    if (raw := headers.get(NAME)) is not None:
        return raw
    for name, value in headers.items():
        if name == NAME or str(name).strip().lower() != NAME:
            continue
        try:
            values.seconds(value, name)
        except ValueError:
            continue
        if isinstance(value, str) and _UNIT.search(value):
            return value
        _warn_of_no_unit(name)
    return None


@cache
def _warn_of_no_unit(name: str) -> None:
    logger.warning(
        'The header "%s" has a number with no unit, so it is taken for the app\'s own and sets no '
        'time limit. For a limit, write {"budget": "50s"}',
        name,
    )


def _is_whole(raw: object) -> TypeGuard[Mapping[str, Any]]:
    """Whether some release of the library wrote it."""
    return isinstance(raw, Mapping) and type(raw.get("v")) is int and raw["v"] >= 1


def _duration(raw: object) -> float:
    try:
        return values.limit(raw, 'The header "budget"')
    except ValueError as error:
        raise ValueError(
            f"{error}. For a fixed time, use the option deadline=. If the header is your app's "
            "own, rename it: budgeted_tasks uses this name"
        ) from None


def decode(raw: object) -> Header:
    """Read a header, or raise `ValueError`. A bare duration, from a sender that lacks the library,
    counts from now."""
    if not _is_whole(raw):
        return Header(nameless(clock.unix() + _duration(raw)))
    if raw["v"] != VERSION:
        raise ValueError(
            f'The header "budget" has version {reprlib.repr(raw["v"])}, and this release of '
            f"budgeted_tasks reads version {VERSION}. Upgrade the workers before the senders"
        )
    try:
        if len(raw) > 20 or len(repr({**raw, "skipped": 0})) > MAX_BYTES + 16:
            raise ValueError(f"it is longer than {MAX_BYTES} bytes")
        levels = tuple(tuple(map(_frame, level.split())) for level in raw.get("scopes", ()))
        since, gen = raw.get("since", 0), raw.get("gen")
        arguments, skipped = raw.get("arguments"), raw.get("skipped")
        times = (since, gen or 0, arguments or 0)
        if not all(type(time) is int and 0 <= time < _LATEST * 1000 for time in times):
            raise ValueError("gen and since must be Unix milliseconds")
        job = Job(values.text(raw["job"], "job")) if raw.get("job") else None
        keeps = raw.get("keeps") is True
        lineage = Lineage(levels or ((),), values.labels(raw.get("labels")), since, job, keeps)
        deadline = _instant(raw.get("deadline"))
        if deadline < lineage.deadline - 1e-5:
            first = (Frame(BLOCK, _NAMELESS, deadline), *lineage.levels[0])
            lineage = lineage._replace(levels=(first, *lineage.levels[1:]))
        own = _instant(raw.get("own"))
        call, again = raw.get("call") is True, raw.get("again") is True
        skipped = decode({**skipped, "skipped": None}).lineage if skipped else None
        if not _TOKEN.fullmatch(send := raw.get("send", "")):
            raise ValueError(f"{reprlib.repr(send)} is no token of a send")
        unrecorded = raw.get("unrecorded") is True
        return Header(lineage, gen or None, own, call, again, arguments, skipped, send, unrecorded)
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f'The header "budget" is malformed: {error}') from None


def deadlines(raw: object) -> tuple[float, float]:
    """The shared deadline and the task's own, without the cost of reading the rest."""
    try:
        if _is_whole(raw) and raw["v"] == VERSION:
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
    detached: bool = False

    @classmethod
    def by(cls, options: Mapping[str, Any]) -> "Asked":
        raw = given(options.get("headers") or {})
        header = decode(raw) if _is_whole(raw) else None
        by_header = math.inf if header else _duration(raw)
        return cls(
            min(values.limit(options.get("budget"), "budget"), by_header),
            values.instant(options.get("deadline"), "deadline"),
            values.labels(options.get("labels")),
            header,
            bool(options.get("detached")),
        )

    @property
    def deadline(self) -> float:
        if self.seconds == math.inf:
            return self.instant
        return min(self.instant, round(clock.unix() + self.seconds, 3))


NOT_ASKED = Asked()
