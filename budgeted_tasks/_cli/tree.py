"""The workflow around a task: who sent whom."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice

from celery import Celery
from rich.text import Text
from rich.tree import Tree

from .._celery import calls
from .._ledger.status import Status
from . import output, words

#: How many of a workflow's tasks are read, and how many siblings and levels are drawn.
MAX_READ, MAX_SIBLINGS, MAX_DEPTH = 500, 10, 8


def relatives(app: Celery, status: Status) -> tuple[list[Status], bool]:
    """The tasks of a status's workflow, oldest first, and whether that is all of them."""
    found: dict[str, Status] = {}
    scopes: list[str | None] = [status.id]
    if status.tasks is None:
        senders = {status.root_id, status.parent_id} - {status.id}
        for near in (*(calls.status(id, app=app) for id in senders if id), status):
            if near is not None:
                found[near.id] = near
        # The members of a group that a caller has sent may each be a root of their own.
        scopes = [status.root_id, *(near.group_id for near in found.values())]
    whole = True
    for scope in filter(None, dict.fromkeys(scopes)):
        members = list(islice(calls.inside(scope, app=app), MAX_READ + 1))
        whole &= len(members) <= MAX_READ
        found = {member.id: member for member in reversed(members[:MAX_READ])} | found
    last = words.now()
    return sorted(found.values(), key=lambda member: member.queued_at or last), whole


def around(app: Celery, status: Status) -> Tree | None:
    members, whole = relatives(app, status)
    if members == [status]:
        return None
    top = Tree("", hide_root=True)
    _Drawing(members, status).draw(top)
    if not whole:
        top.add(Text(f"Only the newest {MAX_READ} of its tasks were read", "dim"))
    return top


class _Drawing:
    def __init__(self, members: Sequence[Status], focus: Status) -> None:
        by_id = {member.id: member for member in members}
        self._focus = focus.id
        #: The tasks from the focus up to the root, which are never left out.
        self._path: set[str] = set()
        step: Status | None = focus
        while step and step.id not in self._path:
            self._path.add(step.id)
            step = by_id.get(step.parent_id or "")
        self._sent: dict[str | None, list[Status]] = defaultdict(list)
        for member in members:
            known = member.parent_id in by_id and member.parent_id != member.id
            self._sent[member.parent_id if known else None].append(member)

    def draw(self, top: Tree, sender: str | None = None, depth: int = 0) -> None:
        groups: dict[str | None, list[Status]] = defaultdict(list)
        for member in self._sent[sender]:
            groups[member.group_id].append(member)
        for group, members in groups.items():
            branch = top.add(output.text(f"group {group}")) if group else top
            # In a wide group, those that did not complete are the news.
            ranked = sorted(members, key=lambda m: (m.id not in self._path, m.state == "completed"))
            left_out = {member.id: member.state for member in ranked[MAX_SIBLINGS:]}
            for member in members:
                if member.id not in left_out:
                    self._run(branch, member, depth, alone=self._is_alone(member, members))
            if left_out:
                branch.add(Text(f"and {words.counts(Counter(left_out.values()))}", "dim"))

    @staticmethod
    def _is_alone(member: Status, siblings: Sequence[Status]) -> bool:
        """Whether no other task that was sent stands beside it."""
        return not any(other.queued_at for other in siblings if other is not member)

    def _run(self, branch: Tree, member: Status, depth: int, *, alone: bool) -> None:
        """A task that sent just one other is followed by it, so a long chain stays narrow."""
        node = branch.add(self._label(member))
        while alone and len(self._sent[member.id]) == 1:
            (member,) = self._sent[member.id]
            node = branch.add(Text("→ ") + self._label(member))
        if depth < MAX_DEPTH:
            self.draw(node, member.id, depth + 1)
        elif self._sent[member.id]:
            node.add(Text("and more beneath it", "dim"))

    def _label(self, member: Status) -> Text:
        here = member.id == self._focus
        name = output.text(f"{member.name}[{member.id}]", "bold" if here else "")
        unsent = "" if member.queued_at else " (not sent)"
        return Text.assemble(name, " ", output.state(member.state), unsent, " ◀" if here else "")
