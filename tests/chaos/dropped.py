"""Excuses a broken rule, but only in a workflow that was under way as Redis dropped writes,
or that came back to a status that had been shed.
"""

import math
import re
from collections import defaultdict

from . import losses

#: Whatever Redis drops, these hold.
_ALWAYS = (
    "a step starts only after those before it",
    "no plain task is stopped",
    "a step gets its own send's results",
    "hooks see the task's context",
    "no item is skipped",
)
#: By fault: what it is called in a report, and the rules that hold in spite of it.
LOSSES = {
    "evict keys": ("Redis evicted keys", (*_ALWAYS, "no effect repeats")),
    "lose writes": ("a failover lost writes", (*_ALWAYS, "no get() hangs")),
}
#: After eviction these hold too, unless stock Celery would leave the caller waiting as well.
_OF_CALLERS = ("no get() hangs", "every caller's wait ends")
_OF_STATUSES = ("every id has a status", "a job counts its tasks")
_DESPITE_SHEDDING = (*_ALWAYS, "no effect repeats", "no get() hangs", "every task ends")


def workflow_of(id):
    found = re.match(r"[ws]\d+", id or "")
    return found and found[0]


class Dropped:
    def __init__(self, evidence):
        self._evidence, self._times = evidence, defaultdict(list)
        for event in ("start", "end", "hook", "errback", "answer", "cancel", "fetched"):
            for entry in evidence.entries[event]:
                self._times[workflow_of(entry.get("scope") or entry["id"])].append(entry["time"])
        for entry in evidence.entries["plan"]:
            self._times[entry["steps"][0]["workflow"]].append(entry["time"])
        for entry in evidence.entries["extended"]:
            self._times[entry["workflow"]].append(entry["time"])
        for entry in evidence.entries["move"]:
            self._times[entry["story"]].append(entry["began"])
        for entry in evidence.entries["final"]:
            task, status = evidence.tasks.get(entry["id"]), entry["status"] or {}
            if not (task and task.plain):
                self._times[workflow_of(entry["id"])].append(status.get("ended_at") or math.inf)

        hanging = (task for task in evidence.tasks.values() if task.plain and "hangs" in task.got)
        waiting = {workflow_of(task.id) for task in hanging}
        for job in evidence.entries["job"]:
            if job["workflow"] in waiting and (
                not job["status"] or job["status"]["state"] == "queued"
            ):
                self._times[job["workflow"]].append(math.inf)  # It waits on a lost plain task.

        #: The workflows that have a result with no status.
        self._unread = {
            workflow_of(entry["id"])
            for entry in evidence.entries["final"]
            if not (entry["status"] or "hangs" in entry["got"])
            and not (entry["id"] in evidence.tasks and evidence.tasks[entry["id"]].plain)
        }
        self._unread |= {job["workflow"] for job in evidence.entries["job"] if not job["status"]}
        #: Celery reports the death of a pool process, but not that of a thread.
        self._dead_threads = [
            end
            for end in evidence.entries["end"]
            if end["how"] == "crash" and end["pid"] == end["group"]
        ]
        self._shed = set(self._met_their_shed_rows())

    def _met_their_shed_rows(self):
        """Workflows that got a message again, or sent an id again, after a full Redis had shed its
        status. Stock Celery has none to begin with."""
        evidence, seen = self._evidence, {}
        # A worker that crashes logs no acknowledgement.
        plain = (each for task in evidence.tasks.values() if task.plain for each in task.attempts)
        for entry in (*evidence.entries["ack"], *(attempt.start for attempt in plain)):
            first = seen.setdefault((entry["id"], entry.get("gen", entry.get("retries"))), entry)
            if first is not entry and evidence.faults("fill redis", first["time"], entry["time"]):
                yield workflow_of(entry["id"])
        for move in evidence.entries["move"]:
            for id, state in move["met"].items() if "refused" not in move else ():
                first = seen.setdefault(id, move)
                is_gone = state is None and first is not move
                if is_gone and evidence.faults("fill redis", first["time"], move["time"]):
                    yield move["story"]

    def _was_stopped_or_lost(self, workflow):
        """Stock Celery tells the later steps of neither a revoke, an expiry nor a death."""
        evidence, (quiet,) = self._evidence, self._evidence.entries["stuck"]
        cancels = (each for each in evidence.entries["cancel"] if each["time"] < quiet["time"])
        moves = [move for move in evidence.entries["move"] if move["story"] == workflow]
        tasks = [task for task in evidence.tasks.values() if workflow_of(task.id) == workflow]
        return (
            any(workflow_of(cancel["scope"]) == workflow for cancel in cancels)
            or any(move["do"] == "cancel" or move.get("budget") for move in moves)
            or any(workflow_of(end["id"]) == workflow for end in self._dead_threads)
            or losses.story_lost_a_poll(evidence, moves)
            or evidence.workflows.get(workflow, {}).get("deadline")
            or any(evidence.died(attempt) for task in tasks for attempt in task.attempts)
            or any(losses.explain(evidence, task, ()) for task in tasks)
        )

    def was_live_at_a_loss(self, job):
        """The driver reads the statuses before each fault that drops some. A job can outlast all
        its entries in the log, as when a worker that is cut off has yet to record a plain step."""
        return any(job in entry["jobs"] for entry in self._evidence.entries["live"])

    def excuse(self, rule, id):
        if workflow_of(id) in self._shed and rule not in _DESPITE_SHEDDING:
            return "an id came back after its status was shed"
        times = self._times.get(workflow_of(id))
        is_unread = rule in _OF_STATUSES and workflow_of(id) in self._unread
        if is_unread and self._evidence.faults(
            "fill redis", min(times), max(filter(math.isfinite, times)) + 2
        ):
            return "a status was shed before the driver could read it"
        for kind, (name, kept) in LOSSES.items():
            if rule in _OF_CALLERS and not self._was_stopped_or_lost(workflow_of(id)):
                continue
            # A workflow's last writes come a moment after its last entry in the log.
            if (
                times
                and rule not in kept
                and self._evidence.faults(kind, min(times), max(times) + 1)
            ):
                return name
        return None
