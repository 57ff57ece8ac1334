"""What a killed worker held runs elsewhere, and what it was sending leaves nobody waiting."""

import os
import signal
import time

import pytest
from celery import chord, group, uuid

import budgeted_tasks as bt
from tests.celery.faults import MODULES
from tests.celery.reusing import answer, named
from tests.celery.tasks import errback, job, late, own_request, plain
from tests.harness import Redis, wait_until

slow = pytest.mark.slow
PREFIXED = {"global_keyprefix": "shop:"}


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="short lease"),
        pytest.param({"budget_lease": 10}, id="default lease", marks=slow),
        pytest.param({"broker_transport_options": PREFIXED}, id="global_keyprefix", marks=slow),
    ],
)
def test_what_a_killed_worker_held_runs_elsewhere_within_20_seconds(new_stack, settings):
    stack = new_stack(worker_prefetch_multiplier=8, **settings)
    victim = stack.worker()
    early, acked_late = job.delay("hold"), late.delay("hold")
    for running in (early, acked_late):
        stack.saw(running, "holding")
    held = [job.delay() for _ in range(8)] + [job.apply_async(countdown=6) for _ in range(2)]
    wait_until(lambda: all(f"{each.id}] received" in victim.logs() for each in held))
    stack.worker()
    assert not any(map(stack.events, held))
    victim.kill()
    killed_at = time.time()
    for running in (early, acked_late):
        stack.open(running)

    assert [answer(stack, each.id) for each in (*held, acked_late)] == ["done"] * 11
    assert max(stack.notes(each, "started")[-1]["time"] for each in held) < killed_at + 20
    assert stack.saw(acked_late, "started", times=2)["time"] < killed_at + 20
    assert isinstance(answer(stack, early.id), bt.OutcomeUnknown)
    assert [stack.events(each).count("started") for each in (*held, early)] == [1] * 11


@slow
def test_what_a_worker_fails_to_give_back_as_it_exits_runs_elsewhere(new_stack):
    stack = new_stack(*MODULES, kind="redis")
    leaver = stack.worker("-Q", stack.idle_queue, env={"TEST_KEEP_MESSAGES": "1"})
    held = job.apply_async(countdown=6, queue=stack.idle_queue)
    wait_until(lambda: f"{held.id}] received" in leaver.logs())
    leaver.container.kill("SIGTERM")
    leaver.container.wait()
    stack.worker("-Q", stack.idle_queue)
    assert answer(stack, held.id) == "done"


@slow
def test_a_message_that_the_pool_had_accepted_and_not_started_runs_elsewhere(new_stack):
    stack = new_stack(*MODULES)
    victim = stack.worker(env={"TEST_STALL_POOL": "1"})
    result = own_request.delay()
    stack.saw(result, "accepted")
    stack.saw("pool", "stalled")
    stack.worker()
    victim.kill()
    assert answer(stack, result.id) == "done"
    assert stack.events(result).count("started") == 1


@slow
def test_a_subscriber_to_every_channel_does_not_hide_a_death(new_stack):
    stack = new_stack(budget_lease=3)
    victim = stack.worker()
    stack.worker("-Q", stack.idle_queue, concurrency=1)
    with stack.redis.client.pubsub() as everything:
        everything.psubscribe("*")
        assert everything.get_message(timeout=30)["type"] == "psubscribe"
        result = job.delay("hold")
        stack.saw(result, "holding")
        victim.kill()
        killed_at = time.monotonic()
        assert isinstance(answer(stack, result.id), bt.OutcomeUnknown)
        assert (
            time.monotonic() < killed_at + 3 * 3
        )  # A worker that seems connected gets six leases.


@slow
@pytest.mark.parametrize("whom", ["process", "worker"])
def test_a_chord_whose_sender_is_killed_between_two_members_ends(new_stack, whom):
    stack, ids, body = new_stack(*MODULES, budget_lease=0.5), [uuid(), uuid()], uuid()
    stack.worker(env={"TEST_KILL_AT": f"{whom}:{ids[1]}"})
    members = [named(id).set(headers={"tenant": "acme"}) for id in ids]
    plain.delay("send", chord(members, named(body).on_error(errback.s())))
    stack.saw(ids[1], "killed")
    if whom == "worker":
        stack.worker()
    error = answer(stack, body)
    assert isinstance(error, bt.OutcomeUnknown) and "before it had sent all" in str(error)
    assert stack.reaches(body).state == "unknown"
    assert stack.saw(body, "errback")["tenant"] == "acme"
    assert stack.events(body) == ["errback"]


