"""A worker soon knows that one of its pool processes has died."""

import os
import signal
import statistics
import time

import pytest
from celery import chord
from celery.exceptions import ChordError, WorkerLostError

from tests.celery.faults import MODULES, dies_having_sent_the_next_step, fails_as_an_errback
from tests.celery.tasks import job


@pytest.mark.slow
def test_a_killed_pool_process_is_noticed_before_celerys_next_look_at_its_pool(new_stack):
    stack, waits = new_stack(), []
    stack.worker(concurrency=5)
    for _ in range(5):
        result = job.delay("hold")
        os.kill(stack.saw(result, "holding")["pid"], signal.SIGKILL)
        killed = time.monotonic()
        stack.reaches(result, "unknown")
        waits.append(time.monotonic() - killed)
    assert statistics.median(waits) < 3  # Celery looks every five seconds.


@pytest.mark.slow
@pytest.mark.parametrize("errbacks", [[], [fails_as_an_errback]], ids=["alone", "with errback"])
def test_a_chord_ends_if_a_members_plain_step_dies_after_it_has_sent_the_next(new_stack, errbacks):
    stack = new_stack(*MODULES, worker_lost_wait=0.1)
    stack.worker()
    first = dies_having_sent_the_next_step.si().set(link_error=[each.s() for each in errbacks])
    member = first | job.si().set(queue=stack.idle_queue) | job.si()
    body = chord([member, job.si()], job.si()).delay()
    assert stack.reaches(body).state == "failed"
    with pytest.raises((ChordError, WorkerLostError)):
        stack.app.AsyncResult(body.id).get(timeout=30)
