"""Reads a workflow's shape from its signatures: where a task stands, and what waits on it.

A chain's scope is named by the id of its last step, which every one of its messages carries.
"""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from celery.utils.functional import maybe_list

from ..._engine.header import Asked
from ..._scopes.lineage import CHAIN, GROUP, NOTHING, Frame, Lineage, tag_of

#: A signature as a message carries it.
Signature = Mapping[str, Any]
#: A message's headers and the rest of its body in one mapping, as a worker's request has them.
Message = Mapping[str, Any]

#: Sends a chord's body on result backends that cannot count the members themselves.
UNLOCK = "celery.chord_unlock"


def signature_of(message: Message) -> Signature:
    options = {
        "task_id": message["id"],
        "group_id": message.get("group"),
        "group_index": message.get("group_index"),
        "chain": message.get("chain"),
        "chord": message.get("chord"),
        "link": message.get("callbacks"),
    }
    return {"task": message.get("task"), "options": options}


def members_of(signature: Signature) -> list[Signature]:
    """The tasks of a chain or a group, or a chord's header, with nested groups flattened."""
    kind, parts = signature.get("subtask_type"), signature["kwargs"]
    tasks = parts["header" if kind == "chord" else "tasks"]
    members: list[Signature] = []
    for task in [tasks] if isinstance(tasks, Mapping) else tasks:
        nested = kind != "chain" and task.get("subtask_type") == "group"
        members += members_of(task) if nested else [task]
    return members


class End(NamedTuple):
    """The last step of a chain, and the group and chord of which the chain is a member."""

    signature: Signature
    group: str | None
    position: int | None
    chord: Signature | None

    @property
    def id(self) -> str:
        return str(self.signature["options"].get("task_id"))

    @property
    def tag(self) -> str:
        return tag_of(self.id)


def end_of(signature: Signature) -> End:
    options, kind = signature["options"], signature.get("subtask_type")
    if options.get("chain"):
        return end_of(options["chain"][0])  # A message lists the remaining steps last first.
    inner = End(signature, None, None, None)
    if kind == "chord" and signature["kwargs"].get("body"):
        inner = end_of(signature["kwargs"]["body"])
    elif kind == "chain" and (tasks := members_of(signature)):
        inner = end_of(tasks[-1])
    return End(
        inner.signature,
        inner.group or options.get("group_id"),
        options.get("group_index") if inner.position is None else inner.position,
        inner.chord or options.get("chord"),
    )


def frames_of(signature: Signature, header_group: str | None = None) -> list[Frame]:
    """The scopes that a signature shows around itself, outermost first, its own chain last."""
    end, frames = end_of(signature), []
    if end.chord:
        frames = frames_of(end.chord, end.group)
    # Celery 5.7 gives a chord's body the id of the header's group, though it is no member.
    if end.group and end.group != header_group:
        frames.append(Frame(GROUP, tag_of(str(end.group))))
    return [*frames, Frame(CHAIN, end.tag)]


def place(signature: Signature, inherited: Lineage, header_group: str | None = None) -> Lineage:
    """The lineage of a task that is sent from `inherited`."""
    frames = frames_of(signature, header_group)
    lineage = inherited.upto(frames[-1].tag)
    if lineage is not None:
        return lineage
    *outer, last = inherited.levels
    if outer and outer[-1] and outer[-1][-1][:2] in (frame[:2] for frame in frames):
        # A chord that replaces its sender is of the sender's workflow, and no subtask.
        inherited = inherited._replace(levels=(*outer[:-1], outer[-1] + last))
    known = {frame[:2] for frame in inherited.frames()}
    return inherited.add(*(frame for frame in frames if frame[:2] not in known))


def place_message(message: Message, inherited: Lineage, header_group: str | None = None) -> Lineage:
    if inherited is NOTHING and not (
        message.get("chain") or message.get("chord") or message.get("group")
    ):
        return Lineage(((Frame(CHAIN, tag_of(message["id"])),),))
    return place(signature_of(message), inherited, header_group)


class Step(NamedTuple):
    """One task, or a chord's header as a whole, that a workflow has yet to send."""

    id: str
    signature: Signature | None
    lineage: Lineage


def steps_in(signature: Signature, lineage: Lineage) -> Iterator[Step]:
    """Every step of a signature that has an id, in the order in which they would run."""
    kind, options = signature.get("subtask_type"), signature["options"]
    if kind == "chain":
        for task in members_of(signature):
            yield from steps_in(task, lineage)
    elif kind in ("group", "chord"):
        header = signature["kwargs"].get("header") if kind == "chord" else signature
        group = (header["options"] if isinstance(header, Mapping) else options).get("task_id")
        inside = lineage.add(Frame(GROUP, tag_of(group))) if group else lineage
        if group and kind == "chord":
            yield Step(group, None, lineage)
        for task in members_of(signature):
            yield from steps_in(task, inside.add(Frame(CHAIN, end_of(task).tag)))
        if kind == "chord" and signature["kwargs"].get("body"):
            yield from steps_in(signature["kwargs"]["body"], lineage)
    elif options.get("task_id"):
        yield Step(str(options["task_id"]), signature, lineage)
    yield from steps_after(signature, lineage)


