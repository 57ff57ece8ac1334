"""Tells the ledger of a send: the task, and on a workflow's first send all that waits on it."""

import secrets
import time
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any

from .._ledger.ledger import BATCH, Record, batches
from .._scopes.lineage import CHAIN, GROUP, tag_of
from . import messages, private, workflow
from .binding import Binding
from .header import Header
from .settling import backend_of
from .workflow import Message

#: How long a new send waits for the last ending under its id to be settled.
_SETTLE = 2.0


def waiters(
    binding: Binding, message: Message, sent: Header
) -> tuple[str, list[Record], dict[str, str]]:
    """The origin, steps and aliases that `lua/publish.lua` takes."""
    app, origin = binding.app, tag_of(str(message["id"]))
    steps: list[Record] = []
    aliases: dict[str, str] = {}
    signature = workflow.signature_of(message)
    around = workflow.frames_of(signature)
    origin = next((frame.tag for frame in around if frame.kind == GROUP), origin)
    for outer, frame in pairwise(around):
        if outer.kind == CHAIN and frame.kind == GROUP:
            aliases[frame.tag] = outer.tag
    waiting = workflow.bodies_around(signature, sent.lineage)
    if workflow.end_of(signature).position:  # The chord's first member has recorded the whole body.
        waiting = islice(waiting, BATCH)
    for step in chain(workflow.steps_after(signature, sent.lineage), waiting):
        if step.signature is None:
            aliases[tag_of(step.id)] = step.lineage.levels[-1][-1].tag
        else:
            steps.append(messages.step_fields(app, step, message.get("root_id")))
    return origin, steps, aliases


def record_send(
    binding: Binding, message: Message, sent: Header, serializer: str, *, how: str, **args: Any
) -> tuple[Record, Record]:
    """Tell the ledger of a send. Returns its reply, and what `unpublish` needs to take it back."""
    app, ledger = binding.app, binding.ledger
    task = messages.task_fields(app, message, sent)
    # A workflow's first send records all its steps, so the later ones need not.
    first = how != "step" and not args.get("same") and messages.has_waiters(message)
    origin, steps, aliases = waiters(binding, message, sent) if first else (task["tag"], [], {})
    args.update(how=how, task=task, origin=origin, again=sent.again or None)
    if how == "resume":
        args["resumer"] = secrets.token_urlsafe(6)
    kept = messages.keep(app, message, serializer)
    reopened: list[str] = []
    for batch in batches(steps[:-BATCH]):
        early = ledger.run("publish", steps=batch, more=True, **args)
        reopened += early.get("reopened", ())
        task.update({"since": early["since"]} if "since" in early else {})
    args.update(steps=steps[-BATCH:] or None, aliases=aliases or None)
    give_up = time.monotonic() + _SETTLE
    while (reply := ledger.run("publish", kept, patient=time.monotonic() < give_up, **args))[
        "verdict"
    ] == "unsettled":
        time.sleep(0.02)  # Reopened now, the record would lose that ending's hooks.
    if reopened := list(dict.fromkeys(reopened + reply.get("reopened", []))):
        forget(backend_of(binding, message["task"]), reopened)
    undo = {"tag": task["tag"], "gen": reply.get("gen"), "before": reply.get("before")}
    return reply, {**undo, "origin": origin, "steps": [step["tag"] for step in steps] or None}


def forget(backend: Any, ids: list[str]) -> None:
    """Clear the result backend of endings that no longer hold."""
    with suppress(NotImplementedError):
        for id in ids:
            backend.forget(id)
    private.drop_buffered(backend, ids)
