"""What the ledger takes and gives, as typed values. Times are Unix milliseconds on Redis's clock.

docs/ledger.md says how they are stored.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Required, TypedDict

Json = dict[str, Any]
Phase = Literal["waiting", "ready", "running", "orphaned", "resending", "settling", "done"]
Kind = Literal["plain", "budgeted", "resumable"]
#: How an ending came about, where that changes its settling or its wording.
Cause = Literal[
    "soft",  # Celery's own soft_time_limit.
    "hard",  # Celery's own time_limit.
    "cut",  # The task completed, but its workflow will not go on.
    "adopted",  # Its process died after storing the result.
    "displaced",  # Another send took its id.
    "unsent",  # A chord's sender did not send all the members.
    "expires",  # From here on: why it did not start.
    "deadline",
    "eta",
    "needs",
    "amnesia",
]


def ms(seconds: float) -> int | None:
    return None if seconds == math.inf else math.ceil(seconds * 1000 - 0.001)


def present(**given: Any) -> Json:
    """The fields that are set. To Lua, JSON's null is not nil, and a row stays small."""
    return {name: value for name, value in given.items() if not (value is None or value is False)}


def is_named(send: str) -> bool:
    """Whether a send goes by its workflow's token. `lua/shared/rows.lua` explains the others."""
    return send[:1] not in ("", "~")


class Ending(NamedTuple):
    """How an attempt or a send ended."""

    #: A final state. For an attempt also "queued", for another one; or "lost", if it has no say.
    state: str
    reason: str | None = None
    #: The name of the exception that ended the task. Its text may hold secrets.
    error: str | None = None
    forced: bool = False
    by: str | None = None
    cause: Cause | None = None
    #: The task's own process has stored the failure, and called its hooks and error callbacks.
    traced: bool = False
    #: For "queued": no message is on its way, so the ledger must send one.
    resend: bool = False
    #: For "hard": the task's `time_limit`, in seconds.
    limit: float | None = None
    #: For a step that takes a failure: the id of the task that failed, which has the error.
    culprit: str | None = None
    #: For a failure that the result backend lacks: its exception, until the ending is settled.
    raised: str | None = None

    # The ledger adds the rest.
    at: int = 0
    #: When the task was asked to stop, and with which signal.
    asked: int | None = None
    signal: int | None = None
    #: For "needs": how much that was.
    needs: int = 0
    #: For a step that was never sent: the tag of the task whose ending it took.
    source: str | None = None
    #: Another task was sending it, and the ledger refused that.
    at_send: bool = False
    #: It came after the attempt had been taken for dead, and replaces `unknown`.
    replaces: bool = False

    @property
    def stops(self) -> bool:
        """Whether the task was kept from its own ending."""
        return self.state not in ("completed", "failed", "queued")

    def as_json(self) -> Json:
        found = {name: value for name, value in zip(self._fields, self, strict=True) if value}
        if self.reason:
            found["reason"] = self.reason[:1000].encode(errors="replace").decode()
        return found

    @classmethod
    def of(cls, stored: Json) -> "Ending":
        return cls(**{name: stored[name] for name in cls._fields if name in stored})


class Cancel(NamedTuple):
    """The cancel that the ledger has judged to apply."""

    at: int
    reason: str | None = None
    by: str | None = None
    #: Whether it reaches the task's subtasks too, which a revoke does not.
    subtasks: bool = False
    #: Whether the soft and the hard limit follow.
    ladder: bool = False
    #: The signal that terminate was given, and when.
    signal: int | None = None
    signalled: int = 0
    #: For a block or a group: one of its tasks has been resumed since.
    resumed: bool = False

    @classmethod
    def of(cls, stored: Json | None) -> "Cancel | None":
        return cls(**{k: stored[k] for k in cls._fields if k in stored}) if stored else None


class Death(NamedTuple):
    """What a worker saw of the end of one of its pool processes."""

    ending: Ending
    #: Whether the broker will deliver the message again.
    redelivers: bool = False


