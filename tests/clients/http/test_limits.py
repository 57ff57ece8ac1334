"""The limit is on the whole call, whichever phase it stalls in."""

import socket
import threading
from urllib.parse import urlsplit

import pytest

import budgeted_tasks as bt
from budgeted_tasks._scopes import scope
from tests.clients.http.servers import PHASES, Server, refusing, stalling

HINTS = dict.fromkeys(["dns", "connect", "tls"], "host can be reached") | {
    "first_byte": "server's handler",
    "headers": "server's handler",
    "body": "slow body",
}


@pytest.mark.parametrize("phase", PHASES)
def test_the_deadline_ends_a_call_and_names_the_phase(client, server, stalled_in, phase):
    with (
        stalling(phase, server) as url,
        stalled_in(phase),
        pytest.raises(bt.DeadlineExceeded, match=HINTS[phase]) as caught,
        bt.budget("10m"),
    ):
        client.get(url)
    stopped = caught.value.__cause__
    assert stopped.cause == "deadline"
    assert (stopped.trace.phase, stopped.trace.timed_out) == (phase, "budget")
    assert stopped.trace.sent is (phase not in ("dns", "connect", "tls"))


@pytest.mark.parametrize("phase", PHASES)
def test_a_cancel_wakes_a_call_that_has_no_deadline(client, server, run, stalled_in, phase):
    with (
        stalling(phase, server) as url,
        stalled_in(phase, lambda: run.request_stop("cancel", "wrong file")),
        pytest.raises(bt.Stopped) as caught,
    ):
        client.get(url)
    assert (caught.value.cause, caught.value.reason) == ("cancel", "wrong file")
    assert (caught.value.trace.phase, caught.value.trace.timed_out) == (phase, None)
    assert run.failed_call["phase"] == phase


@pytest.mark.parametrize("phase", PHASES)
def test_a_total_limit_raises_the_librarys_timeout(library, client, server, stalled_in, phase):
    with (
        stalling(phase, server) as url,
        stalled_in(phase),
        pytest.raises(library.Timeout, match=f"600 s total limit.*{HINTS[phase]}") as caught,
    ):
        client.get(url, **library.total("10m"))
    assert isinstance(caught.value, library.ConnectTimeout) is not caught.value.trace.sent


@pytest.mark.parametrize("kind", ["ours", "alone"])
def test_a_dripping_response_ends_at_the_deadline_on_the_real_clock(library, server, kind):
    with library.client(kind=kind) as client, pytest.raises(bt.DeadlineExceeded), bt.budget(0.1):
        client.get(f"{server.url}/body", timeout=30)


@pytest.mark.parametrize("kind", ["ours", "alone"])
def test_a_clients_total_applies_to_each_call(library, server, kind):
    with library.client(kind=kind, total=" 100ms ") as client, pytest.raises(library.Timeout):
        client.get(f"{server.url}/body")


def test_a_call_can_have_a_longer_total_than_its_client(library, server):
    with library.client(total=0.001) as client:
        assert client.get(f"{server.url}/ok?after=0.02", **library.total(60)).text == "ok"


@pytest.mark.parametrize(
    ("phase", "limit"),
    [("dns", "connect"), ("connect", "connect"), ("tls", "connect"), ("first_byte", "read")],
)
def test_connect_and_read_limits_stay_separate(library, client, server, phase, limit):
    limits = {"connect": 60, "read": 60, limit: 0.05}
    with stalling(phase, server) as url, bt.budget(600), pytest.raises(library.Timeout) as caught:
        client.get(url, timeout=library.timeout(**limits))
    assert (caught.value.trace.phase, caught.value.trace.timed_out) == (phase, limit)
    assert f"0.05 s {limit} limit" in str(caught.value)
    assert limits.items() <= caught.value.trace.limits.items()


