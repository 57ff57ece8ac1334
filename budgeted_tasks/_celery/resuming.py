"""Sends a stopped task again, and takes a person's word on an effect in doubt."""

import math
import uuid
from typing import Any

from celery import Celery, current_app
from celery.result import AsyncResult

from .._ledger.ledger import Record
from .._ledger.status import LIVE
from .._resuming import effects, encoding, lookup
from .._resuming.journal import Journal
from .._scopes import clock, values
from .._scopes.lineage import TAG_LENGTH, Lineage, tag_of
from .._scopes.values import Duration
from . import cancelling, header, messages, private, publishing, sender, workflow
from .binding import Binding, binding_of, installed
from .calls import clean_id, polls, read, status

#: How long `resume` waits for a worker to settle the ending.
_SETTLE = 15.0


class _InPlainTask(Journal):
    def effect(self, op: str, effect: str, scoped: bool, **args: Any) -> Record:
        if not scoped:
            raise RuntimeError(
                "effect() would be repeated by a retry of this plain task. Give the task "
                "base=budgeted_tasks.BudgetedTask and resumable=True, or the effect a scope"
            )
        return super().effect(op, effect, scoped, **args)


def _journal_outside_tasks(call: str) -> Journal:
    binding = installed(current_app)
    if binding and binding.in_worker and private.current_worker_task() is None:
        raise RuntimeError(
            f"{call}() was called in a thread that does not know its task, so nothing would be "
            "recorded. Start the thread with contextvars.copy_context().run"
        )
    kind = Journal if sender.request_here() is None else _InPlainTask
    return kind(str(uuid.uuid4()), lambda: binding_of(None).ledger)


lookup.journal_outside_tasks = _journal_outside_tasks


def resume(
    id: str, *, budget: Duration | None = None, fresh: bool = False, app: Celery | None = None
) -> AsyncResult:
    """Send a stopped resumable task again under the same id, with the rest of its chain.

    Earlier cancels are forgotten; cursors, steps and effects are kept. `budget` replaces the
    shared deadline. `fresh` drops the cursors and steps, but never the effects.

    Raises `ValueError`, with the reason, for a task that cannot be resumed.
    """
    binding, id, seconds = binding_of(app), clean_id(id), values.limit(budget, "budget")
    record = _resumable(binding, id)
    message = messages.recall(binding.app, binding.ledger, record)
    task = f"{record['name']}[{id}]"
    if "args" not in message:
        raise ValueError(f"The ledger no longer has the message of {task}. Send it again")
    if workflow.end_of(workflow.signature_of(message)).chord:
        raise ValueError(f"{task} is a member of a chord that has ended. Send the chord again")
    lineage = messages.lineage_of(message)
    if budget is not None:
        lineage = _timeless(lineage).until(clock.unix() + seconds)
    elif lineage.deadline <= clock.unix():
        raise ValueError(
            f"The shared deadline of {task} has passed. Give a new budget, such as budget='10m'"
        )
    if fresh:
        binding.ledger.run("journal", tag=record["tag"], forget=True)
    message.update(
        {header.NAME: header.encode(header.Header(lineage)), "retries": 0, "expires": None}
    )
    try:
        publishing.send_again(binding, message, "resume")
    except publishing.NotSent:
        raise ValueError(f"{task} has just been resumed by someone else") from None
    result = binding.app.AsyncResult(id)
    result.ignored = "quiet" in record
    return result


def _resumable(binding: Binding, id: str) -> Record:
    for _ in polls(_SETTLE):
        record = read(binding, id)
        if record is None or "counts" in record:
            raise ValueError(f"No task has the id {id!r}, or its record has expired")
        task = f"{record['name']}[{id}]"
        if "source" in record or (record.get("unsent") and record["state"] not in LIVE):
            raise ValueError(f"{task} was never sent. {_way_on(binding, record)}")
        # A caller who has seen a failure or a death may be ahead of the record.
        shown = status(id, app=binding.app) if record["state"] in LIVE else None
        state = shown.state if shown else record["state"]
        if state in LIVE or state == "completed":
            raise ValueError(f"{task} is {state}; only a stopped or failed task can be resumed")
        if not record.get("resumable"):
            raise ValueError(f"{task} cannot be resumed: it lacks resumable=True")
        if record["state"] not in LIVE and not record.get("unsettled"):
            return record
    raise ValueError(f"The ending of {task} is not settled yet. Start a worker, then try again")


def _way_on(binding: Binding, record: Record) -> str:
    for step in binding.ledger.read([record.get("source", "")[:TAG_LENGTH]]):
        if step.get("resumable") and not step.get("unsent"):
            return f"Resume the step that stopped, {step['name']}[{step['id']}]"
    return "The step before it cannot be resumed, so send the workflow again"


def _timeless(lineage: Lineage) -> Lineage:
    levels = (
        tuple(frame._replace(deadline=math.inf) for frame in level) for level in lineage.levels
    )
    return lineage._replace(levels=tuple(levels))


def resolve(
    id: str, key: object, result: object, *, by: str | None = None, app: Celery | None = None
) -> None:
    """Settle an effect in doubt: it happened with this `result`, or with `ABSENT` it did not.

    `key` is the effect's, or its entry in `status.uncertain`. Who decided, and when, shows in
    `status.reviews`. Follow it with `resume`.
    """
    binding, id = binding_of(app), clean_id(id)
    text = effects.key_text(key, values.MAX_NAME + len("/") + effects.MAX_KEY)
    value = None if result is effects.ABSENT else encoding.dumps(result, "The result")
    by = cancelling.whoami() if by is None else values.text(by, "by")
    reply = binding.ledger.run("review", tag=tag_of(id), key=text, value=value, by=by)
    doubts = ", ".join(map(repr, reply.get("doubts", ()))) or "none"
    refusals = {
        "busy": f"A running task is at effect {text!r}. Wait until it has ended",
        "happened": f"Effect {text!r} did happen; only its result is missing. Give one, or None",
        "ambiguous": f"Task {id} has {text!r} in doubt in several scopes. Give one of: {doubts}",
        "missing": f"Task {id} has no effect {text!r} in doubt. Its effects in doubt: {doubts}",
    }
    if reply["verdict"] != "done":
        raise ValueError(refusals[reply["verdict"]])
