"""Endings that Celery makes by itself inside our workflows: a plain step that fails or is revoked,
a chord that fails, a task that no worker knows. Each must reach the records that wait on it."""

import secrets
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from celery.app.task import Context

from .._ledger.ledger import LedgerUnavailable, Record, present
from .._scopes.blocks import detached
from .._scopes.lineage import tag_of
from . import header, hooks, messages, private, workflow
from .binding import Binding
from .settling import Settlement
from .workflow import Message


def adapt_backend(binding: Binding, backend: Any) -> None:
    """Celery has no signal for all of these, so a worker wraps its result backend's methods."""
    private.around_errbacks(backend, detached())
    for name, state in (("done", "completed"), ("failure", "failed"), ("revoked", "cancelled")):
        method = getattr(backend, f"mark_as_{name}")
        setattr(backend, f"mark_as_{name}", _then(method, partial(_plain_ended, binding, state)))
    backend.chord_error_from_stack = partial(_chord_failed, binding, backend.chord_error_from_stack)


def _then(method: Callable[..., Any], after: Callable[[Message, Any], object]) -> Any:
    """Each of those methods takes the id, then the result or the error, and later the request."""

    @wraps(method)
    def both(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        request = kwargs.get("request") or next((a for a in args if isinstance(a, Context)), None)
        if getattr(request, header.NAME, None) is not None:
            hooks.guarded(after, vars(request), args[1] if args[1:] else kwargs.get("exc"))
        return result

    return both


def _facts(id: str, name: str, state: str, error: object, cause: str | None) -> Record:
    kind = type(error).__name__ if isinstance(error, BaseException) else None
    return present(id=id, tag=tag_of(id), gen=0, name=name, state=state, error=kind, cause=cause)


def _plain_ended(binding: Binding, state: str, message: Message, result: Any) -> None:
    if message.get("is_eager") or messages.kind_of(binding.app, message["task"]) != "plain":
        return
    error = result if state == "failed" else None
    facts = _facts(message["id"], message["task"], state, error, error and "traced")
    if message.get("replaced_task_nesting"):
        ending = present(state=state, error=facts.get("error"))
        binding.presence.insist(
            partial(binding.ledger.run, "replaced", tag=facts["tag"], ending=ending)
        )
    if state == "completed" or not messages.has_waiters(message):
        return
    settlement = Settlement(binding, facts, message, error)

    def settle() -> None:
        settlement.store_waiters(settlement.take_waiters())
        settlement.notify(own=False)

    binding.presence.insist(settle)


def _chord_failed(
    binding: Binding, fail: Callable[..., Any], callback: Any, exc: Any = None
) -> Any:
    """A body that has taken a stopped member's state keeps it."""
    end = workflow.end_of(callback)
    message = {"id": end.id, "task": workflow.UNLOCK, "chord": callback}
    settlement = Settlement(
        binding, _facts(end.id, workflow.UNLOCK, "failed", exc, None), message, exc
    )
    try:
        taken = settlement.take_waiters(known_only=True)
    except LedgerUnavailable:
        binding.presence.later(
            lambda: settlement.store_waiters(settlement.take_waiters(known_only=True))
        )
        return fail(callback, exc)
    if settlement.known and not taken:
        return None
    if not taken:
        return fail(callback, exc)
    hooks.guarded(fail, callback, exc)  # Celery 5.5 raises for a body that is a chain.
    # Celery leaves the groups after the body, and the chords around it, waiting.
    settlement.store_waiters(taken)
    settlement.notify(own=False, called=callback)


def on_unknown_task(binding: Binding, message: Any) -> None:
    """Celery has stored `NotRegistered`. Record that ending, and leave its settling to a reaper."""
    if header.NAME not in (message.headers or {}):
        return
    args, kwargs, embed = message.payload
    whole = {**message.headers, **(embed or {}), "args": args, "kwargs": kwargs}
    whole["reply_to"] = message.properties.get("reply_to")
    ids = {"tag": tag_of(whole["id"]), "attempt": secrets.token_urlsafe(9)}
    kept = messages.keep(binding.app, whole, binding.app.conf.task_serializer)

    def record() -> None:
        ledger = binding.ledger
        if ledger.run("start", **ids, owner=binding.presence.id, running=True)["verdict"] == "run":
            ledger.run("park", kept, tag=ids["tag"], quiet=True)
            ledger.run("finish", **ids, ending={"state": "failed", "error": "NotRegistered"})

    binding.presence.insist(record)
