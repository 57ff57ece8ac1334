"""Two workflows that share a step's id. The steps that only one of them has must not hang."""

import os
import signal

import pytest
from celery import chord, group, uuid

import budgeted_tasks as bt
from budgeted_tasks._celery.calls import read
from budgeted_tasks._celery.publishing import _Publication
from budgeted_tasks._scopes import clock
from tests.celery.refusing import refused
from tests.celery.tasks import collect, errback, hooked, job, plain, quiet
from tests.harness import wait_until

#: Each sends a step with something that waits on it, and returns the id of the last that does.
SHAPES = {
    "chain": lambda step: (step | job.si() | job.si()).delay().id,
    "group": lambda step: (step | group(job.si(), job.si())).delay()[1].id,
    "chord": lambda step: chord([step, job.si()], collect.s()).delay().id,
}


def named(id, *arguments, **options):
    return job.si(*arguments).set(task_id=id, **options)


def behind(head, step, shape):
    """A chord's other member holds, or a chord that polls could act on the winner's result."""
    other = job.si("hold", f"{step.id}-other")
    rest = chord([step, other], collect.s()) if shape == "chord" else step | job.si()
    return (head | rest).delay().id


def is_cancelled(stack, id):
    """Not by waiting in `get`: Celery 5.5 wakes only the first result that waits for an id."""
    wait_until(lambda: stack.app.AsyncResult(id).ready())
    with pytest.raises(bt.Cancelled, match="another send took the id"):
        stack.app.AsyncResult(id).get(timeout=30)
    return stack.reaches(id).state == "cancelled"


def no_stand_in_is_left(stack):
    return wait_until(lambda: not stack.redis.client.keys("budget:[tk]:~*"))


@pytest.mark.parametrize("shape", SHAPES)
def test_what_waited_on_a_queued_step_is_cancelled_and_the_new_workflow_runs(stack, shape):
    id = uuid()
    first = SHAPES[shape](hooked.si().set(task_id=id, queue=stack.idle_queue))
    second = SHAPES[shape](hooked.si("hold_then", "return", "second").set(task_id=id))
    assert is_cancelled(stack, first)
    stack.open(id)
    assert stack.reaches(second).state == "completed"
    assert no_stand_in_is_left(stack)
    assert stack.app.AsyncResult(id).get(timeout=30) == "second"
    assert stack.saw(id, "on_outcome")["state"] == "completed"
    assert "task_revoked" not in stack.events(id)


def test_two_workflows_that_are_sent_in_one_millisecond_are_told_apart(stack, monkeypatch):
    id, now = uuid(), clock.unix()
    with monkeypatch.context() as frozen:
        frozen.setattr(clock, "unix", lambda: now)
        first = SHAPES["chain"](named(id, queue=stack.idle_queue))
        second = SHAPES["chain"](named(id))
    assert is_cancelled(stack, first)
    assert stack.reaches(second).state == "completed"


def test_the_error_callbacks_of_the_cancelled_workflow_run_once(stack):
    id = uuid()
    step = named(id, queue=stack.idle_queue)
    first = (step | job.si()).apply_async(link_error=errback.s())
    job.apply_async(task_id=id)
    assert is_cancelled(stack, first.id) and no_stand_in_is_left(stack)
    assert [entry["error"] for entry in stack.notes(id, "errback")] == ["Cancelled"]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_workflow_of_a_running_step_goes_on_when_it_completes(stack, shape):
    id = uuid()
    first = SHAPES[shape](named(id, "block"))
    stack.saw(id, "holding")
    second = SHAPES[shape](named(id))
    stack.open(id)
    assert [stack.reaches(last).state for last in (first, second)] == ["completed"] * 2
    assert no_stand_in_is_left(stack)


