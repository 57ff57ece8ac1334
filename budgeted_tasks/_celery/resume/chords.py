"""Makes a chord that has ended wait for its members again.

Result backends count a chord's members in ways of their own, and none can take a member back. So
the count is begun anew, and told of the members that have completed. On Redis, which holds their
results with the count, it is enough to take out the others.
"""

from collections.abc import Iterator
from typing import Any

from celery import states
from celery.backends.redis import RedisBackend

from ..._engine import header
from ..._ledger.records import Send, is_named
from ..._ledger.reopening import Chord, Member, Resumption
from ..._scopes.lineage import tag_of
from ..patches import chords as patches
from ..results import stored
from ..send import canvas, kept, messages, recording
from ..send.canvas import End
from ..worker import hooks
from .reach import Head, NotYet, Reach, Refused, has_outlived_its_workflow, is_stopped

_AGAIN = "Send the chord again"


def _ids(members: list[Member]) -> list[str]:
    nested = ([each] if isinstance(each, str) else _ids(each[1]) for each in members)
    return [id for ids in nested for id in ids]


class Rejoining:
    """One chord, found through a task that it waits on. `check` comes before any change."""

    #: Whether the backend still holds the results of all the completed members.
    _is_intact = _is_nested = False
    _size = 0

    def __init__(self, reach: Reach, head: Head, end: End, depth: int) -> None:
        assert end.chord is not None
        self._reach, self._app, self.end = reach, reach.binding.app, end
        self.task, self._head = head.send, head
        #: How many chords are around it.
        self.depth = depth
        self.key = Chord(canvas.end_of(end.chord).tag, tag_of(end.group))
        self._group, self._backend = str(end.group), stored.backend_of(self._app, self.task.name)

    def _members(self) -> Iterator[tuple[str, Send | None]]:
        for page in self._reach.rows.members(self.key):
            self._is_nested |= not all(isinstance(member, str) for member in page)
            rows = self._reach.read(map(tag_of, ids := _ids(page)))
            yield from ((id, rows.get(tag_of(id))) for id in ids)

    def _completed(self) -> Iterator[tuple[int, str]]:
        """The position and the id of each member that will not run again."""
        for position, (id, row) in enumerate(self._members()):
            if row is None or not (is_stopped(row) or row.is_unsent):
                yield position, id

    def check(self) -> None:
        chord = f"the chord of {self.task}"
        if live := self._reach.rows.survey(self.key.group).awaited:
            raise NotYet(f"{live} is still to end in {chord}. Wait for it, or cancel it")
        completed, has_late = 0, False
        for _, row in self._members():
            self._size += 1
            if row is not None and row.send != self.task.send and is_named(row.send):
                raise Refused(f"Another send has taken the id of {row} in {chord}. {_AGAIN}")
            if row is not None and row.is_unsent:
                self._check_its_chain(row)
            completed += row is None or not (is_stopped(row) or row.is_unsent)
            has_late |= row is not None and has_outlived_its_workflow(row)
        if not self._size:
            raise Refused(f"The ledger has no list of the members of {chord}. {_AGAIN}")
        if patches.holds_results(self._backend) and not (has_late or self._is_nested):
            self._is_intact = self._sift(drop=False) >= completed
        if self._is_intact:
            return
        if patches.has_added_members(self._backend, self._group):
            raise Refused(f"The results of members that were added to {chord} are lost. {_AGAIN}")
        for _, id in self._completed():
            self._result_of(id)

    def _check_its_chain(self, member: Send) -> None:
        source = member.outcome and member.outcome.source
        for task in self._reach.read([source] if source else []).values():
            if task.outcome and task.outcome.cause == "cut":
                raise Refused(f"{task} ended its chord early, on purpose. {_AGAIN}")

    def _result_of(self, id: str) -> Any:
        self._reach.keep_turn()
        found = stored.read(self._app, self.task.name, id)
        if found is None:
            raise Refused(
                f"The chord of {self.task} needs the result of its member {id}, which is not "
                f"stored. If that is a plain task, wait until it has run. If not, send the chord "
                "again"
            )
        if found.ending.state != "completed":
            raise Refused(
                f"The member {id} of the chord of {self.task} did not complete, and its message "
                f"was not kept, since it lacks resumable=True. {_AGAIN}"
            )
        return found.result

    def _sift(self, *, drop: bool) -> int:
        """Count the results that Redis holds and that stand, which a fallback does not."""

        def standing(ids: list[str]) -> set[str]:
            rows = self._reach.read(map(tag_of, ids)).values()
            return set(ids) - {row.id for row in rows if is_stopped(row) or row.is_unsent}

        return patches.sift(self._backend, self._group, standing, drop=drop)

    def rejoin(self, how: Resumption) -> None:
        """If no member is left to run, this sends the body."""
        backend, group = self._backend, self._group
        if self._is_intact:
            self._sift(drop=True)
            return patches.set_size(backend, group, self._size)
        message = self._head.resumed(how)
        # A body that is sent from here lacks what the app's receivers add in a worker.
        body, custom = self._app.signature(self.end.chord).clone(), messages.custom_headers(message)
        if own := {name: value for name, value in custom.items() if name != header.NAME}:
            body.set(headers={**own, **(body.options.get("headers") or {})})
        member = {**message, "chain": None, "callbacks": None, "chord": body, "group": group}
        with hooks.standing_in(self._app, member) as request:
            patches.clear(backend, group)
            if self._is_nested or not isinstance(backend, RedisBackend):
                pages = self._reach.rows.members(self.key)
                results = [self._as_result(each) for page in pages for each in page]
                backend.apply_chord((group, results), body)
            patches.set_size(backend, group, self._size)
            for position, id in self._completed() if patches.counts_members(backend) else ():
                request.id, request.group_index = id, position
                backend.on_chord_part_return(request, states.SUCCESS, self._result_of(id))

    def expose_body(self, how: Resumption) -> None:
        """Once no member is held back: till then, the next resume would take the body for live."""
        if not patches.counts_members(self._backend):
            binding, member = self._reach.binding, self._head.resumed(how)
            serializer = kept.serializer_of(self._app, member)
            recording.expose_body(binding, self.end.chord, member, serializer, self.task.send)

    def _as_result(self, member: Member) -> Any:
        if isinstance(member, str):
            return self._app.AsyncResult(member)
        return self._app.GroupResult(member[0], [self._as_result(each) for each in member[1]])