class LastAttempt(NamedTuple):
    id: str = ""
    #: `acks_late`; `retry_on_worker_lost`.
    redelivers: bool = False
    survives: bool = False
    #: Why its pool may leave it `stopping`.
    note: str | None = None
    #: How far the ledger's clock is ahead of its host's, if that is much.
    offset: int = 0
    #: Its process died, or was taken to have.
    dead: bool = False
    death: Death | None = None

    @classmethod
    def of(cls, stored: Json) -> "LastAttempt":
        given = {name: stored[name] for name in cls._fields if name in stored}
        if death := stored.get("death"):
            given["death"] = Death(Ending.of(death["outcome"]), death.get("redelivers", False))
        return cls(**given)


#: What a sender asks for. `try` is the time of this try; a step that waits has none.
Fields = TypedDict(
    "Fields",
    {
        "tag": Required[str],
        "id": Required[str],
        "name": Required[str],
        "try": int,
        "kind": Kind,
        "scopes": str,
        "outer": int,
        "chain": str,
        "since": int,
        "deadline": int,
        "limits": Mapping[str, int | None],
        "own": int,
        "eta": int,
        "expires": int,
        "labels": Mapping[str, str],
        "queue": str,
        "route": str,
        "parent_id": str,
        "root_id": str,
        "root": str,
        "group_id": str,
        "job": str,
        "job_id": str,
        "quiet": bool,
        "waited": bool,
        "keeps": bool,
    },
    total=False,
)


@dataclass(frozen=True, kw_only=True)
class Send:
    """One send of a task, as its row stood when it was read."""

    tag: str
    id: str
    name: str
    #: Its workflow's token, which tells it from other sends under the same id.
    send: str
    phase: Phase
    outcome: Ending | None = None
    #: It has lost its id, or has yet to get it; or which send is next to get it.
    aside: bool = False
    next: str | None = None
    #: The send that has asked for its id, and may take that at any moment once this one has ended.
    reserved: str | None = None

    kind: Kind = "budgeted"
    #: The scopes around it; how many of them are its senders'; the one that its id cancels.
    scopes: str = ""
    outer: int = 0
    chain: str | None = None
    deadline: float = math.inf
    own: float = math.inf
    labels: Mapping[str, str] = field(default_factory=dict)
    queue: str | None = None
    route: str | None = None
    parent_id: str | None = None
    root_id: str | None = None
    root: str | None = None
    group_id: str | None = None
    job_id: str | None = None
    #: `ignore_result`.
    quiet: bool = False
    #: If its id was sent again: the time before which cancels are forgotten.
    since: int | None = None
    #: Steps wait on it; it is resumable, or was sent beneath or after a task that is.
    waited: bool = False
    keeps: bool = False
    #: When it was last resumed, and the last deadline that a resume gave it.
    resumed: int | None = None
    renewed: int | None = None
    #: A resume has yet to send it; it is a step that was given its message after it had ended.
    held: bool = False
    handed: bool = False

    #: The time of its newest try, which is 0 for a step that is yet to be sent.
    try_: int = 0
    #: The last try that started.
    ran: int | None = None
    #: The try of which the ledger has a copy to send, if the task needs another attempt.
    copy: int | None = None
    created: int = 0
    queued: int | None = None
    started: int | None = None
    attempts: int = 0
    #: The task that had the row before `replace`, and the times of the one that has it now.
    replaced: Json | None = None
    attempt: LastAttempt = LastAttempt()  # noqa: RUF009 (it is a tuple)
    #: The name of the last worker that had it; the id of the one that holds the row now.
    worker: str | None = None
    holder: str | None = None
    #: How many processes have died at it since its last progress, or since its outcome.
    deaths: int = 0
    #: How an attempt that had lost its say ended.
    late: str | None = None
    #: It ended while the broker had its message.
    undelivered: bool = False
    #: The result backend may still have an earlier send's result.
    follows: bool = False
    #: Whether its message is kept, and the hash of its chord's body.
    kept: Literal["whole", "part", "large"] | None = None
    body: str | None = None
    report: str = "{}"
    confirmed: int = 0
    reviews: Sequence[Json] = ()

    # Not stored with the row.
    cancel: Cancel | None = None
    doubts: Sequence[str] = ()
    #: The requests that have moved `deadline`; where that stood at its ending, if it has moved.
    extensions: Sequence[Json] = ()
    had: int | None = None
    #: Its process is dead, and no worker is left to say so.
    abandoned: bool = False
    #: Only other workers know its task.
    foreign: bool = False

    @classmethod
    def of(cls, shown: Json) -> "Send":
        row = {**shown["row"], **shown}
        given = {name: row[name] for name in _STORED.intersection(row)}
        given.update(try_=row["try"], cancel=Cancel.of(row.get("cancel")))
        if "outcome" in row:
            given["outcome"] = Ending.of(row["outcome"])
        if "attempt" in row:
            given["attempt"] = LastAttempt.of(row["attempt"])
        return cls(**given)

    @property
    def ending(self) -> Ending:
        assert self.outcome is not None, f"{self} has not ended"
        return self.outcome

    @property
    def has_id(self) -> bool:
        """Whether the id's one result is this send's to store."""
        return not self.aside and self.next is None

    @property
    def is_unsent(self) -> bool:
        return self.try_ == 0

    def gives_way_to(self, state: str) -> bool:
        """Whether a result in that state, if one is stored, came before its ending. A worker that
        lacks the library has run it, or a plain task before it has failed in an outage."""
        if self.undelivered:
            return state in ("completed", "failed")
        return state == "failed" and self.is_unsent and not self.ending.source

    def came_after(self, stored_at: float) -> bool:
        """Whether it was sent after a result that has this date, on the clock of its last attempt's
        host. That result is then an earlier send's, whose row is gone."""
        sent = min(self.queued or 0, self.started or math.inf) if is_named(self.send) else 0
        return stored_at * 1000 + self.attempt.offset < sent - _CLOCKS_DIFFER

    def __str__(self) -> str:
        return f"{self.name}[{self.id}]"


