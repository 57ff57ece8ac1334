"""Takes up what is due in the ledger: dead attempts, stopped queued tasks, unsettled endings."""

import itertools
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

from .._ledger.connection import LedgerUnavailable
from .._ledger.records import Send
from .._scopes import clock
from . import forks, shedding
from .hook_threads import HookThreads
from .presence import Presence
from .queue import Settlement
from .settling import Settling
from .watch import DYING

logger = logging.getLogger("budgeted_tasks")

#: How often a worker asks what is due, with the default lease.
_TICK = 0.25
#: When all workers together would make more calls than this in a tick, each asks less often, but
#: at least every fourth tick.
_CALLS = 16
#: How many endings the hooks may fall behind before this worker leaves the reaping to others.
_BEHIND = 75_000


class Reaper:
    """A thread in a worker's main process, so that a full pool keeps no caller waiting."""

    def __init__(self, presence: Presence, most_finished: int | None = None) -> None:
        self._most_finished, self._calls = most_finished, 1
        self._presence, self._queue = presence, presence.queue
        self._stopping = threading.Event()
        self._hooks = HookThreads()
        self._thread = threading.Thread(target=self._reap, name="budget_reap", daemon=True)
        self._names = ""
        #: By partition: when to shed next; when to say again what this worker's tasks are.
        self._shed_at: dict[int, float] = {}
        self._announce_at: dict[int, float] = {}
        #: When it last began to look at each of the chains that hold up a cancelled step.
        self._looked_at: dict[tuple[str, str], float] = {}
        #: Guards the presence's `settling`.
        self._lock = threading.Lock()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        # The ending of a task that was killed just now is not yet due, and no worker may follow.
        time.sleep(max(0.0, self._presence.killed_at + 3 * DYING - clock.now()))
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(5)
            self._hooks.wait(5)

    def announce(self) -> None:
        self._queue.ledger.partitions.each(self._announce)

    def _announce(self, partition: int) -> None:
        self._names = self._queue.ledger.announce(partition, self._queue.tasks())
        self._announce_at[partition] = clock.now() + 6 * self._queue.ledger.lease
        if partition == 0:
            self._presence.seen_at = clock.unix()
            with forks.held_off():
                self._queue.point_to_ledger()

    def _reap(self) -> None:
        tick, last, failure = min(_TICK, self._queue.ledger.lease / 8), False, ""
        while not last:
            last = self._stopping.is_set()  # One more round, for what the shutdown left.
            try:
                self._hooks.keep_moving()
                self._work_everywhere(tick)
                failure = ""
            except LedgerUnavailable as error:
                if str(error) != failure:
                    logger.warning("Endings cannot be settled for now. %s", error)
                failure = str(error)
            except Exception:
                logger.exception("The reaper failed")
            self._stopping.wait(tick * min(max(self._calls / _CALLS, 1), 4))

    def _work_everywhere(self, tick: float) -> None:
        """Until nothing is due. A partition that has more is asked again at once."""
        partitions = self._queue.ledger.partitions
        busy, since = list(partitions.all), clock.now()
        while True:
            more = partitions.each(self._work, busy)
            busy = list(itertools.compress(busy, more))
            if not busy or self._stopping.is_set():
                return
            if clock.now() > since + tick:
                busy, since = list(partitions.all), clock.now()

    def _work(self, partition: int) -> bool:
        """Returns whether there is more to do at once. A full Redis allows only the shedding."""
        ledger, crowded = self._queue.ledger, False
        try:
            if clock.now() >= self._shed_at.get(partition, -math.inf):
                # First, since shedding may need a node that is down, and reaping must go on.
                self._shed_at[partition] = clock.now() + ledger.lease
                crowded, soon, *_ = shedding.shed(ledger, partition, self._most_finished)
                if crowded or soon:
                    del self._shed_at[partition]
            return (len(self._hooks) < _BEHIND and self._round(partition, True)) or crowded
        except LedgerUnavailable:
            self._announce_at.pop(partition, None)  # Redis may come back empty.
            if not crowded:
                raise
            return True

    def round(self, *, threads: bool = True) -> bool:
        """Returns whether more may be due. Without `threads`, it calls the hooks itself."""
        return any(self._queue.ledger.partitions.each(partial(self._round, threads=threads)))

    def _round(self, partition: int, threads: bool) -> bool:
        presence, ledger = self._presence, self._queue.ledger
        if clock.now() > self._announce_at.get(partition, -math.inf):
            self._announce(partition)
        presence.asking.add(partition)
        try:
            reaped = ledger.reap(partition, presence.id, self._names)
            self._count(reaped.taken, +1)  # `_settle` takes them off again.
        finally:
            presence.asking.discard(partition)
        if partition == 0:
            presence.seen_at = clock.unix()
        if reaped.forgotten:
            self._announce_at.pop(partition, None)
        self._calls = reaped.workers * len(ledger.partitions.all)
        if reaped.taken:
            self._settle(reaped.taken, threads)
        if reaped.released:
            with forks.held_off():
                Settling(self._queue, reaped.released)
                self._queue.tidy()
        if reaped.dead:
            with forks.held_off():
                self._queue.restore_messages(reaped.dead)
            ledger.messages_restored(reaped.dead)
        if reaped.held_up and threads:
            self._look_at_some(reaped.held_up)
        return reaped.more or (bool(reaped.taken) and not threads)

    def _look_at_some(self, held_up: set[tuple[str, str]]) -> None:
        """One look serves for all of a chain's cancelled steps, which may be thousands."""
        recent = clock.now() - self._queue.ledger.lease / 8
        self._looked_at = {each: at for each, at in self._looked_at.items() if at > recent}
        for each in held_up.difference(self._looked_at):
            self._looked_at[each] = clock.now()
            self._hooks.add(partial(self._look_at, *each))

    def _look_at(self, send: str, chain: str) -> None:
        """A plain task can be lost unseen, so a cancelled step must not wait for one."""
        try:
            if steps := self._queue.ledger.exposed(send, chain):
                with forks.held_off():
                    self._queue.end_cancelled_branches(steps)
        except LedgerUnavailable as error:
            logger.warning("A cancelled step cannot be ended for now. %s", error)
        except Exception:
            logger.exception("A cancelled step could not be ended")

    def _settle(self, taken: Sequence[Send], threads: bool) -> None:
        try:
            with forks.held_off():
                self._queue.tidy()  # Celery 5.5 leaves a connection open between tasks.
                settling = Settling(self._queue, taken)
                slow = [each for each in settling.released if threads and each.calls_the_app]
                settling.finish([each for each in settling.released if each not in slow])
                self._queue.tidy()
            for settlement in slow:
                self._count([settlement.send], +1)
                self._hooks.add(partial(self._call_hooks, settling, settlement))
        finally:
            self._count(taken, -1)

    def _call_hooks(self, settling: Settling, settlement: Settlement) -> None:
        try:
            with forks.held_off():
                settling.finish([settlement])
                self._queue.tidy()
        finally:
            self._count([settlement.send], -1)

    def _count(self, sends: Sequence[Send], change: int) -> None:
        settling: Counter[str] = self._presence.settling
        with self._lock:
            for send in sends:
                settling[send.tag] += change
                if not settling[send.tag]:
                    del settling[send.tag]