def test_a_silent_body_is_a_timeout(library, client, server, run):
    with pytest.raises(library.Timeout, match="slow body") as caught:
        client.get(f"{server.url}/silent_body", timeout=library.timeout(60, 0.3))
    assert (caught.value.trace.status, caught.value.trace.timed_out) == (200, "read")


def test_no_call_waits_for_ever_in_a_budget(library, client, server, run, monkeypatch):
    assert client.get(f"{server.url}/ok").trace.limits["read"] == 300
    defaults = "budgeted_tasks.clients._http.exchange.DEFAULT_LIMITS"
    monkeypatch.setattr(defaults, {"pool": 60, "connect": 60, "write": 60, "read": 0.05})
    with pytest.raises(library.Timeout):
        client.get(f"{server.url}/first_byte")


def test_a_deadline_takes_the_place_of_the_default_limits(client, server):
    with bt.budget("1h"):
        assert list(client.get(f"{server.url}/ok").trace.limits) == ["budget"]


@pytest.mark.parametrize("path", ["body", "chunks", "sized"])
def test_a_streamed_body_that_is_cut_off_never_passes_for_whole(library, client, server, run, path):
    with library.stream(client, f"{server.url}/{path}") as (response, chunks):
        assert next(chunks).startswith(b"x")
        threading.Timer(0.01, run.request_stop, ["cancel"]).start()
        with pytest.raises(bt.Stopped) as caught:
            list(chunks)
    assert caught.value.trace is response.trace
    assert (response.trace.status, response.trace.error) == (200, "Stopped")


def test_an_upload_that_the_server_does_not_read_is_woken(library, client, server, run, stalled_in):
    with stalled_in("send", lambda: run.request_stop("cancel")), pytest.raises(bt.Stopped) as stop:
        client.post(f"{server.url}/deaf", **library.body(bytes(20_000_000)))
    assert stop.value.trace.phase == "send"


def test_redirects_share_one_total(library, client, server):
    with pytest.raises(library.Timeout) as caught:
        client.get(f"{server.url}/hops?left=15", **library.total(0.15))
    assert caught.value.trace.timed_out == "total"


def test_several_stalled_addresses_share_one_total(library, client, server, monkeypatch):
    with stalling("connect", server) as url:
        stalled = socket.getaddrinfo("127.0.0.1", urlsplit(url).port, type=socket.SOCK_STREAM)
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: stalled * 1000)
        with pytest.raises(library.ConnectTimeout) as caught:
            client.get("http://many.test/", timeout=0.05, **library.total(0.12))
    assert caught.value.trace.timed_out == "total"


def test_the_next_address_is_tried_after_one_that_stalls(library, client, server, run, monkeypatch):
    with stalling("connect", server) as url:
        ports = urlsplit(url).port, server.server_port
        found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", p)) for p in ports]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
        trace = client.get("http://two.test/ok", timeout=library.timeout(0.3, 60)).trace
    assert (trace.status, trace.timed_out) == (200, None)


def test_the_back_off_between_retries_is_woken(library, run, stalled_in):
    with (
        library.client(retries=9) as client,
        refusing() as url,
        stalled_in("backoff", lambda: run.request_stop("cancel")),
        pytest.raises(bt.Stopped) as caught,
    ):
        client.post(url)
    assert caught.value.trace.safe_next == "send_again"


def test_retries_share_one_total(library):
    with library.client(retries=9) as client, refusing() as url:  # noqa: SIM117
        with pytest.raises(library.ConnectTimeout, match="total limit"):
            client.get(url, **library.total(0.1))


@pytest.mark.parametrize("ending", ["cancel", "total"])
def test_the_wait_for_the_pool_ends_and_the_pool_keeps_its_size(library, server, ending):
    with library.client(pool=1) as client:
        with library.stream(client, f"{server.url}/body"):
            for _ in range(2):
                with bt.budget(), pytest.raises((bt.Stopped, library.Timeout)) as caught:
                    if ending == "total":
                        client.get(f"{server.url}/ok", **library.total(0.03))
                    threading.Timer(0.03, scope.current.get().run.request_stop, ["cancel"]).start()
                    client.get(f"{server.url}/ok")
                assert (caught.value.trace.phase, caught.value.trace.sent) == ("pool", False)
        assert client.get(f"{server.url}/ok", **library.total(30)).text == "ok"


