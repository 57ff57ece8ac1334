import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from celery import shared_task

import budgeted_tasks as bt
from budgeted_tasks.clients import asyncio as bounded_asyncio
from budgeted_tasks.clients import psycopg, subprocess
from tests.harness import note


@shared_task(base=bt.BudgetedTask)
def query(url, statement, autocommit=False):
    with psycopg.connect(url, autocommit=autocommit) as connection:
        try:
            connection.execute(statement)
        except bt.Stopped:
            connection.rollback()
            with bt.shield():
                note("usable", answer=connection.execute("SELECT 1").fetchone()[0])
            raise


@shared_task(base=bt.BudgetedTask)
def command(arguments):
    note("begun")
    subprocess.run(arguments)


@shared_task(base=bt.BudgetedTask, grace=120)
def patient_command(arguments):
    """Its own KILL comes too late for any test, so only the lifeline can end a deaf command."""
    note("begun")
    subprocess.run(arguments)


@shared_task(base=bt.BudgetedTask)
def coroutine():
    async def main():
        try:
            note("begun")
            await asyncio.sleep(60)
        finally:
            note("cleaned")

    bounded_asyncio.run(main())


@shared_task(base=bt.BudgetedTask, bind=True)
def threads(self):
    def work(id):
        try:
            note("begun", id)
            bt.sleep(60)
        finally:
            note("cleaned", id)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(copy_context().run, work, self.request.id).result()
