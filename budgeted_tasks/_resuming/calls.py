"""`iterate`, `step` and `effect`."""

import enum
import itertools
import secrets
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, Literal, TypeVar, cast, overload

from .._scopes import values
from .._scopes.calls import safe_point, sleep
from .._scopes.scope import Run, current
from . import encoding
from .journal import PAUSE, Journal, NeedsReview

T = TypeVar("T")

MAX_KEY = 200

#: Part of the stored format: every token is derived from it.
_TOKENS = uuid.UUID("5b1c3f0e-8f0a-4c55-9a53-0d6c1d1b7e42")


class Absent(enum.Enum):
    ABSENT = "ABSENT"

    def __repr__(self) -> str:
        return "ABSENT"


#: What `verify` returns when the effect did not happen.
ABSENT: Final = Absent.ABSENT


def _unbound() -> Journal:
    raise RuntimeError("budgeted_tasks has no Celery binding")


#: The journal for a call made outside any budgeted task. The binding sets it.
journal_outside_tasks: Callable[[], Journal] = _unbound


def _journal(call: str) -> Journal:
    # Looked up, not imported: a program that has not loaded Django has no transaction.
    django = sys.modules.get("django.db")
    if django and sys.modules["django.conf"].settings.configured:
        for connection in django.connections.all(initialized_only=True):
            # The transaction in which Django wraps a test case is rolled back by design.
            if any(not block._from_testcase for block in connection.atomic_blocks):
                raise RuntimeError(
                    f"{call}() cannot run inside transaction.atomic(): a rollback would undo work "
                    "that it has recorded as done. Open the transaction inside the loop or function"
                )
    scope = current.get()
    journal = scope.run.journal if scope else None
    if journal is False and scope:
        raise RuntimeError(
            f"{call}() needs a task that keeps its progress: give {scope.run.name} resumable=True"
        )
    return journal or journal_outside_tasks()


@overload
def iterate(
    name: str, source: Callable[[Any], Iterable[T]], *, key: Callable[[T], Any], batch: None = None
) -> Iterator[T]: ...
@overload
def iterate(
    name: str, source: Callable[[Any], Iterable[T]], *, key: Callable[[T], Any], batch: int
) -> Iterator[list[T]]: ...
def iterate(
    name: str,
    source: Callable[[Any], Iterable[T]],
    *,
    key: Callable[[T], Any],
    batch: int | None = None,
) -> Iterator[Any]:
    """Yield the items of `source(after)`, where `after` is the key of the last confirmed item.

    A safe point comes before each item, or each list of `batch` items. An item is confirmed when
    the loop asks for the next, so only the one in hand can be repeated.
    """
    name = values.text(name, "The loop's name")
    if not callable(source) or not callable(key):
        raise TypeError(
            "source and key must be functions, such as "
            "iterate('rows', lambda after: rows_after(after), key=lambda row: row.id)"
        )
    if batch is not None and (not str(batch).strip().isdecimal() or int(batch) < 1):
        raise ValueError(f"batch must be a whole number from 1, such as 500; got {batch!r}")
    return _iterate(_journal("iterate"), name, source, key, batch and int(batch))


def _iterate(
    journal: Journal,
    name: str,
    source: Callable[[Any], Iterable[T]],
    key: Callable[[T], Any],
    batch: int | None,
) -> Iterator[Any]:
    if name in journal.loops:
        raise RuntimeError(f"A loop named {name!r} is under way already; give each its own name")
    journal.loops.add(name)
    try:
        safe_point()
        cursor = journal.read(f"cursor:{name}")
        items = iter(source(None if cursor is None else encoding.loads(cursor)))
        while taken := list(itertools.islice(items, batch or 1)):
            last = key(taken[-1])
            if last is None:
                raise ValueError(f"A key in loop {name!r} is None, which means 'from the start'")
            # Encoded first: an item whose key cannot be saved must not be worked on.
            cursor, count = encoding.dumps(last, f"A key in loop {name!r}"), len(taken)
            safe_point()
            yield taken if batch else taken[0]
            _journal("iterate")
            journal.write(f"cursor:{name}", cursor, count)
    finally:
        journal.loops.discard(name)


def step(name: str, fn: Callable[[], T]) -> T:
    """Run `fn()` until it has completed once; from then on, return its stored result."""
    field = "step:" + values.text(name, "The step's name", MAX_KEY)
    journal = _journal("step")
    safe_point()
    stored = journal.read(field)
    if stored is not None:
        return cast(T, encoding.loads(stored))
    result = fn()
    journal.write(field, encoding.dumps(result, f"The result of step {name!r}"))
    return result


