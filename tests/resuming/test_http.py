"""HTTP writes inside an effect."""

import contextlib
import os
import signal
from importlib import import_module

import pytest
from celery import Celery

import budgeted_tasks as bt
from tests.clients.http import servers
from tests.harness import wait_until
from tests.resuming.tasks import post


@pytest.fixture(params=["requests", "httpx"])
def library(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture
def server():
    with servers.Server() as server:
        yield server


@pytest.fixture
def refusing():
    with servers.refusing() as url:
        yield url


@pytest.mark.parametrize("rejects", [False, True])
def test_a_write_with_no_reply_leaves_the_effect_in_doubt(stack, server, library, rejects):
    result = post.delay(library, [f"POST http://{server.host}/hang_up"], rejects=rejects)
    assert stack.reaches(result, "failed").uncertain == ("order-1",)
    with pytest.raises(bt.NeedsReview):
        bt.resume(result.id).get(timeout=30)
    bt.resolve(result.id, "order-1", "seen")
    assert (bt.status(result.id).uncertain, len(server.seen)) == ((), 1)


def test_a_write_that_was_never_sent_leaves_no_doubt(stack, refusing, library):
    result = post.delay(library, [f"POST {refusing}"])
    assert stack.reaches(result, "failed").uncertain == ()
    assert bt.resume(result.id).get(timeout=30) == "sent"


def test_an_unsent_request_does_not_clear_what_came_before_it(stack, server, refusing, library):
    for requests in ([f"POST http://{server.host}/ok", f"POST {refusing}"], [f"GET {refusing}"]):
        assert stack.reaches(post.delay(library, requests), "failed").uncertain == ("order-1",)


def test_a_write_that_verify_has_settled_is_no_longer_uncertain(stack, server, library):
    result = post.delay(library, [f"POST http://{server.host}/hang_up"], "found")
    assert result.get(timeout=30) == "ch_found"
    assert stack.settled(result).uncertain == ()


def test_a_write_cut_off_by_a_kill_is_no_longer_uncertain_after_review(stack, server):
    result = post.delay("requests", [f"POST http://{server.host}/first_byte"])
    wait_until(lambda: server.seen and bt.status(result.id).last_safe_point_at)
    assert bt.status(result.id).uncertain == ("order-1",)
    os.kill(stack.saw(result, "do")["pid"], signal.SIGKILL)
    assert stack.reaches(result, "needs_review").uncertain == ("order-1",)
    bt.resolve(result.id, "order-1", bt.ABSENT)
    assert bt.status(result.id).uncertain == ()


@pytest.fixture
def client(library):
    module = import_module(f"budgeted_tasks.clients.{library}")
    with module.Session() if library == "requests" else module.Client() as client:
        yield client


@pytest.fixture
def in_a_task():
    app = Celery(set_as_current=False)
    bt.install(app)

    @app.task(base=bt.BudgetedTask, resumable=True, shared=False)
    def call(work):
        work()

    return call


def test_a_write_that_was_accepted_is_not_rejected_by_a_timeout_in_its_body(
    server, client, in_a_task
):
    def charge(token):
        client.post(f"{server.url}/silent_body", timeout=0.5)

    def twice():
        for _ in "ab":
            with contextlib.suppress(Exception):
                bt.effect("k", charge, rejected=Exception)

    with pytest.raises(bt.NeedsReview):
        in_a_task(twice)
    assert len(server.seen) == 1


def test_an_answer_that_refuses_a_write_is_a_rejection(server, client, in_a_task):
    def charge(token):
        client.post(f"{server.url}/status?code=402").raise_for_status()

    def twice():
        for _ in "ab":
            with contextlib.suppress(Exception):
                bt.effect("k", charge, rejected=Exception)

    in_a_task(twice)
    assert len(server.seen) == 2


def test_a_repeat_under_the_same_key_that_gets_no_reply_is_in_doubt_too(server, client, in_a_task):
    def charge(token):
        with contextlib.suppress(Exception):
            client.post(f"{server.url}/hang_up", headers={"Idempotency-Key": token})
        raise LookupError("An SDK's own error, with no trace")

    def twice():
        for _ in "ab":
            with pytest.raises(LookupError):
                bt.effect("k", charge, verify=lambda token: bt.ABSENT, rejected=LookupError)

    with pytest.raises(bt.NeedsReview):
        in_a_task(twice)
