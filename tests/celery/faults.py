"""Tasks and signal receivers that make a worker, or a sender in it, fail at a chosen moment."""

import ctypes
import logging
import os
import signal
import threading

import redis
from celery import current_app, shared_task, signals, signature
from celery.app.trace import build_tracer
from celery.backends.base import Backend
from celery.result import GroupResult
from kombu import Producer
from kombu.exceptions import OperationalError
from kombu.transport.redis import QoS
from redis.connection import AbstractConnection

import budgeted_tasks as bt
from budgeted_tasks._engine.presence import Presence
from budgeted_tasks._engine.reaper import Reaper
from budgeted_tasks._engine.sending import Sending
from budgeted_tasks._engine.watch import Watch
from tests.celery.tasks import job, kill_this_process, kind
from tests.harness import hold, note
from tests.harness.trail import wait_at

MODULES = "tests.celery.tasks", __name__

resumable = kind("resumable", base=bt.BudgetedTask, resumable=True)
with_fallback = kind("with_fallback", base=bt.BudgetedTask, fallback="n/a")


@shared_task(base=bt.BudgetedTask, name="holds_the_gil")
def holds_the_gil(seconds):
    note("holding")
    ctypes.PyDLL(None).sleep(seconds)
    return "done"


@shared_task(name="unstorable")
def unstorable():
    return object()


@shared_task(name="dies_having_sent_the_next_step")
def dies_having_sent_the_next_step():
    signals.after_task_publish.connect(lambda **_: kill_this_process(), weak=False)


@shared_task(name="sends_later")
def sends_later(workflow):
    hold(safe=False)
    try:
        signature(workflow).delay()
    finally:
        note("cleanup")


@shared_task(name="fails_as_an_errback")
def fails_as_an_errback(request, error, traceback):
    raise KeyError("errback")


@shared_task(name="takes_nothing")
def takes_nothing():
    pass


def kill_the_sender(headers, **_):
    """Just before it sends the message that has the id in TEST_KILL_AT."""
    whom, _, id = os.environ["TEST_KILL_AT"].partition(":")
    if headers["id"] == id:
        note("killed", id)
        os.kill(0 if whom == "worker" else os.getpid(), signal.SIGKILL)


def die_after_recording(id):
    """When the ledger has heard that this id is being sent, and the broker has not."""
    publish = Producer.publish

    def publish_or_die(producer, body, **options):
        if (options.get("headers") or {}).get("id") == id:
            note("killed", id)
            os.kill(0, signal.SIGKILL)
        return publish(producer, body, **options)

    Producer.publish = publish_or_die


def refuse(id):
    publish = Producer.publish

    def publish_or_refuse(producer, body, **options):
        if (options.get("headers") or {}).get("id") == id:
            raise OperationalError("The broker is away")
        return publish(producer, body, **options)

    Producer.publish = publish_or_refuse


def die_before_recording(id):
    """When the step after this id answers for the rest, and the id still has its row."""
    record = Sending.record

    def record_or_die(sending, *arguments):
        if sending._task["id"] == id:
            note("killed", id)
            os.kill(0, signal.SIGKILL)
        return record(sending, *arguments)

    Sending.record = record_or_die


def die_while_storing(id):
    store = Backend.store_result

    def store_or_die(backend, task_id, *arguments, **options):
        if task_id == id:
            note("killed", id)
            os.kill(0, signal.SIGKILL)
        return store(backend, task_id, *arguments, **options)

    Backend.store_result = store_or_die


def store_nothing(*_, **__):
    raise OSError("The result backend is away")


def hold_before_storing(id):
    store = Backend.store_result

    def hold_or_store(backend, task_id, result, state, *arguments, **options):
        if (task_id, state) == (id, "SUCCESS"):
            note("storing", id)
            threading.Event().wait()
        return store(backend, task_id, result, state, *arguments, **options)

    Backend.store_result = hold_or_store


def pause_before_storing(id):
    store = Backend.store_result

    def pause_and_store(backend, task_id, *arguments, **options):
        if task_id == id:
            note("paused", id)
            wait_at("store")
        try:
            return store(backend, task_id, *arguments, **options)
        finally:
            note("went on", task_id)

    Backend.store_result = pause_and_store


