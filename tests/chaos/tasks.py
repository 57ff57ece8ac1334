"""Tasks that act out a step of a plan, and log what they really did."""

import os
import secrets
import signal
import time
from contextvars import ContextVar

from celery import Task, shared_task, signals
from celery.exceptions import Ignore, Retry, SoftTimeLimitExceeded

import budgeted_tasks as bt

from . import traps
from .dropped import workflow_of
from .log import folder, note
from .plans import KINDS, UNHOOKED, Built

ITEMS = 4
#: Longer than a short budget and the whole ladder.
STUBBORN = 4

#: Context that the app sets up around each task, from a header. Hooks must see it too.
tenant = ContextVar("tenant", default=None)


class Planned(Exception):
    """The failure that a plan asks for."""


class Hooked(bt.BudgetedTask):
    def on_outcome(self, status):
        _note_hook("on_outcome", status.id, state=status.state)

    def on_failure(self, exc, task_id, *_):
        _note_hook("on_failure", task_id)

    def after_return(self, status, retval, task_id, *_):
        _note_hook("after_return", task_id)


def _note_hook(name, id, **details):
    note("hook", name=name, id=id, tenant=tenant.get(), **details)


@signals.task_failure.connect
def on_task_failure(sender, task_id, **_):
    if isinstance(sender, Hooked):
        _note_hook("task_failure", task_id)


@signals.task_revoked.connect
def on_task_revoked(sender, request, **_):
    if isinstance(sender, Hooked):
        _note_hook("task_revoked", request.id)


@shared_task(name="chaos.errback")
def errback(request, _error, _traceback, step):
    note("errback", id=request.id, step=step, tenant=tenant.get())


@signals.before_task_publish.connect
def name_the_tenant(sender, headers, body, **_):
    if sender == traps.UNLOCK:
        headers["tenant"] = workflow_of(traps.members_in(body[1])[0])
    if sender.startswith("chaos."):
        headers["tenant"] = headers["id"].partition(".")[0]


@signals.task_prerun.connect
def enter_the_tenant(task, **_):
    tenant.set(task.request.get("tenant"))


@signals.task_postrun.connect
def leave_the_tenant(task, task_id, **_):
    tenant.set(None)
    if task.name.startswith("chaos."):
        note("postrun", id=task_id)


@signals.worker_init.connect
def lay_traps(sender, **_):
    traps.lay(sender.app.conf.test_plants)


def run(self, *received, step):
    me = {"id": self.request.id, "attempt": secrets.token_hex(4)}
    note("start", **me, step=step["name"], received=received, retries=self.request.retries)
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
    return step["name"] if "story" in step else self.request.id


def act(task, step, me):
    if step["act"] == "stubborn":
        return resist()
    if step["act"] == "crash" and not is_mended(step):
        crash(me)
    try:
        work(task, step, me)
    except bt.Stopped as stopped:
        if step["act"] != "swallow":
            raise
        return stopped.cause
    if step["act"] == "fail":
        raise Planned(step["name"])
    if step["act"] == "retry" and task.request.retries < step["retries"]:
        raise task.retry(countdown=step["countdown"], max_retries=None)
    if step["act"] == "hand over":
        raise task.replace(task.s(*task.request.args, step={**step, "act": "return"}))
    if step["act"] in ("replace", "send"):
        replaces = me["id"] if step["act"] == "replace" else None
        name = f"{step['name']}.{me['attempt']}"
        built = Built(step["plan"], name, step["scopes"], replaces, step["outer"])
        note("plan", **me, steps=built.steps)
        traps.arm()
        if replaces:
            raise task.replace(built.signature)
        built.signature.delay()
        note("sent", **me)
    return "return"


def work(task, step, me):
    if step["kind"] != "resumable":
        # A sender passes no safe point, so that a stop meets it at its send.
        return (time.sleep if step["act"] == "send" else bt.sleep)(step["takes"])
    name = step["name"]
    for item in bt.iterate(name, lambda after: range((after or 0) + 1, ITEMS + 1), key=int):
        note("item", **me, step=name, item=item)
        if step["act"] == "stumble" and item == 3 and not is_mended(step):
            raise Planned(name)
        bt.sleep(step["takes"] / ITEMS)
    effect = folder() / f"{name}.effect"

    def do(_token):
        with effect.open("a") as file:
            file.write("x")
        note("effect", **me, step=name)

    def verify(_token):
        if not effect.exists():
            return bt.ABSENT
        note("found", **me, step=name)  # Its process may have died before it could log the effect.
        return True

    bt.effect(name, do, verify=verify)


def is_mended(step):
    """Whether its story's caller has seen it stop, and is resuming it."""
    return (folder() / f"{step['story']}.mended").exists()


def crash(me):
    """Ends its pool process, or its thread where it has no process of its own."""
    note("end", **me, how="crash")
    if os.getpid() != os.getpgid(0):
        os.kill(os.getpid(), signal.SIGKILL)
    raise SystemExit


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
    base = Task if kind == "plain" else bt.BudgetedTask if kind in UNHOOKED else Hooked
    shared_task(name=f"chaos.{kind}", bind=True, base=base, max_retries=None, **options)(run)
