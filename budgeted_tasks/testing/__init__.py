"""Test budgeted tasks with no Redis server and no worker. docs/testing.md is the manual.

Load the fixtures with `pytest_plugins = ["budgeted_tasks.testing"]`. PYTEST_DONT_REWRITE
"""

from collections.abc import Iterator
from typing import Any

import pytest

from .._celery.binding import binding_of
from ._clock import FakeClock
from ._kit import Kit

__all__ = ["FakeClock", "Kit", "budget_app", "budget_clock", "budget_kit"]


@pytest.fixture
def budget_app() -> Any:
    """The app that `budget_kit` takes over: the current one, unless you override this."""
    return binding_of(None).app


@pytest.fixture
def budget_clock() -> Iterator[FakeClock]:
    """A fake clock, which is also the kit's."""
    with FakeClock() as clock:
        yield clock


@pytest.fixture
def budget_kit(budget_app: Any, budget_clock: FakeClock) -> Iterator[Kit]:
    """Stands in for the broker, the result backend, the ledger's Redis and the workers."""
    with Kit(budget_app, clock=budget_clock) as kit:
        yield kit
