"""The ledger on a Redis that is small or full."""

from dataclasses import replace

import pytest
from celery import chord, group, uuid

import budgeted_tasks as bt
from budgeted_tasks._celery.settings import Settings
from budgeted_tasks._engine import shedding
from budgeted_tasks._engine.queue import Witness
from budgeted_tasks._scopes.lineage import tag_of
from tests.celery.tasks import hooked, job, plain
from tests.harness import wait_until
from tests.servers.tasks import charges, counts


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_flood_of_tasks_never_fills_a_broker_of_five_megabytes(own_stack):
    stack = own_stack(result_backend=None, budget_lease=10)
    stack.redis.client.config_set("maxmemory", "5mb")
    stack.worker("-l", "warning", "--prefetch-multiplier", 4, wait=False)
    ran = stack.folder / "counts.notes"
    for sent in range(200, 8001, 200):
        for _ in range(200):
            last = counts.delay()
        wait_until(lambda n=sent: ran.exists() and ran.read_bytes().count(b"\n") == n, 60)
    assert stack.reaches(last).state == "completed"
    assert "errorstat_OOM" not in stack.redis.client.info("errorstats")


def test_the_newest_100_000_are_kept_unless_a_retention_is_asked_for(own_stack):
    stack = own_stack()
    settings = Settings.of(stack.app)
    assert settings.most_finished == 100_000
    stack.connect(budget_retention="1d")
    assert Settings.of(stack.app) == replace(settings, most_finished=None)


def test_only_the_oldest_finished_tasks_that_nothing_needs_are_shed(own_stack):
    stack = own_stack()
    stack.worker(concurrency=3)
    ledger = stack.app.budgeted_tasks.ledger
    queued, undelivered = (job.apply_async(queue=stack.idle_queue) for _ in range(2))
    bt.cancel(undelivered.id)
    resumable, chain = charges.delay(1), (job.si() | job.si("hold")).delay()
    stack.saw(resumable, "holding")
    bt.cancel(resumable.id, wait=30)
    stack.saw(chain, "holding")
    members = group(job.si() for _ in range(40)).delay()
    members.get(timeout=60)
    newest = job.delay()
    stack.settled(newest)

    def kept():
        ledger.shed(0, 4)
        return {status.id for status in bt.find()}

    needed = {each.id for each in (queued, undelivered, resumable, chain, chain.parent, newest)}
    wait_until(lambda: len(kept()) <= len(needed))
    assert kept() == needed
    assert bt.status(members[0].id) is None
    assert bt.status(members.id).tasks == {"completed": 40}
    assert bt.cancel(chain.parent.id) and stack.reaches(chain).state == "cancelled"


def test_a_resumed_task_is_not_shed_while_its_first_message_may_come(own_stack):
    stack = own_stack()
    stack.worker()
    ledger, resumed = stack.app.budgeted_tasks.ledger, charges.delay(1)
    stack.saw(resumed, "holding")
    bt.cancel(resumed.id)
    stack.settled(resumed)
    stack.open(resumed)
    bt.resume(resumed.id).get(timeout=30)
    later = stack.settled(job.delay())
    wait_until(lambda: ledger.shed(0, 0) and bt.status(later.id) is None)
    assert bt.status(resumed.id).state == "completed"


def test_a_chords_body_that_was_shed_is_not_ended_and_counted_again(own_stack):
    stack = own_stack()
    ledger, idle = stack.app.budgeted_tasks.ledger, {"queue": stack.idle_queue}
    with bt.budget() as block:
        result = chord([job.si().set(**idle) for _ in range(2)], job.si()).delay()
    ledger.cancel([tag_of(block.id)], by="a test")
    first, second = (stack.row(member) for member in result.parent.results)
    queue = stack.app.budgeted_tasks.queue
    queue.settlement(first, Witness()).release()
    ledger.shed(0, 0)
    assert bt.status(result.id) is None
    queue.settlement(second, Witness()).release()
    assert bt.status(block.id).tasks == {"cancelled": 3}


