"""The recipe in docs/services.md, run as it stands against a real gRPC server."""

import queue
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

import budgeted_tasks as bt
from budgeted_tasks._scopes import scope


@pytest.fixture(scope="module")
def recipe():
    page = (Path(__file__).parents[2] / "docs" / "services.md").read_text()
    namespace = {"__name__": "recipe"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    return namespace


@pytest.fixture
def service(recipe):
    class Service:
        endings = queue.Queue()
        entered, over = threading.Event(), threading.Event()

        @recipe["budgeted"]
        def work(self, request, context):
            self.entered.set()
            try:
                while request == b"stall" and not self.over.is_set():
                    bt.sleep(0.01)
            except bt.Stopped as stopped:
                self.endings.put(stopped.cause)
                raise
            return str(bt.remaining()).encode()

    service = Service()
    handlers = {"Work": grpc.unary_unary_rpc_method_handler(service.work)}
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler("Test", handlers)])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            grpc.channel_ready_future(channel).result(30)
            service.method = channel.unary_unary("/Test/Work")
            yield service
        service.over.set()
        server.stop(None).wait()


def test_the_server_gets_the_callers_time_left(recipe, service):
    with bt.budget(20):
        assert 0 < float(recipe["call"](service.method, b"")) < 20.5  # gRPC rounds it up.


def test_a_call_with_no_deadline_gets_the_servers_limit(recipe, service):
    assert 20 < float(recipe["call"](service.method, b"")) <= 30


def test_both_sides_stop_at_the_deadline(recipe, service):
    with pytest.raises(bt.DeadlineExceeded), bt.budget(0.5):
        recipe["call"](service.method, b"stall")
    assert service.endings.get(timeout=20) == "deadline"


def test_a_cancel_wakes_the_caller(recipe, service):
    with bt.budget(), pytest.raises(bt.Stopped, match="cancel"):
        run = scope.current.get().run
        threading.Thread(
            target=lambda: service.entered.wait(30) and run.request_stop("cancel")
        ).start()
        recipe["call"](service.method, b"stall")


def test_the_servers_own_limit_is_grpcs_own_error(recipe, service, monkeypatch):
    monkeypatch.setitem(recipe, "LONGEST", 0.02)
    with bt.budget(60), pytest.raises(grpc.RpcError) as caught:
        recipe["call"](service.method, b"stall")
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
