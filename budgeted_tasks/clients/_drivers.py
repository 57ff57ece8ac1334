"""Finds our client for the driver beneath a framework, importing no other."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from .._scopes.scope import Scope, current


def client_for(driver: str) -> str:
    """The name of our module for a framework's DB-API module."""
    clients = {"psycopg": "psycopg", "sqlite3": "sqlite"}
    if (client := clients.get(driver.partition(".")[0])) is None:
        raise TypeError(
            f"bounded works with the drivers psycopg (version 3) and sqlite3; this database uses "
            f"{driver}. Wake its queries with budgeted_tasks.on_stop instead"
        )
    return client


@contextmanager
def cover(client: str, connection: Any, scope: Scope | None = None) -> Iterator[None]:
    """That client's `bounded` for a framework's connection, without the safe point at entry.

    A framework may first use a connection inside a stage; `scope` is then that of its block.
    """
    with ExitStack() as stack:
        token = current.set(scope or current.get())
        try:
            stack.enter_context(import_module(f"{__package__}.{client}").cover(connection))
        finally:
            current.reset(token)
        yield