def quit_on_hearing_of_a_start():
    """The signal finds the main thread in the middle of a pool process's note."""
    hear, tick = Watch.note, Presence.tick

    def quit_and_hear(watch, kind, *details):
        if kind == "started":
            Presence.tick = tick
            signal.raise_signal(signal.SIGQUIT)
        hear(watch, kind, *details)

    Watch.note, Presence.tick = quit_and_hear, lambda presence: None


def hold_the_last_poll():
    """Once it has found all the members ready."""
    ready = GroupResult.ready

    def ready_then_hold(result):
        if ready(result):
            note("polled", "poll")
            wait_at("poll")
        return ready(result)

    GroupResult.ready = ready_then_hold


def never_reach_the_ledger(**_):
    def stall(*_, **__):
        note("stalled", "pool")
        threading.Event().wait()

    AbstractConnection.send_packed_command = stall


def lose_redis_at(word):
    """From the first command that has that word in it, until the gate "mended" is open."""
    send, cut = AbstractConnection.send_packed_command, threading.Event()

    def send_unless_cut(connection, command, *args, **kwargs):
        if not cut.is_set() and any(word in bytes(part) for part in command):
            cut.set()
            note("cut", "link")
            threading.Thread(target=lambda: (wait_at("mended"), mend()), daemon=True).start()
        if cut.is_set():
            connection.disconnect()
            raise redis.ConnectionError("The link is cut")
        return send(connection, command, *args, **kwargs)

    def mend():
        AbstractConnection.send_packed_command = send

    AbstractConnection.send_packed_command = send_unless_cut


def replace_the_tracer(**_):
    task = current_app.tasks[job.name]
    type(task).__trace__ = staticmethod(build_tracer(task.name, task, app=task.app))


# A test sets these variables for its worker alone.
if "TEST_KILL_AT" in os.environ:
    signals.before_task_publish.connect(kill_the_sender)
if "TEST_KILL_AFTER_RECORDING" in os.environ:
    die_after_recording(os.environ["TEST_KILL_AFTER_RECORDING"])
if "TEST_KILL_BEFORE_RECORDING" in os.environ:
    die_before_recording(os.environ["TEST_KILL_BEFORE_RECORDING"])
if "TEST_REFUSE" in os.environ:
    refuse(os.environ["TEST_REFUSE"])
if "TEST_KILL_AT_RESULT" in os.environ:
    die_while_storing(os.environ["TEST_KILL_AT_RESULT"])
if "TEST_STORE_NOTHING" in os.environ:
    Backend.store_result = store_nothing
if "TEST_HOLD_RESULT" in os.environ:
    hold_before_storing(os.environ["TEST_HOLD_RESULT"])
if "TEST_PAUSE_STORING" in os.environ:
    pause_before_storing(os.environ["TEST_PAUSE_STORING"])
if "TEST_QUIT_AT_START" in os.environ:
    quit_on_hearing_of_a_start()
if "TEST_LOG_NO_ENDINGS" in os.environ:  # As at Celery's default level.
    logging.getLogger("budgeted_tasks.endings").setLevel(logging.WARNING)
if "TEST_HOLD_POLL" in os.environ:
    hold_the_last_poll()
if "TEST_KEEP_MESSAGES" in os.environ:  # As when kombu has lost its connection.
    QoS.restore_unacked = lambda *_: []
if "TEST_HOLD_REAPER" in os.environ:  # As when its thread is slow to get its first turn.
    Reaper._reap = lambda reaper: reaper._stopping.wait()
if "TEST_CUT_AT" in os.environ:
    signals.worker_init.connect(
        lambda **_: lose_redis_at(os.environ["TEST_CUT_AT"].encode()), weak=False
    )
if "TEST_CUT_POOL_AT" in os.environ:
    signals.worker_process_init.connect(
        lambda **_: lose_redis_at(os.environ["TEST_CUT_POOL_AT"].encode()), weak=False
    )
if "TEST_STALL_POOL" in os.environ:
    signals.worker_process_init.connect(never_reach_the_ledger)
if "TEST_REPLACE_TRACER" in os.environ:
    signals.worker_process_init.connect(replace_the_tracer)
