"""Tasks with something to show. Their arguments and results must never be shown."""

from datetime import UTC, datetime

from celery import shared_task

import budgeted_tasks as bt
from tests.harness import hold, note

SECRET = "s3cret"
PAST = datetime(2020, 1, 1, tzinfo=UTC)


def task(name, **options):
    return shared_task(name=f"shop.{name}", base=bt.BudgetedTask, **options)


@task("quick")
def quick(*_arguments):
    return SECRET


@task("broken")
def broken():
    raise KeyError(SECRET)


@task("import_orders", budget="10m")
def import_orders(secret=SECRET, *, stage="save", budget=None, safe=True):
    try:
        with bt.stage("read", budget=60):
            bt.progress(1, 4)
        with bt.stage(stage, budget=budget):
            bt.progress(2, 4)
            hold(safe=safe)
    finally:
        note("cleanup")


@task("fan_out")
def fan_out(count):
    for _ in range(count):
        note("sent", child=quick.delay().id)


@task("fetch")
def fetch(url):
    from budgeted_tasks.clients.requests import Session

    with Session() as session:
        session.trust_env = False
        session.post(url, timeout=(10, 0.1))


@task("charge", resumable=True)
def charge():
    def do(_token):
        note("charged")
        raise ConnectionError

    bt.step("prepare", lambda: note("prepared"))
    return bt.effect("order 7", do)
