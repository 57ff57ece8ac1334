"""Every message that an app sends passes through here, to get its header and its record."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

from celery.utils.functional import maybe_list

from .._ledger.ledger import BATCH, LedgerUnavailable, Record, batches
from .._scopes import blocks, clock, values
from .._scopes.lineage import CHAIN, GROUP, NOTHING, Lineage, tag_of
from .._scopes.scope import current
from . import header, messages, private, workflow
from .binding import Binding
from .header import NOT_ASKED, Asked, Header
from .settling import Settlement, backend_of
from .workflow import UNLOCK, Message

logger = logging.getLogger("budgeted_tasks")

OPTIONS = ("budget", "deadline", "labels")

#: The attempt that this thread is running in a worker, from its start to its ending.
running: ContextVar[Any] = ContextVar("budgeted_tasks.attempt", default=None)
#: Set while a kept message is sent again: "resend", "resume", or "verbatim" for no new send.
_again: ContextVar[str | None] = ContextVar("budgeted_tasks.again", default=None)


class NotSent(Exception):
    """The task changed while it was being sent again."""


def _sender() -> Any:
    """The request of the task that is running here in a worker, if one is."""
    task = private.current_worker_task()
    return None if task is None or task.request.is_eager else task.request


def sender_lineage() -> Lineage:
    request = _sender()
    return NOTHING if request is None else messages.lineage_of(vars(request)).beneath()


def _next_steps(request: Any) -> dict[str, str]:
    """What Celery sends when a request's task returns, by id, or by name for a bare link."""
    found: dict[str, str] | None = vars(request).get("budget_next")
    if found is None:
        found = request.budget_next = {}
        follow = [("link", link) for link in maybe_list(request.callbacks) or ()]
        follow += [("step", step) for step in (request.chain or ())[-1:]]
        follow += [("body", body) for body in [_chord_body(request)] if body]
        for role, signature in follow:
            for task in workflow.first_tasks(signature):
                found[task["options"].get("task_id") or task["task"]] = role
    return found


def _chord_body(request: Any) -> Any:
    return request.args[1] if request.get("task") == UNLOCK else request.chord


def _role(request: Any, id: str, name: str) -> str | None:
    """How a message follows from the task that sends it; `None` for a subtask or a call."""
    if request is None:
        return None
    if id == request.id:
        return "self"
    if current.get() is not None:
        return None  # Sent by the task's own code, or by an error callback.
    steps = _next_steps(request)
    return steps.get(id) or steps.get(name)


def note_next_steps(task: Any, **_signal: object) -> None:
    """Celery 5.5 takes the next step off the request before it sends it, so look before the run."""
    if task.request.chain:
        _next_steps(task.request)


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
    if "id" not in headers:  # Message protocol 1 has no headers.
        return original(producer, name, message, **options)
    custom, embed = options.get("headers") or {}, body[2]
    asked = NOT_ASKED
    if header.NAME in custom or not options.keys().isdisjoint(OPTIONS):
        asked = Asked.by(options)
        options = {key: value for key, value in options.items() if key not in OPTIONS}
    request = _sender()
    role = _role(request, headers["id"], name)
    workflow.check_options(body[0][1] if name == UNLOCK else None)
    scope = current.get()
    inherits = (
        (scope.lineage is not NOTHING)
        if scope and scope.lineage
        else request is not None and header.NAME in vars(request)
    )
    if not (
        asked is not NOT_ASKED
        or inherits
        or role == "body"
        or _holds_budgeted(binding, name, embed)
    ):
        return original(producer, name, message, **options)

    queue = options.get("queue")
    route = (
        {"exchange": "", "routing_key": getattr(queue, "name", queue)}
        if queue
        else {
            "exchange": getattr(options.get("exchange"), "name", options.get("exchange")),
            "routing_key": options.get("routing_key"),
        }
    )
    whole = {
        **headers,
        **custom,
        **embed,
        "args": body[0],
        "kwargs": body[1],
        "reply_to": properties.get("reply_to"),
        "delivery_info": {**route, "priority": options.get("priority")},
    }
    serializer = options.get("serializer") or binding.app.conf.task_serializer
    publication = _Publication(binding, whole, serializer, request, role)
    if not publication.record(asked):
        return None
    options["headers"] = {**custom, header.NAME: whole[header.NAME]}
    try:
        return original(producer, name, message, **options)
    except Exception:
        publication.take_back()
        raise


