import json
import uuid

import pytest
from celery.bin.base import CLIContext
from click.testing import CliRunner

import budgeted_tasks as bt
from budgeted_tasks._cli import budget
from tests.harness import Stack, wait_until


class Cli:
    """Runs `budget` in this process, as Celery's own command does."""

    def __init__(self, app):
        self.app = app

    def __call__(self, *arguments, code=0, input=None, env=None):
        done = CliRunner().invoke(
            budget,
            [str(getattr(argument, "id", argument)) for argument in arguments],
            input=input,
            env=env,
            obj=CLIContext(self.app, no_color=False, workdir=None),
            catch_exceptions=False,
        )
        assert code in (None, done.exit_code), done.output
        return done

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").stdout)


@pytest.fixture(scope="session")
def shop_stack():
    with Stack("tests.cli.tasks") as stack:
        stack.worker(concurrency=3)
        yield stack


@pytest.fixture
def shop(shop_stack):
    """One worker with the tasks of `tests.cli.tasks`, shared by these tests."""
    return shop_stack.current()


@pytest.fixture
def cli_for():
    return Cli


@pytest.fixture
def cli(shop):
    return Cli(shop.app)


@pytest.fixture
def mine():
    """Labels that no other test's tasks have."""
    return {"run": uuid.uuid4().hex[:8]}


@pytest.fixture
def only_mine(mine):
    return f"--label=run={mine['run']}"


@pytest.fixture
def queued(shop, mine):
    """Sends a task that stays queued."""

    def send(name="shop.quick", labels=None, **options):
        labels = {**mine, **(labels or {})}
        return shop.app.send_task(name, queue=shop.idle_queue, labels=labels, **options)

    return send


@pytest.fixture
def running(shop, mine):
    """Sends a task, and returns once its status shows it in its second stage."""
    held = []

    def send(labels=None, **kwargs):
        labels = {**mine, **(labels or {})}
        result = shop.app.send_task("shop.import_orders", ["s3cret"], kwargs, labels=labels)
        held.append(result)
        shop.saw(result, "holding")
        wait_until(lambda: bt.status(result.id).progress == (2, 4))
        return result

    yield send
    for result in held:
        shop.open(result)
