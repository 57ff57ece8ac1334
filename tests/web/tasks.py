from celery import shared_task

import budgeted_tasks as bt
from budgeted_tasks.clients import httpx, requests
from tests.harness import note

CLIENTS = {"requests": requests.Session, "httpx": httpx.Client}


@shared_task(base=bt.BudgetedTask)
def call(library, method, url, *, forgive=False):
    note("calling")
    with CLIENTS[library](send_budget_to="127.0.0.1") as client:
        try:
            return client.request(method, url, timeout=None).status_code
        except Exception:
            if not forgive:
                raise
