"""Adds up what the partitions know of a job, a group or an inner block."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .partitions import Partitions
from .records import Cancel, Json, Send

#: Stands before the state in the count of a job's plain steps.
_PLAIN = "plain "
#: Stands before the tag of a plain step whose ending was found in the result backend.
_FOUND = "found "


class JobRecord(NamedTuple):
    id: str
    created: int
    name: str | None = None
    labels: Mapping[str, str] = {}
    deadline: float = math.inf
    #: That of its first task, which says whose it is.
    route: str | None = None
    #: When its block ended; or else until when that counts as open, and whether that has passed.
    closed: int | None = None
    lease: int | None = None
    lapsed: bool = False
    extensions: Sequence[Json] = ()
    cancel: Cancel | None = None

    @property
    def is_open(self) -> bool:
        return not (self.closed or self.lapsed)

    @classmethod
    def of(cls, stored: Json) -> "JobRecord":
        given = {name: stored[name] for name in cls._fields if name in stored}
        return cls(**given)._replace(cancel=Cancel.of(stored.get("cancel")))


class Tally(NamedTuple):
    """What a job's tasks add up to, besides their counts by state."""

    #: By task name and then by state.
    by_name: Mapping[str, Mapping[str, int]] = {}
    #: The first start and the last ending.
    started: int | None = None
    ended: int | None = None
    #: Whether any row is left that has not been shed.
    has_rows: bool = False
    #: Each partition's oldest plain step that is yet to be sent.
    unsent: tuple[Send, ...] = ()


class Counts(NamedTuple):
    """A group's or a block's tasks by state."""

    tag: str
    tasks: Mapping[str, int]
    cancel: Cancel | None
    job: JobRecord | None = None
    tally: Tally = Tally()
    #: The states of a job's plain steps that have not been sent.
    steps: frozenset[str] = frozenset()


def counted(partitions: Partitions, scopes: list[Json], options: Json) -> list[Counts]:
    """`scopes` is what `lua/read.lua` said in each one's own partition, which knows its cancel and
    its record. Every partition has some of its counts."""
    tags, shares = [scope["tag"] for scope in scopes], scopes
    counts, earlier = _added(shares), None
    # Partitions are not read at one instant, so a subtask could be missed as its sender ends.
    while len(partitions.all) > 1 and counts != earlier:
        replies = partitions.each(lambda at: partitions.run(at, "read", {"tags": tags, **options}))
        earlier = counts if shares is not scopes else None
        shares = [scope for reply in replies for scope in reply.get("scopes", ())]
        counts = _added(shares)
        if all(each["queued"] or each["running"] or not each for each in counts.values()):
            break
    tallies = dict.fromkeys(tags, Tally())
    for share in shares:
        tallies[share["tag"]] = _plus(tallies[share["tag"]], share)
    return [
        Counts(
            scope["tag"],
            {state: count for state, count in counts[scope["tag"]].items() if _PLAIN not in state},
            Cancel.of(scope.get("cancel")),
            JobRecord.of(scope["job"]) if "job" in scope else None,
            tallies[scope["tag"]],
            frozenset(
                each.removeprefix(_PLAIN) for each in +counts[scope["tag"]] if _PLAIN in each
            ),
        )
        for scope in scopes
        if counts[scope["tag"]] or "job" in scope
    ]


def _hash(flat: list[str] | None) -> dict[str, str]:
    return dict(zip(flat[::2], flat[1::2], strict=True)) if flat else {}


def _added(scopes: Iterable[Json]) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = {}
    for scope in scopes:
        added = counts.setdefault(scope["tag"], Counter())
        for field, value in _hash(scope["counts"]).items():
            if field.startswith(_FOUND):
                added[_PLAIN + value] += 1
            elif field not in ("send", "since"):
                added[field] += int(value)
    return counts


def _plus(tally: Tally, share: Json) -> Tally:
    stored = {field: int(value) for field, value in _hash(share.get("tally")).items()}
    started = min(filter(None, (tally.started, stored.pop("started", None))), default=None)
    ended = max(filter(None, (tally.ended, stored.pop("ended", None))), default=None)
    by_name = {name: dict(counts) for name, counts in tally.by_name.items()}
    for field, count in stored.items():
        state, _, name = field.partition(" ")
        if count > 0:
            counts = by_name.setdefault(name, {})
            counts[state] = counts.get(state, 0) + count
    has_rows = tally.has_rows or share.get("has_rows", False)
    unsent = (*tally.unsent, Send.of(share["step"])) if "step" in share else tally.unsent
    return Tally(dict(sorted(by_name.items())), started, ended, has_rows, unsent)
