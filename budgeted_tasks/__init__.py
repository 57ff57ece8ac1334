"""One deadline for a Celery workflow, a cancel that works, and a true final state."""

from ._celery.calls import cancel, find, status
from ._celery.endings import Cancelled, OutcomeUnknown
from ._celery.install import install
from ._celery.resuming import resolve, resume
from ._celery.task import BudgetedTask
from ._ledger.ledger import LedgerUnavailable
from ._ledger.status import Review, Stage, Status
from ._resuming.calls import ABSENT, effect, iterate, step
from ._resuming.journal import NeedsReview
from ._scopes.blocks import Budget, budget, detached, shield, stage
from ._scopes.calls import clamp, on_stop, progress, remaining, safe_point, sleep
from ._scopes.scope import DeadlineExceeded, Stopped

__all__ = [
    "ABSENT",
    "Budget",
    "BudgetedTask",
    "Cancelled",
    "DeadlineExceeded",
    "LedgerUnavailable",
    "NeedsReview",
    "OutcomeUnknown",
    "Review",
    "Stage",
    "Status",
    "Stopped",
    "budget",
    "cancel",
    "clamp",
    "detached",
    "effect",
    "find",
    "install",
    "iterate",
    "on_stop",
    "progress",
    "remaining",
    "resolve",
    "resume",
    "safe_point",
    "shield",
    "sleep",
    "stage",
    "status",
    "step",
]
