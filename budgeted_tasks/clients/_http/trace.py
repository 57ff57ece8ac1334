"""The record of one request, and what it means in plain words. No I/O."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ..._scopes.values import span

Phase = Literal[
    "pool", "dns", "connect", "proxy", "tls", "send", "first_byte", "headers", "body", "backoff"
]
SafeNext = Literal["send_again", "retry_once", "ask_status", "unknown", "answered"]

_REACH = "Check that the host can be reached"
_HANDLER = "The host was reached: check the server's handler"
_STALLS: dict[Phase, str] = {
    "pool": "waiting for a free connection in the pool. Check its size, and for unclosed responses",
    "dns": f"looking up the host's name (DNS). {_REACH}: its name and the resolver",
    "connect": f"connecting. {_REACH}: its address, port, firewall and any proxy",
    "proxy": f"waiting for the proxy to open a tunnel. {_REACH} from the proxy",
    "tls": f"in the TLS handshake. {_REACH}, and that this port speaks TLS",
    "send": f"sending the request. {_HANDLER}, and the size of the upload",
    "first_byte": f"waiting for the first byte of the reply. {_HANDLER}",
    "headers": f"reading the reply's headers. {_HANDLER}",
    "body": "reading a slow body. Check its size, and how fast the server produces it",
    "backoff": "waiting to retry. Check the back-off, and why the last attempt failed",
}
ADVICE: dict[SafeNext, str] = {
    "send_again": "The request was never sent, so it is safe to send again.",
    "retry_once": "It only reads, so one retry is safe if the budget allows.",
    "ask_status": "The write may have happened: ask for its status by its idempotency key.",
    "unknown": "The write may have happened: its outcome is unknown, so do not repeat it.",
    "answered": "The server has answered the write, so do not repeat it.",
}
_TIMES = ("dns", "connect", "tls", "first_byte", "end")


@dataclass
class Trace:
    """One request. Times are seconds from the start of the call, redirects and retries included;
    a phase that did not happen has `None`. Holds no query string, credentials, header or body."""

    method: str
    #: With the port, if the URL has one.
    host: str
    path: str
    dns: float | None = None
    connect: float | None = None
    tls: float | None = None
    first_byte: float | None = None
    end: float | None = None
    status: int | None = None
    #: Whether any byte of the call may have left, in this request or in one that led to it.
    sent: bool = False
    #: The limits in force, in seconds. "budget" is the time that was left.
    limits: dict[str, float] = field(default_factory=dict)
    #: The last phase that began.
    phase: Phase = "pool"
    #: The name of the exception's class, if the request failed.
    error: str | None = None
    #: The key in `limits` of the one that ran out.
    timed_out: str | None = None
    #: After a failure, what the caller may do.
    safe_next: SafeNext | None = None

    @property
    def request(self) -> str:
        return f"{self.method} {self.host}{self.path}"

    @property
    def advice(self) -> str:
        """`safe_next` as a sentence."""
        return ADVICE[self.safe_next] if self.safe_next else ""

    def explain(self) -> str:
        """Which phase the request failed in, what to check, and what is safe next."""
        what = "failed"
        if self.timed_out == "budget":
            what = "was cut off"
        elif self.timed_out in self.limits:
            what = f"hit its {span(self.limits[self.timed_out])} {self.timed_out} limit"
        stall = _STALLS[self.phase]
        if self.timed_out is None:
            stall = stall.partition(". ")[0].replace("a slow", "the")
        return f"{self.request} {what} after {span(self.end or 0)}, {stall}. {self.advice}"

    def as_dict(self) -> dict[str, Any]:
        """As plain JSON values, without those that are absent."""
        fields = vars(self) | {"limits": dict(self.limits)}
        return {name: value for name, value in fields.items() if value is not None}

    def __str__(self) -> str:
        values = self.as_dict()
        words = [f"{name}={values[name]:.3f}" for name in _TIMES if name in values]
        words += [f"{name}_limit={limit:g}" for name, limit in self.limits.items()]
        shown = ["status", "sent"]
        if self.error:
            shown += ["error", "phase", "timed_out", "safe_next"]
        words += [f"{name}={values[name]}" for name in shown if name in values]
        return " ".join([self.request, *words])
