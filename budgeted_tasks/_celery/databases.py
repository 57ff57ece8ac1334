"""Keeps Django's database connections sound where hooks and result backends run outside a task.

Django is looked up, not imported: a program that has not loaded it has no connections.
"""

import os
import sys


def close() -> None:
    """Celery closes this thread's connections around each task, but not around settling."""
    if (db := sys.modules.get("django.db")) and sys.modules["django.conf"].settings.configured:
        db.connections.close_all()


def _disown_pools() -> None:
    """Celery closes Django's pools in a new child, which would end the reaper's connections."""
    if backend := sys.modules.get("django.db.backends.postgresql.base"):
        getattr(backend.DatabaseWrapper, "_connection_pools", {}).clear()


os.register_at_fork(after_in_child=_disown_pools)
