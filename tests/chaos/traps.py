"""The faults that must be set off from inside a worker."""

import json
import os
import signal
import threading
from contextlib import ExitStack
from unittest.mock import patch

import redis
from kombu.transport.redis import Channel
from redis.connection import AbstractConnection

from .log import folder, note

#: While this file exists, every task message is published twice.
DOUBLING = "doubling"
#: The first task to find this file takes it, and kills its `victim` some Redis `calls` later.
#: A kill at a random time would hardly ever fall between two of the writes that end a task.
AMBUSH = "ambush"

#: Bugs that the checker must catch: a piece of a Lua script, and what takes its place.
PLANTS = {
    "deaf-start": ("if flag and flag.at <= math.min(deadline, expires) then", "if false then"),
    "rerun": ("if final(rec) then\n  if args.reopens", "if false then\n  if args.reopens"),
    "wrong-state": (
        "rec.state, rec.ended, rec.unsettled = ending.state,",
        "rec.state, rec.ended, rec.unsettled = ending.stops and 'completed' or ending.state,",
    ),
    "no-heirs": ("if not final(rec) and (rec.unsent or stranded)", "if false"),
    "no-expiry": (
        "call('SET', key, cjson.encode(flag), 'PX', ttl)",
        "call('SET', key, cjson.encode(flag))",
    ),
}

_armed = threading.local()


def lay(plant):
    """Closing what this returns takes the traps away, which a process that runs tests must do."""
    put, send = Channel._put, AbstractConnection.send_packed_command
    register = redis.Redis.register_script

    def put_twice(channel, queue, message, **options):
        put(channel, queue, message, **options)
        if "id" in message["headers"] and (folder() / DOUBLING).exists():
            note("doubled", id=message["headers"]["id"])
            put(channel, queue, message, **options)

    def send_or_spring(connection, *args, **kwargs):
        if ambush := getattr(_armed, "ambush", None):
            ambush["calls"] -= 1
            if ambush["calls"] < 0:
                _armed.ambush = None
                _spring(ambush)
        return send(connection, *args, **kwargs)

    def register_broken(client, source):
        planted = plant and isinstance(source, str)
        return register(client, source.replace(*PLANTS[plant]) if planted else source)

    laid = ExitStack()
    laid.enter_context(patch.object(Channel, "_put", put_twice))
    laid.enter_context(patch.object(AbstractConnection, "send_packed_command", send_or_spring))
    laid.enter_context(patch.object(redis.Redis, "register_script", register_broken))
    return laid


def arm():
    taken = folder() / f"{AMBUSH}.taken"
    try:
        (folder() / AMBUSH).rename(taken)
    except FileNotFoundError:
        return
    _armed.ambush = json.loads(taken.read_text())


def _spring(ambush):
    victim = ambush["victim"]
    if victim == "redis":
        if (folder() / f"{AMBUSH}.taken").exists():  # Otherwise the driver has given up on it.
            os.kill(ambush["redis"], signal.SIGKILL)
        return
    whole = victim == "worker" or os.getpid() == os.getpgid(0)
    target = os.getpgid(0) if whole else os.getpid()
    note("fault", kind="kill worker" if whole else "kill child", target=target, ambush=True)
    (os.killpg if whole else os.kill)(target, signal.SIGKILL)
