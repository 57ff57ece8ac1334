"""What the commands share: their app, their options, and how they fail."""

import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import wraps
from itertools import islice
from typing import Any

import click
import redis
from celery import Celery
from celery.exceptions import ImproperlyConfigured
from kombu.exceptions import OperationalError

from .._celery import calls
from .._celery.binding import NOT_INSTALLED, installed
from .._ledger.ledger import LedgerUnavailable
from .._ledger.status import STATES, Status
from .._scopes import values
from .words import inert


class Failure(click.ClickException):
    def __init__(self, message: object) -> None:
        super().__init__(inert(str(message)))


class Unavailable(Failure):
    exit_code = 69  # From sysexits.h, as in Celery's own commands.


class Misconfigured(Failure):
    exit_code = 78


class Command(click.Command):
    """Ends with one line, not a traceback, for all that an operator can put right."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except LedgerUnavailable as error:
            raise Unavailable(error) from error
        except (OperationalError, redis.RedisError) as error:
            message = f"The broker or the result backend is unavailable: {error}"
            raise Unavailable(message) from error
        except ImproperlyConfigured as error:
            raise Misconfigured(error) from error
        except ValueError as error:  # How the library refuses a request.
            raise Failure(error) from error


def pass_app(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def with_app(**options: Any) -> None:
        command(_loaded(click.get_current_context().obj.app), **options)

    return with_app


def _loaded(app: Celery) -> Celery:
    """The app as a worker has it. This is also what sets Django up."""
    try:
        with redirect_stdout(sys.stderr):  # A module that prints must not spoil `--json`.
            app.loader.import_default_modules()
            app.finalize()
        if binding := installed(app):
            _ = binding.ledger  # Reads the settings.
    except ImproperlyConfigured:
        raise
    except Exception as error:
        message = f"The app cannot be loaded: {type(error).__name__}: {error}"
        raise ImproperlyConfigured(message) from error
    if binding is None:
        raise ImproperlyConfigured(f"{NOT_INSTALLED}, and name that app: celery -A proj budget")
    return app


def duration(text: str) -> float:
    """A type for Click's options."""
    try:
        return values.seconds(text, "duration")
    except ValueError:
        raise ValueError(f"{text!r} is no duration, such as 30, 90s or 1h30m") from None


@dataclass(frozen=True)
class Filter:
    name: str | None
    labels: dict[str, str]

    def __bool__(self) -> bool:
        return bool(self.name or self.labels)

    def find(self, app: Celery, state: str | None = None) -> Iterator[Status]:
        return calls.find(name=self.name, state=state, labels=self.labels, app=app)

    def nothing(self, app: Celery, what: str = "task") -> str:
        """What to say when nothing matches. People leave out a task's module, or its case."""
        typed = (self.name or "").lower()
        alike = [name for name in app.tasks if f".{name.lower()}".endswith(f".{typed}")]
        hint = f" Did you mean --name {alike[0]}?" if alike and self.name not in alike else ""
        return f"No {what} matches.{hint}"


def newest(found: Iterator[Status], limit: int) -> tuple[list[Status], bool]:
    """At most `limit` statuses, 0 meaning all, and whether there are more."""
    return list(islice(found, min(limit, sys.maxsize) or None)), next(found, None) is not None


def _name(_context: click.Context, _option: object, given: tuple[str, ...]) -> str | None:
    names = {name.strip() for name in given}
    # An unset shell variable must not widen a cancel to every task.
    if len(names) > 1 or "" in names:
        raise click.BadParameter("give one task's name, such as shop.tasks.import_orders")
    return next(iter(names), None)


def _labels(_context: click.Context, _option: object, given: tuple[str, ...]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in given:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE, such as customer=42")
        if labels.setdefault(key, value) != value:
            raise click.BadParameter(f"a task must have all the labels, and {key!r} has two values")
    return labels


def filters(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--name` and `--label`, and passes them on as `wanted`."""

    @click.option("--name", multiple=True, callback=_name, help="Only tasks of this name.")
    @click.option(
        "--label",
        multiple=True,
        callback=_labels,
        metavar="KEY=VALUE",
        help="Only tasks with this label. Repeat it to ask for several at once.",
    )
    @wraps(command)
    def filtered(name: str | None, label: dict[str, str], **options: Any) -> None:
        command(wanted=Filter(name, label), **options)

    return filtered


def _states(_context: click.Context, _option: object, given: tuple[str, ...]) -> list[str]:
    try:
        return sorted({calls.state_named(text) for listed in given for text in listed.split(",")})
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


states = click.option(
    "--state",
    "states",
    multiple=True,
    callback=_states,
    metavar="STATE[,...]",
    help=f"Only tasks in one of these states: {', '.join(STATES)}.",
)
