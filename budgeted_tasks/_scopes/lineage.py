"""What a task inherits from its sender: the scopes around it, their deadlines, and labels."""

import base64
import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from . import clock

BLOCK, CHAIN, GROUP, STAMP = "b", "c", "g", "s"
TAG_LENGTH = 12


def tag_of(id: object) -> str:
    """The short, fixed-length name under which an id appears in headers and in the ledger."""
    digest = hashlib.blake2b(str(id).encode(errors="surrogatepass"), digest_size=9).digest()
    return base64.urlsafe_b64encode(digest).decode()


class Frame(NamedTuple):
    """One scope that can be cancelled, with the deadline that was set on it."""

    kind: str
    tag: str
    #: Unix seconds.
    deadline: float = math.inf
    #: On this process's monotonic clock. A duration stays in this form until it is sent, because
    #: the offset from the ledger's clock may not be known before then.
    limit: float = math.inf

    @property
    def ends(self) -> float:
        if self.limit == math.inf:
            return self.deadline
        return min(self.deadline, round(self.limit + clock.epoch, 3))


class Lineage(NamedTuple):
    #: Outermost first, one level for each generation of subtasks. New frames join the last level.
    levels: tuple[tuple[Frame, ...], ...] = ((),)
    labels: Mapping[str, str] = {}
    #: Cancels up to this time (Unix milliseconds) are forgotten: the work was sent again since.
    since: int = 0

    def frames(self) -> Iterator[Frame]:
        return (frame for level in self.levels for frame in level)

    @property
    def deadline(self) -> float:
        return min([frame.ends for level in self.levels for frame in level], default=math.inf)

    def add(self, *frames: Frame) -> "Lineage":
        return Lineage((*self.levels[:-1], self.levels[-1] + frames), self.labels, self.since)

    def beneath(self) -> "Lineage":
        """The lineage that the subtasks of a task with this one start from."""
        return Lineage((*self.levels, ()), self.labels, self.since)

    def upto(self, chain: str) -> "Lineage | None":
        """Without all that lies inside that chain's frame; `None` if it is not in that chain."""
        for depth, level in enumerate(self.levels):
            for index, frame in enumerate(level):
                if frame.tag == chain and frame.kind == CHAIN:
                    levels = (*self.levels[:depth], level[: index + 1])
                    return Lineage(levels, self.labels, self.since)
        return None

    def until(self, deadline: float) -> "Lineage":
        """With the innermost frame ending no later than `deadline`."""
        if deadline == math.inf:
            return self
        *outer, last = self.levels[-1]
        level = (*outer, last._replace(deadline=min(last.deadline, deadline)))
        return Lineage((*self.levels[:-1], level), self.labels, self.since)


#: Inherits nothing.
NOTHING = Lineage()
