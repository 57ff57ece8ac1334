"""A process that is only stalled is not taken for dead, and one that was can still have its say."""

import os
import signal
import time

import pytest
from celery import chord, uuid

import budgeted_tasks as bt
from budgeted_tasks._engine.endings import COMPLETED
from budgeted_tasks._engine.presence import Presence
from budgeted_tasks._engine.queue import Stored
from budgeted_tasks._engine.reaper import Reaper
from budgeted_tasks._engine.settling import Settling
from tests.celery.faults import MODULES, holds_the_gil, resumable
from tests.celery.pausing import (
    keeps_showing_progress,
    pauses_storing_its_stop,
    pauses_storing_retry,
    shows_progress,
    slow_to_begin,
)
from tests.celery.reusing import answer
from tests.celery.tasks import echo, job, slow_hook
from tests.harness import wait_until

LEASE = 0.5


def test_a_pool_process_is_never_judged_dead_while_its_worker_sees_it_alive(new_stack):
    stack = new_stack(*MODULES, budget_lease=LEASE)
    for worker in [stack.worker(wait=False), stack.worker("-Q", stack.idle_queue, wait=False)]:
        worker.ready()
    frozen = (job.si("hold") | job.si()).delay()
    pid = stack.saw(frozen.parent, "holding")["pid"]
    os.kill(pid, signal.SIGSTOP)
    assert answer(stack, holds_the_gil.delay(int(10 * LEASE)).id) == "done"
    assert bt.status(frozen.parent.id).state == "running"
    os.kill(pid, signal.SIGCONT)
    stack.open(frozen.parent)
    assert answer(stack, frozen.id) == "done"


@pytest.mark.slow
def test_a_late_ending_replaces_unknown_and_its_workflow_stays_stopped(new_stack):
    stack = new_stack(budget_lease=LEASE)
    frozen = stack.worker(concurrency=3)
    stack.worker("-Q", stack.idle_queue, concurrency=1)
    lasts = [(job.si("hold_then", then) | job.si()).delay() for then in ("return", "fail")]
    returns, fails = (last.parent.id for last in lasts)
    safe = job.delay("hold").id
    for id in (returns, fails, safe):
        stack.saw(id, "holding")
    frozen.kill("SIGSTOP")
    for id in (returns, fails, safe, *(last.id for last in lasts)):
        assert isinstance(answer(stack, id), bt.OutcomeUnknown)
        stack.settled(id)
    frozen.kill("SIGCONT")
    assert stack.saw(safe, "stopped")["cause"] == "lost"
    for id, state in ((returns, "completed"), (fails, "failed")):
        stack.open(id)
        wait_until(lambda id=id: bt.status(id).state != "unknown")
        assert stack.settled(id).state == state
    assert answer(stack, returns) == "done"
    assert repr(answer(stack, fails)) == "ValueError('boom')"
    for id in (safe, *(last.id for last in lasts)):
        assert isinstance(answer(stack, id), bt.OutcomeUnknown)
        assert stack.settled(id).state == "unknown"
    assert not any(map(stack.events, lasts))


@pytest.mark.slow
def test_resume_goes_on_with_the_chain_of_a_task_that_completed_late(new_stack):
    stack = new_stack(budget_lease=LEASE)
    frozen = stack.worker(concurrency=1)
    stack.worker("-Q", stack.idle_queue, concurrency=1)
    head, link = job.si("block"), echo.s("link").set(task_id="its-link")
    head.link(link)
    with bt.budget("1h", labels={"order": 7}):
        last = (head | echo.s("second") | job.si()).delay()
    second, first = last.parent.id, last.parent.parent.id
    stack.saw(first, "holding")
    stack.acknowledged()
    frozen.kill("SIGSTOP")
    assert stack.settled(first).state == "unknown"
    frozen.kill("SIGCONT")
    stack.open(first)
    wait_until(lambda: bt.status(first).state == "completed")
    assert bt.resume(first).get(timeout=30) == "done"
    assert answer(stack, last.id) == "done"
    assert answer(stack, second)["args"] == ["done", "second"]
    assert answer(stack, "its-link")["args"] == ["done", "link"]
    status = bt.status(last.id)
    assert (status.labels, status.deadline) == ({"order": "7"}, bt.status(first).deadline)
    assert stack.events(first).count("started") == 1
    with pytest.raises(ValueError, match="is completed"):
        bt.resume(first)


