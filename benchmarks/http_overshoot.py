"""How late a stalled HTTP call ends, by client and phase, beside the plain clients.

Run from the top of the repository: python -m benchmarks.http_overshoot
"""

import argparse
import contextlib
import logging
import statistics
import threading
import time

import budgeted_tasks as bt
from budgeted_tasks._scopes import scope
from tests.clients.http.libraries import LIBRARIES
from tests.clients.http.servers import PHASES, Server, stalling

#: The slow resolver and the dripping server give up after this many limits.
PATIENCE = 5


def _deadline(library, client, url, limit):
    with contextlib.suppress(bt.DeadlineExceeded), bt.budget(limit):
        due = scope.current.get().stops_at
        client.get(url)
    return time.monotonic() - due


def _cancel(library, client, url, limit):
    with contextlib.suppress(bt.Stopped), bt.budget():
        run = scope.current.get().run
        threading.Timer(limit, run.request_stop, ["cancel"]).start()
        client.get(url)
    return time.monotonic() - run.stop.at


def _plain(library, client, url, limit):
    due = time.monotonic() + limit
    with contextlib.suppress(library.Error):
        client.get(url, timeout=limit)
    return time.monotonic() - due


def measure(samples=10, limit=0.1, plain_samples=1):
    """Seconds late, as `{client: {phase: [sample, ...]}}`.

    Each library has three clients: "httpx deadline" and "httpx cancel" are ours, and
    "httpx plain" is the library's own with `timeout=limit`.
    """
    ways = [
        ("deadline", _deadline, "ours", samples),
        ("cancel", _cancel, "ours", samples),
        ("plain", _plain, "plain", plain_samples),
    ]
    lateness = {}
    for library in LIBRARIES:
        for name, time_one, kind, count in ways:
            row = lateness[f"{library.name} {name}"] = {phase: [] for phase in PHASES}
            with Server(patience=PATIENCE * limit) as server, library.client(kind=kind) as client:
                for phase in PHASES * count:
                    with stalling(phase, server) as url:
                        row[phase].append(time_one(library, client, url, limit))
    return lateness


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10)
    parser.add_argument("--limit", type=float, default=0.1, help="seconds")
    options = parser.parse_args()
    logging.getLogger("budgeted_tasks.http").setLevel(logging.ERROR)
    print(f"Milliseconds late under a {options.limit} s limit: median (worst)\n")
    print("| client |", " | ".join(PHASES), "|")
    print("| --- " * (len(PHASES) + 1) + "|")
    for client, row in measure(options.samples, options.limit).items():
        cells = [f"{statistics.median(s) * 1000:.1f} ({max(s) * 1000:.1f})" for s in row.values()]
        print(f"| {client} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