def key_text(key: object, *, shown: bool = False) -> str:
    """An effect's key as statuses show it and people type it."""
    if isinstance(key, tuple):
        text = f"({', '.join(repr(key_text(part)) for part in key)})"
    else:
        encoding.dumps(key, "The effect's key")  # Other types have no lasting text.
        if key is None or isinstance(key, list | set | frozenset | dict):
            raise TypeError(f"An effect's key must be one value or a tuple; got {key!r}")
        text = str(key)
    return values.text(text, "The effect's key", MAX_KEY + (values.MAX_NAME + 1 if shown else 0))


def effect(
    key: object,
    do: Callable[[str], T],
    *,
    verify: Callable[[str], T | Literal[Absent.ABSENT] | None] | None = None,
    rejected: type[BaseException] | tuple[type[BaseException], ...] = (),
    scope: str | None = None,
) -> T:
    """Call `do(token)` at most once, and return its stored result from then on.

    An exception in `rejected` means that it did not happen. After any other ending the effect is
    in doubt: the next call asks `verify(token)` for the result, or for `ABSENT` to do it again.
    Without such an answer it raises `NeedsReview`. With a `scope`, key and token hold across
    task ids.
    """
    text, journal = key_text(key), _journal("effect")
    rejections = tuple(rejected) if isinstance(rejected, Iterable) else (rejected,)
    if not callable(do) or not (verify is None or callable(verify)):
        raise TypeError("do and verify must be functions that take the idempotency token")
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in rejections):
        raise TypeError(f"rejected must hold exception classes; got {rejected!r}")
    owner = ["task", journal.task_id] if scope is None else ["scope", values.text(scope, "scope")]
    token = str(uuid.uuid5(_TOKENS, encoding.dumps([*owner, text], "The effect's key")))
    shown, call = text if scope is None else f"{scope}/{text}", secrets.token_urlsafe(9)

    def record(op: str, **args: str) -> dict[str, Any]:
        reply = journal.effect(op, token, scope is not None, key=shown, call=call, **args)
        if op in ("done", "absent") or reply["verdict"] == "done":
            journal.doubts.discard(shown)
        return reply

    safe_point()
    journal.in_flight += 1
    try:
        while (intent := record("intend"))["verdict"] == "busy":
            sleep(PAUSE)  # Another run of the job is at it, and `verify` could not yet know.
        if intent["verdict"] == "done":
            return cast(T, _stored(intent["value"], shown))
        journal.doubts.add(shown)
        try:
            result = _verified(verify, token, shown) if intent["verdict"] == "doubt" else ABSENT
        except BaseException:
            record("doubt")
            raise
        if result is ABSENT:
            result = _done(do, token, rejections, record)
        try:
            value = encoding.dumps(result, f"Effect {shown!r} happened, but its result")
        except (TypeError, ValueError):
            record("done", value="")
            raise
        record("done", value=value)
        return result
    finally:
        journal.in_flight -= 1
        journal.at_rest()


def _stored(value: str, shown: str) -> Any:
    if not value:
        raise ValueError(f"Effect {shown!r} has happened, but its result could not be stored")
    return encoding.loads(value)


def _verified(
    verify: Callable[[str], T | Literal[Absent.ABSENT] | None] | None, token: str, shown: str
) -> T | Literal[Absent.ABSENT]:
    doubt = f"Effect {shown!r} may or may not have happened"
    if verify is None:
        raise NeedsReview(f"{doubt}, and it has no verify function")
    try:
        answer = verify(token)
    except Exception as error:
        raise NeedsReview(f"{doubt}: verify raised {type(error).__name__}") from error
    if answer is None:
        raise NeedsReview(f"{doubt}: verify returned None")
    return answer


def _done(
    do: Callable[[str], T],
    token: str,
    rejections: tuple[type[BaseException], ...],
    record: Callable[[str], object],
) -> T:
    scope = current.get()
    run = scope.run if scope else Run()
    writes = run.writes_sent
    try:
        return do(token)
    except BaseException as error:
        # Our HTTP clients put a trace on their errors, and count the writes that they send.
        trace = getattr(error, "trace", None)
        never_sent = scope and getattr(trace, "sent", True) is False and run.writes_sent == writes
        record("absent" if never_sent or isinstance(error, rejections) else "doubt")
        raise
