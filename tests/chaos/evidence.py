"""The log, the final statuses and Redis's history, joined by task id. Nothing here reads the
ledger's keys."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from . import log
from .history import History

#: The faults that keep a worker from the ledger's Redis: those that close its connections, and all.
DISCONNECTS = ("restart redis", "cut", "crowd redis", "fail over", "lose writes")
OUTAGES = (*DISCONNECTS, "freeze redis", "fill redis", "demote redis", "evict keys", "reshard")
#: Those that Redis notices. It still sees the connection of a worker that is cut off silently.
HANG_UPS = ("cut link", *(kind for kind in DISCONNECTS if kind != "cut"))
#: The ways in which a body asks for another attempt.
GOES_ON = ("retry", "replace", "requeue")
#: What `get()` raises for a task that was stopped.
ERRORS = {"cancelled": "Cancelled", "timed_out": "DeadlineExceeded", "unknown": "OutcomeUnknown"}


@dataclass
class Attempt:
    """What a task's body logged as it began and ended. Each entry names its process."""

    start: dict
    end: dict | None
    #: When the next attempt began, or the task ended.
    over: float = math.inf

    @property
    def began(self):
        return self.start["time"]

    @property
    def how(self):
        return self.end and self.end["how"]


@dataclass
class Task:
    id: str
    #: More than one if it was replaced.
    steps: list = field(default_factory=list)
    attempts: list = field(default_factory=list)
    #: Its last status, with times in Unix seconds; empty if it has none.
    status: dict = field(default_factory=dict)
    got: dict | None = None

    @property
    def state(self):
        return self.status.get("state")

    @property
    def plain(self):
        return any(step["kind"] == "plain" for step in self.steps[:1])  # A story's have none.

    @property
    def ended(self):
        return self.status.get("ended_at") or math.inf

    @property
    def last(self):
        return self.attempts[-1] if self.attempts else None


