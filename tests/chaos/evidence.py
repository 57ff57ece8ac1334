"""The log and Redis's history, joined by task id."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from . import log
from .driver import LEASE
from .history import History

LIVE = ("queued", "running")


@dataclass
class Attempt:
    """One that the ledger admitted. `start` and `end` are what the task itself logged."""

    record: dict
    process: dict
    start: dict | None = None
    end: dict | None = None
    #: When the ledger first showed it as over, or a little earlier.
    over: float = math.inf

    @property
    def admitted(self):
        return self.record["renewed"] / 1000

    @property
    def how(self):
        return self.end and self.end["how"]


@dataclass
class Task:
    id: str
    #: More than one if it was replaced.
    steps: list = field(default_factory=list)
    attempts: list = field(default_factory=list)
    records: list = field(default_factory=list)
    #: The record as it first had a final state.
    ending: dict = field(default_factory=dict)
    state: str | None = None
    got: dict | None = None


class Evidence:
    def __init__(self, folder):
        self.history, self.entries = History(folder), defaultdict(list)
        self._about = defaultdict(list)
        for entry in log.read(folder):
            self.entries[entry["event"]].append(entry)
            self._about[entry["event"], entry.get("id")].append(entry)
        self.workflows = {entry["name"]: entry for entry in self.entries["workflow"]}
        self.processes = {entry["owner"]: entry for entry in self.entries["process"]}
        self.cancels, self.steps, self.tasks = defaultdict(list), {}, {}
        for cancel in self.entries["cancel"]:
            self.cancels[cancel["scope"]].append(cancel)
        for plan in self.entries["plan"]:
            for step in plan["steps"]:
                self.steps[step["name"]] = step = {**step, "plan": plan}
                self.tasks.setdefault(step["id"], Task(step["id"])).steps.append(step)
        for task in self.tasks.values():
            self._join(task)

    def about(self, event, id):
        return self._about.get((event, id), [])

    def _join(self, task):
        (final,) = self.about("final", task.id)
        task.state, task.got = final["state"], final["got"]
        task.records = self.history.records.get(task.id, [])
        task.ending = next((record for record in task.records if record["state"] not in LIVE), {})
        logged = {
            (event, entry["attempt"]): entry
            for event in ("start", "end")
            for entry in self.about(event, task.id)
        }
        for record in task.records:
            last = task.attempts[-1] if task.attempts else None
            if last and (
                record["state"] != "running" or record["attempt"] != last.record["attempt"]
            ):
                last.over = min(last.over, max(record["at"], record.get("ended", 0) / 1000))
            if record["state"] == "running" and record["attempts"] > len(task.attempts):
                # A worker's main process may run a task before it says that it is ready.
                notes = [logged.get((event, record["attempt"])) for event in ("start", "end")]
                process = self.processes.get(record["owner"], {"pid": None, "group": None})
                task.attempts.append(Attempt(record, process, *notes))

    def cancels_of(self, step):
        return [cancel for scope in step["scopes"] for cancel in self.cancels.get(scope, ())]

    def deadline_of(self, step):
        """The earliest and the latest that its workflow's deadline can be."""
        return self.workflows[step["workflow"]]["deadline"] or (math.inf, math.inf)

    def faults(self, kinds, since, until, process=None):
        """The faults of those kinds that were under way at some time in that span."""
        found = []
        for fault in self.entries["fault"]:
            if fault["kind"].startswith(kinds) and (
                process is None or fault.get("target") in (process["pid"], process["group"])
            ):
                began, ended = self._span(fault)
                found += [{**fault, "lasted": ended - began}] * (began <= until and since <= ended)
        return found

    def _span(self, fault):
        closing = {"freeze": "thaw", "stop": "exited"}.get(fault["kind"].split()[0])
        ends = (
            entry["time"]
            for entry in self.entries.get(closing, ())
            if entry["target"] == fault.get("target") and entry["time"] >= fault["time"]
        )
        return fault.get("began", fault["time"]), next(ends, fault["time"])

    def died(self, attempt):
        """Whether the attempt's process was killed, or was frozen long enough to count as dead:
        for six leases, or for one if a restart of Redis took its connection."""
        span = (attempt.admitted - 0.1, attempt.over + 0.3)
        if self.faults("kill", *span, attempt.process):
            return True
        exits = [
            e["time"] for e in self.entries["exited"] if e["target"] == attempt.process["group"]
        ]
        if exits and exits[0] <= span[1] + LEASE and self.faults("restart redis", *span):
            return (
                True  # Its worker went down with the broker, before the ending could be recorded.
            )
        enough = LEASE / 2 if self.faults("restart redis", *span) else 5.5 * LEASE
        frozen = self.faults("freeze", *span, attempt.process)
        return any(fault["lasted"] >= enough for fault in frozen)
