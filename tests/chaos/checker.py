"""Judges a run against the contract. What really ran comes from the tasks' own log."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

from .driver import GRACE, LEASE
from .evidence import LIVE, Evidence
from .plans import KINDS
from .tasks import ITEMS

#: How far a process's idea of Redis's clock may be out.
SKEW = 0.1
ERRORS = {"cancelled": "Cancelled", "timed_out": "DeadlineExceeded", "unknown": "OutcomeUnknown"}
#: The state that follows from the way a body ended.
STATE_AFTER = {
    "return": "completed",
    "fail": "failed",
    "cancel": "cancelled",
    "deadline": "timed_out",
}


class Checker(Evidence):
    def __init__(self, folder):
        super().__init__(folder)
        #: Each maps a rule, or a tolerated class, to its cases.
        self.violations, self.tolerated = defaultdict(list), defaultdict(list)
        self.stuck = set(self.entries["stuck"][0]["ids"])
        for task in self.tasks.values():
            if task.state is None:
                self.check_never_sent(task)
            elif task.id in self.stuck and self.half_sent(task):
                # Ours, not Celery's: a record is written before its message, and the two cannot
                # be one write. The send never returned, so no caller was given the id.
                self.tolerated["left queued by a task killed in the midst of sending it"].append(
                    task.id
                )
                continue
            elif self.check_one_ending(task):
                self.check_starts(task)
                self.check_state(task)
                self.check_backend(task)
                self.check_hooks(task)
                self.check_progress(task)
            if task.id in self.stuck:
                self.check_stuck(task)
        self.check_the_rest()
        self.check_exits(folder)

    def require(self, holds, rule, id, detail=""):
        if not holds:
            self.violations[rule].append(f"{id} {detail}".strip())
        return holds

    def check_never_sent(self, task):
        sender = task.steps[0]["plan"].get("attempt")
        sent = any(entry["attempt"] == sender for entry in self.entries["sent"])
        ran = self.about("start", task.id)
        self.require(sender and not sent and not ran, "every id has a record", task.id)

    def half_sent(self, task):
        plan = task.steps[0]["plan"]
        if "attempt" not in plan or task.attempts:
            return False
        attempts = self.tasks[plan["id"]].attempts
        sender = next(a for a in attempts if a.record["attempt"] == plan["attempt"])
        sent = any(entry["attempt"] == plan["attempt"] for entry in self.about("sent", plan["id"]))
        return not sent and not sender.end and self.died(sender)

    def check_one_ending(self, task):
        since = task.records[task.records.index(task.ending) :] if task.ending else []
        states = {record["state"] for record in since} | {task.state}
        self.require("unsettled" not in task.records[-1], "every ending is settled", task.id)
        one = task.ending and len(states) == 1
        return self.require(one, "exactly one final state", task.id, sorted(states))

    def check_starts(self, task):
        starts = [attempt.start for attempt in task.attempts if attempt.start]
        admitted = starts == self.about("start", task.id)
        self.require(admitted, "nothing starts without a lease", task.id)
        for before, attempt in zip([None, *task.attempts], task.attempts, strict=False):
            if any(record.get("dead") == attempt.record["attempt"] for record in task.records):
                doomed = any(record.get("doom", {}).get("forced") for record in task.records)
                dead = self.died(attempt) or (doomed and self.had_no_time(task, attempt))
                self.require(dead, "no live attempt is declared dead", task.id)
            if not attempt.start:
                continue
            step, began = self.steps[attempt.start["step"]], attempt.start["time"]
            limits = [(cancel["time"], "cancel") for cancel in self.cancels_of(step)]
            limit, what = min([*limits, (self.deadline_of(step)[1] + 0.005, "deadline")])
            in_time = attempt.admitted <= limit
            if self.require(in_time, f"nothing starts after its {what}", task.id) and began > limit:
                self.tolerated[f"admitted before its {what}, first line run after it"].append(
                    task.id
                )
            for id in step["after"]:
                # Celery sends the next step before it stores a result, so the state may differ.
                ends = [end for end in self.about("end", id) if end["time"] <= began]
                done = any(end["how"] == "return" for end in ends) or self.falls_back(
                    self.tasks[id]
                )
                self.require(done, "a step starts only after those before it", task.id, id)
            if len(step["after"]) > 1 and not step["name"].endswith("link"):
                values = [self.tasks[id].got.get("value") for id in step["after"]]
                received = attempt.start["received"]
                self.require(
                    received == [values], "a chord hands on its results", task.id, received
                )
            if before and before.start and not self.died(before):
                apart = before.end and before.end["time"] <= began
                self.require(apart, "attempts never run side by side", task.id)
                asked = before.how in ("retry", "replace", "requeue")
                self.require(asked, "nothing runs twice", task.id, f"after {before.how}")

    def falls_back(self, task):
        own = task.state in ("timed_out", "unknown") and "source" not in task.ending
        return own and task.steps[0]["kind"] == "optional"

    def check_state(self, task):
        last = task.attempts[-1] if task.attempts else None
        rule, facts = "the state is what happened", f"{task.state} after {last and last.how}"
        if task.state == "completed":
            returned = any(attempt.how == "return" for attempt in task.attempts)
            holds = returned and (last.how == "return" or self.died(last))
        elif last is None or not last.start or last.how in ("retry", "replace", "requeue"):
            holds = self.kept_from_starting(task) or (last and self.lost(task, last))
        elif last.how == "fail" and last.end["error"] != "Planned":
            # Its own code met an outage, as when it sent a subtask.
            holds = self.faults(("restart redis", "freeze redis"), last.admitted, last.end["time"])
            holds = holds and (
                task.state == "failed" or self.has_cause(task) or self.lost(task, last)
            )
            self.tolerated[f"the task's own send raised {last.end['error']}"].append(task.id)
        elif task.state == STATE_AFTER.get(last.how):
            holds = self.has_cause(task) or task.state == "failed"
        elif self.lost(task, last):
            holds = True
        elif task.ending.get("forced") or last.how == "soft limit":
            holds = self.climbed(task, last)
        else:  # An error that escapes after the deadline.
            holds = last.how == "fail" and task.state == "timed_out" and self.has_cause(task)
        self.require(holds, rule, task.id, facts)

    def lost(self, task, attempt):
        """Nobody saw its ending, or it was queued again and then kept from starting."""
        return self.died(attempt) and (task.state == "unknown" or self.kept_from_starting(task))

    def climbed(self, task, attempt):
        at = attempt.end["time"] if attempt.end else task.ending["ended"] / 1000
        return self.has_cause(task, at - GRACE, forced=True)

    def had_no_time(self, task, attempt):
        """Whether the last rung was due. It may hit a task that has just stored its result."""
        states = (replace(task, state=state) for state in ("cancelled", "timed_out"))
        by = attempt.over + 0.3 - 2 * GRACE
        return any(self.has_cause(as_if, by, forced=True) for as_if in states)

    def has_cause(self, task, by=None, forced=False):
        """Whether it had been cancelled, or its time was up, as its state says."""
        by, step = (by or task.ending["ended"] / 1000) + SKEW, task.steps[0]
        cancels = [cancel for cancel in self.cancels_of(step) if cancel["began"] <= by]
        own = min(KINDS[step["kind"]][0].get("budget", float("inf")) for step in task.steps)
        own += task.attempts[0].admitted if task.attempts else float("inf")
        by += 0.3 * any(step["act"] == "retry" for step in task.steps)  # Its countdown.
        late = min(self.deadline_of(step)[0], own) <= by
        if task.state == "cancelled":  # The first cause wins, though a later one may force it.
            return bool(cancels) and (not forced or late or any(c["force"] for c in cancels))
        return task.state == "timed_out" and late

    def kept_from_starting(self, task):
        return self.has_cause(task) or task.state in self.states_before(task)

    def states_before(self, task):
        """The states of all that it waits on, or that sent it and died."""
        found = set()
        for step in task.steps:
            for id in step["after"]:
                before = self.tasks[id]
                if step["name"].endswith("link") or not self.falls_back(before):
                    found |= {before.state} | self.states_before(before)
            sender = self.tasks.get(step["plan"].get("id"))
            if sender and sender is not task and any(map(self.died, sender.attempts)):
                found.add(sender.state)
        return found

    def check_backend(self, task):
        if not self.require("hangs" not in task.got, "no get() hangs", task.id, task.state):
            return
        if self.falls_back(task):
            expected = [{"value": "fallback"}]
        elif task.state == "completed":
            expected = [{"value": task.id}]
        elif task.state == "failed":
            errors = (task.ending.get("error"), "ChordError")
            expected = [{"error": error} for error in errors]
        else:
            expected = [{"error": ERRORS.get(task.state)}]
        agree = task.got in expected
        self.require(agree, "ledger and backend agree", task.id, f"{task.state} but {task.got}")
        stored = [entry for entry in self.history.results[task.id] if entry["status"] != "RETRY"]
        seen = {(entry["status"], str(entry["result"])) for entry in stored}
        if agree and len(seen) == 2 and self.froze_as_it_stored(task):
            self.tolerated["showed a late result until it was put right"].append(task.id)
        elif agree and task.state != "failed":
            self.require(len(seen) == 1, "callers see one ending", task.id, sorted(seen))

    def froze_as_it_stored(self, task):
        """After its last look at its lease. No result backend can make a write depend on that."""
        last = task.attempts[-1] if task.state == "unknown" and task.attempts else None
        if not (last and last.end and task.records[-1].get("late")):
            return False
        freezes = self.faults("freeze", last.end["time"], last.over, last.process)
        return any(freeze["time"] >= last.end["time"] for freeze in freezes)

    def check_hooks(self, task):
        outcomes = self.about("outcome", task.id)
        if task.ending["name"] not in ("chaos.early", "chaos.late") and "source" not in task.ending:
            states = {entry["state"] for entry in outcomes}
            self.require(states == {task.state}, "on_outcome tells the ending", task.id, states)
        errbacks = defaultdict(list)
        for entry in self.about("errback", task.id):
            errbacks[entry["step"]].append(entry)
        for calls in (outcomes, *errbacks.values()):
            for call in calls[:-1]:
                process = next(p for p in self.processes.values() if p["pid"] == call["pid"])
                span = (task.ending["at"] - 1, calls[-1]["time"])
                hit = self.faults(("kill", "freeze"), *span, process)
                # A worker that exits during an outage cannot record that its hooks have run. The
                # driver notices the exit only when it has Redis running again.
                hit = hit or (
                    any(
                        entry["target"] == process["group"] and entry["time"] <= span[1] + LEASE
                        for entry in self.entries["exited"]
                    )
                    and self.faults(("restart redis", "freeze redis"), call["time"] - 1, span[1])
                )
                self.require(hit, "hooks run once", task.id, call["event"])

    def check_progress(self, task):
        for step in task.steps:
            items, effects = (
                [entry for entry in self.about(event, task.id) if entry["step"] == step["name"]]
                for event in ("item", "effect")
            )
            done = {entry["item"] for entry in items}
            cut = sum(self.died(attempt) or attempt.how == "requeue" for attempt in task.attempts)
            self.require(len(items) - len(done) <= cut, "only the item in hand repeats", task.id)
            self.require(len(effects) <= 1, "no effect repeats", task.id)
            if items and task.state == "completed":
                self.require(len(done) == ITEMS and effects, "no item is skipped", task.id)

    def check_stuck(self, task):
        """It was still live when all had gone quiet. Only Celery's own losses excuse that."""
        quiet = self.entries["stuck"][0]["time"]
        record = [r for r in task.records if r["at"] < quiet and r["state"] in LIVE][-1]
        if record.get("unsent"):
            waits = [id for step in task.steps for id in step["after"] if id in self.stuck]
            if self.require(waits, "nobody hangs", task.id, "was never sent"):
                self.tolerated["waited on a lost message"].append(task.id)
            return
        copies = [m for m in self.history.messages[task.id] if m["gen"] == record["gen"]]
        fate, at = (copies[-1]["fate"], copies[-1]["at"]) if copies else ("unsent", record["at"])
        near = (at - 0.5, at + 2 * LEASE)
        dropped = self.faults(("kill worker", "restart redis", "stop"), *near)
        if fate == "popped" and (dropped or self.killed_while_frozen(at)):
            self.tolerated["lost by the broker between its pop and its note"].append(task.id)
        elif fate == "acknowledged" and not record.get("ran") and self.faults("kill worker", *near):
            self.tolerated["acknowledged early, worker killed before the start"].append(task.id)
        else:
            self.require(False, "nobody hangs", task.id, f"{record['state']}, its message {fate}")

    def killed_while_frozen(self, at):
        """A frozen worker's open fetch still pops a message, which a later kill then loses."""
        for freeze in self.faults("freeze worker", at - 0.5, at + 0.5):
            worker = dict.fromkeys(("pid", "group"), freeze["target"])
            if self.faults("kill worker", at, freeze["time"] + freeze["lasted"], worker):
                return True
        return False

    def check_the_rest(self):
        for entry in self.entries["held"]:
            self.require("hangs" not in entry["got"], "no get() hangs", entry["workflow"])
        counts = defaultdict(Counter)
        for task in self.tasks.values():
            counts[task.steps[0]["workflow"]].update(filter(None, [task.state]))
        for entry in self.entries["block"]:
            same = entry["tasks"] == counts[entry["workflow"]]
            self.require(same, "a block counts its tasks", entry["workflow"], entry["tasks"])
        for key in self.entries["keys"][0]["lasting"]:
            self.require(key.startswith("_kombu.binding"), "every key expires", key)
        resumable = [task.records[-1] for task in self.tasks.values() if task.records]
        resumable = [r for r in resumable if r.get("resumable") and r["state"] != "completed"]
        needed = {f"budget:k:{r['tag']}" for r in resumable}
        needed |= {f"budget:b:{r.get('body')}" for r in resumable}
        for key in {key.decode() for key in self.history.kept} - needed:
            self.require(False, "kept messages are deleted", key)

    def check_exits(self, folder):
        """A worker may exit unasked only by a crash in kombu or by Celery's own choice."""
        logs = "".join(path.read_text(errors="replace") for path in folder.glob("worker*.log"))
        crashes = re.findall(r"Unrecoverable error.*?(?=\n\[\d{4}-|\Z)", logs, re.DOTALL)
        for crash in crashes:
            foreign = "kombu/transport/redis.py" in crash and "budgeted_tasks/" not in crash
            killed = re.search(rf"\(SIGKILL\)'\n.*{re.escape(crash)}", logs)
            if killed and "Could not start worker processes" in crash:
                self.tolerated["workers gave up, as a child was killed at start-up"].append(crash)
            elif self.require(foreign, "no worker crashes", crash.partition("\n")[0]):
                self.tolerated["workers crashed in kombu as Redis went away"].append(crash)
        unasked = []
        for entry in self.entries["exited"]:
            worker = {"pid": entry["target"], "group": entry["target"]}
            asked = self.faults(("kill", "stop"), 0, entry["time"], worker)
            if not asked:
                unasked.append(entry["target"])
        # Matched by number, since a worker can take a minute to wind down after its crash.
        self.require(len(unasked) <= len(crashes), "no worker crashes", "", unasked)

    def report(self):
        def tally(items):
            return ", ".join(f"{count} {name}" for name, count in Counter(items).most_common())

        states = [task.state for task in self.tasks.values() if task.state]
        faults = [fault["kind"] for fault in self.entries["fault"]]
        lines = [
            f"{len(states)} tasks in {len(self.workflows)} workflows: {tally(states)}",
            f"{len(self.entries['start'])} attempts, {len(self.entries['cancel'])} cancels, "
            f"{len(self.entries['doubled'])} doubled messages",
            f"{len(faults)} faults: {tally(faults)}",
        ]
        lines += [f"Tolerated: {len(ids)} {name}" for name, ids in self.tolerated.items()]
        for rule, cases in self.violations.items():
            lines += [
                f"VIOLATED {len(cases)} times: {rule}",
                *(f"    {case}" for case in cases[:8]),
            ]
        return "\n".join([*lines, f"{sum(map(len, self.violations.values()))} violations"])
