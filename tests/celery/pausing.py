"""A task that pauses at a chosen Redis call after its body, so that a test can strike there."""

import re
import threading

from celery import shared_task
from redis.connection import AbstractConnection
from redis.exceptions import ConnectionError

import budgeted_tasks as bt
from tests.harness import hold, note
from tests.harness.trail import wait_at

#: Those that read or write a record, a result, a chord or a queue, unlike a handshake's.
_COUNTED = re.compile(rb"\*\d+\r\n\$\d+\r\n(EVALSHA|MULTI|LPUSH|GET|SET|ZRANGE|EVAL)\r\n")


def _pause_at(call, id):
    """For the rest of this process's life, so give each task a process of its own."""
    send, connect = AbstractConnection.send_packed_command, AbstractConnection.connect
    thread, calls = threading.get_ident(), iter(range(1000))

    def pause_and_send(connection, command, *args, **kwargs):
        ours = threading.get_ident() == thread and _COUNTED.match(bytes(command[0]))
        if ours and next(calls) == call:
            note("paused", id)
            wait_at(f"{id}-call")
        return send(connection, command, *args, **kwargs)

    def note_refusals(connection):
        try:
            return connect(connection)
        except ConnectionError:
            note("refused", id)
            raise

    AbstractConnection.send_packed_command = pause_and_send
    AbstractConnection.connect = note_refusals


@shared_task(base=bt.BudgetedTask, bind=True, name="pauses")
def pauses(self, call):
    hold()
    _pause_at(call, self.request.id)
    return call
