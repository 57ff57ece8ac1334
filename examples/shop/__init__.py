"""An order import in three steps. In `examples/`, start a worker with `celery -A shop worker`.

There is no supplier, database or mail server: each `bt.sleep` stands for a slow call to one.
"""

import os

from celery import Celery
from celery.utils.log import get_task_logger

import budgeted_tasks as bt

REDIS_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")

app = Celery("shop", broker=REDIS_URL, backend=REDIS_URL)
bt.install(app)

logger = get_task_logger(__name__)


@app.task(base=bt.BudgetedTask)
def fetch_orders(count):
    with bt.stage("download", budget="10s"):
        bt.sleep(0.2)
        lines = [f"{number},{500 + number % 7 * 250}" for number in range(count)]
    with bt.stage("parse"):
        return [[int(field) for field in line.split(",")] for line in lines]


@app.task(base=bt.BudgetedTask)
def save_orders(orders):
    with bt.stage("check"):
        if any(cents <= 0 for _, cents in orders):
            raise ValueError("Every order needs a price")
    saved = 0
    try:
        with bt.stage("save"):
            for _ in orders:
                bt.sleep(0.05)
                saved += 1
                bt.progress(saved, len(orders))  # A safe point, as `sleep` and `stage` are.
    except bt.Stopped:
        with bt.shield(), bt.stage("undo"):  # Cleanup gets the grace.
            bt.sleep(0.1)
            logger.info("Took back %d orders", saved)
        raise
    return saved


@app.task(base=bt.BudgetedTask)
def send_report(saved):
    with bt.stage("mail"):
        bt.sleep(0.1)
    return f"{saved} orders imported"


def import_orders(count, budget):
    """Send the three steps under one deadline, and return the last one's result."""
    with bt.budget(budget):
        return (fetch_orders.s(count) | save_orders.s() | send_report.s()).delay()
