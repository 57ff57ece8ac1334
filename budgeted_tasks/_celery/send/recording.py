"""Turns a message into what the ledger records: its own fields, and its waiting steps'."""

import logging
from collections.abc import Container, Iterable
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any

from celery import Celery

from ..._engine.endings import COMPLETED
from ..._engine.header import NAME, Header
from ..._engine.queue import Witness
from ..._engine.sending import Sending
from ..._engine.settling import Settling
from ..._ledger.connection import LedgerUnavailable
from ..._ledger.exchanges import Manner
from ..._ledger.extending import limits_of
from ..._ledger.ledger import BATCH
from ..._ledger.records import Fields, Kept, Send, ms
from ..._scopes import clock
from ..._scopes.lineage import BLOCK, CHAIN, GROUP, Frame, Lineage, tag_of
from ..binding import Binding, binding_of
from ..identity import row_route
from ..results import stored
from . import canvas, inheritance, kept, messages
from .canvas import Message, Step

logger = logging.getLogger("budgeted_tasks")


def _placed(app: Celery, id: str, name: str, lineage: Lineage, root: str | None) -> Fields:
    tag = tag_of(id)
    fields: Fields = {"id": id, "tag": tag, "name": name}
    if kind := messages.kind_of(app, name):
        fields["kind"] = kind
    frames = [frame for level in lineage.levels for frame in level]
    if job := lineage.job:
        fields["job"], fields["job_id"] = job.tag, job.id
        if all(frame.tag != job.tag for frame in frames):  # It did not fit in the header.
            frames.insert(0, Frame(BLOCK, job.tag))
    if frames[-1].tag != tag:
        fields["chain"] = frames[-1].tag
    if scopes := "".join([frame.kind + frame.tag for frame in frames if frame.tag != tag]):
        fields["scopes"] = scopes
    if outer := len(frames) - len(lineage.levels[-1]):
        fields["outer"] = outer
    if deadline := ms(lineage.deadline):
        fields["deadline"] = deadline
        if limits := limits_of(lineage):
            fields["limits"] = limits
    if lineage.labels:
        fields["labels"] = lineage.labels
    if lineage.since:
        fields["since"] = lineage.since
    if lineage.keeps:
        fields["keeps"] = True
    if root and str(root) != id:
        fields["root_id"], fields["root"] = root, tag_of(root)
    return fields


def task_fields(app: Celery, message: Message, sent: Header) -> Fields:
    get = message.get
    fields = _placed(app, str(message["id"]), message["task"], sent.lineage, get("root_id"))
    more: Any = {
        "try": sent.gen,
        "own": ms(sent.own),
        "eta": get("eta") and ms(messages.unix(get("eta"))),
        "expires": get("expires") and ms(messages.unix(get("expires"))),
        "queue": messages.route_of(app, message).get("routing_key"),
        "parent_id": get("parent_id"),
        "group_id": get("group"),
        "quiet": bool(get("ignore_result")),
        "waited": bool(get("chain") or get("chord")),
    }
    fields.update({name: value for name, value in more.items() if value})  # type: ignore[typeddict-item]
    fields["route"] = row_route(binding_of(app).ledger.app, fields.get("queue"))
    if get("stamped_headers"):
        stamps = "".join(frame.kind + frame.tag for frame in messages.stamps_of(message))
        fields["scopes"] = fields.get("scopes", "") + stamps
    return fields


def step_fields(app: Celery, step: Step, root: str | None) -> Fields:
    assert step.signature is not None
    lineage = step.lineage.detached() if messages.is_detached_step(app, step) else step.lineage
    return _placed(app, step.id, step.signature["task"], lineage, root)


