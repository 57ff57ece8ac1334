"""One send of one message: its header, its row, and its way to the broker."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import redis
from kombu.exceptions import OperationalError

from ..._engine import header
from ..._engine.header import Asked, Header
from ..._engine.queue import Witness
from ..._engine.sending import Sending
from ..._engine.settling import Settling
from ..._ledger.connection import LedgerUnavailable
from ..._ledger.exchanges import How, Manner, Published
from ..._ledger.records import Kept, Send, Ticket, is_named
from ..._scopes import clock
from ..._scopes.blocks import JobBlock
from ..._scopes.lineage import tag_of
from ..binding import Binding
from ..identity import row_route
from ..results import outage_retry, stored
from . import canvas, fanout, inheritance, kept, messages, recording
from .canvas import UNLOCK
from .handover import Handover

logger = logging.getLogger("budgeted_tasks")


class Origin(NamedTuple):
    """Where a message comes from."""

    #: The request of the task that sends it, and how it follows from that.
    request: Any = None
    role: str | None = None
    #: The send whose kept message this is.
    again: Send | None = None


class Publication:
    """Make it, call `publish` in place of the producer's, then `conclude` or `take_back`."""

    _sending: Sending | None = None
    _reply: Published | None = None
    _recorded = _delivered = False
    #: The ledger has said that it follows a resumable task.
    _keeps = False
    #: Its chord's body must learn that from it.
    _tells_body = False
    #: Whether a stop of its sender may keep it from running; whether the ledger has said so.
    doubtful = refused = False

    def __init__(
        self,
        binding: Binding,
        message: dict[str, Any],
        serializer: str,
        origin: Origin,
        asked: Asked,
        *,
        broadcast: bool,
    ) -> None:
        self._binding, self._app, self._message = binding, binding.app, message
        self._serializer, self._asked, self._broadcast = serializer, asked, broadcast
        self._request, self._role, self._again = request, role, again = origin
        trace = inheritance.running.get()
        is_own = trace and request and trace.id == request.id
        self._handover: Handover | None = trace.handover if is_own else None
        self._how: How = "step" if role in ("step", "body", "link") else "call"
        if again:
            self._how = "resend"
        elif role in ("retry", "replacement") and self._handover:
            self._how = "retry"
        #: Whether it takes over steps that waited on its sender, or even its sender's id.
        self._continues = self._replaces = role == "replacement"
        if request and role is None and messages.has_waiters(message):
            waiting, own = canvas.waiting_ids(message), self._senders_message
            self._replaces = request.id in waiting
            self._continues = self._replaces or not waiting.isdisjoint(canvas.waiting_ids(own))
        is_call = self._how == "call" and not (role or again or self._continues)
        self._fanout = fanout.current.get() if is_call else None
        self._online = binding.server is not None and binding.ledger.connection.answers()
        if self._how == "call" and (messages.has_waiters(message) or message.get("errbacks")):
            for name in ("chain", "chord", "callbacks", "errbacks"):
                canvas.check_options(message.get(name))
        self._token = self._token_of(is_call)
        self._give_header()
        if self._handover:
            self._handover.sending(role, self.sent, message, self._replaces, self._continues)

    def _token_of(self, is_call: bool) -> str:
        """Which caller's send the message is part of."""
        if self._message["task"] == UNLOCK and self._role != "retry":
            if members := fanout.current.get():
                return members.polls.token
            # A resume sends it, in the name of a member.
            return messages.lenient_header_of(vars(self._request)).send if self._request else ""
        if self._again:
            return self._again.send
        if is_call:
            return self._fanout.token if self._fanout else header.new_token()
        if self._handover:
            return str(self._handover.attempt.lease.ticket.send)
        if header.NAME in vars(self._request) or self._how == "step":
            return messages.lenient_header_of(vars(self._request)).send
        return header.new_token()

    @property
    def _detached(self) -> bool:
        return self._asked.detached or messages.is_detached(self._binding, self._message["task"])

    @property
    def _is_plain(self) -> bool:
        return messages.kind_of(self._app, self._message["task"]) == "plain"

    def _give_header(self) -> None:
        message, handover, role = self._message, self._handover, self._role
        if self._again:
            sent = messages.lenient_header_of(message)
        else:
            sent = inheritance.header_for(
                message, self._request, role, self._asked, detached=self._detached
            )
        gen, own, arguments, lineage = (
            int(clock.unix() * 1000),
            math.inf,
            sent.arguments,
            sent.lineage,
        )
        if handover and self._how == "retry":
            gen = max(gen, (handover.attempt.lease.ticket.try_ or 0) + 1)
        if handover and self._how == role == "retry":
            own = handover.attempt.own
            arguments = (
                gen if handover.changes_arguments(message) else handover.attempt.sent.arguments
            )
        if self._fanout and self._fanout.since > lineage.since:
            lineage = lineage._replace(since=self._fanout.since)
        names = [message["task"], *([self._request.task] if role else ())]
        if self._keeps or any(messages.is_resumable(self._binding, name) for name in names):
            lineage = lineage._replace(keeps=True)
        self.sent = Header(
            lineage,
            gen,
            own,
            call=self._how == "call",
            again=role == "retry" or bool(self._again and self._again.attempts),
            arguments=arguments,
            skipped=sent.skipped,
            send=self._token if is_named(self._token) else "",
        )
        message[header.NAME] = header.encode(self.sent)

    def publish(self, publish: Callable[[], Any], headers: dict[str, Any]) -> Any:
        """Record the message, and hand it to the broker. Celery 5.7 may call this again."""
        members = fanout.current.get() if self._how == "step" else None
        if members and messages.kind_of(self._app, self._message["task"]) in ("plain", None):
            self._note()
            end = canvas.end_of(canvas.signature_of(self._message))
            part = f"{self._message['id']} {end.position}"  # One id can stand for two members.
            return members.once.do(end.group, part, partial(self._publish, publish, headers))
        return self._publish(publish, headers)

    def _publish(self, publish: Callable[[], Any], headers: dict[str, Any]) -> Any:
        if not self._recorded:
            self._message.update({**headers, header.NAME: self._message[header.NAME]})
            self._record()
            self._recorded = True
        if self._reply and self._reply.verdict != "send":
            return None  # Celery's signals and events go on, since receivers expect them in pairs.
        headers[header.NAME] = self._message[header.NAME]
        while True:
            try:
                result, self._delivered = publish(), True  # Of two copies of one try, one runs.
                return result
            except (OperationalError, redis.RedisError) as error:
                if not (outage_retry.is_outage(error) and self._waited(error)):
                    raise

    def _waited(self, error: Exception) -> bool:
        """A step or a retry that failed for an outage would be lost work."""
        return (self._how != "call" or self._continues) and outage_retry.waited(
            self._binding, error
        )

    def _record(self) -> None:
        binding, message = self._binding, self._message
        plain = self._how == "call" and self._is_plain
        alone = self._role == "retry" or not messages.has_waiters(message)
        if binding.server is None or self._broadcast:
            return None
        # A plain task needs no call to the ledger, but a job's name travels in no header.
        if isinstance(job := self.sent.onward.job, JobBlock) and (
            job.name or not (plain and alone)
        ):
            queue = messages.route_of(self._app, message).get("routing_key")
            binding.open_jobs.record(job, row_route(binding.ledger.app, queue), online=self._online)
            self._online = self._online and not binding.ledger.connection.hangs
        if plain and alone:
            return None
        opens = self._fanout.opens(message) if self._fanout else None
        whole = False
        while self._online or self._how != "call" or self._continues or self._again:
            try:
                reply = self._ask(opens, whole)
            except LedgerUnavailable as error:
                if self._waited(error):
                    continue
                if self._again:
                    raise
                break
            if reply.verdict == "whole":
                whole = True
            elif reply.verdict == "keeps":
                self._keeps = True
                self._give_header()
            elif reply.verdict == "traits":
                binding.traits[message["task"]] = reply.traits
                self._give_header()
            else:
                return self._obey(reply, opens)
        if self._how in ("call", "step") and self._is_plain:
            binding.backlog.later(self._record_sent_plain_task)
        self._note()
        self.sent = self.sent._replace(unrecorded=True)
        message[header.NAME] = header.encode(self.sent)
        if self._fanout and opens and opens.chord:
            self._fanout.guard_later(opens, message, self._serializer)
        self.doubtful = not plain and not self._detached
        logger.warning(
            "%s[%s] gets its record when it starts. %s",
            message["task"],
            message["id"],
            binding.ledger.connection.failure,
        )

    def _record_sent_plain_task(self) -> None:
        """It records no start. So a step's row would keep its job live for ever, and if the task is
        lost, nothing would answer for the steps after it. It is too late to refuse it."""
        if self._how == "step":
            task = recording.task_fields(self._app, self._message, self.sent)
            sending = Sending(self._binding.queue, task, Manner("seen", self._token))
            if not sending.record(None).plain:
                return
        for tag, rest in self._rests():
            self._binding.ledger.expose(tag, self._token, rest)

    def _note(self) -> None:
        if members := fanout.current.get():
            self._tells_body |= members.note(self._message)

    def _ask(self, opens: canvas.End | None, whole: bool) -> Published:
        app, message = self._app, self._message
        traits = self._binding.traits.get(message["task"], "")
        ticket = self._handover.attempt.lease.ticket if self._handover else None
        manner = Manner(
            self._how,
            self._token,
            attempt=ticket.attempt if ticket else None,
            worker=ticket.worker if ticket else None,
            replaces=self._replaces,
            again=self.sent.again,
            detached=self._detached,
            group=tag_of(opens.group) if opens else None,
            traits=traits,
            joins_by_id=stored.joins_by_id(app, message["task"]),
            within=self._chain_of_sender() if self._replaces else None,
        )
        # A workflow's first send records all its steps, so the later ones need not.
        first = self._how == "call" or self._role == "replacement"
        if self._how == "step" and self._is_plain and not self._handover and is_named(self._token):
            # Its own row is about to go, and nobody would hear of this sender's death.
            for tag, rest in self._rests():
                self._binding.ledger.expose(tag, self._token, rest, ahead=True)
        self._note()
        joined = self._fanout.recorded if self._fanout and not self._tells_body else ()
        waiting = recording.waiters(app, message, self.sent, joined) if first else ()
        task = recording.task_fields(app, message, self.sent)
        self._sending = Sending(self._binding.queue, task, manner, *waiting)
        copy = kept.keep(app, message, self._serializer, whole=whole, traits=traits)
        return self._sending.record(copy)

    @property
    def _senders_message(self) -> canvas.Message:
        return self._handover.message if self._handover else vars(self._request)

    def _chain_of_sender(self) -> str:
        return messages.lineage_of(self._senders_message).levels[-1][-1].tag

    def _obey(self, reply: Published, opens: canvas.End | None) -> None:
        self._reply, sent = reply, self.sent
        if self._fanout and opens:
            self._fanout.recorded.add(str(opens.group))
        if reply.verdict != "send":
            return
        lineage, token = sent.lineage, reply.send if is_named(reply.send) else ""
        if reply.since != lineage.since:
            lineage = lineage._replace(since=reply.since)
        if reply.deadline / 1000 < lineage.deadline:
            lineage = lineage.until(reply.deadline / 1000)
        if (reply.try_, token) != (sent.gen, sent.send) or lineage is not sent.lineage:
            self.sent = sent._replace(gen=reply.try_, lineage=lineage, send=token)
            self._message[header.NAME] = header.encode(self.sent)
        if self._fanout:
            self._fanout.since = max(self._fanout.since, reply.since)
            if opens and opens.chord:
                self._fanout.guard(opens, self._message, self._serializer)

    def conclude(self) -> None:
        """Celery's send has returned."""
        reply, queue = self._reply, self._binding.queue
        if self._fanout:
            self._fanout.delivered = True
        if members := fanout.current.get():
            members.polls.note(self._message, self._serializer, self.sent.send)
        if reply is None or self._sending is None:
            return
        if self._handover and self._how == "retry" and reply.verdict != "send":
            self._handover.refused(reply.outcome)
        ended = [reply.ended] if reply.ended else []
        if reply.ended and reply.ended.kept == "large":  # No broker has the arguments for hooks.
            ticket = Ticket(reply.ended.tag, reply.send, reply.try_, "", "")
            whole = kept.keep(self._app, self._message, self._serializer, whole=True)
            queue.backlog.insist(partial(queue.ledger.park, ticket, whole, only_keep=True))
        if reply.aside:
            with suppress(LedgerUnavailable):  # Its start then claims the ids.
                ended += self._sending.claim_ids()
        if ended:
            self.doubtful = self.refused = True
            Settling(queue, ended, Witness(self._message))
        elif reply.plain:
            for tag, rest in self._rests():
                recording.expose(self._binding, tag, reply.send, rest)

    def _rests(self) -> Iterator[tuple[str, Kept | None]]:
        """Each step that comes straight after it, and all that follows that step."""
        for rest in canvas.rests_of(self._message):
            copy = kept.keep_rest(self._app, rest, self._message, self._serializer)
            yield tag_of(rest["id"]), copy

    def take_back(self) -> None:
        """Celery's send has raised."""
        if self._delivered:  # Only the `task-sent` event failed.
            return self.conclude()
        running = None
        if self._handover and (self._how == "retry" or self._continues):
            running = self._handover.not_sent(self._role)
        if self._sending:
            self._sending.withdraw(running)
