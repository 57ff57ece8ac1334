import time
from concurrent import futures

import psutil
import pytest
from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded

import budgeted_tasks as bt
from tests.celery.tasks import brief, chatty, errback, hooked, job, late, plain
from tests.harness import Stack, wait_until

GRACE = 1


def gone(pid):
    try:
        return psutil.Process(pid).status() == "zombie"
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("task", [hooked, late])
def test_a_task_that_ignores_everything_is_forced_and_its_hooks_run_once(stack, task):
    with bt.budget(1) as block:
        result = (task.si("stubborn").on_error(errback.s()) | job.si()).delay()
    with pytest.raises(bt.DeadlineExceeded, match="was killed"):
        stack.app.AsyncResult(result.id).get(timeout=30)
    status = stack.settled(result.parent)
    assert (status.state, status.forced) == ("timed_out", True)
    soft = stack.saw(result.parent, "soft limit")
    assert gone(soft["pid"])
    assert soft["time"] >= block.deadline.timestamp() + GRACE - 0.01
    assert status.ended_at.timestamp() >= block.deadline.timestamp() + 2 * GRACE - 0.01
    assert stack.events(result.parent) == [
        *("started", "holding", "soft limit"),
        *("errback", "on_failure", "task_failure", "on_outcome"),
    ]


def test_a_call_that_holds_the_gil_is_still_ended(stack):
    assert stack.reaches(brief.delay("hog"), "timed_out").forced


def test_the_soft_limit_ends_a_task_without_safe_points_even_if_it_is_handled(stack):
    for result in [job.apply_async([how], budget=0.8) for how in ("block", "soft_handled")]:
        assert not stack.reaches(result, "timed_out").forced
        assert not gone(stack.saw(result, "cleanup")["pid"])


@pytest.mark.parametrize("way", ["force", "terminate"])
def test_a_forced_cancel_climbs_the_same_ladder(stack, way):
    results = [hooked.delay(how) for how in ("block", "stubborn")]
    for result in results:
        stack.saw(result, "holding")
        bt.cancel(result.id, force=True) if way == "force" else result.revoke(terminate=True)
    assert [stack.reaches(result, "cancelled").forced for result in results] == [False, True]
    assert "soft limit" in stack.events(results[1])
    with pytest.raises(bt.Cancelled):
        results[1].get(timeout=30)


def test_terminate_with_sigkill_kills_at_once(stack):
    result = job.delay("stubborn")
    stack.saw(result, "holding")
    result.revoke(terminate=True, signal="SIGKILL")
    assert stack.reaches(result, "cancelled").forced
    assert stack.events(result) == ["started", "holding"]


def test_a_plain_cancel_never_interrupts(stack):
    result = job.delay("nap", 2 * GRACE + 0.7)
    stack.saw(result, "started")
    bt.cancel(result.id)
    assert result.get(timeout=30) == "done"


@pytest.mark.parametrize(
    ("limits", "how", "error", "forced", "softs"),
    [
        ({"soft_time_limit": 0.3, "budget": 60}, "block", SoftTimeLimitExceeded, False, 0),
        ({"time_limit": 0.5, "budget": 60}, "stubborn", TimeLimitExceeded, True, 0),
        ({"soft_time_limit": 0.3, "time_limit": 1}, "stubborn", TimeLimitExceeded, True, 1),
        (
            {"soft_time_limit": 50, "time_limit": 60, "budget": 0.8},
            "stubborn",
            bt.DeadlineExceeded,
            True,
            1,
        ),
        (
            {"soft_time_limit": 0.2, "time_limit": 60, "budget": 1.5},
            "stubborn",
            bt.DeadlineExceeded,
            True,
            2,
        ),
        ({"soft_time_limit": 1.1, "budget": 1}, "stubborn", bt.DeadlineExceeded, True, 1),
        ({"time_limit": 1.6, "budget": 1}, "stubborn", TimeLimitExceeded, True, 1),
        ({"time_limit": 60, "budget": 0.8}, "hold", bt.DeadlineExceeded, False, 0),
    ],
)
def test_own_limits_and_the_deadline_in_every_order(stack, limits, how, error, forced, softs):
    result = hooked.apply_async([how], link_error=errback.s(), **limits)
    with pytest.raises(error):
        result.get(timeout=30)
    status = stack.settled(result)
    assert (status.state, status.forced) == ("timed_out", forced)
    events = stack.events(result)
    assert events.count("soft limit") == softs
    assert [events.count(hook) for hook in ("errback", "on_failure", "on_outcome")] == [1, 1, 1]


def test_a_handler_of_the_tasks_own_soft_limit_still_works(stack):
    result = job.apply_async(["soft_handled"], soft_time_limit=0.3, budget=60)
    assert result.get(timeout=30) == "handled"
    assert stack.saw(result, "started")["remaining"] <= 0.3
    assert bt.status(result.id).state == "completed"


