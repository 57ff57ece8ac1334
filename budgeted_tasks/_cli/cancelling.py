"""`cancel`."""

from collections import Counter

import click
from celery import Celery
from rich.text import Text

from .._celery import calls
from .._ledger.status import Status
from . import output, words
from .ids import Targets
from .options import Filter


def confirmed(app: Celery, wanted: Filter, yes: bool) -> Targets:
    """The live tasks that match, once the operator has seen how many they are."""
    # Queued twice, for a task that retries while the others are being read.
    passes = ("queued", "running", "stopping", "queued")
    live = {status.id: status for state in passes for status in wanted.find(app, state)}
    if not live:
        output.say(wanted.nothing(app, "queued or running task"))
        return {}
    states = words.counts(Counter(status.state for status in live.values()))
    output.say(f"Found {words.plural(len(live), 'task')}: {states}.")
    if not yes and not click.confirm("Cancel them, with their chains and subtasks?"):
        raise click.Abort
    return dict(live)


def cancel(
    app: Celery, targets: Targets, *, reason: str | None, force: bool, wait: float | None
) -> None:
    def frees_a_process(id: str) -> bool:
        return (status := targets[id]) is not None and status.state != "queued"

    # Queued tasks first, or they would start in the processes that the running ones leave.
    after = {
        id: calls.cancel(id, reason=reason, force=force, app=app)
        for id in sorted(targets, key=frees_a_process)
    }
    live = [id for id, status in after.items() if status and not status.final]
    for _ in calls.polls(wait or 0):
        # Waiting on one at a time keeps the load on Redis the same for any number.
        while live and not _is_live(calls.status(live[-1], app=app)):
            live.pop()
        if not live:
            break
    after |= {id: calls.status(id, app=app) for id, status in after.items() if _is_live(status)}
    output.say(*(_line(id, targets[id], after[id], wait, force) for id in targets))
    if any(status is None or (wait and not status.final) for status in after.values()):
        raise click.exceptions.Exit(1)


def _is_live(status: Status | None) -> bool:
    return status is not None and not status.final


def _line(
    id: str, before: Status | None, after: Status | None, wait: float | None, force: bool
) -> Text:
    if after is None:
        return output.text(
            f"{id} has no record. The cancel is stored, in case it is sent later. "
            "A plain task needs `celery control revoke`"
        )
    title = output.text(f"{after.name}[{id}] " if after.name else f"{id} ")
    state = output.state(after.state)
    tasks = f" ({words.counts(after.tasks)})" if after.tasks else ""
    if before and before.final:
        rest = "Any later steps and subtasks are asked to stop"
        return Text.assemble(title, "had already ended: ", state, f"{tasks}. {rest}")
    if after.state == "cancelled":
        how = "" if tasks or after.started_at else " before it started"
        return Text.assemble(title, state, tasks, ", by force" if after.forced else how)
    if after.final:
        return Text.assemble(title, "ended before the cancel took effect: ", state, tasks)
    rest = f"{tasks}{f' after {words.duration(wait)}' if wait else ''}"
    if words.is_active(after):
        rest += f" on {after.worker}: {words.last_safe_point(after)}"
    elif not tasks:
        rest += ": it will not start, and ends with the step before it"
    if after.note:
        rest += f". {after.note}"
    elif wait and not force:
        rest += ". To interrupt it, add --force"
    return Text.assemble(title, "is still " if wait else "is ", state, output.text(rest))
