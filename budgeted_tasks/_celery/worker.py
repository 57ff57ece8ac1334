"""What a worker does as it starts and stops: checks, the reaper, and draining."""

import difflib
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import celery
import redis
from celery import bootsteps, signals
from celery.exceptions import ImproperlyConfigured

from .._ledger.ledger import LedgerUnavailable
from . import (
    cancelling,
    forks,
    inspecting,  # noqa: F401 (registers its command)
    messages,
    patience,
    plain,
    private,
    sender,
)
from .binding import NOT_INSTALLED, Binding, binding_of, installed
from .reaper import Reaper
from .request import sends_events
from .settings import NAMES, NO_REDIS
from .task import OPTIONS, BudgetedTask
from .watch import Watch

logger = logging.getLogger("budgeted_tasks")


@signals.worker_init.connect
def _check(sender: Any, **_signal: object) -> None:
    """Connected on import, since it must also find a missing `install`."""
    try:
        check(sender.app)
    except (ImproperlyConfigured, ValueError, TypeError) as error:
        raise SystemExit(f"Error: {error}") from None  # A signal would only log an `Exception`.


def _doubt(subject: str, name: str, known: Sequence[str], of_calls: Sequence[str] = ()) -> None:
    """Celery takes any name, and a misspelt limit is no limit. It may be the user's own, though."""
    if name in of_calls:
        logger.warning("%s %s, which counts only in apply_async or a budget block", subject, name)
    elif name not in known and (close := difflib.get_close_matches(name, known, 1, 0.8)):
        logger.warning("%s %s, which budgeted_tasks ignores. Is it %s?", subject, name, close[0])


def check(app: Any) -> None:
    binding = installed(app)
    for task in app.tasks.values():
        given = [option for option in OPTIONS if option in private.decorator_options(task)]
        if messages.is_budgeted(task) and binding is None:
            raise ImproperlyConfigured(f"{task.name} is a BudgetedTask, but {NOT_INSTALLED}")
        if given and not messages.is_budgeted(task):
            raise ImproperlyConfigured(
                f"{task.name} has the option {given[0]}=, which does nothing on a plain task. "
                "Add base=budgeted_tasks.BudgetedTask, or call install(app, all_tasks=True)"
            )
        for name in private.decorator_options(task) if messages.is_budgeted(task) else ():
            if name not in dir(BudgetedTask):  # Reading its `app` would bind the class.
                _doubt(f"{task.name} has the option", name, OPTIONS, ("deadline", "labels"))
    if binding is None:
        return
    for name in (str(key).lower() for key in app.conf):
        if "budget_" in name:
            _doubt("The app has the setting", name[name.index("budget_") :], NAMES)
    if app.conf.task_protocol == 1:
        raise ImproperlyConfigured("budgeted_tasks needs message headers: set task_protocol = 2")
    try:
        if binding.ledger.client.info("cluster").get("cluster_enabled"):
            raise ImproperlyConfigured(NO_REDIS)
    except redis.AuthenticationError as error:
        raise ImproperlyConfigured(
            f"The ledger's Redis refuses the login; check budget_redis_url: {error}"
        ) from None
    except redis.ResponseError as error:  # INFO may be forbidden; a cluster forbids SELECT.
        if "cluster" in str(error).lower() and "select" in str(error).lower():
            raise ImproperlyConfigured(NO_REDIS) from None
    except redis.RedisError as error:
        logger.warning("The ledger's Redis is down, so budgeted tasks will wait: %s", error)


def _prepare(binding: Binding) -> None:
    """For each process that runs or settles tasks. A forked one has had it done by its parent."""
    if not binding.in_worker:
        binding.in_worker = True
        private.protect_request_stack()
        for adapt in (plain.adapt_backend, patience.adapt_backend):
            private.for_each_backend(binding.app, partial(adapt, binding))
        if celery.VERSION < (5, 7):
            signals.task_prerun.connect(sender.note_next_steps)


@signals.worker_process_init.connect
def _on_child_start(**_signal: object) -> None:
    if binding := installed(celery.current_app):
        _prepare(binding)
        # Connected now, the first task's start is recorded before the broker lets go of it.
        binding.presence.later(binding.ledger.answers)


@signals.worker_process_shutdown.connect
def _on_child_exit(**_signal: object) -> None:
    if binding := installed(celery.current_app):
        binding.close()


class Step(bootsteps.StartStopStep):
    label = "Budgets"
    name = "budgeted_tasks.Step"
    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Any, **_options: object) -> None:
        self.worker, self.binding = worker, binding_of(worker.app)
        self.reaper = Reaper(self.binding, self._events)
        _prepare(self.binding)
        cancelling.hear_revokes()

    def start(self, worker: Any) -> None:
        Watch.draining = False
        self._presence = self.binding.presence
        with suppress(LedgerUnavailable):
            self.reaper.announce()
        forks.guard()
        self.reaper.start()
        signals.task_unknown.connect(self._on_unknown_task)
        signals.worker_shutting_down.connect(self._on_shutting_down)
        # Not in `stop`, which comes before the pool's last tasks have ended.
        signals.worker_shutdown.connect(self._on_shutdown, sender=worker)

    def terminate(self, worker: Any) -> None:
        self._on_shutdown()

    def _events(self) -> str | None:
        return sends_events(getattr(self.worker.consumer, "event_dispatcher", None))

    def _on_unknown_task(self, sender: Any, message: Any, **_signal: object) -> None:
        if sender.app is self.binding.app:
            plain.on_unknown_task(self.binding, message)

    def _on_shutting_down(self, **_signal: object) -> None:
        """Runs in a signal handler."""
        Watch.draining = True
        self._presence.wake()

    def _on_shutdown(self, **_signal: object) -> None:
        self.reaper.stop()
        self.binding.close()
