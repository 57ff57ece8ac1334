"""What a call records, what it says is safe next, and whom it tells the time left."""

import json
import logging
import pickle
import threading

import pytest

import budgeted_tasks as bt
from budgeted_tasks._scopes import clock, scope
from tests.clients.http.servers import Server, refusing


def test_a_trace_has_cumulative_times_and_leaves_out_what_did_not_happen(
    library, secure_server, certificate
):
    url = f"https://localhost:{secure_server.server_port}/ok"
    with library.client(verify=certificate) as client, bt.budget(60):
        new, reused = client.get(url).trace, client.get(url).trace
    assert 0 < new.dns < new.connect < new.tls < new.first_byte < new.end
    assert (new.method, new.path, new.status, new.sent) == ("GET", "/ok", 200, True)
    assert 0 < new.limits["budget"] <= 60
    assert (reused.dns, reused.connect, reused.tls) == (None, None, None)
    assert 0 < reused.first_byte < reused.end
    assert not {"dns", "connect", "tls"} & reused.as_dict().keys()


def test_each_redirect_has_a_trace_on_the_calls_clock(client, server):
    response = client.get(f"{server.url}/redirect?to=/ok")
    first, last = response.history[0].trace, response.trace
    assert (first.status, last.status, first.tls) == (302, 200, None)
    assert first.end < last.first_byte


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_a_call_is_logged_once(client, server, caplog, method):
    with caplog.at_level(logging.INFO, "budgeted_tasks.http"):
        trace = client.request(method, f"{server.url}/ok").trace
    [record] = [record for record in caplog.records if record.name == "budgeted_tasks.http"]
    assert record.http_trace == trace.as_dict()
    assert record.getMessage().startswith(f"{method} {server.host}/ok connect=")


def test_a_stream_that_is_closed_early_ends_its_trace(library, client, server):
    with library.stream(client, f"{server.url}/chunks") as (response, chunks):
        next(chunks)
        assert response.trace.end is None
    assert response.trace.end > 0
    assert response.trace.error is None


def test_no_secret_reaches_the_trace_the_log_the_error_or_the_status(
    library, client, server, run, caplog
):
    with pytest.raises(library.Timeout) as caught:
        client.post(
            f"http://user:SECRET@{server.host}/first_byte;id=SECRET?token=SECRET#SECRET",
            headers={"Authorization": "SECRET", "Idempotency-Key": "SECRET"},
            timeout=library.timeout(60, 0.05),
            **library.body(b"SECRET"),
        )
    shown = [str(caught.value), repr(caught.value.trace), caplog.text, *run.uncertain]
    for text in [*shown, json.dumps(run.failed_call)]:
        assert "/first_byte" in text
        assert "SECRET" not in text


def test_a_trace_survives_pickling_with_its_error(library, client, server, run):
    with pytest.raises(library.Timeout) as caught:
        client.get(f"{server.url}/body", **library.total(0.05))
    assert pickle.loads(pickle.dumps(caught.value)).trace == caught.value.trace


@pytest.mark.parametrize("code", [429, 500])
def test_an_error_status_is_an_answer(client, server, run, code):
    trace = client.post(f"{server.url}/status?code={code}").trace
    assert (trace.status, trace.timed_out, trace.error) == (code, None, None)
    assert (run.uncertain, run.failed_call, run.writes_sent) == ([], None, 1)


def test_a_write_that_was_never_sent_may_be_sent_again(library, client, run):
    with refusing() as url, pytest.raises(library.ConnectError) as caught:
        client.post(url)
    assert (caught.value.trace.sent, caught.value.trace.safe_next) == (False, "send_again")
    assert (run.uncertain, run.writes_sent) == ([], 0)
    assert "never sent" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("method", "headers", "safe_next", "words"),
    [
        ("GET", {}, "retry_once", "one retry"),
        ("HEAD", {}, "retry_once", "one retry"),
        ("POST", {"idempotency-key": "7"}, "ask_status", "ask for its status"),
        ("POST", {}, "unknown", "outcome is unknown"),
        ("DELETE", {}, "unknown", "outcome is unknown"),
    ],
)
def test_a_timeout_says_what_is_safe_next(
    library, client, server, run, method, headers, safe_next, words
):
    timeout = library.timeout(60, 0.02)
    with pytest.raises(library.Timeout, match=words) as caught:
        client.request(method, f"{server.url}/first_byte", headers=headers, timeout=timeout)
    assert caught.value.trace.safe_next == run.failed_call["safe_next"] == safe_next
    writes = [] if safe_next == "retry_once" else [f"{method} {server.host}/first_byte"]
    assert (run.uncertain, run.writes_sent) == (writes, len(writes))


