"""Deletes the oldest of what has ended, so that the ledger never fills its Redis."""

from .._ledger import jobs as records
from .._ledger.exchanges import Shed
from .._ledger.ledger import Ledger
from . import jobs


def shed(ledger: Ledger, partition: int, most: int | None) -> Shed:
    """One batch of each kind: statuses, rows that have no status, and what outlasts their rows."""
    listed = ledger.shed(partition, most)
    jobs.tidy(ledger, listed.jobs)
    more = listed.more
    if listed.unlisted:
        more |= ledger.shed(partition, most, unlisted=True).more
    if listed.leftovers:
        records.drop_unused(ledger, partition, listed.leftovers)
    return listed._replace(more=more)
