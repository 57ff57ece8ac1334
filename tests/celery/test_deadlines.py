import json
import time
from datetime import UTC, datetime, timedelta

import pytest
from celery import Celery, chord, group

import budgeted_tasks as bt
from tests.celery.tasks import (
    autoretrying,
    brief,
    collect,
    echo,
    errback,
    hooked,
    job,
    learning,
    minute,
    needy,
    plain,
    sent_errback,
)
from tests.harness import wait_until
from tests.harness.app import make_app


def deadline_of(stack, task):
    return stack.saw(task, "started")["header"]["deadline"]


def assert_timed_out(stack, result):
    with pytest.raises(bt.DeadlineExceeded):
        stack.app.AsyncResult(result.id).get(timeout=30)
    return stack.reaches(result, "timed_out")


def test_a_task_that_gains_the_base_class_behaves_as_before(stack):
    result = echo.apply_async([1], {"budget": 2, "task": 3}, headers={"tenant": "a"})
    seen = result.get(timeout=30)
    assert (seen["args"], seen["kwargs"], seen["id"]) == ([1], {"budget": 2, "task": 3}, result.id)
    assert seen["headers"]["tenant"] == "a"
    status = bt.status(result.id)
    assert (status.state, status.name, status.attempts) == ("completed", "echo", 1)
    assert (status.queue, status.deadline) == (stack.queue, None)
    assert status.worker.startswith("worker")
    assert status.queued_at <= status.started_at <= status.ended_at


def test_a_plain_task_has_no_header_and_no_record(stack):
    result = (plain.si() | plain.si()).delay()
    assert result.get(timeout=30) == "done"
    for step in (result, result.parent):
        assert stack.saw(step, "started")["header"] is None
        assert bt.status(step.id) is None


def test_three_2_s_steps_share_3_s(stack):
    with bt.budget(3):
        third = (job.si("sleep", 2) | job.si("sleep", 2) | job.si("sleep", 2)).delay()
    second, first = third.parent, third.parent.parent
    assert "the shared deadline" in assert_timed_out(stack, third).reason
    assert first.get(timeout=30) == "done"
    assert_timed_out(stack, second)
    assert stack.events(second) == ["started", "stopped", "cleanup"]
    assert stack.events(third) == []


WORKFLOWS = {
    "chain": lambda last: job.si() | plain.si() | last,
    "plain chain": lambda last: plain.si() | plain.si() | last,
    "group": lambda last: group(job.si(), last),
    "chord": lambda last: chord([job.si(), plain.si()], last),
    "plain chord": lambda last: chord([plain.si(), plain.si()], last),
    "after a chord": lambda last: job.si() | group(job.si(), job.si()) | plain.si() | last,
    "link": lambda last: job.si().set(link=last),
    "link of a plain task": lambda last: plain.si().set(link=last),
    "subtask": lambda last: job.si("send", last),
    "subtask of a plain task": lambda last: plain.si("send", last),
    "replace": lambda last: job.si("replace", job.si("send", last)),
    "replace by a chain": lambda last: job.si("replace", last | job.si()),
    "replace by a group": lambda last: plain.si("replace", group(last, job.si())),
}


@pytest.mark.parametrize("way", ["block", "option"])
@pytest.mark.parametrize("shape", WORKFLOWS)
def test_the_deadline_rides_through(stack, shape, way):
    last = job.si()
    id = last.freeze().id
    deadline = datetime.now(UTC) + timedelta(minutes=5)
    if way == "block":
        with bt.budget(deadline=deadline, labels={"customer": 42}):
            WORKFLOWS[shape](last).delay()
    else:
        WORKFLOWS[shape](last).apply_async(deadline=deadline, labels={"customer": 42})
    status = stack.reaches(id, "completed")
    assert deadline_of(stack, id) == pytest.approx(deadline.timestamp(), abs=0.002)
    assert abs(status.deadline - deadline) < timedelta(milliseconds=2)
    assert status.labels == {"customer": "42"}


@pytest.mark.parametrize("task", [job, plain])
def test_a_retry_keeps_the_deadline(stack, task):
    result = task.apply_async(["retry", 0, 2], headers={"budget": "50s"})
    assert result.get(timeout=30) == "done"
    deadlines = [note["header"]["deadline"] for note in stack.notes(result, "started")]
    assert deadlines == [pytest.approx(deadlines[0], abs=1e-5)] * 3


