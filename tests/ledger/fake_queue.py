"""A task queue in memory, for the real engine: a broker, a result backend, chains and chords."""

import pickle
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from budgeted_tasks._engine import endings
from budgeted_tasks._engine.queue import Stored, Witness
from budgeted_tasks._engine.sending import Sending
from budgeted_tasks._engine.settling import Settling
from budgeted_tasks._ledger.connection import LedgerUnavailable
from budgeted_tasks._ledger.exchanges import Manner
from budgeted_tasks._ledger.ledger import Ledger
from budgeted_tasks._ledger.records import Ending, Kept, present
from budgeted_tasks._scopes.lineage import tag_of

from .wire import LEASE, pause

#: The tasks' names, and their kinds. "early" and "late" say when the message is acknowledged.
KINDS = {"early": "budgeted", "late": "budgeted", "resumable": "resumable", "plain": "plain"}
BLOCK = "block"


class Step(NamedTuple):
    id: str
    name: str


class Chord(NamedTuple):
    group: str
    members: tuple
    body: Step


class Message(NamedTuple):
    id: str
    name: str
    send: str
    chain: tuple = ()
    chord: Chord | None = None
    in_block: bool = False
    deadline: int | None = None
    try_: int = 0
    since: int = 0
    parent: str | None = None
    again: bool = False
    redelivered: bool = False

    @property
    def waiters(self):
        return (*self.chain, *([self.chord.body] if self.chord else ()))

    def following(self, step):
        """The message that a step which waits on this one will get."""
        new = self._replace(id=step.id, name=step.name, try_=0, parent=self.id)
        new = new._replace(again=False, redelivered=False)
        if step in self.chain:
            return new._replace(chain=self.chain[self.chain.index(step) + 1 :])
        return new._replace(chain=(), chord=None)

    def fields(self):
        last = self.chain[-1].id if self.chain else self.id
        frames = [("b", BLOCK)] if self.in_block else []
        frames += [("c", self.chord.body.id), ("g", self.chord.group)] if self.chord else []
        frames += [("c", last)] if last != self.id else []
        return present(
            id=self.id,
            tag=tag_of(self.id),
            name=self.name,
            kind=KINDS.get(self.name, "plain"),
            scopes="".join(kind + tag_of(id) for kind, id in frames) or None,
            chain=last != self.id and tag_of(last),
            labels=self.in_block and {"team": "a"},
            deadline=self.deadline,
            since=self.since or None,
            parent_id=self.parent if self.try_ else None,
            waited=bool(self.try_ and self.waiters),
            **{"try": self.try_ or None},
        )

    def kept(self, *, whole=False):
        if self.name == "early" and not (whole or self.waiters):
            return None  # As for most tasks, which lets the scripts take their shortcuts.
        body = self.chord.group.encode() if self.chord else b""
        text = pickle.dumps(self).hex().encode()
        return Kept(text, body, whole or self.name == "resumable")


class Refused(Exception):
    """The broker did not take a message."""


class Backlog:
    """Its calls wait in a process of the test's, not in a thread."""

    def __init__(self, spawn):
        self._spawn = spawn

    def insist(self, call):
        try:
            call()
        except LedgerUnavailable:
            self.later(call)

    def later(self, call):
        self._spawn(partial(patiently, call))


def patiently(call, *args, **options):
    while True:
        with suppress(LedgerUnavailable):
            return call(*args, **options)