def waiters(
    app: Celery, message: Message, sent: Header, joined: Container[str | None] = ()
) -> tuple[list[Fields], dict[str, str]]:
    """The steps that wait on a message, and for each group among them, the chain that it is in.
    It leaves out what waits on the groups in `joined`, which an earlier member has recorded."""
    steps: list[Fields] = []
    aliases: dict[str, str] = {}
    if not messages.has_waiters(message):
        return steps, aliases
    signature = canvas.signature_of(message)
    end = canvas.end_of(signature)
    waiting: Iterable[Step] = ()
    if end.group not in joined:
        for outer, frame in pairwise(canvas.frames_of(signature)):
            if outer.kind == CHAIN and frame.kind == GROUP:
                aliases[frame.tag] = outer.tag
        waiting = canvas.bodies_around(signature, sent.onward)
    if end.position:  # The chord's first member has recorded the whole body.
        waiting = islice(waiting, BATCH)
    kept_chains: set[str] = set()  # The chains in which a resumable step has come.
    for step in chain(canvas.steps_after(signature, sent.onward), waiting):
        if step.signature is None:
            aliases[tag_of(step.id)] = step.lineage.levels[-1][-1].tag
        else:
            steps.append(fields := step_fields(app, step, message.get("root_id")))
            # A chord's body must know, as the member that sends it may not.
            if fields.get("kind") == "resumable":
                kept_chains.update(frame.tag for frame in step.lineage.frames())
            if kept_chains and step.lineage.levels[-1][-1].tag in kept_chains:
                fields["keeps"] = True
    return steps, aliases


def expose(binding: Binding, tag: str, token: str, rest: Kept | None) -> None:
    """A plain task has been sent, and can be lost unseen. So a cancel or a deadline must end the
    step after it, which then answers for the `rest` of the workflow."""
    call, trace = partial(binding.ledger.expose, tag, token, rest), inheritance.running.get()
    if trace and trace.attempt.lease.ticket.tag == tag:
        trace.handover.afterwards.append(call)  # That step takes over this attempt's row.
    else:
        binding.soon(call)


def expose_body(binding: Binding, body: Any, member: Message, serializer: str, token: str) -> None:
    """For a chord that may never send its body. A cancel or a deadline then ends that directly."""
    if rest := canvas.rest_of({"chord": body}):
        follows = kept.keep_rest(binding.app, rest, member, serializer)
        expose(binding, tag_of(rest["id"]), token, follows)


class Delivery:
    """A message that has reached a worker."""

    def __init__(self, binding: Binding, message: Message, sent: Header, serializer: str) -> None:
        self._binding, self._message, self._sent = binding, message, sent
        self._serializer = serializer

    @property
    def is_redelivered(self) -> bool:
        return bool(self._message["delivery_info"].get("redelivered"))

    def whole(self) -> Kept | None:
        return kept.keep(self._binding.app, self._message, self._serializer, whole=True)

    def is_large(self) -> bool:
        copy = kept.keep(self._binding.app, self._message, self._serializer)
        return bool(copy and copy.large)

    def store_again(self, send: Send) -> None:
        try:
            self._binding.queue.settlement(send, Witness(self._message)).release_again()
        except LedgerUnavailable:
            raise
        except Exception:
            logger.exception("The result of %s is that of an attempt that was given up", send)

    def _has_run_before(self) -> bool:
        """Whether it is a copy of a message whose task has ended, and whose row has been shed."""
        binding, message, sent = self._binding, self._message, self._sent
        if not (sent.send and sent.gen and messages.has_waiters(message)):
            return False
        ended = stored.ending_since(binding.app, message["task"], message["id"], sent.gen)
        return bool(ended is COMPLETED and not binding.ledger.read([tag_of(message["id"])]))

    def record(self, *, running: bool) -> None:
        binding, message, sent = self._binding, self._message, self._sent
        bare = NAME not in message
        has_run = running or sent.again or bool(sent.gen and not bare and message.get("retries"))
        again = has_run or bool(sent.gen and not bare and self.is_redelivered)
        workflow = None if sent.row else canvas.outermost_chord(message)
        by_id = stored.joins_by_id(binding.app, message["task"])
        manner = Manner(
            "seen", sent.row, again=again, bare=bare, workflow=workflow, joins_by_id=by_id
        )
        manner = manner._replace(unrecorded=sent.unrecorded and not has_run)
        sent = sent._replace(gen=sent.gen or int(clock.unix() * 1000))
        task = task_fields(binding.app, message, sent)
        # The workflow of a late copy has gone on, so nothing may ever end new rows for its steps.
        waiting = () if self._has_run_before() else waiters(binding.app, message, sent)
        sending = Sending(binding.queue, task, manner, *waiting)
        if sending.record(kept.keep(binding.app, message, self._serializer)).verdict == "send":
            Settling(binding.queue, sending.claim_ids())
        # Nothing would show it if its sender had died before it sent a chord's other members.
        for end in canvas.chords_around(message) if sent.unrecorded else ():
            expose_body(binding, end.chord, message, self._serializer, sent.send)