@pytest.mark.parametrize(
    "options",
    [
        {"budget": 50},
        {"budget": " 50 S "},
        {"budget": timedelta(seconds=50)},
        {"headers": {"budget": "50s"}},
    ],
)
def test_a_budget_counts_from_the_call(stack, options):
    before = time.time()
    results = [
        stack.app.send_task("job", countdown=0.3, **options),
        chord([job.si("sleep", 0.3)], job.si()).apply_async(**options),
    ]
    after = time.time()
    for result in results:
        assert before + 49.99 < deadline_of(stack, result) < after + 50.01


def test_a_sender_that_knows_tasks_only_by_name_gets_records_for_the_budgeted_ones(stack):
    stranger = make_app(stack.config)
    stranger.conf.imports = ()
    known, other = (
        stranger.send_task(name, queue=stack.idle_queue, budget=60) for name in ("job", "plain")
    )
    assert not stranger.finalized
    assert bt.status(known.id).state == "queued"
    assert bt.status(other.id) is None


def test_a_sender_without_the_library_can_give_a_budget_in_the_header(stack):
    bare = Celery(set_as_current=False)
    bare.conf.update(stack.config)
    result = bare.send_task("job", ["hold"], headers={"budget": "0.2s"})
    assert_timed_out(stack, result)
    result.forget()


def test_the_earliest_limit_wins(stack):
    with bt.budget(100) as outer, bt.budget(500) as inner:
        long, short = job.apply_async(budget=900), job.apply_async(budget=50)
    assert inner.deadline == outer.deadline
    assert deadline_of(stack, long) == pytest.approx(outer.deadline.timestamp())
    assert deadline_of(stack, short) < outer.deadline.timestamp() - 40


def test_a_tasks_own_budget_counts_from_its_start_and_covers_nothing_else(stack):
    result = (minute.si("send", job.si()) | job.si()).apply_async(countdown=1)
    assert result.get(timeout=30) == "done"
    status = bt.status(result.parent.id)
    assert status.deadline - status.started_at == timedelta(minutes=1)
    assert deadline_of(stack, result) is None
    assert deadline_of(stack, stack.saw(result.parent, "sent")["child"]) is None


def test_a_tasks_own_budget_covers_its_retries(stack):
    result = minute.delay("retry", 0.5)
    result.get(timeout=30)
    first, second = stack.notes(result, "started")
    assert second["remaining"] < first["remaining"] - 0.4


@pytest.mark.parametrize(
    "send",
    [lambda: job.apply_async(["retry", 3600], budget=600), lambda: minute.delay("retry", 3600)],
)
def test_a_retry_whose_countdown_lands_past_the_deadline_times_out_at_once(stack, send):
    assert "before its retry" in assert_timed_out(stack, send()).reason


def test_a_countdown_past_the_deadline_times_out_at_once(stack):
    result = job.apply_async(countdown=3600, budget=600)
    assert result.state == "FAILURE"
    assert "countdown" in assert_timed_out(stack, result).reason


@pytest.mark.parametrize("how", ["except_exception", "swallow", "bad_cleanup", "clamped"])
def test_the_deadline_cannot_be_swallowed_or_retried(stack, how):
    result = autoretrying.apply_async([how], budget=1)
    assert assert_timed_out(stack, result).attempts == 1


@pytest.mark.parametrize(("how", "budget"), [("clamped", 1), ("clamped_in_stage", None)])
def test_a_clamped_timeout_is_timed_out_with_its_type_and_not_its_text(stack, how, budget):
    status = assert_timed_out(stack, job.apply_async([how], budget=budget))
    assert status.error == "TimeoutError"
    assert "TimeoutError" in status.reason
    assert "secret" not in repr(status)


def test_a_task_that_returns_late_is_completed_and_the_next_step_does_not_start(stack):
    result = (job.si("nap", 1.1) | plain.si()).apply_async(budget=1)
    assert_timed_out(stack, result)
    assert result.parent.get(timeout=30) == "done"
    assert bt.status(result.parent.id).state == "completed"
    assert stack.events(result) == []


def test_a_stages_limit_can_be_caught(stack):
    result = job.delay("partial")
    assert result.get(timeout=30) == "partial"
    (stage,) = bt.status(result.id).stages
    assert (stage.name, stage.state, stage.budget) == ("slow", "timed_out", 0.05)


