import socket
import threading
from unittest import mock

import psutil
import pytest
from celery import Celery, group, signals
from prometheus_client import CollectorRegistry

import budgeted_tasks as bt
from budgeted_tasks import prometheus
from tests.harness import wait_until
from tests.observability.tasks import counted, job, stoppable


def counts(stack, task):
    return {
        sample.labels["state"]: sample.value
        for sample in stack.scrape()
        if sample.name == "budgeted_tasks_endings_total" and sample.labels["task"] == task.name
    }


def test_every_process_is_counted_once_and_a_killed_one_loses_nothing(observed):
    zeros = counts(observed, counted)
    assert (len(zeros), sum(zeros.values())) == (6, 0)
    held = group(counted.s("hold", "work").set(budget=600) for _ in range(3)).delay()
    assert len({observed.saw(result, "holding")["pid"] for result in held}) == 3
    for result in held:
        observed.open(result)
    counted.delay("fail")
    wait_until(lambda: sum(counts(observed, counted).values()) == 4)
    killed = counted.delay("stubborn")
    observed.reaches(killed, "running")
    bt.cancel(killed.id, force=True)
    counted.apply_async(["return"], budget=0.3, queue=observed.idle_queue)
    expected = {**zeros, "completed": 3, "failed": 1, "cancelled": 1, "timed_out": 1}
    wait_until(lambda: sum(counts(observed, counted).values()) >= 6)
    assert counts(observed, counted) == expected
    assert observed.metric("budget_used_ratio_count", task=counted.name) == 3
    assert observed.metric("budget_used_ratio_bucket", task=counted.name, le="0.1") == 3
    # The wait of the task that never started counts too.
    assert observed.metric("queue_wait_seconds_count", task=counted.name) == 6
    assert observed.metric("queue_wait_seconds_sum", task=counted.name) >= 0.29
    assert {name for sample in observed.scrape() for name in sample.labels} == {
        "task",
        "state",
        "le",
    }


def test_the_time_from_a_cancel_to_the_stop_includes_the_cleanup(observed):
    bt.cancel(stoppable.apply_async(["return"], queue=observed.idle_queue).id)
    result = stoppable.delay("slow cleanup")
    observed.saw(result, "holding")
    status = bt.cancel(result.id, wait=30)
    wait_until(lambda: counts(observed, stoppable)["cancelled"] == 2)
    assert observed.metric("cancel_to_stop_seconds_count", task=stoppable.name) == 1
    took = observed.metric("cancel_to_stop_seconds_sum", task=stoppable.name)
    assert 0.29 <= took <= (status.ended_at - status.started_at).total_seconds()


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [
        {"worker_max_tasks_per_child": 2},
        {"worker_pool_start_method": "spawn"},
        {"pool": "threads"},
        {"pool": "gevent"},
        {"pool": "solo"},
    ],
    ids=lambda how: str(*how.values()),
)
def test_the_counts_are_right_under_every_pool_and_nothing_is_left_behind(
    new_observed, how, tmp_path_factory
):
    folder = tmp_path_factory.mktemp("m")
    worker = new_observed.worker(env={"TMPDIR": str(folder)}, **how)
    for result in [job.delay("return") for _ in range(30)]:
        new_observed.ending(result)
    wait_until(lambda: counts(new_observed, job)["completed"] >= 30)
    assert counts(new_observed, job)["completed"] == 30
    assert len(list(folder.glob("budget-*/*"))) == 1
    worker.container.kill("SIGTERM")
    worker.container.wait()
    assert not list(folder.glob("budget-*"))


@pytest.mark.slow
def test_a_port_that_is_taken_keeps_the_worker_from_starting(new_observed):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"TEST_METRICS_PORT": str(taken.getsockname()[1])}
        worker = new_observed.worker(env=env, wait=False)
        assert worker.container.wait(60) == 1
    assert "needs a port of its own" in worker.logs()


def test_a_process_that_is_no_worker_opens_nothing(monkeypatch):
    monkeypatch.setattr(prometheus.logs, "ending_observers", [])
    prometheus.instrument(Celery(set_as_current=False), port=" 9808\r\n")
    assert 9808 not in [line.laddr.port for line in psutil.Process().net_connections()]


def test_a_worker_that_stops_in_a_living_process_leaves_no_thread(monkeypatch):
    monkeypatch.setattr(prometheus.logs, "ending_observers", [])
    worker = mock.Mock(app=Celery(set_as_current=False))
    prometheus.instrument(worker.app, registry=CollectorRegistry())
    (make_step,) = worker.app.steps["worker"]
    step, before = make_step(worker), set(threading.enumerate())
    step.create(worker)
    started = set(threading.enumerate()) - before
    (thread,) = [thread for thread in started if thread.name == "budget_metrics"]
    signals.worker_shutdown.send(sender=worker)
    thread.join(10)
    assert not thread.is_alive()


@pytest.mark.parametrize("port", ["http", 0, 65536, 1.5, True])
def test_a_bad_port_is_refused_where_it_is_given(port):
    with pytest.raises(ValueError, match="port must be a number"):
        prometheus.instrument(Celery(set_as_current=False), port=port)
