"""Runs the ledger's scripts, each in one round trip, and knows whether Redis answers."""

import hashlib
import json
import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.resources import files
from typing import Any

import redis

from .._scopes import clock
from .._scopes.critical import critical
from . import cluster, fitness
from .records import Json, Kept, ms

logger = logging.getLogger("budgeted_tasks")

#: How long a call may take before the ledger counts as down.
TIMEOUT = 2.0
#: The files in `lua/shared` that stand between its `base` and every script.
_SHARED = (
    "deadlines watchers rows partitions cancels phases ids workers effects needs jobs version1"
)

_dumps = json.JSONEncoder(separators=(",", ":"), default=str, ensure_ascii=False).encode
_loads = json.JSONDecoder().raw_decode


class LedgerUnavailable(ConnectionError):
    """The ledger's Redis cannot be reached, or a call failed there. The message says which."""

    __module__ = "budgeted_tasks"


def _bulk(part: bytes) -> bytes:
    return b"$%d\r\n%b\r\n" % (len(part), part)


@cache
def _source_of(script: str) -> str:
    lua = files(__package__) / "lua"

    def text(*names: str) -> str:
        return "\n".join((lua / f"{name}.lua").read_text("utf-8") for name in names)

    shortcut = ""
    if (lua / "shortcuts" / f"{script}.lua").is_file():
        shortcut = f"do\n{text('shortcuts/base', f'shortcuts/{script}')}\nend\n"
    # Lua makes each function anew for each call. Inside another one, that takes half the time.
    rest = text(*(f"shared/{name}" for name in _SHARED.split()), script)
    return f"{text('shared/base')}{shortcut}return (function()\n{rest}end)()"


