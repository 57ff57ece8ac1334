"""A job's status, and `find(jobs=True)`."""

import json
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
from celery import chord, group

import budgeted_tasks as bt
from budgeted_tasks._celery.send import on_commit
from budgeted_tasks._engine import shedding
from budgeted_tasks._scopes import blocks
from budgeted_tasks._scopes.lineage import tag_of
from tests.celery.tasks import collect, job, mail, plain
from tests.harness import Process, wait_until
from tests.jobs.tasks import opens_a_block


@contextmanager
def scripts_run(stack):
    connection = stack.app.budgeted_tasks.ledger.connection
    with mock.patch.object(connection, "run", wraps=connection.run) as run:
        yield run


def test_a_job_shows_its_name_deadline_labels_times_and_counts(stack, word):
    with bt.budget("10m", name=" summarise ", labels={"customer": word}) as block:
        result = chord([job.si(), job.si("hold", word)])(collect.s())
    wait_until(lambda: bt.status(block.id).tasks == {"completed": 1, "running": 1, "queued": 1})
    status = bt.status(block.id)
    assert (status.name, status.state, status.labels) == (
        "summarise",
        "running",
        {"customer": word},
    )
    assert (status.deadline, status.progress, status.ended_at) == (block.deadline, (1, 3), None)
    assert status.tasks_by_name == {"collect": {"queued": 1}, "job": {"completed": 1, "running": 1}}
    assert bt.status(result.id).job_id == status.job_id == block.id
    stack.open(word)
    ended = stack.reaches(block, "completed")
    assert (ended.progress, ended.reason, ended.started_at) == ((3, 3), None, status.started_at)
    last = max(task.ended_at for task in bt.find(labels={"customer": word}))
    assert ended.queued_at <= ended.started_at <= ended.ended_at == last


def test_a_job_is_not_final_while_its_block_is_open(stack):
    with bt.budget() as block:
        assert bt.status(block.id) is None
        stack.settled(job.delay())
        lease = stack.row(block).job.lease
        wait_until(lambda: stack.row(block).job.lease > lease)
        assert bt.status(block.id).state == "running"
    assert bt.status(block.id).state == "completed"


@pytest.mark.parametrize("ending", ["completed", "cancelled"])
def test_a_job_is_live_while_a_plain_step_is_to_come(stack, word, ending):
    with bt.budget("10m", name=word) as block:
        result = (job.si() | plain.si("hold") | plain.si()).delay()
    stack.saw(result.parent, "holding")
    stack.settled(result.parent.parent)
    status = bt.extend(block.id, "1m")
    assert (status.state, status.progress, len(status.extensions)) == ("queued", (1, 1), 1)
    if ending == "cancelled":
        bt.cancel_all(name=word)
    stack.open(result.parent)
    assert list(bt.watch(block.id, timeout=60))[-1].state == ending


def test_a_named_job_has_what_its_plain_task_sends(stack, word):
    with bt.budget("10m", name=word) as block:
        plain.delay("send", job.si().set(queue=stack.idle_queue))
    wait_until(lambda: list(bt.find(jobs=True, name=word)))
    assert bt.extend(block.id, "1m").deadline > block.deadline


def test_a_job_says_why_it_ended(stack):
    with bt.budget("10m") as failed:
        group(job.si(), job.si("fail")).delay()
    with bt.budget("10m") as cancelled:
        job.apply_async(queue=stack.idle_queue)
    assert stack.reaches(failed, "failed").reason == "1 of 2 tasks failed"
    status = bt.cancel(cancelled.id, reason="no longer wanted", wait=30)
    assert (status.state, status.reason) == ("cancelled", "no longer wanted")
    assert status.cancelled_by and status.cancelled_at <= status.ended_at


def test_a_job_has_its_subtasks_and_inner_blocks_but_nothing_detached(stack):
    with bt.budget("10m", name="outer") as outer:
        result, detached = opens_a_block.delay(job.si()), mail.delay()
    inner, child = result.get(timeout=30)
    assert stack.reaches(outer).tasks_by_name.keys() == {"opens_a_block", "job"}
    assert (bt.status(child).job_id, bt.status(detached.id).job_id) == (outer.id, None)
    assert (bt.status(inner).tasks, bt.status(inner).job_id) == ({"completed": 1}, None)