def test_stages_and_progress_show_while_it_runs_and_after(stack):
    result = job.delay("staged")
    wait_until(lambda: bt.status(result.id).progress == (2, 4))
    status = bt.status(result.id)
    assert (status.state, status.stage) == ("running", "save")
    assert status.last_safe_point_at >= status.started_at
    status = bt.cancel(result.id, wait=30)
    assert status.stage == "save"
    assert [(stage.name, stage.state) for stage in status.stages] == [
        ("read", "completed"),
        ("save", "stopped"),
    ]


def test_the_error_gives_the_numbers(stack):
    with pytest.raises(
        bt.DeadlineExceeded,
        match=r'brief.* ran out of its 1 s budget in stage "save" \(.* s queued, .* s running',
    ):
        brief.delay("staged").get(timeout=30)


@pytest.mark.parametrize("task", [job, plain])
def test_error_callbacks_inherit_nothing(stack, task):
    result = task.apply_async(
        ["clamped" if task is job else "fail"], budget=1, link_error=sent_errback.s()
    )
    assert stack.saw(result, "sent_errback")["remaining"] == float("inf")


def test_the_deadline_passes_in_a_backlog(stack):
    with bt.budget(0.5):
        result = (
            hooked.si("return", 7).set(queue=stack.idle_queue).on_error(errback.s()) | job.si()
        ).delay()
    assert_timed_out(stack, result)
    assert stack.settled(result.parent).started_at is None
    assert stack.events(result.parent) == ["errback", "on_failure", "task_failure", "on_outcome"]
    assert stack.saw(result.parent, "on_failure")["args"] == ["return", 7]


def test_a_task_with_less_time_than_it_needs_does_not_start(stack):
    result = needy.apply_async(budget=20)
    assert "it needs 30 s" in assert_timed_out(stack, result).reason
    assert "started" not in stack.events(result)
    assert needy.apply_async(budget=100).get(timeout=30) == "done"


def test_needs_auto_learns_refuses_and_recovers(new_stack):
    stack = new_stack()
    stack.worker(concurrency=10, pool="threads")
    assert learning.apply_async(budget=0.9).get(timeout=30) == "done"  # No history refuses nothing.
    for result in [learning.delay("sleep", 1) for _ in range(8)]:
        stack.reaches(result, "completed")
    stack.reaches(learning.apply_async(budget=0.9), "completed")  # Nine runs refuse nothing.
    assert "it needs" in assert_timed_out(stack, learning.apply_async(budget=0.9)).reason
    wait_until(lambda: stack.reaches(learning.apply_async(budget=0.9)).state == "completed")
    assert learning.apply_async(budget=0.9).get(timeout=30) == "done"


def test_needs_auto_founds_no_estimate_on_runs_that_were_cut_short(new_stack):
    stack = new_stack()
    stack.worker(concurrency=10, pool="threads")
    for result in [learning.apply_async(["hold"], budget=2) for _ in range(10)]:
        stack.settled(result)
    assert learning.apply_async(budget=0.9).get(timeout=30) == "done"


def test_the_header_stays_small_at_any_depth_and_the_first_level_still_cancels(stack):
    deepest = sent = job.si("hold")
    id = deepest.freeze().id
    for _ in range(12):
        sent = job.si("send", chord([sent, job.si()], job.si()).set(budget=100))
    top = sent.apply_async(labels={"note": "x" * 100, "more": "y" * 100})
    assert len(json.dumps(stack.saw(id, "started")["header"])) < 1024
    bt.cancel(top.id)
    stack.reaches(id, "cancelled")


def test_a_budget_given_to_one_member_never_reaches_the_body(stack):
    for member in (job.si().set(budget=60), job.si().set(budget=60) | plain.si()):
        result = chord([member], collect.s()).delay()
        assert result.get(timeout=30) == ["done"]
        assert deadline_of(stack, result) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deadline": datetime(2030, 1, 1)}, "deadline must be a timezone-aware datetime"),
        ({"budget": "soon"}, "budget must be a duration"),
        ({"budget": -1}, "budget must be a duration"),
        ({"headers": {"budget": "1.2.3s"}}, "must be a duration"),
        ({"labels": ["a"]}, "labels must map"),
    ],
)
def test_bad_options_are_refused_at_the_call(stack, options, message):
    for signature in (job.si(), plain.si() | job.si(), job.si() | job.si().set(**options)):
        first = "tasks" not in signature.kwargs or not signature.tasks[1].options.keys() & options
        with pytest.raises(ValueError, match=message):
            signature.apply_async(task_id="refused", **(options if first else {}))
    assert bt.status("refused") is None