@pytest.mark.parametrize("then", ["safe_point", "ignore", "die"])
@pytest.mark.parametrize("shape", ["chain", "chord"])
def test_it_is_cancelled_when_the_running_step_does_not_go_on(stack, shape, then):
    id = uuid()
    first = SHAPES[shape](named(id, "hold_then", then))
    pid = stack.saw(id, "holding")["pid"]
    if then == "safe_point":
        bt.cancel(id)
        wait_until(lambda: bt.status(id).state == "stopping")
    second = SHAPES[shape](named(id, "hold", f"{id}-second"))
    os.kill(pid, signal.SIGKILL) if then == "die" else stack.open(id)
    assert is_cancelled(stack, first)
    stack.open(f"{id}-second")
    assert stack.reaches(second).state == "completed"


@pytest.mark.parametrize("heard", [True, False])
def test_the_running_steps_failure_cancels_its_own_workflow_alone(stack, heard, monkeypatch):
    id = uuid()
    first = (named(id, "hold_then", "fail") | job.si()).apply_async(link_error=errback.s())
    stack.saw(id, "holding")
    if not heard:
        monkeypatch.setattr(stack.app.budgeted_tasks.ledger, "push", lambda *_, **__: None)
    second = (named(id) | job.si()).delay()
    if heard:
        stack.heard_of_a_new_send(id)
    stack.open(id)
    assert second.get(timeout=30, follow_parents=heard) == "done"
    assert stack.reaches(first).state == "cancelled"
    assert no_stand_in_is_left(stack)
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


@pytest.mark.parametrize("shape", ["chain", "chord"])
@pytest.mark.parametrize("by", ["retry", "replace"])
def test_steps_that_both_have_outlive_the_running_steps_retry(stack, by, shape):
    id, last = uuid(), uuid()
    then = ["retry", 1] if by == "retry" else ["replace", job.si("nap", 1)]
    for _ in range(2):
        step = named(id, "hold_then", *then)
        (step | named(last) if shape == "chain" else chord([step], named(last))).delay()
        stack.saw(id, "holding")
    stack.open(id)
    assert stack.reaches(last).state == "completed"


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
    job.apply_async(task_id=id, queue=stack.idle_queue)
    stack.open(id)
    assert stack.reaches(last).state == "completed"


def test_the_new_workflow_can_be_stopped_while_the_earlier_result_stands(stack):
    id = uuid()
    first = SHAPES["chain"](named(id, "block"))
    stack.saw(id, "holding")
    second = SHAPES["chain"](named(id, queue=stack.idle_queue))
    stack.open(id)
    stack.reaches(first, "completed")
    wait_until(lambda: read(stack.app.budgeted_tasks, id)["state"] == "queued")
    bt.cancel(second)
    assert [stack.settled(each).state for each in (id, second)] == ["cancelled"] * 2
    assert stack.app.AsyncResult(id).state == "REVOKED"


def test_a_new_send_that_times_out_leaves_the_running_steps_workflow_alone(stack):
    id, held = uuid(), uuid()
    steps = quiet.si("block").set(task_id=id) | named(held, "hold") | job.si()
    last = steps.apply_async(link_error=errback.s())
    stack.saw(id, "holding")
    job.apply_async(task_id=id, budget=0, queue=stack.idle_queue)
    stack.open(id)
    wait_until(lambda: "ended" in read(stack.app.budgeted_tasks, id))
    assert stack.settled(id).state == "timed_out"
    stack.open(held)
    assert (stack.reaches(last).state, stack.notes(id, "errback")) == ("completed", [])


@pytest.mark.parametrize("ends", [0, 1])
@pytest.mark.parametrize("shape", ["chain", "chord"])
def test_a_workflow_that_stops_before_a_shared_step_ends_the_other_there(stack, shape, ends):
    id, heads = uuid(), [uuid(), uuid()]
    lasts = [behind(named(head, "hold"), named(id), shape) for head in heads]
    bt.cancel(heads[ends])
    stack.reaches(id, "cancelled")
    stack.open(heads[1 - ends])
    assert is_cancelled(stack, lasts[1 - ends])
    stack.open(f"{id}-other")


@pytest.mark.parametrize("task", ["job", "plain"])
def test_a_workflow_that_replaced_an_earlier_step_can_lose_a_later_one(stack, task):
    id, heads = uuid(), [uuid(), uuid()]
    new = job.si() | job.si() if task == "job" else job.si()
    head = stack.app.tasks[task].si("hold_then", "replace", new)
    lasts = [behind(head.clone().set(task_id=each), named(id), "chain") for each in heads]
    stack.open(heads[0])
    stack.reaches(lasts[0], "completed")
    stack.open(heads[1])
    assert is_cancelled(stack, lasts[1])


