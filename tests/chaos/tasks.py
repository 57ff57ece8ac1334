"""Tasks that act out a step of a plan, and log what they really did."""

import os
import time

from celery import current_app, shared_task, signals
from celery.exceptions import Ignore, Retry, SoftTimeLimitExceeded

import budgeted_tasks as bt
from budgeted_tasks._celery.lease import Briefing

from . import traps
from .log import folder, note
from .plans import KINDS, Built

ITEMS = 4
#: Longer than a short budget and the whole ladder.
STUBBORN = 4


class Planned(Exception):
    """The failure that a plan asks for."""


class Hooked(bt.BudgetedTask):
    def on_outcome(self, status):
        note("outcome", id=status.id, state=status.state)


@shared_task(name="chaos.errback")
def errback(request, _error, _traceback, step):
    note("errback", id=request.id, step=step)


@signals.worker_process_init.connect
@signals.worker_ready.connect
def introduce(**_):
    """The ledger knows a process by its presence, and a fault by its pid or its group."""
    note("process", owner=current_app.budgeted_tasks.presence.id, group=os.getpgid(0))


@signals.worker_init.connect
def lay_traps(sender, **_):
    traps.lay(sender.app.conf.get("test_plant"))


def run(self, *received, step):
    me = {"id": self.request.id, "attempt": Briefing.of(vars(self.request)).attempt}
    note("start", **me, step=step["name"], received=received)
    try:
        how = act(self, step, me)
    except bt.Stopped as stopped:
        note("end", **me, how=stopped.cause)
        raise
    except Exception as error:
        hows = {Retry: "retry", Ignore: "replace", SoftTimeLimitExceeded: "soft limit"}
        note("end", **me, how=hows.get(type(error), "fail"), error=type(error).__name__)
        raise
    else:
        note("end", **me, how=how)
    finally:
        traps.arm()
    return self.request.id


def act(task, step, me):
    if step["act"] == "stubborn":
        return resist()
    try:
        work(task, step, me)
    except bt.Stopped as stopped:
        if step["act"] != "swallow":
            raise
        return stopped.cause
    if step["act"] == "fail":
        raise Planned(me["id"])
    if step["act"] == "retry" and task.request.retries < step["retries"]:
        raise task.retry(countdown=step["countdown"], max_retries=None)
    if step["act"] in ("replace", "send"):
        replaces = me["id"] if step["act"] == "replace" else None
        built = Built(step["plan"], f"{step['name']}.{me['attempt'][:4]}", step["scopes"], replaces)
        note("plan", **me, steps=built.steps)
        traps.arm()
        if replaces:
            raise task.replace(built.signature)
        built.signature.delay()
        note("sent", **me)
    return "return"


def work(task, step, me):
    if not task.resumable:
        return bt.sleep(step["takes"])
    name = step["name"]
    for item in bt.iterate(name, lambda after: range((after or 0) + 1, ITEMS + 1), key=int):
        note("item", **me, step=name, item=item)
        bt.sleep(step["takes"] / ITEMS)
    effect = folder() / f"{name}.effect"

    def do(_token):
        with effect.open("a") as file:
            file.write("x")
        note("effect", **me, step=name)

    bt.effect(name, do, verify=lambda _token: effect.exists() or bt.ABSENT)


def resist():
    """Passes no safe point, and swallows the soft limit."""
    how, until = "return", time.monotonic() + STUBBORN
    while time.monotonic() < until:
        try:
            time.sleep(max(0, until - time.monotonic()))
        except SoftTimeLimitExceeded:
            how = "soft limit"
    return how


for kind, (options, _) in KINDS.items():
    base = bt.BudgetedTask if kind in ("early", "late") else Hooked
    shared_task(name=f"chaos.{kind}", bind=True, base=base, max_retries=None, **options)(run)
