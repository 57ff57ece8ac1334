"""Runs a script in one round trip, on a connection that is kept at hand."""

import os
from typing import Any

import redis


def _bulk(part: bytes) -> bytes:
    return b"$%d\r\n%b\r\n" % (len(part), part)


class Caller:
    """redis-py's command layer costs more than the round trip itself, and every task makes three.
    This packs each call by itself, and leaves connecting and reading to redis-py."""

    def __init__(self, client: redis.Redis, leading: list[str]) -> None:
        self._client: Any = client
        self._leading = [b"0", *(part.encode() for part in leading)]
        self._packed = b"".join(map(_bulk, self._leading))
        self._idle: list[redis.Redis] = []
        self._pid = os.getpid()

    def call(self, script: Any, *args: bytes) -> bytes:
        """Every script is safe to run twice, so a connection that has gone stale is replaced."""
        head = b"*%d\r\n$7\r\nEVALSHA\r\n" % (2 + len(self._leading) + len(args))
        command = b"".join((head, _bulk(script.sha.encode()), self._packed, *map(_bulk, args)))
        if self._pid != os.getpid():
            self._idle, self._pid = [], os.getpid()
        try:
            try:
                return self._exchange(self._idle.pop(), command)
            except (IndexError, redis.ConnectionError):
                return self._exchange(self._client.client(), command)
        except redis.exceptions.NoScriptError:
            self._client.script_load(script.script)
            return self._exchange(self._client.client(), command)

    def _exchange(self, holder: Any, command: bytes) -> bytes:
        try:
            holder.connection.send_packed_command([command], check_health=False)
            reply: bytes = holder.connection.read_response()
        except BaseException:
            # It may still owe a reply, or lead to a master that is one no more.
            holder.connection.disconnect()
            holder.close()
            raise
        self._idle.append(holder)
        return reply
