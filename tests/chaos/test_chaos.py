import pytest

from .checker import Checker
from .driver import FAULTS, drive

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def test_a_short_run_with_every_kind_of_fault_breaks_no_promise(tmp_path):
    drive(tmp_path, seed=1, tasks=600, faults=len(FAULTS), rate=40)
    checker = Checker(tmp_path)
    assert not checker.violations, checker.report()
    states = {task.state for task in checker.tasks.values()}
    assert states >= {"completed", "failed", "cancelled", "timed_out"}, checker.report()


def test_the_checker_catches_a_start_that_ignores_cancels(tmp_path):
    drive(tmp_path, seed=1, tasks=300, faults=0, rate=100, plant="deaf-start")
    checker = Checker(tmp_path)
    assert checker.violations["nothing starts after its cancel"], checker.report()