@slow
@pytest.mark.parametrize("whom", ["process", "worker"])
@pytest.mark.parametrize("head", [plain, job], ids=["plain", "job"])
def test_a_group_whose_sender_is_killed_between_two_members_ends(new_stack, head, whom):
    """Nothing watches a plain task whose whole worker dies, so there the deadline ends the wait."""
    stack, ids = new_stack(*MODULES), [uuid(), uuid(), uuid()]
    stack.worker(env={"TEST_KILL_AT": f"{whom}:{ids[1]}"})
    stack.worker("-Q", stack.idle_queue, concurrency=1)
    members = [named(ids[0], queue=stack.idle_queue), *map(named, ids[1:])]
    unwatched = head is plain and whom == "worker"
    with bt.budget(5 if unwatched else 600):
        (head.si() | group(members)).delay()
    stack.saw(ids[1], "killed")
    state = "timed_out" if unwatched else "failed" if head is plain else "unknown"
    for id in ids[1:]:
        assert isinstance(answer(stack, id), Exception)
        assert stack.reaches(id).state == state
        assert "started" not in stack.events(id)
    assert answer(stack, ids[0]) == "done"


@slow
def test_deadlines_are_kept_while_a_dead_workers_broker_is_down(new_stack):
    stack = new_stack(kind="redis")
    broker = stack.keep(Redis(stack.folder))
    stack.connect(broker_url=broker.url)
    victim, survivor = stack.worker(concurrency=1), stack.worker(concurrency=1)
    with bt.budget(8):
        results = [job.apply_async(queue=stack.idle_queue) for _ in range(150)]
    deadline = bt.status(results[0].id).deadline.timestamp()
    victim.kill()
    broker.kill()
    wait_until(lambda: "The reaper failed" in survivor.logs())
    for result in results:
        assert stack.reaches(result, timeout=60).state == "timed_out"
    assert time.time() < deadline + 10


@pytest.mark.slow
@pytest.mark.parametrize("when", ["TEST_KILL_BEFORE_RECORDING", "TEST_KILL_AFTER_RECORDING"])
def test_a_cancel_ends_the_steps_behind_a_plain_one_whose_plain_sender_was_killed(new_stack, when):
    stack = new_stack(*MODULES)
    stack.worker(env={when: "lost"})
    steps = plain.si() | plain.si().set(task_id="lost") | job.si() | job.si()
    last = steps.on_error(errback.s()).delay()
    stack.saw("lost", "killed")
    stack.worker()
    bt.cancel(last.id)
    assert isinstance(answer(stack, last.id), bt.Cancelled)
    for id in filter(stack.row, ["lost", last.parent.id]):
        stack.settled(id)
    assert len(stack.notes("lost", "errback") + stack.notes(last.parent, "errback")) == 1


@pytest.mark.slow
def test_a_replacement_ends_if_a_process_dies_as_it_sends_the_last_step(new_stack):
    stack = new_stack(*MODULES)
    stack.worker(env={"TEST_KILL_AFTER_RECORDING": "replaced"})
    job.apply_async(["replace", job.si() | job.si()], task_id="replaced")
    stack.saw("replaced", "killed")
    stack.worker()
    assert isinstance(answer(stack, "replaced"), bt.OutcomeUnknown)


@pytest.mark.slow
def test_a_queued_replacement_outlives_the_death_of_the_step_before_it(new_stack):
    stack = new_stack(*MODULES)
    stack.worker(env={"TEST_HOLD_RESULT": "first"})
    new = job.si().set(queue=stack.idle_queue)
    (named("first") | named("replaced", "replace", new)).delay()
    pid = stack.saw("first", "storing")["pid"]
    wait_until(lambda: (row := stack.row("replaced")).replaced and row.phase == "ready")
    os.kill(pid, signal.SIGKILL)
    assert stack.settled("first").state == "unknown"
    stack.worker("-Q", stack.idle_queue)
    assert answer(stack, "replaced") == "done"


@pytest.mark.slow
def test_a_chain_fails_if_its_plain_task_is_killed_as_it_stores_its_failure(new_stack):
    stack = new_stack(*MODULES, kind="redis", budget_lease=1)
    stack.worker(env={"TEST_KILL_AT_RESULT": "failing"})
    members = group(job.si().set(task_id="member"), job.si())
    first = plain.si("hold_then", "fail").set(task_id="failing")
    last = (first | members | job.si() | job.si()).delay()
    stack.open("failing")
    stack.saw("failing", "killed")
    stack.worker()
    assert repr(answer(stack, last.id)) == "ValueError('boom')"
    assert stack.reaches(last).state == stack.reaches("member").state == "failed"