@pytest.mark.slow
def test_resume_goes_on_with_the_chord_of_a_member_that_completed_late(new_stack):
    stack = new_stack(budget_lease=LEASE)
    frozen = stack.worker(concurrency=1)
    stack.worker("-Q", stack.idle_queue, concurrency=1)
    result = chord([job.si(), job.si("block")], echo.s()).delay()
    early, late = result.parent.results
    stack.saw(late, "holding")
    stack.reaches(early, "completed")
    stack.acknowledged()
    frozen.kill("SIGSTOP")
    assert stack.settled(late).state == stack.reaches(result).state == "unknown"
    frozen.kill("SIGCONT")
    stack.open(late)
    wait_until(lambda: bt.status(late.id).state == "completed")
    bt.resume(late.id)
    assert answer(stack, result.id)["args"] == [["done", "done"]]
    assert stack.events(late).count("started") == stack.events(early).count("started") == 1


@pytest.mark.slow
def test_a_late_completion_replaces_the_members_stored_fallback(new_stack):
    stack = new_stack(budget_lease=LEASE)
    frozen = stack.worker(concurrency=1)
    stack.worker("-Q", stack.idle_queue, concurrency=1)
    body = echo.s().set(queue=stack.idle_queue)
    result = chord([slow_hook.si("block")], body).delay()
    (late,) = result.parent.results
    stack.saw(late, "holding")
    stack.acknowledged()
    frozen.kill("SIGSTOP")
    wait_until(lambda: stack.app.AsyncResult(late.id).result == "n/a")
    stack.open(late)
    assert stack.settled(late).state == "unknown"
    frozen.kill("SIGCONT")
    wait_until(lambda: bt.status(late.id).state == "completed")
    assert answer(stack, late.id) == "done"
    assert answer(stack, result.id)["args"] == [["n/a"]]


@pytest.mark.slow
def test_a_late_ending_does_not_replace_what_has_run_in_its_place(new_stack):
    stack = new_stack(budget_lease=LEASE)
    frozen = stack.worker()
    stack.worker("-Q", stack.idle_queue, concurrency=1)
    id = job.delay("hold_then", "return", "late").id
    stack.saw(id, "holding")
    frozen.kill("SIGSTOP")
    assert stack.settled(id).state == "unknown"
    job.apply_async(["fail"], task_id=id, queue=stack.idle_queue)
    assert stack.settled(id).state == "failed"
    stack.open(id)
    frozen.kill("SIGCONT")
    stack.saw(id, "cleanup", times=2)
    frozen.kill("SIGTERM")
    frozen.container.wait()
    assert bt.status(id).state == "failed"
    assert repr(answer(stack, id)) == "ValueError('boom')"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["redis", "database"])
def test_progress_is_not_stored_over_the_ending_of_a_task_that_was_taken_for_dead(
    new_stack, backend, tmp_path
):
    results = {"result_backend": f"db+sqlite:///{tmp_path}/db"} if backend == "database" else {}
    stack = new_stack(*MODULES, "tests.celery.pausing", budget_lease=LEASE, **results)
    frozen = stack.worker(concurrency=1)
    stack.worker("-Q", stack.idle_queue, concurrency=1)
    id = shows_progress.delay().id
    pid = stack.saw(id, "holding")["pid"]
    wait_until(lambda: time.time() > bt.status(id).started_at.timestamp() + LEASE)
    stack.open(f"{id}-first")
    stack.saw(id, "shown")
    assert stack.app.AsyncResult(id).state == "PROGRESS"
    frozen.kill("SIGSTOP")
    assert stack.settled(id).state == "unknown"
    stack.open(f"{id}-second")
    os.kill(pid, signal.SIGCONT)  # Its worker cannot tell it anything yet.
    stack.saw(id, "shown", times=2)
    frozen.kill("SIGCONT")
    assert isinstance(stack.app.AsyncResult(id).result, bt.OutcomeUnknown)


