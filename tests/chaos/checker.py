"""Judges a run against the contract. What really ran comes from the tasks' own log."""

import math
from collections import Counter, defaultdict

from . import dropped, exits, hooks, losses, repeats
from .driver import GRACE
from .evidence import ERRORS, GOES_ON, OUTAGES, Evidence
from .plans import KINDS
from .stories import LIVE
from .tasks import ITEMS

#: How far a process's idea of Redis's clock may be out.
SKEW = 0.1
#: How long a busy machine may take from admitting an attempt to its first line.
LAG = 1.0
#: The state that follows from the way a body ended.
STATE_AFTER = {
    "return": "completed",
    "fail": "failed",
    "cancel": "cancelled",
    "deadline": "timed_out",
}
#: A task that has died this often without progress is given up.
MAX_DEATHS = 3


class Checker(Evidence):
    def __init__(self, folder):
        super().__init__(folder)
        #: Each maps a rule, or a tolerated class, to its cases.
        self.violations, self.tolerated = defaultdict(list), defaultdict(list)
        #: How long each message that a dead worker held took to reach another.
        self.handed_on = []
        self.dropped = dropped.Dropped(self)
        plain = [task for task in self.tasks.values() if task.plain]
        self.with_plain_tasks = {task.steps[0]["workflow"] for task in plain}
        self.stuck = set(self.entries["stuck"][0]["ids"])
        self.stuck |= {t.id for t in plain if "hangs" in t.got and not self.never_sent(t)}
        self.unheard_of = {t.id for t in self.tasks.values() if not t.state and "hangs" in t.got}
        for task in self.tasks.values():
            self.check(task)
        for plan in self.entries["plan"]:
            self.check_send(plan)
        repeats.check(self)
        self.check_extensions()
        exits.check_handed_on(self)
        self.check_the_rest()
        exits.check_crashes(self, folder)

    def require(self, holds, rule, id, detail=""):
        if not holds:
            excuse = self.dropped.excuse(rule, id)
            cases = self.tolerated[f"{excuse}: {rule}"] if excuse else self.violations[rule]
            cases.append(f"{id} {detail}".strip())
        return holds

    def check(self, task):
        if task.id in self.stuck:
            reason = losses.explain(self, task, self.stuck)
            if self.require(reason, "nobody hangs", task.id):
                self.tolerated[reason].append(task.id)
        self.check_order(task)
        if task.plain:
            self.check_plain(task)
        elif task.state is None:
            # What is sent in an outage gets its status when its message arrives.
            if reason := not self.never_sent(task) and losses.explain(self, task, self.unheard_of):
                self.tolerated[reason].append(task.id)
            self.require(reason or self.never_sent(task), "every id has a status", task.id)
        elif losses.gave_up_waiting(self, task):
            self.tolerated[losses.SHUT_DOWN].append(task.id)
        elif self.require(task.ended < math.inf, "every task ends", task.id, task.state):
            self.check_starts(task)
            self.check_state(task)
            self.check_backend(task)
            self.check_progress(task)
            hooks.check(self, task)

    def never_sent(self, task):
        plan = task.steps[0]["plan"]
        unsent = "attempt" in plan and not self.was_sent(plan)
        return unsent and not self.history.messages[task.id] and task.state is None

    def stops_of(self, step):
        """From when, and why, a step must not start."""
        cancels = self.cancels_of(step, surely=True)
        stops = [(c["time"], "revoke" if c["revoke"] else "cancel") for c in cancels]
        return min([*stops, (self.deadline_of(step)[1] + 0.005, "deadline")])

    def check_order(self, task):
        for attempt in task.attempts:
            step = self.steps[attempt.start["step"]]
            for before in map(self.tasks.get, step["after"]):
                # Celery sends the next step before it stores a result, so the state may differ.
                ends = [a.end["time"] for a in before.attempts if a.how == "return"]
                done = min(ends, default=math.inf) <= attempt.began or self.fell_back(before)
                self.require(done, "a step starts only after those before it", task.id, before.id)
                if task.plain and ends and not before.plain:
                    limit, what = self.stops_of(step)
                    in_time = min(ends) <= limit or self.was_sent_unasked(task, min(ends))
                    self.require(in_time, f"no step is sent after its {what}", task.id)
            if len(step["after"]) > 1 and not step["name"].endswith("link"):
                members = map(self.tasks.get, step["after"])
                values = ["fallback" if self.fell_back(each) else each.id for each in members]
                got = attempt.start["received"]
                self.require(got == [values], "a chord hands on its results", task.id, got)

    def was_sent_unasked(self, task, since):
        """In an outage of the ledger alone. Stock Celery never asks."""
        sends = self.about("published", task.id)[:1]
        return any(self.faults(OUTAGES, since, send["time"], send) for send in sends)

    def was_sent_twice_unasked(self, task):
        """By two runs of a plain step, when the ledger could not say that it had been sent."""
        before = map(self.tasks.get, task.steps[0]["after"])
        sends = self.about("published", task.id)
        unasked = [send for send in sends if self.faults(OUTAGES, send["time"], send["time"], send)]
        is_doubled = any(each.plain and len(each.attempts) > 1 for each in before)
        return is_doubled and len(sends) > 1 and bool(unasked)

    def check_plain(self, task):
        """It is never stopped, and runs as often as the broker delivers it."""
        hows = {attempt.how for attempt in task.attempts}
        self.require(hows <= {"return", "fail", "retry", None}, "no plain task is stopped", task.id)
        copies = len(self.history.messages[task.id])
        self.require(len(task.attempts) <= copies, "nothing runs twice", task.id)
        if "value" in task.got:
            self.require("return" in hows, "the state is what happened", task.id, hows)
        elif hows == {"return"} and "error" in task.got:
            kinds = ("kill", *self.celerys_outages)
            hit = self.faults(kinds, task.last.began, task.last.end["time"] + LAG)
            self.require(hit, "the state is what happened", task.id, task.got)

    def check_starts(self, task):
        counted = len(task.attempts) <= task.status["attempts"]
        self.require(counted, "the status counts every attempt", task.id)
        for before, attempt in zip([None, *task.attempts], task.attempts, strict=False):
            limit, what = self.stops_of(self.steps[attempt.start["step"]])
            admitted = task.status["started_at"] or math.inf
            if before:  # A status has the time of the first start alone.
                near = (attempt.began - LAG, attempt.began, attempt.start)
                stalls = self.faults(("freeze", *OUTAGES), *near)
                admitted = min([attempt.began, *(fault["began"] for fault in stalls)]) - LAG
            self.require(admitted <= limit, f"nothing starts after its {what}", task.id)
            if before and not self.died(before):
                apart = before.end and before.end["time"] <= attempt.began
                self.require(apart, "attempts never run side by side", task.id)
                asked = before.how in GOES_ON or self.was_sent_twice_unasked(task)
                self.require(asked, "nothing runs twice", task.id, f"after {before.how}")

    def check_send(self, plan):
        """A budgeted task's send must raise if a stop has come that refuses its subtasks."""
        if "attempt" not in plan or not self.was_sent(plan) or self.tasks[plan["id"]].plain:
            return
        first = [self.steps[step["name"]] for step in plan["steps"] if not step["after"]]
        limit, what = self.stops_of(first[0])
        budgeted = any(step["kind"] != "plain" for step in first)
        unasked = self.faults(OUTAGES, plan["time"] - 2 * LAG, plan["time"] + LAG, plan)
        if budgeted and not unasked:
            self.require(plan["time"] <= limit, "a send under a stop raises", plan["id"], what)

    def has_own_ending(self, task):
        """As opposed to that of a step before it."""
        if len(task.steps) > 1:  # It was replaced, and its last step may not have been reached.
            stopped_midway = task.last.start["step"] != task.steps[-1]["name"]
            return not (task.last.how == "replace" or stopped_midway)
        return task.status.get("queued_at") is not None

    def falls_back(self, task):
        # A step that is `unknown` and never started has the ending of one that died before it.
        died = task.state == "unknown" and task.status["attempts"]
        stopped = (died or task.state == "timed_out") and self.has_own_ending(task)
        return stopped and task.steps[0]["kind"] == "optional"

    def fell_back(self, task):
        """Also if its real ending came later, when its chord had gone on."""
        is_optional = task.steps[0]["kind"] == "optional"
        # Its status is gone, or a failover has lost its ending.
        at = task.last and task.last.how == "deadline" and task.last.end["time"]
        is_lost = task.state is None or (at and self.faults("lose writes", at, at + 1))
        unread = is_lost and task.got == {"value": "fallback"}
        return self.falls_back(task) or (is_optional and (unread or self.came_back(task)))

    def check_state(self, task):
        last = task.last
        rule, facts = "the state is what happened", f"{task.state} after {last and last.how}"
        # The soft limit can land just as the body logs its end, and then that line is missing.
        unlogged = last and not last.end and task.status["error"] == "SoftTimeLimitExceeded"
        soft_limited = unlogged or (last and last.how == "soft limit")
        if task.state == "completed":
            returned = any(attempt.how == "return" for attempt in task.attempts)
            holds = returned and (last.how == "return" or self.died(last))
        elif self.died_unseen(task):
            holds = True
        elif last is None or last.how in GOES_ON or self.was_killed_replacing(task):
            holds = self.kept_from_starting(task) or (last and self.lost(task, last))
        elif last.how == "fail" and last.end["error"] != "Planned":
            # Its own code met an outage, as when it sent a subtask.
            holds = self.faults(
                self.celerys_outages, last.began - LAG, last.end["time"], last.start
            )
            holds = holds and (
                task.state == "failed" or self.has_cause(task) or self.lost(task, last)
            )
            self.tolerated["a task's own send raised, as the broker was away"].append(task.id)
        elif task.state == STATE_AFTER.get(last.how):
            holds = self.has_cause(task) or task.state == "failed"
        elif self.lost(task, last):
            holds = True
        elif last.how in ("cancel", "deadline") and self.was_replacing(task):
            holds = self.has_cause(task)  # The new workflow may have met the other stop first.
        elif task.status["forced"] or soft_limited:
            at = last.end["time"] if last.end else task.ended
            holds = self.has_cause(task, at - GRACE, forced=True)
        else:  # An error that escapes after the deadline.
            holds = last.how == "fail" and task.state == "timed_out" and self.has_cause(task)
        self.require(holds, rule, task.id, facts)
        if task.state == "unknown" and self.has_own_ending(task) and task.status["attempts"]:
            self.check_given_up(task)

    def was_replacing(self, task):
        start = task.last.start
        began = any(plan["attempt"] == start["attempt"] for plan in self.about("plan", task.id))
        return began and self.steps[start["step"]]["act"] == "replace"

    def was_killed_replacing(self, task):
        """By the ladder, when its id had already taken the ending of the new workflow."""
        is_due = self.was_replacing(task) and self.has_cause(task, forced=True)
        return is_due and task.last.end is None and task.status["forced"]

    def died_unseen(self, task):
        """An attempt was admitted, and its process died before the body's first line."""
        status = task.status
        if task.state != "unknown" or status["attempts"] <= len(task.attempts):
            return False
        worker = {"worker": status["worker"].partition("@")[0]}
        return self.seemed_dead(worker, status["started_at"] - SKEW, task.ended)

    def check_given_up(self, task):
        """Stock Celery finishes an `acks_late` task, unless only its pool process is killed."""
        options = KINDS[task.status["name"].removeprefix("chaos.")][0]
        if not options.get("acks_late") or task.status["attempts"] >= MAX_DEATHS:
            return
        worker = {"worker": task.status["worker"].partition("@")[0]}
        killed = self.faults("kill child", task.status["started_at"] - SKEW, task.ended, worker)
        excused = killed and not options.get("reject_on_worker_lost")
        self.require(excused, "an acks_late task is not given up", task.id)

    def lost(self, task, attempt):
        """Nobody saw its ending, or it was queued again and then kept from starting."""
        if task.state == "unknown" and attempt.how in STATE_AFTER and self.has_own_ending(task):
            return self.went_down_at_its_end(attempt)  # Or its ending would have replaced that.
        return self.died(attempt) and (task.state == "unknown" or self.kept_from_starting(task))

    def has_cause(self, task, by=None, forced=False):
        """Whether it had been cancelled, or its time was up, as its state says."""
        by, step = (by or task.ended) + SKEW, task.steps[0]
        cancels = [cancel for cancel in self.cancels_of(step) if cancel["began"] <= by]
        own = min(KINDS[step["kind"]][0].get("budget", math.inf) for step in task.steps)
        own += task.status["started_at"] or math.inf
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
            for before in map(self.tasks.get, step["after"]):
                if step["name"].endswith("link") or not self.falls_back(before):
                    found |= {before.state} | self.states_before(before)
                if self.came_back(before):  # Its workflow stays stopped.
                    found.add("unknown")
                results = self.history.results[before.id] if before.plain else ()
                found |= {"failed" for result in results if result["status"] == "FAILURE"}
                revoked = any(result["status"] == "REVOKED" for result in results)
                if revoked and self.cancels_of(before.steps[0]):
                    found.add("cancelled")  # It was never sent, and its status may be gone.
                if before.plain and any(losses.met_an_outage(self, a) for a in before.attempts):
                    found.add("failed")  # Celery could not store that.
            sender, attempt = self.sender_of(step)
            if sender and sender is not task and self.died(attempt):
                found.add(sender.state)
            cut_short = (
                sender
                and sender is not task
                and (self.died(attempt) or attempt.how == "fail" or sender.status.get("forced"))
            )
            if cut_short and len(step["after"]) > 1 and not self.was_sent(step["plan"]):
                found.add("unknown")  # It stopped between two members of this body's chord.
        return found

    def check_backend(self, task):
        if not self.require("hangs" not in task.got, "no get() hangs", task.id, task.state):
            return
        if self.falls_back(task):
            expected = [{"value": "fallback"}]
        elif task.state == "completed":
            expected = [{"value": task.id}]
        elif task.state == "failed":
            # A status that has taken its state from the result backend names no error.
            named = task.status["error"] or (not task.attempts and task.got.get("error"))
            expected = [{"error": error} for error in (named, "ChordError")]
            if losses.failed_twice(self, task):
                expected.append({"error": self.history.results[task.id][-1]["result"]})
        else:
            expected = [{"error": ERRORS.get(task.state)}]
        if task.state != "completed" and self.fell_back(task):
            expected.append({"value": "fallback"})  # Only a completion replaces it.
        agree = task.got in expected
        self.require(agree, "status and backend agree", task.id, f"{task.state} but {task.got}")
        stored = [entry for entry in self.history.results[task.id] if entry["status"] != "RETRY"]
        seen = {(entry["status"], str(entry["result"])) for entry in stored}
        if self.came_back(task):
            seen = {entry for entry in seen if not {"OutcomeUnknown", "fallback"} & set(entry)}
        ends = [attempt.end for attempt in task.attempts if attempt.end]
        if len(seen) > 1 and any(self.was_silent_for_dead(end, end["time"]) for end in ends):
            self.tolerated["Celery stored the result of an attempt that had thawed"].append(task.id)
            return
        if len(seen) > 1 and self.was_revoked_as_on_stock(task):
            seen -= {("REVOKED", "TaskRevokedError")}
        if task.state == "failed":  # Celery may store a chord's error over a member's.
            seen = {status for status, _ in seen}
        self.require(not agree or len(seen) <= 1, "callers see one ending", task.id, sorted(seen))

    def was_revoked_as_on_stock(self, task):
        """A worker that cannot reach the ledger stores REVOKED as soon as it hears a revoke."""
        revokes = (each for each in self.about("cancel", task.id) if each["revoke"])
        return any(self.faults(OUTAGES, each["began"], each["time"] + LAG) for each in revokes)

    def came_back(self, task):
        """Whether the ending of an attempt that was taken for dead has replaced `unknown`."""
        last, results = task.last, self.history.results[task.id]
        was_unknown = any(entry["result"] == "OutcomeUnknown" for entry in results) or any(
            call.get("state") == "unknown" for call in self.about("hook", task.id)
        )
        return was_unknown and task.state != "unknown" and last and last.end and self.died(last)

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
                made = effects or self.about("found", task.id)
                self.require(len(done) == ITEMS and made, "no item is skipped", task.id)

    def check_extensions(self):
        """Whether a granted one has held is judged with each task's state."""
        for answer in self.entries["extended"]:
            name = answer["workflow"]
            first = self.tasks[self.workflows[name]["first"]]
            in_time = answer["time"] < self.workflows[name]["deadline"][0] - SKEW
            live = first.state and not first.plain and first.ended > answer["time"] + SKEW
            live = live and not self.came_back(first)  # It may have been `unknown` just then.
            cancelled = any(c["began"] < answer["time"] for c in self.cancels_of(first.steps[0]))
            due = (
                in_time
                and live
                and not cancelled
                and not KINDS[first.steps[0]["kind"]][0].get("budget")
            )
            self.require(answer["granted"] or not due, "what is live can be extended", name)

    def check_the_rest(self):
        # A cancel has released every caller but those of a lost plain task, who are judged above.
        lost = [task for task in self.tasks.values() if task.plain and task.id in self.stuck]
        lost = {task.steps[0]["workflow"] for task in lost if "hangs" in task.got}
        for entry in self.entries["held"]:
            waits = "hangs" in entry["got"] and entry["workflow"] not in lost
            self.require(not waits, "no get() hangs", entry["workflow"])
        counts = defaultdict(Counter)
        for task in self.tasks.values():
            if task.state and not task.plain:
                counts[task.steps[0]["workflow"]][task.state] += 1
        for entry in self.entries["job"]:
            if entry["workflow"] in self.workflows:
                self.check_job(entry, counts[entry["workflow"]], entry["workflow"] in lost)
        for key in (key for entry in self.entries["keys"] for key in entry["lasting"]):
            self.require(key.startswith("_kombu.binding"), "every key expires", key)

    def check_job(self, entry, states, lost_a_plain_task=False):
        name, job = entry["workflow"], entry["status"] or {}
        counted = Counter(job.get("tasks"))
        # A job that has ended is live again if a plain task then sends a budgeted one.
        may_grow = job.get("earlier") and name in self.with_plain_tasks
        same = counted <= states if may_grow else counted == states
        if not (same or job) and self.dropped.was_live_at_a_loss(name):
            self.tolerated["a job was dropped before the driver could read it"].append(name)
        else:
            self.require(same, "a job counts its tasks", name, job.get("tasks"))
        # As on stock Celery, a plain step after a lost plain task is still to come.
        waits = lost_a_plain_task and counted.keys().isdisjoint(LIVE)
        self.require(
            job.get("state") not in LIVE or waits, "every job ends", name, job.get("state")
        )

    def report(self, *, excused=False):
        def tally(items):
            return ", ".join(f"{count} {name}" for name, count in Counter(items).most_common())

        ran = [task for task in self.tasks.values() if task.state or task.attempts]
        states = ["plain" if task.plain else task.state for task in ran]
        stops = ["revokes" if stop["revoke"] else "cancels" for stop in self.entries["cancel"]]
        faults = [fault["kind"] for fault in self.entries["fault"]]
        granted = [entry["workflow"] for entry in self.entries["extended"] if entry["granted"]]
        resumes, reuses = repeats.counts(self)
        lines = [
            f"{len(states)} tasks in {len(self.workflows)} workflows: {tally(states)}",
            f"{len(self.entries['start'])} attempts, {tally(stops)}, "
            f"{len(self.entries['doubled'])} doubled messages",
            f"{len(granted)} extensions granted, {sum(map(self.was_surely_extended, granted))} "
            f"of them in good time; {len(self.entries['job'])} jobs",
            f"{len(faults)} faults: {tally(faults)}",
            f"{resumes.total()} resumes: {tally(resumes)}",
            f"{reuses.total()} sends under a used id: {tally(reuses)}",
            f"{len(self.handed_on)} messages of dead workers, "
            f"handed on within {max(self.handed_on, default=0):.1f} s",
        ]
        for name, cases in self.tolerated.items():
            lines.append(f"Tolerated: {len(cases)} {name}")
            lines += [f"    {case.splitlines()[0]}" for case in cases[:4] if excused]
        for rule, cases in self.violations.items():
            lines += [
                f"VIOLATED {len(cases)} times: {rule}",
                *(f"    {case}" for case in cases[:8]),
            ]
        return "\n".join([*lines, f"{sum(map(len, self.violations.values()))} violations"])
