import os
import shutil
import subprocess
import time
from glob import glob

import pytest

import budgeted_tasks as bt
from tests.celery.tasks import hooked, job, plain
from tests.harness import Process, Redis, free_port, wait_until


@pytest.fixture
def apart(new_stack):
    """A stack whose ledger has a Redis of its own, which keeps its data on disk."""

    def make(**settings):
        stack = new_stack(**settings)
        stack.ledger = stack.keep(Redis(stack.folder, "--appendfsync", "always", durable=True))
        stack.connect(budget_redis_url=stack.ledger.url)
        return stack

    return make


def recovered(task):
    def status():
        try:
            return bt.status(task.id)
        except bt.LedgerUnavailable:
            return None

    return wait_until(status)


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_nothing_is_lost_and_nobody_is_declared_dead_while_the_ledger_is_down(apart, fault):
    stack = apart(budget_lease=1)
    stack.worker(concurrency=5)
    survivor, returns = job.delay("hold"), (hooked.si("hold") | plain.si()).delay()
    times_out = (hooked.si("hold") | job.si()).apply_async(budget=3)
    for result in (survivor, returns.parent, times_out.parent):
        stack.saw(result, "holding")
    stack.ledger.kill("SIGKILL" if fault == "killed" else "SIGSTOP")

    for call in (bt.status, bt.cancel):
        with pytest.raises(bt.LedgerUnavailable, match="ledger's Redis is unavailable"):
            call("some-id")
    waiting = job.delay()
    stack.open(returns.parent)
    assert returns.get(timeout=40) == "done"
    with pytest.raises(bt.DeadlineExceeded):
        times_out.parent.get(timeout=40)
    stack.workers[0].assert_log_exists(f"{waiting.id}] goes back on the queue")
    assert stack.events(waiting) == []

    back_at = time.time()
    stack.ledger.restart() if fault == "killed" else stack.ledger.kill("SIGCONT")
    assert waiting.get(timeout=40) == "done"
    recovered(survivor)
    assert stack.settled(returns.parent).state == "completed"
    assert stack.settled(times_out.parent).state == stack.reaches(times_out).state == "timed_out"
    for result in (returns.parent, times_out.parent):
        assert stack.events(result).count("on_outcome") == 1
    assert bt.status(times_out.parent.id).ended_at.timestamp() < back_at
    assert bt.status(survivor.id).state == "running"
    assert bt.cancel(survivor.id, wait=30).state == "cancelled"
    assert stack.events(waiting).count("started") == 1


def test_on_outage_run_starts_tasks_and_records_them_later(apart):
    stack = apart(budget_on_outage=" Run ")
    stack.worker()
    stack.ledger.kill()
    done, running = job.delay(), job.delay("hold")
    assert done.get(timeout=30) == "done"
    stack.saw(running, "holding")
    stack.ledger.restart()
    assert recovered(done).state == stack.reaches(done).state == "completed"
    assert bt.cancel(running.id, wait=30).state == "cancelled"


def test_a_ledger_that_comes_back_empty_learns_of_running_tasks_again(apart):
    stack = apart()
    stack.worker()
    result = (job.si("hold") | job.si()).delay()
    stack.saw(result.parent, "holding")
    stack.ledger.client.flushall()
    stack.ledger.client.script_flush()
    stack.reaches(result.parent, "running")
    assert bt.cancel(result.id, wait=30).state == "cancelled"


def test_a_step_that_returns_while_the_one_redis_is_down_is_not_lost(new_stack):
    stack = new_stack(kind="redis", durable=True)
    stack.redis.client.config_set("appendfsync", "always")
    stack.worker()
    result = (job.si("hold") | job.si("return", 2)).delay()
    stack.saw(result.parent, "holding")
    stack.acknowledged()
    stack.redis.kill()
    stack.open(result.parent)
    stack.saw(result.parent, "cleanup")
    stack.workers[0].assert_log_exists("Cannot connect")
    stack.redis.restart()
    recovered(result)
    stack.reaches(result, "completed", timeout=60)
    assert stack.app.AsyncResult(result.id).result == 2