class Evidence:
    def __init__(self, folder):
        self.entries, self._about = defaultdict(list), defaultdict(list)
        for entry in log.read(folder):
            self.entries[entry["event"]].append(entry)
            self._about[entry["event"], entry.get("id")].append(entry)
        self.history, (setup,) = History(folder, self.entries), self.entries["setup"]
        self.setup, self.lease = setup["name"], setup["lease"]
        #: The faults that Celery meets too.
        self.celerys_outages = OUTAGES if self.setup == "redis" else ()
        self.workflows = {entry["name"]: entry for entry in self.entries["workflow"]}
        self._extending, self._extended = (
            {entry["workflow"]: entry for entry in self.entries[event]}
            for event in ("extending", "extended")
        )
        self.cancels, self.steps, self.tasks = defaultdict(list), {}, {}
        for cancel in self.entries["cancel"]:
            self.cancels[cancel["scope"]].append(cancel)
        for plan in self.entries["plan"]:
            for step in plan["steps"]:
                self.steps[step["name"]] = step = {**step, "plan": plan}
                self.tasks.setdefault(step["id"], Task(step["id"])).steps.append(step)
        self._faults = [{**fault, **self._span(fault)} for fault in self.entries["fault"]]
        for task in self.tasks.values():
            self.join(task)

    def about(self, event, id):
        return self._about.get((event, id), [])

    def join(self, task):
        (final,) = self.about("final", task.id)
        task.status, task.got = final["status"] or {}, final["got"]
        ends = {end["attempt"]: end for end in self.about("end", task.id)}
        for start in self.about("start", task.id):
            attempt, before = Attempt(start, ends.get(start["attempt"]), task.ended), task.last
            task.attempts.append(attempt)
            if before and before.how not in GOES_ON and (frozen := self._frozen_at(start, before)):
                attempt.start = {**start, "time": frozen}
        task.attempts.sort(key=lambda attempt: attempt.began)
        for attempt, then in pairwise(task.attempts):
            attempt.over = then.began

    def _frozen_at(self, start, other):
        """When an attempt was admitted, if its worker then froze before the body's first line,
        and for so long that another has run in its place."""
        freezes = self.faults("freeze worker", start["time"] - self.lease / 2, start["time"], start)
        fetches = (e for e in self.about("fetched", start["id"]) if e["worker"] == start["worker"])
        fetched = min((fetch["time"] for fetch in fetches), default=0)
        long = (
            freeze["began"]
            for freeze in freezes
            if fetched < freeze["began"] + 1
            and other.began - freeze["began"] >= self._leases_to_die(freeze, other) * self.lease
        )
        return next(long, None)

    def _leases_to_die(self, freeze, other):
        """Fewer if the frozen worker's connections were closed before the other attempt began."""
        closed = self.faults(HANG_UPS, freeze["began"], other.began, {"worker": freeze["victim"]})
        return 0.5 if closed else 5.5

    def sender_of(self, step):
        """The task and the attempt that sent a step's workflow, unless the driver did."""
        plan = step["plan"]
        if "attempt" not in plan:
            return None, None
        task = self.tasks[plan["id"]]
        return task, next(a for a in task.attempts if a.start["attempt"] == plan["attempt"])

    def was_sent(self, plan):
        """Whether a task's call to send these subtasks returned."""
        return any(sent["attempt"] == plan["attempt"] for sent in self.about("sent", plan["id"]))

    def cancels_of(self, step, *, surely=False):
        """The cancels and revokes that may reach a step, or that must."""
        outer = step["outer"][surely]
        return [
            cancel
            for depth, scope in enumerate(step["scopes"])
            for cancel in self.cancels.get(scope, ())
            if depth >= outer or not cancel["revoke"]
        ]

    def deadline_of(self, step):
        """The earliest and the latest that its workflow's deadline can be."""
        name = step["workflow"]
        earliest, latest = self.workflows[name]["deadline"] or (math.inf, math.inf)
        asked, answer = self._extending.get(name), self._extended.get(name)
        if not asked or (answer and not answer["granted"] and not self._had_ended_unheard(asked)):
            return earliest, latest
        return earliest + asked["by"] * self.was_surely_extended(name), latest + asked["by"]

    def _had_ended_unheard(self, asked):
        """Whether an outage kept the ending of the extended task from the ledger. Its workflow is
        then extended, but its own status lists only the extensions from before its ending."""
        workflow = self.workflows[asked["workflow"]]
        ended = self.tasks[workflow["first"]].ended
        if workflow["block"] or ended > asked["time"] + 0.1:
            return False
        outages = self.faults(OUTAGES, ended, ended)
        return any(asked["time"] < outage["ended"] + self.lease for outage in outages)

    def was_surely_extended(self, name):
        """In good time, and with no fault that could keep a running task from hearing of it."""
        answer, (earliest, _) = self._extended.get(name), self.workflows[name]["deadline"]
        if not (answer and answer["granted"] and answer["time"] < earliest - self.lease / 2):
            return False
        deaf = ("freeze", "kill worker", *OUTAGES)
        return not self.faults(deaf, answer["time"] - self.lease / 2, earliest)

    def faults(self, kinds, since, until, process=None):
        """The faults of those kinds that were under way at some time in that span. `process` is
        an entry that it logged, or has only its `worker`."""
        return [
            fault
            for fault in self._faults
            if fault["kind"].startswith(kinds)
            and fault["began"] <= until
            and since <= fault["ended"]
            and (process is None or _hits(fault, process))
        ]

    def _span(self, fault):
        closing = {"freeze": "thaw", "cut": "thaw", "stop": "exited"}.get(fault["kind"].split()[0])
        ends = (
            entry["time"]
            for entry in self.entries.get(closing, ())
            if entry["target"] == fault.get("target") and entry["time"] >= fault["time"]
        )
        return {"began": fault.get("began", fault["time"]), "ended": next(ends, fault["time"])}

    def went_down(self, process, since, until):
        """Whether the process was killed, or its worker exited as it lost the broker."""
        if self.faults("kill", since, until, process):
            return True
        # A worker that crashes takes a while to wind down.
        return bool(self.faults(OUTAGES, since - self.lease, until, process)) and any(
            _hits(entry, process) and since <= entry["time"] <= until + 2 * self.lease
            for entry in self.entries["exited"]
        )

    def seemed_dead(self, process, since, until):
        """Whether it went down, or its whole worker was silent for long enough to count as dead:
        for six leases, or for one if it had lost its connection too."""
        lost = self.faults(DISCONNECTS, since, until, process)
        silences = self.faults(("freeze worker", "cut", "crowd redis"), since, until, process)
        enough = self.lease / 2 if lost else 5.5 * self.lease
        silent = sum(fault["ended"] - fault["began"] for fault in silences) >= enough
        return silent or self.went_down(process, since, until)

    def was_silent_for_dead(self, process, at):
        """Whether its worker froze or was cut off about then, or came back, and was away for long
        enough to count as dead."""
        near = (at - 2 * self.lease, at + self.lease / 2, process)
        for stall in self.faults(("freeze worker", "cut"), *near):
            is_gone = self.faults(HANG_UPS, stall["began"], stall["ended"], process)
            if stall["ended"] - stall["began"] >= (1 if is_gone else 5.5) * self.lease:
                return True
        return False

    def _stored_at(self, attempt):
        """Celery sends `task_postrun` once it has stored the result, which can take a while."""
        if not attempt.end:
            return math.inf
        at, pid = attempt.end["time"], attempt.start["pid"]
        after = (e["time"] for e in self.about("postrun", attempt.start["id"]) if e["pid"] == pid)
        return min([at + self.lease, *(time for time in after if time >= at)])

    def went_down_at_its_end(self, attempt):
        """In its body, or so soon after it that its ending may not have reached Redis."""
        until = self._stored_at(attempt) + self.lease / 2
        for stall in self.faults(("freeze", *OUTAGES), attempt.began, math.inf, attempt.start):
            if stall["began"] <= until:
                until = max(until, stall["ended"] + self.lease)
        return self.went_down(attempt.start, attempt.began - self.lease / 2, until)

    def died(self, attempt):
        return self.seemed_dead(attempt.start, attempt.began - self.lease / 2, attempt.over + 0.3)


def _hits(fault, process):
    if fault.get("victim") is None:
        return True  # Redis serves them all.
    if "pid" not in process or fault.get("kind", "").startswith("cut"):
        return fault["victim"] == process["worker"]
    return fault["target"] in (process["pid"], process["group"])
