"""Callers who use an id more than once: they resume what has stopped, or send an id again.

A story has ids of its own, and a list of moves. Whatever a move sets off bears its number, as
"#3": results, failures and the reasons of cancels. So an answer shows which move it came from.
"""

import time

from celery import chain, chord, group, signature, states

import budgeted_tasks as bt

from .log import folder, note
from .plans import pick

#: How a story's first run comes to stop, so that it can be resumed.
STOPS = {"cancel": 4, "deadline": 3, "stumble": 3, "crash": 1}
#: A story is resumed this often at most, since faults and further cancels stop it again.
MAX_RESUMES = 6
LIVE = ("queued", "running", "stopping")


def draw(rng, name):
    return (_draw_resuming if rng.random() < 0.35 else _draw_reuse)(rng, name)


def _draw_resuming(rng, name):
    stop, shape = pick(rng, STOPS), pick(rng, {"chain": 3, "chord": 3, "group": 1})
    by = rng.choice(["job"] if shape == "group" else ["job", "stopped step", "last step"])
    steps = [
        {"id": f"{name}.{n}", "kind": "resumable", "act": "return", "takes": rng.choice([0.1, 0.4])}
        for n in range(rng.randint(1, 3) + (shape != "chain"))
    ]
    if stop in ("stumble", "crash"):
        rng.choice(steps)["act"] = stop
    budget = rng.choice([0.02, 0.1, 0.3]) if stop == "deadline" else None
    moves = [{"do": "send", "after": 0, "shape": shape, "steps": steps, "budget": budget}]
    moves[0]["as_job"] = by == "job"
    for after in (0.3 * rng.random(), 0.3 + rng.random()) if stop == "cancel" else ():
        moves.append({"do": "cancel", "after": after, "id": rng.choice(steps)["id"]})
    resumes = {"pause": rng.choice([0, 0, 0.5]), "twice": rng.random() < 0.3, "by": by}
    return {"name": name, "moves": moves, "resumes": resumes}


def _draw_reuse(rng, name):
    shared, moves = [f"{name}.{n}" for n in range(3)], []
    shapes = {"task": 5, "chain": 4, "chord": 1}
    usual = pick(rng, shapes)
    for number in range(rng.randint(2, 4)):
        after = rng.choice([0, 0.02, 0.1, 0.3, 1]) if moves else 0
        if moves and rng.random() < 0.3:
            moves.append(
                {"do": "cancel", "after": after, "id": rng.choice(moves[-1]["steps"])["id"]}
            )
            after = rng.choice([0, 0, 0.2])
        shape = usual if rng.random() < 0.6 else pick(rng, shapes)
        ids = [id if rng.random() < 0.7 else f"{id}.{number}" for id in shared]
        if shape == "task":
            ids = [shared[0] if rng.random() < 0.8 else rng.choice(shared)]
        move = {"do": "send", "after": after, "shape": shape}
        move["steps"] = [_draw_step(rng, id) for id in ids]
        move["budget"] = rng.choice([0.1, 0.5]) if rng.random() < 0.1 else None
        move["countdown"] = 0.3 if rng.random() < 0.15 else None
        moves.append(move)
    return {"name": name, "moves": moves, "resumes": None}


def _draw_step(rng, id):
    return {
        "id": id,
        "kind": pick(rng, {"early": 4, "hooked": 3, "late": 2, "persistent": 1, "resumable": 1}),
        "act": pick(rng, {"return": 80, "fail": 6, "retry": 8, "hand over": 6}),
        "takes": rng.choice([0, 0.03, 0.2, 0.4]),
        "retries": 1,
        "countdown": rng.choice([0, 0.3]),
    }


def _signature(move):
    tasks = [
        signature(f"chaos.{step['kind']}", kwargs={"step": step}, task_id=step["id"])
        for step in move["steps"]
    ]
    if move["shape"] == "chord":
        return chord(tasks[:-1], tasks[-1])
    if move["shape"] == "group":
        return group(tasks)
    return chain(*tasks) if len(tasks) > 1 else tasks[0]


