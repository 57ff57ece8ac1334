import os
import signal

from celery import Task, shared_task
from celery.contrib.django.task import DjangoTask
from django.db import transaction
from django_celery_results.models import GroupResult

import budgeted_tasks as bt
from tests.harness import hold, note


def report(self, *_arguments, key=None):
    header = self.request.get("budget") or {}
    note("ran", key, task=self.request.id, remaining=bt.remaining(), header=header)


budgeted = shared_task(report, name="shop.budgeted", bind=True, base=bt.BudgetedTask)
plain = shared_task(report, name="shop.plain", bind=True)


class Own(Task):
    def __call__(self, *args, **kwargs):
        note("own class", kwargs["key"])
        return self.run(*args, **kwargs)


ORDERS = {
    "first": (bt.BudgetedTask, Own, DjangoTask),
    "between": (DjangoTask, bt.BudgetedTask, Own),
    "last": (Own, DjangoTask, bt.BudgetedTask),
}
for order, bases in ORDERS.items():
    shared_task(report, name=f"shop.{order}", bind=True, base=type("Base", bases, {}), budget=300)


class Querying(bt.BudgetedTask):
    def on_outcome(self, status):
        note("on_outcome", status.id, rows=GroupResult.objects.count())


@shared_task(name="shop.writes", base=Querying, bind=True)
def writes(self):
    with transaction.atomic():
        GroupResult.objects.create(group_id=self.request.id)
        hold()


@shared_task(name="shop.hooked", base=Querying, needs="1h")
def hooked():
    pass


@shared_task(name="shop.dies", base=Querying)
def dies():
    os.kill(os.getpid(), signal.SIGKILL)


@shared_task(name="shop.dies_late", base=bt.BudgetedTask, on_success=lambda *_: dies.run())
def dies_late():
    return "stored"


@shared_task(name="shop.holds", base=bt.BudgetedTask)
def holds():
    hold()
    return "held"


@shared_task(name="shop.optional", base=bt.BudgetedTask, budget=0.2, grace=30, fallback="late")
def optional():
    hold()


@shared_task(name="shop.echo", base=bt.BudgetedTask)
def echo(value):
    return value


@shared_task(name="shop.commits", base=bt.BudgetedTask)
def commits(key):
    with transaction.atomic(), bt.detached():
        budgeted.delay_on_commit(key=key)