def test_a_plain_tasks_soft_limit_works_in_a_process_that_ran_a_budgeted_task(new_stack):
    new_stack().worker(concurrency=1)
    job.delay().get(timeout=30)
    assert plain.apply_async(["soft_handled"], soft_time_limit=0.2).get(timeout=30) == "handled"


def test_the_ladder_counts_from_the_real_start_and_never_hits_the_next_task(new_stack):
    stack = new_stack(worker_prefetch_multiplier=8, budget_grace=0.2)
    stack.worker(concurrency=1)
    first, second = job.apply_async(["nap", 0.1], budget=1), brief.delay("nap", 0.8)
    third, fourth = brief.delay("nap", 0.8), plain.delay("nap", 1)
    assert [result.get(timeout=30) for result in (first, second, third, fourth)] == ["done"] * 4


def test_a_task_that_returns_as_its_soft_limit_is_due_sends_its_next_step_once_or_stops(stack):
    results = [
        (job.si("nap", 0.04 + n / 2000).set(soft_time_limit=0.05) | job.si()).delay()
        for n in range(40)
    ]
    for result in results:
        state = stack.reaches(result).state
        assert state in ("completed", "timed_out")
        assert stack.reaches(result.parent).state == state
        assert stack.events(result).count("started") == (state == "completed")


def test_the_soft_limit_never_lands_in_a_ledger_call(new_stack):
    stack = new_stack()
    stack.worker(concurrency=1)
    known = [job.delay("return", n) for n in range(2)]
    for result in known:
        stack.reaches(result)
    ids = [result.id for result in known]
    results = [chatty.apply_async([ids], soft_time_limit=0.02) for _ in range(40)]
    answers = [result.get(timeout=30, propagate=False) for result in results]
    for result, answer in zip(results, answers, strict=True):
        if isinstance(answer, SoftTimeLimitExceeded):  # It came before the task's first call.
            assert "redis" not in result.traceback and "in status" not in result.traceback
        else:
            assert answer == "interrupted outside the ledger"
    assert "interrupted outside the ledger" in answers


@pytest.fixture(scope="module", params=["threads", "solo", "gevent"])
def pool_stack(request):
    with Stack("tests.celery.tasks", budget_grace=0.3) as stack:
        stack.pool = request.param
        stack.worker(pool=request.param)
        yield stack


@pytest.fixture
def pool(pool_stack):
    pool_stack.app.set_current()
    return pool_stack


@pytest.mark.parametrize("how", ["hold", "spin"])
def test_safe_points_work_on_every_pool(pool, how):
    cancelled = (job.si(how) | job.si()).delay()
    pool.saw(cancelled.parent, "holding")
    cancelled.revoke()
    pool.reaches(cancelled, "cancelled")
    with pytest.raises(bt.DeadlineExceeded):
        brief.delay(how).get(timeout=30)
    assert job.delay().get(timeout=30) == "done"


def test_a_busy_worker_settles_queued_tasks_on_every_pool(pool):
    busy = [job.delay("spin") for _ in range(2)]
    pool.saw(busy[0], "holding")
    with pytest.raises(bt.DeadlineExceeded):
        job.apply_async(budget=0.2).get(timeout=30)
    for result in busy:
        assert bt.cancel(result.id, wait=30).state == "cancelled"


def test_an_asyncio_cancel_that_escapes_is_a_failure_on_every_pool(pool):
    result = job.delay("asyncio_cancel")
    with pytest.raises(futures.CancelledError):
        result.get(timeout=30)
    assert pool.reaches(result, "failed").error == "CancelledError"


def test_terminate_with_sigkill_waits_for_no_grace_on_gevent(new_stack):
    stack = new_stack(budget_grace=600)
    stack.worker(pool="gevent")
    result = job.delay("block")
    stack.saw(result, "holding")
    result.revoke(terminate=True, signal="SIGKILL")
    assert stack.reaches(result, "cancelled").forced


def test_a_pool_that_cannot_climb_says_so(pool):
    result = brief.delay("block")
    if pool.pool == "gevent":
        assert pool.reaches(result, "timed_out").forced
        with pytest.raises(TimeLimitExceeded):
            job.apply_async(["block"], time_limit=0.3).get(timeout=30)
        return
    status = pool.reaches(result, "stopping")
    wait_until(lambda: time.time() > status.deadline.timestamp() + 0.8)
    status = bt.status(result.id)
    assert status.state == "stopping"
    assert f"{pool.pool} pool cannot interrupt" in status.note
    pool.open(result)
    assert result.get(timeout=30) == "done"


@pytest.mark.slow
def test_a_task_that_is_killed_after_its_replacement_was_stopped_is_forced(stack):
    new = job.si().set(queue=stack.idle_queue) | job.si()
    result = job.apply_async(["replace_then", new, "stubborn"], budget=2)
    assert stack.reaches(result).state == "timed_out"
    wait_until(lambda: bt.status(result.id).forced)
    wait_until(lambda: gone(stack.saw(result, "started")["pid"]))