class Queue:
    """`_engine/queue.py` says what the engine needs of it."""

    def __init__(self, wire, spawn):
        self.wire, self.ledger, self.backlog = wire, Ledger(wire, LEASE), Backlog(spawn)
        self.broker = []
        #: By attempt, the worker and the message that it has yet to acknowledge.
        self.unacked = {}
        #: By id, a `Stored` whose result is the send that stored it.
        self.results = {}
        self._returned = defaultdict(set)

    def tasks(self):
        return {name: (kind, "") for name, kind in KINDS.items()}

    def stored(self, name, id):
        return self.results.get(id)

    def stored_ending(self, name, id):
        return self.results[id].ending if id in self.results else None

    def store(self, id, send, state):
        pause()
        self.wire.log.append((self.wire.now, "(store)", id, send, state))
        if self.stored_ending("", id) != endings.COMPLETED:  # Celery never overwrites a success.
            self.results[id] = Stored(Ending(state), send)

    def forget(self, name, ids):
        pause()
        self.wire.log.append((self.wire.now, "(forget)", ids))
        for id in ids:
            self.results.pop(id, None)

    def drop_pushes(self, name, ids):
        """This backend pushes nothing."""

    def point_to_ledger(self):
        pass

    def tidy(self):
        """It opens nothing."""

    def recall(self, send):
        (kept,) = self.ledger.messages([send])
        if kept is None:
            return Message(send.id, send.name, send.send)
        message = pickle.loads(bytes.fromhex(kept.message.decode()))
        if message.since < (send.resumed or 0):
            return message._replace(since=send.resumed, deadline=send.renewed)
        return message

    def resend(self, send):
        self.send(self.recall(send)._replace(again=bool(send.attempts)), "resend")

    def settlement(self, send, witness):
        return Settlement(self, send, witness.message or self.recall(send))

    def restore_messages(self, worker):
        for attempt, (holder, _) in list(self.unacked.items()):
            if holder == worker:
                self.requeue(attempt)

    def requeue(self, attempt):
        if attempt in self.unacked:
            self.broker.append(self.unacked.pop(attempt)[1]._replace(redelivered=True))

    def sending(self, message, how, **manner):
        first = how in ("call", "seen") or manner.get("replaces")
        steps = [message.following(step).fields() for step in message.waiters if first]
        manner = Manner(how, message.send, again=message.again, traits="", **manner)
        return Sending(self, message.fields(), manner, steps)

    def send(self, message, how, *, refused=False, sender=None, recorded=None, **manner):
        """`sender` is the message of the running task whose place this one is to take."""
        message = message._replace(try_=max(self.wire.now, message.try_ + 1), redelivered=False)
        sending = self.sending(message, how, **manner)
        reply = patiently(sending.record, message.kept())
        if reply.verdict == "send":
            message = message._replace(try_=reply.try_, since=reply.since)
            if recorded:
                recorded(message)
            pause()
            if refused:
                sending.withdraw(sender and (sender.fields(), sender.kept()))
                raise Refused
            self.broker.append(message)
        ended = [reply.ended] if reply.ended else []
        if reply.aside:
            with suppress(LedgerUnavailable):
                ended += sending.claim_ids()
        if ended:
            Settling(self, ended, Witness(message))
        elif reply.plain and message.waiters:
            rest = message.following(message.waiters[0])
            rest = rest._replace(chain=message.chain)
            self.backlog.insist(
                partial(self.ledger.expose, tag_of(rest.id), rest.send, rest.kept())
            )
        return reply

    def send_next_step(self, message):
        if message.chain:
            self.send(message.following(message.chain[0]), "step")

    def tell_chord(self, message):
        if message.chord and not message.chain:
            returned = self._returned[message.chord.group]
            returned.add(message.id)
            if len(returned) == len(message.chord.members):
                self.send(message.following(message.chord.body), "step")


class Settlement:
    calls_the_app = needs_a_worker = False

    def __init__(self, queue, send, message):
        self._queue, self.send, self._message = queue, send, message

    def is_own_fallback(self, stored):
        return False

    def earlier_result(self):
        return self._queue.stored(self.send.name, self.send.id)

    def release(self):
        queue, send, message, ending = self._queue, self.send, self._message, self.send.ending
        if ending.state == "completed":
            if ending.cause == "adopted":
                queue.tell_chord(message)
            return
        taken = ()
        if message.waiters and not (ending.replaces or ending.source):
            steps = [message.following(step).fields() for step in message.waiters]
            for_steps = endings.for_steps(send, ending.reason)
            taken, stale, *_ = queue.ledger.inherit(send, for_steps, steps, known_only=False)
            if stale:
                queue.forget(send.name, stale)
        if send.has_id and not (ending.traced or ending.cause == "adopted"):
            queue.store(send.id, send.send, ending.state)
        for id in taken:
            queue.store(id, send.send, ending.state)

    def finish(self):
        pause()  # A hook takes time, in which its process may die.
