"""What the ledger's calls take and give, besides the records themselves."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from .records import Ending, Json, News, Send, Ticket, ms, present

How = Literal["call", "step", "retry", "resend", "seen"]


class Manner(NamedTuple):
    """How a send comes about. `lua/publish.lua` explains each field."""

    how: How
    send: str
    attempt: str | None = None
    worker: str | None = None
    replaces: bool = False
    again: bool = False
    unrecorded: bool = False
    bare: bool = False
    detached: bool = False
    group: str | None = None
    aside: bool = False
    traits: str | None = None
    workflow: str | None = None
    joins_by_id: bool = False
    within: str | None = None


class Published(NamedTuple):
    """The reply to a send. `lua/publish.lua` explains the verdicts."""

    verdict: Literal["send", "refuse", "drop", "conflict", "traits", "whole", "keeps", "steps"]
    send: str = ""
    try_: int = 0
    since: int = 0
    deadline: float = math.inf
    aside: bool = False
    plain: bool = False
    ended: Send | None = None
    outcome: Ending | None = None
    id: str = ""
    traits: str = ""


class Start(NamedTuple):
    """The reply to a start. `lua/start.lua` explains the verdicts."""

    verdict: Literal["run", "refuse", "drop", "missing", "soon", "dying", "busy", "forgotten"]
    send: str = ""
    try_: int | None = None
    #: The shared deadline as it was set, and as it has been extended.
    deadline: float = math.inf
    moved: int | None = None
    own: float | None = None
    kept: str | None = None
    follows: bool = False
    superseded: bool = False
    doubts: Sequence[str] = ()


class Check(NamedTuple):
    """An attempt's entry in a heartbeat."""

    ticket: Ticket
    report: str | None = None
    #: It knows that its id was sent again, and will store no result.
    knows: bool = False


class Beat(NamedTuple):
    news: list[News]
    #: Whether Redis sees the worker's subscription.
    heard: bool
    #: Some of the rows that the worker holds, each as its tag followed by its send.
    held: Sequence[str]
    #: When any task was last cancelled, in Unix milliseconds.
    last_cancel: int


class Reaped(NamedTuple):
    taken: list[Send]
    #: A dead worker whose messages are to be put back in their queues.
    dead: str | None
    more: bool
    #: How many workers ask the same.
    workers: int
    #: Endings that are another app's to settle, but whose results may be awaited in our backend.
    released: list[Send]
    #: For cancelled steps that are yet to be sent: the workflow's token, and a chain around them.
    held_up: set[tuple[str, str]]
    #: Redis has lost what this worker said of its tasks.
    forgotten: bool = False


class Shed(NamedTuple):
    #: Whether to ask again at once; or else within moments, since a limit may be near.
    more: bool
    soon: bool = False
    #: The tags of the jobs whose records may no longer be needed.
    jobs: Sequence[str] = ()
    #: There are too many rows that have no status.
    unlisted: bool = False
    #: There are too many of the small keys that outlast their rows, and these are the oldest.
    leftovers: Sequence[str] = ()


class Cancelled(NamedTuple):
    #: The tags whose task the ledger answers for, each with whether that is a plain task.
    ours: dict[str, bool]
    ended: list[Send]


class Claimed(NamedTuple):
    #: By tag, how each id stands that an earlier send has yet to let go of.
    wait: dict[str, str]
    #: The tags whose results must be deleted. Then `claim` takes this as `cleared`.
    clear: dict[str, str]
    ended: list[Send]


class Inherited(NamedTuple):
    #: The ids that have taken the ending.
    taken: list[str]
    #: Those of them that may still have an earlier send's result.
    stale: list[str]
    #: The rows that the caller must let go of, once it has stored their results.
    held: list[Send]
    #: Whether any step had a row.
    known: bool = False


class Settled(NamedTuple):
    send: Send
    #: Hand it back instead, to be due after this many seconds.
    again: float | None = None
    #: The state that the result backend has proved in place of its outcome.
    state: str | None = None

    def as_json(self) -> Json:
        send = self.send
        return present(
            tag=send.tag,
            send=send.send,
            phase=send.phase,
            at=send.outcome and send.outcome.at,
            again=None if self.again is None else ms(self.again),
            state=self.state,
        )
