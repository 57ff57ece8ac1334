"""The part of the checker that judges workers that have exited: why, and what they held."""

import math
import re
from collections import defaultdict
from itertools import pairwise

from .evidence import OUTAGES

#: How soon a dead worker's budgeted messages must be in other hands.
HANDED_ON = 20


def check_handed_on(checker):
    """What a worker had fetched and not acknowledged when it exited."""
    trails, exits = defaultdict(list), {e["target"]: e["time"] for e in checker.entries["exited"]}
    for entry in sorted(
        checker.entries["fetched"] + checker.entries["ack"], key=lambda e: e["time"]
    ):
        trails[entry["tag"]].append(entry)
    for trail in trails.values():
        if any(entry["event"] == "ack" for entry in trail[:-1]):
            continue  # Copies share a tag, so that kombu has forgotten them all.
        # The driver puts back all that is left. So a message that never came again had been
        # acknowledged, by a worker that was killed before it could log that.
        for entry, then in pairwise(trail):
            died = exits.get(entry["group"], math.inf)
            if entry.get("task", "chaos.plain") != "chaos.plain" and died < then["time"]:
                outages = checker.faults(OUTAGES, died, died + HANDED_ON)
                limit = died + HANDED_ON + sum(f["ended"] - f["began"] for f in outages)
                rule = "what a dead worker held goes to another"
                limit = min(limit, checker.entries["overdue"][0]["time"])
                checker.require(then["time"] <= limit, rule, entry["id"])
                checker.handed_on.append(then["time"] - died)


def _follows_a_reconnect(crash, logs):
    """Celery then forgets a pool process's report that it had read in part."""
    return "Connected to" in "".join(logs.partition(crash)[0].splitlines()[-20:])


def check_crashes(checker, folder):
    """A worker may exit unasked only by a crash in kombu or the pool, by Celery's own choice, or by
    refusing to start on a replica, as it must."""
    logs = "".join(path.read_text(errors="replace") for path in folder.glob("worker*.log"))
    crashes = re.findall(r"Unrecoverable error.*?(?=\n\[\d{4}-|\Z)", logs, re.DOTALL)
    for crash in crashes:
        ours = set(re.findall(r"budgeted_tasks/.*, in (\w+)", crash)) - {"mark_and_append"}
        foreign = "kombu/transport/redis.py" in crash and not ours  # That one only calls kombu.
        killed = re.search(rf"\(SIGKILL\)'\n(.*\n){{0,9}}.*{re.escape(crash)}", logs)
        if killed and "Could not start worker processes" in crash:
            checker.tolerated["workers gave up, as a child was killed at start-up"].append(crash)
        elif "in _recv_message" in crash and not ours and _follows_a_reconnect(crash, logs):
            checker.tolerated["workers crashed in Celery's pool as they reconnected"].append(crash)
        elif checker.require(foreign, "no worker crashes", crash.partition("\n")[0]):
            checker.tolerated["workers crashed in kombu as Redis went away or refused"].append(
                crash
            )
    unasked = []
    for entry in checker.entries["exited"]:
        worker = {"pid": entry["target"], "group": entry["target"]}
        if not checker.faults(("kill", "stop"), 0, entry["time"], worker):
            unasked.append(entry["target"])
    # Matched by number, since a worker can take a minute to wind down after its crash.
    refusals = logs.count("It is a replica.") if checker.faults(("demote",), 0, math.inf) else 0
    checker.require(len(unasked) <= len(crashes) + refusals, "no worker crashes", "", unasked)
