"""Reads and clears entries of the result backend."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from celery import Celery, states
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from celery.exceptions import SoftTimeLimitExceeded
from kombu.exceptions import EncodeError
from kombu.utils import json

from ..._engine.queue import Stored
from ..._ledger.records import Ending, Send
from .. import errors
from ..patches import backend as patches
from ..patches.app import registry
from ..send import messages

logger = logging.getLogger("budgeted_tasks")

#: Each step that takes a failure has a copy. So of a longer error, only the start is kept.
_LONGEST_ERROR, _START = 1000, 200


def backend_of(app: Celery, name: str) -> Any:
    task = registry(app).get(name)
    return app.backend if task is None else task.backend


def joins_by_id(app: Celery, name: str) -> bool:
    """Only on Redis does a chord keep its own copy of its members' results."""
    return not isinstance(backend_of(app, name), RedisBackend | DisabledBackend)


def is_read_by_id(task: Any) -> bool:
    """Whether the running task's chord will take whatever result stands under its id."""
    return bool(task.request.chord) and joins_by_id(task.app, task.name)


def _entry(app: Celery, name: str, id: str) -> dict[str, Any] | None:
    backend = backend_of(app, name)
    if isinstance(backend, DisabledBackend) or not backend.persistent:
        return None
    meta: dict[str, Any] = backend.get_task_meta(id, cache=False)
    return meta if meta["status"] in states.READY_STATES else None


def _entry_if_readable(app: Celery, name: str, id: str) -> dict[str, Any] | None:
    try:
        return _entry(app, name, id)
    except SoftTimeLimitExceeded:
        raise
    except Exception as error:
        logger.warning("The result of %s[%a] cannot be read: %a", name, id, str(error))
        return None


def read(app: Celery, name: str, id: str) -> Stored | None:
    meta = _entry(app, name, id)
    return Stored(errors.ending_in(meta), meta["result"], _date_of(meta)) if meta else None


def _date_of(meta: dict[str, Any]) -> float | None:
    """A database may have dropped the time zone."""
    with suppress(ValueError):
        if (moment := datetime.fromisoformat(str(meta.get("date_done")))).tzinfo:
            return moment.timestamp()
    return None


def ending(app: Celery, name: str, id: str) -> Ending | None:
    meta = _entry_if_readable(app, name, id)
    return errors.ending_in(meta) if meta else None


def ending_since(app: Celery, name: str, id: str, since: int) -> Ending | None:
    """Not that of an earlier send of the id."""
    meta = _entry_if_readable(app, name, id)
    if meta and meta.get("date_done") and messages.unix(str(meta["date_done"])) * 1000 >= since:
        return errors.ending_in(meta)
    return None


def unstored(app: Celery, error: BaseException) -> Ending:
    """A failure that is not in the result backend. Any worker may be the one to store it."""
    prepared = app.backend.prepare_exception(error, "json")
    try:
        raised = json.dumps(prepared)
    except (TypeError, ValueError):
        raised = None
    if raised is None or len(raised) > _LONGEST_ERROR:
        raised = json.dumps({**prepared, "exc_message": [str(error)[:_START]]})
    return Ending("failed", error=type(error).__name__, raised=raised)


def failure_of(app: Celery, send: Send) -> BaseException | None:
    """The error of a send that failed, or else of the earlier step whose failure it took."""
    if send.ending.raised:
        error: BaseException = app.backend.exception_to_python(json.loads(send.ending.raised))
        return error
    found, culprit = read(app, send.name, send.id), send.ending.culprit
    if found is None and culprit:
        found = read(app, send.name, culprit)
        if found and found.ending.error != send.ending.error:  # The id has been sent again.
            return None
    return found.result if found and found.ending.state == "failed" else None


def is_value(app: Celery, name: str, found: Stored, value: Any) -> bool:
    """Whether a result is that value. JSON, for one, gives a tuple back as a list."""
    backend = backend_of(app, name)
    with suppress(EncodeError):  # A database may have pickled it.
        return bool(found.result == value or found.result == backend.decode(backend.encode(value)))
    return False


def forget(app: Celery, name: str, ids: Sequence[str]) -> None:
    backend = backend_of(app, name)
    with suppress(NotImplementedError):
        patches.forget_all(backend, ids)
    patches.drop_buffered(backend, ids)


def forget_unless(app: Celery, name: str, id: str, is_late: Callable[[], bool]) -> None:
    """It asks last of all, since a process that has stalled would delete a later result."""
    backend = backend_of(app, name)
    with suppress(Exception):  # What cannot be read must go too.
        if (
            backend.persistent
            and backend.get_task_meta(id, cache=False)["status"] == states.PENDING
        ):
            return
    if not is_late():
        forget(app, name, [id])