def test_a_link_that_was_cancelled_by_itself_is_not_shed_and_counted_again(own_stack):
    stack, step, link = own_stack(), job.si(), uuid()
    stack.worker()
    step.link(job.si().set(task_id=link))
    with bt.budget() as block:
        last = (plain.si().set(queue=stack.idle_queue) | step).delay()
    bt.cancel(link)
    stack.settled(link)
    stack.app.budgeted_tasks.ledger.shed(0, 0)
    bt.cancel(last.id)
    stack.settled(last)
    assert bt.status(block.id).tasks == {"cancelled": 2}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["return", "fail"])
def test_steps_that_ended_behind_a_plain_task_are_shed_only_once_that_has_ended(own_stack, how):
    stack, steps = own_stack(), [uuid(), uuid()]
    stack.worker()
    ledger = stack.app.budgeted_tasks.ledger
    with bt.budget() as block:
        members = group(hooked.si().set(task_id=id) for id in steps)
        (plain.si("hold_then", how).set(task_id="plain") | members).delay()
    stack.saw("plain", "holding")
    bt.cancel(block.id)
    for id in steps:
        stack.settled(id)
    ledger.shed(0, 0)
    assert all(map(bt.status, steps))
    stack.open("plain")
    wait_until(lambda: ledger.shed(0, 0) and not any(map(bt.status, steps)))
    assert all(stack.events(id).count("on_outcome") <= 1 for id in steps)


@pytest.mark.slow
def test_a_step_is_not_shed_while_the_task_before_it_may_only_seem_dead(own_stack):
    stack = own_stack(budget_lease=1)
    worker, ledger = stack.worker(), stack.app.budgeted_tasks.ledger
    last = (job.si("block") | job.si()).delay()
    stack.saw(last.parent, "holding")
    worker.kill()
    stack.worker()
    assert stack.settled(last.parent).state == "unknown"
    later = stack.settled(job.delay())
    wait_until(lambda: ledger.shed(0, 0) and bt.status(later.id) is None)
    assert bt.status(last.id)


