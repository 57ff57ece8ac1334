"""Sends the workflows, cancels some, breaks things, and logs how everything stands at the end."""

import contextlib
import random
import sched
import threading
import time
from concurrent import futures

from celery import exceptions
from celery.result import result_from_tuple

import budgeted_tasks as bt

from . import log, plans, stories, traps
from .faults import Faults
from .log import note
from .memory import Memory
from .setups import SETUPS

GRACE = 0.5
#: One story is told for so many tasks.
STORY_EVERY = 20
POOLS = ("prefork", "prefork", "threads")


def drive(evidence, *, seed, tasks, faults, rate, setup="redis", lease=2, plants=()):
    """Make a run, and leave its logs and its servers' histories in the folder `evidence`."""
    settings = {
        "budget_lease": lease,
        "budget_grace": GRACE,
        "worker_lost_wait": 1,
        "test_plants": plants,
    }
    with SETUPS[setup](**settings) as servers:
        note("setup", name=setup, lease=lease)
        try:
            with traps.lay(plants):
                Driver(servers, seed).run(tasks, faults, rate)
        finally:
            servers.keep_evidence(evidence)


class Driver:
    """One thread, so that the callers' own sends and cancels never meet a stopped Redis, and it
    is always known whether they took place."""

    def __init__(self, setup, seed):
        self.setup, self.stack, self.redis = setup, setup.stack, setup.stack.redis.client
        self.rng, self.luck = random.Random(seed), random.Random(f"faults {seed}")
        self.agenda, self.held, self.memory = sched.scheduler(), [], Memory(self.stack.folder)
        self.callers = stories.Callers(setup, self.agenda, self.supervised)
        self.supervisor = futures.ThreadPoolExecutor(1)
        #: By pid, when each worker exited. A fault of Redis can keep the driver from looking.
        self.exits = {}
        self.workers = [self.start_worker(number, pool) for number, pool in enumerate(POOLS, 1)]
        self.faults = Faults(setup, self.workers, self.agenda, self.luck, self.memory)
        for worker in self.workers:
            worker.ready()

    def start_worker(self, number, pool):
        name = f"worker{number}"
        settings = {"test_worker": name, **self.setup.settings_for(name)}
        worker = self.stack.worker(pool=pool, concurrency=6, wait=False, **settings).container
        self.time_the_exit(worker.popen)
        return worker

    def time_the_exit(self, process):
        def wait():
            process.wait()
            self.exits[process.pid] = time.time()

        threading.Thread(target=wait, daemon=True).start()

    def run(self, tasks, faults, rate):
        workflows, planned = [], 0
        while planned < tasks:
            workflows.append((planned / rate, self.draw(f"w{len(workflows)}")))
            planned += len(workflows[-1][1]["built"].steps)
        kinds = [self.setup.faults[index % len(self.setup.faults)] for index in range(faults)]
        self.luck.shuffle(kinds)
        timetable = [(at, self.send, workflow) for at, workflow in workflows]
        timetable += [
            (index / rate, self.callers.begin, stories.draw(self.rng, f"s{index // STORY_EVERY}"))
            for index in range(0, tasks, STORY_EVERY)
        ]
        timetable += [
            ((index + self.luck.random()) / faults * tasks / rate, self.faults.cause, kind)
            for index, kind in enumerate(kinds)
        ]
        before = 0
        for at, action, argument in sorted(timetable, key=lambda entry: entry[0]):
            self.pass_time(at - before)
            before = at
            action(argument)
        self.wait_for_quiet()
        self.end_the_visibility_timeout()
        self.cancel_the_stuck()
        self.take_stock()

    def pass_time(self, seconds):
        until = time.monotonic() + seconds
        while True:
            self.agenda.run(blocking=False)
            self.callers.look()
            self.restart_the_exited()
            if time.monotonic() >= until:
                return
            time.sleep(min(0.01, max(0, until - time.monotonic())))

    def restart_the_exited(self):
        for worker in self.workers:
            if exited := self.exits.pop(worker.pid, None):
                note("exited", target=worker.pid, victim=worker.name, time=exited)
                worker.kill()
                worker.start()
                self.time_the_exit(worker.popen)

    @contextlib.contextmanager
    def supervised(self):
        """For a call that may wait for a worker, while all of them have exited."""
        over = threading.Event()

        def supervise():
            while not over.wait(0.1):
                self.restart_the_exited()

        supervising = self.supervisor.submit(supervise)
        try:
            yield
        finally:
            over.set()
            supervising.result()

    def draw(self, name):
        rng = self.rng
        plan, lease = plans.draw(rng), self.faults.lease
        budget = rng.choice([0.05, 0.3, 1, 3, 10]) if rng.random() < 0.35 else None
        extension = budget and rng.random() < 0.4 and (budget * rng.random(), rng.choice([1, 30]))
        if rng.random() < 0.05:  # It can complete only if it is extended.
            plan = {"chain": [plans.slow(rng, lease + 0.5), plan]}
            budget, extension = lease, (0.3 * rng.random(), rng.choice([0.2, 30, 30]))
        built = plans.Built(plan, f"{name}.0", [name])
        # Outside a block, plain tasks may travel with no header, and pass no cancel on.
        has_plain = any(task["kind"] == "plain" for task in plans.tasks_in(plan))
        targets = ["result", "block", *(rng.choice(built.steps) for _ in range(2))]
        cancel = (rng.choice([0, 0.02, 0.1, 0.5]) * rng.random(), rng.choice(targets))
        return {
            "name": name,
            "built": built,
            "budget": budget,
            "extension": extension,
            "in_block": rng.random() < 0.3 or has_plain,
            "cancel": (*cancel, rng.random() < 0.35) if rng.random() < 0.3 else None,
            "revoke": rng.random() < 0.6,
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
        first = built.steps[0]["id"]
        note("workflow", name=name, deadline=deadline, block=block and block.id, first=first)
        self.held.append((name, result.as_tuple()))
        # A block that sends only a plain task is no job, and has nothing to extend.
        if workflow["extension"] and any(step["kind"] != "plain" for step in built.steps):
            (delay, by), id = workflow["extension"], block.id if block else first
            self.agenda.enter(delay, 0, self.extend, (name, id, by))
        if workflow["cancel"]:
            (delay, target, force), revoke = workflow["cancel"], False
            if isinstance(target, dict):
                id, scope = target["id"], target["scopes"][-1]
                revoke = workflow["revoke"] and target["kind"] != "plain"
            else:
                id, scope = block.id if block and target == "block" else result.id, name
            self.agenda.enter(delay, 0, self.cancel, (id, scope, force, revoke))

    def extend(self, name, id, by):
        with contextlib.suppress(bt.LedgerUnavailable):
            note("extending", workflow=name, by=by)
            status = None
            with contextlib.suppress(ValueError):  # The checker judges whether it may be refused.
                status = bt.extend(id, by)
            note("extended", workflow=name, granted=bool(status and status.extensions))

    def cancel(self, id, scope, force=False, revoke=False):
        began = time.time()
        while True:
            with contextlib.suppress(bt.LedgerUnavailable):  # A slow disk, on a busy machine.
                if revoke:
                    self.stack.app.control.revoke(id, terminate=force)
                else:
                    bt.cancel(id, force=force)
                return note("cancel", id=id, scope=scope, force=force, revoke=revoke, began=began)

    def wait_for_quiet(self):
        """Until nothing has been in the broker, running or logged for longer than a silent task."""
        give_up, since, size = time.monotonic() + 120, time.monotonic(), None
        while time.monotonic() < min(give_up, since + 3 * self.faults.lease):
            self.pass_time(0.5)
            before, size = size, (self.stack.folder / log.NAME).stat().st_size
            busy = self.setup.has_queued_messages() or any(bt.find(state="running"))
            busy = busy or not any(map(_is_ready, self.workers))
            if busy or size != before or not self.agenda.empty():
                since = time.monotonic()

    def end_the_visibility_timeout(self):
        """It is an hour. The checker knows which messages should not have waited for it."""
        note("overdue", tags=list(self.redis.hkeys("unacked")))
        if self.redis.exists("unacked"):
            with self.stack.app.connection_for_write() as connection:
                for tag in self.redis.hkeys("unacked"):
                    connection.default_channel.qos.restore_by_tag(tag)
            self.wait_for_quiet()

    def cancel_the_stuck(self):
        """The checker must explain each of them, and a cancel must still release its callers."""
        steps = self.memory.read_on().steps
        stuck = [status.id for state in stories.LIVE for status in bt.find(state=state)]
        note("stuck", ids=stuck)
        for id in stuck:
            self.cancel(id, steps[id]["scopes"][-1] if id in steps else id)
        if stuck:
            self.wait_for_quiet()

    def take_stock(self):
        memory = self.memory.read_on()
        for id in (*memory.steps, *memory.story_ids):
            result = self.stack.app.AsyncResult(id)
            got = _get(result) if result.ready() else {"hangs": True}
            note("final", id=id, status=memory.status(id), got=got)
        for name, held in self.held:
            note("held", workflow=name, got=_get(result_from_tuple(held, self.stack.app)))
        for name, id in memory.jobs.items():
            note("job", workflow=name, status=memory.job(id))
        for server in self.setup.servers:
            keys = list(server.client.scan_iter(count=1000))
            with server.client.pipeline(transaction=False) as pipeline:
                for key in keys:
                    pipeline.ttl(key)
                ttls = zip(keys, pipeline.execute(), strict=True)
            note("keys", count=len(keys), lasting=[key for key, ttl in ttls if ttl == -1])


def _is_ready(worker):
    return worker.ready_log in worker.logs()[worker._logged :]


def _get(result):
    """What a caller gets. All is quiet by now, so what has not come yet never will."""
    try:
        return {"value": result.get(timeout=30 if result.ready() else 0.05, interval=0.01)}
    except exceptions.TimeoutError:
        return {"hangs": True}
    except Exception as error:
        return {"error": type(error).__name__}
