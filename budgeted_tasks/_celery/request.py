"""A budgeted task's request in a worker's main process."""

import itertools
import logging
import signal
from functools import partial
from typing import Any, ClassVar

from billiard.einfo import ExceptionWithTraceback
from celery.exceptions import Reject, Terminated, TimeLimitExceeded, WorkerLostError
from celery.worker import state as worker_state
from celery.worker.request import Request
from kombu import serialization

from .._ledger.ledger import Record
from .._scopes import clock
from .._scopes.lineage import tag_of
from . import header, ladder, messages, private
from .binding import Binding
from .endings import MAX_DEATHS, Ending
from .lease import BRIEFING, Briefing
from .watch import Watch

logger = logging.getLogger("budgeted_tasks")

_requests = itertools.count()


def pool_name(pool: Any) -> str:
    modules = {kind.__module__ for kind in type(pool).__mro__}
    names = {"prefork": "prefork", "thread": "threads", "solo": "solo", "gevent": "gevent"}
    return next(
        (name for module, name in names.items() if f"celery.concurrency.{module}" in modules),
        "other",
    )


def sends_events(dispatcher: Any) -> str | None:
    """The worker's name, if its event dispatcher sends task events."""
    on = (
        dispatcher and dispatcher.enabled and (not dispatcher.groups or "task" in dispatcher.groups)
    )
    return str(dispatcher.hostname) if on else None


class BudgetedRequest(Request):
    """Leaves revokes, expiry and deaths to the ledger, which settles each of them once."""

    binding: ClassVar[Binding]
    pool: ClassVar[Any]
    pool_kind: ClassVar[str]
    _watch: Watch | None = None
    _killed_for: Ending | None = None
    _over = _died = False

    def __init_subclass__(cls) -> None:
        # Celery makes a subclass whose `on_success` does not call the one that it replaces.
        super().__init_subclass__()
        if on_success := vars(cls).get("on_success"):

            def ended(self: BudgetedRequest, *args: Any, **kwargs: Any) -> Any:
                self._end_watch()
                return on_success(self, *args, **kwargs)

            cls.on_success = ended

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._attempt = f"{self.binding.presence.id}{next(_requests):x}"
        self._serializer = serialization.registry.type_to_name.get(self.message.content_type)
        briefing = Briefing(
            self._attempt,
            self.pool_kind,
            sends_events(self.eventer),
            self._serializer,
            self.pool.options.get("soft_timeout"),
            self.pool.options.get("timeout"),
        )
        # A copy: the message's own properties may go back to the broker.
        self.request_dict["properties"] = {
            **self.request_dict["properties"],
            BRIEFING: tuple(briefing),
        }

    def revoked(self) -> bool:
        return False

    def terminate(self, pool: Any, signal: Any = None) -> None:
        """The command that calls this has stored a forced cancel, which climbs the ladder."""

    def _whole(self) -> dict[str, Any]:
        embed = self.message.payload[2] if isinstance(self.message.payload, list | tuple) else None
        return {**self.request_dict, **(embed or {})}

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        super().on_accepted(pid, time_accepted)
        prefork, limits = self.pool_kind == "prefork", self.task.budget_limits
        # billiard can report the result before the acceptance.
        if (prefork or self.task.resumable) and not self._over:
            shared, own = header.deadlines(self.request_dict.get(header.NAME))
            self._watch = Watch(
                self.binding,
                tag_of(self.id),
                self._attempt,
                name=f"{self.name}[{self.id}]",
                message=self._whole,
                shared=shared,
                own=min(own, clock.unix() + limits.budget),
                grace=limits.grace_in(self.binding),
                kill=partial(self.pool.terminate_job, pid, signal.SIGKILL) if prefork else None,
                pid=pid,
            )

    def _end_watch(self) -> None:
        self._over = True
        watch, self._watch = self._watch, None  # A cycle would leave each message to the collector.
        if watch is not None:
            watch.close()
            self._killed_for = watch.ending

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if soft:
            super().on_timeout(soft, timeout)
        else:
            self._on_death(TimeLimitExceeded(timeout))

    def on_failure(
        self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False
    ) -> Any:
        self._end_watch()
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        if not return_ok:
            return self._on_death(error)
        if isinstance(error, Reject):
            # Celery 5.7 would store a failure, but the broker may resend.
            worker_state.task_ready(self)
            return self.reject(requeue=error.requeue)
        return super().on_failure(exc_info, send_failed_event, return_ok)

    def _on_death(self, error: BaseException) -> None:
        """The attempt's process is dead, or Celery is about to kill it."""
        self._end_watch()
        if self._died:
            return  # A hard limit is reported twice.
        self._died = True
        worker_state.task_ready(self)
        task, name = self.task, f"{self.name}[{self.id}]"
        ending = self._killed_for
        if isinstance(error, TimeLimitExceeded):
            ending = ladder.own_hard_limit(name, error.args[0])
        if not ending:
            logger.warning("The process that ran %s died: %r", name, error)
        lost = not ending and isinstance(error, WorkerLostError | Terminated | SystemExit)
        shutdown = private.was_cancelled(self) or worker_state.should_terminate is not None
        redelivers = lost and task.acks_late and bool(task.reject_on_worker_lost or shutdown)
        ending = ending or Ending("unknown", f"The process that ran {name} on {self.hostname} died")
        self.binding.presence.insist(partial(self._report_death, ending, redelivers))
        if not redelivers:
            self.acknowledge()
        elif not shutdown:
            self.reject(requeue=True)

    def _report_death(self, ending: Ending, redelivers: bool) -> None:
        ledger, message = self.binding.ledger, self._whole()
        raw = message.get(header.NAME)
        ids: Record = {
            "tag": tag_of(self.id),
            "gen": raw.get("gen") if isinstance(raw, dict) else None,
        }

        reply = ledger.run(
            "doom",
            **ids,
            attempt=self._attempt,
            ending=ending.fields(),
            redelivers=redelivers or None,
        )
        if reply["verdict"] == "unstarted":
            # The body never ran, and the broker has let go of the message.
            serializer = self._serializer or self.task.serializer
            kept = messages.keep(self.app, message, serializer, whole=True)
            ledger.run("park", kept, **ids, last_death=MAX_DEATHS)
