"""The hosts that are told how much time is left."""

import re
from collections.abc import Iterable
from urllib.parse import SplitResult, urlsplit

#: Whole milliseconds. `budgeted_tasks.web` reads it.
HEADER = "Budget-Ms"

Hosts = frozenset[tuple[str, int | None]]

_PORTS = {"http": 80, "https": 443}
_NAME = re.compile(r"(\*\.)?[\w.:-]+")


def parse(names: str | Iterable[str]) -> Hosts:
    if isinstance(names, str):
        names = names.split(",")
    return frozenset(map(_parse_one, names if isinstance(names, Iterable) else [names]))


def _parse_one(name: str) -> tuple[str, int | None]:
    try:
        url = urlsplit(name.strip() if "://" in name else f"//{name.strip()}")
        host = (url.hostname or "").rstrip(".").encode("idna").decode()
        if _NAME.fullmatch(host):
            return host, _port(url)
    except (ValueError, TypeError, AttributeError):
        pass
    raise ValueError(
        "send_budget_to takes host names, such as ['stock.internal', 'billing:8000', "
        f"'*.svc.cluster.local']; got {name!r}"
    )


def _port(url: SplitResult) -> int | None:
    return url.port or _PORTS.get(url.scheme)


def named(hosts: Hosts, url: SplitResult) -> bool:
    host = (url.hostname or "").rstrip(".")
    return any(
        (host.endswith(name[1:]) if name.startswith("*.") else host == name)
        and port in (None, _port(url))
        for name, port in hosts
    )
