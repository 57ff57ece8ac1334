import logging

import requests
from celery import shared_task

import budgeted_tasks as bt
from budgeted_tasks.clients.requests import Session

logger = logging.getLogger(__name__)


class Declined(Exception):
    """The provider has said that it made no charge."""


@shared_task(
    base=bt.BudgetedTask,
    budget="1h",
    resumable=True,
    autoretry_for=(requests.RequestException,),
    retry_backoff=True,
    max_retries=10,
)
def bill(month, customers, provider):
    """Charge customers 1 to `customers`. If it ends `needs_review`, call `bt.resolve` for each
    entry in `status.uncertain`, then `bt.resume(id, fresh=True)`: the loop has passed them."""

    def customers_after(after):
        return range((after or 0) + 1, customers + 1)

    with Session(total=10) as http:
        for customer in bt.iterate("customers", customers_after, key=int):
            try:
                try:
                    charge(http, provider, month, customer)
                except requests.ConnectionError:
                    charge(http, provider, month, customer)  # This asks before it charges.
            except Declined:
                logger.info("Customer %s was declined", customer)
            except bt.NeedsReview:
                # The others need not wait. The task will still end as `needs_review`.
                logger.warning("The charge of customer %s needs review", customer)


def charge(http, provider, month, customer):
    def do(token):
        body = {"customer": customer, "cents": 1900}
        reply = http.post(f"{provider}/charges", json=body, headers={"Idempotency-Key": token})
        if reply.status_code == 402:
            raise Declined
        reply.raise_for_status()
        return reply.json()["id"]

    def verify(token):
        reply = http.get(f"{provider}/charges/{token}")
        if reply.status_code == 404:
            return bt.ABSENT
        reply.raise_for_status()
        return reply.json()["id"]

    # With the scope, even a second run for the same month charges nobody again.
    return bt.effect(customer, do, verify=verify, rejected=Declined, scope=f"billing {month}")
