"""What an SQL statement does, as far as its first word tells."""

import re

#: These run even after a stop, or no transaction block could unwind.
UNWINDING = frozenset({"rollback", "abort", "release", "close"})
COMMITTING = frozenset({"commit", "end"})
READING = frozenset({"select", "values", "table", "fetch", "declare"})

_VERB = re.compile(r"(?:[\s(;]+|--[^\n]*|/\*.*?\*/)*+(\w*)", re.DOTALL)


def of(statement: str) -> str:
    """The first word after any comments, in lower case."""
    match = _VERB.match(statement)
    return match[1].lower() if match else ""
