import contextlib
import threading

import pytest

import budgeted_tasks as bt
from budgeted_tasks._scopes import clock, scope, watchdog
from budgeted_tasks.clients._http.exchange import Exchange
from tests.clients.http.libraries import LIBRARIES
from tests.clients.http.servers import Server, make_certificate


# httpx2 shares all its code with httpx, so most of its runs can wait for CI.
@pytest.fixture(
    params=[*LIBRARIES[:2], pytest.param(LIBRARIES[2], marks=pytest.mark.slow)],
    ids=lambda library: library.name,
)
def library(request):
    return request.param


@pytest.fixture
def client(library):
    with library.client() as client:
        yield client


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def secure_server(certificate):
    with Server(certificate) as server:
        yield server


@pytest.fixture
def run():
    """The test runs in a budget that has no deadline."""
    with bt.budget():
        yield scope.current.get().run


@pytest.fixture
def stalled_in(monkeypatch):
    """`with stalled_in(phase, act)` acts once a request has been in that phase for a moment.

    By default it moves the clock on by an hour, so that a limit passes in the phase under test
    however slow the machine is.
    """

    def an_hour_passes():
        before = clock.now
        monkeypatch.setattr(clock, "now", lambda: before() + 3600)
        watchdog.ring_due()

    @contextlib.contextmanager
    def stalled_in(phase, act=an_hour_passes):
        timer, enter = threading.Timer(0.03, act), Exchange.enter

        def spy(exchange, entered):
            enter(exchange, entered)
            if entered == phase and timer.ident is None:
                timer.start()

        with monkeypatch.context() as patch:
            patch.setattr(Exchange, "enter", spy)
            try:
                yield
            finally:
                if timer.ident:
                    timer.join()

    return stalled_in