@pytest.mark.parametrize("by", ["a retry", "a task", "a chain"])
def test_what_takes_the_running_steps_place_displaces_the_new_workflow(stack, by):
    new = job.si() if by == "a task" else job.si() | job.si()
    id, then = uuid(), ["retry"] if by == "a retry" else ["replace", new]
    first = SHAPES["chain"](named(id, "hold_then", *then))
    stack.saw(id, "holding")
    second = SHAPES["chain"](named(id, queue=stack.idle_queue))
    stack.open(id)
    assert is_cancelled(stack, second)
    assert stack.reaches(first).state == "completed"
    assert no_stand_in_is_left(stack)


@pytest.mark.parametrize("shared", [(0, 1, 2), (0, 1)], ids=str)
def test_steps_that_both_workflows_have_are_left_to_run(stack, shared):
    def send(ids, **options):
        first, *rest = (named(id) for id in ids)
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
    id, heads = uuid(), [uuid(), uuid()]
    first, second = (behind(named(head, "hold"), named(id, "hold"), shape) for head in heads)
    stack.open(heads[0])
    stack.saw(id, "holding")
    if first_is == "over":
        stack.open(id)
        stack.settled(id)
    stack.open(heads[1])
    assert is_cancelled(stack, second)
    stack.open(id)
    stack.open(f"{id}-other")
    assert stack.reaches(first).state == "completed"
    assert stack.events(id).count("started") == 1


def test_a_new_send_that_may_not_start_displaces_too(stack):
    id = uuid()
    first = SHAPES["chain"](named(id, queue=stack.idle_queue))
    job.apply_async(task_id=id, budget=0)
    assert is_cancelled(stack, first)
    assert stack.settled(id).state == "timed_out"


@pytest.mark.parametrize("shape", ["chain", "lone member"])
def test_a_send_that_the_broker_refuses_displaces_nothing(new_stack, shape):
    stack, id = new_stack(), uuid()
    step = named(id)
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


@pytest.mark.parametrize("same_head", [True, False])
def test_a_refused_send_leaves_a_live_workflows_steps_as_they_were(new_stack, same_head):
    stack, id, last = new_stack(), uuid(), uuid()
    (named(id, queue=stack.idle_queue) | named(last)).delay()
    before = read(stack.app.budgeted_tasks, last)
    with refused(stack):
        (named(id if same_head else uuid()) | named(last)).apply_async(retry=False)
    assert read(stack.app.budgeted_tasks, last) == before


@pytest.mark.parametrize("meanwhile", ["replaced", "reopened"])
def test_a_late_stand_in_leaves_a_step_that_has_moved_on(stack, meanwhile, monkeypatch):
    id, step, gate = uuid(), uuid(), uuid()
    held = named(gate, "hold")
    how = ["replace", held | job.si()] if meanwhile == "replaced" else []
    first = (named(id, queue=stack.idle_queue) | named(step) | job.si()).delay()
    waiting = []
    with monkeypatch.context() as late:
        late.setattr(_Publication, "supersede", lambda sent: waiting.append(sent))
        last = (named(id) | named(step, *how) | job.si()).delay()
    if meanwhile == "reopened":
        stack.settled(last)
        last = (held | named(step) | job.si()).delay()
    stack.saw(gate, "holding")
    waiting[0].supersede()
    assert is_cancelled(stack, first.id)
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


def test_a_chain_that_ends_in_a_group_is_sent_again_after_its_head_has_completed(stack):
    head, held, *members = (uuid() for _ in range(4))
    for times in (1, 2):
        (named(head) | named(held, "hold") | group(map(named, members))).delay()
        stack.saw(head, "cleanup", times=times)
        stack.settled(head)
        stack.saw(held, "holding")
    assert no_stand_in_is_left(stack)
    stack.open(held)
    assert [stack.reaches(id).state for id in members] == ["completed"] * 2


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
