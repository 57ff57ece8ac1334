"""`resume` and `resolve`."""

import json
import shlex

from celery import Celery

from .._celery import calls, resuming
from .._ledger.status import Status
from .._resuming.calls import ABSENT
from . import output, words
from .command import Failure


def resume(app: Celery, status: Status, *, budget: float | None, fresh: bool) -> None:
    if status.tasks is not None:
        raise Failure(f"{status.id} is a group or a block. Resume its tasks, which `show` lists")
    try:
        resuming.resume(status.id, budget=budget, fresh=fresh, app=app)
    except ValueError as error:
        raise Failure(str(error).replace("budget='10m'", "--budget 10m")) from error
    kept = f", after {words.plural(status.confirmed, 'confirmed item')}" if status.confirmed else ""
    output.say(f"{status.name}[{status.id}] was sent again{', afresh' if fresh else kept}")


def resolve(
    app: Celery, status: Status, key: str, *, absent: bool, result: str | None, by: str | None
) -> None:
    key = key if key in status.uncertain else key.strip()
    resuming.resolve(status.id, key, ABSENT if absent else _value(result), by=by, app=app)
    found = "did not happen, and will be done" if absent else "happened, and will not be repeated"
    doubts = (calls.status(status.id, app=app) or status).uncertain
    output.say(
        f"Effect {key} {found}",
        f"Still in doubt: {', '.join(doubts)}"
        if doubts
        else f"To go on: budget resume {shlex.quote(status.id)}",
    )


def _value(result: str | None) -> object:
    if result is None:
        return None
    try:
        return json.loads(result)
    except (ValueError, RecursionError) as error:
        if result.lstrip().startswith(("{", "[", '"')):
            raise Failure(f"--result looks like JSON, but is not: {error}") from None
        return result
