"""Who uses the ledger, and what it holds."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from .._scopes import clock
from .ledger import Ledger
from .records import present

#: By the first parts of their names, what keys hold. docs/ledger.md lists them.
_KINDS = {
    "tasks": "s t v",
    "messages": "k b",
    "cancels": "f",
    "saved progress": "j",
    "effects": "e u effects effects_made",
    "jobs and groups": "o p x jobs m c a leftovers",
    "indexes": "i unlisted lingering",
    "unreadable values": "unreadable",
}
_KIND_OF = {start: kind for kind, starts in _KINDS.items() for start in starts.split()}
#: How many of a server's keys are looked at, and how many of each kind are measured.
_SEEN, _MEASURED = 20_000, 200
#: After so many seconds with no worker, an app may have moved to other hosts.
_MOVED = 600


class Holding(NamedTuple):
    keys: int
    bytes: int


def apps(ledger: Ledger, route: str | None = None) -> dict[str, float]:
    """By each app's identity, when one of its workers was last here, in Unix seconds. With a
    `route`, only those whose workers answer for it."""
    found = ledger.partitions.run(0, "apps", present(route=route)).get("apps", {})
    return {identity: at / 1000 for identity, at in found.items()}


def is_one_app(ledger: Ledger, ours: str, route: str | None) -> bool:
    """Whether two routes lead to the same workers. `lua/shared/base.lua` explains their parts.
    Where no worker has answered for one yet, the broker and the default queue decide."""
    if route is None or route.startswith(ledger.app):
        return True
    our_workers, workers = apps(ledger, ours).keys(), apps(ledger, route).keys()
    return bool(our_workers & workers) if our_workers and workers else route[3:6] == ours[3:6]


def can_send_again(ledger: Ledger, ours: str, route: str | None) -> bool:
    """Whether this process may resume what was sent by `route`. It asks more than `is_one_app`,
    since a resume also changes the result backend."""
    if route is None or route.startswith(ledger.app):
        return True
    to_its_queue = ledger.app + route[len(ledger.app) :]
    our_workers, workers = apps(ledger, ours) | apps(ledger, to_its_queue), apps(ledger, route)
    if our_workers.keys() & workers.keys():
        return True
    are_others = our_workers and any(at > clock.unix() - _MOVED for at in workers.values())
    return route[:6] == ours[:6] and not are_others


def holdings(client: Any, prefix: str) -> dict[str, Holding]:
    """What one server holds of the ledger, by kind. On a large one it is an estimate."""
    ours = re.compile(re.escape(prefix.encode()) + rb"(?:\{\w*\}:)?([^:]*)")
    cursor, seen = client.scan(0, count=1000)
    while cursor and len(seen) < _SEEN:
        cursor, page = client.scan(cursor, count=1000)
        seen += page
    scale = client.dbsize() / len(seen) if cursor else 1
    keys = defaultdict(list)
    for match in filter(None, map(ours.match, set(seen))):
        keys[_KIND_OF.get(match[1].decode(errors="replace"), "other")].append(match.string)
    found = {}
    for kind, names in keys.items():
        with client.pipeline(transaction=False) as calls:
            for name in names[:_MEASURED]:
                calls.memory_usage(name)
            sizes = [size or 0 for size in calls.execute()]
        count = len(names) * scale
        found[kind] = Holding(round(count), round(count * sum(sizes) / len(sizes)))
    return found
