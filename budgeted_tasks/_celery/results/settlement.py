"""Gives one ending to Celery: to the result backend, the steps that wait, the chord, the hooks."""

import traceback
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

from celery import signals, states
from celery.backends.redis import RedisBackend
from celery.exceptions import ChordError

from ..._engine import calls, endings, header
from ..._engine.queue import Stored
from ..._engine.settling import before_writing
from ..._ledger.ledger import batches
from ..._ledger.records import Send
from ..._ledger.status import reason_of
from ..._scopes.blocks import detached
from ..._scopes.lineage import tag_of
from .. import errors
from ..binding import Binding
from ..patches import backend as patches
from ..patches.app import registry
from ..send import canvas, kept, messages, recording
from ..send.canvas import Message, Signature, Step
from ..worker import hooks
from . import chord_counts, outage_retry, stored
from .fallbacks import NO_FALLBACK


class Settlement:
    """`_engine/queue.py` says when `release` and `finish` run."""

    #: Set by the process that stops a body, once it leaves the task's hooks to Celery's tracer.
    left_to_tracer = False
    #: Whether to leave a workflow alone that has no rows, and whether it had any.
    known_only = known = False
    #: The chord body whose error callbacks Celery has called itself.
    called: Signature | None = None
    #: Whether Celery has not stored the failure for the later steps, and so has not told the chord.
    unmarked = False
    #: For an ending that has no row: the steps kept in `settling` until their results are stored.
    held: list[Send] | None = None
    #: The error callbacks that the step after it calls, since that has ended by itself.
    _left_to_next: Sequence[Signature] = ()

    def __init__(
        self, binding: Binding, send: Send, message: Message, error: BaseException | None = None
    ) -> None:
        self._binding, self._app, self.send, self.message = binding, binding.app, send, message
        self._ending, self._backend = send.ending, stored.backend_of(binding.app, send.name)
        self.events = binding.events()
        self.state, own = errors.exception_of(send)
        #: The error with which a task that gave way to a newer send had failed.
        self._failure = error if self._ending.cause == "displaced" else None
        self.error = error if error and not self._failure else own
        if self._ending.state == "failed" and error is None:
            self.error = stored.failure_of(self._app, send) or own
        self._signature = canvas.signature_of(message)
        self.end = canvas.end_of(self._signature)
        self._fallback = self._find_fallback()
        #: The steps that have taken this ending, and the chord bodies among them.
        self.taken: list[tuple[Step, BaseException]] = []
        self._bodies: list[Signature] = []

    def _find_fallback(self) -> Any:
        ending = self._ending
        if (
            self.end.chord
            and ending.state in ("timed_out", "unknown")
            and not (ending.replaces or ending.source)
        ):
            # A step that answers for an unsent group has a fallback only for that group's chord.
            own = () if canvas.tags_beside(self.message) else (self.send.name,)
            for name in (self.end.signature["task"], *own):
                task = registry(self._app).get(name)
                if messages.is_budgeted(task) and task.fallback is not NO_FALLBACK:
                    return task.fallback
        return NO_FALLBACK

    @property
    def is_failure(self) -> bool:
        """Whether the result backend gets a failure: the only stop that Celery's tracer can store,
        and so show to hooks and error trackers."""
        return self.state == states.FAILURE and self._fallback is NO_FALLBACK and self.send.has_id

    @property
    def needs_a_worker(self) -> bool:
        return bool(self.end.chord) and self._ending.state != "cancelled"  # It may have a fallback.

    @property
    def wants_message(self) -> bool:
        # To wait is to release again, and a chord must hear of a fallback only once.
        may_wait = self.send.undelivered and self.send.has_id and self._fallback is NO_FALLBACK
        revoked = self.state == states.REVOKED and signals.task_revoked.receivers
        is_shown = self._needs_context or revoked or self._app.conf.result_extended
        return bool(may_wait and is_shown and "args" not in self.message)

    def is_own_fallback(self, found: Stored) -> bool:
        # We cannot tag a stored fallback, since django-celery-results keeps only the value.
        return self._fallback is not NO_FALLBACK and bool(
            self.send.deaths or stored.is_value(self._app, self.send.name, found, self._fallback)
        )

    def earlier_result(self) -> Stored | None:
        """Celery gives a plain task's failure to the steps after it, but not to a group's members
        or to links. For those it is stored now, if it came before their own ending."""
        app, send, parent = self._app, self.send, self.message.get("parent_id")
        found = stored.read(app, send.name, send.id)
        # A step that has taken over a replaced task's row has that one's parent, if it names none.
        is_next = send.is_unsent and canvas.is_rest(self.message) and parent != send.parent_id
        if found or not (parent and is_next):
            return found
        ended = stored.ending_since(app, send.name, parent, send.created)
        if not ended or ended.state != "failed":
            return None
        is_later = stored.ending_since(app, send.name, parent, send.ending.at)
        if found := None if is_later else stored.read(app, send.name, parent):
            self._store_as(self.message, states.FAILURE, found.result)
        return found

    def release(self) -> None:
        ending = self._ending
        if ending.state != "completed" or ending.cause == "cut":
            # The ledger first: a chord on a database backend acts as soon as its members are ready.
            # An unsent step has a message only if it answers for those after it.
            tells_waiters = not ending.replaces and (not ending.source or self.send.is_unsent)
            if messages.has_waiters(self.message) and tells_waiters:
                self._take_waiters()
            is_stored = ending.state == "completed" or ending.traced or ending.cause == "adopted"
            if self.send.has_id and not is_stored:
                self.store(self.message, self.error)
            self._store_waiters()
        if self._fallback is not NO_FALLBACK:
            self._tell_chord(states.SUCCESS, self._fallback)
        elif ending.cause == "adopted" and self.message.get("chord"):
            found = stored.read(self._app, self.send.name, self.send.id)
            if found and found.ending.state == "completed":  # It may have died before doing so.
                self._tell_chord(states.SUCCESS, found.result)

    def release_again(self) -> None:
        # Celery overwrites any other state, so that a death here cannot leave the id with none.
        if stored.ending(self._app, self.send.name, self.send.id) is endings.COMPLETED:
            stored.forget(self._app, self.send.name, [self.send.id])
        if self._ending.cause == "adopted":
            self.store(self.message, self.error)
        self.release()

    def take_step(self, id: str) -> bool:
        """Give one step the ending, ahead of `release`. Returns whether that step has it now."""
        steps = canvas.steps_after(self._signature, messages.lenient_header_of(self.message).onward)
        return bool(self._take(step for step in steps if step.id == id))

    def _take_waiters(self) -> None:
        lineage, end = messages.lenient_header_of(self.message).onward, self.end
        steps = self._take(canvas.steps_after(self._signature, lineage))
        self.taken, self._bodies = [(step, self.error) for step in steps], []
        self._expose_members_beside({step.id for step in steps})
        if self.send.kind == "plain" and self.send.has_id and self.message.get("errbacks"):
            self._left_to_next = self._errbacks_of_stopped_next_step()
        if self._fallback is not NO_FALLBACK or self._chord_knows():
            return
        while end.chord:
            lineage = canvas.body_lineage(end, lineage)
            steps = self._take(canvas.steps_in(end.chord, lineage))
            if not steps:
                break  # Another member's ending came first.
            self.taken += [(step, self._body_error()) for step in steps]
            first = next(canvas.first_tasks(end.chord), end.chord)
            if any(step.id == first["options"].get("task_id") for step in steps):
                self._bodies.append(end.chord)  # Or it has ended by itself, with its callbacks.
            end = canvas.end_of(end.chord)

    def _expose_members_beside(self, taken: set[str]) -> None:
        """If this step answered for an unsent group, the members that go on now each do so."""
        for member in canvas.members_beside(self.message):
            rest = canvas.rest_of({"chain": [member]})
            if rest and rest["id"] not in taken:
                serializer = kept.serializer_of(self._app, self.message)
                rest = {**rest, "parent_id": self.message.get("parent_id")}
                copy = kept.keep_rest(self._app, rest, self.message, serializer)
                self._binding.ledger.expose(tag_of(rest["id"]), self.send.send, copy)

    def _errbacks_of_stopped_next_step(self) -> Sequence[Signature]:
        """While a plain task sends a plain step, a stop ends both that and the step after it."""
        chain = self.message.get("chain") or ()
        later = [step for step in chain if step["options"].get("task_id") != self.send.id]
        rest = canvas.rest_of({**self.message, "chain": later})
        row = calls.read(self._binding.queue, rest["id"]) if rest else None
        if not (rest and isinstance(row, Send) and row.outcome) or row.id == self.send.id:
            return ()
        is_own = row.send == self.send.send and row.is_unsent and not row.outcome.source
        return rest["errbacks"] if is_own else ()

    def _chord_knows(self) -> bool:
        """Celery tells a chord of a failure, unless the member's chain ends in a workflow."""
        if self.unmarked and any(step.id == self.end.id for step, _ in self.taken):
            return False  # The chain's last step will never run, even if this task runs again.
        last = (self.message.get("chain") or [self._signature])[0]
        return self._ending.traced and not last.get("subtask_type")

    def _body_error(self) -> BaseException:
        """A failure, and one of Celery's own limits, reach the body as they do on stock Celery."""
        is_celerys = self._ending.state == "failed" or self._ending.cause in ("soft", "hard")
        if not is_celerys or isinstance(self.error, ChordError):
            return self.error
        error: BaseException = ChordError(f"Dependency {self.send.id} raised {self.error!r}")
        return error

    def _take(self, steps: Iterable[Step]) -> list[Step]:
        ending, root = (
            endings.for_steps(self.send, reason_of(self.send)),
            self.message.get("root_id"),
        )
        tasks = [step for step in steps if step.signature is not None]
        taken: set[str] = set()
        # An ending that it took from an earlier step is for all the members.
        beside, since = set() if self._ending.source else canvas.tags_beside(self.message), None
        if self.message.get(header.NAME):
            since = max(self.send.since or 0, messages.lineage_of(self.message).since)
        for batch in batches(tasks):
            fields = [recording.step_fields(self._app, step, root) for step in batch]
            known_only = self.known_only and not self.known
            holds = self.held is not None
            ids, stale, held, known = self._binding.ledger.inherit(
                self.send,
                ending,
                fields,
                known_only=known_only,
                beside=beside,
                since=since,
                holds=holds,
            )
            if self.held is not None:
                self.held += held
            self.known |= known
            taken.update(ids)
            if stale:  # Celery would never overwrite a SUCCESS.
                with self._not_repeated():
                    stored.forget(self._app, self.send.name, stale)
        return [step for step in tasks if step.id in taken]

    def _store_waiters(self) -> None:
        for step, error in self.taken:
            assert step.signature is not None
            name, options = step.signature["task"], step.signature["options"]
            # After a failure Celery has stored most of them, with the traceback.
            if self._ending.state != "failed" or not stored.read(self._app, name, step.id):
                waiter = {
                    **{key: step.signature[key] for key in ("task", "args", "kwargs")},
                    **{key: options.get(key) for key in ("reply_to", "ignore_result")},
                }
                self.store({**waiter, "id": step.id, "group": options.get("group_id")}, error)

    def store(self, message: Message, error: BaseException) -> None:
        # `get()` on a chord raises any member's error, so a fallback must stand as a success.
        # A chord that polls its members also raises the errors of their earlier steps.
        stands_in = message["id"] == self.end.id or not self._backend.supports_native_join
        if self._fallback is not NO_FALLBACK and stands_in and message["id"] not in self._links:
            self._store_as(message, states.SUCCESS, self._fallback)
        else:
            self._store_as(message, self.state, error)

    def _store_as(self, message: Message, state: str, result: Any) -> None:
        task, ignored = registry(self._app).get(message["task"]), message.get("ignore_result")
        if task is not None:
            ignored = (ignored or task.ignore_result) and not task.store_errors_even_if_ignored
        if ignored:
            return
        with self._not_repeated():
            stored.backend_of(self._app, message["task"]).store_result(
                message["id"],
                result,
                state,
                traceback=_traceback(self.error) if state == states.FAILURE else None,
                request=messages.context(message),
            )

    def _not_repeated(self) -> AbstractContextManager[None]:
        """After an outage, an id's result may be a newer send's or a resume's. So the row is
        settled again from the start. A plain task has no row, and its write must wait."""
        return outage_retry.once() if self.send.has_id or self.send.holder else nullcontext()

    @cached_property
    def _links(self) -> set[str]:
        return canvas.linked_ids(self._signature)

    def _tell_chord(self, state: str, result: Any) -> None:
        end, backend = self.end, self._backend
        member = {**self.message, "id": end.id, "chain": None, "chord": end.chord}
        member.update(group=end.group, group_index=end.position)

        def tell() -> None:
            # If this sends the body, that inherits from the member as it would in its process.
            with hooks.standing_in(self._app, member) as request, outage_retry.settling():
                may_have_told = self.send.attempt.dead or self.send.deaths
                if not may_have_told or chord_counts.is_untold(backend, request):
                    backend.on_chord_part_return(request, state, result)

        token = before_writing.set(None)  # Celery would fail the chord with what that raises.
        try:
            if state == states.SUCCESS:
                hooks.as_the_task(self._app, self.message, state, result, tell)
            else:
                tell()
        finally:
            before_writing.reset(token)

    @property
    def _has_hooks(self) -> bool:
        """Not for a step that only took another's ending. Nor if only its steps are to be told: its
        id's hooks are another send's, or Celery's."""
        if self._ending.source and self.send.is_unsent:
            return False
        return self.send.has_id or not (
            self._ending.cause == "displaced" or self.send.kind == "plain"
        )

    @property
    def _is_stopped(self) -> bool:
        """Whether its own error callbacks and its chord are still to hear of a bad ending."""
        ending = self._ending
        if ending.state == "completed" or ending.traced or ending.replaces or ending.source:
            return False
        return self._has_hooks or (
            ending.cause == "displaced" and bool(self.taken or self._failure)
        )

    @property
    def _needs_context(self) -> bool:
        if self.called:  # We are inside the task that found the chord broken.
            return False
        return bool(
            (self._is_stopped and self.message.get("errbacks") and not self.left_to_tracer)
            or any(map(canvas.errbacks_of, self._bodies))
            or (
                self._has_hooks
                and hooks.are_due(registry(self._app).get(self.send.name), self.send)
            )
        )

    @property
    def calls_the_app(self) -> bool:
        return self._needs_context or bool(self.end.chord or signals.task_revoked.receivers)

    def finish(self) -> None:
        if not self._needs_context:
            self._finish()
        elif self._ending.state == "completed":
            hooks.as_the_task(self._app, self.message, states.SUCCESS, None, self._finish)
        else:
            hooks.as_the_task(self._app, self.message, self.state, self.error, self._finish)

    def _finish(self) -> None:
        hooks.guarded(self._notify)
        if self._has_hooks:
            traced = self.left_to_tracer or self._ending.traced
            hooks.call(self._app, self.send, self.message, self.error, self.events, traced=traced)

    def _notify(self) -> None:
        """Tell the chord, and call error callbacks."""
        tells = self._is_stopped and self.end.chord and self._fallback is NO_FALLBACK
        if tells and not isinstance(self._backend, RedisBackend):
            # On Redis, a chord that misses a member never fires and its keys expire. Other
            # backends would keep its count for ever.
            self._tell_chord(self.state, self.error)
        # A chain's error callbacks stand on each of its steps, so only the stopped step's run.
        own, message = self._is_stopped and not self.left_to_tracer, self.message
        if self._left_to_next:
            errbacks = [each for each in message["errbacks"] if each not in self._left_to_next]
            message = {**message, "errbacks": errbacks}
        callers = [(message, self._failure or self.error)] if own else []
        seen = canvas.errbacks_of(self.called) if self.called else []
        for body in self._bodies:  # A chord's stand on its body, and on each nested chord's.
            first = next(canvas.first_tasks(body), body)
            new = [errback for errback in canvas.errbacks_of(body) if errback not in seen]
            seen += new
            caller = {"id": first["options"].get("task_id"), "task": first["task"], "errbacks": new}
            callers.append((caller, self._body_error()))
        for message, error in callers:
            if message.get("errbacks"):
                with detached():
                    request = messages.context(message)
                    patches.call_errbacks(self._backend, request, error, _traceback(self.error))


def _traceback(error: BaseException) -> str | None:
    return "".join(traceback.format_exception(error)) if error.__traceback__ else None
