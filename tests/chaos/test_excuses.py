"""Stock Celery does each thing that the checker excuses. If one of these tests fails on a newer
Celery, delete it together with its excuse."""

import sys
from contextlib import ExitStack

import psutil
import pytest
from celery import Celery
from celery.exceptions import TaskRevokedError, WorkerLostError

from tests.harness import Process, Redis, wait_until

pytestmark = pytest.mark.slow


class Site:
    def __init__(self, folder, exits):
        self.folder, self._exits = folder, exits
        self.redis = self._keep(Redis(folder, durable=True))
        self.app = Celery(broker=self.redis.url, backend=self.redis.url, set_as_current=False)
        exits.callback(self.app.close)

    def _keep(self, process):
        self._exits.callback(process.teardown)
        return process

    def start_worker(self, *options, **env):
        command = [sys.executable, "-m", "celery", "-A", "tests.chaos.stock", "-b", self.redis.url]
        command += ["--result-backend", f"tests.chaos.stock:Backend+{self.redis.url}", "worker"]
        command += ["-c", 2, "-l", "info", "--without-mingle", "--without-gossip"]
        command += ["--without-heartbeat", *options]
        env["STOCK_FOLDER"] = str(self.folder)
        return self._keep(Process("worker", command, self.folder, env))

    def worker(self):
        """One whose first fetch is open."""
        worker = self.start_worker()
        wait_until(lambda: self.redis.client.info("clients")["blocked_clients"], 90)
        return worker

    def send(self, task, *args, id="task", then=None, **options):
        """`then` is the id of a step that follows it."""
        chain = then and [self.app.signature("stock.echo", task_id=then)]
        # So that no result object subscribes to a Redis that may be gone when it is collected.
        with self.app.producer_or_acquire() as producer:
            message = self.app.amqp.as_task_v2(id, f"stock.{task}", args, chain=chain, **options)
            self.app.amqp.send_task_message(producer, f"stock.{task}", message)

    def marks(self, name):
        return len(path.read_text()) if (path := self.folder / name).exists() else 0

    def holding(self, *args):
        """Start a task, and wait until it holds and is acknowledged."""
        self.send("holds", *args)
        wait_until(lambda: self.marks("holding") and not self.redis.client.exists("unacked"))

    def open(self, name):
        (self.folder / f"{name}.open").touch()

    def state(self, id="task"):
        return self.app.backend.get_task_meta(id, cache=False)["status"]

    def is_lost(self, id="task"):
        """It has no result, and the broker has no message."""
        return self.state(id) == "PENDING" and not self.redis.client.exists("celery", "unacked")


@pytest.fixture
def site(tmp_path):
    with ExitStack() as exits:
        yield Site(tmp_path, exits)


def test_the_redis_broker_loses_a_message_that_is_on_its_way_to_a_worker_that_dies(site):
    worker = site.worker()
    worker.kill("SIGSTOP")
    site.send("holds_late")
    worker.kill()
    assert site.is_lost()


def test_a_running_task_is_lost_with_its_worker(site):
    worker = site.worker()
    site.holding()
    worker.kill()
    assert site.is_lost()


def test_the_state_of_a_task_that_has_ended_is_lost_if_redis_evicts_it(site):
    site.worker()
    site.send("echo", 1)
    wait_until(lambda: site.state() == "SUCCESS")
    site.redis.client.config_set("maxmemory-policy", "volatile-lru", "maxmemory", 1)
    wait_until(site.is_lost)


def test_a_task_that_ends_its_thread_is_lost(site):
    site.start_worker("-P", "threads", "-c", 1)
    site.send("exits")
    site.send("echo", 1, id="later")
    wait_until(lambda: site.state("later") == "SUCCESS", 90)
    wait_until(site.is_lost)


@pytest.mark.parametrize("stop", ["revoke", "expiry"])
def test_the_step_after_a_stopped_task_is_pending_for_ever(site, stop):
    worker = site.worker()
    if stop == "revoke":
        wait_until(lambda: site.app.control.revoke("task", reply=True, limit=1))
    site.send("echo", 1, then="next", expires=-1 if stop == "expiry" else None)
    wait_until(lambda: "Discarding revoked task" in worker.logs() and site.state() == "REVOKED")
    assert isinstance(site.app.backend.get_result("task"), TaskRevokedError)
    wait_until(lambda: site.is_lost("next"))


def test_a_task_that_ends_in_an_outage_loses_its_result_and_its_own_send_raises(site):
    worker = site.worker()
    site.holding("subtask")
    site.redis.client.config_set("maxmemory", 1)
    site.open("holding")
    wait_until(lambda: "outside body" in worker.logs())
    assert "kombu/messaging.py" in worker.logs()
    assert site.is_lost() and site.is_lost("subtask")


def test_a_task_whose_sender_dies_inside_the_send_is_pending_for_ever(site):
    site.worker()
    site.open("holding")
    site.send("holds", "half sent")
    wait_until(lambda: site.state() == "FAILURE" and site.is_lost("half sent"))