def test_a_waiting_call_gets_the_connection_that_comes_free(library, server, run):
    with library.client(pool=1) as client, library.stream(client, f"{server.url}/body") as held:
        threading.Timer(0.03, held[0].close).start()
        assert client.get(f"{server.url}/ok").text == "ok"


@pytest.mark.parametrize("proxy_speaks", ["http", "https"])
@pytest.mark.parametrize("phase", ["proxy", "first_byte", "body"])
def test_the_limit_holds_through_a_tunnel(
    library, secure_server, certificate, stalled_in, phase, proxy_speaks
):
    url = "https://stalls.test/" if phase == "proxy" else f"{secure_server.url}/{phase}"
    with (
        Server(certificate if proxy_speaks == "https" else None) as proxy,
        library.client(proxy=proxy.url, verify=certificate) as client,
        stalled_in(phase),
        pytest.raises(library.Timeout) as caught,
    ):
        client.post(url, **library.total(600))
    assert (caught.value.trace.phase, caught.value.trace.sent) == (phase, phase != "proxy")


def test_a_stalled_handshake_in_a_tunnel_costs_the_pool_no_place(
    library, server, secure_server, certificate
):
    with library.client(proxy=server.url, verify=certificate, pool=1) as client:
        with stalling("tls", server) as url, pytest.raises(library.ConnectTimeout) as caught:
            client.post(url, **library.total(0.2))
        assert not caught.value.trace.sent
        assert client.get(f"{secure_server.url}/ok", **library.total(30)).text == "ok"


def test_the_limit_holds_through_a_forwarding_proxy(library, server, stalled_in):
    with library.client(proxy=server.url) as client, stalled_in("body"):  # noqa: SIM117
        with pytest.raises(library.Timeout, match=r"GET far\.test/body"):
            client.get("http://far.test/body", **library.total(600))


def test_a_call_after_the_stop_sends_nothing_unless_shielded(client, server, run):
    run.request_stop("cancel")
    with pytest.raises(bt.Stopped) as caught:
        client.post(f"{server.url}/ok")
    assert (caught.value.trace.sent, server.seen, run.writes_sent) == (False, [], 0)
    with bt.shield():
        assert client.post(f"{server.url}/ok").text == "ok"


def test_a_stages_limit_leaves_the_client_usable(client, server, run):
    with pytest.raises(bt.DeadlineExceeded, match='stage "fetch"'), bt.stage("fetch", budget=0.05):
        client.get(f"{server.url}/gated")
    assert client.get(f"{server.url}/ok").text == "ok"


def test_replies_just_before_and_just_after_the_limit_are_whole_or_errors(client, server):
    """Also: a cut that comes too late for one call never hits the next on that connection."""
    for step in range(20):
        try:
            with bt.budget(0.006 + step * 0.0005):
                run = scope.current.get().run
                assert client.post(f"{server.url}/ok?after=0.008").text == "ok"
            assert run.uncertain == []
        except bt.DeadlineExceeded as error:
            trace = error.__cause__.trace
            assert bool(run.uncertain) is (trace.sent and trace.status is None)
        assert client.post(f"{server.url}/ok").text == "ok"


@pytest.mark.parametrize("total", [-1, "soon", float("nan")])
def test_a_bad_total_is_refused_by_name(library, client, server, total):
    with pytest.raises(ValueError, match="total must be a duration"):
        library.client(total=total)
    with pytest.raises(ValueError, match="total must be a duration"):
        client.get(server.url, **library.total(total))