def _holds_budgeted(binding: Binding, name: str, embed: Message) -> bool:
    """Whether a message's task, or one that waits on it, is or may be budgeted."""
    if messages.kind_of(binding.app, name) != "plain":
        return True
    if not messages.has_waiters(embed):
        return False
    steps = workflow.waiting_on(workflow.signature_of({**embed, "id": ""}), NOTHING)
    return any(
        step.signature is not None
        and (
            messages.kind_of(binding.app, step.signature["task"]) != "plain"
            or not step.signature["options"].keys().isdisjoint(OPTIONS)
        )
        for step in steps
    )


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
        attempt = running.get()
        self.attempt: Any = attempt if attempt and request and attempt.id == request.id else None
        self.same = role == "self" and message["retries"] > request.retries
        self.how = _again.get() or {None: "call", "self": "retry"}.get(role, "step")
        if self.how == "retry" and self.attempt is None:
            self.how = "call"  # A plain task's retry or replacement.
        self._undo: Record | None = None

    def record(self, asked: Asked) -> bool:
        """Give the message its header and its record. False if it must not be sent."""
        binding, message = self.binding, self.message
        if self.how == "verbatim":
            return True
        online = binding.server is not None and not binding.ledger.hangs
        if online:
            try:
                binding.ledger.check_clock()
            except LedgerUnavailable:
                online = False
        if self.how == "call":
            for name in ("chain", "chord", "callbacks", "errbacks"):
                workflow.check_options(message.get(name))
        sent = self._header(asked)
        message[header.NAME] = header.encode(sent)
        plain = messages.kind_of(binding.app, message["task"]) == "plain"
        if self.attempt:
            self.attempt.sending(self.role, sent, messages.unix(message.get("eta")))
        if binding.server is None or (
            plain and self.how == "call" and (self.same or not messages.has_waiters(message))
        ):
            return True
        try:
            if not online and self.how == "call":
                raise LedgerUnavailable("The ledger's Redis is unavailable")
            reply = self._publish(sent)
        except LedgerUnavailable as error:
            if _again.get():
                raise
            logger.warning(
                "%s[%s] is sent with no record for now. %s", message["task"], message["id"], error
            )
            return True
        return self._obey(reply, sent)

    def _header(self, asked: Asked) -> Header:
        request, role, group = self.request, self.role, None
        passed_on = asked.header or Header()
        if _again.get():
            base = passed_on.lineage
        elif role in (None, "link"):
            base = blocks.inherited()
            if asked.header:
                base = _merged(base, passed_on.lineage)
        else:
            base = messages.lineage_of(vars(request))
        deadline = math.inf if self.same else asked.deadline
        if role == "body":
            base = base.upto(workflow.end_of(_chord_body(request)).tag) or base
            group = request.args[0] if request.get("task") == UNLOCK else request.group
        elif role == "self" and not self.same:
            deadline = min(deadline, blocks.inherited().deadline)  # A block around `replace`.
        lineage = workflow.place(workflow.signature_of(self.message), base, group).until(deadline)
        if asked.labels:
            lineage = lineage._replace(labels=values.labels({**lineage.labels, **asked.labels}))
        own, gen = (
            (self.attempt.own if self.same else math.inf, self.attempt.lease.gen + 1)
            if self.how == "retry"
            else (math.inf, 0)
        )
        return Header(
            header.fit(lineage),
            gen=max(gen, int(clock.unix() * 1000)),
            own=own,
            call=self.how == "call",
            again=self.same or self.how in ("resend", "resume"),
        )

    def _publish(self, sent: Header) -> Record:
        args: Record = {"how": self.how, "same": self.same or self.how == "resend" or None}
        attempt = self.attempt
        while True:
            try:
                reply, self._undo = record_send(
                    self.binding,
                    self.message,
                    sent,
                    self.serializer,
                    attempt=attempt and attempt.lease.attempt,
                    **args,
                )
                return reply
            except LedgerUnavailable:
                # A step or a retry that fails for the broker's outage would be lost work.
                if (
                    self.how == "call"
                    or attempt is None
                    or not attempt.lease.wait_for_shared_redis()
                ):
                    raise

    def _obey(self, reply: Record, sent: Header) -> bool:
        if reply["verdict"] == "send":
            since = reply.get("since", 0)
            lineage = sent.lineage._replace(since=since)
            if reply.get("deadline", math.inf) / 1000 < lineage.deadline:
                lineage = lineage.until(reply["deadline"] / 1000)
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

    def take_back(self) -> None:
        if self.attempt and self.how == "retry":
            self.attempt.unsent = True
        if self._undo is not None:
            with suppress(LedgerUnavailable):
                self.binding.ledger.run("unpublish", **self._undo)


