"""A send that takes the id of a workflow's step. The steps that waited on it must not hang."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chord, group, uuid

import budgeted_tasks as bt
from budgeted_tasks._engine.settling import Settling
from budgeted_tasks._scopes import clock
from budgeted_tasks._scopes.lineage import tag_of
from tests.celery import reusing
from tests.celery.faults import MODULES
from tests.celery.refusing import pushes_lost, refused
from tests.celery.reusing import SHAPES, answer, is_cancelled, is_refused_here, named
from tests.celery.tasks import collect, errback, hooked, job, plain, quiet
from tests.harness import wait_until

no_task_is_left = reusing.no_task_is_left


def needs_redis_for_a_chord(stack, shape):
    if shape == "chord" and "rabbitmq" in stack.kind:
        pytest.skip("On other result backends, a running member's id is refused")


@pytest.mark.parametrize("shape", SHAPES)
def test_what_waited_on_a_queued_step_is_cancelled_and_the_new_send_runs(
    stack, no_task_is_left, shape
):
    id = uuid()
    first = SHAPES[shape](hooked.si().set(task_id=id, queue=stack.idle_queue))
    second = hooked.si("hold_then", "return", "second").set(task_id=id)
    if is_refused_here(stack, shape, second.delay):
        assert bt.cancel(first, wait=30).state == "cancelled"
        assert no_task_is_left()
        return
    assert is_cancelled(stack, first)
    stack.open(id)
    assert stack.reaches(id).state == "completed"
    assert no_task_is_left()
    assert stack.app.AsyncResult(id).get(timeout=30) == "second"
    assert stack.saw(id, "on_outcome")["state"] == "completed"
    assert "task_revoked" not in stack.events(id)


def test_two_sends_that_are_made_in_one_millisecond_are_told_apart(stack, monkeypatch):
    id, now = uuid(), clock.unix()
    with monkeypatch.context() as frozen:
        frozen.setattr(clock, "unix", lambda: now)
        first = SHAPES["chain"](named(id, queue=stack.idle_queue))
        second = named(id).delay()
    assert is_cancelled(stack, first)
    assert stack.reaches(second).state == "completed"


def test_the_error_callbacks_of_the_cancelled_workflow_run_once(stack, no_task_is_left):
    id = uuid()
    step = named(id, queue=stack.idle_queue)
    first = (step | job.si()).apply_async(link_error=errback.s())
    job.apply_async(task_id=id)
    assert is_cancelled(stack, first.id) and no_task_is_left()
    assert [entry["error"] for entry in stack.notes(id, "errback")] == ["Cancelled"]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_workflow_of_a_running_step_goes_on_when_it_completes(stack, no_task_is_left, shape):
    needs_redis_for_a_chord(stack, shape)
    id = uuid()
    first = SHAPES[shape](named(id, "block"))
    stack.saw(id, "holding")
    second = named(id, "return", "second").delay()
    stack.open(id)
    stack.saw(id, "cleanup", times=2)
    assert [stack.reaches(last).state for last in (first, second)] == ["completed"] * 2
    assert no_task_is_left()
    assert stack.app.AsyncResult(id).get(timeout=30) == "second"


@pytest.mark.parametrize("then", ["safe_point", "ignore", "die"])
@pytest.mark.parametrize("shape", ["chain", "chord"])
def test_it_is_cancelled_when_the_running_step_does_not_go_on(stack, shape, then):
    if then != "safe_point":
        needs_redis_for_a_chord(stack, shape)
    id = uuid()
    first = SHAPES[shape](named(id, "hold_then", then))
    pid = stack.saw(id, "holding")["pid"]
    if then == "safe_point":
        bt.cancel(id)
        wait_until(lambda: bt.status(id).state == "stopping")
    again = named(id, "hold", f"{id}-second")
    second = SHAPES[shape](again) if then == "safe_point" else again.delay()
    os.kill(pid, signal.SIGKILL) if then == "die" else stack.open(id)
    assert is_cancelled(stack, first)
    stack.open(f"{id}-second")
    assert stack.reaches(second).state == "completed"


@pytest.mark.parametrize("heard", [True, False])
def test_the_running_steps_failure_cancels_its_own_workflow_alone(stack, no_task_is_left, heard):
    id = uuid()
    first = (named(id, "hold_then", "fail") | job.si()).apply_async(link_error=errback.s())
    stack.saw(id, "holding")
    with contextlib.nullcontext() if heard else pushes_lost(stack):
        second = named(id).delay()
    if heard:
        stack.heard_of_a_new_send(id)
    stack.open(id)
    assert second.get(timeout=30) == "done"
    assert stack.reaches(first).state == "cancelled"
    assert no_task_is_left()
    assert len(stack.notes(id, "errback")) == 1


@pytest.mark.parametrize("links", [0, 1])
def test_a_lone_attempt_that_fails_calls_its_error_callback_and_leaves_no_result(stack, links):
    id = job.apply_async(["hold_then", "fail"], link=[job.si()] * links, link_error=errback.s()).id
    stack.saw(id, "holding")
    second = job.apply_async(task_id=id)
    stack.heard_of_a_new_send(id)
    stack.open(id)
    assert second.get(timeout=30) == "done"
    assert [entry["error"] for entry in stack.notes(id, "errback")] == ["ValueError"]


def test_a_plain_step_that_arrives_twice_and_replaces_itself_keeps_its_chain(new_stack):
    stack = new_stack(kind="redis")
    last = (plain.si("replace", job.si("hold_then", "retry", 1)) | job.si()).delay()
    message = stack.redis.client.lindex(stack.queue, 0)
    stack.worker()
    stack.saw(last.parent, "holding")
    stack.redis.client.lpush(stack.queue, message)
    stack.saw(last.parent, "cleanup", times=2)
    stack.open(last.parent)
    assert stack.reaches(last).state == "completed"


@pytest.mark.parametrize("shape", ["chord", "group"])
def test_a_running_member_that_replaces_itself_with_a_chain_goes_on(stack, shape):
    id, last = uuid(), uuid()
    step = named(id, "hold_then", "replace", job.si("nap", 1) | job.si())
    (chord([step], named(last)) if shape == "chord" else group(step | named(last))).delay()
    stack.saw(id, "holding")
    is_refused_here(stack, shape, named(id, queue=stack.idle_queue).delay)
    stack.open(id)
    assert stack.reaches(last).state == "completed"


def test_the_new_send_can_be_stopped_after_the_earlier_workflow_has_gone_on(stack):
    id = uuid()
    first = SHAPES["chain"](named(id, "block"))
    stack.saw(id, "holding")
    second = named(id, queue=stack.idle_queue).delay().id
    stack.open(id)
    stack.reaches(first, "completed")
    wait_until(lambda: stack.row(id).phase == "ready")
    bt.cancel(second)
    assert stack.settled(id).state == "cancelled"
    assert stack.app.AsyncResult(id).state == "REVOKED"


def test_a_new_send_that_times_out_leaves_the_running_steps_workflow_alone(stack):
    id, held = uuid(), uuid()
    steps = quiet.si("block").set(task_id=id) | named(held, "hold") | job.si()
    last = steps.apply_async(link_error=errback.s())
    stack.saw(id, "holding")
    job.apply_async(task_id=id, budget=0, queue=stack.idle_queue)
    stack.open(id)
    wait_until(lambda: stack.row(id).outcome)
    assert stack.settled(id).state == "timed_out"
    stack.open(held)
    assert (stack.reaches(last).state, stack.notes(id, "errback")) == ("completed", [])


@pytest.mark.parametrize("by", ["a retry", "a task", "a chain"])
def test_a_new_send_also_waits_for_what_takes_the_running_steps_place(stack, no_task_is_left, by):
    new = job.si() if by == "a task" else job.si() | job.si()
    id, link, then = uuid(), uuid(), ["retry"] if by == "a retry" else ["replace", new]
    first = SHAPES["chain"](named(id, "hold_then", *then))
    stack.saw(id, "holding")
    job.apply_async(["return", "second"], task_id=id, link=named(link))
    stack.open(id)
    assert [stack.reaches(last).state for last in (first, link)] == ["completed"] * 2
    assert answer(stack, id) == "second"
    assert no_task_is_left()


def test_a_new_send_that_may_not_start_displaces_too(stack):
    id = uuid()
    first = SHAPES["chain"](named(id, queue=stack.idle_queue))
    job.apply_async(task_id=id, budget=0)
    assert is_cancelled(stack, first)
    assert stack.settled(id).state == "timed_out"


@pytest.mark.parametrize("shape", ["chain", "lone member"])
def test_a_send_that_the_broker_refuses_displaces_nothing(new_stack, shape):
    # Where chords read results by id, a member's id is refused before the broker is asked.
    stack, id = new_stack(**{"kind": "redis"} if shape == "lone member" else {}), uuid()
    step = named(id)
    last = SHAPES["chain"](step) if shape == "chain" else chord([step], collect.s()).delay().id
    before = [bt.status(each) for each in (id, last)]
    with refused(stack):
        job.apply_async(task_id=id, retry=False)
    assert [bt.status(each) for each in (id, last)] == before
    bt.cancel(id, reason="wrong file")
    with pytest.raises(bt.Cancelled, match="wrong file"):
        stack.app.AsyncResult(last).get(timeout=30)
    stack.worker()
    stack.settled(id)
    assert not stack.keys("b:*")


@pytest.mark.parametrize("same_head", [True, False])
def test_a_send_that_the_broker_refuses_leaves_a_stopping_workflow_as_it_was(new_stack, same_head):
    stack, id, last = new_stack(), uuid(), uuid()
    stack.worker()
    (named(id, "hold_then", "safe_point") | named(last)).delay()
    stack.saw(id, "holding")
    before = bt.cancel(last, reason="wrong file")
    with refused(stack):
        (named(id if same_head else uuid()) | named(last)).apply_async(retry=False)
    assert bt.status(last) == before
    stack.open(id)
    with pytest.raises(bt.Cancelled, match="wrong file"):
        stack.app.AsyncResult(last).get(timeout=30)


@pytest.mark.parametrize("meanwhile", ["replaced", "reopened"])
def test_a_stopped_workflow_that_ends_late_leaves_a_step_that_has_moved_on(stack, meanwhile):
    head, step, gate = uuid(), uuid(), uuid()
    held = named(gate, "hold")
    how = ["replace", held | job.si()] if meanwhile == "replaced" else []
    first = (named(head, "hold_then", "safe_point") | named(step) | job.si()).delay()
    stack.saw(head, "holding")
    bt.cancel(first.id)
    last = (job.si() | named(step, *how) | job.si()).delay()
    if meanwhile == "reopened":
        stack.settled(last)
        last = (held | named(step) | job.si()).delay()
    stack.saw(gate, "holding")
    stack.open(head)
    assert stack.settled(head).state == stack.settled(first).state == "cancelled"
    stack.open(gate)
    assert stack.reaches(last).state == "completed"


def test_a_cancelled_chord_is_sent_again_while_a_member_is_still_stopping(stack):
    ids, body = [uuid(), uuid()], uuid()
    chord([named(ids[0], "hold_then", "safe_point"), named(ids[1], "hold")], named(body)).delay()
    stack.saw(ids[0], "holding")
    bt.cancel(body)
    assert [stack.settled(id).state for id in (ids[1], body)] == ["cancelled"] * 2
    chord(map(named, ids), named(body)).delay()
    stack.open(ids[0])
    assert stack.reaches(body).state == "completed"


def test_a_step_that_has_replaced_itself_is_not_run_by_a_second_copy(new_stack):
    stack, id, last = new_stack(kind="redis"), uuid(), uuid()
    step = named(id, "replace", group(job.si("hold", "gate"), job.si()))
    head = plain.si().set(task_id=(first := uuid()))
    (head | step | chord([job.si(), job.si()], named(last))).delay()
    message = stack.redis.client.lindex(stack.queue, 0)
    worker = stack.worker()
    stack.saw(id, "cleanup")
    stack.redis.client.lpush(stack.queue, message)
    wait_until(lambda: worker.logs().count(f"{first}] succeeded") == 2)
    stack.open("gate")
    assert stack.reaches(last).state == "completed"
    assert stack.events(id).count("started") == 1


@pytest.mark.slow
def test_a_send_waits_for_a_worker_that_takes_up_the_earlier_ending_at_the_last_moment(
    new_stack, monkeypatch
):
    stack, id = new_stack(*MODULES, budget_lease=4), uuid()
    stack.worker(env={"TEST_HOLD_REAPER": "1"})
    queue, taken = stack.app.budgeted_tasks.queue, []
    bt.cancel(job.apply_async(task_id=id, queue=stack.idle_queue).id)
    claim = queue.ledger.claim

    def claim_beside_a_reaper(*arguments, **options):
        if taken or not options["outwaited"]:
            return claim(*arguments, **options)
        taken.extend(
            queue.ledger.reap(queue.ledger.partitions.of(tag_of(id)), "a reaper", "").taken
        )
        reply = claim(*arguments, **options)
        assert reply.wait
        settling = Settling(queue, taken)
        settling.finish(settling.released)
        return reply

    monkeypatch.setattr(queue.ledger, "claim", claim_beside_a_reaper)
    job.apply_async(task_id=id, queue=stack.idle_queue)
    assert [send.id for send in taken] == [id]
    assert stack.app.AsyncResult(id).state == "PENDING"


@pytest.mark.slow
def test_an_ending_is_not_stored_once_the_next_sends_worker_has_taken_its_id(new_stack):
    stack, id = new_stack(*MODULES, budget_lease=600), uuid()
    stack.worker(env={"TEST_HOLD_REAPER": "1"})
    queue = stack.app.budgeted_tasks.queue
    bt.cancel(job.apply_async(task_id=id, queue=stack.idle_queue).id)
    partition = queue.ledger.partitions.of(tag_of(id))
    names = queue.ledger.announce(partition, queue.tasks())
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(job.apply_async, ["hold"], task_id=id)
        wait_until(lambda: stack.row(id).reserved)
        taken = queue.ledger.reap(partition, "a reaper", names).taken
        stack.saw(id, "holding")
        sending.result()
    assert [send.id for send in taken] == [id]
    Settling(queue, taken)
    assert stack.app.AsyncResult(id).state == "PENDING"
