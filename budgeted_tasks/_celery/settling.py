"""Settles an ending, from any cause and in any process: the result backend, and all that waits."""

import enum
import logging
from collections.abc import Iterable
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from celery.exceptions import ChordError, SoftTimeLimitExceeded

from .._ledger.ledger import Record, batches, present
from .._ledger.status import reason_of
from .._scopes.blocks import detached
from . import counters, endings, hooks, messages, patience, private, workflow
from .binding import Binding
from .workflow import Message, Signature, Step

logger = logging.getLogger("budgeted_tasks")


class _Unset(enum.Enum):
    NO_FALLBACK = "NO_FALLBACK"


NO_FALLBACK = _Unset.NO_FALLBACK


def backend_of(binding: Binding, name: str) -> Any:
    task = private.registry(binding.app).get(name)
    return binding.app.backend if task is None else task.backend


def stored(binding: Binding, name: str, id: str) -> dict[str, Any] | None:
    """A task's entry in the result backend, if that is final and can be read back."""
    backend = backend_of(binding, name)
    if isinstance(backend, DisabledBackend) or not backend.persistent:
        return None
    meta: dict[str, Any] = backend.get_task_meta(id, cache=False)
    return meta if meta["status"] in states.READY_STATES else None


def stored_ending(binding: Binding, name: str, id: str) -> endings.Ending | None:
    """The ending that `stored` shows, for a caller who must go on when the backend is down."""
    try:
        return endings.in_backend(stored(binding, name, id))
    except SoftTimeLimitExceeded:
        raise
    except Exception:
        return None


