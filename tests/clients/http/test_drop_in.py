"""The clients stay what their libraries' users know."""

import pickle
import re
import subprocess
import sys

import httpx
import pytest
import requests
import urllib3

import budgeted_tasks as bt
from budgeted_tasks.clients.httpx import Client
from budgeted_tasks.clients.requests import HTTPAdapter, Session
from tests.clients.http.servers import refusing


@pytest.mark.parametrize("path", ["refused", "first_byte", "silent_body", "hang_up"])
def test_outside_a_budget_errors_are_the_plain_librarys(library, server, path):
    errors = []
    with refusing() as refused:
        for kind in "plain", "ours":
            with library.client(kind=kind) as client, pytest.raises(library.Error) as caught:
                url = refused if path == "refused" else f"{server.url}/{path}"
                client.get(url, timeout=0.15 if path in ("first_byte", "silent_body") else 30)
            errors.append((type(caught.value), re.sub(r"0x\w+", "", str(caught.value))))
    assert errors[0] == errors[1]
    assert caught.value.trace.error == type(caught.value).__name__


def test_outside_a_budget_the_request_is_the_plain_librarys(library, server):
    for kind in "plain", "ours":
        with library.client(kind=kind) as client:
            response = client.post(f"{server.url}/ok?a=1", json={"b": 2})
    assert server.seen[0].items() == server.seen[1].items()
    assert response.trace.limits == {}


def test_an_untrusted_certificate_is_still_refused(library, client, secure_server, run):
    with pytest.raises(library.ConnectError, match="CERTIFICATE_VERIFY_FAILED") as caught:
        client.post(f"{secure_server.url}/ok")
    assert (caught.value.trace.phase, caught.value.trace.sent) == ("tls", False)


@pytest.mark.parametrize("name", ["requests", "httpx", "httpx2"])
def test_each_client_imports_only_its_own_library(name):
    others = {"requests", "httpx", "httpx2"} - {name}
    code = f"import sys; sys.modules.update(dict.fromkeys({others})); "
    subprocess.run(
        [sys.executable, "-c", f"{code}import budgeted_tasks.clients.{name}"], check=True
    )


def test_a_session_and_its_responses_can_be_pickled(server):
    with pickle.loads(pickle.dumps(Session(total=30))) as session:
        response = pickle.loads(pickle.dumps(session.get(f"{server.url}/ok")))
    assert (response.text, response.trace.limits) == ("ok", {"total": 30})


class Signing(requests.adapters.HTTPAdapter):
    def add_headers(self, request, **_):
        request.headers["Signature"] = "ours"


def test_a_session_with_a_users_own_adapter_can_be_pickled(server):
    session = Session(total=30)
    session.mount("http://", Signing())
    with pickle.loads(pickle.dumps(session)) as copy:
        response = copy.get(f"{server.url}/ok")
    assert (response.request.headers["Signature"], response.trace.limits) == ("ours", {"total": 30})


def test_a_users_own_adapter_keeps_its_ways_and_gains_the_budget(server):
    class Own(requests.adapters.HTTPAdapter):
        def cert_verify(self, *args):
            pass

        def send(self, request, **kwargs):
            return super().send(request, **{**kwargs, "timeout": kwargs["timeout"] or 45})

    with Session() as session, pytest.raises(bt.DeadlineExceeded) as caught, bt.budget(0.2):
        session.mount("http://", Own())
        session.get(f"{server.url}/body")
    assert caught.value.__cause__.trace.limits["read"] == 45


def test_reading_the_raw_response_is_held_to_the_budget_too(server, run, stalled_in):
    with Session() as session, stalled_in("body", lambda: run.request_stop("cancel")):
        response = session.get(f"{server.url}/body", stream=True)
        with pytest.raises(bt.Stopped) as caught:
            response.raw.read()
    assert caught.value.trace is response.trace


def test_a_hook_that_raises_leaves_the_answer_readable(server, run):
    with Session() as session, pytest.raises(requests.HTTPError) as caught:
        session.hooks["response"].append(lambda response, **_: response.raise_for_status())
        session.get(f"{server.url}/status?code=500")
    assert (caught.value.response.text, caught.value.trace.status) == ("the reason", 500)
    assert run.failed_call is None


def retrying(**options):
    session = Session()
    session.mount("http://", HTTPAdapter(max_retries=urllib3.Retry(2, **options)))
    return session


def test_retry_after_is_held_to_the_total(server, stalled_in):
    with retrying() as session, stalled_in("backoff"), pytest.raises(requests.Timeout) as caught:
        session.get(f"{server.url}/status?code=429&retry_after=500", total=600)
    assert (caught.value.trace.phase, caught.value.trace.status) == ("backoff", 429)


@pytest.mark.parametrize(("method", "headers"), [("GET", {}), ("PUT", {"Idempotency-Key": "7"})])
def test_retries_that_are_safe_still_happen(server, run, method, headers):
    with retrying() as session, pytest.raises(requests.ConnectionError):
        session.request(method, f"{server.url}/hang_up", headers=headers)
    assert (len(server.seen), len(run.uncertain)) == (3, int(method == "PUT"))


def test_outside_a_budget_retries_are_the_plain_librarys(server):
    with retrying() as session, pytest.raises(requests.ConnectionError):
        session.put(f"{server.url}/hang_up")
    assert len(server.seen) == 3


def test_urllib3s_own_total_becomes_a_real_one_in_a_budget(server, run):
    with Session() as session, pytest.raises(requests.Timeout, match="total limit"):
        session.get(f"{server.url}/body", timeout=urllib3.Timeout(total=0.1))


def test_httpxs_trace_extension_still_hears_everything(server, run):
    events = []
    with Client() as client:
        client.get(f"{server.url}/ok", extensions={"trace": lambda name, _: events.append(name)})
    assert {"connection.connect_tcp.started", "http11.response_closed.complete"} <= set(events)


def test_a_mock_transport_works_as_before(run):
    with Client(transport=httpx.MockTransport(lambda _: httpx.Response(204))) as client:
        assert client.post("http://mock.test/").status_code == 204


def test_a_body_that_was_cut_off_does_not_pass_for_empty_when_read_again(server):
    with Session() as session, bt.budget(600):
        response = session.get(f"{server.url}/body", stream=True)
        with pytest.raises(bt.DeadlineExceeded), bt.stage("read", budget=0.05):
            _ = response.content
        with pytest.raises(requests.exceptions.StreamConsumedError):
            _ = response.content
