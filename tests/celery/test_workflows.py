import uuid

import pytest
from celery import chain, chord, group, signature
from celery.exceptions import ChordError, NotRegistered, Reject, TaskRevokedError
from kombu.exceptions import EncodeError

import budgeted_tasks as bt
from tests.celery.refusing import refused
from tests.celery.tasks import collect, errback, hooked, job, optional, plain, slow_hook
from tests.harness import wait_until


class Ids(list):
    """Gives signatures ids that the test knows, so that it can wait on each by its bare id."""

    def __call__(self, sig):
        self.append(str(uuid.uuid4()))
        return sig.set(task_id=self[-1])


def ends_in(stack, id, error, state):
    # Polled: before Celery 5.7, collecting one result unsubscribes every other with its id.
    result = stack.app.AsyncResult(id)
    wait_until(result.ready)
    with pytest.raises(error):
        result.get()
    stack.reaches(id, state)


#: `x` is the task that ends; `w()` makes a step that waits on it.
SHAPES = {
    "chain": lambda x, w: x | w() | w(),
    "chain into a group": lambda x, w: x | w() | group(w(), w()),
    "chain into a chord": lambda x, w: x | group(w(), w()) | w() | w(),
    "chain into a group of chains": lambda x, w: x | group(w() | w(), w()),
    "link": lambda x, w: x.set(link=w()),
    "chord": lambda x, w: chord([x, job.si()], w()),
    "chord with a tail": lambda x, w: job.si() | chord([x, plain.si()], w()) | w(),
    "chord into a group": lambda x, w: chord([x, job.si()], group(w(), w())),
    "midway through a member": lambda x, w: chord([job.si() | x | w(), job.si()], w() | w()),
    "chord in a chord": lambda x, w: chord([chord([x, job.si()], w()), job.si()], w()),
    "member that ends in a chord": lambda x, w: chord([x | group(w(), w()) | w(), job.si()], w()),
    "replacement": lambda x, w: w(job.si("replace", x | job.si())) | w(),
    "replacement by a group": lambda x, w: chord([w(job.si("replace", group(x, job.si())))], w()),
}


