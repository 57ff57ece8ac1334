"""A worker loses Redis in the midst of an ending, and comes back when others have moved on."""

import pytest
from celery import chord, uuid

import budgeted_tasks as bt
from budgeted_tasks._ledger.records import Ticket
from tests.celery.faults import MODULES, resumable, with_fallback
from tests.celery.reusing import answer
from tests.celery.tasks import brief, echo, hooked, job, late
from tests.harness import wait_until

pytestmark = pytest.mark.slow


def cancelled_and_cut_off(new_stack, task, at):
    stack = new_stack(*MODULES, kind="redis", budget_lease=1)
    victim = stack.worker(pool="threads", env={"TEST_CUT_AT": at})
    id = task.delay("hold").id
    stack.saw(id, "holding")
    stack.worker()
    bt.cancel(id)
    stack.saw("link", "cut")
    stack.settled(id)
    return stack, victim, id


def test_it_does_not_store_the_old_ending_over_a_resumed_tasks_result(new_stack):
    stack, victim, id = cancelled_and_cut_off(new_stack, resumable, at="REVOKED")
    stack.open(id)
    bt.resume(id)
    assert answer(stack, id) == "done"
    stack.open("mended")
    wait_until(lambda: f"{id}] ignored" in victim.logs())
    assert answer(stack, id) == "done"


def test_it_does_not_delete_the_result_of_a_later_step_that_was_resumed(new_stack):
    stack, last = new_stack(*MODULES, kind="redis", budget_lease=1), uuid()
    key = stack.app.backend.get_key_for_task(last).decode()
    victim = stack.worker(pool="threads", env={"TEST_CUT_AT": f"DEL\r\n${len(key)}\r\n{key}"})
    id = (resumable.si("hold") | job.si().set(task_id=last)).delay().parent.id
    stack.saw(id, "holding")
    bt.cancel(id)
    stack.settled(id)
    bt.resume(id)  # From now on, an ending first deletes the later step's result.
    stack.saw(id, "holding", times=2)
    stack.worker()
    bt.cancel(id)
    stack.saw("link", "cut")
    stack.settled(id)
    stack.open(id)
    bt.resume(id)
    assert answer(stack, last) == "done"
    stack.open("mended")
    wait_until(lambda: victim.logs().count(f"{id}] ignored") == 2)
    assert answer(stack, last) == "done"


def test_the_hooks_of_its_late_ending_get_the_tasks_arguments(new_stack):
    stack, _, id = cancelled_and_cut_off(new_stack, hooked, at='"state":"cancelled"')
    assert bt.status(id).state == "unknown"
    stack.open("mended")
    assert stack.saw(id, "on_outcome", times=2)["state"] == "cancelled"
    assert [call["args"] for call in stack.notes(id, "on_failure")] == [["hold"]] * 2


def test_its_result_is_never_shown_once_the_task_has_another_ending(new_stack):
    stack = new_stack(*MODULES, kind="redis", budget_lease=1)
    victim = stack.worker(pool="threads", env={"TEST_CUT_AT": '"state":"completed"'})
    id = late.delay().id
    stack.saw("link", "cut")
    bt.cancel(id)
    stack.worker()
    stack.settled(id)
    with stack.redis.client.pubsub(ignore_subscribe_messages=True) as pushes:
        key = stack.app.backend.get_key_for_task(id)
        pushes.subscribe(key)
        pushes.get_message(timeout=30)
        stack.open("mended")
        wait_until(lambda: f"{id}] succeeded" in victim.logs())
        stack.redis.client.publish(key, "nothing before this")
        assert pushes.get_message(timeout=30)["data"] == "nothing before this"
    assert isinstance(answer(stack, id), bt.Cancelled)


def test_its_result_replaces_a_fallback_that_was_stored_after_it_had_returned(new_stack):
    stack, member = new_stack(*MODULES, kind="redis", budget_lease=1), with_fallback.si()
    stack.worker(pool="threads", env={"TEST_CUT_AT": "its-link", "TEST_LOG_NO_ENDINGS": "1"})
    member.link(job.si().set(task_id="its-link"))
    result = chord([member], echo.s()).delay()
    (id,) = (each.id for each in result.parent.results)
    stack.saw("link", "cut")
    stack.worker()
    assert answer(stack, result.id)["args"] == [["n/a"]]
    assert stack.settled(id).state == "unknown"
    stack.open("mended")
    wait_until(lambda: bt.status(id).state == "completed" and stack.settled(id))
    assert answer(stack, id) == "done"


def test_an_ending_that_the_network_delivers_after_its_workers_death_is_settled(new_stack):
    stack = new_stack(*MODULES, budget_lease=1)
    victim, id = stack.worker(), hooked.delay("block").id
    stack.saw(id, "holding")
    row = stack.row(id)
    victim.kill()
    stack.worker()
    assert stack.settled(id).state == "unknown"
    ticket = Ticket(row.tag, row.send, row.ran, row.attempt.id, row.holder)
    stack.app.budgeted_tasks.ledger.finish(ticket, {"state": "timed_out"}, None, None, holds=True)
    assert stack.saw(id, "on_outcome", times=2)["state"] == "timed_out"


def test_a_task_that_dies_after_its_replacement_has_ended_leaves_that_result(new_stack):
    stack, id = new_stack(*MODULES, budget_lease=600), uuid()  # No heartbeat tells the attempt.
    stack.worker(env={"TEST_KILL_AT_RESULT": id, "TEST_HOLD_REAPER": "1"})
    stack.worker("-Q", stack.idle_queue)
    new = brief.si("hold").set(queue=stack.idle_queue) | job.si()
    job.apply_async(["replace_then", new, "block"], task_id=id)
    assert isinstance(answer(stack, id), bt.DeadlineExceeded)
    stack.open(id)
    stack.saw(id, "killed")
    assert stack.app.AsyncResult(id).state == "FAILURE"
