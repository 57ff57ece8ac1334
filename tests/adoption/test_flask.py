"""Flask's base class, `all_tasks=True`, settings from the environment, and Celery's beat."""

import pytest

import budgeted_tasks as bt
from tests.adoption import projects
from tests.harness import Stack

APP = "tests.adoption.flask_site"
ENV = {
    "FLASK_BUDGET_ALL_TASKS": "True",
    "FLASK_LIMIT": "2 minutes",
    "FLASK_CELERY__budget_grace": "3",
    "FLASK_CELERY__budget_lease": "2.5s\r",
    "FLASK_CELERY__budget_retention": " 1H30M ",
    "FLASK_CELERY__budget_on_outage": "RUN\n",
}


@pytest.fixture(scope="module")
def site():
    with Stack("tests.harness") as stack:
        projects.worker(stack, APP, env=ENV).ready()
        yield stack


def cancelled(stack, name):
    result = stack.app.send_task(name)
    stack.saw(result, "holding")
    assert bt.cancel(result.id, wait=30, app=stack.app).state == "cancelled"
    with pytest.raises(bt.Cancelled):
        result.get(timeout=30)
    stack.settled(result)
    return result


@pytest.mark.parametrize("name", ["decorated", "based", "shared", "class_based"])
def test_a_task_keeps_flasks_context_and_can_be_cancelled(site, name):
    assert site.saw(cancelled(site, f"site.{name}"), "started")["site"] == "flask_site"


def test_a_task_keeps_its_own_base_class(site):
    result = cancelled(site, "site.own")
    assert site.saw(result, "started")["site"] is False
    assert site.saw(result, "after_return")["status"] == "REVOKED"


def test_settings_and_options_may_be_strings_from_the_environment(site):
    found = site.app.send_task("site.limited").get(timeout=30)
    assert 90 < found["remaining"] <= 120
    expected = {"grace": 3, "lease": 2.5, "retention": 5400, "run_on_outage": True}
    assert found.items() >= expected.items()


def test_beat_gives_each_run_its_budget_and_labels(site):
    beat = projects.beat(site, APP, "-s", site.folder / "schedule", env=ENV)
    try:
        site.saw("beat", "tick", times=2, timeout=60)
    finally:
        beat.kill()
    ticks = site.notes("beat")[:2]
    first, second = (site.reaches(tick["task"], "completed") for tick in ticks)
    assert all(20 < tick["remaining"] <= 50 for tick in ticks)
    assert first.labels == second.labels == {"from": "beat"}
    assert first.deadline != second.deadline


@pytest.mark.slow
def test_spawned_pool_children_have_the_library_too(new_stack):
    stack = new_stack("tests.harness", worker_pool_start_method="spawn")
    stack.connect(imports=[APP])
    projects.worker(stack, APP, env=ENV).ready()
    assert stack.saw(cancelled(stack, "site.shared"), "started")["site"] == "flask_site"