class Callers:
    """Acts the stories out, in the driver's thread. Each move that is accepted leaves a caller
    waiting on each of its ids, who keeps the first answer that the result backend shows."""

    def __init__(self, setup, agenda, supervised):
        self._setup, self._agenda, self._supervised = setup, agenda, supervised
        self._waits, self._looked = [], 0

    def begin(self, story):
        self._play({**story, "count": 0, "resumed": 0}, story["moves"])

    def _play(self, story, moves):
        move, *rest = moves
        (self._send if move["do"] == "send" else self._cancel)(story, move)
        if rest:
            self._agenda.enter(rest[0]["after"], 0, self._play, (story, rest))

    def _open(self, story, do, ids):
        """What the log says of any move: its number, and the states that it met."""
        self.look(at_once=True)
        story["count"] += 1
        met = {id: _state_of_row(patiently(bt.status, id)) for id in ids}
        entry = {"story": story["name"], "number": story["count"], "do": do, "met": met}
        return {**entry, "began": time.time()}

    def _send(self, story, move):
        ids = [step["id"] for step in move["steps"]]
        entry = self._open(story, "send", ids)
        steps = [
            {**step, "name": f"{step['id']}#{entry['number']}", "story": story["name"]}
            for step in move["steps"]
        ]
        options = {name: move[name] for name in ("budget", "countdown") if move.get(name)}
        try:
            if move.get("as_job"):
                with bt.budget(move["budget"]) as job:
                    _signature({**move, "steps": steps}).delay()
                story["job"] = entry["job"] = job.id
            else:
                _signature({**move, "steps": steps}).apply_async(**options)
        except ValueError as error:
            entry["refused"] = str(error)
        note("move", **entry, shape=move["shape"], parts=steps, budget=move["budget"])
        story["ids"] = ids
        self._wait(story, entry, ids)

    def _cancel(self, story, move):
        entry = self._open(story, "cancel", [move["id"]])
        patiently(bt.cancel, move["id"], reason=f"#{entry['number']}")
        note("move", **entry)

    def _resume(self, story, looks=20):
        """As a person would, once all has stopped. A task whose message is lost never does."""
        statuses = list(filter(None, (patiently(bt.status, id) for id in story["ids"])))
        if any(each.state in LIVE for each in statuses):
            if looks:
                self._agenda.enter(0.5, 0, self._resume, (story, looks - 1))
            return
        rest = [each.id for each in statuses if each.state != "completed"]
        if not rest or story["resumed"] >= MAX_RESUMES:
            return
        story["resumed"] += 1
        (folder() / f"{story['name']}.mended").touch()
        by, job, refusals = story["resumes"]["by"], story.get("job"), 0
        id = {"job": job, "stopped step": rest[0], "last step": rest[-1]}[by]
        for _ in range(2 if story["resumes"]["twice"] else 1):
            entry = self._open(story, "resume", rest)
            try:
                with self._supervised():
                    bt.resume(id, budget="1h")
            except (ValueError, bt.LedgerUnavailable) as error:
                entry["refused"], refusals = f"{type(error).__name__}: {error}", refusals + 1
            note("move", **entry, by=by, job=job)
            self._wait(story, entry, rest)
        if refusals > story["resumes"]["twice"]:
            self._agenda.enter(1, 0, self._resume, (story,))

    def _wait(self, story, entry, ids):
        if "refused" not in entry:
            self._waits += [(story, entry["number"], id) for id in ids]
            self.look(at_once=True)

    def look(self, *, at_once=False):
        if not self._waits or (time.monotonic() < self._looked + 0.03 and not at_once):
            return
        self._looked, waits, self._waits = time.monotonic(), self._waits, []
        for wait, meta in zip(waits, self._setup.results([id for *_, id in waits]), strict=True):
            story, number, id = wait
            if meta.get("status") not in states.READY_STATES:
                self._waits.append(wait)
                continue
            result, failed = meta["result"], meta["status"] != states.SUCCESS
            error, text = (result["exc_type"], result["exc_message"]) if failed else (None, result)
            note("answer", id=id, number=number, error=error, text=str(text))
            if failed and story["resumes"]:
                self._agenda.enter(story["resumes"]["pause"], 0, self._resume, (story,))


def patiently(call, *args, **kwargs):
    while True:
        try:
            return call(*args, **kwargs)
        except bt.LedgerUnavailable:  # A slow disk, on a busy machine.
            time.sleep(0.1)


def _state_of_row(status):
    """A status shows a stored result a moment early, or a lease early if the worker then died."""
    return status and ("running" if status.final and not status.ended_at else status.state)
