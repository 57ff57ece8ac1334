"""Endings that Celery makes by itself inside our workflows: a plain step that fails or is revoked,
a chord that fails, a task that no worker knows. Each must reach the rows that wait on it."""

import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery.app.task import Context
from celery.exceptions import Reject
from kombu.exceptions import EncodeError

from ..._engine import calls, header, logs
from ..._engine.lease import Lease
from ..._ledger.connection import LedgerUnavailable
from ..._ledger.exchanges import Settled
from ..._ledger.ledger import batches
from ..._ledger.records import Ending, Fields, Send, Terms, Ticket, is_named
from ..._ledger.reopening import Reopening
from ..._scopes.blocks import detached
from ..._scopes.lineage import NOTHING, tag_of
from ..binding import Binding
from ..patches import backend as patches
from ..send import canvas, kept, messages, recording
from ..send.canvas import UNLOCK, Message
from ..worker import hooks
from . import failed_chains, outage_retry, stored
from .settlement import Settlement

logger = logging.getLogger("budgeted_tasks")

#: How the names start that a request has and its message had not.
_ADDED_BY_WORKER = ("_", "budget_next")


def adapt_backend(binding: Binding, backend: Any) -> None:
    patches.around_errbacks(backend, detached())
    for name, state in (("done", "completed"), ("failure", "failed"), ("revoked", "cancelled")):
        patches.around_marking(backend, name, partial(_mark, binding, state))
    patches.around_chord_members(backend, partial(_as_the_member, binding))
    patches.around_chord_errors(backend, partial(_chord_failed, binding))


def _settlement(binding: Binding, message: Message, ending: Ending, error: Any) -> Settlement:
    """A plain task has no row, so it stands as a send that has no id: only its steps are told."""
    id, token = message["id"], messages.lenient_header_of(message).send
    send = Send(
        tag=tag_of(id),
        id=id,
        name=message["task"],
        send=token,
        kind="plain",
        aside=True,
        phase="settling",
        outcome=ending._replace(error=type(error).__name__ if error else None),
    )
    settlement = Settlement(binding, send, message, error)
    settlement.held = []
    return settlement


def _failure(binding: Binding, error: Any) -> Ending:
    """Celery lets an app mark a task as failed with any value."""
    is_error = isinstance(error, BaseException)
    return stored.unstored(binding.app, error) if is_error else Ending("failed")


def _let_go(binding: Binding, settlement: Settlement) -> None:
    for batch in batches(Settled(send) for send in settlement.held or ()):
        binding.backlog.insist(partial(binding.ledger.settled, None, batch))


def _mark(
    binding: Binding, state: str, mark: Callable[[], Any], request: Context, result: Any
) -> Any:
    is_ours = getattr(request, header.NAME, None) is not None and not request.is_eager
    if not is_ours or messages.kind_of(binding.app, request.task) != "plain":
        return mark()
    if state == "completed":  # Celery sends the next step before it stores the result.
        request.budget_next_sent = True
    elif state == "failed" and getattr(request, "budget_next_sent", False):
        request.chain = None  # It has failed to store its result, and its chain goes on.
    message = dict(vars(request))
    row = _keep(binding, message, result) if state == "failed" and messages.keeps(message) else None
    spared = bool(
        state == "failed" and request.chain and _is_next_step_spared(binding, message, result)
    )
    if spared:
        request.chain = None  # That step has its own ending, or was sent and will have one.
    try:
        marked = mark()
    except Exception as error:
        if state == "failed":  # Celery gives up on it, but the steps after it must still end.
            unmarked = spared or outage_retry.is_outage(error)
            binding.backlog.later(partial(_plain_ended, binding, state, message, result, unmarked))
        raise
    hooks.guarded(_plain_ended, binding, state, message, result, spared)
    if row:
        binding.backlog.insist(partial(binding.ledger.settled, None, [Settled(row)]))
    return marked


def _as_the_member(binding: Binding, count: Callable[[], Any], request: Context) -> Any:
    """So that the body is sent as the next step of its workflow, and not as a new one."""
    if messages.request_here() or getattr(request, header.NAME, None) is None or request.is_eager:
        return count()
    with hooks.standing_in(binding.app, vars(request)):
        return count()


def _keep(binding: Binding, message: Message, error: Any) -> Send | None:
    """A plain task that has failed needs a row, for a resume to send it again."""
    app, sent = binding.app, messages.lenient_header_of(message)
    if not (sent.gen and sent.send and binding.server and binding.ledger.connection.answers()):
        return None
    own = {key: value for key, value in message.items() if not key.startswith(_ADDED_BY_WORKER)}
    ending = Ending("failed", error=type(error).__name__, traced=True)
    try:
        copy = kept.keep(app, own, app.tasks[message["task"]].serializer)
        task = recording.task_fields(app, own, sent)
        return Reopening(binding.ledger).failed(task, sent.send, ending, copy)
    except (LedgerUnavailable, EncodeError) as why:
        logger.warning("%s[%s] cannot be resumed: %s", message["task"], message["id"], why)
        return None


