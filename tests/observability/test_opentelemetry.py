import pytest

import budgeted_tasks as bt
from tests.harness import wait_until
from tests.observability.tasks import forced, job, step, timed


def outcomes(stack, result, count=1):
    """The spans that carry a task's outcome."""

    def found():
        spans = [
            span
            for span in stack.written("spans")
            if span["attributes"].get("messaging.message.id") == result.id
            and "budget.state" in span["attributes"]
        ]
        return spans if len(spans) >= count else None

    stack.ending(result)
    return wait_until(found)


def stages(stack, parent):
    return [
        (span["name"], span["attributes"]["budget.stage.state"], span["status"]["status_code"])
        for span in stack.written("spans")
        if span["parent_id"] == parent["context"]["span_id"]
    ]


@pytest.mark.parametrize(
    ("task", "how", "state", "stage", "status"),
    [
        (job, "return", "completed", "completed", "UNSET"),
        (job, "fail", "failed", "failed", "ERROR"),
        (timed, "hold", "timed_out", "timed_out", "ERROR"),
    ],
    ids=["completed", "failed", "timed out"],
)
def test_stages_are_spans_and_the_outcome_is_an_attribute(
    observed, task, how, state, stage, status
):
    [span] = outcomes(observed, task.delay(how))
    assert span["name"] == f"run/{task.name}"
    assert (span["attributes"]["budget.state"], span["status"]["status_code"]) == (state, status)
    assert stages(observed, span) == [
        ("stage/prepare", "completed", "UNSET"),
        ("stage/work", stage, status),
    ]


def test_a_cancel_is_no_error(observed):
    result = job.delay("hold")
    observed.saw(result, "holding")
    bt.cancel(result.id, reason="wrong file")
    [span] = outcomes(observed, result)
    expected = {"budget.state": "cancelled", "budget.reason": "wrong file", "budget.stage": "work"}
    assert span["attributes"].items() >= expected.items()
    assert (span["name"], span["status"]["status_code"]) == (f"run/{job.name}", "UNSET")
    assert stages(observed, span)[-1] == ("stage/work", "stopped", "UNSET")


def test_a_result_that_cannot_be_stored_is_no_success(observed):
    [span] = outcomes(observed, job.delay("unstorable"))
    assert span["attributes"]["budget.state"] == "failed"


def test_only_the_last_attempt_has_a_final_state(observed):
    spans = outcomes(observed, step.delay(retries=1), count=2)
    assert [span["attributes"]["budget.state"] for span in spans] == ["queued", "completed"]


def test_an_ending_with_no_span_of_its_own_is_given_one(observed):
    for result in (job.apply_async(["return"], budget=0), forced.delay("stubborn")):
        [span] = outcomes(observed, result)
        assert span["name"].startswith("end/observed.")
        assert span["attributes"]["budget.state"] == "timed_out"
