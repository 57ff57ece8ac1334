"""What a worker's main process tells a pool process of an attempt, and the lease that follows."""

import time
from typing import Any, NamedTuple

from ..._engine import header
from ..._engine.header import Header
from ..._engine.ladder import SHORTCOMINGS
from ..._engine.lease import Lease
from ..._ledger.records import Terms, Ticket, ms
from ..._scopes.lineage import tag_of
from ..binding import Binding
from ..send import canvas, messages, recording
from ..send.canvas import Message

#: Under this name in a request's properties, the main process puts a `Briefing`.
BRIEFING = "budgeted_tasks"


class Briefing(NamedTuple):
    attempt: str
    #: The id of the worker's presence in the ledger.
    worker: str
    #: When the worker received the message, in Unix milliseconds.
    received: int
    serializer: str | None = None
    #: The worker's name, if it sends task events.
    events: str | None = None
    pool: str = "solo"
    #: Where a pool process finds its line to the worker.
    address: tuple[str, str] | None = None
    #: The time limits on the worker's command line.
    soft_limit: float | None = None
    hard_limit: float | None = None


def lease_for(
    binding: Binding, task: Any, message: Message, sent: Header, briefing: Briefing
) -> Lease:
    if sent.gen is None and _is_a_new_call(message):
        workflow = canvas.outermost_chord(message) or tag_of(briefing.attempt)
        sent = sent._replace(gen=briefing.received, send=f"~{briefing.received}.{workflow}")
    limits = task.budget_limits
    ticket = Ticket(tag_of(message["id"]), sent.row, sent.gen, briefing.attempt, briefing.worker)
    terms = Terms(
        message.get("hostname"),
        ms(limits.budget),
        ms(limits.needs) or None,
        limits.learns,
        bool(task.acks_late),
        messages.retries_a_death(task, message),
        task.resumable,
        SHORTCOMINGS.get(briefing.pool),
        sent.arguments,
        ms(time.time()),
    )
    delivery = recording.Delivery(binding, message, sent, briefing.serializer or task.serializer)
    return Lease(binding.queue, ticket, terms, delivery)


def _is_a_new_call(message: Message) -> bool:
    """A sender that lacks the library may use an id again, and gives no sign of that."""
    repeated = message.get("retries") or message["delivery_info"].get("redelivered")
    return not (repeated or message.get("parent_id") or isinstance(header.given(message), dict))
