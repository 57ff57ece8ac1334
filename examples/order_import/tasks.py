import csv
import itertools
import sqlite3
from contextlib import closing
from functools import partial

from celery import shared_task

import budgeted_tasks as bt

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (
    id TEXT PRIMARY KEY, customer TEXT NOT NULL, cents INTEGER NOT NULL
)"""
# A kill between the commit and the next turn of the loop repeats that batch, so saving it twice
# must be harmless.
SAVE = "INSERT INTO orders VALUES (:id, :customer, :cents) ON CONFLICT (id) DO NOTHING"


def read_orders(path, after=None):
    """Numbered rows, from the one past `after`. The file must not change during the import."""
    with open(path, newline="", encoding="utf-8-sig") as file:
        yield from itertools.islice(enumerate(csv.DictReader(file), 1), after, None)


@shared_task(base=bt.BudgetedTask, budget="1h", resumable=True)
def import_orders(path, database, batch=500):
    with bt.stage("count"):
        total = bt.step("count", lambda: sum(1 for _ in read_orders(path)))
    with bt.stage("save"), closing(sqlite3.connect(database, timeout=bt.clamp(30))) as db:
        db.execute(SCHEMA)
        source = partial(read_orders, path)
        for rows in bt.iterate("orders", source, key=lambda row: row[0], batch=batch):
            bt.progress(rows[0][0] - 1, total)
            with db:  # One transaction, committed before the batch is confirmed.
                db.executemany(SAVE, [order for _, order in rows])
        bt.progress(total, total)
    return total
