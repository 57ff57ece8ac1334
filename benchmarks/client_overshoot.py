"""How late a query, a command or a coroutine ends after a stop, beside the plain clients.

Run from the top of the repository: python -m benchmarks.client_overshoot
The PostgreSQL rows need TEST_POSTGRES_URL. They only read.
"""

import argparse
import asyncio
import os
import sqlite3
import statistics
import subprocess
import threading
import time
from contextlib import ExitStack, closing, nullcontext, suppress

import budgeted_tasks as bt
from budgeted_tasks._scopes import scope
from budgeted_tasks.clients import asyncio as our_asyncio
from budgeted_tasks.clients import sqlite as our_sqlite
from budgeted_tasks.clients import subprocess as our_subprocess

#: The work takes this many limits if nothing ends it.
WORK = 5

# Each client is a function `work(ours, seconds)`, which blocks for that long.


def _sqlite(ours, seconds):
    # SQLite cannot sleep, so it counts, and now and then asks whether the time is up.
    until = time.monotonic() + seconds
    query = """WITH RECURSIVE c(n) AS (
        SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE CASE WHEN n % 10000 THEN 1 ELSE more() END
    ) SELECT count(*) FROM c"""
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.create_function("more", 0, lambda: time.monotonic() < until)
        with our_sqlite.bounded(connection) if ours else nullcontext():
            connection.execute(query)


def _subprocess(ours, seconds):
    run = our_subprocess.run if ours else subprocess.run
    run(f"sleep {seconds} & wait", shell=True, capture_output=True)


def _asyncio(ours, seconds):
    (our_asyncio.run if ours else asyncio.run)(asyncio.sleep(seconds))


def _postgres_clients(url, stack):
    import django
    import psycopg
    import sqlalchemy
    from django.conf import settings
    from django.db.utils import ConnectionHandler

    from budgeted_tasks.clients import django as our_django
    from budgeted_tasks.clients import psycopg as our_psycopg
    from budgeted_tasks.clients import sqlalchemy as our_sqlalchemy

    options = psycopg.conninfo.conninfo_to_dict(url)
    raw = stack.enter_context(psycopg.connect(url, autocommit=True))
    engine = sqlalchemy.create_engine("postgresql+psycopg://", connect_args=options)
    stack.callback(engine.dispose)
    if not settings.configured:
        settings.configure(USE_TZ=True)
        django.setup()
    config = {"ENGINE": "django.db.backends.postgresql", "NAME": raw.info.dbname}
    database = ConnectionHandler({"default": {**config, "OPTIONS": options}})["default"]
    stack.callback(database.close)

    def through_sqlalchemy(query):
        with engine.connect() as connection:
            connection.exec_driver_sql(query)

    def through_django(query):
        with database.cursor() as cursor:
            cursor.execute(query)

    def client(bounded, target, execute):
        def work(ours, seconds):
            with bounded(target) if ours else nullcontext():
                execute(f"SELECT pg_sleep({seconds})")

        return work

    return {
        "psycopg": client(our_psycopg.bounded, raw, raw.execute),
        "sqlalchemy": client(our_sqlalchemy.bounded, engine, through_sqlalchemy),
        "django": client(our_django.bounded, database, through_django),
    }


def _deadline(work, ours, limit):
    with suppress(bt.DeadlineExceeded), bt.budget(limit):
        due = scope.current.get().stops_at
        work(ours, WORK * limit)
    return time.monotonic() - due


def _cancel(work, ours, limit):
    with suppress(bt.Stopped), bt.budget():
        run = scope.current.get().run
        threading.Timer(limit, run.request_stop, ["cancel"]).start()
        work(ours, WORK * limit)
    return time.monotonic() - run.stop.at


def measure(samples=20, limit=0.1, plain_samples=1, postgres_url=None):
    """Seconds from the stop until the call has ended, as `{client: {way: [sample, ...]}}`.

    The ways are "deadline", "cancel" and "plain": the library's own call under the same deadline.
    When a call has ended, the server has answered that the query is over, or the group is gone.
    """
    postgres_url = postgres_url or os.environ.get("TEST_POSTGRES_URL")
    with ExitStack() as stack:
        clients = _postgres_clients(postgres_url, stack) if postgres_url else {}
        clients |= {"sqlite": _sqlite, "subprocess": _subprocess, "asyncio": _asyncio}
        lateness = {}
        for name, work in clients.items():
            work(False, 0)  # Connects.
            lateness[name] = {
                "deadline": [_deadline(work, True, limit) for _ in range(samples)],
                "cancel": [_cancel(work, True, limit) for _ in range(samples)],
                "plain": [_deadline(work, False, limit) for _ in range(plain_samples)],
            }
        return lateness


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20)
    parser.add_argument("--limit", type=float, default=0.1, help="seconds")
    options = parser.parse_args()
    print(
        f"Milliseconds late, with a stop {options.limit} s into {WORK * options.limit} s of work:"
    )
    print("median (worst)\n\n| client | deadline | cancel | plain |\n| --- | --- | --- | --- |")
    for client, row in measure(options.samples, options.limit).items():
        cells = [f"{statistics.median(s) * 1000:.1f} ({max(s) * 1000:.1f})" for s in row.values()]
        print(f"| {client} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