def _is_next_step_spared(binding: Binding, message: Message, error: Any) -> bool:
    """The next step answers for the rest, and a cancel or a deadline may end it at any moment. So
    it takes the failure in the ledger before any caller can see that."""
    rest = canvas.rest_of(message)
    if rest is None or binding.server is None:
        return False
    with suppress(LedgerUnavailable):
        if binding.ledger.connection.answers():
            ending = _failure(binding, error)
            return not _settlement(binding, message, ending, error).take_step(rest["id"])
    ended = stored.ending(binding.app, rest["task"], rest["id"])
    return bool(ended and ended.stops)


def _plain_ended(
    binding: Binding, state: str, message: Message, result: Any, unmarked: bool = False
) -> None:
    error = result if state == "failed" else None
    sent = messages.lenient_header_of(message)
    if message.get("replaced_task_nesting") or (sent.lineage.job and sent.send and not sent.call):
        ending = Ending(state, error=type(error).__name__ if error else None)
        binding.soon(partial(binding.ledger.plain_ended, tag_of(message["id"]), sent.send, ending))
    if state != "completed" and messages.has_waiters(message):
        ending = _failure(binding, error) if unmarked else Ending(state)
        settlement = _settlement(binding, message, ending._replace(traced=bool(error)), error)
        settlement.unmarked = unmarked
        binding.backlog.insist(partial(_tell_steps, binding, settlement))


def _tell_steps(binding: Binding, settlement: Settlement) -> None:
    settlement.release()
    _let_go(binding, settlement)
    settlement.finish()


def _chord_failed(
    binding: Binding, fail: Callable[..., Any], callback: Any, exc: Any = None
) -> Any:
    """A body that has taken a stopped member's state keeps it."""
    request = messages.request_here()
    message = {"id": canvas.end_of(callback).id, "task": UNLOCK, "chord": callback}
    message[header.NAME] = request and vars(request).get(header.NAME)
    settlement = _settlement(binding, message, Ending("failed"), exc or RuntimeError())
    settlement.known_only, settlement.called = True, callback
    waiting = {step.id for step in canvas.steps_in(callback, NOTHING)}
    fail = failed_chains.screened(settlement.send.send, waiting)(fail)
    try:
        if row := _ended_by_itself(binding, callback, settlement.send.send):
            # The ledger keeps that row until it hears that nothing will send the body.
            step: Fields = {"tag": row.tag, "id": row.id, "name": row.name}
            binding.ledger.inherit(settlement.send, row.ending, [step], known_only=True, holds=True)
            return None
        settlement.release()
    except LedgerUnavailable as error:
        if request and request.task == UNLOCK and is_named(settlement.send.send):
            # Only the ledger knows whether the chord has been resumed since its members were read.
            logs.waiting("A chord's error waits for the ledger", str(error))
            with suppress(Reject):  # The broker is down too, so there will be no other poll.
                binding.app.tasks[UNLOCK].retry(countdown=1, max_retries=request.retries + 1)
        settlement.held = None
        binding.backlog.later(settlement.release)
        return None if _stored_ending(binding, callback) else fail(callback, exc)
    if not settlement.taken:
        # A full Redis may have shed the row of a body that was stopped.
        is_shed = not settlement.known and is_named(settlement.send.send)
        ended = _stored_ending(binding, callback) if is_shed else None
        return None if settlement.known or (ended and ended.stops) else fail(callback, exc)
    hooks.guarded(fail, callback, exc)  # Celery 5.5 raises for a body that is a chain.
    _let_go(binding, settlement)
    settlement.finish()


def _stored_ending(binding: Binding, body: Any) -> Ending | None:
    end = canvas.end_of(body)
    return stored.ending(binding.app, end.signature["task"], end.id)


def _ended_by_itself(binding: Binding, body: Any, token: str) -> Send | None:
    """The body's row, if a cancel or its deadline has ended it, and so all the steps after it."""
    rest = canvas.rest_of({"chord": body})
    row = calls.read(binding.queue, rest["id"]) if rest else None
    if not isinstance(row, Send) or row.outcome is None or token not in ("", row.send):
        return None
    # With no token, a row that is done may be of an earlier send.
    is_own = row.is_unsent and not row.outcome.source and (token or row.phase == "settling")
    return row if is_own else None


def on_unknown_task(binding: Binding, message: Any) -> None:
    """Celery has stored `NotRegistered`. Record that ending, and leave its settling to a reaper."""
    if header.NAME not in (message.headers or {}):
        return
    args, kwargs, embed = message.payload
    whole = {**message.headers, **(embed or {}), "args": args, "kwargs": kwargs}
    whole.update(reply_to=message.properties.get("reply_to"), delivery_info=message.delivery_info)
    sent, attempt = messages.lenient_header_of(whole), secrets.token_urlsafe(9)
    ticket = Ticket(tag_of(whole["id"]), sent.row, sent.gen, attempt, binding.presence.id)
    delivery = recording.Delivery(binding, whole, sent, binding.app.conf.task_serializer)
    lease = Lease(binding.queue, ticket, Terms(), delivery)

    def record() -> None:
        # With no row, it is a plain task, or one that nobody waits for through the ledger.
        if binding.ledger.start(ticket, Terms(), running=True, impatient=True).verdict == "run":
            lease.park(only_keep=True)
            lease.finish(Ending("failed", error="NotRegistered").as_json(), None, None)

    binding.backlog.insist(record)
