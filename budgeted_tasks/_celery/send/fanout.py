"""One call that sends a group or a chord, whose members are messages of their own."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery.result import ResultSet

from ..._engine import header
from ..._ledger.connection import LedgerUnavailable
from ..._ledger.records import Fields, Kept
from ..._ledger.reopening import Chord, Member, Reopening
from ..._scopes import clock
from ..._scopes.lineage import NOTHING, tag_of
from ..._scopes.watchdog import Alarm
from ..binding import Binding, installed
from ..identity import row_route
from ..patches import backend as patches
from ..patches import chords
from . import canvas, inheritance, kept, messages
from .canvas import UNLOCK, Message
from .once import Once
from .polling import Polls

_UNSENT = "The sender of its chord stopped before it had sent all the members"


class Fanout:
    """Gives the members one token, and sees that no chord waits for members that never come."""

    def __init__(self, binding: Binding) -> None:
        self._binding, self.token = binding, header.new_token()
        #: If the call reuses ids: the time before which cancels are forgotten.
        self.since = 0
        #: Whether the broker has any member.
        self.delivered = False
        #: Whether a stop of the sender may have kept a chord's member from running.
        self.doubtful = False
        #: The groups of which the ledger has a member, and so all that waits on them.
        self.recorded: set[str] = set()
        self.polls, self.once = Polls(binding), Once(binding, self.token)
        self._chords: list[Fields] = []
        #: By group, the chords that could not be guarded, since the ledger was down.
        self._unguarded: dict[str | None, tuple[Fields, Kept | None]] = {}
        #: By group, the chords that a resume may have to join again; those with a kept message.
        self._to_list: dict[str | None, Chord] = {}
        self._keeping: set[str | None] = set()
        self._alarm: Alarm | None = None
        self._open = True

    def opens(self, message: Message) -> canvas.End | None:
        """Where the message stands, if it is the first that is recorded of its group."""
        end = canvas.end_of(canvas.signature_of(message))
        return end if end.group and end.group not in self.recorded else None

    def note(self, message: Message) -> bool:
        """Called for each message. Returns whether it is a chord's first that can be resumed."""
        ends = canvas.chords_around(message) if messages.has_waiters(message) else []
        # Any budgeted member may be taken for dead and then complete, and a resume goes on then.
        is_plain = messages.kind_of(self._binding.app, message["task"]) == "plain"
        if not ends or (is_plain and not (message.get("chain") or messages.keeps(message))):
            return False
        for end in ends:
            if end.chord and end.group not in self._to_list:
                self._to_list[end.group] = Chord(canvas.end_of(end.chord).tag, tag_of(end.group))
        if ends[0].group in self._keeping:
            return False
        rest = message.get("chain") or ()
        steps = (step.signature for each in rest for step in canvas.steps_in(each, NOTHING))
        later = (step and messages.is_resumable(self._binding, step["task"]) for step in steps)
        if keeps := messages.keeps(message) or any(later):
            self._keeping.add(ends[0].group)
        return keeps

    def sent(self, group: str | None, result: Any) -> None:
        """A chord's members have been sent. No message lists them, and a resume must know them."""
        self.once.finish(group)
        self._unguarded.pop(group, None)
        if chord := self._to_list.pop(group, None):
            # Celery unwraps a lone member that is a group.
            members = result.parent.results if result.parent.id == group else [result.parent]
            keep = Reopening(self._binding.ledger).keep_members
            self._binding.backlog.insist(partial(keep, chord, list(map(_member, members))))

    def _guard_of(
        self, end: canvas.End, message: Message, serializer: str
    ) -> tuple[Fields, Kept | None]:
        app, ledger, id = self._binding.app, self._binding.ledger, str(end.group)
        chord: Fields = {"id": id, "tag": tag_of(id), "name": UNLOCK}
        chord["route"] = row_route(ledger.app, messages.route_of(app, message).get("routing_key"))
        member = {"id": id, "task": UNLOCK, "chord": end.chord, header.NAME: message[header.NAME]}
        return chord, kept.keep_rest(app, member, message, serializer)

    def guard_later(self, end: canvas.End, message: Message, serializer: str) -> None:
        """If this process does not get to send all the members, it says so when it can."""
        if end.group not in self._unguarded:
            self._unguarded[end.group] = self._guard_of(end, message, serializer)

    def guard(self, end: canvas.End, message: Message, serializer: str) -> None:
        """Have a reaper end the chord's body, unless this process says that it is still at it."""
        ledger, (chord, copy) = self._binding.ledger, self._guard_of(end, message, serializer)
        self._chords.append(chord)
        try:
            ledger.guard(chord, self.token, 6 * ledger.lease, copy, _UNSENT)
        except LedgerUnavailable:
            self._unguarded[end.group] = chord, copy
        if self._alarm is None:
            self._renew_later()

    def _renew_later(self) -> None:
        self._alarm = Alarm(self._renew)
        self._alarm.set(clock.now() + self._binding.ledger.lease / 2)

    def _renew(self) -> None:
        if self._open:
            self._renew_later()
            with suppress(LedgerUnavailable):
                for chord in self._chords:
                    self._binding.ledger.guard(chord, self.token, 6 * self._binding.ledger.lease)

    def close(self, *, whole: bool) -> None:
        self._open = False
        if self._alarm:
            self._alarm.cancel(wait=False)
        delay = None if whole or not self.delivered else 0
        for chord in self._chords:
            self._binding.backlog.insist(
                partial(self._binding.ledger.guard, chord, self.token, delay)
            )
        for chord, copy in self._unguarded.values() if delay == 0 else ():
            guard = self._binding.ledger.guard
            self._binding.soon(partial(guard, chord, self.token, delay, copy, _UNSENT))


