"""The tasks of the shared workers. Each notes what it really did."""

import asyncio
import contextlib
import ctypes
import gc
import os
import signal
import threading
import time
import traceback
from pathlib import Path

import billiard
from billiard.einfo import ExceptionInfo
from celery import Task, current_app, shared_task, signals, signature, uuid
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from celery.worker.request import Request

import budgeted_tasks as bt
from tests.harness import hold, note
from tests.harness.trail import wait_at

suspended = []
hook_lock = threading.Lock()


class Noting(Task):
    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note("on_failure", task_id, error=type(exc).__name__, args=args)


class Hooked(Noting, bt.BudgetedTask):
    def on_outcome(self, status):
        note("on_outcome", status.id, state=status.state)


@signals.task_failure.connect
def on_task_failure(sender, task_id, exception, **_):
    if isinstance(sender, Hooked):
        note("task_failure", task_id, error=type(exception).__name__)


@signals.task_revoked.connect
def on_task_revoked(sender, request, expired, **_):
    if isinstance(sender, Hooked):
        note("task_revoked", request.id, expired=expired)


def act(task, how, *arguments):
    """One behaviour by name, so that every kind of task can show each."""
    note("started", header=task.request.get("budget"), remaining=bt.remaining())
    try:
        return BEHAVIOURS[how](task, *arguments)
    except bt.Stopped as stopped:
        note("stopped", cause=stopped.cause)
        raise
    finally:
        note("cleanup")


def spin(task):
    note("holding")
    while True:
        bt.safe_point()


def stubborn(task):
    """Passes no safe point, and swallows the soft limit."""
    note("holding")
    while True:
        try:
            time.sleep(60)
        except SoftTimeLimitExceeded:
            note("soft limit")


def swallow(task):
    with contextlib.suppress(bt.Stopped):
        hold()
    return "swallowed"


def except_exception(task):
    while True:
        with contextlib.suppress(Exception):
            hold()


def bad_cleanup(task):
    try:
        hold()
    finally:
        raise KeyError("cleanup")


def fail(task, message="boom"):
    raise ValueError(message)


def clamped(task):
    time.sleep(bt.clamp(60))
    raise TimeoutError("secret-query")


def clamped_in_stage(task):
    with bt.stage("fetch", budget=0.1):
        clamped(task)


def retry(task, countdown=0, times=1, then="return"):
    if task.request.retries < times:
        raise task.retry(countdown=countdown, max_retries=times)
    return BEHAVIOURS[then](task)


def retry_then_hold(task):
    if task.request.retries:
        return "second"
    try:
        raise task.retry(countdown=0)
    finally:
        hold(safe=False)


def retry_later_then_hold(task):
    try:
        raise task.retry(countdown=600)
    finally:
        note("retried")
        hold(f"{task.request.id}-retried", safe=False)


def outlive_the_worker(task):
    ctypes.CDLL(None).prctl(1, 0)  # As off Linux, its worker's death sends it no signal.
    hold()


def replace_then(task, new, then):
    try:
        task.replace(signature(new))
    finally:
        BEHAVIOURS[then](task)


def hold_then(task, then, *arguments):
    hold(safe=False)
    return BEHAVIOURS[then](task, *arguments)


def send(task, sent, within=None, then="return"):
    block = {"detached": bt.detached, "shield": bt.shield, None: contextlib.nullcontext}[within]
    with block():
        note("sent", child=signature(sent).delay().id)
    return BEHAVIOURS[then](task)


def send_all(task, signatures, then):
    for sent in signatures:
        send(task, sent)
    return BEHAVIOURS[then](task)


def late_then(task, then, *arguments):
    time.sleep(bt.remaining())
    return BEHAVIOURS[then](task, *arguments)


def handle_signal(task):
    def handle(*_):
        note("handled")
        bt.sleep(60)

    signal.signal(signal.SIGINT, handle)
    hold(safe=False)


def send_in_cleanup(task, sent, within="shield"):
    try:
        hold()
    finally:
        send(task, sent, within)


def staged(task):
    with bt.stage("read", budget=60):
        bt.progress(1, 4)
    with bt.stage("save"):
        bt.progress(2, 4)
        hold()


def partial(task):
    try:
        with bt.stage("slow", budget=0.05):
            hold()
    except bt.DeadlineExceeded:
        return "partial"


def woken(task, then):
    read, write = os.pipe()
    with bt.on_stop(lambda: os.write(write, b"x")):
        note("holding")
        os.read(read, 1)
    return BEHAVIOURS[then](task)


def soft_handled(task):
    try:
        hold(safe=False)
    except SoftTimeLimitExceeded:
        return "handled"


def raises(error):
    def behaviour(task, *arguments):
        raise error(*arguments)

    return behaviour


def leave_a_generator(task):
    def rows():
        with bt.stage("read"):
            yield

    suspended.append(rows())
    next(suspended[-1])
    hold()


def close_the_generator(task):
    suspended.pop().close()
    bt.safe_point()
    return "done"


def describe(task, value):
    hold()
    request = task.request
    return [type(value).__name__, request.delivery_info["priority"], request.headers["tenant"]]


def cut_chain(task):
    task.request.chain = None


def hog(task):
    note("holding")
    ctypes.PyDLL(None).sleep(60)  # A C call that holds the GIL.


def die(task, times=99):
    if bt.status(task.request.id).attempts <= times:
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