@pytest.mark.parametrize("ending", ["cancelled", "timed_out", "failed"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_ending_settles_all_that_waits_on_it(stack, shape, ending):
    waiters, id = Ids(), str(uuid.uuid4())
    how = {"cancelled": "hold", "timed_out": "clamped_in_stage", "failed": "fail"}[ending]
    SHAPES[shape](job.si(how).set(task_id=id), lambda sig=None: waiters(sig or job.si())).delay()
    if ending == "cancelled":
        stack.saw(id, "holding")
        bt.cancel(id)
    error = {
        "cancelled": bt.Cancelled,
        "timed_out": bt.DeadlineExceeded,
        "failed": (ValueError, ChordError),
    }
    for waiter in (id, *waiters):
        ends_in(stack, waiter, error[ending], ending)
    if not shape.startswith("replacement"):
        assert not any(stack.events(waiter) for waiter in waiters)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_workflow_completes_when_nothing_stops_it(stack, shape):
    waiters = Ids()
    with bt.budget(60) as block:
        SHAPES[shape](waiters(job.si()), lambda sig=None: waiters(sig or job.si())).delay()
    for waiter in waiters:
        stack.reaches(waiter, "completed")
        assert stack.app.AsyncResult(waiter).successful()
    wait_until(lambda: bt.status(block.id).tasks.keys() == {"completed"})


@pytest.mark.parametrize("by", ["chord", "group", "block", "step before"])
def test_a_chords_a_groups_or_a_blocks_id_cancels_the_members_and_the_chain(stack, by):
    ids = Ids()
    header = group(ids(job.si("hold")), ids(job.si()).set(queue=stack.idle_queue))
    with bt.budget() as block:
        result = (job.si() | header | ids(job.si()) | ids(plain.si())).delay()
    stack.saw(ids[0], "holding")
    group_id = bt.status(ids[0]).group_id
    first = stack.settled(bt.status(ids[0]).parent_id).id
    bt.cancel({"chord": ids[2], "group": group_id, "block": block.id, "step before": first}[by])
    for id in ids:
        ends_in(stack, id, bt.Cancelled, "cancelled")
    assert result.id == ids[-1]
    assert bt.status(group_id).tasks == {"cancelled": 2}
    assert bt.status(block.id).tasks == {"completed": 1, "cancelled": 3}


def test_a_groups_id_cancels_the_chain_before_the_group_is_sent(stack):
    result = (job.si("hold") | group(job.si(), job.si()) | job.si()).delay()
    head = result.parent.parent
    stack.saw(head, "holding")
    bt.cancel(result.parent.id)
    for id in (head.id, result.id):
        ends_in(stack, id, bt.Cancelled, "cancelled")


def test_a_large_group_is_cancelled_by_one_flag_and_settled_in_batches(stack):
    running = job.si("hold")
    queued = [job.si().set(queue=stack.idle_queue) for _ in range(300)]
    result = group(running, *queued).delay()
    stack.saw(result[0], "holding")
    assert bt.status(result.id).tasks == {"running": 1, "queued": 300}
    flags = len(stack.keys("f:*"))
    assert bt.cancel(result.id, wait=60).tasks == {"cancelled": 301}
    assert len(stack.keys("f:*")) == flags + stack.partitions
    for member in (result[0], result[150], result[300]):
        ends_in(stack, member.id, bt.Cancelled, "cancelled")


def test_a_chord_with_a_large_body_is_settled_whole(stack):
    ids = Ids()
    result = (
        job.si().set(queue=stack.idle_queue) | group(ids(job.si()) for _ in range(120))
    ).delay()
    bt.cancel(result.id)
    assert bt.cancel(result.id, wait=30).tasks == {"cancelled": 120}
    ends_in(stack, ids[0], bt.Cancelled, "cancelled")


def test_a_chords_body_takes_the_first_stopped_members_state_and_its_errback_runs_once(stack):
    ids = Ids()
    members = [ids(job.si("hold")), ids(job.si("hold")), ids(job.si("block")), ids(job.si("fail"))]
    result = chord(members, job.si().on_error(errback.s())).delay()
    for id in ids[:2]:
        stack.saw(id, "holding")
        bt.cancel(id, reason=id, wait=30)
    stack.open(ids[2])
    for id in ids:
        stack.settled(id)
    if "rabbitmq" in stack.kind:
        wait_until(
            lambda: f"Chord '{result.parent.id}' raised" in "".join(w.logs() for w in stack.workers)
        )
    with pytest.raises(bt.Cancelled, match=ids[0]):
        stack.app.AsyncResult(result.id).get(timeout=30)
    assert stack.events(result) == ["errback"]


@pytest.mark.parametrize("member", ["running", "queued", "midway"])
def test_a_fallback_gives_a_chord_partial_results(stack, member):
    slow = {
        "running": optional.si("hold"),
        "queued": optional.si().set(queue=stack.idle_queue, budget=0.2),
        "midway": job.si("hold").set(budget=0.5) | optional.si(),
    }[member]
    with bt.budget(60):
        result = chord([job.si("return", 1), slow, job.si("return", 3)], collect.s()).delay()
    assert result.get(timeout=30) == [1, "n/a", 3]
    assert bt.status(result.parent[1].id).state == "timed_out"
    assert 50 < stack.saw(result, "started")["remaining"] < 60


def test_a_stored_fallback_does_not_pass_for_a_result_while_it_is_settled(new_stack):
    stack = new_stack()
    stack.worker()
    member = slow_hook.si().set(queue=stack.idle_queue, budget=0.5)
    result = chord([job.si(), member], collect.s()).delay()
    assert result.get(timeout=30) == ["done", "n/a"]
    stack.saw(result.parent[1], "holding")
    assert bt.status(result.parent[1].id).state == "timed_out"
    stack.open(result.parent[1])


def test_a_stored_fallback_does_not_pass_for_a_result_when_its_settler_dies(new_stack):
    stack = new_stack()
    first = stack.worker()
    member = slow_hook.si().set(queue=stack.idle_queue, budget=0.5)
    result = chord([member], collect.s()).delay()
    assert result.get(timeout=30) == ["n/a"]
    stack.saw(result.parent[0], "holding")
    first.kill()
    stack.open(result.parent[0])
    stack.worker()
    assert stack.settled(result.parent[0]).state == "timed_out"


def test_a_fallback_does_not_hide_a_cancel_or_count_outside_a_chord(stack):
    result = chord([optional.si().set(queue=stack.idle_queue)], collect.s()).delay()
    bt.cancel(result.parent[0].id)
    ends_in(stack, result.id, bt.Cancelled, "cancelled")
    ends_in(stack, optional.delay("hold").id, bt.DeadlineExceeded, "timed_out")


def test_a_cancelled_task_that_replaces_itself_with_a_chord_is_told_of_the_cancel(stack):
    result = job.delay("hold_then", "replace", chord([job.si(), job.si()], job.si()))
    stack.saw(result, "holding")
    bt.cancel(result.id)
    stack.open(result)
    assert stack.saw(result, "stopped")["cause"] == "cancel"
    with pytest.raises(bt.Cancelled):
        result.get(timeout=30)


@pytest.mark.parametrize(
    "new", [job.si("return", 5), plain.si("return", 5), job.si() | job.si("return", 5)]
)
def test_a_replaced_task_ends_with_its_replacement(stack, new):
    result = (hooked.si("replace", new) | collect.s()).delay()
    assert result.get(timeout=30) == 5
    status = stack.settled(result.parent)
    assert status.name == ("hooked" if new.task == "plain" else "job")
    wait_until(
        lambda: status.id in [found.id for found in bt.find(name=status.name, state="completed")]
    )


def test_a_plain_step_that_fails_or_is_revoked_settles_the_budgeted_steps_after_it(stack):
    failed = (plain.si("fail") | job.si() | group(job.si(), job.si())).delay()
    ends_in(stack, failed[0].id, ValueError, "failed")
    expired = (plain.si().set(countdown=0.3, expires=0.2) | job.si()).delay()
    if "rabbitmq" not in stack.kind:  # RabbitMQ drops an expired message unseen.
        ends_in(stack, expired.id, bt.Cancelled, "cancelled")


@pytest.mark.parametrize("ending", ["timed_out", "cancelled"])
@pytest.mark.parametrize(
    "shape",
    ["chain", "chain into a chord", "chord with a tail", "chord into a group", "chord in a chord"],
)
def test_the_steps_after_a_plain_task_that_never_runs_do_not_wait_for_ever(stack, shape, ending):
    waiters, stuck = Ids(), plain.si().set(queue=stack.idle_queue, task_id=str(uuid.uuid4()))
    with bt.budget(1.5 if ending == "timed_out" else None) as block:
        SHAPES[shape](stuck, lambda: waiters(job.si())).delay()
    if ending == "cancelled":
        wait_until(lambda: bt.status(stuck.id) is None)  # It has been sent.
        bt.cancel(block.id)
    for waiter in waiters:
        ends_in(stack, waiter, (bt.DeadlineExceeded, bt.Cancelled), ending)
    assert stack.app.AsyncResult(stuck.id).state == "PENDING"


@pytest.mark.parametrize("how", ["ignore", "cut_chain"])
def test_a_task_that_ends_its_chain_early_is_completed_and_nobody_waits(stack, how):
    result = (job.si(how) | job.si()).delay()
    ends_in(stack, result.id, bt.Cancelled, "cancelled")
    assert stack.settled(result.parent).state == "completed"
    assert result.parent.state == ("PENDING" if how == "ignore" else "SUCCESS")


def test_a_rejected_task_is_queued_until_its_deadline(stack):
    result = job.apply_async(["reject", "no", False], budget=2)
    wait_until(lambda: (status := bt.status(result.id)).attempts and status.state != "running")
    ends_in(stack, result.id, bt.DeadlineExceeded, "timed_out")
    assert "did not start" in bt.status(result.id).reason


def test_a_rejected_task_that_nothing_could_bring_back_or_end_is_failed(stack):
    result = (job.si("reject", "no", False) | job.si()).delay()
    for id in (result.parent.id, result.id):
        ends_in(stack, id, Reject, "failed")


def test_a_purged_task_is_queued_until_a_cancel(stack):
    result = job.apply_async(queue=stack.idle_queue)
    with stack.app.connection_for_write() as connection:
        wait_until(lambda: connection.default_channel.queue_purge(stack.idle_queue))
    assert bt.status(result.id).state == "queued"
    assert bt.cancel(result.id).state == "cancelled"


def test_a_passed_expires_is_timed_out_and_keeps_celerys_state(stack):
    result = (hooked.si().set(expires=0.2, queue=stack.idle_queue) | job.si()).delay()
    ends_in(stack, result.id, TaskRevokedError, "timed_out")
    assert stack.settled(result.parent).state == "timed_out"
    assert result.parent.state == "REVOKED"
    assert stack.saw(result.parent, "task_revoked")["expired"] is True


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_cancel_just_after_a_replace_settles_what_waits_on_the_replacement(stack, interrupted):
    link = job.si().set(task_id=str(uuid.uuid4()))
    new = job.si().set(link=[link], link_error=[errback.s()], queue=stack.idle_queue)
    result = job.delay("replace_then", new, "hold" if interrupted else "block")
    stack.saw(result, "holding")
    bt.cancel(result.id)
    if not interrupted:
        stack.open(result)
    for id in (result.id, link.id):
        ends_in(stack, id, bt.Cancelled, "cancelled")
    stack.saw(result, "errback")


def test_an_unregistered_task_is_failed(stack):
    name = f"only-here-{uuid.uuid4()}"
    stack.app.task(base=bt.BudgetedTask, name=name, shared=False)(wait_until)
    result = chain(signature(name, [None]), job.si()).delay()
    for id in (result.parent.id, result.id):
        ends_in(stack, id, NotRegistered, "failed")


def test_a_publish_that_fails_leaves_no_record(new_stack):
    stack = new_stack(kind="redis")
    ids = Ids()
    with pytest.raises(EncodeError):
        ids(job.si(object())).delay()
    with refused(stack):
        (ids(job.si()) | ids(job.si())).apply_async(retry=False)
    assert [bt.status(id) for id in ids] == [None] * 3
    assert not stack.keys("*")


@pytest.mark.parametrize(
    ("how", "state", "hooks"),
    [
        ("return", "completed", []),
        ("ignore", "completed", []),
        ("retry", "completed", []),
        ("fail", "failed", ["errback", "on_failure", "task_failure"]),
        ("clamped_in_stage", "timed_out", ["errback", "on_failure", "task_failure"]),
        ("hold", "cancelled", ["errback", "on_failure", "task_failure", "task_revoked"]),
    ],
)
def test_hooks_run_once_for_each_kind_of_ending(stack, how, state, hooks):
    result = hooked.apply_async([how], link_error=errback.s())
    if how == "hold":
        stack.saw(result, "holding")
        bt.cancel(result.id)
    assert stack.settled(result).state == state
    called = [
        e for e in stack.events(result) if e not in ("started", "holding", "stopped", "cleanup")
    ]
    assert sorted(called) == sorted([*hooks, "on_outcome"])
    assert stack.saw(result, "on_outcome")["state"] == state


def test_nothing_kept_for_settling_outlives_the_workflow_and_every_key_expires(new_stack):
    stack = new_stack()
    body = job.si("return", "body-secret")
    result = chord([hooked.si("return", "arg-secret") for _ in range(3)], body).delay()
    bodies = stack.keys("b:*")
    assert 1 <= len(bodies) <= stack.partitions  # The body is kept once in a partition.
    stack.worker()
    assert result.get(timeout=30) == "body-secret"
    for task in (*result.parent, result):
        stack.settled(task)
    assert not stack.keys("[bkm]:*")
    assert all(redis.ttl(key) != -1 for key, redis in stack.keys("*").items())
    assert not any(b"secret" in redis.get(key) for key, redis in stack.keys("s:*").items())


def test_a_plain_step_that_replaces_itself_after_a_cancel_does_not_revive_its_chain(stack):
    step = plain.si("hold_then", "replace", job.si()).set(task_id=(id := str(uuid.uuid4())))
    last = (job.si() | step | job.si()).delay()
    stack.saw(id, "holding")
    bt.cancel(last.id)
    stack.settled(last)
    stack.open(id)
    assert [stack.reaches(each).state for each in (id, last)] == ["cancelled"] * 2
    assert stack.events(id).count("started") == 1
    assert stack.events(last) == []


def test_a_plain_step_that_fails_after_a_cancel_leaves_the_later_steps_cancelled(stack):
    last = (plain.si("hold_then", "fail") | job.si()).delay()
    stack.saw(last.parent, "holding")
    bt.cancel(last.id)
    assert stack.settled(last).state == "cancelled"
    stack.open(last.parent)
    wait_until(lambda: any(f"[{last.parent.id}] raised" in w.logs() for w in stack.workers))
    with pytest.raises(bt.Cancelled):
        stack.app.AsyncResult(last.id).get(timeout=30)