def _member(result: Any) -> Member:
    if isinstance(result, ResultSet):
        return [getattr(result, "id", None), list(map(_member, result.results))]
    return str(result.id)


current: ContextVar[Fanout | None] = ContextVar("budgeted_tasks.fanout", default=None)


def _send(
    workflow: Any, stock: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    fanout = current.get()
    if not (fanout and workflow.subtask_type == "chord" and args):
        return stock(workflow, *args, **options)
    result = stock(workflow, *args, **options)
    fanout.sent(args[0].options.get("task_id"), result)
    return result


def adapt_backend(backend: Any) -> None:
    def hold(send: Callable[[], object], body: Any) -> None:
        if fanout := current.get():
            fanout.polls.hold(body, send)
        else:
            send()

    def begin_count(begin: Callable[[], object], group: str) -> object:
        def begin_if_new() -> object:  # The backend's own answer holds while the ledger is down.
            return None if chords.has_a_count(backend, group) else begin()

        fanout = current.get() if chords.begins_a_count(backend) else None
        if fanout and inheritance.must_be_sent_once(backend.app, group):
            return fanout.once.do(group, "count", begin_if_new)
        return begin()

    patches.around_unlocks(backend, hold)
    patches.around_chords(backend, begin_count)


def around(
    workflow: Any, stock: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    binding = None if current.get() else installed(options.get("app") or workflow.app)
    if binding is None:
        return _send(workflow, stock, args, options)
    fanout, whole = Fanout(binding), False
    token = current.set(fanout)
    try:
        result = _send(workflow, stock, args, options)
    except Exception as error:
        if not isinstance(error, ValueError):  # Unless it was refused, whole chords go on.
            fanout.polls.send()
        raise
    else:
        fanout.polls.send()
        whole = True
    finally:
        current.reset(token)
        fanout.close(whole=whole)
    if (
        fanout.doubtful
    ):  # Not earlier: a member with a fallback leaves the body to wait for the rest.
        inheritance.stop_if_subtasks_are_refused(ask=True)
    return result
