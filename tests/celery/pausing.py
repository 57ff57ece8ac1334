"""Tasks that pause at a chosen Redis call after their body, or lose that call's reply."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

from celery import shared_task, signals
from celery.backends.redis import RedisBackend
from redis.connection import AbstractConnection
from redis.exceptions import ConnectionError

import budgeted_tasks as bt
from tests.harness import hold, note
from tests.harness.trail import wait_at

#: Those that read or write a record, a result, a chord or a queue, unlike a handshake's.
_COUNTED = re.compile(rb"\*\d+\r\n\$\d+\r\n(EVALSHA|MULTI|LPUSH|GET|SET|ZRANGE|EVAL)\r\n")


def _at(call, id, strike):
    """For the rest of this process's life, so give each task a process of its own."""
    send, connect = AbstractConnection.send_packed_command, AbstractConnection.connect
    thread, calls = threading.get_ident(), iter(range(1000))

    def strike_and_send(connection, command, *args, **kwargs):
        ours = threading.get_ident() == thread and _COUNTED.match(bytes(command[0]))
        if ours and next(calls) == call:
            strike(id, connection, command)
        return send(connection, command, *args, **kwargs)

    def note_refusals(connection):
        try:
            return connect(connection)
        except ConnectionError:
            note("refused", id)
            raise

    AbstractConnection.send_packed_command = strike_and_send
    AbstractConnection.connect = note_refusals


def _pause(id, connection, command):
    note("paused", id)
    wait_at(f"{id}-call")


def _lose_the_reply(id, connection, command):
    note("paused", id)
    connection.send_packed_command(command)
    connection.can_read(30)
    connection.disconnect()
    raise ConnectionError("The reply was lost")


@shared_task(base=bt.BudgetedTask, bind=True, name="pauses")
def pauses(self, call):
    hold()
    _at(call, self.request.id, _pause)
    return call


@shared_task(base=bt.BudgetedTask, bind=True, name="loses_a_reply")
def loses_a_reply(self, call):
    hold()
    _at(call, self.request.id, _lose_the_reply)
    return call


@shared_task(base=bt.BudgetedTask, bind=True, name="pauses_storing_retry")
def pauses_storing_retry(self):
    """It has looked at the stored state by then."""
    if self.request.retries:
        return "second"
    send = AbstractConnection.send_packed_command

    def pause_and_send(connection, command, *args, **kwargs):
        if b'"status": "RETRY"' in b"".join(command):
            _pause(self.request.id, connection, command)
        return send(connection, command, *args, **kwargs)

    AbstractConnection.send_packed_command = pause_and_send
    raise self.retry(countdown=0, queue=self.request.headers["then_on"])


@shared_task(base=bt.BudgetedTask, bind=True, name="shows_progress")
def shows_progress(self):
    id = self.request.id
    for step in ("first", "second"):
        hold(f"{id}-{step}", safe=False)
        self.update_state(state="PROGRESS", meta=step)
        with ThreadPoolExecutor() as threads:
            threads.submit(self.update_state, id, "PROGRESS", step).result()
        note("shown")
    hold()


@shared_task(base=bt.BudgetedTask, bind=True, name="keeps_showing_progress")
def keeps_showing_progress(self):
    note("holding")
    while True:
        self.update_state(state="PROGRESS")
        bt.sleep(0.05)


def _pause_at_first(self, id, *_):
    if bt.status(id).attempts == 1:
        _pause(id, None, None)


@shared_task(
    base=bt.BudgetedTask,
    name="slow_to_begin",
    acks_late=True,
    before_start=_pause_at_first,
)
def slow_to_begin():
    note("started")


@shared_task(base=bt.BudgetedTask, bind=True, name="pauses_storing_its_stop", resumable=True)
def pauses_storing_its_stop(self, store):
    """At the write of its failure that has this number, from 0."""
    if bt.status(self.request.id).attempts > 1:
        hold()
        return "resumed"
    send, stores = AbstractConnection.send_packed_command, iter(range(1000))

    def pause_and_send(connection, command, *args, **kwargs):
        if b'"status": "FAILURE"' in b"".join(command) and next(stores) == store:
            _pause(self.request.id, connection, command)
        return send(connection, command, *args, **kwargs)

    AbstractConnection.send_packed_command = pause_and_send
    hold("never")


def pause_at_the_first_call_to_the_backend():
    get, delete = RedisBackend.get, RedisBackend.delete

    def pausing(call):
        def pause_and_call(backend, key):
            RedisBackend.get, RedisBackend.delete = get, delete
            _pause(key.decode().removeprefix("celery-task-meta-"), None, None)
            return call(backend, key)

        return pause_and_call

    RedisBackend.get, RedisBackend.delete = pausing(get), pausing(delete)


if "TEST_PAUSE_AT_BACKEND" in os.environ:
    signals.worker_process_init.connect(
        lambda **_: pause_at_the_first_call_to_the_backend(), weak=False
    )