def shed_all(stack):
    """Returns the keys that are left of tasks, groups and jobs."""
    ledger = stack.app.budgeted_tasks.ledger
    for partition in ledger.partitions.all:
        shedding.shed(ledger, partition, 0)
    return [
        key for kind in ("[acdhkops]", "i:[ip]*", "i:stopped") for key in stack.keys(f"{kind}:*")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_nothing_is_left_of_the_workflows_that_were_shed(new_stack, kind):
    stack, reused = new_stack(kind=kind, budget_lease=1), uuid()
    stack.worker()
    with bt.budget(name="only plain steps"):
        results = [(plain.si() | plain.si()).delay()]
    results += [
        (job.si() | plain.si() | job.si()).delay(),
        group(job.si(), job.si()).delay(),
        (job.si() | chord([job.si(), plain.si()], job.si())).delay(),
        (job.si("fail") | plain.si() | job.si() | plain.si()).delay(),
    ]
    for result in results:
        result.get(timeout=60, propagate=False)
    for _ in range(2):
        stack.settled(job.apply_async(task_id=reused))
    member = plain.si("hold_then", "fail").set(task_id=uuid())
    stack.settled(chord([member, plain.si()], job.si()).apply_async(budget=1))
    stack.open(member.id)
    wait_until(lambda: not shed_all(stack), 90)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_nothing_is_left_of_the_workflows_whose_short_retention_is_over(new_stack, kind):
    stack = new_stack(kind=kind, budget_lease=1, budget_retention=1)
    stack.worker()
    with bt.budget(labels={"order": "live"}):
        live = job.apply_async(queue=stack.idle_queue)
    before = {*shed_all(stack), *stack.keys("i:label:*")}
    results = [(job.si("fail") | job.si()).delay(), group(job.si() for _ in range(120)).delay()]
    with bt.budget(labels={"order": "1"}):
        results.append((job.si() | chord([job.si(), job.si()], job.si())).delay())
    for result in results:
        result.get(timeout=60, propagate=False)
    wait_until(lambda: {*shed_all(stack), *stack.keys("i:label:*")} == before, 60)
    assert [status.id for status in bt.find(labels={"order": "live"})] == [live.id]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_a_live_workflow_loses_nothing_that_it_needs(new_stack, kind):
    stack = new_stack(kind=kind, budget_lease=1)
    stack.worker()
    idle = {"queue": stack.idle_queue}
    members = group(job.si(), job.si().set(**idle)).delay()
    after_a_plain_task = (plain.si().set(**idle) | job.si()).delay()
    after_a_group = chord([job.si() for _ in range(4)], job.si().set(**idle)).delay()
    once = plain.si().set(task_id=uuid())
    (plain.si() | chord([once, job.si().set(**idle)], job.si())).delay()
    with bt.budget(600, name="extended") as extended:
        plain.apply_async(**idle)
        bt.extend(extended.id, 600)
    with bt.budget(name="open") as block:
        stack.settled(job.delay())
        stack.saw(once.id, "cleanup")
        # This one's keys are the last that could go, so all the others have been looked at.
        (job.si() | chord([job.si(), plain.si()], job.si())).delay().get(timeout=60)
        assert len(stack.keys("d:*")) == 2
        wait_until(lambda: shed_all(stack) and len(stack.keys("d:*")) < 2, 90)
        assert bt.status(block.id).tasks == {"completed": 4}
    assert len(stack.keys("d:*")) == 1
    assert stack.keys(f"x:{tag_of(extended.id)}")
    assert bt.status(members.id).tasks == {"completed": 1, "queued": 1}
    for last in (after_a_plain_task, after_a_group):
        bt.cancel(last.parent.id)
        assert stack.reaches(last).state == "cancelled"


@pytest.mark.slow
def test_a_send_that_lost_its_id_is_not_shed_until_its_message_has_come(new_stack):
    stack, id = new_stack(budget_lease=1), uuid()
    stack.worker()
    job.apply_async(task_id=id, queue=stack.idle_queue)
    stack.settled(job.apply_async(task_id=id))
    wait_until(lambda: shed_all(stack) is not None and bt.status(id) is None)
    assert shed_all(stack)
    stack.worker("-Q", stack.idle_queue)
    wait_until(lambda: not shed_all(stack))
    assert stack.events(id).count("started") == 1


@pytest.mark.slow
def test_a_send_that_was_passed_over_after_its_message_had_come_is_shed(new_stack):
    stack, id = new_stack(budget_lease=1), uuid()
    stack.worker(concurrency=3)
    job.apply_async(["block"], task_id=id)
    stack.saw(id, "holding")
    job.apply_async(task_id=id)
    wait_until(lambda: any(b'"copy"' in at.get(key) for key, at in stack.keys("s:*").items()))
    job.apply_async(task_id=id)
    stack.open(id)
    wait_until(lambda: not shed_all(stack))


@pytest.mark.slow
def test_a_cancel_finds_a_plain_step_whose_id_an_earlier_chain_had_that_was_shed(new_stack):
    stack, id = new_stack(budget_lease=1), uuid()
    stack.worker()
    earlier = (job.si() | plain.si().set(task_id=id) | job.si()).delay()
    stack.settled(earlier)
    last = (job.si() | plain.si().set(task_id=id, queue=stack.idle_queue) | job.si()).delay()
    stack.settled(last.parent.parent)
    entry, client = tag_of(id) + tag_of(earlier.id), stack.redis.client
    assert client.zscore("budget:leftovers", entry)
    wait_until(lambda: shed_all(stack) and not client.zscore("budget:leftovers", entry))
    bt.cancel(id)
    assert stack.reaches(last).state == "cancelled"


def test_a_redis_that_others_have_filled_can_be_read_and_is_relieved(own_stack):
    stack = own_stack()
    worker, client = stack.worker(), stack.redis.client
    group(job.si() for _ in range(250)).delay().get(timeout=90)
    worker.container.kill("SIGSTOP")
    client.config_set("maxmemory", 1)
    assert len(list(bt.find())) == 250
    client.config_set("maxmemory", client.info("memory")["used_memory"] * 11 // 10)
    worker.container.kill("SIGCONT")
    wait_until(lambda: len(list(bt.find())) < 150)