#: By how many milliseconds a host's clock may be out with no `offset`: see `lua/shared/base.lua`.
_CLOCKS_DIFFER = 300
_STORED = frozenset(each.name for each in fields(Send))


class Kept(NamedTuple):
    """A task's message, for settling or sending it again. The chord body that it shares with
    other messages is apart."""

    message: bytes
    body: bytes = b""
    #: Whether it has the task's arguments; whether it lacks them only because of their size.
    whole: bool = False
    large: bool = False


class Result(NamedTuple):
    """An entry for a result backend that is the ledger's own Redis."""

    key: str
    value: bytes
    #: Seconds.
    expires: int | None


class Ticket(NamedTuple):
    """Names one attempt at one try of a send."""

    tag: str
    send: str
    #: `None` if the message does not say.
    try_: int | None
    attempt: str
    worker: str

    def as_json(self) -> Json:
        tag, send, try_, attempt, worker = self
        named: Json = {"tag": tag, "send": send, "attempt": attempt, "worker": worker}
        if try_ is not None:
            named["try"] = try_
        return named


class Terms(NamedTuple):
    """What a start must know of the task and its worker."""

    host: str | None = None
    budget: int | None = None
    needs: int | None = None
    learns: bool = False
    redelivers: bool = False
    survives: bool = False
    resumable: bool = False
    note: str | None = None
    arguments: int | None = None
    #: The time on its host's own clock, by which Celery will date its result.
    clock: int | None = None


class News(NamedTuple):
    """What an attempt should know."""

    cancel: Cancel | None = None
    #: A caller has sent its id again.
    superseded: bool = False
    #: Redis has lost its start.
    missing: bool = False
    #: It has lost its row; but its ending may still come `late`, once `settling` is over.
    lost: bool = False
    late: bool = False
    settling: bool = False
    #: It has lost its row only because `cancel` has ended the workflow that replaced it.
    replaced: bool = False
    #: Its worker is shutting down.
    drain: bool = False
    #: The shared deadline and its own, where an extension has moved them.
    deadline: int | None = None
    own: int | None = None

    @classmethod
    def of(cls, told: Json) -> "News":
        flags = {name: told[name] for name in cls._fields[1:] if name in told}
        return cls(Cancel.of(told.get("cancel")), **flags)

    def latest_deadlines(self, other: "News") -> "News":
        """News can overtake earlier news, and deadlines only move later."""
        return self._replace(
            deadline=max(self.deadline or 0, other.deadline or 0) or None,
            own=max(self.own or 0, other.own or 0) or None,
        )

    def as_json(self) -> Json:
        return present(**{**self._asdict(), "cancel": self.cancel and self.cancel._asdict()})
