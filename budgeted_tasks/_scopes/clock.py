"""The process's view of time.

Limits are counted on the monotonic clock. Deadlines cross hosts as Unix seconds on the ledger's
clock. Call these through the module (`clock.now()`), so that the test kit can replace them.
"""

import math
import threading
import time
from datetime import UTC, datetime

now = time.monotonic

#: The ledger's Unix time at which this host's monotonic clock read zero.
epoch = time.time() - time.monotonic()


def unix() -> float:
    """The present, on the ledger's clock."""
    return now() + epoch


def offset() -> float:
    """How far the ledger's clock is ahead of this host's."""
    return epoch + time.monotonic() - time.time()


def correct(sent: float, ledger_time: float, received: float) -> None:
    """Take in a ledger time that was read between two readings of `now()`.

    The epoch moves only as far as the reading proves it wrong, so a slow reply does no harm.
    """
    global epoch
    epoch = min(max(epoch, ledger_time - received), ledger_time - sent)


def wait(event: threading.Event, until: float) -> None:
    """Block until the event is set or `now()` reaches `until`."""
    event.wait(None if until == math.inf else until - now())


def as_datetime(unix_seconds: float) -> datetime | None:
    return None if unix_seconds == math.inf else datetime.fromtimestamp(unix_seconds, UTC)
