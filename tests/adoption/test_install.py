"""What `install` does to an app and its task classes. None of it needs a server."""

import abc
import pickle

import pytest
from celery import Celery, Task, shared_task
from celery.app.amqp import AMQP

import budgeted_tasks as bt


@pytest.fixture
def app():
    with Celery(set_as_current=False, broker="memory://", fixups=[]) as app:
        yield app


def remaining():
    return bt.remaining()


def is_budgeted(task):
    return task.app.tasks[task.name].apply().get() <= 60


def test_install_reads_no_settings_and_finalizes_nothing(app):
    app.config_from_object("a.module.that.is.not.there.yet")
    bt.install(app, all_tasks=True)
    assert not app.configured
    assert not app.finalized


@pytest.mark.parametrize("when", ["before", "after", "after finalizing"])
def test_all_tasks_reaches_tasks_whenever_they_are_defined(app, when):
    if when == "before":
        bt.install(app, all_tasks=True)
    task = app.task(remaining, shared=False, budget=60)
    if when == "after finalizing":
        app.finalize()
    bt.install(app, all_tasks=True)
    assert is_budgeted(task)
    assert (task.name, task.__name__) == (f"{__name__}.remaining", "remaining")


def test_all_tasks_reaches_a_class_that_is_put_straight_in_the_registry(app):
    class Base(Task, abc.ABC):
        budget = 60

    class Mine(Base):
        name = "mine"
        run = staticmethod(remaining)

    bt.install(app, all_tasks=True)
    app.finalize()
    Mine.bind(app)
    app.tasks.register(Mine)
    assert isinstance(app.tasks["mine"], Mine)
    assert is_budgeted(app.tasks["mine"])
    assert not issubclass(Mine, bt.BudgetedTask)


def test_all_tasks_leaves_celerys_own_and_other_strategies_alone(app):
    bt.install(app, all_tasks=True)
    batched = app.task(remaining, shared=False, Strategy="batches:strategy")
    for name in ("celery.chord_unlock", "celery.accumulate", batched.name):
        assert not isinstance(app.tasks[name], bt.BudgetedTask)


def test_annotations_give_every_task_a_budget(app):
    bt.install(app, all_tasks=True)
    app.conf.task_annotations = {"*": {"budget": "1m"}}
    assert is_budgeted(app.task(remaining, shared=False))


def test_a_users_own_attributes_survive(app):
    class Mine(Task):
        limits = "mine"

    bt.install(app, all_tasks=True)
    task = app.task(remaining, shared=False, base=Mine, budget=60)
    assert is_budgeted(task)
    assert task.limits == "mine"


@pytest.mark.parametrize("way", ["task_cls", "app.Task"])
def test_our_base_class_keeps_the_apps_own(way):
    class Own(Task):
        acks_late = True

        def __call__(self):
            return "own", self.run()

    app = Celery(set_as_current=False, fixups=[], task_cls=Own if way == "task_cls" else None)
    bt.install(app)
    if way == "app.Task":
        app.Task = type("ContextTask", (Own, app.Task), {})
    task = app.task(remaining, shared=False, base=bt.BudgetedTask, budget=60)
    word, left = task()
    assert (word, left <= 60, task.acks_late) == ("own", True, True)


@shared_task(name="adoption.shared")
def shared():
    pass


@pytest.mark.parametrize(
    ("given", "expected"),
    [("true", True), (" YES\r\n", True), ("False", False), ("0", False), ("", False)],
)
def test_all_tasks_may_be_a_string_and_holds_for_its_own_app_only(app, given, expected):
    bt.install(app, all_tasks=given)
    assert isinstance(app.tasks[shared.name], bt.BudgetedTask) == expected
    other = Celery(set_as_current=False, fixups=[])
    assert not isinstance(other.tasks[shared.name], bt.BudgetedTask)


def test_bad_arguments_are_refused(app):
    with pytest.raises(ValueError, match="all_tasks must be true or false; got 'some'"):
        bt.install(app, all_tasks="some")
    with pytest.raises(TypeError, match="install takes your Celery app"):
        bt.install("shop.celery")


class OwnAMQP(AMQP):
    pass


def test_a_pickled_app_is_installed_too_and_keeps_its_own_parts():
    app = Celery(set_as_current=False, fixups=[], amqp=OwnAMQP)
    bt.install(app, all_tasks=True)
    for _ in range(2):
        app = pickle.loads(pickle.dumps(app))
    assert isinstance(app.tasks[shared.name], bt.BudgetedTask)
    assert isinstance(app.amqp, OwnAMQP)
    assert len(app.fixups) == 1