@pytest.mark.slow
def test_progress_does_not_keep_a_frozen_worker_alive(new_stack):
    stack = new_stack(*MODULES, "tests.celery.pausing", budget_lease=LEASE)
    frozen = stack.worker(concurrency=1)
    stack.worker("-Q", stack.idle_queue, concurrency=1)
    id = keeps_showing_progress.delay().id
    stack.saw(id, "holding")
    os.kill(frozen.container.pid, signal.SIGSTOP)
    assert stack.settled(id).state == "unknown"
    frozen.kill("SIGCONT")


@pytest.mark.slow
def test_retry_is_not_stored_over_the_result_of_that_retry(new_stack):
    stack = new_stack(*MODULES, "tests.celery.pausing", kind="redis", budget_lease=LEASE)
    frozen = stack.worker(concurrency=1)
    stack.worker("-Q", stack.idle_queue, concurrency=1)
    id = pauses_storing_retry.apply_async(headers={"then_on": stack.idle_queue}).id
    stack.saw(id, "paused")
    frozen.kill("SIGSTOP")
    assert stack.settled(id).state == "completed"
    stack.open(f"{id}-call")
    frozen.kill("SIGCONT")
    wait_until(lambda: f"{id}] retry" in frozen.logs())
    assert stack.app.AsyncResult(id).result == "second"


@pytest.mark.slow
def test_an_attempt_that_stalls_before_its_body_does_not_repeat_what_another_has_done(new_stack):
    stack = new_stack(*MODULES, "tests.celery.pausing", kind="redis", budget_lease=LEASE)
    frozen, result = stack.worker(concurrency=1), slow_to_begin.delay()
    stack.saw(result, "paused")
    frozen.kill("SIGSTOP")
    stack.worker(concurrency=1)
    assert stack.settled(result).state == "completed"
    stack.open(f"{result.id}-call")
    frozen.kill("SIGCONT")
    wait_until(lambda: f"{result.id}] ignored" in frozen.logs())
    assert stack.events(result) == ["paused", "started"]


@pytest.mark.slow
@pytest.mark.parametrize("store", [0, 1], ids=["ours", "celery's"])
def test_a_stop_is_not_stored_after_a_stall_in_which_its_task_was_resumed(new_stack, store):
    stack = new_stack("tests.celery.pausing", kind="redis", budget_lease=LEASE)
    frozen = stack.worker(concurrency=1)
    result = pauses_storing_its_stop.apply_async([store], budget=2)
    stack.saw(result, "paused")
    frozen.kill("SIGSTOP")
    stack.worker(concurrency=1)
    assert stack.settled(result).state == "timed_out"
    bt.resume(result.id, budget="1h")
    stack.saw(result, "holding", times=2)
    stack.open(f"{result.id}-call")
    frozen.kill("SIGCONT")
    frozen.assert_log_exists(f"{result.id}] raised")
    assert not stack.app.AsyncResult(result.id).ready()
    stack.open(result)
    assert answer(stack, result.id) == "resumed"


@pytest.mark.slow
def test_an_attempt_that_stalls_at_its_start_does_not_delete_the_next_ones_result(new_stack):
    stack = new_stack(*MODULES, "tests.celery.pausing", kind="redis", budget_lease=LEASE)
    stack.worker("-Q", stack.idle_queue, concurrency=1)
    result = resumable.delay()
    bt.cancel(result.id)
    stack.settled(result)
    bt.resume(result.id)
    frozen = stack.worker(concurrency=1, env={"TEST_PAUSE_AT_BACKEND": "1"})
    stack.saw(result, "paused")
    frozen.kill("SIGSTOP")
    stack.worker(concurrency=1)
    assert stack.settled(result).state == "completed"
    stack.open(f"{result.id}-call")
    frozen.kill("SIGCONT")
    wait_until(lambda: stack.row(result).late)
    assert stack.app.AsyncResult(result.id).state == "SUCCESS"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
