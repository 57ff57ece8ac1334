"""What a stop does to the tasks that a task sends."""

import uuid

import pytest
from celery import chord, group

import budgeted_tasks as bt
from tests.celery.tasks import job, mail, optional, plain
from tests.harness import wait_until


def sent_by(stack, parent, times=1):
    return stack.app.AsyncResult(stack.saw(parent, "sent", times)["child"])


@pytest.mark.parametrize("terminate", [False, True])
def test_a_revoke_leaves_running_and_queued_subtasks_alone(stack, terminate):
    parent = job.delay("send_all", [job.si("hold"), job.si().set(queue=stack.idle_queue)], "hold")
    running, queued = sent_by(stack, parent), sent_by(stack, parent, 2)
    stack.saw(running, "holding")
    parent.revoke(terminate=terminate)
    assert stack.settled(parent).state == "cancelled"
    assert (bt.status(running.id).state, bt.status(queued.id).state) == ("running", "queued")
    stack.open(running)
    assert running.get(timeout=30) == "done"

    bt.cancel(parent.id)
    assert stack.reaches(queued).state == "cancelled"


def test_a_revoked_task_with_no_safe_point_still_sends_its_subtasks(stack):
    parent = job.delay("hold_then", "send", job.si())
    stack.saw(parent, "holding")
    parent.revoke()
    stack.open(parent)
    assert sent_by(stack, parent).get(timeout=30) == "done"
    status = stack.settled(parent)
    assert (status.state, status.reason) == ("completed", "revoked")
    assert status.cancelled_by and status.started_at <= status.cancelled_at <= status.ended_at


@pytest.mark.parametrize("sent", [job.si(), job.si() | job.si(), chord([job.si()], job.si())])
def test_a_send_under_a_cancel_stops_its_sender(stack, sent):
    parent = job.delay("hold_then", "send", sent)
    stack.saw(parent, "holding")
    bt.cancel(parent.id, reason="wrong customer")
    stack.open(parent)
    with pytest.raises(bt.Cancelled, match="wrong customer"):
        parent.get(timeout=30)
    assert stack.saw(parent, "stopped")["cause"] == "cancel"
    assert stack.notes(parent, "sent") == []


def test_a_send_past_the_shared_deadline_stops_its_sender(stack):
    parent = job.apply_async(["late_then", "send", job.si()], budget=2)
    assert stack.reaches(parent).state == "timed_out"
    assert stack.saw(parent, "stopped")["cause"] == "deadline"


@pytest.mark.parametrize("second", [job, optional])
def test_a_stop_in_the_midst_of_sending_a_chord_leaves_no_body_waiting(stack, second):
    body = str(uuid.uuid4())
    sent = chord([optional.si(), second.si()], job.si().set(task_id=body))
    parent = job.apply_async(["late_then", "send", sent], budget=2)
    assert stack.reaches(parent).state == "timed_out"
    assert stack.reaches(body, timeout=10).state == "timed_out"


@pytest.mark.parametrize("sent", [plain.si(), mail.si()])
def test_a_send_that_a_cancel_would_not_refuse_goes_through(stack, sent):
    parent = job.delay("hold_then", "send", sent)
    stack.saw(parent, "holding")
    bt.cancel(parent.id)
    stack.open(parent)
    assert sent_by(stack, parent).get(timeout=30) == parent.get(timeout=30) == "done"


def test_what_a_stopped_task_sends_while_it_cleans_up_inherits_nothing(stack):
    parent = job.apply_async(["send_in_cleanup", job.si(), None], budget="1h")
    stack.saw(parent, "holding")
    bt.cancel(parent.id)
    cleanup = sent_by(stack, parent)
    assert cleanup.get(timeout=30) == "done"
    assert stack.reaches(cleanup).deadline is None
    assert stack.reaches(parent).state == "cancelled"


def test_a_detached_task_inherits_neither_deadline_nor_cancel(stack):
    with bt.budget("1h") as block:
        inherits, own = mail.delay("hold"), mail.apply_async(["hold"], budget="2h")
    stack.saw(inherits, "holding")
    assert bt.status(inherits.id).deadline is None
    assert bt.status(own.id).deadline > block.deadline
    bt.cancel(block.id)
    stack.open(inherits)
    assert inherits.get(timeout=30) == "done"
    assert bt.cancel(own.id, wait=30).state == "cancelled"


def test_the_steps_after_a_detached_one_keep_the_deadline_and_the_cancel(stack):
    with bt.budget("1h") as block:
        last = (job.si() | mail.si("retry") | job.si("send", job.si("hold"))).delay()
    subtask = sent_by(stack, last)
    stack.saw(subtask, "holding")
    assert bt.status(last.parent.id).deadline is None
    assert bt.status(subtask.id).deadline.timestamp() == pytest.approx(block.deadline.timestamp())
    bt.cancel(block.id)
    assert stack.reaches(subtask).state == "cancelled"


def test_a_sender_that_knows_a_task_only_by_name_learns_that_it_is_detached(new_stack):
    stack = new_stack()
    stack.worker()
    del stack.app.tasks["mail"]
    with bt.budget(0):
        result = stack.app.send_task("mail")
    assert result.get(timeout=30) == "done"


@pytest.mark.parametrize("shape", ["chain", "group", "chord"])
def test_a_revoke_reaches_the_workflow_that_has_replaced_its_task(stack, shape):
    first = job.si("hold").set(task_id=str(uuid.uuid4()))
    new = {"chain": first | job.si(), "group": group(first, job.si())}
    result = job.delay("replace", new.get(shape) or chord([first], job.si()))
    stack.saw(first.id, "holding")
    result.revoke()
    assert stack.reaches(first.id).state == stack.reaches(result).state == "cancelled"


@pytest.mark.parametrize("shape", ["chain", "chord"])
def test_a_cancel_holds_for_a_replacement_that_has_a_used_id(stack, shape):
    used = stack.settled(job.delay()).id
    first = job.si().set(task_id=used)
    new = first | job.si() if shape == "chain" else chord([first], job.si())
    result = job.delay("hold_then", "replace", new)
    stack.saw(result, "holding")
    bt.cancel(result.id)
    stack.open(result)
    assert stack.reaches(result).state == "cancelled"
    assert len(stack.notes(used, "started")) == 1


@pytest.mark.slow
def test_a_replaced_subtask_that_is_cancelled_does_not_take_its_senders_failure(stack):
    id = str(uuid.uuid4())
    new = chord([plain.si().set(queue=stack.idle_queue) for _ in range(2)], job.si())
    stack.settled(job.delay("send", job.si("replace", new).set(task_id=id), None, "fail"))
    wait_until(lambda: (row := stack.row(id)).is_unsent and row.phase == "waiting" and row.kept)
    bt.cancel(id)
    assert stack.settled(id).state == "cancelled"