class Settlement:
    """One ending on its way out.

    `release` may run any number of times, in any process. `notify` and the hooks run once, in a
    worker, under the record's lease.
    """

    def __init__(
        self, binding: Binding, record: Record, message: Message, error: BaseException | None = None
    ) -> None:
        self.binding, self.record, self.message = binding, record, message
        self.backend = backend_of(binding, record["name"])
        self.state, own = endings.exception_of(record)
        self.error = error or own
        self._signature = workflow.signature_of(self.message)
        self.end = workflow.end_of(self._signature)
        self.fallback = self._fallback()
        #: Whether the ledger knew any of the steps that wait.
        self.known = False
        #: The chord bodies that have taken this ending.
        self.bodies: list[Signature] = []

    @classmethod
    def of(
        cls,
        binding: Binding,
        record: Record,
        message: Message | None,
        error: BaseException | None = None,
    ) -> "Settlement":
        """With no message at hand, this reads the one that the ledger has kept."""
        message = message or messages.recall(binding.app, binding.ledger, record)
        return cls(binding, record, message, error)

    def _fallback(self) -> Any:
        if self.end.chord and self.record["state"] in ("timed_out", "unknown"):
            for name in (self.end.signature["task"], self.record["name"]):
                task = private.registry(self.binding.app).get(name)
                if messages.is_budgeted(task) and task.fallback is not NO_FALLBACK:
                    return task.fallback
        return NO_FALLBACK

    @property
    def is_failure(self) -> bool:
        """Whether the result backend gets a failure: the only stop that Celery's tracer can store,
        and so show to hooks and error trackers."""
        return self.state == states.FAILURE and self.fallback is NO_FALLBACK

    def release(self) -> None:
        """Give the ending to the task's callers and to the steps that wait on it."""
        state, cause = self.record["state"], self.record.get("cause")
        if state == "completed" and cause != "cut":
            return
        # The ledger first: a chord on a database backend acts as soon as its members are ready.
        taken = self.take_waiters() if messages.has_waiters(self.message) else []
        if state != "completed" and cause not in ("traced", "adopted"):
            self.store(self.message, self.error)
        self.store_waiters(taken)
        if self.fallback is not NO_FALLBACK:
            self.tell_chord(states.SUCCESS, self.fallback)

    def take_waiters(self, *, known_only: bool = False) -> list[tuple[Step, BaseException]]:
        lineage, end, error = messages.lineage_of(self.message), self.end, self.error
        steps = self._take(workflow.steps_after(self._signature, lineage), known_only)
        taken = [(step, error) for step in steps]
        self.bodies = []
        if self.fallback is not NO_FALLBACK or self._chord_knows():
            return taken
        while end.chord:
            lineage = workflow.body_lineage(end, lineage)
            steps = self._take(workflow.steps_in(end.chord, lineage), known_only)
            if not steps:
                break  # Another member's ending came first.
            taken += [(step, self._body_error()) for step in steps]
            self.bodies.append(end.chord)
            end = workflow.end_of(end.chord)
        return taken

    def _chord_knows(self) -> bool:
        """Celery tells a chord of a failure, unless the member's chain ends in a workflow."""
        last = (self.message.get("chain") or [self._signature])[0]
        return self.record.get("cause") == "traced" and not last.get("subtask_type")

    def _body_error(self) -> BaseException:
        if self.record["state"] != "failed" or isinstance(self.error, ChordError):
            return self.error
        error: BaseException = ChordError(f"Dependency {self.record['id']} raised {self.error!r}")
        return error

    def _take(self, steps: Iterable[Step], known_only: bool) -> list[Step]:
        record, root = self.record, self.message.get("root_id")
        ending = present(
            state=record["state"],
            reason=reason_of(record),
            error=record.get("error"),
            by=record.get("by"),
        )
        if record["state"] == "completed":
            ending = {"state": "cancelled", "reason": str(self.error)}
        tasks = [step for step in steps if step.signature is not None]
        taken: set[str] = set()
        for batch in batches(tasks):
            reply = self.binding.ledger.run(
                "inherit",
                source=f"{record['tag']}{record['gen']}",
                ending=ending,
                steps=[messages.step_fields(self.binding.app, step, root) for step in batch],
                unsure="dead" in record or None,
                displaced=record.get("displaced"),
                since=record.get("since"),
                known_only=(known_only and not self.known) or None,
            )
            self.known |= reply["known"]
            taken.update(reply.get("taken", ()))
        return [step for step in tasks if step.id in taken]

    def store_waiters(self, taken: list[tuple[Step, BaseException]]) -> None:
        for step, error in taken:
            assert step.signature is not None
            name, options = step.signature["task"], step.signature["options"]
            # After a failure Celery has stored most of them, with the traceback.
            if self.record["state"] != "failed" or not stored(self.binding, name, step.id):
                addressed = {key: options.get(key) for key in ("reply_to", "ignore_result")}
                self.store(
                    {"id": step.id, "task": name, "group": options.get("group_id"), **addressed},
                    error,
                )

    def store(self, message: Message, error: BaseException) -> None:
        task = private.registry(self.binding.app).get(message["task"])
        ignored = message.get("ignore_result")
        if task is not None:
            ignored = (ignored or task.ignore_result) and not task.store_errors_even_if_ignored
        state, result = self.state, error
        # `get()` on a chord raises any member's error, so a fallback must stand as a success.
        # A chord that polls its members also raises the errors of their earlier steps.
        stands_in = message["id"] == self.end.id or not self.backend.supports_native_join
        if self.fallback is not NO_FALLBACK and stands_in:
            state, result = states.SUCCESS, self.fallback
        if not ignored:
            backend = backend_of(self.binding, message["task"])
            backend.store_result(message["id"], result, state, request=messages.context(message))

    def notify(self, *, own: bool, called: Signature | None = None) -> None:
        """Tell the chord, and call error callbacks: the task's `own`, and the chord bodies' but for
        those of the body that Celery has `called`."""
        stopped = own and self.end.chord and self.fallback is NO_FALLBACK
        if stopped and not isinstance(self.backend, RedisBackend):
            # On Redis, a chord that misses a member never fires and its keys expire. Other
            # backends would keep its count for ever.
            self.tell_chord(self.state, self.error)
        # A chain's error callbacks stand on each of its steps, so only the stopped step's run.
        callers = [(self.message, self.error)] if own else []
        seen = workflow.errbacks_of(called) if called else []
        for body in self.bodies:  # A chord's stand on its body, and on each nested chord's.
            first = next(workflow.first_tasks(body), body)
            new = [errback for errback in workflow.errbacks_of(body) if errback not in seen]
            seen += new
            caller = {"id": first["options"].get("task_id"), "task": first["task"], "errbacks": new}
            callers.append((caller, self._body_error()))
        for message, error in callers:
            if message.get("errbacks"):
                with detached():
                    private.call_errbacks(self.backend, messages.context(message), error)

    def tell_chord(self, state: str, result: Any) -> None:
        end = self.end
        member = {
            **self.message,
            "id": end.id,
            "chain": None,
            "group": end.group,
            "group_index": end.position,
            "chord": end.chord,
        }
        # If this sends the body, that inherits from the member as it would in the member's process.
        with hooks.standing_in(self.binding.app, member) as request, patience.settling():
            if self._chord_is_untold():
                self.backend.on_chord_part_return(request, state, result)

    def _chord_is_untold(self) -> bool:
        if "dead" not in self.record and "deaths" not in self.record:
            return True
        if isinstance(self.backend, RedisBackend):
            return private.ready_chord(self.backend, self.end.group, self.end.position)
        return counters.lacks_a_member(self.backend, self.end.group)

    def finish(self, *, events: str | None, ran: bool = False) -> None:
        """All that follows `release`. `ran`: it stopped a body here, inside Celery's tracer."""
        cause = self.record.get("cause")
        # A callback that kills each process that calls it must not take every worker in turn.
        if self.record.get("deaths", 0) >= endings.MAX_DEATHS:
            return
        hooks.guarded(self.notify, own=self.record["state"] != "completed" and cause != "traced")
        hooks.call(
            self.binding.app,
            self.record,
            self.message,
            self.error,
            events=events,
            traced=(ran and self.is_failure) or cause == "traced",
            ran=ran,
        )


class Displacement(Settlement):
    """Of a send whose id another has taken. The result and the hooks are that other's."""

    _took_some = False

    def release(self) -> None:
        taken = self.take_waiters()
        self.store_waiters(taken)
        self._took_some = bool(taken)

    def finish(self, *, events: str | None, ran: bool = False) -> None:
        if self._took_some and self.record.get("deaths", 0) < endings.MAX_DEATHS:
            hooks.guarded(self.notify, own=self.record.get("cause") != "traced")


def release_early(binding: Binding, record: Record, message: Message | None = None) -> None:
    """Let the callers of a task that will never start go now. A worker does the rest, or all of it
    if this fails."""
    try:
        if record.get("undelivered") and stored(binding, record["name"], record["id"]):
            return  # A worker that lacks the library has run it, and a reaper will say so.
        settlement = Settlement.of(binding, record, message)
        # Only a worker is sure to know whether a chord's member has a fallback.
        if record["state"] == "cancelled" or not settlement.end.chord:
            settlement.release()
    except Exception:
        logger.warning(
            "%s[%s] is left to a worker to settle", record["name"], record["id"], exc_info=True
        )
