"""A caller's new send under an id that the ledger knows."""

import os
import signal

import pytest
from celery import group, uuid

import budgeted_tasks as bt
from tests.celery.tasks import hooked, job, lingers
from tests.harness import wait_until


def send_again(stack, first, *arguments):
    """Returns once the live attempt has heard of it."""
    second = hooked.apply_async(arguments, task_id=first.id)
    heard = f"{first.id}] was sent again"
    wait_until(lambda: any(heard in worker.logs() for worker in stack.workers))
    return second


def outcomes(stack, result):
    return [entry["state"] for entry in stack.notes(result, "on_outcome")]


def test_a_new_send_with_the_same_id_reopens_a_final_state(stack):
    result = job.delay("hold")
    stack.saw(result, "holding")
    bt.cancel(result.id, wait=30)
    stack.settled(result)
    for value in ("again", "and again", "and once more"):
        assert job.apply_async(["return", value], task_id=result.id).get(timeout=30) == value
        assert stack.settled(result).state == "completed"


@pytest.mark.parametrize("then", ["return", "fail", "retry"])
def test_a_send_beside_a_live_attempt_gets_its_own_result(stack, then):
    first = hooked.delay("hold_then", then)
    stack.saw(first, "holding")
    second = send_again(stack, first, "return", "second")
    stack.open(first)
    assert second.get(timeout=30) == "second"
    assert stack.settled(second).attempts == 2
    assert outcomes(stack, second) == ["completed"]


def test_what_a_superseded_attempt_stores_does_not_hide_the_new_ending(stack):
    first = (hooked.si("hold") | job.si()).delay()
    stack.saw(first.parent, "holding")
    second = send_again(stack, first.parent, "fail")
    stack.open(second)
    assert stack.app.AsyncResult(first.id).get(timeout=30) == "done"  # Its chain goes on.
    stack.saw(second, "on_outcome")
    assert outcomes(stack, second) == ["failed"]
    assert stack.app.AsyncResult(second.id).state == "FAILURE"


def test_a_send_while_the_task_is_stopping_forgets_the_cancel(stack):
    first = hooked.delay("hold_then", "sleep", 60)
    stack.saw(first, "holding")
    assert bt.cancel(first.id).state == "stopping"
    second = send_again(stack, first, "send", job.si())
    assert bt.status(first.id).state == "stopping"
    stack.open(first)
    assert second.get(timeout=30) == "done"
    assert stack.reaches(stack.saw(second, "sent")["child"]).state == "completed"
    assert stack.saw(first, "stopped")["cause"] == "cancel"


def test_a_send_beside_a_live_attempt_survives_that_attempts_death(stack):
    first = hooked.delay("block")
    pid = stack.saw(first, "holding")["pid"]
    second = hooked.apply_async(["return", "second"], task_id=first.id, countdown=8)
    os.kill(pid, signal.SIGKILL)
    assert second.get(timeout=60) == "second"


def test_a_send_right_after_a_result_gets_its_own(stack):
    first = lingers.delay("return", "first")
    assert first.get(timeout=30) == "first"
    assert lingers.apply_async(["return", "second"], task_id=first.id).get(timeout=30) == "second"
    stack.saw(first, "on_outcome", times=2)


def test_a_group_that_was_cancelled_can_be_sent_again_under_its_id(stack):
    id = uuid()
    first = group(job.si(), job.si()).apply_async(task_id=id, queue=stack.idle_queue)
    assert bt.cancel(id, wait=30).tasks == {"cancelled": 2}
    second = group(job.si() | job.si(), job.si()).apply_async(task_id=id)
    assert second.get(timeout=30) == ["done", "done"]
    assert stack.reaches(id).tasks == {"completed": 3}
    assert bt.status(first[0].id).state == "cancelled"


def test_a_cancel_that_comes_before_a_groups_first_send_holds(stack):
    bt.cancel(id := uuid())
    group(job.si(), job.si()).apply_async(task_id=id)
    assert stack.reaches(id).tasks == {"cancelled": 2}
