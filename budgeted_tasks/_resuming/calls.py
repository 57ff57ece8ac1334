"""`iterate` and `step`, with `effect` beside them."""

import hashlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast, overload

from .._scopes import values
from .._scopes.calls import safe_point
from .._scopes.scope import current
from . import encoding
from .effects import ABSENT, MAX_KEY, effect
from .journal import Journal
from .lookup import journal_for, refuse_transaction

__all__ = ["ABSENT", "effect", "iterate", "step"]

T = TypeVar("T")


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
    the loop asks for the next, so only the one in hand can be repeated. Keys must be unique. A
    loop inside another starts afresh for each of the outer loop's items.
    """
    name = values.text(name, "The loop's name", MAX_KEY)
    if not callable(source) or not callable(key):
        raise TypeError(
            "source and key must be functions, such as "
            "iterate('rows', lambda after: rows_after(after), key=lambda row: row.id)"
        )
    if batch is not None and (not str(batch).strip().isdecimal() or int(batch) < 1):
        raise ValueError(f"batch must be a whole number from 1, such as 500; got {batch!r}")
    return _iterate(journal_for("iterate"), name, source, key, batch and int(batch))


def _iterate(
    journal: Journal,
    name: str,
    source: Callable[[Any], Iterable[T]],
    key: Callable[[T], Any],
    batch: int | None,
) -> Iterator[Any]:
    field, thread, loops = f"cursor:{name}", threading.get_ident(), journal.loops
    # A cursor holds only for the items that the loops around it had in hand.
    around = [(outer, held[1]) for outer, held in list(loops.items()) if held[0] == thread]
    within = hashlib.sha256(repr(around).encode()).hexdigest()[:24] if around else ""
    if name in loops or journal.ended_loops.get(name) == within:
        raise RuntimeError(
            f"The task has another loop named {name!r}, whose cursor would make this one skip "
            "items. Give each its own name, such as f'rows of {path}'"
        )
    try:
        loops[name] = (thread, "")
        refuse_transaction("iterate")
        safe_point()
        saved_within, _, cursor = (journal.read(field) or "").partition(" ")
        cursor = cursor if saved_within == within else ""
        last = encoding.loads(cursor) if cursor else None
        resumed_at, earlier, count = last, cursor, 0
        items = iter(source(last))
        while taken := list(itertools.islice(items, batch or 1)):
            keys = [key(item) for item in taken]
            if count and keys[0] == last:
                # After that cursor, a retry would never see this item.
                journal.write(field, f"{within} {earlier}", -count)
            _check_keys(name, last, keys)
            if resumed_at is not None and resumed_at in keys:
                raise ValueError(
                    f"Loop {name!r} is repeating items: source(after) must start past `after`"
                )
            # Encoded first: an item whose key cannot be saved must not be worked on.
            earlier, cursor = cursor, encoding.dumps(keys[-1], f"A key in loop {name!r}")
            last, count, loops[name] = keys[-1], len(taken), (thread, cursor)
            safe_point()
            yield taken if batch else taken[0]
            refuse_transaction("iterate")
            _refuse_interrupted()
            journal.write(field, f"{within} {cursor}", count)
        journal.ended_loops[name] = within
    finally:
        loops.pop(name, None)


def _refuse_interrupted() -> None:
    """Raise a stop again that was swallowed, as by a future that nobody asked for its result.
    The work that it cut short must not be saved as done."""
    scope = current.get()
    while scope and not scope.interrupted:
        scope = scope.parent
    if scope:
        safe_point()  # Quiet in a shield, whose work the stop has left alone.


def _check_keys(name: str, last: object, keys: list[Any]) -> None:
    for before, key in itertools.pairwise([last, *keys]):
        if key is None:
            raise ValueError(f"A key in loop {name!r} is None, which means 'from the start'")
        if key == before:
            raise ValueError(
                f"Loop {name!r} got the same {type(key).__name__} key twice, so it could not "
                "resume between those items. source(after) must start past that key, and keys must "
                "be unique, such as (row.created, row.id)"
            )


def step(name: str, fn: Callable[[], T]) -> T:
    """Run `fn()` until it has completed once; from then on, return its stored result."""
    field = "step:" + values.text(name, "The step's name", MAX_KEY)
    if not callable(fn):
        raise TypeError(
            f"fn must be a function, such as lambda: download(url); got a {type(fn).__name__}"
        )
    journal = journal_for("step")
    safe_point()
    stored = journal.read(field)
    if stored is not None:
        return cast(T, encoding.loads(stored))
    result = fn()
    _refuse_interrupted()
    journal.write(field, encoding.dumps(result, f"The result of step {name!r}"))
    return result
