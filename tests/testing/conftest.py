import pytest

from budgeted_tasks.testing import budget_clock, budget_kit  # noqa: F401
from tests.testing.tasks import app, world


@pytest.fixture
def budget_app():
    world.clear()
    return app
