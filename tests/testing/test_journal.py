"""What the ledger hands from one run of a task id to the next."""

import contextlib

import pytest

import budgeted_tasks as bt
from tests.testing.tasks import CUSTOMERS, customers, plain, task, world


@task(resumable=True, bind=True)
def mail(self, letters, chained=False):
    letter = bt.step("letter", lambda: letters[0])
    for customer in customers():
        world[letter].append(customer)
    if letters[1:]:
        rest = mail.si(letters[1:])
        return self.replace(plain.s(1) | rest if chained else rest)


@task(resumable=True)
def doubtful():
    """Leaves 150 effects in doubt; when resumed, settles those that the status listed."""
    for key in range(150):
        if not world["listed"] or str(key) in world["listed"]:
            with contextlib.suppress(ZeroDivisionError):
                bt.effect(key, lambda token: 1 / 0, verify=lambda token: "found")


@pytest.mark.parametrize("chained", [False, True])
def test_a_replacement_skips_nothing_for_its_senders_progress(budget_kit, chained):
    mail.delay(["a", "b"], chained)
    budget_kit.run()
    assert world["a"] == world["b"] == CUSTOMERS


def test_a_new_send_under_an_old_id_skips_nothing(budget_kit):
    mail.apply_async([["a"]], task_id="nightly")
    budget_kit.run(cancel_at=4)
    mail.apply_async([["b"]], task_id="nightly")
    budget_kit.run()
    assert (world["a"], world["b"]) == ([1], CUSTOMERS)


def test_doubts_beyond_those_that_a_status_lists_still_need_review(budget_kit):
    result = doubtful.delay()
    budget_kit.run()
    world["listed"] = bt.status(result.id).uncertain
    bt.resume(result.id)
    budget_kit.run()
    status = bt.status(result.id)
    assert (status.state, len(status.uncertain)) == ("needs_review", 150 - len(world["listed"]))


@task(resumable=True)
def forgetful():
    for _ in bt.iterate("rows", lambda after: range(1, 11), key=int):
        pass


def test_a_source_that_ignores_its_cursor_is_found_out(budget_kit):
    id = forgetful.delay().id
    budget_kit.run(cancel_at=6)
    bt.resume(id)
    budget_kit.run()
    assert bt.status(id).error == "ValueError"


def test_a_do_that_takes_no_token_is_refused_before_any_intent():
    with pytest.raises(TypeError, match="idempotency token"):
        bt.effect("key", lambda: 1)


def test_an_async_do_is_refused_before_any_intent():
    async def do(token):
        pass

    with pytest.raises(TypeError, match="non-async"):
        bt.effect("key", do)