def test_a_write_is_in_doubt_from_before_it_is_sent_until_it_is_answered(client, server, run):
    changes = []
    run.flush = run.changed = lambda: changes.append((list(run.uncertain), len(server.seen)))
    client.post(f"{server.url}/ok")
    assert changes == [([f"POST {server.host}/ok"], 0), ([], 1)]


def test_a_write_whose_connection_drops_is_in_doubt_and_not_repeated(library, server, run):
    with library.client(retries=3) as client, pytest.raises(library.Error) as caught:
        client.put(f"{server.url}/hang_up")
    assert (caught.value.trace.safe_next, caught.value.trace.timed_out) == ("unknown", None)
    assert (len(server.seen), run.uncertain) == (1, [f"PUT {server.host}/hang_up"])


def test_only_an_answer_under_the_same_key_settles_a_write(library, client, server, run):
    url = f"{server.url}/gated"
    for headers in {"Idempotency-Key": "a"}, {"Idempotency-Key": "a"}, {}:
        with pytest.raises(library.Timeout):
            client.post(url, headers=headers, timeout=library.timeout(60, 0.02))
    server.gate.set()
    client.post(url, headers={"Idempotency-Key": "b"})
    client.post(url)
    assert len(run.uncertain) == 2
    client.post(url, headers={"Idempotency-Key": "a"})
    assert len(run.uncertain) == 1


def test_a_write_that_was_answered_before_its_body_stalled_is_not_in_doubt(
    library, client, server, run, stalled_in
):
    with stalled_in("body"), pytest.raises(library.Timeout) as caught:
        client.post(f"{server.url}/body", **library.total(600))
    assert (caught.value.trace.safe_next, run.uncertain) == ("answered", [])


def test_a_write_does_not_pass_for_unsent_when_its_redirect_fails(library, client, server, run):
    with refusing() as url, pytest.raises(library.ConnectError) as caught:
        client.post(f"{server.url}/redirect?code=303&to={url}")
    assert (caught.value.trace.sent, caught.value.trace.safe_next) == (True, "answered")


def test_threads_share_a_client_and_only_the_cancelled_one_stops(client, server, run):
    answers = []

    def other_task():
        with bt.budget(60):
            answers.append(client.get(f"{server.url}/gated").text)

    thread = threading.Thread(target=other_task)
    thread.start()
    assert server.arrived.wait(30)
    threading.Timer(0.02, run.request_stop, ["cancel"]).start()
    with pytest.raises(bt.Stopped):
        client.get(f"{server.url}/gated")
    server.gate.set()
    thread.join()
    assert answers == ["ok"]


def told(server):
    return [headers.get("Budget-Ms") for headers in server.seen]


@pytest.mark.parametrize("kind", ["ours", "alone"])
def test_only_named_hosts_are_told_the_time_left_even_after_a_redirect(library, server, kind):
    with (
        Server() as other,
        library.client(kind=kind, send_budget_to=[server.host]) as client,
        bt.budget(60),
    ):
        client.get(f"{server.url}/hops?left=0")
        client.get(f"{server.url}/redirect?to={other.url}/ok")
        client.get(f"{other.url}/ok")
    first, after_redirect, _ = map(int, told(server))
    assert 60_000 >= first > after_redirect > 0
    assert told(other) == [None, None]


def test_the_header_is_the_shortest_limit_and_absent_without_one(library, server):
    url = f"{server.url}/ok"
    with library.client(send_budget_to="127.0.0.1") as client:
        client.get(url)
        with bt.budget():
            client.get(url)
        with bt.budget(600):
            client.get(url, **library.total(60))
            scope.current.get().run.cap = clock.now() + 30
            client.get(url)
    outside, no_deadline, total, time_limit = told(server)
    assert (outside, no_deadline) == (None, None)
    assert 60_000 >= int(total) > 30_000 >= int(time_limit)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (" Stock.Internal \r\n", True),
        ("other, stock.internal:80", True),
        (["http://stock.internal/api"], True),
        (["*.internal"], True),
        (["stock.internal:8000", "internal", "*.stock.internal", "ock.internal"], False),
        ((), False),
    ],
)
def test_hosts_are_read_as_people_type_them(library, server, names, expected):
    with library.client(proxy=server.url, send_budget_to=names) as client, bt.budget(60):
        client.get("http://stock.internal/ok")
    assert (told(server) != [None]) is expected


@pytest.mark.parametrize("name", ["", "*", "two words", "host:port", 7, None])
def test_a_bad_host_is_refused_by_name(library, name):
    with pytest.raises(ValueError, match="send_budget_to takes host names"):
        library.client(send_budget_to=[name])
    with pytest.raises(ValueError, match="send_budget_to takes host names"):
        library.client(send_budget_to=name)
