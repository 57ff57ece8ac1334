"""The `with` blocks: `budget`, `detached`, `stage` and `shield`."""

import math
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import datetime

from . import clock, values
from .calls import remaining, safe_point
from .lineage import BLOCK, NOTHING, Frame, Lineage, tag_of
from .scope import DeadlineExceeded, Run, Scope, StageRun, Stopped, budget_title, current
from .values import Duration, span

#: A status keeps the first and the last half of this many stages.
MAX_STAGES = 50

#: Each is entered around every stage. On leaving, the `StageRun` has its state and its end.
stage_observers: list[Callable[[Run, StageRun], AbstractContextManager[object]]] = []


def _no_sender() -> Lineage:
    return NOTHING


#: The lineage of the running task where no scope says, as in a plain task. The binding sets it.
sender_lineage: Callable[[], Lineage] = _no_sender


def inherited() -> Lineage:
    """What a task sent from here inherits."""
    scope = current.get()
    return (scope.lineage if scope else None) or sender_lineage()


def passing_on(lineage: Lineage) -> Scope:
    """A block that changes only what tasks sent inside inherit."""
    return Scope(current.get() or Run(), lineage=lineage)


class Budget:
    """A shared deadline. `id` works with `cancel` and `status`."""

    __module__ = "budgeted_tasks"

    def __init__(
        self, duration: Duration | None, deadline: datetime | None, labels: object
    ) -> None:
        self.id = str(uuid.uuid4())
        self._seconds = values.limit(duration, "budget")
        self._instant = values.instant(deadline, "deadline")
        self._labels = values.labels(labels)
        self._lineage = NOTHING
        self._scope: Scope | None = None

    @property
    def deadline(self) -> datetime | None:
        """The deadline that tasks sent inside get: this block's, or an earlier one around it."""
        return clock.as_datetime(self._lineage.deadline)

    def __enter__(self) -> "Budget":
        if self._scope is not None:
            raise RuntimeError("A budget block can be entered once; call budget() again")
        outer = inherited()
        frame = Frame(BLOCK, tag_of(self.id), self._instant, clock.now() + self._seconds)
        labels = values.labels({**outer.labels, **self._labels})
        self._lineage = outer.add(frame)._replace(labels=labels)
        own, title = frame.limit, f"a block's {span(self._seconds)} budget"
        if self._instant - clock.epoch < own:
            own, title = self._instant - clock.epoch, "the time before a block's deadline"
        parent = current.get()
        if parent is None and self._seconds < math.inf and own == frame.limit:
            title = budget_title(self._seconds)
        self._scope = Scope(parent or Run(), own, title, lineage=self._lineage).__enter__()
        return self

    def __exit__(self, type: object, error: BaseException | None, traceback: object) -> None:
        assert self._scope is not None
        self._scope.__exit__(type, error, traceback)

    def __repr__(self) -> str:
        return f"<Budget {self.id} until {self.deadline}>"


def budget(
    duration: Duration | None = None,
    *,
    deadline: datetime | None = None,
    labels: Mapping[str, object] | None = None,
) -> Budget:
    """One deadline for the code in the block and for every task that follows from it.

    The earliest limit in force wins. When this block's own limit stops a safe point, the block
    raises `DeadlineExceeded`.
    """
    return Budget(duration, deadline, labels)


@contextmanager
def detached() -> Iterator[None]:
    """Tasks sent inside inherit no deadline and no cancel. Safe points act as before."""
    with passing_on(NOTHING):
        yield


@contextmanager
def shield() -> Iterator[None]:
    """Keep safe points quiet until `grace` after the stop, for cleanup or a critical section.

    Tasks sent inside inherit nothing. Celery's soft and hard limits still come.
    """
    with Scope(current.get() or Run(), shield=True):
        yield


def stage(
    name: str, budget: Duration | None = None, needs: Duration | None = None
) -> AbstractContextManager[None]:
    """A named, recorded part of a task. Entry is a safe point.

    Raises `DeadlineExceeded`, which the task may catch, when its own `budget` stops a safe point,
    or on entry if less time is left than it `needs`.
    """
    return _stage(
        values.text(name, "The stage's name"),
        values.limit(budget, "budget"),
        0.0 if needs is None else values.seconds(needs, "needs"),
    )


@contextmanager
def _stage(name: str, seconds: float, needs: float) -> Iterator[None]:
    parent = current.get()
    if parent is None:
        yield
        return
    safe_point()
    run = parent.run
    record = StageRun(name, seconds, clock.now())
    if len(run.stages) >= MAX_STAGES:
        del run.stages[MAX_STAGES // 2]
    run.stages.append(record)
    run.changed()
    title = f'the {span(seconds)} budget of stage "{name}"'
    with ExitStack() as observers:
        for observer in stage_observers:
            observers.enter_context(observer(run, record))
        try:
            with Scope(parent, record.started + seconds, title):
                if needs and (left := min(remaining(), seconds)) < needs:
                    raise DeadlineExceeded(
                        f'Stage "{name}" needs {span(needs)}, but only {span(left)} was left'
                    )
                yield
            record.state = "completed"
        except BaseException as error:
            record.state = _state_after(error)
            raise
        finally:
            record.ended = clock.now()
            run.changed()


def _state_after(error: BaseException) -> str:
    if isinstance(error, Stopped):
        return "timed_out" if error.cause == "deadline" else "stopped"
    return "timed_out" if isinstance(error, DeadlineExceeded) else "failed"
