"""Adds our behaviour to an object that a library or the user made, keeping its own."""

from typing import Any

_made: dict[tuple[type, type], type] = {}


def mixed(first: type, second: type) -> Any:
    """A class that is both. The methods of `first` come first."""
    for one, other in (first, second), (second, first):
        if issubclass(one, other):
            return one
    if (first, second) not in _made:
        # Error messages show the class's name, and should read as the library's do.
        _made[first, second] = type(second.__name__, (first, second), {})
    return _made[first, second]
