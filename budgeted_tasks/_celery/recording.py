"""Tells the ledger of a send, with all that waits on it, and keeps the result backend in step."""

import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from .._ledger.ledger import BATCH, Kept, LedgerUnavailable, Record, batches
from .._scopes.lineage import CHAIN, GROUP, tag_of
from . import messages, private, workflow
from .binding import Binding
from .header import Header
from .hooks import guarded
from .settling import backend_of, stored, stored_ending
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


class Receipt(NamedTuple):
    """What a send has changed, so that it can be taken back if the broker does not accept it."""

    message: Message
    gen: int | None
    origin: str
    steps: list[Record]
    how: str = "call"
    #: The tag of the group that it opens.
    group: str | None = None
    #: By tag, the records as they were.
    before: Mapping[str, str] = {}
    #: By id, the endings that the result backend has been made to forget.
    forgotten: Mapping[str, Any] = {}


def record_send(
    binding: Binding, message: Message, sent: Header, serializer: str, *, how: str, **args: Any
) -> tuple[Record, Receipt]:
    """Tell the ledger of a send, and return its reply."""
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
    before: dict[str, str] = {}
    group = args.get("group")
    for batch in batches(steps[:-BATCH]):
        early = ledger.run("publish", steps=batch, more=True, **args)
        reopened += early.get("reopened", ())
        before |= early.get("before", {})
        args["group"] = None  # From here on, its counts are this send's.
        task.update({"since": early["since"]} if "since" in early else {})
    args.update(steps=steps[-BATCH:] or None, aliases=aliases or None)
    reply = _publish(binding, message, kept, args)
    before |= reply.get("before", {})
    receipt = Receipt(message, reply.get("gen"), origin, steps, how, group, before)
    if reopened := list(dict.fromkeys(reopened + reply.get("reopened", []))):
        receipt = receipt._replace(forgotten=_readable(binding, message["task"], reopened))
        try:
            forget(backend_of(binding, message["task"]), reopened)
        except Exception:
            if how != "seen":  # That message has been sent already.
                take_back(binding, receipt)
            raise
    return reply, receipt


def _readable(binding: Binding, name: str, ids: list[str]) -> dict[str, Any]:
    found = {}
    for id in ids:
        with suppress(Exception):  # Another serializer may have written it.
            found[id] = stored(binding, name, id)
    return found


def _publish(binding: Binding, message: Message, kept: Kept | None, args: Record) -> Record:
    """An ending that is under way gets a moment first. Reopened now, it would lose its hooks."""
    give_up, patient = time.monotonic() + _SETTLE, True
    while True:
        reply = binding.ledger.run("publish", kept, patient=patient, **args)
        if reply["verdict"] not in ("unsettled", "running"):
            return reply
        if reply["verdict"] == "unsettled" or stored_ending(
            binding, message["task"], message["id"]
        ):
            time.sleep(0.02)
            patient = time.monotonic() < give_up
        else:
            patient = False


def take_back(binding: Binding, receipt: Receipt) -> None:
    """Leave the ledger and the result backend as they were, now or when the ledger is back."""
    message = receipt.message

    def undo() -> None:
        reply = binding.ledger.run(
            "unpublish",
            tag=tag_of(message["id"]),
            gen=receipt.gen,
            before=receipt.before or None,
            call=receipt.how == "call",
            group=receipt.group,
            origin=receipt.origin,
            steps=[step["tag"] for step in receipt.steps] or None,
        )
        for id, meta in receipt.forgotten.items() if reply["undone"] else ():
            if meta:
                store = backend_of(binding, message["task"]).store_result
                guarded(store, id, meta["result"], meta["status"], traceback=meta["traceback"])

    with suppress(LedgerUnavailable):
        if binding.ledger.answers():
            return undo()
    binding.presence.later(undo)


def forget(backend: Any, ids: list[str]) -> None:
    """Clear the result backend of endings that no longer hold."""
    with suppress(NotImplementedError):
        for id in ids:
            backend.forget(id)
    private.drop_buffered(backend, ids)
