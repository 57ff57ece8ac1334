"""Reads ids as people type and paste them. The ledger itself knows each by one spelling."""

import re
import reprlib
import sys
import unicodedata
import uuid
from collections.abc import Iterator, Sequence

import click
from celery import Celery

from .._celery import calls
from .._ledger.status import Status
from .command import Failure

MAX_ID = 1000
MAX_INPUT = 10 * 2**20

#: Ids with their statuses; `None` for an id with no record.
Targets = dict[str, Status | None]

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
#: As Celery's log has it. Syslog's `celery[1234]:` is a process.
_NAMED = re.compile(r"(?<=[\w>])\[(?!\d+\]:)([^\[\]\s]+)\]")
_SEPARATORS = re.compile(r"[\s,;|]+")
_AROUND = " \"'`\u2018\u2019\u201c\u201d()[]{}<>\u200b\ufeff"


def _written(line: str) -> list[str]:
    """The ids in a line: a list of them, or one within other text."""
    line = unicodedata.normalize("NFKC", line)
    words = [word for part in _SEPARATORS.split(line) if (word := part.strip(_AROUND))]
    if all(map(_UUID.fullmatch, words)):
        return words
    bare = [id for word in words if _UUID.fullmatch(id := word.rstrip("."))]
    found = _NAMED.findall(line) + bare or words
    # With several there is no telling which is meant, and a cancel cannot be taken back.
    if len(set(found)) != 1 or len(found[0]) > MAX_ID or not found[0].isprintable():
        raise ValueError(f"{reprlib.repr(line.strip())} does not name one id")
    return found[:1]


def _targets(app: Celery, line: str) -> Iterator[tuple[str, Status | None]]:
    # An id of the caller's own making may hold anything.
    if 0 < len(line.strip()) <= MAX_ID and (status := calls.status(line, app=app)):
        yield status.id, status
        return
    for id in _written(line):
        usual = str(uuid.UUID(id)) if re.fullmatch("(?i)[0-9a-f]{32}", id) else id.lower()
        statuses = (calls.status(spelling, app=app) for spelling in dict.fromkeys([id, usual]))
        status = next(filter(None, statuses), None)
        # With no record to go by, a UUID is taken as Celery writes it.
        yield status.id if status else usual if _UUID.fullmatch(id) else id, status


def known(app: Celery, typed: str) -> Status:
    found = dict(_targets(app, typed))
    if len(found) != 1:
        raise ValueError(f"{reprlib.repr(typed)} does not name one id")
    id, status = found.popitem()
    if status is None:
        raise Failure(
            f"{id} has no record: it is no budgeted task, group or block, or its record has expired"
        )
    return status


def gather(app: Celery, given: Sequence[str]) -> Targets:
    """The ids in the arguments and on standard input. One bad line refuses them all."""
    lines = [("", argument) for argument in given if argument != "-"]
    if sys.stdin and ("-" in given or not (given or sys.stdin.isatty())):
        lines += [(f"Line {number}: ", line) for number, line in enumerate(_input(), 1)]
    targets: Targets = {}
    for where, line in lines:
        try:
            targets.update(_targets(app, line))
        except ValueError as error:
            raise Failure(
                f"{where}{error}. Give one on each line, as `ls --quiet` does. "
                "Nothing was cancelled"
            ) from None
    if not targets:
        raise click.UsageError("Give ids, as arguments or on standard input, or --name or --label")
    return targets


def _input() -> list[str]:
    data = sys.stdin.buffer.read(MAX_INPUT + 1)
    if len(data) > MAX_INPUT:
        raise Failure(f"Standard input may have at most {MAX_INPUT // 2**20} MB of ids")
    try:
        return data.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise Failure("Standard input is not UTF-8 text. Nothing was cancelled") from None
