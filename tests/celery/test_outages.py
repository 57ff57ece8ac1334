import os
import re
import shutil
import signal
import subprocess
import sys
import time
from glob import glob

import pytest
from celery import chord, group, uuid

import budgeted_tasks as bt
from budgeted_tasks._ledger.records import Ending
from budgeted_tasks._scopes.lineage import tag_of
from tests.celery.faults import (
    MODULES,
    resumable,
    sends_later,
    takes_nothing,
    unstorable,
)
from tests.celery.pausing import keeps_showing_progress
from tests.celery.tasks import dies_after_success, errback, hooked, job, late, plain
from tests.chaos import relay
from tests.harness import Process, Redis, Sentinel, free_port, wait_until
from tests.resuming import workflows


@pytest.fixture
def apart(new_stack):
    """A stack whose ledger has a Redis of its own, which keeps its data on disk."""

    def make(*modules, **settings):
        stack = new_stack(*modules, **settings)
        stack.ledger = stack.keep(Redis(stack.folder, durable=True))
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
    stack.workers[0].assert_log_exists(f"{waiting.id}] waits to start")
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


@pytest.mark.slow
def test_a_job_ends_though_its_plain_step_was_sent_while_the_ledger_was_down(apart):
    stack = apart()
    stack.worker()
    with bt.budget() as block:
        result = (job.si("hold") | plain.si()).delay()
    stack.saw(result.parent, "holding")
    stack.ledger.kill()
    stack.open(result.parent)
    assert result.get(timeout=30) == "done"
    stack.ledger.restart()
    assert stack.reaches(block).state == "completed"


def test_a_step_that_returns_while_the_one_redis_is_down_is_not_lost(new_stack):
    stack = new_stack(kind="redis", durable=True)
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "logged"), [("maxmemory", "'maxmemory'"), ("min-replicas-to-write", "NOREPLICAS")]
)
def test_a_chords_member_that_returns_while_the_one_redis_refuses_writes_is_not_lost(
    new_stack, setting, logged
):
    stack = new_stack(kind="redis")
    worker = stack.worker(broker_channel_error_retry=True)
    result = chord([job.si("hold")], job.si("return", 2)).delay()
    (member,) = result.parent.results
    stack.saw(member, "holding")
    stack.acknowledged()
    stack.redis.client.config_set(setting, 1)
    stack.open(member)
    wait_until(lambda: re.search(f"ending waits for Redis.*{logged}", worker.logs()))
    stack.redis.client.config_set(setting, 0)
    assert result.get(timeout=60) == 2
    assert '"SUCCESS"' not in worker.logs()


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
    assert secure.client.keys("budget:s:*")


@pytest.mark.slow
def test_progress_that_a_demoted_primary_refuses_is_logged_as_celery_logs_it(new_stack):
    stack = new_stack("tests.celery.pausing", kind="redis")
    results = stack.keep(Redis(stack.folder))
    sentinel = stack.keep(Sentinel(stack.folder, results))
    sentinel.ready()
    worker = stack.worker(
        result_backend=sentinel.url,
        result_backend_transport_options={**sentinel.options, "retry_policy": {"max_retries": 1}},
        budget_redis_url=stack.redis.url,
    )
    stack.saw(keeps_showing_progress.delay(), "holding")
    results.client.execute_command("REPLICAOF", "127.0.0.1", stack.redis.port)
    wait_until(lambda: "Connection to Redis lost" in worker.logs())