def test_retry_is_written_over_the_result_of_that_retry(site):
    site.worker()
    site.send("retries")
    wait_until(lambda: site.marks("storing"))
    site.open("retried")
    wait_until(lambda: site.state() == "SUCCESS")
    site.open("storing")
    wait_until(lambda: site.state() == "RETRY")


def test_a_failure_that_cannot_be_stored_gives_the_next_step_that_new_error(site):
    site.worker()
    site.send("echo", None, id="refused once", then="next")
    wait_until(lambda: site.state("next") == "FAILURE")
    assert isinstance(site.app.backend.get_result("next"), OSError)


def test_a_result_that_cannot_be_stored_is_reported_as_a_failure_after_task_postrun(site):
    site.worker()
    site.send("echo", 1, id="refused once")
    wait_until(lambda: site.marks("task_failure after postrun"))


def test_a_death_just_after_a_failure_gives_the_next_step_that_new_error(site):
    site.worker()
    site.send("dies_failing", then="next")
    wait_until(lambda: "WorkerLostError" in repr(site.app.backend.get_task_meta("next")["result"]))


def test_a_death_before_a_failure_is_stored_hides_its_error_from_the_next_step(site):
    site.worker()
    site.send("echo", None, id="dies storing", then="next")
    wait_until(lambda: site.state("next") == "FAILURE")
    assert isinstance(site.app.backend.get_result("next"), WorkerLostError)


def test_the_step_after_a_task_that_is_revoked_as_it_runs_is_sent(site):
    worker = site.worker()
    site.send("holds", then="next")
    wait_until(lambda: site.marks("holding"))
    wait_until(lambda: site.app.control.revoke("task", reply=True, limit=1))
    site.open("holding")
    wait_until(lambda: "stock.echo[next] received" in worker.logs())


def test_the_next_step_runs_twice_if_the_one_before_it_does(site):
    worker = site.worker()
    for _ in range(2):
        site.send("echo", 1, then="next")
    wait_until(lambda: worker.logs().count("stock.echo[next] succeeded") == 2)


def test_a_chain_goes_on_from_a_step_that_dies_after_it_has_sent_the_next(site):
    worker = site.worker()
    site.send("echo", 1, id="dies storing", then="next")
    wait_until(lambda: site.state("dies storing") == "FAILURE")
    wait_until(lambda: "stock.echo[next] succeeded" in worker.logs())


def test_two_messages_under_one_id_both_run_and_each_caller_may_get_the_others_result(site):
    worker = site.worker()
    site.send("echo", None)
    wait_until(lambda: site.state() == "FAILURE")
    worker.kill("SIGSTOP")
    site.send("echo", "the second send's")
    assert site.state() == "FAILURE"
    worker.kill("SIGCONT")
    wait_until(lambda: site.state() == "SUCCESS")
    assert site.app.backend.get_result("task") == "the second send's"


def test_a_success_stays_under_an_id_that_is_sent_again(site):
    worker = site.worker()
    for count, value in enumerate(["first", "second"], 1):
        site.send("echo", value)
        wait_until(lambda count=count: worker.logs().count("[task] succeeded") == count)
    assert site.app.backend.get_result("task") == "first"


def test_an_attempt_that_dies_has_called_its_hooks_and_so_does_the_next(site):
    site.worker()
    site.send("dies_in_its_hook")
    wait_until(lambda: site.marks("after_return") == 2)


def test_a_worker_crashes_when_redis_dies_while_it_holds_a_message(site):
    worker = site.worker()
    site.send("holds_late")
    wait_until(lambda: site.marks("holding"))
    site.redis.kill()
    wait_until(lambda: "Unrecoverable error" in worker.logs())
    assert "kombu/transport/redis.py" in worker.logs()


def test_a_worker_crashes_if_it_reconnects_in_the_midst_of_a_pool_processs_report(site):
    worker = site.worker()
    site.send("stalls_in_its_report")
    wait_until(lambda: site.marks("reporting"))
    wait_until(lambda: site.app.control.ping(limit=1))  # So it has read the first part.
    site.redis.client.client_kill_filter(_type="normal", skipme=True)
    wait_until(lambda: worker.logs().count("Connected to") == 2)
    site.open("reporting")
    wait_until(lambda: "Unrecoverable error" in worker.logs())
    assert "in _recv_message" in worker.logs()


def test_a_worker_gives_up_if_a_pool_process_is_killed_as_it_starts(site):
    worker = site.start_worker(STOCK_STALLS="1")
    wait_until(lambda: site.marks("starting"), 90)
    child = psutil.Process(worker.pid).children()[-1]
    child.kill()
    wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)
    site.open("starting")
    wait_until(lambda: "Could not start worker processes" in worker.logs())


def test_a_worker_crashes_and_loses_a_message_when_redis_refuses_a_write(site):
    worker = site.worker()
    worker.kill("SIGSTOP")
    site.send("echo", 1)
    site.redis.client.config_set("maxmemory", 1)
    worker.kill("SIGCONT")
    wait_until(lambda: "Unrecoverable error" in worker.logs())
    assert site.is_lost()
