"""What tasks really did, in files that they write themselves, whatever happens to Redis."""

import json
import os
import time
from pathlib import Path

from celery import current_app, current_task

import budgeted_tasks as bt


def _folder():
    return Path(current_app.conf.test_folder)


def note(event, id=None, **details):
    """Record an event of the running task, for `Stack.notes` and `Stack.saw`."""
    entry = {"event": event, "pid": os.getpid(), "time": time.time(), **details}
    with (_folder() / f"{id or current_task.request.id}.notes").open("a") as file:
        file.write(json.dumps(entry, default=str) + "\n")


def hold(gate=None, *, safe=True):
    """Note "holding", then wait for `Stack.open` with the gate or the task's id."""
    note("holding")
    wait_at(gate or current_task.request.id, safe=safe)


def wait_at(gate, *, safe=False):
    path = _folder() / f"{gate}.open"
    while not path.exists():
        (bt.sleep if safe else time.sleep)(0.01)
