"""What psycopg is about to do, and how a bounded block treats it.

An operation is known by its generator's name and arguments. One with an unknown name is still
cancelled at a stop.
"""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus as Status
from psycopg.sql import Composable

from .. import _verbs
from .limit import TIMEOUT


@dataclass(frozen=True)
class Kind:
    """How an operation is treated."""

    safe_point: bool = False
    cancel: bool = True
    #: Whether the user's settings are put back first.
    lift: bool = False
    #: Whether it starts a statement, rather than going on with one.
    statement: bool = True


QUERY = Kind(safe_point=True)
COMMIT = Kind(safe_point=True)
#: Begins a transaction or savepoint, whose rollback would bring our settings back, or touches them.
CONTROL = Kind(safe_point=True, lift=True)
#: Does the same, at a point where psycopg or a framework cannot take an exception.
SWITCH = Kind(cancel=False, lift=True)
#: Goes on with a query that has begun, such as the next row of a COPY.
MORE = Kind(safe_point=True, statement=False)
UNWIND = Kind(cancel=False)
OTHER = Kind(statement=False)

_CONTROL_VERBS = {"begin", "start", "savepoint", "set", "reset", "show", "discard", "prepare"}
_MORE = {"_read_gen", "_read_row_gen", "copy_to", "_stream_fetchone_gen"}
_UNWIND = {"_rollback_gen", "_close_gen"}


def classify(connection: psycopg.Connection[Any], gen: Any) -> tuple[Kind, bool, str]:
    """An operation's kind, whether it commits, and its SQL if it has any."""
    name = gen.__name__
    arguments = inspect.getgeneratorlocals(gen) if inspect.isgenerator(gen) else {}
    owner = arguments.get("self")
    if (query := arguments.get("query", arguments.get("statement"))) is not None:
        text = _text(connection, query)
        verb = _verbs.of(text)
        if verb in _verbs.UNWINDING:
            return UNWIND, False, text
        if verb in _verbs.COMMITTING:
            return COMMIT, True, text
        control = verb in _CONTROL_VERBS or TIMEOUT in text.lower()
        return CONTROL if control else QUERY, False, text
    if isinstance(owner, psycopg.Transaction):
        if name == "_enter_gen":
            return SWITCH, False, ""
        if arguments["exc_val"] or owner.force_rollback or not owner._outer_transaction:
            return UNWIND, False, ""
        return COMMIT, True, ""
    if isinstance(owner, psycopg.Pipeline) and name == "_enter_gen":
        # The pipeline of `executemany` holds that one statement. A user's may hold anything.
        own = getattr(owner, "_lock", connection.lock) is not connection.lock
        return QUERY if own else Kind(lift=True), False, ""
    if isinstance(owner, psycopg.ServerCursor) and name in ("_fetch_gen", "_scroll_gen"):
        return QUERY, False, "fetch"
    if name == "_commit_gen" and connection.info.transaction_status != Status.IDLE:
        return COMMIT, True, ""
    if name.startswith("_tpc_") or name == "_set_autocommit_gen":
        return SWITCH, arguments.get("action") == "COMMIT", ""
    if name in _UNWIND:
        return UNWIND, False, ""
    # While an exception unwinds, psycopg reads what is left in order to free the connection.
    return MORE if name in _MORE and sys.exception() is None else OTHER, False, ""


def _text(connection: psycopg.Connection[Any], query: Any) -> str:
    if isinstance(query, Composable):
        return query.as_string(connection)
    if isinstance(query, bytes):
        return query.decode("latin-1")
    return "".join(getattr(query, "strings", None) or [str(query)])  # A template, or a string.
