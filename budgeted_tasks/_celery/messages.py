"""Messages as the ledger takes them: a record's fields, and the part that is kept apart."""

import logging
import math
from datetime import UTC, datetime
from typing import Any

from celery import Celery, Task
from celery.app.task import Context
from celery.backends.rpc import RPCBackend
from celery.utils.functional import maybe_list
from kombu import serialization
from kombu.exceptions import ContentDisallowed, DecodeError

from .._ledger.ledger import Kept, Ledger, Record, ms, present
from .._scopes import clock
from .._scopes.lineage import STAMP, Frame, Lineage, tag_of
from . import header, private, workflow
from .workflow import Message, Step

logger = logging.getLogger("budgeted_tasks")

_TASK_MODULE = f"{__package__}.task"
_ARGUMENTS = ("args", "kwargs", "argsrepr", "kwargsrepr")
_LOCAL = ("properties", "hostname", "is_eager", "called_directly", "correlation_id")


def is_budgeted(task: Any) -> bool:
    return getattr(task, "is_budgeted", False) is True


def kind_of(app: Celery, name: str) -> str | None:
    """`None` for a task that this process does not know; the workers will have said."""
    task = private.registry(app).get(name)
    if not is_budgeted(task):
        return None if task is None else "plain"
    return "resumable" if task.resumable else "budgeted"


def is_broadcast(app: Celery, exchange: str | None) -> bool:
    """Every worker gets a copy of such a message, so no one record could stand for them."""
    if not exchange:
        return False
    exchanges = (queue.exchange for queue in app.amqp.queues.values())
    return any(each.name == exchange and each.type == "fanout" for each in exchanges if each)


def has_hook(task: Any, name: str) -> bool:
    """Whether a task has its own method of that name, rather than the one that does nothing."""
    return getattr(getattr(task, name), "__module__", None) not in (Task.__module__, _TASK_MODULE)


def stamp_tag(name: str, value: object) -> str:
    return tag_of(f"stamp {name}={value}")


def stamps_of(message: Message) -> list[Frame]:
    stamps = message.get("stamps") or {}
    return [
        Frame(STAMP, stamp_tag(name, value))
        for name in message.get("stamped_headers") or ()
        for value in maybe_list(stamps.get(name)) or ()
    ]


def tags_around(message: Message, lineage: Lineage) -> set[str]:
    """The tags whose cancel reaches the message's task."""
    return {
        tag_of(message["id"]),
        *(frame.tag for frame in (*lineage.frames(), *stamps_of(message))),
    }


def header_of(message: Message) -> header.Header:
    """A message's header, with the task's own place in it even if its sender lacked the library."""
    raw = message.get(header.NAME)
    found = header.Header() if raw is None else header.decode(raw)
    if found.gen is None:
        return found._replace(lineage=workflow.place(workflow.signature_of(message), found.lineage))
    return found


def lineage_of(message: Message) -> Lineage:
    """Like `header_of`, for where a bad header is no reason to fail."""
    try:
        return header_of(message).lineage
    except ValueError:
        return header_of({**message, header.NAME: None}).lineage


def unix(iso: str | None) -> float:
    """An `eta` or `expires`, which Celery works out on this host's clock, on the ledger's."""
    if not iso:
        return math.inf
    moment = datetime.fromisoformat(iso)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp() + clock.offset()


def _placed(id: str, name: str, lineage: Lineage, root: str | None, **more: Any) -> Record:
    frames = list(lineage.frames())
    return present(
        id=id,
        tag=tag_of(id),
        name=name,
        scopes="".join([frame.kind + frame.tag for frame in frames]),
        chain=frames[-1].tag,
        deadline=ms(lineage.deadline),
        labels=lineage.labels or None,
        since=lineage.since or None,
        **({"root_id": root, "root": tag_of(root)} if root and str(root) != id else {}),
        **more,
    )


def task_fields(app: Celery, message: Message, sent: header.Header) -> Record:
    fields = _placed(
        str(message["id"]),
        message["task"],
        sent.lineage,
        message.get("root_id"),
        gen=sent.gen,
        own=ms(sent.own),
        kind=kind_of(app, message["task"]),
        eta=ms(unix(message.get("eta"))),
        expires=ms(unix(message.get("expires"))),
        queue=message["delivery_info"].get("routing_key"),
        parent_id=message.get("parent_id"),
        group_id=message.get("group"),
        quiet=(message.get("ignore_result") and True) or None,
    )
    fields["scopes"] += "".join([frame.kind + frame.tag for frame in stamps_of(message)])
    return fields


