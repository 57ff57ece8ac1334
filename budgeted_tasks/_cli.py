"""`celery -A proj budget`."""

import click


@click.group()
def budget() -> None:
    """Look at, cancel and resume budgeted tasks."""