def steps_after(signature: Signature, lineage: Lineage) -> Iterator[Step]:
    """A signature's links and the rest of its chain."""
    options = signature["options"]
    for link in maybe_list(options.get("link")) or ():
        yield from steps_in(link, lineage.add(Frame(CHAIN, end_of(link).tag)))
    for step in reversed(options.get("chain") or ()):
        yield from steps_in(step, lineage)


def body_lineage(end: End, lineage: Lineage) -> Lineage:
    assert end.chord is not None
    return lineage.upto(end_of(end.chord).tag) or lineage


def bodies_around(signature: Signature, lineage: Lineage) -> Iterator[Step]:
    """The steps of each chord's body that waits on a task, innermost first."""
    end = end_of(signature)
    while end.chord:
        lineage = body_lineage(end, lineage)
        # `chord.apply_async(budget=...)` reaches the body as an option. It counts from now.
        yield from steps_in(end.chord, lineage.until(Asked.by(end.chord["options"]).deadline))
        end = end_of(end.chord)


def chords_around(message: Message) -> list[End]:
    """Where a task stands in each chord that waits on it, innermost first."""
    end, ends = end_of(signature_of(message)), []
    while end.chord:
        ends.append(end)
        end = end_of(end.chord)
    return ends


def outermost_chord(message: Message) -> str | None:
    """A tag that the messages of all of a chord's members have in common, and no others."""
    end, group = end_of(signature_of(message)), None
    while end.chord:
        end, group = end_of(end.chord), end.group or group
    return group and tag_of(group)


def waiting_on(signature: Signature) -> Iterator[Step]:
    """All that waits on a task."""
    lineage = NOTHING.add(Frame(CHAIN, end_of(signature).tag))
    yield from steps_after(signature, lineage)
    yield from bodies_around(signature, lineage)


def waiting_ids(message: Message) -> set[str]:
    return {step.id for step in waiting_on(signature_of(message))}


def linked_ids(signature: Signature) -> set[str]:
    """The steps after a task that a link leads to, and so no chord waits on."""
    tasks = [signature, *filter(None, (step.signature for step in steps_after(signature, NOTHING)))]
    links = (link for task in tasks for link in maybe_list(task["options"].get("link")) or ())
    return {step.id for link in links for step in steps_in(link, NOTHING)}


def first_tasks(signature: Signature) -> Iterator[Signature]:
    """The tasks that are sent when a signature is."""
    kind = signature.get("subtask_type")
    if kind not in ("chain", "group", "chord"):
        yield signature
        return
    members = members_of(signature)
    for task in members[:1] if kind == "chain" else members:
        yield from first_tasks(task)
    if kind == "chord" and not members:
        yield from first_tasks(signature["kwargs"]["body"])


def rest_of(message: Message) -> Message | None:
    """All that follows a task, as the message of the next step. Of a group's members it is the
    last, which is still unsent while any other is."""
    chain = list(message.get("chain") or filter(None, [message.get("chord")]))
    first = next(reversed(list(first_tasks(chain[-1]))), None) if chain else None
    if first is None or not first["options"].get("task_id"):
        return None
    return {
        "id": first["options"]["task_id"],
        "task": first["task"],
        "args": first["args"],
        "kwargs": first["kwargs"],
        "reply_to": first["options"].get("reply_to"),
        "errbacks": errbacks_of(chain[-1]),
        "chain": chain,
    }


def rests_of(message: Message) -> list[Message]:
    """As `rest_of`, with one more for each of the task's links. Each names the task as its parent,
    unless it is a chord's body."""
    links = ({"chain": [link]} for link in message.get("callbacks") or ())
    return [
        {**rest, "parent_id": message["id"] if each.get("chain") else None}
        for each in (message, *links)
        if (rest := rest_of(each))
    ]


def is_rest(message: Message) -> bool:
    rest = rest_of(message)
    return bool(rest and rest["id"] == message["id"])


def members_beside(message: Message) -> Iterator[Signature]:
    """In a message from `rest_of`: the other members, which do not wait on it."""
    signature = message["chain"][-1] if message.get("chain") and is_rest(message) else {}
    while signature.get("subtask_type") in ("chain", "group", "chord") and members_of(signature):
        members = members_of(signature)
        *others, signature = members[:1] if signature["subtask_type"] == "chain" else members
        yield from others


def tags_beside(message: Message) -> set[str]:
    steps = (step for member in members_beside(message) for step in steps_in(member, NOTHING))
    return {tag_of(step.id) for step in steps}


def errbacks_of(signature: Signature) -> list[Signature]:
    errbacks: list[Signature] = []
    for task in (signature, *first_tasks(signature)):
        linked = maybe_list(task["options"].get("link_error")) or ()
        errbacks += [new for new in linked if new not in errbacks]
    return errbacks


def check_options(signatures: Any) -> None:
    """Refuse now a later step's bad budget, and turn a `timedelta` into seconds for the message."""
    for signature in [signatures] if isinstance(signatures, Mapping) else signatures or ():
        options = signature.get("options") or {}
        if not options.keys().isdisjoint(("budget", "deadline", "labels", "headers")):
            Asked.by(options)
            for holder in (options, options.get("headers") or {}):
                if isinstance(holder.get("budget"), timedelta):
                    holder["budget"] = holder["budget"].total_seconds()
        for name in ("chain", "chord", "link", "link_error"):
            check_options(options.get(name))
        if signature.get("subtask_type") in ("chain", "group", "chord"):
            check_options(members_of(signature))
            check_options(signature["kwargs"].get("body"))
