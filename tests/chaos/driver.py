"""Sends the workflows, cancels some, breaks things, and logs how everything stands at the end."""

import contextlib
import json
import os
import random
import sched
import shutil
import signal
import time

import psutil
from celery import exceptions
from celery.result import result_from_tuple

import budgeted_tasks as bt
from tests.harness import Stack

from . import log, plans, traps
from .log import note

LEASE, GRACE, VISIBILITY = 2, 0.5, 8
POOLS = ("prefork", "prefork", "threads")
FAULTS = (
    *("kill child", "double", "restart redis", "ambush child", "kill worker", "freeze child"),
    *("ambush redis", "ambush child", "freeze worker", "ambush worker", "freeze redis"),
    *("stop worker", "ambush child", "double"),
)


def drive(evidence, *, seed, tasks, faults, rate, plant=None):
    """Make a run, and leave its logs and Redis's append-only file in the folder `evidence`."""
    settings = {
        "budget_lease": LEASE,
        "budget_grace": GRACE,
        "broker_transport_options": {"visibility_timeout": VISIBILITY},
        "worker_lost_wait": 1,
        "test_plant": plant,
    }
    with Stack("tests.chaos.tasks", kind="redis", durable=True, **settings) as stack:
        # Never rewritten, the file is also the history of every key.
        stack.redis.command += ["--appendfsync", "always", "--auto-aof-rewrite-percentage", "0"]
        stack.redis.restart()
        try:
            with traps.lay(plant):
                Driver(stack, seed).run(tasks, faults, rate)
        finally:
            for process in (*stack.workers, stack.redis):
                process.teardown()
            ignore = shutil.ignore_patterns("*.effect")
            shutil.copytree(stack.folder, evidence, dirs_exist_ok=True, ignore=ignore)


