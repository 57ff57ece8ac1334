"""The result backend has an ending of which the ledger, being down, has not heard."""

import os
import signal
from datetime import timedelta

import celery
import pytest
from celery import chord, uuid
from celery.exceptions import ChordError

import budgeted_tasks as bt
from tests.celery.faults import MODULES
from tests.celery.reusing import answer, named
from tests.celery.tasks import errback, hooked, job, plain
from tests.celery.test_outages import apart, recovered  # noqa: F401
from tests.harness import wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shape", ["chain", "chord"])
def test_a_step_keeps_the_failure_that_its_caller_has_seen(apart, shape):  # noqa: F811
    stack = apart(kind="redis")
    worker = stack.worker()
    fails, step = plain.si("hold_then", "fail").set(task_id=uuid()), named(uuid())
    workflow = fails | step if shape == "chain" else chord([fails], step)
    workflow.on_error(errback.s()).delay()
    stack.saw(fails.id, "holding")
    stack.ledger.kill()
    stack.open(fails.id)
    error = {"chain": ValueError, "chord": ChordError}[shape]
    assert isinstance(answer(stack, step.id), error)
    stack.saw(fails.id if shape == "chain" else step.id, "errback")
    worker.kill()  # With it goes the call that would have told the ledger.
    stack.ledger.restart()
    recovered(step)
    bt.cancel(step.id)
    assert bt.status(step.id).state == "failed"
    stack.worker()
    assert stack.settled(step.id).state == "failed"
    assert isinstance(answer(stack, step.id), error)
    assert len(stack.notes(fails.id, "errback") + stack.notes(step.id, "errback")) == 1


def test_extend_reaches_the_workflow_of_a_task_whose_ending_is_not_recorded_yet(apart):  # noqa: F811
    stack = apart(kind="redis")
    worker = stack.worker()
    last = (job.si("block") | job.si().set(queue=stack.idle_queue)).apply_async(budget="1h")
    first, deadline = last.parent, bt.status(last.id).deadline
    stack.saw(first, "holding")
    stack.ledger.kill()
    stack.open(first)
    assert first.get(timeout=30) == "done"
    worker.kill("SIGSTOP")
    stack.ledger.restart()
    recovered(last)
    assert bt.extend(first.id, "1h").state == "completed"
    assert bt.status(last.id).deadline == deadline + timedelta(hours=1)


@pytest.mark.skipif(celery.VERSION < (5, 7), reason="Celery counts the member twice, and waits")
def test_a_body_that_a_worker_sends_for_a_plain_member_is_of_its_workflow(new_stack):
    """The member's process loses Redis as it reads the results, so the worker counts it again."""
    stack, member = new_stack(*MODULES, kind="redis"), plain.si("block").set(task_id=uuid())
    # The end of the command that reads them.
    worker = stack.worker(env={"TEST_CUT_POOL_AT": ".j\r\n$1\r\n0\r\n"})
    with bt.budget("1h"):
        body = chord([member], job.si()).delay()
    stack.saw(member.id, "holding")
    os.kill(worker.container.pid, signal.SIGSTOP)
    stack.open(member.id)
    stack.saw("link", "cut")
    # As if the member's claim on sending the body had run out in the outage.
    assert stack.redis.client.delete(stack.app.backend.get_key_for_group(body.parent.id, ".c"))
    os.kill(worker.container.pid, signal.SIGCONT)
    wait_until(lambda: stack.row(body).phase != "waiting")
    stack.open("mended")
    assert answer(stack, body.id) == "done"
    assert 3000 < stack.saw(body, "started")["remaining"] < 3600


def test_hooks_run_once_if_only_their_pool_process_loses_redis_afterwards(new_stack):
    stack = new_stack(*MODULES, budget_lease=1)
    stack.worker(env={"TEST_CUT_POOL_AT": '"phase":"settling"'})
    result = hooked.delay()
    stack.saw("link", "cut")
    assert stack.settled(result).state == "completed"
    assert stack.events(result).count("on_outcome") == 1