def _merged(around: Lineage, passed_on: Lineage) -> Lineage:
    """A header that the caller passes on, with whatever else is in force where it is sent."""
    known = {frame[:2] for frame in passed_on.frames()}
    more = [frame for frame in around.frames() if frame[:2] not in known]
    lineage = passed_on.add(*more)._replace(labels={**around.labels, **passed_on.labels})
    return lineage.until(around.deadline) if lineage.levels[-1] else lineage


def record_send(
    binding: Binding, message: Message, sent: Header, serializer: str, *, how: str, **args: Any
) -> tuple[Record, Record | None]:
    """Tell the ledger of a send. Returns its reply, and what `unpublish` needs to take it back."""
    app, ledger = binding.app, binding.ledger
    task = messages.task_fields(app, message, sent)
    steps: list[Record] = []
    aliases: dict[str, str] = {}
    origin = task["tag"]
    if how != "step" and not args.get("same") and messages.has_waiters(message):
        own = workflow.frames_of(workflow.signature_of(message))
        origin = next((frame.tag for frame in own if frame.kind == GROUP), origin)
        for outer, frame in pairwise(own):
            if outer.kind == CHAIN and frame.kind == GROUP:
                aliases[frame.tag] = outer.tag
        for step in workflow.waiting_on(workflow.signature_of(message), sent.lineage):
            if step.signature is None:
                aliases[tag_of(step.id)] = step.lineage.levels[-1][-1].tag
            else:
                steps.append(messages.step_fields(app, step, message.get("root_id")))
    args.update(how=how, task=task, origin=origin, again=sent.again or None)
    reopened: list[str] = []
    for batch in batches(steps[:-BATCH]):
        early = ledger.run("publish", steps=batch, more=True, **args)
        reopened += early.get("reopened", ())
        task.update({"since": early["since"]} if "since" in early else {})
    kept = messages.keep(app, message, serializer)
    reply = ledger.run(
        "publish", kept, steps=steps[-BATCH:] or None, aliases=aliases or None, **args
    )
    if reopened := list(dict.fromkeys(reopened + reply.get("reopened", []))):
        forget(backend_of(binding, message["task"]), reopened)
    undo = {
        "tag": task["tag"],
        "gen": reply.get("gen"),
        "before": reply.get("before"),
        "origin": origin,
    }
    return reply, {**undo, "steps": [step["tag"] for step in steps] or None}


def forget(backend: Any, ids: list[str]) -> None:
    """Clear the result backend of endings that no longer hold."""
    with suppress(NotImplementedError):
        for id in ids:
            backend.forget(id)
    private.drop_buffered(backend, ids)


def release_early(binding: Binding, record: Record, message: Message | None = None) -> None:
    """Let the callers of a task that will never start go now. A worker does the rest, or all of
    it if this fails."""
    try:
        settlement = Settlement(binding, record, message)
        # Only a worker is sure to know whether a chord's member has a fallback.
        if record["state"] == "cancelled" or not settlement.end.chord:
            settlement.release()
    except Exception:
        logger.warning(
            "%s[%s] is left to a worker to settle", record["name"], record["id"], exc_info=True
        )


def send_again(binding: Binding, message: Message, how: str, **options: Any) -> None:
    """Send a kept message again, inheriting nothing from what is running here."""
    request = messages.context({**message, "headers": None})
    # With no "headers" given, the request works out which of its fields are custom headers.
    custom = {name: value for name, value in (request.headers or {}).items() if value is not None}
    task = binding.app.tasks.get(message["task"]) or binding.app.tasks[UNLOCK]
    signature = task.signature_from_request(request, **{"headers": custom, **options})
    token = _again.set(how)
    try:
        binding.app.send_task(
            message["task"],
            signature.args,
            signature.kwargs,
            add_to_parent=False,
            **{key: value for key, value in signature.options.items() if value is not None},
        )
    finally:
        _again.reset(token)
