"""The one file in which tasks and the driver write what they really did."""

import json
import os
import time
from pathlib import Path

from celery import current_app

NAME = "chaos.jsonl"


def folder():
    return Path(current_app.conf.test_folder)


def note(event, **details):
    """A single append, so that neither a kill nor another writer can split the line."""
    entry = {"event": event, "time": time.time(), "pid": os.getpid(), **details}
    with (folder() / NAME).open("ab", buffering=0) as file:
        file.write(json.dumps(entry).encode() + b"\n")


def read(folder):
    with (folder / NAME).open() as file:
        return [json.loads(line) for line in file]