def needs(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
    return found


@pytest.mark.parametrize("role", ["backend", "broker"])
def test_tls_that_is_set_up_for_celery_alone_is_reused(new_stack, role):
    stack = new_stack(kind="redis")
    key, certificate, port = stack.folder / "key.pem", stack.folder / "cert.pem", free_port()
    command = [needs(shutil.which("openssl"), "openssl"), "req", "-x509", "-newkey", "ec", "-nodes"]
    command += ["-pkeyopt", "ec_paramgen_curve:prime256v1", "-keyout", key, "-out", certificate]
    command += ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, check=True, capture_output=True)
    files = [
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-ca-cert-file",
        certificate,
    ]
    secure = stack.keep(Redis(stack.folder, "--tls-port", port, *files))
    tls = {"ssl_cert_reqs": "required", "ssl_ca_certs": str(certificate)}
    tls |= {"ssl_certfile": str(certificate), "ssl_keyfile": str(key)}
    url = f"rediss://127.0.0.1:{port}/0"
    if role == "backend":
        stack.connect(result_backend=url, redis_backend_use_ssl=tls)
    else:
        stack.connect(broker_url=url, broker_use_ssl=tls, result_backend=f"file://{stack.folder}")
    stack.worker()
    result = job.delay("hold")
    stack.saw(result, "holding")
    assert bt.cancel(result.id, wait=30).state == "cancelled"
    assert secure.client.keys("budget:t:*")


def test_sentinel_that_is_set_up_for_celery_alone_is_reused_and_survives_a_failover(new_stack):
    stack = new_stack(budget_lease=1)
    master = stack.keep(Redis(stack.folder, "--repl-diskless-sync-delay", 0))
    replica = stack.keep(Redis(stack.folder, "--replicaof", "127.0.0.1", master.port))
    wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
    port, config = free_port(), stack.folder / "sentinel.conf"
    config.write_text(
        f"port {port}\nbind 127.0.0.1\ndir {stack.folder}\n"
        f"sentinel monitor main 127.0.0.1 {master.port} 1\n"
        "sentinel down-after-milliseconds main 2000\n"
    )
    command = ["redis-server", config, "--sentinel"]
    stack.keep(Process("sentinel", command, stack.folder, ready_log="+slave")).ready()
    stack.connect(
        result_backend=f"sentinel://127.0.0.1:{port}/0",
        result_backend_transport_options={"master_name": "main"},
        budget_redis_url=None,
    )
    stack.worker()
    survivor, cancelled = (job.apply_async(["hold"], ignore_result=True) for _ in range(2))
    for result in (survivor, cancelled):
        stack.saw(result, "holding")
    wait_until(lambda: len(replica.client.zrange("budget:i:state:running", 0, -1)) == 2)
    master.kill()
    wait_until(lambda: "MASTER MODE enabled" in replica.logs())
    assert recovered(cancelled).state == "running"
    assert bt.cancel(cancelled.id, wait=30).state == "cancelled"
    stack.reaches(
        job.apply_async(budget=2, queue=stack.idle_queue, ignore_result=True), "timed_out"
    )
    stack.open(survivor)
    assert stack.reaches(survivor, "completed").attempts == 1


def test_hosts_whose_clocks_are_five_minutes_apart_stop_at_the_same_deadline(new_stack):
    stack = new_stack()
    faketime = needs(glob("/usr/lib/*/faketime/libfaketimeMT.so.1"), "libfaketime")[0]
    offsets = {"ahead": 300, "behind": -300}
    for queue, offset in offsets.items():
        env = {
            "LD_PRELOAD": faketime,
            "FAKETIME": f"{offset:+}",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }
        stack.worker("-Q", {"ahead": stack.queue, "behind": stack.idle_queue}[queue], env=env)
    with bt.budget(3) as block:
        queues = (stack.queue, stack.idle_queue)
        results = [
            job.apply_async(
                ["send", job.si("hold").set(queue=queue, budget=600), None, "hold"], queue=queue
            )
            for queue in queues
        ]
    for result, offset in zip(results, offsets.values(), strict=True):
        child = stack.saw(result, "sent")["child"]
        for task in (result, child):
            assert stack.reaches(task).state == "timed_out"
            started = stack.saw(task, "started")
            assert abs(started["time"] - offset - time.time()) < 60  # Its clock really is off.
            stops_at = started["time"] - offset + started["remaining"]
            assert stops_at == pytest.approx(block.deadline.timestamp(), abs=0.1)