def test_a_reaper_that_stalls_in_a_store_leaves_a_resumed_task_with_no_result(new_stack, kind):
    stack = new_stack(*MODULES, kind=kind, budget_lease=LEASE)
    result = resumable.apply_async(queue=stack.idle_queue)
    bt.cancel(result.id)
    frozen = stack.worker(env={"TEST_PAUSE_STORING": result.id})
    stack.saw(result, "paused")
    frozen.kill("SIGSTOP")
    stack.worker(concurrency=1)
    stack.settled(result)
    bt.resume(result.id)
    stack.open("store")
    frozen.kill("SIGCONT")
    stack.saw(result, "went on")
    assert not stack.app.AsyncResult(result.id).ready()


@pytest.mark.slow
def test_a_late_ending_does_not_keep_a_slow_reaper_from_telling_the_next_step(new_stack):
    stack, id = new_stack(*MODULES, budget_lease=LEASE), uuid()
    frozen = stack.worker(concurrency=1)
    last = (job.si("block").set(task_id=id) | job.si()).delay()
    stack.saw(id, "holding")
    frozen.kill("SIGSTOP")
    stack.worker(concurrency=1, env={"TEST_PAUSE_STORING": id})
    stack.saw(id, "paused")
    stack.open(id)
    frozen.kill("SIGCONT")
    wait_until(lambda: stack.row(id).outcome.replaces)
    stack.open("store")
    assert isinstance(answer(stack, last.id), bt.OutcomeUnknown)


@pytest.mark.slow
def test_a_reaper_that_stalls_on_an_earlier_sends_result_deletes_no_later_one(
    new_stack, monkeypatch
):
    stack, id = new_stack(*MODULES, kind="redis", worker_lost_wait=0.1), uuid()
    stack.worker(env={"TEST_HOLD_REAPER": "1"})
    queue = stack.app.budgeted_tasks.queue
    pid = stack.saw(job.apply_async(["hold"], task_id=id), "holding")["pid"]
    os.kill(pid, signal.SIGKILL)
    names = queue.ledger.announce(0, queue.tasks())
    taken = wait_until(lambda: queue.ledger.reap(0, "a reaper that stalls", names).taken)

    def read_then_stall(*_):
        stack.worker(concurrency=1)
        assert stack.settled(id).state == "unknown"
        return Stored(COMPLETED, "an earlier send's", at=1)

    monkeypatch.setattr(queue, "stored", read_then_stall)
    Settling(queue, taken)
    assert stack.row(id).phase == "done"
    assert stack.app.AsyncResult(id).state == "FAILURE"


def test_a_pool_process_that_outlives_its_worker_stops_its_task(new_stack):
    stack = new_stack()
    worker, result = stack.worker(concurrency=1), job.delay("outlive_the_worker")
    stack.saw(result, "holding")
    os.kill(worker.container.pid, signal.SIGKILL)
    assert stack.saw(result, "stopped")["cause"] == "lost"


def test_a_row_stays_with_a_reaper_that_is_slow_to_read_its_reply(new_stack, monkeypatch):
    stack = new_stack()
    presence, result = Presence(stack.app.budgeted_tasks.queue), job.delay()
    bt.cancel(result.id)
    ledger, holders = presence.queue.ledger, []
    reap = ledger.reap

    def slowly(*args):
        reaped = reap(*args)
        if reaped.taken:
            presence.beat()
            presence.beat()
            holders.append(stack.row(result).holder)
        return reaped

    monkeypatch.setattr(ledger, "reap", slowly)
    wait_until(lambda: not Reaper(presence).round(threads=False) and holders)
    assert holders == [presence.id]
