"""The step before a chord runs twice, and the chord must still count each member once."""

import random
from functools import partial
from itertools import chain

import pytest
from celery import chord, group, uuid

from budgeted_tasks._scopes.lineage import tag_of
from tests.celery.tasks import collect, job, notes_its_input, plain
from tests.harness import wait_until


def of(task, name):
    """No two runs of it return the same."""
    return task.si("unique", name)


def joined(*members):
    return chord(members, collect.s())


#: Each with the names that its body must get.
SHAPES = {
    "budgeted": (lambda: joined(of(job, "a"), of(job, "b")), "ab"),
    "mixed": (lambda: joined(of(plain, "a"), of(job, "b"), of(job, "c")), "abc"),
    "mixed group": (
        lambda: group(of(job, "a"), of(plain, "b"), of(job, "c")) | collect.s(),
        "abc",
    ),
    "mixed chains": (
        lambda: joined(
            plain.si() | of(job, "a"), job.si() | of(plain, "b"), plain.si() | of(plain, "c")
        ),
        "abc",
    ),
    "nested": (
        lambda: joined(of(plain, "a"), joined(of(job, "b"), of(plain, "c"), of(job, "d"))),
        "abcd",
    ),
    "nested behind a plain step": (
        lambda: joined(of(job, "a"), plain.si() | joined(of(job, "b"), of(job, "c"))),
        "abc",
    ),
    "nested in the body": (
        lambda: chord([plain.si(), plain.si()], plain.si() | joined(of(job, "a"), of(job, "b"))),
        "ab",
    ),
    "as the body": (
        lambda: chord([plain.si(), plain.si()], joined(of(job, "a"), of(job, "b"))),
        "ab",
    ),
}
BACKENDS = {
    "redis": {},
    "redis, unordered": {"result_backend_transport_options": {"result_chord_ordered": False}},
    "cache": {"result_backend": "cache+memory://"},
}


def names_in(result):
    return [result[0]] if isinstance(result, str) else [*chain(*map(names_in, result))]


def deliver_all(stack, order):
    """Play the broker: one message at a time, in a random order. The first is delivered twice."""
    with stack.app.connection_for_write() as connection:
        idle, live = (
            connection.SimpleQueue(name, no_ack=True) for name in (stack.idle_queue, stack.queue)
        )
        pending = [idle.get(timeout=30)] * 2
        while pending:
            message = pending.pop(order.randrange(len(pending)))
            live.put(message.payload, serializer="json", headers=message.headers)
            stack.saw(plain.apply_async(queue=stack.queue, ignore_result=True), "cleanup")
            pending += [idle.get_nowait() for _ in range(stack.redis.client.llen(stack.idle_queue))]


def deliver_twice(stack):
    """Move the message that waits in the idle queue to the workers' queue, doubled."""
    with stack.app.connection_for_write() as connection:
        message = connection.SimpleQueue(stack.idle_queue, no_ack=True).get(timeout=30)
        for _ in range(2):
            connection.SimpleQueue(stack.queue).put(message.payload, "json", message.headers)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_body_runs_once_with_each_members_result(new_stack, backend):
    stack = new_stack(kind="redis", result_chord_join_timeout=0.5, **BACKENDS[backend])
    stack.connect(task_default_queue=stack.idle_queue)
    stack.worker("-Q", stack.queue, pool="solo")  # The cache is in its memory.
    wrong = {}
    for name, (make, expected) in SHAPES.items():
        for seed in range(3):
            last = notes_its_input.s().set(task_id=uuid())
            (plain.si() | make() | last).delay()
            deliver_all(stack, random.Random(seed))
            got = [names_in(note["value"]) for note in stack.notes(last.id, "received")]
            if [sorted(each) for each in got] != [list(expected)]:
                wrong[name, seed] = got
    assert not wrong


def test_two_runs_that_send_a_chord_side_by_side_send_each_plain_member_once(new_stack):
    stack = new_stack(kind="redis")
    worker = stack.worker(concurrency=3)
    first = plain.si("hold").set(task_id=uuid(), queue=stack.idle_queue)
    members = [plain.si("return", number).set(task_id=uuid()) for number in range(20)]
    result = (first | joined(*members, job.si())).delay()
    deliver_twice(stack)
    stack.saw(first.id, "holding", 2)
    stack.open(first.id)
    assert result.get(timeout=30) == [*range(20), "done"]
    wait_until(lambda: worker.logs().count(f"{first.id}] succeeded") == 2)
    assert [stack.events(member.id).count("started") for member in members] == [1] * 20


def test_a_plain_chord_is_sent_once_inside_a_chord_with_a_budgeted_body(new_stack):
    stack = new_stack(kind="redis")
    worker = stack.worker(pool="solo")
    step = plain.si().set(task_id=uuid(), queue=stack.idle_queue)
    member = plain.si().set(task_id=uuid())
    result = chord([job.si(), step | chord([member, plain.si()], plain.si())], job.si()).delay()
    deliver_twice(stack)
    assert result.get(timeout=30) == "done"
    wait_until(lambda: worker.logs().count(f"{step.id}] succeeded") == 2)
    stack.saw(plain.delay(), "cleanup")  # The queue is empty now.
    assert stack.events(member.id).count("started") == 1


@pytest.mark.parametrize("body", ["plain", "unknown"])
def test_a_plain_chord_that_is_the_link_of_two_tasks_runs_for_both(new_stack, body):
    stack = new_stack(kind="redis")
    stack.worker(pool="solo")
    member = plain.si().set(task_id=uuid())
    unknown = stack.app.signature("of.another.service", queue=stack.idle_queue)
    link = chord([member], plain.si() if body == "plain" else unknown)
    link.freeze()
    group(job.si().set(link=link), job.si().set(link=link)).delay()
    assert stack.saw(member.id, "cleanup", 2)


def test_a_part_is_done_once_unless_its_sender_stalls(new_stack):
    ledger = new_stack(budget_lease=1).app.budgeted_tasks.ledger
    once = partial(ledger.once, tag_of("group"), chain=tag_of("body"))
    assert once("a", "first") == once("a", "first") == once("b", "second") == "mine"
    once("b", "second", done=True)
    assert once("b", "first") == "done"
    wait_until(lambda: once("a", "second") == "mine")
    once(None, "second", done=True)
    assert once("a", "first") == once("c", "first") == "done"
