"""Both middlewares, behind real servers."""

import asyncio
import contextvars
import http.client
import math
import queue

import flask
import pytest

import budgeted_tasks as bt
from budgeted_tasks import web
from budgeted_tasks._scopes import blocks, clock
from tests.web.servers import serve_asgi, serve_wsgi

events = queue.Queue()


def work(name):
    events.put(name)
    if name == "sleep":
        bt.sleep(60)
    if name == "late":
        while bt.remaining():
            pass
    if name == "fail":
        raise bt.DeadlineExceeded("a stage's, long before the request's")
    if name == "lineage":
        outside = blocks.inherited().deadline
        with web.inherit():
            return f"{outside} {blocks.inherited().deadline - clock.unix()}"
    return str(bt.remaining())


def wsgi_app():
    app = flask.Flask(__name__)
    app.get("/<name>")(work)

    @app.get("/stream")
    def stream():
        yield "part"
        bt.sleep(60)

    @app.get("/lazy")
    def lazy():
        yield work("sleep")

    return app


async def asgi_app(scope, receive, send):
    name = scope["path"][1:]
    start = {"type": "http.response.start", "status": 200}
    if name == "stream":
        await send(start)
        await send({"type": "http.response.body", "body": b"part", "more_body": True})
    if name in ("stream", "lazy"):
        await asyncio.sleep(60)
    body = await asyncio.to_thread(work, name) if name == "sleep" else work(name)
    await send(start)
    await send({"type": "http.response.body", "body": body.encode()})


@pytest.fixture(scope="module", params=["wsgi", "asgi"])
def url(request):
    if request.param == "wsgi":
        serving = serve_wsgi(web.WSGIMiddleware(wsgi_app(), budget="100s"))
    else:
        serving = serve_asgi(web.ASGIMiddleware(asgi_app, budget="100s"))
    with serving as url:
        yield url


def get(url, path, *headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
    try:
        connection.putrequest("GET", path)
        for header in headers:
            connection.putheader(*header.split(":"))
        connection.endheaders()
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ([], 100),
        (["Budget-Ms:50000"], 50),
        (["BUDGET-MS:  50000.5 "], 50.0005),
        (["Budget-Ms:900000"], 100),
        (["Budget-Ms:80000", "Budget-Ms:50000"], 50),
        (["Budget-Ms:80000", "grpc-timeout:50S"], 50),
        (["Budget-Ms:junk", "grpc-timeout:1M"], 60),
        (["grpc-timeout:50000m"], 50),
        (["grpc-timeout:50000000u"], 50),
        (["grpc-timeout:99999999H"], 100),
    ],
)
def test_a_header_can_only_shorten_the_servers_limit(url, headers, seconds):
    assert seconds - 10 < float(get(url, "/left", *headers)[1]) <= seconds


@pytest.mark.parametrize(
    "header",
    [f"Budget-Ms:{junk}" for junk in ["", "soon", "nan", "1e3", "1_0", "²", "5 s", "9" * 5000]]
    + [f"grpc-timeout:{junk}" for junk in ["5", "5s", "-5S", "1.5S", "000000001S"]],
    ids=lambda header: header[:30],
)
def test_a_malformed_header_is_ignored(url, header):
    assert 90 < float(get(url, "/left", header)[1]) <= 100


@pytest.mark.parametrize("header", ["Budget-Ms:0", "Budget-Ms:-20", "grpc-timeout:0n"])
def test_a_header_that_has_run_out_gets_a_504_and_no_work(url, header):
    before = events.qsize()
    assert get(url, "/left", header)[0] == 504
    assert events.qsize() == before


@pytest.mark.parametrize("path", ["/sleep", "/lazy"])
def test_work_stops_at_the_deadline_with_a_504(url, path):
    assert get(url, path, "Budget-Ms:30") == (504, "The request ran out of time.\n")


def test_a_handler_that_was_never_interrupted_answers_late(url):
    assert get(url, "/late", "Budget-Ms:10") == (200, "0.0")


def test_an_error_before_the_deadline_is_not_a_504(url):
    assert get(url, "/fail")[0] == 500


def test_a_body_that_is_cut_off_does_not_pass_for_whole(url):
    with pytest.raises(http.client.IncompleteRead):
        get(url, "/stream", "Budget-Ms:50")


def test_tasks_inherit_the_deadline_only_where_the_application_says_so(url):
    outside, inside = map(float, get(url, "/lineage", "Budget-Ms:50000")[1].split())
    assert outside == math.inf
    assert 40 < inside < 50.01


def test_without_a_limit_or_a_header_there_is_no_budget():
    app = wsgi_app()
    app.wsgi_app = web.WSGIMiddleware(app.wsgi_app)
    assert app.test_client().get("/left").text == "inf"


def test_a_stage_in_a_wsgi_body_keeps_its_limit_from_chunk_to_chunk():
    def app(*_):
        with bt.stage("export", budget=50):
            yield bt.remaining()
            yield bt.remaining()
        yield bt.remaining()

    body = web.WSGIMiddleware(app, budget=600)({}, None)
    seen = [(left <= 50, bt.remaining()) for left in body]
    assert seen == [(True, math.inf), (True, math.inf), (False, math.inf)]


def test_a_wsgi_body_is_closed():
    closed = []

    class Body(list):
        def close(self):
            closed.append(True)

    body = web.WSGIMiddleware(lambda *_: Body([b"a"]), budget=60)({}, None)
    assert list(body) == [b"a"]
    body.close()
    assert closed == [True]


@pytest.mark.parametrize(
    ("kind", "last"),
    [("http", "body"), ("http", "pathsend"), ("websocket", None), ("lifespan", None)],
)
def test_work_after_the_response_and_other_protocols_are_not_limited(kind, last):
    left = []

    async def app(scope, receive, send):
        if kind == "http":
            await send({"type": "http.response.start", "status": 200})
            await send({"type": f"http.response.{last}"})
        await asyncio.sleep(0.03)
        bt.safe_point()
        left.append(bt.remaining())

    async def send(message):
        assert message.get("status") != 504

    asyncio.run(web.ASGIMiddleware(app, budget=0.01)({"type": kind, "headers": []}, None, send))
    assert left == [math.inf]


@pytest.mark.parametrize("headers", [[], [(b"budget-ms", b"50000")]])
@pytest.mark.parametrize(("first", "limit"), [(504, b"300"), (200, b"50000"), (200, b"")])
def test_a_request_inherits_no_limit_from_the_last_on_its_connection(first, limit, headers):
    contexts, statuses = [], []

    async def app(scope, receive, send):
        if contexts:
            assert bt.remaining() > 40
        else:
            with bt.budget(1):
                # Where uvicorn resumes reading, and so where it starts the next request.
                contexts.append(contextvars.copy_context())
            if first == 504:
                await asyncio.sleep(60)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    async def send(message):
        statuses.append(message.get("status"))

    def serve(headers):
        asyncio.run(web.ASGIMiddleware(app)({"type": "http", "headers": headers}, None, send))

    serve([(b"budget-ms", limit)])
    contexts[0].run(serve, headers)
    assert statuses == [first, None, 200, None]


@pytest.mark.parametrize("middleware", [web.WSGIMiddleware, web.ASGIMiddleware])
def test_a_bad_budget_is_refused_by_name(middleware):
    with pytest.raises(ValueError, match="budget must be a duration"):
        middleware(None, budget="soon")
