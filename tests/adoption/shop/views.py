"""What the project's web process does. The tests call these there, by name."""

import contextlib
import json
import time

from celery import chord
from django.core.management import call_command
from django.db import connection, transaction
from django_celery_beat.models import IntervalSchedule, PeriodicTask
from django_celery_results.models import ChordCounter, GroupResult, TaskResult

import budgeted_tasks as bt

from . import tasks
from .celery import app


def migrate():
    call_command("migrate", run_syncdb=True, verbosity=0)


def send_on_commit(name, key, *, budget="10m", commit=True, cancel=False):
    with transaction.atomic():
        with bt.budget(budget, labels={"call": key}) as block:
            app.tasks[name].delay_on_commit(key=key)
        if cancel:
            bt.cancel(block.id)
        early = bt.status(block.id)
        transaction.set_rollback(not commit)
    return {"id": block.id, "deadline": block.deadline.timestamp(), "early": early}


def commit_under_another_budget(key):
    with bt.budget("1m"), transaction.atomic(), bt.detached():
        tasks.budgeted.delay_on_commit(key=key)


def commit_late(key, **options):
    """Returns the latest time at which the call was made."""
    with transaction.atomic():
        tasks.budgeted.apply_async_on_commit(kwargs={"key": key}, **options)
        called = time.time()
        time.sleep(0.3)
    return called


def rows_after_a_bad_budget(key):
    with contextlib.suppress(ValueError), transaction.atomic():
        GroupResult.objects.create(group_id=key)
        tasks.budgeted.apply_async_on_commit(budget="soon")
    return rows(key)


def rows(key):
    return GroupResult.objects.filter(group_id=key).count()


def send(name, **options):
    return app.tasks[name].apply_async(**options).id


def send_chord(member, other=None, **options):
    last = app.signature(other) if other else tasks.echo.s("on time")
    header = [app.signature(member, **options), last]
    result = chord(header, tasks.echo.s()).delay()
    return result.id, result.parent.id, [member.id for member in result.parent]


def outcome(id):
    try:
        value = app.AsyncResult(id).get(timeout=30, interval=0.02)
    except (bt.Cancelled, bt.DeadlineExceeded) as error:
        value = type(error).__name__
    return TaskResult.objects.get(task_id=id).status, value


def chord_counters(group):
    return ChordCounter.objects.filter(group_id=group).count()


def schedule(key):
    every = IntervalSchedule.objects.create(every=1, period=IntervalSchedule.SECONDS)
    PeriodicTask.objects.create(
        name=key,
        task="shop.budgeted",
        interval=every,
        kwargs=json.dumps({"key": key}),
        headers=json.dumps({"budget": "50s"}),
    )


def grace():
    return app.budgeted_tasks.settings.grace


def drop_connections(application):
    """What a database's restart or an idle timeout does to the worker's connections."""
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity"
            " WHERE application_name = %s",
            [application],
        )
