"""HTTP/2 puts many requests on one connection, which a stop cuts as a whole."""

import contextlib
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import budgeted_tasks as bt
from tests.clients.http.libraries import LIBRARIES

pytest.importorskip("h2")
pytestmark = pytest.mark.parametrize("library", LIBRARIES[1:], ids=lambda library: library.name)


class Handler(socketserver.BaseRequestHandler):
    """Answers /ok at once, /gated when the gate opens, and nothing else."""

    def handle(self):
        from h2 import config, connection, events

        peer = connection.H2Connection(config.H2Configuration(client_side=False))
        peer.initiate_connection()
        with contextlib.suppress(OSError):
            while data := self.request.recv(65536):
                for event in peer.receive_data(data):
                    if isinstance(event, events.RequestReceived):
                        path = dict(event.headers)[b":path"]
                        if path == b"/gated":
                            self.server.arrived.set()
                            self.server.gate.wait(60)
                        if path != b"/never":
                            peer.send_headers(event.stream_id, [(":status", "204")], True)
                self.request.sendall(peer.data_to_send())


@pytest.fixture
def server():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        server.arrived, server.gate = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.gate.set()
        server.shutdown()


@pytest.fixture
def client(library, server):
    url = f"http://127.0.0.1:{server.server_address[1]}"
    options = {"http1": False, "http2": True, "timeout": 60, "trust_env": False}
    with library.ours.Client(base_url=url, **options) as client:
        yield client


def test_a_connection_that_was_cut_is_not_used_again(client):
    with pytest.raises(bt.DeadlineExceeded), bt.budget(0.05):
        client.get("/never")
    with bt.budget(60):
        first, second = client.get("/ok"), client.get("/ok")
    assert (first.http_version, second.trace.connect) == ("HTTP/2", None)


def test_one_threads_stop_neither_waits_for_nor_fails_anothers_call(client, server):
    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(client.get, "/gated")
        assert server.arrived.wait(30)
        with pytest.raises(bt.DeadlineExceeded), bt.budget(0.05):
            client.get("/never")
        assert not other.done()
        server.gate.set()
        assert other.result().status_code == 204
