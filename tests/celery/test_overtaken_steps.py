"""A chain's step fails just as a later step is cancelled, or loses its id to a newer send."""

import os
import signal
import time

import pytest
from celery import chord, group, uuid
from celery.exceptions import ChordError

import budgeted_tasks as bt
from budgeted_tasks._engine.sending import Sending
from budgeted_tasks._ledger.exchanges import Manner
from tests.celery.reusing import answer, named
from tests.celery.tasks import errback, job, optional, plain, slow_errback


@pytest.mark.parametrize("head", [job, plain], ids=["budgeted", "plain"])
def test_a_cancelled_chains_failure_is_not_stored_under_an_id_that_it_has_lost(stack, head):
    first, id, gate = uuid(), uuid(), uuid()
    fails = head.si("hold_then", "fail").set(task_id=first).on_error(errback.s())
    with bt.budget(None):
        (fails | job.si() | named(id)).delay()
    stack.saw(first, "started")
    bt.cancel(id)
    (job.si("hold", gate) | named(id, "return", "second")).delay()
    stack.open(first)
    stack.saw(first, "errback")  # Celery calls it once it has been through the chain.
    assert not stack.app.AsyncResult(id).ready()
    stack.open(gate)
    assert answer(stack, id) == "second"


def test_a_cancelled_step_gets_a_failure_only_once_no_other_send_can_take_its_id(stack):
    first, id = uuid(), uuid()
    fails = job.si("hold_then", "fail").set(task_id=first).on_error(slow_errback.s())
    (fails | named(id)).delay()
    stack.saw(first, "started")
    bt.cancel(id)
    stack.open(first)
    stack.saw(first, "errback")
    was_stored = stack.app.AsyncResult(id).ready()
    stack.open(f"{first}-errback")
    assert not was_stored
    assert stack.settled(id).state == "failed" and isinstance(answer(stack, id), ValueError)


def test_a_cancel_does_not_replace_a_plain_steps_failure_that_a_caller_has_seen(stack):
    first, id = uuid(), uuid()
    fails = plain.si("hold_then", "fail").set(task_id=first).on_error(slow_errback.s())
    (fails | named(id)).delay()
    stack.open(first)
    stack.saw(first, "errback")
    assert isinstance(answer(stack, id), ValueError)
    state = bt.cancel(id).state
    stack.open(f"{first}-errback")
    assert state == "failed" and isinstance(answer(stack, id), ValueError)


@pytest.mark.parametrize("then", ["return", "fail"])
def test_a_cancel_of_one_member_behind_a_plain_step_spares_the_others(stack, then):
    first, other, last = uuid(), uuid(), uuid()
    head = plain.si("hold_then", then).set(task_id=first)
    (head | group(named(other), named(last))).delay()
    stack.saw(first, "started")
    bt.cancel(last)
    stack.settled(last)
    assert bt.status(other).state == "queued"
    stack.open(first)
    assert stack.reaches(other).state == ("completed" if then == "return" else "failed")
    assert answer(stack, other) and isinstance(answer(stack, last), bt.Cancelled)


def test_a_link_on_a_plain_task_that_never_runs_ends_at_the_deadline(stack):
    id = uuid()
    plain.si().set(queue=stack.idle_queue).apply_async(link=named(id), budget=0.2)
    assert isinstance(answer(stack, id), bt.DeadlineExceeded)


@pytest.mark.slow
def test_the_steps_after_a_plain_task_take_a_failure_that_a_full_redis_refused(new_stack):
    stack = new_stack(kind="redis")
    worker = stack.worker(broker_channel_error_retry=True)
    result = (plain.si("hold") | job.si()).delay()
    stack.saw(result.parent, "holding")
    stack.acknowledged()
    stack.redis.client.config_set("maxmemory", 1)
    stack.open(result.parent)
    worker.wait_for_log("outside body")
    stack.redis.client.config_set("maxmemory", 0)
    assert stack.reaches(result).state == "failed"
    assert isinstance(answer(stack, result.id), Exception)


@pytest.mark.slow
def test_a_chords_body_takes_a_plain_tasks_failure_that_a_full_redis_refused(new_stack):
    stack, head, body = new_stack(kind="redis"), uuid(), uuid()
    worker = stack.worker(broker_channel_error_retry=True)
    member = plain.si("hold").set(task_id=head) | job.si() | job.si()
    other = job.si().set(queue=stack.idle_queue)  # So Celery cannot be the one to end the body.
    chord([member, other], job.si().set(task_id=body)).delay()
    stack.saw(head, "holding")
    stack.acknowledged()
    stack.redis.client.config_set("maxmemory", 1)
    stack.open(head)
    worker.wait_for_log("outside body")
    stack.redis.client.config_set("maxmemory", 0)
    assert stack.reaches(body).state == "failed"
    assert isinstance(answer(stack, body), ChordError)


def test_a_step_that_the_broker_refused_from_a_plain_task_can_still_be_cancelled(stack):
    result = (plain.si() | job.si()).apply_async(queue=stack.idle_queue)
    queue, row = stack.app.budgeted_tasks.queue, stack.row(result)
    step = {"id": row.id, "tag": row.tag, "name": row.name, "try": int(time.time() * 1000)}
    sending = Sending(queue, step, Manner("step", row.send))
    assert sending.record(None).verdict == "send"
    sending.withdraw()  # And its sender dies before it can tell of its failure.
    assert bt.cancel(result.id, wait=30).state == "cancelled"


def test_the_fallback_of_an_unsent_inner_member_does_not_stand_for_its_chords_body(stack):
    head, body = plain.si("block").set(task_id=uuid()), uuid()
    inner = chord([job.si(), optional.si()], job.si().set(task_id=body))
    chord([head | inner, job.si()], job.si()).apply_async(budget=1)
    try:
        assert isinstance(answer(stack, body), bt.DeadlineExceeded)
    finally:
        stack.open(head.id)


def test_members_behind_a_lost_plain_step_still_end_once_the_last_is_cancelled(stack):
    first, inner, last = (job.si().set(task_id=uuid()) for _ in range(3))
    members = group(first, inner | job.si(), last)
    (plain.si().set(queue=stack.idle_queue) | members | job.si()).delay()
    for member in (last, inner, first):
        assert bt.status(member.id).state == "queued"
        bt.cancel(member.id)
        assert stack.settled(member.id).state == "cancelled"


@pytest.mark.slow
def test_a_step_gets_the_real_error_though_the_process_that_was_to_tell_it_died(new_stack):
    stack = new_stack()
    victim = stack.worker()
    stack.worker("-Q", stack.idle_queue, concurrency=1)
    last = uuid()
    fails = plain.si("fail", "the real one").set(task_id=uuid()).on_error(slow_errback.s())
    (fails | group(job.si(), named(last))).delay()
    stack.saw(fails.id, "errback")
    victim.kill()  # If it outlived its pool process, it would store WorkerLostError for the task.
    assert repr(answer(stack, last)) == "ValueError('the real one')"


@pytest.mark.slow
def test_a_replacements_failure_is_not_stored_over_the_ending_of_the_task_it_replaced(new_stack):
    stack = new_stack()
    stack.worker()
    first = uuid()
    fails = job.si("hold_then", "fail").set(task_id=first).on_error(errback.s())
    id = job.delay("replace_then", fails | job.si(), "block").id
    stack.saw(first, "holding")
    os.kill(stack.saw(id, "holding")["pid"], signal.SIGKILL)
    assert stack.settled(id).state == "unknown"
    stack.open(first)
    stack.saw(first, "errback")
    assert isinstance(answer(stack, id), bt.OutcomeUnknown)