class Driver:
    """One thread, so that the callers' own sends and cancels never meet a stopped Redis, and it
    is always known whether they took place."""

    def __init__(self, stack, seed):
        self.stack, self.redis = stack, stack.redis.client
        self.rng, self.luck = random.Random(seed), random.Random(f"faults {seed}")
        self.agenda, self.held = sched.scheduler(), []
        self.workers = [stack.worker(pool=pool, concurrency=6, wait=False) for pool in POOLS]
        self.workers = [worker.container for worker in self.workers]
        for worker in self.workers:
            worker.ready()

    def run(self, tasks, faults, rate):
        workflows, planned = [], 0
        while planned < tasks:
            workflows.append((planned / rate, self.draw(f"w{len(workflows)}")))
            planned += len(workflows[-1][1]["built"].steps)
        kinds = [FAULTS[index % len(FAULTS)] for index in range(faults)]
        self.luck.shuffle(kinds)
        timetable = [(at, self.send, workflow) for at, workflow in workflows]
        timetable += [
            ((index + self.luck.random()) / faults * tasks / rate, self.fault, kind)
            for index, kind in enumerate(kinds)
        ]
        before = 0
        for at, action, argument in sorted(timetable, key=lambda entry: entry[0]):
            self.pass_time(at - before)
            before = at
            action(argument)
        self.wait_for_quiet()
        self.cancel_the_stuck()
        self.take_stock()

    def pass_time(self, seconds):
        until = time.monotonic() + seconds
        while True:
            self.agenda.run(blocking=False)
            for worker in self.workers:
                if worker.status == "exited":
                    note("exited", target=worker.pid)
                    worker.kill()
                    worker.start()
            if time.monotonic() >= until:
                return
            time.sleep(min(0.01, max(0, until - time.monotonic())))

    def draw(self, name):
        rng = self.rng
        built = plans.Built(plans.draw(rng), f"{name}.0", [name])
        targets = ["result", "block", *(rng.choice(built.steps) for _ in range(2))]
        cancel = (rng.choice([0, 0.02, 0.1, 0.5]) * rng.random(), rng.choice(targets))
        return {
            "name": name,
            "built": built,
            "budget": rng.choice([0.05, 0.3, 1, 3, 10]) if rng.random() < 0.35 else None,
            "in_block": rng.random() < 0.5,
            "cancel": (*cancel, rng.random() < 0.35) if rng.random() < 0.25 else None,
        }

    def send(self, workflow):
        name, built, budget = workflow["name"], workflow["built"], workflow["budget"]
        note("plan", steps=built.steps)
        began, block = time.time(), None
        if workflow["in_block"]:
            with bt.budget(budget) as block:
                result = built.signature.delay()
        else:
            result = built.signature.apply_async(**({"budget": budget} if budget else {}))
        deadline = budget and [began + budget, time.time() + budget]
        note("workflow", name=name, deadline=deadline, block=block and block.id)
        self.held.append((name, result.as_tuple()))
        if workflow["cancel"]:
            delay, target, force = workflow["cancel"]
            if isinstance(target, dict):
                id, scope = target["id"], target["scopes"][-1]
            else:
                id, scope = block.id if block and target == "block" else result.id, name
            self.agenda.enter(delay, 0, self.cancel, (id, scope, force))

    def cancel(self, id, scope, force=False):
        began = time.time()
        while True:
            with contextlib.suppress(bt.LedgerUnavailable):  # A slow disk, on a busy machine.
                bt.cancel(id, force=force)
                return note("cancel", id=id, scope=scope, force=force, began=began)

    def fault(self, kind):
        verb, _, victim = kind.partition(" ")
        seconds = self.luck.choice([0.3, 1, 1.5 * LEASE])
        if verb == "double":
            self.double()
        elif victim == "redis":
            self.break_redis(verb, seconds)
        elif verb == "ambush":
            self.ambush(victim)
        else:
            self.hit(verb, victim, 7 * LEASE if self.luck.random() < 0.3 else seconds)

    def hit(self, verb, victim, seconds):
        workers = self.workers[:2] if victim == "child" else self.workers
        target = self.luck.choice(workers).pid
        if victim == "child":
            children = [child.pid for w in workers for child in psutil.Process(w.pid).children()]
            if not children:  # Both workers are starting.
                return self.agenda.enter(1, 0, self.hit, (verb, victim, seconds))
            target = self.busiest(children)
        send = os.killpg if victim == "worker" and verb != "stop" else os.kill
        first = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "stop": signal.SIGTERM}[verb]
        note("fault", kind=f"{verb} {victim}", target=target)

        def thaw():
            with contextlib.suppress(ProcessLookupError):
                send(target, signal.SIGCONT)
            note("thaw", target=target)

        with contextlib.suppress(ProcessLookupError):
            send(target, first)
        if verb == "freeze":
            self.agenda.enter(seconds, 0, thaw)

    def busiest(self, children):
        """One that is in a task, if any is."""
        with (self.stack.folder / log.NAME).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 50_000))
            entries = map(json.loads, file.read().split(b"\n")[1:-1])
        last = {entry["pid"]: entry["event"] for entry in entries}
        busy = [pid for pid in children if last.get(pid) in ("start", "item")]
        return (busy or children)[int(self.luck.random() * len(busy or children))]

    def ambush(self, victim):
        orders = {"victim": victim, "calls": self.luck.randrange(7), "redis": self.stack.redis.pid}
        draft = self.stack.folder / "draft"
        draft.write_text(json.dumps(orders))
        waiting = self.stack.folder / traps.AMBUSH
        if waiting.exists() and victim != "redis":
            return self.agenda.enter(0.5, 0, self.ambush, (victim,))
        draft.rename(waiting)

    def break_redis(self, verb, seconds):
        server, began = self.stack.redis, time.time()
        if verb == "freeze":
            server.kill("SIGSTOP")
            time.sleep(seconds)
            server.kill("SIGCONT")
        else:
            if verb == "ambush":
                self.ambush("redis")
                while server.status == "running" and time.time() < began + 1:
                    time.sleep(0.01)
                for name in (traps.AMBUSH, f"{traps.AMBUSH}.taken"):
                    (self.stack.folder / name).unlink(missing_ok=True)
            server.kill()
            time.sleep(seconds)
            server.start()
            server.ready()
            self.stack.connect()  # Celery's own client does not always survive a restart.
        note("fault", kind=f"{'freeze' if verb == 'freeze' else 'restart'} redis", began=began)

    def double(self):
        """For a while every message is sent twice, and those in hand come again, now and later."""
        note("fault", kind="double")
        switch = self.stack.folder / traps.DOUBLING
        switch.touch()
        self.agenda.enter(1, 0, switch.unlink, (True,))

        def again(message):
            note("doubled", id=message["headers"]["id"])
            self.redis.lpush(self.stack.queue, json.dumps(message))

        for entry in self.redis.hvals("unacked"):
            if "id" in (message := json.loads(entry)[0])["headers"]:
                again(message)
                self.agenda.enter(3, 0, again, (message,))

    def wait_for_quiet(self):
        """Until nothing has been in the broker, leased or logged for longer than a silent task."""
        give_up, since, size = time.monotonic() + 120, time.monotonic(), None
        while time.monotonic() < min(give_up, since + 2 * LEASE):
            self.pass_time(0.5)
            with self.stack.app.connection_for_write() as connection:
                # Workers do this too, but only every 100 s.
                connection.default_channel.qos.restore_visible(num=1000, interval=1)
            before, size = size, (self.stack.folder / log.NAME).stat().st_size
            busy = self.redis.exists(self.stack.queue, "unacked", "budget:due")
            if busy or size != before or not self.agenda.empty():
                since = time.monotonic()

    def steps(self):
        entries = log.read(self.stack.folder)
        return {step["id"]: step for entry in entries for step in entry.get("steps", ())}

    def cancel_the_stuck(self):
        """The checker must explain each of them, and a cancel must still release its callers."""
        steps = self.steps()
        stuck = [status.id for state in ("queued", "running") for status in bt.find(state=state)]
        stuck += [status.id for status in bt.find(state="stopping")]
        note("stuck", ids=stuck)
        for id in stuck:
            self.cancel(id, steps[id]["scopes"][-1])
        if stuck:
            self.wait_for_quiet()

    def take_stock(self):
        for id in self.steps():
            status = bt.status(id)
            got = _get(self.stack.app.AsyncResult(id)) if status else None
            note("final", id=id, state=status and status.state, got=got)
        for name, held in self.held:
            note("held", workflow=name, got=_get(result_from_tuple(held, self.stack.app)))
        for entry in log.read(self.stack.folder):
            if entry.get("block"):
                status = bt.status(entry["block"])
                note("block", workflow=entry["name"], tasks=status and status.tasks)
        keys = list(self.redis.scan_iter(count=1000))
        with self.redis.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.ttl(key)
            lasting = [key for key, ttl in zip(keys, pipeline.execute(), strict=True) if ttl == -1]
        note("keys", count=len(keys), lasting=lasting)


def _get(result):
    """What a caller gets. All is quiet by now, so what has not come yet never will."""
    try:
        return {"value": result.get(timeout=0.05 if not result.ready() else 30)}
    except exceptions.TimeoutError:
        return {"hangs": True}
    except Exception as error:
        return {"error": type(error).__name__}
