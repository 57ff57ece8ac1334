"""The connection to the ledger, and one method for each thing that it can be asked."""

import hashlib
import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import redis

from .._scopes import clock
from .calling import Caller

#: A record, or a script's reply, as JSON gives it. docs/ledger.md lists the fields.
Record = dict[str, Any]

#: How many records one script may touch, so that no call keeps Redis busy for long.
BATCH = 32
#: How long a call may take before the ledger counts as down.
TIMEOUT = 2.0

_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode
_decode = json.JSONDecoder().raw_decode


class LedgerUnavailable(ConnectionError):
    """The ledger's Redis cannot be reached, or refuses writes."""

    __module__ = "budgeted_tasks"


class Kept(NamedTuple):
    """A task's message, for settling or sending it again. The chord body that it shares with
    other messages is apart."""

    message: bytes
    body: bytes = b""
    #: Whether it has the task's arguments.
    whole: bool = False


def ms(seconds: float) -> int | None:
    return None if seconds == math.inf else math.ceil(seconds * 1000 - 0.001)


def present(**fields: Any) -> Record:
    """The fields that have a value: to Lua, JSON's null is not nil."""
    return {name: value for name, value in fields.items() if value is not None}


class Ledger:
    """Safe to share between threads. Every method may raise `LedgerUnavailable`."""

    def __init__(self, client: redis.Redis, *, prefix: str, lease: float, retention: float) -> None:
        self.client = client
        self.prefix = prefix
        self.lease = lease
        # Channels, unlike keys, are shared by all of a server's databases.
        self.channel = f"{prefix}{client.connection_pool.connection_kwargs.get('db', 0)}:"
        self._caller = Caller(client, [prefix, self.channel, str(ms(lease)), str(ms(retention))])
        self._scripts: dict[str, Any] = {}
        #: When a call last timed out, if none has succeeded since.
        self._timed_out_at = -math.inf
        #: The host's own clocks' difference when Redis last told the time. A suspend changes it.
        self._clock_checked = math.inf
        #: When a call last failed, and why.
        self.failed_at, self.failure = -math.inf, ""

    def run(self, script: str, kept: Kept | None = None, /, **args: Any) -> Record:
        """Run `lua/<script>.lua`, whose header says what it takes and gives."""
        if kept is not None:
            args["kept"] = "whole" if kept.whole else "part"
            args["body"] = hashlib.sha256(kept.body).hexdigest()[:24] if kept.body else None
        argv = (_encode(present(**args)).encode(), *(kept[:2] if kept else ()))
        lua = self._scripts.get(script) or self._register(script)
        sent = clock.now()
        seconds, micros, payload = self._ask(self._caller.call, lua, *argv).split(b" ", 2)
        clock.correct(sent, int(seconds) + int(micros) / 1e6, clock.now())
        self._clock_checked = time.time() - time.monotonic()
        reply: Record = _decode(payload.decode())[0]
        return reply

    def _register(self, script: str) -> Any:
        lua = files(__package__) / "lua"
        parts = ("records", "rules", script)
        source = "\n".join((lua / f"{part}.lua").read_text("utf-8") for part in parts)
        self._scripts[script] = self.client.register_script(source)
        return self._scripts[script]

    def _ask(self, command: Any, *args: Any) -> Any:
        try:
            answer = command(*args)
        except redis.RedisError as error:
            self.failed_at = clock.now()
            if isinstance(error, redis.TimeoutError):
                self._timed_out_at = clock.now()
            self.failure = f"The ledger's Redis is unavailable: {error}"
            raise LedgerUnavailable(self.failure) from error
        self._timed_out_at = -math.inf
        return answer

    @property
    def hangs(self) -> bool:
        """Whether a call has just timed out, so that one that can wait had better."""
        return clock.now() < self._timed_out_at + 2 * TIMEOUT

    def answers(self) -> bool:
        """Whether a call is worth making. If Redis's clock is not known, this learns it."""
        if self.hangs:
            return False
        if abs(time.time() - time.monotonic() - self._clock_checked) > 0.1:
            try:
                self.run("read")
            except LedgerUnavailable:
                return False
        return True

    def read(self, tags: Sequence[str]) -> list[Record]:
        records: list[Record] = self.run("read", tags=tags).get("records", [])
        return records

    def scan(self, indexes: Sequence[str]) -> Iterator[list[Record]]:
        """The records that are in all these indexes, newest first, page by page."""
        pipeline = self.client.pipeline(transaction=False)
        for index in indexes:
            pipeline.zcard(f"{self.prefix}i:{index}")
        sizes = sorted(zip(self._ask(pipeline.execute), indexes, strict=True))
        smallest, *others = (index for _, index in sizes)
        page: Record = {"more": True}
        while page["more"]:
            page = self.run("read", index=smallest, also=others or None, after=page.get("last"))
            yield page.get("records", [])

    def kept(self, record: Record) -> Kept | None:
        if not record.get("kept"):
            return None
        pipeline = self.client.pipeline(transaction=False)
        pipeline.get(f"{self.prefix}k:{record['tag']}")
        pipeline.hget(f"{self.prefix}b:{record.get('body')}", "data")
        message, body = self._ask(pipeline.execute)
        return Kept(message, body or b"") if message else None

    def push(self, owner: str, **news: Any) -> None:
        """Tell one process something now, if it is listening."""
        self._ask(self.client.publish, self.channel + owner, _encode(news))

    def announce(self, kinds: Mapping[str, str]) -> str:
        """Say which of a worker's tasks are "plain", "budgeted" and "resumable", for senders that
        know tasks only by name.

        Returns the key under which `reap` finds the names that this worker knows.
        """
        key = "n:" + hashlib.sha256(_encode(sorted(kinds)).encode()).hexdigest()[:24]
        pipeline = self.client.pipeline(transaction=False)
        pipeline.hset(f"{self.prefix}names", mapping={name: kinds[name] for name in kinds})
        pipeline.expire(f"{self.prefix}names", 30 * 86400)
        pipeline.sadd(self.prefix + key, *kinds)
        pipeline.expire(self.prefix + key, 86400)
        self._ask(pipeline.execute)
        return key


def batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    pending = list(items)
    return (pending[start : start + BATCH] for start in range(0, len(pending), BATCH))