def test_sentinel_that_is_set_up_for_celery_alone_is_reused_and_survives_a_failover(new_stack):
    stack = new_stack(kind="redis", budget_lease=1)
    master = stack.keep(Redis(stack.folder, "--repl-diskless-sync-delay", 0))
    replica = stack.keep(Redis(stack.folder, "--replicaof", "127.0.0.1", master.port))
    wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
    sentinel = stack.keep(Sentinel(stack.folder, master, ready_log="+slave"))
    sentinel.ready()
    stack.connect(
        result_backend=sentinel.url,
        result_backend_transport_options=sentinel.options,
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, -300])
def test_a_dead_attempt_has_only_a_result_that_was_stored_since_its_send(new_stack, offset):
    stack, reused = new_stack(*MODULES, kind="redis", worker_lost_wait=0.1), uuid()
    faketime = needs(glob("/usr/lib/*/faketime/libfaketimeMT.so.1"), "libfaketime")[0]
    env = {"LD_PRELOAD": faketime, "FAKETIME": f"{offset:+}", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    stack.worker(env=env)
    stack.settled(job.apply_async(task_id=reused))
    ledger = stack.app.budgeted_tasks.ledger
    shed_at = time.time() + 0.5
    wait_until(lambda: time.time() > shed_at and ledger.shed(0, 0) and not bt.status(reused))
    pid = stack.saw(job.apply_async(["hold"], task_id=reused), "holding")["pid"]
    assert bt.status(reused).state == "running"
    os.kill(pid, signal.SIGKILL)
    assert stack.settled(dies_after_success.delay()).state == "completed"
    assert stack.settled(reused).state == "unknown"
    assert stack.app.AsyncResult(reused).state == "FAILURE"


@pytest.mark.slow
def test_a_result_that_was_stored_out_of_the_ledgers_reach_gives_way_to_the_ending(apart):
    stack, link = apart(budget_lease=1), free_port()
    command = [sys.executable, "-I", relay.__file__, link, stack.ledger.port]
    cable = stack.keep(Process("relay", command, stack.folder, None, relay.READY))
    cable.ready()
    cut_off = stack.worker(budget_redis_url=f"redis://{relay.HOST}:{link}/0")
    result = late.delay("block")
    stack.saw(result, "holding")
    cable.kill()
    stack.worker("-Q", stack.idle_queue)
    bt.cancel(result.id)
    assert stack.settled(result).state == "cancelled"
    stack.open(result)
    wait_until(lambda: f"{result.id}] succeeded" in cut_off.logs())
    cable.restart()
    wait_until(lambda: stack.app.AsyncResult(result.id).state == "REVOKED")


def test_a_chain_goes_on_if_its_plain_task_cannot_store_its_result(new_stack):
    stack = new_stack(*MODULES)
    stack.worker()
    last = (unstorable.si() | job.si("hold") | job.si()).delay()
    stack.saw(last.parent, "holding")
    wait_until(lambda: stack.app.AsyncResult(last.parent.parent.id).failed())
    stack.open(last.parent)
    assert stack.reaches(last).state == "completed"


@pytest.mark.slow
def test_a_chain_fails_if_its_plain_task_can_send_only_part_of_a_group(new_stack):
    stack = new_stack(*MODULES)
    stack.worker()
    last = (plain.si() | group(job.si(), takes_nothing.s()) | job.si()).delay()
    assert stack.reaches(last).state == "failed"


@pytest.mark.slow
def test_a_polled_chord_fails_though_the_broker_and_the_ledger_are_down(new_stack, tmp_path):
    backend = f"db+sqlite:///{tmp_path}/results.db"
    stack = new_stack(*MODULES, kind="redis", durable=True, result_backend=backend)
    stack.app.backend.get_task_meta("Celery makes its tables")
    stack.worker(env={"TEST_HOLD_POLL": "1"})
    result = chord([job.si("fail")], job.si()).delay()
    stack.saw("poll", "polled")
    stack.redis.kill()
    stack.open("poll")
    wait_until(result.failed, 60)


@pytest.mark.slow
def test_a_step_that_was_sent_in_an_outage_and_then_cancelled_can_be_resumed(apart):
    stack, step = apart(workflows.__name__), workflows.page.s()
    worker = stack.worker()
    result = (workflows.unbudgeted.s(5, "hold") | step.set(queue=stack.idle_queue)).delay()
    stack.saw(result.parent, "holding")
    stack.ledger.kill()
    stack.open("hold")
    wait_until(lambda: "gets its record when it starts" in worker.logs())
    stack.ledger.restart()
    recovered(result)
    bt.cancel(result.id)
    stack.settled(result)
    stack.worker("-Q", stack.idle_queue)
    wait_until(lambda: stack.row(result).handed)
    assert bt.resume(result.id).get(timeout=30) == 5


@pytest.mark.slow
def test_a_step_that_a_plain_task_could_not_send_has_its_hooks_called(new_stack):
    stack = new_stack(*MODULES)
    stack.worker(env={"TEST_REFUSE": "refused"})
    (plain.si() | hooked.si().set(task_id="refused")).delay()
    assert stack.saw("refused", "on_outcome")["state"] == "failed"


@pytest.mark.slow
def test_a_job_ends_if_its_plain_step_was_sent_in_an_outage_by_a_worker_that_then_died(apart):
    stack = apart()
    worker = stack.worker()
    with bt.budget(name="a job") as block:
        last = (plain.si("block") | plain.si().set(queue=stack.idle_queue)).delay()
        stack.settled(job.delay())
    stack.saw(last.parent, "holding")
    stack.ledger.kill()
    stack.open(last.parent)
    wait_until(last.parent.ready)
    worker.kill()
    stack.ledger.restart()
    assert recovered(block).state == "queued"
    stack.worker("-Q", stack.idle_queue)
    assert stack.reaches(block).state == "completed"


@pytest.mark.slow
@pytest.mark.parametrize(("how", "state"), [("return", "completed"), ("fail", "failed")])
def test_a_job_ends_if_its_plain_steps_ran_in_an_outage_on_a_worker_that_then_died(
    apart, how, state
):
    stack = apart()
    worker = stack.worker()
    with bt.budget(name="a job") as block:
        last = (plain.si("block") | plain.si(how) | plain.si()).delay()
        stack.settled(job.delay())
    stack.saw(last.parent.parent, "holding")
    stack.ledger.kill()
    stack.open(last.parent.parent)
    wait_until(lambda: last.ready() and last.parent.ready())  # Celery stores after it has sent.
    worker.kill()
    stack.ledger.restart()
    recovered(block)
    assert stack.reaches(block).state == state


@pytest.mark.slow
def test_a_plain_step_runs_though_its_job_has_seen_another_sends_failure_under_its_id(new_stack):
    stack, id = new_stack(), uuid()
    stack.worker()
    with bt.budget() as block:
        first = (plain.si("block") | plain.si().set(task_id=id)).delay().parent
        stack.settled(job.delay())
    stack.saw(first, "holding")
    stack.app.backend.store_result(id, ValueError(), "FAILURE")
    bt.status(block.id)
    stack.open(first)
    stack.saw(id, "started")
    assert stack.reaches(block).state == "completed"


@pytest.mark.slow
def test_a_job_that_saw_a_failure_before_its_plain_steps_took_it_can_complete(new_stack):
    stack = new_stack(*MODULES)
    stack.worker()
    with bt.budget() as block:
        last = (resumable.si("hold") | plain.si() | plain.si()).delay()
    first, ledger = last.parent.parent, stack.app.budgeted_tasks.ledger
    stack.saw(first, "holding")
    for step in (last.parent, last):  # As a status does that is read just as the first task fails.
        ledger.plain_ended(tag_of(step.id), stack.row(first).send, Ending("failed"), found=True)
    bt.cancel(first.id)
    stack.settled(first)
    stack.open(first)
    bt.resume(first.id)
    stack.saw(last, "cleanup")
    assert stack.reaches(block).state == "completed"


def test_an_earlier_result_under_a_plain_steps_id_does_not_end_its_job(new_stack):
    stack, id = new_stack(), uuid()
    stack.app.backend.store_result(id, "done", "SUCCESS")
    stored = time.time()
    wait_until(lambda: time.time() > stored + 0.05)  # Clocks are not exact.
    with bt.budget() as block:
        (plain.si().set(queue=stack.idle_queue) | plain.si().set(task_id=id)).delay()
    assert bt.status(block.id).state == "queued"


@pytest.mark.slow
@pytest.mark.parametrize(("length", "kept"), [(10, 10), (2000, 200)])
def test_a_failure_that_its_worker_cannot_store_reaches_callers_as_that_error(
    new_stack, length, kept
):
    stack = new_stack(*MODULES)
    worker = stack.worker(env={"TEST_STORE_NOTHING": "1"})
    last = (job.si("fail", "x" * length) | job.si()).delay()
    wait_until(lambda: "is left to be settled later" in worker.logs())
    worker.kill()
    stack.worker()
    for result in (last.parent, last):
        with pytest.raises(ValueError, match=f"^x{{{kept}}}$"):
            result.get(timeout=60)
        assert stack.settled(result).error == "ValueError"
        assert "xxxxxxxxxx" not in repr(stack.row(result))


@pytest.mark.slow
def test_a_plain_task_that_fails_in_an_outage_leaves_its_cancelled_chain_as_it_is(apart):
    stack = apart()
    worker = stack.worker()
    last = (plain.si("hold_then", "fail") | job.si()).delay()
    stack.saw(last.parent, "holding")
    bt.cancel(last.id)
    stack.settled(last)
    stack.ledger.kill()
    stack.open(last.parent)
    wait_until(lambda: f"{last.parent.id}] raised" in worker.logs())
    assert stack.app.AsyncResult(last.id).state == "REVOKED"


@pytest.mark.slow
def test_a_plain_step_that_was_sent_in_an_outage_is_not_called_cancelled_afterwards(apart):
    stack = apart()
    stack.worker()
    last = (job.si("block") | plain.si("block") | job.si()).delay()
    step, first = last.parent, last.parent.parent
    stack.saw(first, "holding")
    bt.cancel(last.id)
    stack.ledger.kill()
    stack.open(first)
    stack.saw(step, "holding")
    stack.ledger.restart()
    with pytest.raises(bt.Cancelled):
        last.get(timeout=30)
    assert recovered(last).state == "cancelled"
    assert bt.status(step.id) is None
    stack.open(step)
    assert step.get(timeout=30) == "done"


@pytest.mark.slow
def test_a_cancel_ends_the_steps_behind_two_plain_ones_that_were_sent_in_an_outage(apart):
    stack = apart(*MODULES)
    stack.worker(concurrency=1)  # So that one process has both to record.
    last = (resumable.si("block") | plain.si() | plain.si("block") | job.si()).delay()
    first = last.parent.parent.parent
    stack.saw(first, "holding")
    bt.cancel(last.id)
    stack.ledger.kill()
    stack.open(first)
    stack.saw(last.parent, "holding")
    stack.ledger.restart()
    with pytest.raises(bt.Cancelled):
        last.get(timeout=30)


@pytest.mark.slow
def test_a_cancel_ends_a_chord_whose_plain_member_was_sent_in_an_outage_and_lost(apart):
    stack = apart(kind="redis")
    stack.worker()

    def members():
        yield job.si().set(task_id="recorded")
        yield job.si()  # Celery looks one member ahead.
        stack.ledger.kill()
        yield plain.si().set(queue=stack.idle_queue)

    result = chord(members(), job.si()).delay()
    stack.ledger.restart()
    assert recovered(stack.app.AsyncResult("recorded"))
    wait_until(lambda: stack.row(result).kept)
    bt.cancel(result.id)
    with pytest.raises(bt.Cancelled):
        result.get(timeout=30)


@pytest.mark.slow
@pytest.mark.parametrize(("emptied", "state"), [(False, "completed"), (True, "needs_review")])
def test_a_resumable_task_that_was_sent_in_an_outage_outlives_a_worker_that_only_held_it(
    apart, emptied, state
):
    stack = apart(*MODULES, kind="redis")
    worker = stack.worker()
    stack.ledger.kill()
    result = resumable.delay()
    worker.assert_log_exists(f"{result.id}] waits to start")
    worker.kill()
    stack.ledger.restart()
    if emptied:  # Then nothing shows that it has not run.
        stack.ledger.client.flushall()
        with stack.app.connection_for_write() as connection:
            for tag in stack.redis.client.hkeys("unacked"):
                connection.default_channel.qos.restore_by_tag(tag)
    stack.worker()
    assert stack.reaches(result, timeout=60).state == state


@pytest.mark.slow
def test_a_cancel_does_not_hide_that_a_plain_step_before_a_group_failed_in_an_outage(apart):
    stack = apart()
    worker, members = stack.worker(), [uuid(), uuid()]
    first = plain.si("hold_then", "fail").set(task_id=uuid())
    body = (first | chord([job.si().set(task_id=id) for id in members], job.si())).delay()
    stack.saw(first.id, "holding")
    stack.ledger.kill()
    stack.open(first.id)
    wait_until(lambda: f"{first.id}] raised" in worker.logs())
    worker.kill()
    stack.ledger.restart()
    stack.worker()
    bt.cancel(recovered(body).id)
    for id in (*members, body.id):
        assert stack.settled(id).state == "failed"
        with pytest.raises(ValueError, match="boom"):
            stack.app.AsyncResult(id).get(timeout=30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "state"), [("TEST_REFUSE", "unknown"), ("TEST_KILL_AFTER_RECORDING", "cancelled")]
)
def test_a_chord_that_was_half_sent_in_an_outage_does_not_hang(apart, fault, state):
    stack, (sent, unsent, body) = apart(*MODULES), (uuid() for _ in range(3))
    stack.worker(env={fault: unsent})
    members = [job.si().set(task_id=id, queue=stack.idle_queue) for id in (sent, unsent)]
    sender = sends_later.delay(chord(members, job.si().set(task_id=body)))
    stack.saw(sender, "holding")
    stack.ledger.kill()
    stack.open(sender)
    stack.saw(sender, "cleanup") if state == "unknown" else stack.saw(unsent, "killed")
    stack.ledger.restart()
    stack.worker("-Q", stack.idle_queue)
    stack.saw(sent, "cleanup")
    if state == "cancelled":
        bt.cancel(recovered(stack.app.AsyncResult(body)).id)
    assert stack.settled(body).state == state
    assert stack.app.AsyncResult(body).ready()


@pytest.mark.slow
def test_a_chord_that_was_sent_whole_in_an_outage_is_left_alone_if_the_next_is_not(apart):
    stack, (body, other, refused) = apart(*MODULES), (uuid() for _ in range(3))
    stack.worker(env={"TEST_REFUSE": refused}, concurrency=3)
    whole = chord([plain.si(), plain.si()], plain.si().set(task_id=body).on_error(errback.s()))
    half = chord([job.si(), job.si().set(task_id=refused)], job.si().set(task_id=other))
    with bt.budget("10m"):
        sender = sends_later.delay(group(whole, half))
    stack.saw(sender, "holding")
    stack.ledger.kill()
    stack.open(sender)
    stack.saw(sender, "cleanup")
    stack.saw(body, "cleanup")
    stack.ledger.restart()
    recovered(stack.app.AsyncResult(other))
    assert stack.settled(other).state == "unknown"
    assert bt.status(body) is None
