import uuid

import pytest
from celery import chord

import budgeted_tasks as bt
from tests.observability.tasks import forced, job, launch, optional, step, timed


def errors(stack, result):
    """The types of the exceptions that Sentry was sent for a task."""
    stack.ending(result)
    events = [event for event in stack.written("sentry") if result.id in str(event.get("tags"))]
    return [event["exception"]["values"][-1]["type"] for event in events]


ENDINGS = {
    "at a safe point": (lambda: timed.delay("hold"), "DeadlineExceeded"),
    "killed by the ladder": (lambda: forced.delay("stubborn"), "DeadlineExceeded"),
    "refused at its start": (lambda: job.apply_async(["return"], budget=0), "DeadlineExceeded"),
    "in a backlog": (
        lambda: job.apply_async(
            ["return"], budget=0.1, queue=f"{job.app.conf.task_default_queue}-idle"
        ),
        "DeadlineExceeded",
    ),
    "with a fallback": (
        lambda: chord([optional.s("hold"), job.s("return")], step.s()).delay().parent[0],
        "DeadlineExceeded",
    ),
    "its own hard limit": (
        lambda: job.apply_async(["stubborn"], time_limit=0.3),
        "TimeLimitExceeded",
    ),
    "failed": (lambda: job.delay("fail"), "KeyError"),
    "unknown": (lambda: job.delay("die"), "OutcomeUnknown"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_sentry_sees_a_bad_ending_once(observed, ending):
    send, error = ENDINGS[ending]
    assert errors(observed, send()) == [error]


@pytest.mark.parametrize("how", ["hold", "stubborn", "queued"])
def test_sentry_sees_no_cancel(observed, how):
    before = observed.written("sentry")
    result = job.apply_async([how], queue=observed.idle_queue if how == "queued" else None)
    if how != "queued":
        observed.reaches(result, "running")
    assert bt.cancel(result.id, force=True, wait=30).state == "cancelled"
    observed.ending(result)
    assert observed.written("sentry") == before


@pytest.mark.slow
def test_a_sentry_that_also_reads_the_log_gets_no_second_event(new_observed):
    new_observed.worker(env={"TEST_SENTRY_READS_LOGS": "1"})
    for ending in ("at a safe point", "in a backlog", "unknown"):
        send, error = ENDINGS[ending]
        assert errors(new_observed, send()) == [error]
    loggers = [event.get("logger", "") for event in new_observed.written("sentry")]
    assert not [name for name in loggers if name.startswith("budgeted_tasks")]


@pytest.mark.parametrize("given", [{"budget": "10m"}, {"headers": {"budget": "10m"}}], ids=str)
def test_the_deadline_survives_chains_and_retries_under_sentry_and_opentelemetry(observed, given):
    ids = [str(uuid.uuid4()) for _ in range(3)]
    with bt.budget("20m"):
        launch.delay(ids, **given)
    observed.reaches(ids[-1], "completed")
    runs = [run for id in ids for run in observed.notes(id, "ran")]
    assert len(runs) == 5
    assert len({run["header"]["deadline"] for run in runs}) == 1
    assert all(500 < run["remaining"] < 600 for run in runs)
