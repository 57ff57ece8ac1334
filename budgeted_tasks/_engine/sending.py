"""Records a send with all that waits on it, and sees it through: its ids, or its taking back."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter

from .._ledger.connection import LedgerUnavailable
from .._ledger.exchanges import Manner, Published
from .._ledger.ledger import batches
from .._ledger.records import Fields, Kept, Send
from .queue import Queue

#: How often a new send asks whether the earlier one under its id has let go.
_POLL = 0.01
_TAG = itemgetter("tag")


class Sending:
    """`record`, then hand the message to the broker, then `claim_ids` or `withdraw`."""

    def __init__(
        self,
        queue: Queue,
        task: Fields,
        manner: Manner,
        steps: Sequence[Fields] = (),
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self._queue, self._task, self._manner = queue, task, manner
        self._steps, self._aliases = steps, aliases or {}
        self._group = manner.group

    def record(self, message: Kept | None) -> Published:
        """Raises `ValueError` if an id is live in another workflow."""
        ledger, task = self._queue.ledger, self._task
        *earlier, (_, steps, aliases) = self._parts()
        for partition, batch, its_aliases in earlier:
            reply = ledger.publish(
                task, self._manner, None, batch, its_aliases, only_steps_in=partition
            )
            if reply.verdict != "steps":
                break
            if reply.since:
                task["since"] = reply.since
            # From here on, the group's counts are this send's.
            self._manner = self._manner._replace(aside=reply.aside, group=None, send=reply.send)
        else:
            reply = ledger.publish(task, self._manner, message, steps, aliases)
        is_void = reply.verdict == "conflict" or reply.outcome is not None
        if earlier and is_void:  # No ending would ever reach the steps that have been recorded.
            self.withdraw()
        if reply.verdict == "conflict":
            raise ValueError(
                f"The id {reply.id!r} belongs to a step of a workflow that has not ended, and "
                "Celery keeps one result for each id. Wait for that workflow, cancel it with "
                "budgeted_tasks.cancel, or give this send other ids"
            )
        if reply.verdict == "send" and (reply.aside or reply.try_ != task["try"]):
            task["try"] = reply.try_
            self._manner = self._manner._replace(aside=reply.aside, send=reply.send)
        return reply

    def _parts(self) -> list[tuple[int, Sequence[Fields], Mapping[str, str]]]:
        """What each call records, and in which partition. The first and the last are in the task's
        own: the first may find that the send is not wanted, and the last records the task."""
        if not (self._steps or self._aliases):
            return [(0, (), {})]
        partitions = self._queue.ledger.partitions
        own, steps = partitions.of(self._task["tag"]), partitions.split(self._steps, _TAG)
        aliases = partitions.split(self._aliases.items(), itemgetter(0))
        *earlier, last = list(batches(steps.pop(own, ()))) or [[]]
        own_aliases = dict(aliases.pop(own, ()))
        others = [
            (partition, batch, dict(aliases.get(partition, ())))
            for partition in {**steps, **aliases}
            for batch in list(batches(steps.get(partition, ()))) or [[]]
        ]
        first = earlier or ([[]] if others else [])
        return [*((own, batch, {}) for batch in first), *others, (own, last, own_aliases)]

    def claim_ids(self) -> list[Send]:
        """Take the ids that earlier sends had. Returns the sends that then may not start.

        The task's own comes last, since it cannot start before that: so no result of this send is
        ever cleared.
        """
        ended: list[Send] = []
        if self._manner.aside:
            for batch in (*batches(self._steps), [self._task]):
                ended += self._claim({fields["tag"]: fields["id"] for fields in batch})
        return ended

    def _claim(self, ids: dict[str, str]) -> list[Send]:
        """A running attempt must first have heard that it may store no result, or have ended. One
        that takes longer than this to do either asks the ledger before it stores. So does a worker
        that settles an ending, and it counts from when it took that up: the wait then starts anew.
        """
        queue, name = self._queue, self._task["name"]
        claim = partial(queue.ledger.claim, self._manner.send, group=self._group)
        patience = queue.ledger.lease / 2 + 0.5
        latest = time.monotonic() + 2 * patience
        #: By tag: how its id stands, and when to wait no longer for that to change.
        waits: dict[str, tuple[str, float]] = {}
        tags: Sequence[str] = list(ids)
        ended: list[Send] = []
        while tags:
            now = time.monotonic()
            outwaited = {tag: how for tag, (how, until) in waits.items() if now > until}
            reply = claim(tags, outwaited=outwaited)
            tags = list(reply.wait)
            for tag, how in reply.wait.items():
                if tag not in waits or waits[tag][0] != how:
                    waits[tag] = how, min(time.monotonic() + patience, latest)
            if reply.clear:
                queue.forget(name, [ids[tag] for tag in reply.clear])
                reply = claim(list(reply.clear), cleared=reply.clear, outwaited=outwaited)
                tags, ended = [*tags, *reply.wait, *reply.clear], ended + reply.ended
            if tags:
                time.sleep(_POLL)
        queue.drop_pushes(name, list(ids.values()))
        return ended

    def withdraw(self, running: tuple[Fields, Kept | None] | None = None) -> None:
        """Leave the ledger as it was, now or when it is back. `running` is the sender's own task,
        if the send was to take its place."""
        ledger = self._queue.ledger

        def undo() -> None:
            for batch in batches(self._steps) if self._steps else [[]]:
                ledger.withdraw(self._task, self._manner, [step["tag"] for step in batch], running)

        with suppress(LedgerUnavailable):
            if ledger.connection.answers():
                return undo()
        self._queue.backlog.later(undo)
