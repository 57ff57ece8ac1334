"""Sends each call to the partition of the ledger that it is about.

A single server has one partition, and a Redis Cluster several. A script sees only its own. What it
must know of another, it asks for in its reply, and it is then run again with the answers. What all
must know, it spreads. `lua/shared/partitions.lua` is the scripts' side of both.
"""

import json
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from .._scopes.lineage import tag_of
from .connection import Connection, LedgerUnavailable
from .records import Json, Kept, present

logger = logging.getLogger("budgeted_tasks")

T = TypeVar("T")


class Partitions:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def all(self) -> range:
        return range(self._connection.partitions)

    def of(self, tag: str) -> int:
        """The partition of a tag or an effect's token. `is_here` in Lua must agree."""
        count = self._connection.partitions
        if count == 1:
            return 0
        a, b, c, d = tag[:4].encode()
        return (((a * 131 + b) * 131 + c) * 131 + d) % count

    def is_away(self, id: str) -> bool:
        """Whether the last call to a task's partition failed. It makes no call itself."""
        away = self._connection.away
        return self.of(tag_of(id)) in away if away else self._connection.is_down

    def split(self, items: Iterable[T], tag: Callable[[T], str] = str) -> dict[int, list[T]]:
        """By partition, in the order in which each first appears."""
        parts: dict[int, list[T]] = {}
        for item in items:
            parts.setdefault(self.of(tag(item)), []).append(item)
        return parts

    def each(self, call: Callable[[int], T], among: Iterable[int] | None = None) -> list[T]:
        """Make a call for every partition. One that is down is reported only at the end, so that
        it keeps nothing from the others."""
        results, failure = [], None
        for partition in self.all if among is None else among:
            try:
                results.append(call(partition))
            except LedgerUnavailable as error:
                failure = failure or error
        if failure:
            raise failure
        return results

    def run(
        self, partition: int, script: str, args: Json, kept: Kept | bytes | None = None
    ) -> Json:
        """Run a script to its end. Calls that are given the same `answers` ask nothing twice."""
        reply = self._connection.run(script, args, kept, partition)
        while "asks" in reply:
            args.setdefault("answers", {}).update(self._answers(reply["asks"]))
            reply = self._connection.run(script, args, kept, partition)
        if "tells" in reply:
            with suppress(LedgerUnavailable):  # It is one run less in a task's history.
                self._answers(reply.pop("tells"))
        for text in reply.pop("spreads", ()):
            order = json.loads(text)
            try:
                self.spread(order["script"], order["args"], {partition: text})
            except LedgerUnavailable as error:
                logger.warning("A worker will repeat a call that a partition has missed. %s", error)
        return reply

    def spread(self, script: str, args: Json, orders: dict[int, str]) -> list[Json]:
        """Run a script in every partition, and then strike off the orders that asked for that."""
        last = self.all[-1]
        replies = self.each(lambda at: self.run(at, script, args | present(last=at == last)))
        self.each(lambda at: self.run(at, "share", {"done": orders[at]}), orders)
        return replies

    def _answers(self, asks: dict[str, Json]) -> Json:
        wide = {key: ask for key, ask in asks.items() if ask["kind"] in ("live", "used")}
        narrow = self.split(asks.keys() - wide.keys(), lambda key: asks[key]["tag"])
        answers: Json = {}
        for partition in self.all if wide else narrow:
            here = wide | {key: asks[key] for key in narrow.get(partition, ())}
            for key, answer in self.run(partition, "answer", {"asks": here})["answers"].items():
                answers[key] = answers.get(key) or answer
        return answers
