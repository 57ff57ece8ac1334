"""What the ledger promises, as plain values. Times are milliseconds."""

import math
from dataclasses import dataclass, field

LEASE = 3000
#: Each task's scopes, its own chain last. "first" and "next" are a chain, named by its last step.
SCOPES = {
    "first": ("block", "next"),
    "next": ("block", "next"),
    "member": ("block", "member"),
    "alone": ("alone",),
}


@dataclass
class Task:
    state: str = "queued"
    gen: int = 0
    unsent: bool = False
    deadline: float = math.inf
    #: Cancels before this time are forgotten.
    since: int = 0
    attempts: int = 0
    attempt: str | None = None
    #: The generation that the attempt runs, and that of a copy which arrived meanwhile.
    ran: int | None = None
    parked: int | None = None
    #: The attempt that a reaper has taken over.
    dead: str | None = None
    doomed: bool = False
    deaths: int = 0
    owner: str | None = None
    lease: int | None = None
    renewed: int | None = None
    unsettled: bool = False
    resend: bool = False
    inherited: bool = False

    @property
    def final(self):
        return self.state not in ("queued", "running")


@dataclass
class Model:
    now: int
    tasks: dict = field(default_factory=dict)
    flags: dict = field(default_factory=dict)
    connected: set = field(default_factory=set)
    last_pulse: int = 0
    calm_until: int = 0

    def cancelled_at(self, id):
        times = [self.flags[name] for name in (id, *SCOPES[id]) if name in self.flags]
        return min((at for at in times if at >= self.tasks[id].since), default=None)

    def refusal(self, id):
        """The first cause wins."""
        cancelled, deadline = self.cancelled_at(id), self.tasks[id].deadline
        if cancelled is not None and cancelled <= deadline:
            return "cancelled"
        return "timed_out" if deadline <= self.now else None

    def hold(self, task, owner):
        task.owner, task.renewed = owner, owner and self.now
        task.lease = self.now + (LEASE if owner else 0)

    def release(self, task):
        task.owner = task.lease = task.renewed = None
        task.unsettled = task.resend = False

    def end(self, task, state, owner=None):
        assert not task.final
        task.state, task.unsettled, task.deaths = state, True, 0
        task.resend = task.doomed = False
        task.parked = task.ran = None
        self.hold(task, owner)

    def end_if_refused(self, id, owner=None):
        if state := self.refusal(id):
            self.end(self.tasks[id], state, owner)
        return bool(state)

    def pulse(self):
        if self.now - self.last_pulse > LEASE / 3:
            self.calm_until = self.now + LEASE
        self.last_pulse = self.now

    def call(self, id, deadline):
        """A caller sends a task that is new or has ended."""
        since = self.now if id in self.tasks else 0
        if id == "first" and ("next" not in self.tasks or self.tasks["next"].final):
            self.tasks["next"] = Task(unsent=True, deadline=deadline, since=since)
        if id in self.flags:
            self.flags.setdefault(SCOPES[id][-1], self.flags[id])
        self.tasks[id] = Task(gen=self.now, deadline=deadline, since=since)
        return "refuse" if self.end_if_refused(id) else "send"

    def step(self):
        task = self.tasks["next"]
        if task.final:
            return "drop"
        if task.unsent:
            task.unsent, task.gen = False, self.now
            return "refuse" if self.end_if_refused("next") else "send"
        return "send"

    def retry(self, id, attempt):
        task = self.tasks[id]
        if task.final or task.attempt != attempt:
            return "drop"
        if self.refusal(id):
            return "refuse"
        task.gen = self.now
        return "send"

    def resend(self, id):
        task = self.tasks[id]
        if not task.resend:
            return "drop"
        task.gen = self.now
        return "refuse" if self.end_if_refused(id) else "send"

    def start(self, id, gen, attempt, owner):
        task = self.tasks[id]
        if task.final or gen < task.gen:
            return "drop"
        if task.state == "running":
            return "busy"
        if self.end_if_refused(id, owner):
            return "refuse"
        task.state, task.attempt, task.ran = "running", attempt, gen
        task.attempts, task.resend = task.attempts + 1, False
        self.hold(task, owner)
        return "run"

    def is_live(self, id, attempt):
        return self.tasks[id].state == "running" and self.tasks[id].attempt == attempt

    def beat(self, id, attempt, owner):
        self.pulse()
        if self.is_live(id, attempt) and not self.tasks[id].doomed:
            self.hold(self.tasks[id], owner)

    def finish(self, id, state, owner, *, settled=False, resend=False, death=False):
        """By the live attempt, or after a `death` by the reaper in its place."""
        task = self.tasks[id]
        retried = task.gen > task.ran and not death
        if state != "queued" and not (retried and state in ("completed", "failed")):
            self.end(task, state, owner)
            return self.release(task) if settled else None
        if death:
            task.deaths += 1
            task.gen = task.gen if task.parked == task.gen else task.ran
        resend = (resend and not retried) or task.parked == task.gen
        self.release(task)
        task.state, task.parked, task.ran, task.doomed = "queued", None, None, False
        if not self.end_if_refused(id, owner) and resend:
            task.resend = True
            self.hold(task, owner)

    def cancel(self, name):
        scope = SCOPES[name][-1] if name in self.tasks else name
        self.flags[scope] = self.now
        waiting = [
            id
            for id, task in self.tasks.items()
            if scope in SCOPES[id] and task.state == "queued" and not task.unsent
        ]
        return {id for id in waiting if self.end_if_refused(id)}

    def reap(self, reaper):
        self.pulse()
        taken = set()
        for id, task in self.tasks.items():
            waits = task.state == "queued" and not task.unsent and task.lease is None
            if waits and task.deadline <= self.now:
                self.end_if_refused(id)
            if task.lease is None or task.lease > self.now or not self.is_abandoned(task):
                continue
            if task.state == "running":
                task.dead = task.dead if task.attempt == task.owner else task.attempt
                task.attempt = reaper
            elif task.owner:
                task.deaths += 1
            self.hold(task, reaper)
            taken.add(id)
        return taken

    def is_abandoned(self, task):
        if task.owner is None:
            return True
        gone, silent = task.owner not in self.connected, self.now - task.renewed
        if task.doomed and task.attempt != task.owner:
            return gone or silent >= 2000
        return self.now >= self.calm_until and (gone or silent >= 6 * LEASE)

    def park(self, id, gen, death):
        task = self.tasks[id]
        if task.final or gen < task.gen:
            return
        task.deaths += death
        if task.state == "running":
            task.parked = task.gen
        elif death and task.deaths >= 3:
            self.end(task, "unknown")
        elif not task.resend:
            task.resend = True
            self.hold(task, None)

    def doom(self, id, gen, attempt):
        """The attempt's process has died, and the broker will not bring its message back."""
        task = self.tasks[id]
        if task.state == "running" and attempt in (task.attempt, task.dead):
            if not task.doomed and attempt == task.attempt:
                task.lease = task.renewed = self.now
            task.doomed = True
            return "doomed"
        if task.state == "queued" and (task.dead, task.gen) == (attempt, gen) and not task.resend:
            self.end(task, "unknown")
        return "over" if task.final or attempt in (task.attempt, task.dead) else "unstarted"

    def inherit(self, state, unsure):
        task = self.tasks["next"]
        if task.state == "queued" and (task.unsent or (unsure and not task.attempts)):
            self.end(task, state)
            self.release(task)
            task.inherited = True

    def settled(self, id, owner):
        task = self.tasks[id]
        if task.owner == owner and task.state != "running":
            self.release(task)
