"""Celery's soft limit raises from a signal handler, at any point in a call."""

import gc
import itertools
import queue
import sys

import psutil
import pytest

import budgeted_tasks as bt
from budgeted_tasks._scopes import scope, watchdog
from budgeted_tasks.clients._http.exchange import current_call, current_exchange


class SoftLimit(Exception):
    pass


def interrupt_at(point):
    """Raise where Python runs handlers: on entering a function, and after a call into C."""
    points = itertools.count()

    def profile(frame, event, _):
        # urllib3's pool is a queue, whose lock must not be left held.
        in_pool = frame.f_back and frame.f_back.f_code.co_filename == queue.__file__
        ours = in_pool or "/budgeted_tasks/clients/" in frame.f_code.co_filename
        if ours and event in ("call", "c_return") and next(points) == point:
            raise SoftLimit

    # Python 3.11 may collect just before it calls the hook. If the hook raises in a finaliser
    # there, Python frees it and then calls it, which crashes.
    gc.disable()
    sys.setprofile(profile)


def client_sockets(server):
    connections = psutil.Process().net_connections()
    return [c for c in connections if c.raddr and c.raddr.port == server.server_port]


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_an_exception_at_any_point_leaves_nothing_behind(library, server, stride, monkeypatch):
    # pytest would keep an exception that lands in a finaliser, and with it the frames' sockets.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    interrupted = quiet = 0
    unsent = set()
    for point in itertools.count(0, stride):
        with library.client(pool=1) as client, bt.budget(600):
            run = scope.current.get().run
            try:
                interrupt_at(point)
                client.post(f"{server.url}/ok", headers={"Point": str(point)})
                quiet += 1
            except SoftLimit as error:
                interrupted, quiet = interrupted + 1, 0
                if hasattr(error, "trace") and not error.trace.sent:
                    unsent.add(point)
            finally:
                sys.setprofile(None)
                gc.enable()
            if not run.writes_sent:
                unsent.add(point)
            assert not run.wakers, point
            assert (current_call.get(), current_exchange.get()) == (None, None), point
            live = [entry[2] for entry in watchdog._watchdog._heap if not entry[2]._spent]
            assert not [alarm for alarm in live if "_Watch" in repr(alarm._action)], point
            response = client.get(f"{server.url}/status?code=201", **library.total(5))
            assert (response.status_code, response.text) == (201, "the reason"), point
        if quiet == 5:
            break
    assert interrupted > 100 / stride
    assert unsent
    assert not unsent & {int(headers.get("Point", -1)) for headers in server.seen}
    del client, response
    gc.collect()
    assert client_sockets(server) == []