def step_fields(app: Celery, step: Step, root: str | None) -> Record:
    assert step.signature is not None
    name = step.signature["task"]
    return _placed(step.id, name, step.lineage, root, kind=kind_of(app, name))


def has_waiters(message: Message) -> bool:
    return bool(message.get("chain") or message.get("chord") or message.get("callbacks"))


def retries_a_death(task: Any, message: Message) -> bool:
    """Celery 5.7's `retry_on_worker_lost`, which the ledger carries out for a budgeted task."""
    if not getattr(task, "retry_on_worker_lost", False) or task.resumable:
        return False
    return task.max_retries is None or bool(message.get("retries", 0) < task.max_retries)


def needs_arguments(task: Any, message: Message) -> bool:
    """Whether the task can be sent again, or something that is given its arguments may be called
    by a worker that has not got its message."""
    return bool(
        task is None
        or message.get("errbacks")
        or (
            is_budgeted(task)
            and (
                task.resumable
                or retries_a_death(task, message)
                or has_hook(task, "on_failure")
                or has_hook(task, "on_outcome")
            )
        )
    )


def keep(app: Celery, message: Message, serializer: str, *, whole: bool = False) -> Kept | None:
    """What settling needs of a message; `None` if the record says it all."""
    whole = whole or needs_arguments(private.registry(app).get(message["task"]), message)
    if not (whole or has_waiters(message) or isinstance(app.backend, RPCBackend)):
        return None
    left_out = _LOCAL if whole else _LOCAL + _ARGUMENTS
    kept = {
        name: value for name, value in message.items() if value is not None and name not in left_out
    }
    body = kept.pop("chord", None)
    if not body and kept.get("chain") and kept["chain"][0]["options"].get("chord"):
        last, *others = kept["chain"]
        options = dict(last["options"])
        body = options.pop("chord")
        kept["chain"] = [{**last, "options": options}, *others]
    return Kept(_dump(kept, serializer), _dump(body, serializer) if body else b"", whole)


def _dump(value: object, serializer: str) -> bytes:
    content_type, encoding, data = serialization.dumps(value, serializer)
    payload: bytes = data if isinstance(data, bytes) else data.encode()
    return f"1 {content_type} {encoding}\n".encode() + payload


def _load(app: Celery, blob: bytes) -> Any:
    head, _, data = blob.partition(b"\n")
    _version, content_type, encoding = head.decode().split()
    accept = serialization.prepare_accept_content(app.conf.accept_content)
    return serialization.loads(data, content_type, encoding, accept=accept)


def recall(app: Celery, ledger: Ledger, record: Record) -> dict[str, Any]:
    """A record's message, or as much of it as was kept. It has "args" only if it is whole."""
    message: dict[str, Any] = {
        "id": record["id"],
        "task": record["name"],
        "root_id": record.get("root_id", record["id"]),
        "parent_id": record.get("parent_id"),
        "group": record.get("group_id"),
        "ignore_result": record.get("quiet", False),
        "delivery_info": {"exchange": "", "routing_key": record.get("queue")},
    }
    kept = ledger.kept(record)
    if kept is None:
        return message
    try:
        message.update(_load(app, kept.message))
        content_type = kept.message.split(maxsplit=2)[1].decode()
        message["properties"] = {"serializer": serialization.registry.type_to_name[content_type]}
        if kept.body:
            holder = message["chain"][0]["options"] if message.get("chain") else message
            holder["chord"] = _load(app, kept.body)
    except (ContentDisallowed, DecodeError):
        if clock.unix() * 1000 < record.get("ended", math.inf) + 60_000:
            raise  # Another worker may accept its serializer.
        logger.exception("The kept message of %s[%s] cannot be read", record["name"], record["id"])
    return message


def context(message: Message) -> Context:
    """A message as Celery's backends and hooks take it."""
    return Context(
        {"args": (), "kwargs": {}, "delivery_info": {}, **message, "called_directly": False}
    )
