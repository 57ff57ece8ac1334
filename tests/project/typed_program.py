"""A user's program, for mypy. Strict mode reports an `ignore` that no longer hides an error."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Literal, assert_type

import budgeted_tasks as bt


def orders_after(last: int | None) -> list[int]:
    return list(range(last or 0, 10))


def look_up(token: str) -> str | None:
    return None


class Import(bt.BudgetedTask):
    def on_outcome(self, status: bt.Status) -> None:
        assert_type(status.stages, tuple[bt.Stage, ...])


def work() -> None:
    try:
        with bt.stage("read", budget="90s", needs=timedelta(seconds=2)), bt.on_stop(print):
            assert_type(bt.remaining(), float)
            assert_type(bt.clamp(20), float)
            assert_type(bt.clamp(), float | None)
            assert_type(bt.clamp((3, 10)), tuple[float | None, float | None])
            bt.progress(1, 10)
    except bt.Stopped as stopped:
        assert_type(stopped.cause, Literal["cancel", "deadline", "requeue", "lost"])
        with bt.shield():
            bt.sleep(0.1)
        raise
    assert_type(bt.iterate("orders", orders_after, key=int), Iterator[int])
    assert_type(bt.iterate("orders", orders_after, key=int, batch=5), Iterator[list[int]])
    assert_type(bt.step("count", lambda: 3), int)
    assert_type(bt.effect("charge", str.upper, verify=look_up, rejected=KeyError), str)
    assert_type(bt.effect("mail", str.upper, verify=lambda token: bt.ABSENT), str)


def operate() -> None:
    with bt.budget(deadline=datetime.now(UTC), labels={"shop": 7}) as block:
        assert_type(block.deadline, datetime | None)
    assert_type(bt.cancel(block.id, reason="wrong file", wait="5s"), bt.Status | None)
    assert_type(bt.find(state="running"), Iterator[bt.Status])


def mistakes(status: bt.Status) -> object:
    bt.budget(datetime.now(UTC))  # type: ignore[arg-type]
    bt.cancel("id", "wrong file")  # type: ignore[call-arg]
    print(bt.status("id").state)  # type: ignore[union-attr]
    status.state = "completed"  # type: ignore[misc]
    return status.state == "canceled"  # type: ignore[comparison-overlap]
