"""Every message that an app sends passes through here, to get its header and its record."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import redis
from kombu.exceptions import OperationalError

from .._ledger.ledger import LedgerUnavailable, Record
from .._scopes import clock
from .._scopes.lineage import tag_of
from . import header, messages, patience, recording, sender, workflow
from .binding import Binding
from .header import NOT_ASKED, Asked, Header
from .settling import release_early
from .workflow import UNLOCK, Message

logger = logging.getLogger("budgeted_tasks")

OPTIONS = ("budget", "deadline", "labels")

#: Set while a kept message is sent again: "resend", "resume", or "verbatim" for no new send.
_again: ContextVar[str | None] = ContextVar("budgeted_tasks.again", default=None)


class NotSent(Exception):
    """The task was no longer in a state to be resumed."""


def send(
    binding: Binding,
    original: Callable[..., Any],
    producer: Any,
    name: str,
    message: Any,
    **options: Any,
) -> Any:
    """Stands in for `app.amqp.send_task_message`."""
    headers, properties, body, _event = message
    if "id" not in headers or _again.get() == "verbatim":  # Protocol 1 has no headers.
        return original(producer, name, message, **options)
    custom, (args, kwargs, embed) = options.get("headers") or {}, body
    asked = NOT_ASKED
    if header.NAME in custom or not options.keys().isdisjoint(OPTIONS):
        asked = Asked.by(options)
        options = {key: value for key, value in options.items() if key not in OPTIONS}
    if name == UNLOCK:
        workflow.check_options(args[1])
    request = None if _again.get() else sender.request_here()
    role = sender.role_of(request, headers["id"], name, headers["retries"])
    if not (
        asked is not NOT_ASKED
        or role == "body"  # The member that sends it may be the only plain one.
        or sender.passes_something_on(request)
        or _holds_budgeted(binding, name, embed)
    ):
        return original(producer, name, message, **options)

    whole = {**headers, **custom, **embed, "args": args, "kwargs": kwargs}
    whole.update(reply_to=properties.get("reply_to"), delivery_info=_route(options))
    serializer = options.get("serializer") or binding.app.conf.task_serializer
    publication = _Publication(binding, whole, serializer, request, role)
    exchange = getattr(options.get("queue"), "exchange", None) or options.get("exchange")
    broadcast = messages.is_broadcast(binding.app, getattr(exchange, "name", exchange))
    if not publication.record(asked, broadcast):
        return None
    options["headers"] = {**custom, header.NAME: whole[header.NAME]}
    try:
        result = publication.deliver(partial(original, producer, name, message, **options))
    except Exception:
        publication.take_back()
        raise
    publication.supersede()
    return result


def _route(options: dict[str, Any]) -> dict[str, Any]:
    """As a worker's request has it, from which Celery sends a task again."""
    queue, exchange = options.get("queue"), options.get("exchange")
    return {
        "exchange": "" if queue else getattr(exchange, "name", exchange),
        "routing_key": getattr(queue, "name", queue) or options.get("routing_key"),
        "priority": options.get("priority"),
    }


def _holds_budgeted(binding: Binding, name: str, embed: Message) -> bool:
    """Whether a message's task, or one that waits on it, is or may be budgeted."""
    if messages.kind_of(binding.app, name) != "plain":
        return True
    if not messages.has_waiters(embed):
        return False
    steps = workflow.waiting_on(workflow.signature_of({**embed, "id": ""}))
    return any(
        messages.kind_of(binding.app, step.signature["task"]) != "plain"
        or not step.signature["options"].keys().isdisjoint(OPTIONS)
        for step in steps
        if step.signature is not None
    )


def _is_awaited(message: Message, id: str) -> bool:
    steps = workflow.waiting_on(workflow.signature_of(message))
    return messages.has_waiters(message) and any(step.id == id for step in steps)


