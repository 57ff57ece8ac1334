"""HTTP calls from tasks on a real worker, as far as a second service."""

import asyncio
import os
import queue
import signal
import time

import flask
import pytest

import budgeted_tasks as bt
from budgeted_tasks import web
from budgeted_tasks.clients.httpx import Client
from tests.clients.http.servers import Server
from tests.harness import Stack
from tests.web.servers import serve_asgi, serve_wsgi
from tests.web.tasks import call


@pytest.fixture(scope="module")
def own_stack():
    with Stack("tests.web.tasks") as stack:
        stack.worker()
        yield stack


@pytest.fixture
def stack(own_stack):
    return own_stack.current()


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.mark.parametrize("library", ["requests", "httpx"])
def test_a_cancel_wakes_a_write_with_no_deadline_and_leaves_it_in_doubt(stack, server, library):
    result = call.delay(library, "POST", f"{server.url}/first_byte?token=SECRET")
    assert server.arrived.wait(30)
    bt.cancel(result.id)
    status = stack.reaches(result, "cancelled")
    assert not status.forced
    assert list(status.uncertain) == [f"POST {server.host}/first_byte"]
    assert status.failed_call["safe_next"] == "unknown"
    assert "SECRET" not in repr(status)


def test_a_dripping_response_ends_the_task_at_its_deadline(stack, server):
    result = call.apply_async(("requests", "GET", f"{server.url}/body"), budget=1.5)
    status = stack.reaches(result, "timed_out")
    assert (status.forced, list(status.uncertain)) == (False, [])
    assert (status.failed_call["phase"], status.failed_call["timed_out"]) == ("body", "budget")
    with pytest.raises(bt.DeadlineExceeded, match="slow body"):
        result.get(timeout=30)


def test_a_write_in_doubt_does_not_change_the_state(stack, server):
    result = call.delay("httpx", "POST", f"{server.url}/hang_up", forgive=True)
    assert list(stack.reaches(result, "completed").uncertain) == [f"POST {server.host}/hang_up"]


def test_an_answered_write_leaves_no_doubt(stack, server):
    status = stack.reaches(call.delay("requests", "POST", f"{server.url}/ok"), "completed")
    assert (list(status.uncertain), status.failed_call) == ([], None)


def test_b_stops_when_the_deadline_of_the_task_that_called_a_passes(stack):
    stops = queue.Queue()

    async def service_b(scope, receive, send):
        try:
            await asyncio.sleep(600)
        finally:
            stops.put(time.time())

    service_a = flask.Flask("a")
    service_a.wsgi_app = web.WSGIMiddleware(service_a.wsgi_app, budget="10m")
    with (
        serve_asgi(web.ASGIMiddleware(service_b, budget="10m")) as b,
        serve_wsgi(service_a) as a,
        Client(send_budget_to=[b], timeout=None, trust_env=False) as client,
    ):
        service_a.get("/")(lambda: client.get(b).text)
        with bt.budget(1.5) as budget:
            result = call.delay("requests", "GET", a)
        assert stack.reaches(result, "timed_out").failed_call["phase"] == "first_byte"
        assert stops.get(timeout=30) > budget.deadline.timestamp() - 0.1


@pytest.mark.slow
def test_a_write_is_still_in_doubt_after_its_process_is_killed(stack, server):
    result = call.delay("requests", "POST", f"{server.url}/first_byte")
    pid = stack.saw(result, "calling")["pid"]
    assert server.arrived.wait(30)
    os.kill(pid, signal.SIGKILL)
    assert list(stack.reaches(result, "unknown").uncertain) == [f"POST {server.host}/first_byte"]
