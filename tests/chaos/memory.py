"""The driver's own copy of the statuses, from before a full or evicting Redis dropped them."""

import json

import budgeted_tasks as bt

from . import log
from .stories import LIVE, patiently


class Memory:
    def __init__(self, folder):
        self._path, self._read = folder / log.NAME, 0
        #: What the log has named so far: steps by id, the stories' ids, and jobs by workflow.
        self.steps, self.story_ids, self.jobs = {}, set(), {}
        self._ended = {}

    def read_on(self):
        with self._path.open("rb") as file:
            file.seek(self._read)
            *lines, rest = file.read().split(b"\n")
            self._read = file.tell() - len(rest)
        for entry in map(json.loads, lines):
            self.steps |= {step["id"]: step for step in entry.get("steps", ())}
            self.story_ids.update(entry.get("met", ()))
            if entry["event"] == "move" and entry["do"] != "cancel" and "refused" not in entry:
                for id in (*entry["met"], entry.get("job")):
                    self._ended.pop(id, None)
            if entry.get("block"):
                self.jobs[entry["name"]] = entry["block"]
            elif entry["event"] == "move" and entry.get("job"):
                self.jobs[entry["story"]] = entry["job"]
        return self

    def refresh(self):
        self.read_on()
        budgeted = [id for id, step in self.steps.items() if step["kind"] != "plain"]
        for id in (*budgeted, *self.story_ids, *self.jobs.values()):
            if (
                not self._is_settled(id)
                and (facts := self.status(id))
                and facts["state"] not in LIVE
                # A stored result shows in the status before the ledger has the ending.
                and (facts["ended_at"] or facts["tasks"] is not None)
            ):
                self._ended[id] = facts
        log.note("live", jobs=[name for name, id in self.jobs.items() if id not in self._ended])

    def _is_settled(self, id):
        """An attempt that was taken for dead can still replace `unknown`, and the send that has
        displaced another is about to get the id."""
        facts = self._ended.get(id)
        if facts and "another send took the id" in (facts["reason"] or ""):
            return False
        return facts and "unknown" not in (facts["state"], *(facts["tasks"] or ()))

    def status(self, id):
        """Eviction can leave a job's status with some of its counts."""
        now, earlier = _facts(id), self._ended.get(id)
        return earlier if not now or (earlier and _count(earlier) > _count(now)) else now

    def job(self, id):
        return {**self._ended[id], "earlier": True} if self._is_settled(id) else self.status(id)


def _count(facts):
    return sum((facts["tasks"] or {}).values())


def _facts(id):
    status = patiently(bt.status, id)
    if status is None:
        return None
    names = ("state", "name", "reason", "error", "forced", "attempts", "worker", "note", "tasks")
    times = {name: getattr(status, name) for name in ("queued_at", "started_at", "ended_at")}
    facts = {name: getattr(status, name) for name in names}
    return facts | {name: moment and moment.timestamp() for name, moment in times.items()}
