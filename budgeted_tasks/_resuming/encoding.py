"""Cursors, effect keys and results as JSON text, from which they come back equal."""

import base64
import json
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

MAX_BYTES = 64 * 1024

# JSON lists carry the types that JSON lacks or blurs: [name, contents]. kombu's JSON would give
# back a tuple as a list and an integer key as a string; pickle would run what Redis holds.
_TYPES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "list": (list, list, list),
    "tuple": (tuple, list, tuple),
    "set": (set, list, set),
    "frozenset": (frozenset, list, frozenset),
    "dict": (
        dict,
        lambda value: [part for pair in value.items() for part in pair],
        lambda parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    ),
    "bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (
        timedelta,
        lambda value: value // timedelta.resolution,
        lambda micros: timedelta(microseconds=micros),
    ),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
}


def _flatten(value: object) -> object:
    if value is None or isinstance(value, str | int | float):
        return value
    for name, (kind, contents_of, _) in _TYPES.items():
        if isinstance(value, kind):
            contents = contents_of(value)
            return [name, list(map(_flatten, contents)) if isinstance(contents, list) else contents]
    raise TypeError(f"it holds a {type(value).__name__}")


def _rebuild(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    name, contents = value
    return _TYPES[name][2](
        list(map(_rebuild, contents)) if isinstance(contents, list) else contents
    )


def dumps(value: object, what: str) -> str:
    try:
        text = json.dumps(_flatten(value), separators=(",", ":"))
    except (TypeError, RecursionError) as error:
        raise TypeError(
            f"{what} cannot be stored: {error}. Use None, booleans, numbers, strings, "
            f"{', '.join(_TYPES)}"
        ) from None
    if len(text) > MAX_BYTES:
        raise ValueError(
            f"{what} takes {len(text)} bytes, and at most {MAX_BYTES} can be stored. "
            "Store it elsewhere and return a reference"
        )
    return text


def loads(text: str) -> Any:
    return _rebuild(json.loads(text))