class Connection:
    """Safe to share between threads. redis-py's command layer costs more than the round trip
    itself, so this packs each call, and leaves connecting and reading to redis-py."""

    def __init__(
        self,
        client: redis.Redis,
        *,
        prefix: str,
        lease: float,
        retention: float,
        may_be_a_cluster: bool = False,
    ) -> None:
        #: A client of the server that the settings name.
        self.client: Any = client
        #: How many partitions there are, or 0 until the server has said whether it is a Cluster.
        #: No `cached_property`: on Python 3.11 that has a lock, which a fork could leave held.
        self._partitions = 0 if may_be_a_cluster else 1
        self._cluster: cluster.Cluster | None = None
        self.prefix, self.retention = prefix, retention
        # Channels, unlike keys, are shared by all of a server's databases.
        self.channel = f"{prefix}{client.connection_pool.connection_kwargs.get('db', 0)}:"
        self._settings = (self.channel, str(ms(lease)), str(ms(retention)))
        self._leading = b"".join(_bulk(part.encode()) for part in ("1", prefix, *self._settings))
        self._shas: dict[str, str] = {}
        self._heads: dict[str, bytes] = {}
        #: Clients that each hold a connection, the last used last.
        self._idle: list[Any] = []
        self._pid = os.getpid()
        #: Whether the last call failed; when one last did, and why.
        self.is_down, self.failed_at, self.failure = False, -math.inf, ""
        #: On a Cluster, the partitions whose last call failed.
        self.away: set[int] = set()
        #: When a call last timed out, if none has succeeded since.
        self._timed_out_at = -math.inf
        #: The host's own clocks' difference when Redis last told the time. A suspend changes it.
        self._clock_checked = math.inf

    def source_of(self, script: str) -> str:
        return _source_of(script)

    def sha_of(self, script: str) -> str:
        if script not in self._shas:
            source = self.source_of(script).encode()
            self._shas[script] = hashlib.sha1(source, usedforsecurity=False).hexdigest()
        return self._shas[script]

    @property
    def partitions(self) -> int:
        return self._partitions or self._count_partitions()

    @critical
    def _count_partitions(self) -> int:
        with self._reporting("probe"):
            if cluster.is_node(self.client):
                self._cluster = self._cluster or cluster.Cluster(self.client, self.prefix)
        self._partitions = cluster.PARTITIONS if self._cluster else 1
        return self._partitions

    def client_of(self, partition: int) -> Any:
        """A client of the server that has a partition now."""
        nodes = self._cluster if self.partitions > 1 else None
        with self._reporting("probe"):
            return nodes.client_of(partition) if nodes else self.client

    def neighbours_of(self, partition: int) -> int:
        """How many partitions are on a partition's server, itself included."""
        with self._reporting("shed"):
            return self._cluster.neighbours_of(partition) if self._cluster else 1

    @contextmanager
    def _reporting(self, script: str) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            raise self._failed(script, error) from error

    def _failed(self, script: str, error: redis.RedisError) -> LedgerUnavailable:
        self.failure = fitness.describe(error, script)
        if fitness.trouble_of(error) != "script":  # After that, other calls are none the worse.
            self.is_down, self.failed_at = True, clock.now()
        if isinstance(error, redis.TimeoutError):
            self._timed_out_at = clock.now()
        return LedgerUnavailable(self.failure)

    @critical
    def run(
        self, script: str, args: Json, kept: Kept | bytes | None = None, partition: int = 0
    ) -> Json:
        """Run `lua/<script>.lua`, whose header says what it takes and gives."""
        blobs: tuple[bytes, ...] = ()
        if isinstance(kept, bytes):
            blobs = (kept,)
        elif kept is not None:
            args["kept"] = "whole" if kept.whole else "large" if kept.large else "part"
            if kept.body:
                args["body"] = hashlib.sha256(kept.body).hexdigest()[:24]
            blobs = (kept.message, kept.body)
        nodes, lag = self._cluster if self.partitions > 1 else None, 0
        try:
            if nodes and (lag := nodes.lag_of(partition)):
                args = {**args, "lag": lag}
            # Redis's JSON parser refuses an escaped lone surrogate, but passes any bytes through.
            argv, sent = (_dumps(args).encode(errors="surrogatepass"), *blobs), clock.now()
            if nodes:
                sha, source = self.sha_of(script), partial(self.source_of, script)
                answer = nodes.evaluate(partition, sha, source, *self._settings, *argv)
                self.away.discard(partition)
            else:
                answer = self._call(script, argv)
        except redis.RedisError as error:
            if nodes and fitness.trouble_of(error) != "script":
                self.away.add(partition)
            raise self._failed(script, error) from error
        self.is_down, self._timed_out_at = False, -math.inf
        text, *more = answer if isinstance(answer, list) else (answer,)
        seconds, micros, payload = text.split(b" ", 2)
        clock.correct(sent, int(seconds) + int(micros) / 1e6 + lag / 1e3, clock.now())
        self._clock_checked = time.time() - time.monotonic()
        reply: Json = _loads(payload.decode(errors="surrogatepass"))[0]
        if more:
            reply["blobs"] = more
        for key, why in reply.get("unreadable", {}).items():
            logger.error("A value in the ledger cannot be read, and is now at %r: %r", key, why)
        return reply

    def _call(self, script: str, argv: tuple[bytes, ...]) -> Any:
        """Every script is safe to run twice, so a connection that has gone stale is replaced."""
        if script not in self._heads:
            self._heads[script] = _bulk(b"EVALSHA") + _bulk(self.sha_of(script).encode())
        packed = b"".join(map(_bulk, argv))
        command = b"*%d\r\n%b%b%b" % (7 + len(argv), self._heads[script], self._leading, packed)
        if self._pid != os.getpid():
            self._idle, self._pid = [], os.getpid()
        try:
            try:
                return self._exchange(self._idle.pop(), command)
            except (IndexError, redis.ConnectionError):
                return self._exchange(self.client.client(), command)
        except redis.exceptions.NoScriptError:
            # EVAL also loads it, and on the very server that this connection leads to.
            source = _bulk(b"EVAL") + _bulk(self.source_of(script).encode())
            return self._exchange(
                self.client.client(), command.replace(self._heads[script], source, 1)
            )

    def _exchange(self, holder: Any, command: bytes) -> Any:
        try:
            holder.connection.send_packed_command([command], check_health=False)
            reply = holder.connection.read_response()
        except BaseException:
            # It may still owe a reply, or lead to a master that is one no more.
            _drop(holder)
            raise
        self._idle.append(holder)
        return reply

    def unfitness(self) -> str | None:
        """Try all that a worker will need. Returns the cause and the fix if this Redis will never
        do, and raises `LedgerUnavailable` if it cannot say now."""
        error: Any = None
        try:
            refused = self.run("probe", {}).get("refused")
            if refused:
                error = redis.ResponseError(
                    f"{', '.join(sorted(refused))}: {min(refused.values())}"
                )
            else:
                self.client_of(0).eval("return 1", 0)  # The probe may have been loaded already.
                with self.client_of(0).pubsub() as pubsub:
                    pubsub.subscribe(self.channel + "all")
                    pubsub.get_message(timeout=TIMEOUT)
                return None
        except (LedgerUnavailable, redis.RedisError) as raised:
            error = raised.__cause__ if isinstance(raised, LedgerUnavailable) else raised
        cause, fix = fitness.describe(error, "probe"), fitness.fix_for(error, self.prefix)
        if fix is None:
            raise LedgerUnavailable(cause) from error
        return f"{cause.rstrip('.')}. {fix}"

    def close_spares(self, keep: int) -> None:
        """Close the connections that only a burst of calls has needed."""
        while len(self._idle) > keep:
            try:
                _drop(self._idle.pop(0))
            except IndexError:
                return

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
                self.run("read", {})
            except LedgerUnavailable:
                return False
        return True


def _drop(holder: Any) -> None:
    holder.connection.disconnect()
    holder.close()
