"""Two workflows that share a step's id. The steps that only one of them has must not hang."""

import os
import signal

import pytest
from celery import chord, group, uuid

import budgeted_tasks as bt
from tests.celery.refusing import refused
from tests.celery.tasks import collect, errback, hooked, job
from tests.harness import wait_until

#: Each sends a step with something that waits on it, and returns the id of the last that does.
SHAPES = {
    "chain": lambda step: (step | job.si() | job.si()).delay().id,
    "group": lambda step: (step | group(job.si(), job.si())).delay()[1].id,
    "chord": lambda step: chord([step, job.si()], collect.s()).delay().id,
    "link": lambda step: step.apply_async(link=job.si().set(task_id=(id := uuid()))) and id,
}


def is_cancelled(stack, id):
    with pytest.raises(bt.Cancelled, match="its id was sent again"):
        stack.app.AsyncResult(id).get(timeout=30)
    return stack.reaches(id).state == "cancelled"


def no_stand_in_is_left(stack):
    return wait_until(lambda: not stack.redis.client.keys("budget:[tk]:~*"))


@pytest.mark.parametrize("shape", SHAPES)
def test_what_waited_on_a_queued_step_is_cancelled_and_the_new_workflow_runs(stack, shape):
    id = uuid()
    first = SHAPES[shape](hooked.si().set(task_id=id, queue=stack.idle_queue))
    second = SHAPES[shape](hooked.si("return", "second").set(task_id=id))
    assert is_cancelled(stack, first)
    assert stack.reaches(second).state == "completed"
    assert no_stand_in_is_left(stack)
    assert stack.app.AsyncResult(id).get(timeout=30) == "second"
    assert stack.saw(id, "on_outcome")["state"] == "completed"
    assert "task_revoked" not in stack.events(id)


def test_the_error_callbacks_of_the_cancelled_workflow_run_once(stack):
    id = uuid()
    step = job.si().set(task_id=id, queue=stack.idle_queue)
    first = (step | job.si()).apply_async(link_error=errback.s())
    job.apply_async(task_id=id)
    assert is_cancelled(stack, first.id) and no_stand_in_is_left(stack)
    assert [entry["error"] for entry in stack.notes(id, "errback")] == ["Cancelled"]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_workflow_of_a_running_step_goes_on_when_it_completes(stack, shape):
    id = uuid()
    first = SHAPES[shape](job.si("block").set(task_id=id))
    stack.saw(id, "holding")
    second = SHAPES[shape](job.si().set(task_id=id))
    stack.open(id)
    assert [stack.reaches(last).state for last in (first, second)] == ["completed"] * 2
    assert no_stand_in_is_left(stack)


@pytest.mark.parametrize("then", ["safe_point", "ignore", "die"])
@pytest.mark.parametrize("shape", ["chain", "chord"])
def test_it_is_cancelled_when_the_running_step_does_not_go_on(stack, shape, then):
    id = uuid()
    first = SHAPES[shape](job.si("hold_then", then).set(task_id=id))
    pid = stack.saw(id, "holding")["pid"]
    if then == "safe_point":
        bt.cancel(id)
        wait_until(lambda: bt.status(id).state == "stopping")
    second = SHAPES[shape](job.si().set(task_id=id))
    os.kill(pid, signal.SIGKILL) if then == "die" else stack.open(id)
    with pytest.raises(bt.Cancelled):
        stack.app.AsyncResult(first).get(timeout=30)
    assert stack.reaches(second).state == "completed"


def test_it_takes_the_running_steps_own_failure(stack):
    id = uuid()
    step = job.si("hold_then", "fail").set(task_id=id)
    first = (step | job.si()).apply_async(link_error=errback.s())
    stack.saw(id, "holding")
    second = SHAPES["chain"](job.si().set(task_id=id))
    stack.open(id)
    assert [stack.reaches(last).state for last in (first, second)] == ["failed", "completed"]
    assert no_stand_in_is_left(stack)
    with pytest.raises(ValueError, match="boom"):
        first.get(timeout=30, follow_parents=False)
    assert len(stack.notes(id, "errback")) == 1


@pytest.mark.parametrize("by", ["a retry", "a task", "a chain"])
def test_what_takes_the_running_steps_place_displaces_the_new_workflow(stack, by):
    new = job.si() if by == "a task" else job.si() | job.si()
    id, then = uuid(), ["retry"] if by == "a retry" else ["replace", new]
    first = SHAPES["chain"](job.si("hold_then", *then).set(task_id=id))
    stack.saw(id, "holding")
    second = SHAPES["chain"](job.si().set(task_id=id, queue=stack.idle_queue))
    stack.open(id)
    assert is_cancelled(stack, second)
    assert stack.reaches(first).state == "completed"
    assert no_stand_in_is_left(stack)


@pytest.mark.parametrize("shared", [(0, 1, 2), (0, 1), (0, 2)], ids=str)
def test_steps_that_both_workflows_have_are_left_to_run(stack, shared):
    def send(ids, **options):
        first, *rest = (job.si().set(task_id=id) for id in ids)
        (first.set(**options) | rest[0] | rest[1]).apply_async(link_error=errback.s())

    old = [uuid() for _ in range(3)]
    new = [id if index in shared else uuid() for index, id in enumerate(old)]
    send(old, queue=stack.idle_queue)
    send(new, countdown=1)
    assert [stack.reaches(id).state for id in new] == ["completed"] * 3
    assert all(is_cancelled(stack, id) for id in old if id not in new)
    assert no_stand_in_is_left(stack)
    assert bool(stack.notes(old[0], "errback")) == (old != new)


@pytest.mark.parametrize("first_is", ["running", "over"])
@pytest.mark.parametrize("shape", ["chain", "chord"])
def test_of_two_workflows_that_share_a_later_step_the_first_to_reach_it_goes_on(
    stack, shape, first_is
):
    def send(head):
        step = job.si("hold").set(task_id=id)
        rest = chord([step, job.si()], collect.s()) if shape == "chord" else step | job.si()
        return (job.si("hold").set(task_id=head) | rest).delay().id

    id, heads = uuid(), [uuid(), uuid()]
    first, second = map(send, heads)
    stack.open(heads[0])
    stack.saw(id, "holding")
    if first_is == "over":
        stack.open(id)
        stack.settled(id)
    stack.open(heads[1])
    assert is_cancelled(stack, second)
    stack.open(id)
    assert stack.reaches(first).state == "completed"
    assert stack.events(id).count("started") == 1


def test_a_new_send_that_may_not_start_displaces_too(stack):
    id = uuid()
    first = SHAPES["chain"](job.si().set(task_id=id, queue=stack.idle_queue))
    job.apply_async(task_id=id, budget=0)
    assert is_cancelled(stack, first)
    assert stack.settled(id).state == "timed_out"


@pytest.mark.parametrize("shape", ["chain", "lone member"])
def test_a_send_that_the_broker_refuses_displaces_nothing(new_stack, shape):
    stack, id = new_stack(), uuid()
    step = job.si().set(task_id=id)
    last = SHAPES["chain"](step) if shape == "chain" else chord([step], collect.s()).delay().id
    with refused(stack):
        job.apply_async(task_id=id, retry=False)
    assert not stack.redis.client.keys("budget:[tk]:~*")
    bt.cancel(id, reason="wrong file")
    with pytest.raises(bt.Cancelled, match="wrong file"):
        stack.app.AsyncResult(last).get(timeout=30)
    stack.worker()
    stack.settled(id)
    assert not stack.redis.client.keys("budget:b:*")