def test_a_block_in_a_task_that_is_in_no_job_is_a_job(stack):
    result = opens_a_block.delay(job.si())
    block, child = result.get(timeout=30)
    assert (stack.reaches(block, "completed").name, bt.status(child).job_id) == ("inner", block)
    assert bt.status(result.id).job_id is None


def test_a_task_sent_after_its_block_has_ended_makes_the_job(stack):
    with bt.budget("10m", name="on commit") as block:
        lineage = blocks.inherited()
    on_commit._send_under(lineage, job.delay)
    assert stack.reaches(block, "completed").name == "on commit"


def test_a_block_that_sends_nothing_makes_no_call(stack):
    with scripts_run(stack) as run, bt.budget("10m", name="idle", labels={"a": 1}):
        bt.safe_point()
    assert not run.called


def test_a_status_as_a_dict_is_json(stack):
    with bt.budget("10m") as block:
        result = job.delay("staged")
    wait_until(lambda: bt.status(result.id).progress == (2, 4))
    for id in (block.id, result.id):
        shown = bt.status(id).as_dict()
        assert json.loads(json.dumps(shown)) == shown
        assert (shown["final"], shown["deadline"]) == (False, block.deadline.isoformat())
    assert (shown["progress"], shown["stages"][0]["name"]) == ({"done": 2, "total": 4}, "read")
    stack.open(result)


def test_find_lists_jobs_newest_first_by_name_label_and_state(stack, word):
    ids = []
    for number in range(40):
        with bt.budget(name=word, labels={word: number % 2}) as block:
            job.apply_async(queue=stack.idle_queue)
        ids.insert(0, block.id)
    bt.cancel(ids[3])

    def found(**wanted):
        return [status.id for status in bt.find(jobs=True, **wanted)]

    assert found(name=word) == found()[:40] == ids
    assert found(labels={word: 1}) == found(name=word, labels={word: "1"}) == ids[::2]
    assert found(name=word, state="Canceled") == [ids[3]]
    assert found(name="other", labels={word: 1}) == list(bt.find(name=word)) == []


@pytest.mark.parametrize(
    ("name", "error"), [(7, TypeError), (" ", ValueError), ("x" * 101, ValueError)]
)
def test_a_bad_name_is_refused(name, error):
    with pytest.raises(error, match="name"):
        bt.budget(name=name)


@pytest.mark.slow
def test_a_job_ends_if_the_process_with_its_open_block_is_killed(stack, tmp_path):
    command = [sys.executable, "-m", "tests.jobs.opener"]
    opener = stack.keep(Process("opener", command, tmp_path, stack.env(), " sent"))
    opener.ready()
    *_, block, _, task, _ = opener.logs().split()
    stack.reaches(task, "completed")
    opener.kill()
    assert "block was open has died" in stack.reaches(block, "unknown").reason


def keys_of(stack, block):
    return stack.keys(f"*{tag_of(block.id)}")


@pytest.mark.slow
def test_a_job_is_shed_with_its_last_task_and_a_live_one_is_not(new_stack):
    stack = new_stack()
    stack.worker(concurrency=1)
    ledger = stack.app.budgeted_tasks.ledger
    with bt.budget(name="a", labels={"b": "c"}) as live:
        job.delay(), job.apply_async(queue=stack.idle_queue)
    with bt.budget(name="d", labels={"e": "f"}) as done:
        job.delay(), job.delay()
    stack.reaches(done, "completed")

    def shed():
        for partition in ledger.partitions.all:
            shedding.shed(ledger, partition, 0)
        return not keys_of(stack, done) and not list(bt.find(state="completed"))

    wait_until(shed)
    assert bt.status(live.id).tasks == {"completed": 1, "queued": 1}
    assert not stack.keys("i:jobs:label:e=f") and not stack.keys("i:jobs:name:d")


@pytest.mark.slow
def test_a_job_expires_with_its_tasks_and_a_live_one_does_not(new_stack):
    stack = new_stack(budget_retention=1)
    stack.worker(concurrency=1)
    with bt.budget(name="live") as live:
        job.apply_async(queue=stack.idle_queue)
    with bt.budget(name="done") as done:
        job.delay()
    wait_until(lambda: not keys_of(stack, done))
    assert [status.id for status in bt.find(jobs=True)] == [live.id]