class _Publication:
    """One send of one message."""

    def __init__(
        self,
        binding: Binding,
        message: dict[str, Any],
        serializer: str,
        request: Any,
        role: str | None,
    ) -> None:
        self.binding, self.message, self.serializer = binding, message, serializer
        self.request, self.role = request, role
        attempt = sender.running.get()
        self.attempt: Any = attempt if attempt and request and attempt.id == request.id else None
        #: As `lua/publish.lua` takes it. A plain task's retry or replacement counts as a call.
        self.how = _again.get() or ("step" if role in ("step", "body", "link") else "call")
        if role in ("retry", "replacement") and self.attempt:
            self.how = "retry"
        #: Whether it starts a workflow whose last step takes over the sender's id.
        self.replaces = bool(request) and self.how == "call" and _is_awaited(message, request.id)
        self._receipt: recording.Receipt | None = None
        self._reply: Record = {}

    def record(self, asked: Asked, broadcast: bool) -> bool:
        """Give the message its header and its record. False if it must not be sent."""
        binding, message = self.binding, self.message
        online = binding.server is not None and binding.ledger.answers()
        if self.how == "call":
            for name in ("chain", "chord", "callbacks", "errbacks"):
                workflow.check_options(message.get(name))
        sent = self._header(asked)
        message[header.NAME] = header.encode(sent)
        if self.attempt:
            self.attempt.replaced |= self.replaces or self.role == "replacement"
            self.attempt.sending(self.role, sent, messages.unix(message.get("eta")))
        plain = self.how == "call" and messages.kind_of(binding.app, message["task"]) == "plain"
        alone = self.role == "retry" or not messages.has_waiters(message)
        if binding.server is None or broadcast or (plain and alone):
            return True
        if online or self.how != "call" or self.replaces:
            try:
                return self._obey(self._publish(sent), sent)
            except LedgerUnavailable:
                if _again.get():
                    raise
        if self.how == "call" and not self.replaces:
            # If the broker fails too, what a chord's earlier members have recorded must go.
            origin, steps, _ = recording.waiters(binding, message, sent)
            self._receipt = recording.Receipt(message, sent.gen, origin, steps)
        logger.warning(
            "%s[%s] gets its record when it starts. %s",
            message["task"],
            message["id"],
            binding.ledger.failure,
        )
        return True

    def _header(self, asked: Asked) -> Header:
        if _again.get():
            lineage = messages.lineage_of(self.message)
        else:
            lineage = sender.lineage_for(self.message, self.request, self.role, asked)
        gen, own = int(clock.unix() * 1000), math.inf
        if self.how == "retry":
            gen = max(gen, self.attempt.lease.gen + 1)
            own = self.attempt.own if self.role == "retry" else own
        again = self.role == "retry" or self.how in ("resend", "resume")
        return Header(lineage, gen, own, call=self.how == "call", again=again)

    def _publish(self, sent: Header) -> Record:
        attempt = self.attempt
        while True:
            try:
                self._reply, self._receipt = recording.record_send(
                    self.binding,
                    self.message,
                    sent,
                    self.serializer,
                    how=self.how,
                    same=self.role == "retry" or self.how == "resend" or None,
                    replaces=self.replaces or self.role == "replacement" or None,
                    attempt=attempt and attempt.briefing.attempt,
                    group=self._opens_group(),
                )
                return self._reply
            except LedgerUnavailable:
                if not self._waited():
                    raise

    def _opens_group(self) -> str | None:
        """The tag of the group whose first member a caller is sending, if any."""
        in_workflow = self.message.get("group") or self.message.get("chain")
        if not in_workflow or self.how != "call" or self.role or self.replaces:
            return None
        end = workflow.end_of(workflow.signature_of(self.message))
        return tag_of(end.group) if end.group and end.position == 0 and not end.chord else None

    def deliver(self, publish: Callable[[], Any]) -> Any:
        """Repeating it is safe: of two copies with one generation, only one runs."""
        while True:
            try:
                return publish()
            except (OperationalError, redis.ConnectionError, redis.TimeoutError):
                if not self._waited():
                    raise

    def _waited(self) -> bool:
        """A step or a retry that failed for the broker's outage would be lost work."""
        return (self.how != "call" or self.replaces) and patience.waited(self.binding)

    def _obey(self, reply: Record, sent: Header) -> bool:
        if reply["verdict"] == "send":
            lineage = sent.lineage._replace(since=reply.get("since", 0))
            if reply.get("deadline", math.inf) / 1000 < lineage.deadline:
                lineage = lineage.until(reply["deadline"] / 1000)
            if reply.get("plain") and (rest := workflow.rest_of(self.message)):
                kept = messages.keep(
                    self.binding.app,
                    {**rest, header.NAME: self.message[header.NAME]},
                    self.serializer,
                )
                self.binding.ledger.run("expose", kept, tag=tag_of(rest["id"]))
            if reply["gen"] != sent.gen or lineage != sent.lineage:
                self.message[header.NAME] = header.encode(
                    sent._replace(gen=reply["gen"], lineage=lineage)
                )
            return True
        if self.how == "retry":
            self.attempt.refused(reply.get("ending"))
        if "record" in reply:
            release_early(self.binding, reply["record"], self.message)
        elif self.how == "resume":
            raise NotSent
        return False

    def supersede(self) -> None:
        """Now that the broker has the message, give up any earlier send under its id."""
        reply = self._reply
        if not (reply.get("supersedes") or reply.get("displaced")):
            return
        with suppress(LedgerUnavailable):
            ledger = self.binding.ledger
            if owner := reply.get("supersedes"):
                ledger.push(owner, tag=tag_of(self.message["id"]), gen=reply["gen"])
            if stand_in := reply.get("displaced"):
                ledger.run("settled", records=[{"tag": stand_in, "retry": 0}])

    def take_back(self) -> None:
        if self.attempt:
            self.attempt.replaced = False
        if self.how == "retry":
            self.attempt.unsent = True
        if self._receipt is not None:
            recording.take_back(self.binding, self._receipt)


def send_again(binding: Binding, message: Message, how: str, **options: Any) -> None:
    """Send a kept message again, inheriting nothing from what is running here."""
    # With no "headers" given, the request works out which of its fields are custom headers.
    request = messages.context({**message, "headers": None})
    custom = {name: value for name, value in (request.headers or {}).items() if value is not None}
    task = binding.app.tasks.get(message["task"]) or binding.app.tasks[UNLOCK]
    options.setdefault("serializer", (request.properties or {}).get("serializer"))
    signature = task.signature_from_request(request, headers=custom, **options)
    given = {key: value for key, value in signature.options.items() if value is not None}
    given.update(ignore_result=message.get("ignore_result"), add_to_parent=False)
    token = _again.set(how)
    try:
        binding.app.send_task(message["task"], signature.args, signature.kwargs, **given)
    finally:
        _again.reset(token)
