"""One face on the three clients, so that each promise is tested on all of them."""

import contextlib
import ssl

import httpx
import httpx2
import requests
import urllib3

from budgeted_tasks.clients import httpx as our_httpx
from budgeted_tasks.clients import httpx2 as our_httpx2
from budgeted_tasks.clients import requests as our_requests


class Requests:
    name = "requests"
    Timeout, ConnectTimeout = requests.Timeout, requests.ConnectTimeout
    ConnectError, Error = requests.ConnectionError, requests.RequestException

    def client(self, *, verify=None, proxy=None, pool=None, retries=0, kind="ours", **options):
        """`kind` is "ours", "plain", or "alone" for our adapter on a plain session."""
        session = our_requests.Session(**options) if kind == "ours" else requests.Session()
        session.trust_env = False
        session.verify = verify or True
        session.proxies = {"http": proxy, "https": proxy} if proxy else {}
        settings = {"pool_maxsize": pool, "pool_block": True} if pool else {}
        if retries:
            settings["max_retries"] = urllib3.Retry(retries, backoff_factor=30)
        for scheme in "http://", "https://":
            if kind == "alone":
                session.mount(scheme, our_requests.HTTPAdapter(**settings, **options))
            elif settings:
                session.mount(scheme, requests.adapters.HTTPAdapter(**settings))
        return session

    def total(self, value):
        return {"total": value}

    def timeout(self, connect, read):
        return (connect, read)

    def body(self, content):
        return {"data": content}

    @contextlib.contextmanager
    def stream(self, client, url):
        with client.get(url, stream=True) as response:
            yield response, response.iter_content(1)


class Httpx:
    def __init__(self, plain, ours):
        self.name, self.plain, self.ours = plain.__name__, plain, ours
        self.Timeout, self.ConnectTimeout = plain.TimeoutException, plain.ConnectTimeout
        self.ConnectError, self.Error = plain.ConnectError, plain.HTTPError

    def client(self, *, verify=None, proxy=None, pool=None, retries=0, kind="ours", **options):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if verify:
            context.load_verify_locations(verify)
        settings = {"verify": context, "limits": self.plain.Limits(max_connections=pool)}
        if proxy:
            secure = context if proxy.startswith("https") else None
            settings["proxy"] = self.plain.Proxy(proxy, ssl_context=secure)
        if kind == "alone":
            transport = self.ours.HTTPTransport(retries=retries, **settings, **options)
            settings, options = {"transport": transport}, {}
        elif retries:
            settings = {"transport": self.plain.HTTPTransport(retries=retries, **settings)}
        make = self.ours.Client if kind == "ours" else self.plain.Client
        return make(follow_redirects=True, timeout=None, trust_env=False, **settings, **options)

    def total(self, value):
        return {"extensions": {"total": value}}

    def timeout(self, connect, read):
        return self.plain.Timeout(None, connect=connect, read=read)

    def body(self, content):
        return {"content": content}

    @contextlib.contextmanager
    def stream(self, client, url):
        with client.stream("GET", url) as response:
            yield response, response.iter_bytes()


LIBRARIES = [Requests(), Httpx(httpx, our_httpx), Httpx(httpx2, our_httpx2)]
