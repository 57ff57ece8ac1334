"""An app that uses nothing of the library, for `test_excuses.py`."""

import os
import signal
import time
from pathlib import Path

from billiard.connection import Connection
from celery import Celery, Task, signals
from celery.backends.redis import RedisBackend
from kombu.utils.encoding import ensure_bytes

app = Celery(set_as_current=False)
app.conf.update(
    broker_connection_retry_on_startup=True,
    broker_transport_options={"polling_interval": 60},  # How long one fetch stays open.
    worker_lost_wait=0.1,
)


def mark(name):
    """Returns how often it has been made."""
    with Path(os.environ["STOCK_FOLDER"], name).open("a") as file:
        file.write("x")
        return file.tell()


def hold(name):
    mark(name)
    while not Path(os.environ["STOCK_FOLDER"], f"{name}.open").exists():
        time.sleep(0.01)


class Backend(RedisBackend):
    """It stalls between its look at the stored state and its write of RETRY. For two ids, it has
    trouble with the write of the ending."""

    def _set_with_state(self, key, value, state):
        if state == "RETRY":
            hold("storing")
        elif key.endswith(b"-refused once") and mark("refusals") == 1:
            raise OSError("The result backend is away")
        elif key.endswith(b"-dies storing") and b"WorkerLostError" not in ensure_bytes(value):
            os.kill(os.getpid(), signal.SIGKILL)
        return super()._set_with_state(key, value, state)

    def ensure(self, fun, args, **policy):
        return super().ensure(fun, args, **{**policy, "max_retries": 0})  # It gives up sooner.


class DiesOnceInItsHook(Task):
    def after_return(self, *_):
        if mark("after_return") == 1:
            os.kill(os.getpid(), signal.SIGKILL)


@signals.task_postrun.connect
def mark_the_end(task_id, **_):
    mark(f"postrun of {task_id}")


@signals.task_failure.connect
def mark_a_late_failure(task_id, **_):
    if Path(os.environ["STOCK_FOLDER"], f"postrun of {task_id}").exists():
        mark("task_failure after postrun")


@signals.worker_ready.connect
def stall_as_it_starts(**_):
    if "STOCK_STALLS" in os.environ:
        hold("starting")


@signals.before_task_publish.connect
def die_while_sending(headers, **_):
    if headers["id"] == "half sent":
        os.kill(os.getpid(), signal.SIGKILL)


@app.task(name="stock.echo", shared=False)
def echo(value):
    if value is None:
        raise ValueError
    return value


@app.task(name="stock.dies_failing", base=DiesOnceInItsHook, shared=False)
def dies_failing():
    raise ValueError


@app.task(name="stock.stalls_in_its_report", shared=False)
def stalls_in_its_report():
    """A pool process tells its worker of a large error in several writes. This one stalls in the
    midst of that, at bytes that the worker could take for the length of a new report."""
    send, length = Connection._send, (1).to_bytes(4)

    def send_in_two(connection, data):
        start, found, rest = bytes(data).partition(length * 2)
        send(connection, start)
        if found:
            hold("reporting")
            send(connection, found + rest)

    Connection._send = send_in_two
    raise ValueError(length * 2)


@app.task(name="stock.exits", shared=False)
def exits():
    raise SystemExit


@app.task(name="stock.holds", shared=False)
def holds(then_send=None):
    hold("holding")
    if then_send:
        echo.apply_async([1], task_id=then_send, retry=False, ignore_result=True)


@app.task(name="stock.holds_late", acks_late=True, shared=False)
def holds_late():
    hold("holding")


@app.task(name="stock.retries", bind=True, shared=False)
def retries(self):
    if not self.request.retries:
        raise self.retry(countdown=0)
    hold("retried")


@app.task(
    name="stock.dies_in_its_hook",
    base=DiesOnceInItsHook,
    acks_late=True,
    reject_on_worker_lost=True,
    shared=False,
)
def dies_in_its_hook():
    raise ValueError