BEHAVIOURS = {
    "return": lambda task, value="done": value,
    "unique": lambda task, name: f"{name} {uuid()}",
    "hold": lambda task, gate=None: hold(gate) or "done",
    "block": lambda task, gate=None: hold(gate, safe=False) or "done",
    "sleep": lambda task, seconds: bt.sleep(seconds) or "done",
    "nap": lambda task, seconds: time.sleep(seconds) or "done",
    "safe_point": lambda task: bt.safe_point(),
    "replace": lambda task, new: task.replace(signature(new)),
    "charge": lambda task: bt.effect("charge", note),
    "ignore": raises(Ignore),
    "reject": raises(Reject),
    "exit": raises(SystemExit),
    "asyncio_cancel": raises(asyncio.CancelledError),
} | {
    behaviour.__name__: behaviour
    for behaviour in (
        *(spin, stubborn, swallow, except_exception, bad_cleanup, fail, clamped, clamped_in_stage),
        *(retry, retry_then_hold, hold_then, send, send_in_cleanup, staged, partial, woken),
        *(retry_later_then_hold, outlive_the_worker),
        *(replace_then, send_all, late_then, handle_signal),
        *(soft_handled, cut_chain, describe, hog, die, leave_a_generator, close_the_generator),
    )
}


def kind(name, **options):
    def run(self, how="return", *arguments):
        return act(self, how, *arguments)

    return shared_task(bind=True, name=name, **options)(run)


plain = kind("plain")
job = kind("job", base=bt.BudgetedTask)
hooked = kind("hooked", base=Hooked)
quiet = kind("quiet", base=bt.BudgetedTask, ignore_result=True)
tracked = kind("tracked", base=bt.BudgetedTask, track_started=True)
brief = kind("brief", base=Hooked, budget="1s")
minute = kind("minute", base=bt.BudgetedTask, budget="1m")
needy = kind("needy", base=Hooked, needs="30s")
learning = kind("learning", base=bt.BudgetedTask, needs="auto")
optional = kind("optional", base=Hooked, budget=1, fallback="n/a")
autoretrying = kind(
    "autoretrying", base=bt.BudgetedTask, autoretry_for=(Exception,), default_retry_delay=0
)
lingers = kind("lingers", base=Hooked, on_success=lambda *_: time.sleep(0.3))
held_by_hook = kind("held_by_hook", base=bt.BudgetedTask, on_success=lambda *_: hold(safe=False))
mail = kind("mail", base=bt.BudgetedTask, detached=True)
limited = kind("limited", base=bt.BudgetedTask, rate_limit="1/h")
late = kind("late", base=Hooked, acks_late=True)
persistent = kind("persistent", base=Hooked, acks_late=True, reject_on_worker_lost=True)


@shared_task(base=bt.BudgetedTask, bind=True, name="collect")
def collect(self, values):
    return act(self, "return", values)


@shared_task(base=bt.BudgetedTask, name="notes_its_input")
def notes_its_input(value):
    note("received", value=value)


def tenant_here():
    """As the app's receivers of `task_prerun` would find it."""
    task = current_app.current_worker_task
    return task and task.request.get("tenant")


@shared_task(name="errback")
def errback(request, exc, _traceback):
    note("errback", request.id, error=type(exc).__name__, tenant=tenant_here())


@shared_task(name="slow_errback")
def slow_errback(request, _exc, _traceback):
    note("errback", request.id)
    wait_at(f"{request.id}-errback")


@shared_task(base=bt.BudgetedTask, bind=True, name="sent_errback")
def sent_errback(self, failed_id):
    note("sent_errback", failed_id, remaining=bt.remaining())


@shared_task(base=bt.BudgetedTask, bind=True, name="echo")
def echo(self, *args, **kwargs):
    return {"args": args, "kwargs": kwargs, "id": self.request.id, "headers": self.request.headers}


@shared_task(base=bt.BudgetedTask, name="chatty")
def chatty(ids):
    """Spends its life in ledger calls, and checks each answer."""
    try:
        while True:
            for id in ids:
                assert bt.status(id).id == id
    except SoftTimeLimitExceeded as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        assert not any("redis" in Path(file).parts for file in files), files
        return "interrupted outside the ledger"


def kill_this_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@shared_task(base=bt.BudgetedTask, name="dies_after_success", on_success=kill_this_process)
def dies_after_success():
    return "stored"


def die_the_first_time(self, status):
    note("on_outcome", status.id)
    if billiard.current_process().name != "MainProcess":
        kill_this_process()


@shared_task(base=bt.BudgetedTask, name="dies_in_hook", on_outcome=die_the_first_time)
def dies_in_hook():
    return "done"


def hold_in_hook(self, status):
    with hook_lock:
        hold(safe=False)


slow_hook = kind("slow_hook", base=bt.BudgetedTask, on_outcome=hold_in_hook, fallback="n/a")
relentless = kind(
    "relentless", base=bt.BudgetedTask, retry_on_worker_lost=True, default_retry_delay=0
)


def retry_once(task, *_):
    if not task.request.retries:
        task.retry(countdown=0, throw=False)


@shared_task(base=bt.BudgetedTask, name="retried_by_hook", on_success=retry_once)
def retried_by_hook():
    note("started")


@shared_task(name="lock_is_free")
def lock_is_free():
    return not hook_lock.locked()


class NotingRequest(Request):
    def on_accepted(self, pid, time_accepted):
        note("accepted", self.id)
        super().on_accepted(pid, time_accepted)


own_request = kind("own_request", base=bt.BudgetedTask, Request=NotingRequest)


@shared_task(name="applies")
def applies(how):
    return job.apply([how]).get(disable_sync_subtasks=False)


@shared_task(name="tracebacks_held")
def tracebacks_held():
    """Also turns the collector off, so that the next call shows what only it would have freed."""
    gc.disable()
    return sum(type(each) is ExceptionInfo for each in gc.get_objects())
