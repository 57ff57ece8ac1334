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
    found, whole = {}, True
    scopes = [status.id] if status.tasks is not None else [status.root_id, status.group_id]
    for scope in filter(None, scopes):
        members = list(islice(calls.inside(scope, app=app), MAX_READ + 1))
        whole &= len(members) <= MAX_READ
        found.update({member.id: member for member in reversed(members[:MAX_READ])})
    if status.tasks is None:
        found[status.id] = status
        for id in {status.root_id, status.parent_id} - found.keys():
            if id and (sender := calls.status(id, app=app)):
                found[id] = sender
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
                    self._run(branch, member, depth)
            if left_out:
                branch.add(Text(f"and {words.counts(Counter(left_out.values()))}", "dim"))

    def _run(self, branch: Tree, member: Status, depth: int) -> None:
        """A task that sent just one other is followed by it, so a long chain stays narrow."""
        node = branch.add(self._label(member))
        while len(sent := self._sent[member.id]) == 1:
            member = sent[0]
            node = branch.add(Text("→ ") + self._label(member))
        if depth < MAX_DEPTH:
            self.draw(node, member.id, depth + 1)
        elif sent:
            node.add(Text("and more beneath it", "dim"))

    def _label(self, member: Status) -> Text:
        here = member.id == self._focus
        name = output.text(f"{member.name}[{member.id}]", "bold" if here else "")
        unsent = "" if member.queued_at else " (not sent)"
        return Text.assemble(name, " ", output.state(member.state), unsent, " ◀" if here else "")
