"""Endings that Celery makes by itself inside our workflows: a plain step that fails or is revoked,
a chord that fails, a task that no worker knows. Each must reach the records that wait on it."""

import inspect
import secrets
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from .._ledger.ledger import LedgerUnavailable, Record, present
from .._scopes.blocks import detached
from .._scopes.lineage import tag_of
from . import header, hooks, messages, private, workflow
from .binding import Binding
from .settling import Settlement


def adapt_backend(binding: Binding, backend: Any) -> None:
    """Celery has no signal for these, so a worker wraps its result backend's methods."""
    private.around_errbacks(backend, detached())
    backend.mark_as_failure = _then(
        backend.mark_as_failure, partial(_plain_ended, binding, "failed")
    )
    backend.mark_as_revoked = _then(
        backend.mark_as_revoked, partial(_plain_ended, binding, "cancelled")
    )
    backend.chord_error_from_stack = partial(_chord_failed, binding, backend.chord_error_from_stack)


def _then(method: Callable[..., Any], after: Callable[[dict[str, Any]], object]) -> Any:
    @wraps(method)
    def both(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        hooks.guarded(after, inspect.signature(method).bind(*args, **kwargs).arguments)
        return result

    return both


def _facts(id: str, name: str, state: str, error: object, cause: str | None) -> Record:
    kind = type(error).__name__ if isinstance(error, BaseException) else None
    return present(id=id, tag=tag_of(id), gen=0, name=name, state=state, error=kind, cause=cause)


def _plain_ended(binding: Binding, state: str, call: dict[str, Any]) -> None:
    message = vars(call["request"]) if call.get("request") else {}
    if (
        message.get(header.NAME) is None
        or message.get("is_eager")
        or not messages.has_waiters(message)
        or messages.kind_of(binding.app, message["task"]) != "plain"
    ):
        return
    error = call.get("exc")
    facts = _facts(message["id"], message["task"], state, error, error and "traced")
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
        binding.presence.later(partial(settlement.take_waiters, known_only=True))
        return fail(callback, exc)
    if settlement.known and not taken:
        return None
    result = fail(callback, exc)
    # Celery leaves the groups after the body, and the chords around it, waiting.
    settlement.store_waiters(taken)
    settlement.notify(own=False, called=callback)
    return result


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
