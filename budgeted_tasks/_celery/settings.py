"""Reads the app's `budget_*` settings, and finds the ledger's Redis in its configuration."""

from dataclasses import dataclass
from typing import Any

import redis
from celery import Celery
from celery.app import backends
from celery.backends.redis import RedisBackend, SentinelBackend
from celery.exceptions import ImproperlyConfigured

from .._ledger.ledger import TIMEOUT
from .._scopes import values
from .._scopes.scope import DEFAULT_GRACE

NAMES = tuple(
    f"budget_{name}"
    for name in ("redis_url", "key_prefix", "grace", "lease", "retention", "on_outage")
)

_SCHEMES = ("redis", "rediss", "sentinel", "redis+socket")
_CLIENT_SETTINGS = ("host", "port", "db", "username", "password", "backend_credential_provider")

NO_REDIS = (
    "budgeted_tasks needs a Redis server for its ledger (a Redis Cluster will not do), and neither "
    "the result backend nor the broker is one. Set budget_redis_url, such as "
    "app.conf.budget_redis_url = 'redis://localhost:6379/1'"
)


@dataclass(frozen=True)
class Settings:
    grace: float
    lease: float
    retention: float
    run_on_outage: bool

    @classmethod
    def of(cls, app: Celery) -> "Settings":
        def duration(name: str, default: object, least: float) -> float:
            given = app.conf.get(name)
            seconds = values.seconds(default if given in (None, "") else given, name)
            if not least <= seconds <= values.MAX_DURATION:
                raise ValueError(f"{name} must be from {least} s to ten years; got {given!r}")
            return seconds

        on_outage = str(app.conf.get("budget_on_outage") or "wait").strip().lower()
        if on_outage not in ("wait", "run"):
            raise ValueError(f"budget_on_outage must be 'wait' or 'run'; got {on_outage!r}")
        expires = app.conf.result_expires
        return cls(
            grace=duration("budget_grace", DEFAULT_GRACE, 0),
            lease=duration("budget_lease", 10, 0.5),
            retention=duration(
                "budget_retention", 86400 if expires in (None, 0, "0") else expires, 1
            ),
            run_on_outage=on_outage == "run",
        )


@dataclass(frozen=True)
class Server:
    client: redis.Redis
    prefix: str
    #: Whether Celery itself uses this server, so that nothing can be sent or stored without it.
    shared: bool


def find_server(app: Celery) -> Server | None:
    """The ledger's Redis, with no connection opened yet; `None` if the app names none."""
    conf = app.conf
    backend, url = backends.by_url(app.backend_cls or conf.result_backend, app.loader)
    #: Each is a URL, its TLS options, its transport options, and further settings of the client.
    candidates: list[tuple[str, Any, Any, dict[str, Any]]] = []
    if issubclass(backend, RedisBackend):
        more = {f"redis_{name}": conf.get(f"redis_{name}") for name in _CLIENT_SETTINGS}
        options = conf.result_backend_transport_options
        candidates.append((url or "redis://", conf.get("redis_backend_use_ssl"), options, more))
    broker = conf.broker_write_url or ""
    broker = broker if isinstance(broker, str) else ";".join(broker)
    if _scheme(broker) in _SCHEMES:
        tls = app.connection_for_write().ssl
        candidates.append((broker, tls, conf.broker_transport_options, {}))

    own = str(conf.get("budget_redis_url") or "").strip()
    if own and _scheme(own) not in _SCHEMES:
        raise ImproperlyConfigured(
            "budget_redis_url must start with redis://, rediss://, sentinel:// or redis+socket://, "
            "as in 'redis://localhost:6379/1'. A Redis Cluster will not do"
        )
    if own:
        alike = [found[1:3] for found in candidates if _scheme(found[0]) == _scheme(own)]
        tls, options = alike[0] if alike else (None, conf.result_backend_transport_options)
        chosen = (own, tls, options, dict[str, Any]())
    elif candidates:
        chosen = candidates[0]
    else:
        return None
    prefix = conf.get("budget_key_prefix") or "budget:"
    return Server(
        _client(*chosen),
        (chosen[2] or {}).get("global_keyprefix", "") + values.text(prefix, "budget_key_prefix"),
        any(_address(found[0]) == _address(chosen[0]) for found in candidates),
    )


def _scheme(url: str) -> str:
    return url.partition("://")[0].lower() if "://" in url else ""


def _address(url: str) -> str:
    return url.rpartition("@")[2].rpartition("://")[2].partition("/")[0]


def _client(url: str, tls: Any, options: Any, more: dict[str, Any]) -> redis.Redis:
    """Have Celery's Redis backend read the URL, in an app of its own that has our timeouts."""
    scheme = _scheme(url)
    url = ("socket" if scheme == "redis+socket" else scheme) + url[len(scheme) :]
    if tls or scheme == "rediss":
        tls = {"ssl_cert_reqs": "required", **(tls if isinstance(tls, dict) else {})}
    timeouts = {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT}
    options = dict(options or {})
    options["sentinel_kwargs"] = {**timeouts, **(options.get("sentinel_kwargs") or {})}
    twin = Celery(set_as_current=False, fixups=[])
    twin.conf.update(more, redis_backend_use_ssl=tls, result_backend_transport_options=options)
    # The other brokers in a kombu failover list are no copies of the first.
    kind, url = (
        (SentinelBackend, url) if scheme == "sentinel" else (RedisBackend, url.split(";")[0])
    )
    backend = kind(app=twin, url=url)
    backend.connparams.update(socket_timeout=TIMEOUT, max_connections=2**31, decode_responses=False)
    if "path" not in backend.connparams:
        backend.connparams.update(timeouts, socket_keepalive=True)
    client: redis.Redis = backend.client
    return client
