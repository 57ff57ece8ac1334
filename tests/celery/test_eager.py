import math
import time
from datetime import UTC, datetime

import pytest
from celery import Celery, Task, chain, chord, group

import budgeted_tasks as bt


@pytest.fixture
def app():
    app = Celery(set_as_current=False, broker="memory://")  # No Redis anywhere.
    app.conf.task_always_eager = True
    bt.install(app)
    return app


def define(app, run, base=bt.BudgetedTask, **options):
    return app.task(base=base, shared=False, bind=True, **options)(run)


def sleeps(self, seconds=60):
    bt.sleep(seconds)
    return bt.remaining()


@pytest.mark.parametrize(
    "call", [lambda task: task(), lambda task: task.apply().get(), lambda task: task.delay().get()]
)
def test_direct_and_eager_calls_honour_the_tasks_budget(app, call):
    with pytest.raises(bt.DeadlineExceeded, match=r"0\.05 s budget"):
        call(define(app, sleeps, budget=0.05))


def test_eager_calls_honour_shared_budgets(app):
    task = define(app, sleeps)
    assert task.delay(0).get() == math.inf
    assert 50 < task.apply_async([0], budget=60).get() <= 60.001
    assert 50 < task.apply([0], headers={"budget": "1m"}).get() <= 60.001
    with bt.budget(0.05):
        result = task.delay()
    assert isinstance(result.result, bt.DeadlineExceeded)
    with pytest.raises(bt.DeadlineExceeded), bt.budget(0.05):
        (task.si(0) | task.si()).delay().get()


@pytest.mark.parametrize("shape", [chain, group, lambda first, last: chord([first], last)])
@pytest.mark.parametrize(
    "send",
    [
        lambda workflow: workflow.apply_async(budget=60),
        lambda workflow: workflow.apply(budget="1m"),
        lambda workflow: workflow.set(budget=60).delay(),
    ],
)
def test_an_eager_workflow_shares_one_budget(app, shape, send):
    left = []

    def notes(self):
        left.append(sleeps(self, 0.05))

    task = define(app, notes)
    send(shape(task.si(), task.si())).get()
    assert 50 < left[1] < 59.91


def test_an_eager_retry_shares_the_tasks_budget(app):
    left = []

    def retries(self):
        left.append(bt.remaining())
        bt.sleep(0.02)
        if not self.request.retries:
            raise self.retry()

    define(app, retries, budget=60).delay().get()
    assert left[1] < left[0] - 0.015


def test_a_swallowed_stop_and_a_clamped_timeout_still_time_out(app):
    def swallows(self):
        try:
            bt.sleep(60)
        except bt.Stopped:
            return "fine"

    def clamps(self):
        time.sleep(bt.clamp(60))
        raise TimeoutError

    for run in (swallows, clamps):
        with pytest.raises(bt.DeadlineExceeded):
            define(app, run, budget=0.02)()


def test_an_eager_task_with_less_time_than_it_needs_does_not_start(app):
    with pytest.raises(bt.DeadlineExceeded, match="needs 30 s"):
        define(app, sleeps, needs=30).apply(budget=10).get()


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_base_class_that_calls_run_directly_works_in_either_order(app, ours_first):
    class Wrapping(Task):
        def __call__(self, *args, **kwargs):
            return "wrapped", self.run(*args, **kwargs)

    both = type("Both", (bt.BudgetedTask, Wrapping)[:: 1 if ours_first else -1], {})
    wrapped, left = define(app, sleeps, base=both, budget=60).delay(0).get()
    assert (wrapped, round(left)) == ("wrapped", 60)


def test_an_eager_link_shares_the_budget_and_an_error_callback_inherits_nothing(app):
    left = []

    def notes(self, *_):
        left.append(sleeps(self, 0))

    task, noting = define(app, sleeps), define(app, notes)
    task.apply_async([0], budget=60, link=noting.si())
    with bt.budget(0.05):
        task.apply_async(link_error=noting.si())
        assert bt.remaining() == 0
    noting.apply_async(deadline=datetime(2020, 1, 1, tzinfo=UTC), link_error=noting.si())
    assert 50 < left[0] <= 60.001
    assert left[1:] == [math.inf] * 2


def test_a_task_keeps_its_name_and_grace_under_a_workflows_budget(app):
    left = []

    def cleans(self):
        try:
            bt.sleep(60)
        finally:
            with bt.shield():
                left.append(bt.remaining())

    task = define(app, cleans, grace=60)
    with pytest.raises(bt.DeadlineExceeded, match="cleans ran out of the shared deadline"):
        (task.si() | task.si()).apply_async(budget=0.2).get()
    assert left[0] > 50


def test_eager_chunks_share_a_budget(app):
    [[left]] = define(app, sleeps).chunks([(0,)], 1).apply_async(budget=60).get()
    assert 50 < left <= 60.001
