"""One deadline for a Celery workflow, a cancel that works, and a true final state."""

from ._scopes.blocks import Budget, budget, detached, shield, stage
from ._scopes.calls import clamp, on_stop, progress, remaining, safe_point, sleep
from ._scopes.scope import DeadlineExceeded, Stopped

__all__ = [
    "Budget",
    "DeadlineExceeded",
    "Stopped",
    "budget",
    "clamp",
    "detached",
    "on_stop",
    "progress",
    "remaining",
    "safe_point",
    "shield",
    "sleep",
    "stage",
]
