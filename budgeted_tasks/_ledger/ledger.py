"""One typed method for each thing that the ledger can be asked. Each is a script in `lua/`."""

import hashlib
import heapq
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from .connection import Connection
from .counting import Counts, counted
from .exchanges import (
    Beat,
    Cancelled,
    Check,
    Claimed,
    Inherited,
    Manner,
    Published,
    Reaped,
    Settled,
    Shed,
    Start,
)
from .partitions import Partitions
from .records import (
    Death,
    Ending,
    Fields,
    Json,
    Kept,
    Kind,
    News,
    Result,
    Send,
    Terms,
    Ticket,
    ms,
    present,
)

T = TypeVar("T")

#: How many rows one script may change, so that no call keeps Redis busy for long.
BATCH = 32
#: As many rows as `lua/read.lua` gives at once.
_PAGE = 100


def batches(items: Iterable[T], size: int = BATCH) -> Iterator[list[T]]:
    pending = list(items)
    return (pending[start : start + size] for start in range(0, len(pending), size))


def _sends(shown: Iterable[Json]) -> list[Send]:
    return [Send.of(each) for each in shown]


def _set(values: NamedTuple) -> Json:
    pairs = zip(values._fields, values, strict=True)
    return {name: value for name, value in pairs if not (value is None or value is False)}


class Ledger:
    """Safe to share between threads. Every method may raise `LedgerUnavailable`, and is safe to
    call again after that."""

    def __init__(self, connection: Connection, lease: float, app: str = "") -> None:
        #: `app` is this process's identity, as `lua/shared/base.lua` explains it.
        self.connection, self.lease, self.app = connection, lease, app
        self.partitions = Partitions(connection)

    def _run(
        self, partition: int, script: str, message: Kept | None = None, /, **args: Any
    ) -> Json:
        return self.partitions.run(partition, script, present(**args), message)

    def _about(self, script: str, message: Kept | None = None, /, **args: Any) -> Json:
        """Run a script in the partition of its `tag`."""
        return self._run(self.partitions.of(args["tag"]), script, message, **args)

    # Sending

    def publish(
        self,
        task: Fields,
        manner: Manner,
        message: Kept | None,
        steps: Sequence[Fields] = (),
        aliases: Mapping[str, str] | None = None,
        *,
        only_steps_in: int | None = None,
    ) -> Published:
        """The steps and aliases must all be of one partition: the task's, or `only_steps_in`."""
        args = _set(manner)
        args["task"] = task
        if steps or aliases:
            args.update(present(steps=steps or None, aliases=aliases or None))
        if only_steps_in is not None:
            args["only_steps"] = True
        partition = self.partitions.of(task["tag"]) if only_steps_in is None else only_steps_in
        reply = self.partitions.run(partition, "publish", args, message)
        reply["try_"] = reply.pop("try", 0)
        reply.pop("unreadable", None)
        if "ended" in reply:
            reply["ended"] = Send.of(reply["ended"])
        if "outcome" in reply:
            reply["outcome"] = Ending.of(reply["outcome"])
        return Published(**reply)

    def claim(
        self,
        send: str,
        tags: Sequence[str],
        *,
        cleared: Mapping[str, str] | None = None,
        outwaited: Mapping[str, str],
        group: str | None,
    ) -> Claimed:
        claimed, parts = Claimed({}, {}, []), self.partitions.split(tags)
        args = present(send=send, cleared=cleared, outwaited=outwaited, group=group, answers={})
        for partition in self.partitions.all if group else parts:
            reply = self._run(partition, "claim", tags=parts.get(partition, []), **args)
            claimed.wait.update(reply.get("wait", {}))
            claimed.clear.update(reply.get("clear", {}))
            claimed.ended.extend(_sends(reply.get("ended", ())))
        return claimed

    def withdraw(
        self,
        task: Fields,
        manner: Manner,
        steps: Sequence[str],
        running: tuple[Fields, Kept | None] | None,
    ) -> None:
        """`running` is the sender's own task, if the send was to take its place."""
        own, message = running or (None, None)
        named = {"tag": task["tag"], "try": task["try"], "send": manner.send}
        named |= {"attempt": manner.attempt, "own": own, "step": manner.how == "step" or None}
        parts = {self.partitions.of(task["tag"]): [], **self.partitions.split(steps)}
        self.partitions.each(
            lambda at: self._run(at, "withdraw", message, **named, steps=parts[at]), parts
        )

    def expose(self, tag: str, send: str, rest: Kept | None, *, ahead: bool = False) -> None:
        self._about("expose", rest, tag=tag, send=send, ahead=ahead)

    def guard(
        self,
        chord: Fields,
        send: str,
        delay: float | None,
        message: Kept | None = None,
        reason: str | None = None,
    ) -> None:
        milliseconds = None if delay is None else ms(delay)
        self._about("guard", message, **chord, send=send, delay=milliseconds, reason=reason)

    def once(
        self, tag: str, part: str | None, sender: str, chain: str, *, done: bool = False
    ) -> str:
        reply = self._about("once", tag=tag, part=part, sender=sender, chain=chain, done=done)
        return str(reply["turn"])

    # Running

    def start(
        self, ticket: Ticket, terms: Terms, *, running: bool = False, impatient: bool = False
    ) -> Start:
        args = ticket.as_json() | _set(terms)
        args["app"] = self.app
        if running or impatient:
            args.update(present(running=running, impatient=impatient))
        reply = self.partitions.run(self.partitions.of(ticket.tag), "start", args)
        reply["try_"] = reply.pop("try", None)
        reply.pop("unreadable", None)
        return Start(**reply)

    def screen(self, ticket: Ticket, terms: Terms, *, revoked: bool) -> Start:
        """Like `start`, but it starts nothing."""
        named = ticket.as_json() | {"attempt": None}
        reply = self._about(
            "start",
            **named,
            app=self.app,
            screen=True,
            host=terms.host,
            resumable=terms.resumable,
            revoked=revoked,
        )
        return Start(reply["verdict"], kept=reply.get("kept"))

    def park(self, ticket: Ticket, message: Kept | None, *, only_keep: bool = False) -> None:
        self._about("park", message, **ticket.as_json(), only_keep=only_keep)

    def finish(
        self,
        ticket: Ticket,
        ending: Json,
        at: int | None,
        report: str | None,
        result: Result | None = None,
        message: Kept | None = None,
        *,
        holds: bool = False,
        settled: bool = False,
        unheard: bool = False,
        knows: bool = False,
    ) -> tuple[Literal["done", "lost", "missing", "occupied"], Send | None]:
        args = ticket.as_json() | present(
            ending=ending,
            at=at,
            report=report,
            holds=holds,
            settled=settled,
            unheard=unheard,
            knows=knows,
        )
        if result:
            args["result"] = present(key=result.key, expires=result.expires)
        blob = result.value if result else message
        reply = self.partitions.run(self.partitions.of(ticket.tag), "finish", args, blob)
        return reply["verdict"], Send.of(reply["ended"]) if "ended" in reply else None

    def died(self, ticket: Ticket, death: Death, *, delay: float, most: int) -> None:
        told = present(outcome=death.ending.as_json(), redelivers=death.redelivers)
        self._about("died", **ticket.as_json(), death=told, delay=ms(delay), most=most)

    def beat(self, worker: str, checks: Sequence[Check], *, renews: int | None = None) -> Beat:
        """The checks must all be of one partition. A worker's own heartbeat `renews` that one."""
        attempts = [
            present(**check.ticket.as_json(), report=check.report, knows=check.knows)
            for check in checks
        ]
        partition = self.partitions.of(checks[0].ticket.tag) if renews is None else renews
        reply = self._run(
            partition, "beat", worker=worker, attempts=attempts, renews=renews is not None
        )
        news = [News.of(each or {}) for each in reply.get("news", ())]
        held, last_cancel = reply.get("held", ()), reply.get("last_cancel", 0)
        return Beat(news, reply.get("heard", True), held, last_cancel)

    def let_go(self, worker: str, rows: Sequence[str]) -> None:
        for partition, part in self.partitions.split(rows).items():
            self._run(partition, "leave", worker=worker, rows=part)

    def leave(self, worker: str) -> None:
        self.partitions.each(lambda at: self._run(at, "leave", worker=worker, exits=True))

    def announce(self, partition: int, tasks: Mapping[str, tuple[Kind, str]]) -> str:
        """Say each task's kind and traits. Returns the key of the names, which `reap` takes."""
        key = "n:" + hashlib.sha256(ascii(sorted(tasks)).encode()).hexdigest()[:24]
        for batch in batches(([name, *said] for name, said in tasks.items()), 500):
            self._run(partition, "announce", app=self.app, key=key, tasks=batch)
        return key

    # Stopping and settling

    def cancel(
        self,
        tags: Sequence[str],
        *,
        by: str,
        reason: str | None = None,
        force: bool = False,
        signal: int | None = None,
        revoke: bool = False,
        releases: bool = False,
    ) -> Cancelled:
        how = present(force=force, signal=signal, revoke=revoke, releases=releases)
        how |= present(by=by, reason=reason)
        parts = self.partitions.split(tags)
        replies = [
            self.connection.run("cancel", {"tags": parts[at], **how}, None, at) for at in parts
        ]
        ours = {
            tag: tag in each.get("plain", ()) for each in replies for tag in each.get("ours", ())
        }
        # On a Cluster, one round of calls serves for all the flags.
        orders = {
            at: text
            for at, each in zip(parts, replies, strict=True)
            for text in each.get("spreads", ())
        }
        if raised := [
            flag for text in orders.values() for flag in json.loads(text)["args"]["raised"]
        ]:
            replies += self.partitions.spread("cancel", {"raised": raised, **how}, orders)
        ended = _sends(shown for each in replies for shown in each.get("ended", ()))
        return Cancelled(ours, ended)

    def reap(self, partition: int, worker: str, names: str) -> Reaped:
        batch = max(BATCH // len(self.partitions.all), 4)  # A round of all partitions stays short.
        reply = self._run(partition, "reap", worker=worker, app=self.app, names=names, batch=batch)
        taken, released = _sends(reply.get("taken", ())), _sends(reply.get("released", ()))
        held_up = {(send, chain) for send, chain in reply.get("held_up", ())}
        dead, forgotten = reply.get("dead"), "forgotten" in reply
        return Reaped(taken, dead, reply["more"], reply["workers"], released, held_up, forgotten)

    def shed(self, partition: int, most: int | None, *, unlisted: bool = False) -> Shed:
        """`most` is for the whole ledger."""
        neighbours = self.connection.neighbours_of(partition)
        share = None if most is None else most / len(self.partitions.all)
        args = present(most=share, batch=BATCH, neighbours=neighbours, unlisted=unlisted)
        reply = self._run(partition, "shed", **args)
        return Shed(**{name: reply[name] for name in Shed._fields if name in reply})

    def bury(self, send: Send, ending: Ending) -> Send | None:
        named = {"tag": send.tag, "send": send.send, "attempt": send.attempt.id}
        reply = self._about("bury", **named, worker=send.holder, ending=ending.as_json())
        return Send.of(reply["ended"]) if "ended" in reply else None

    def inherit(
        self,
        source: Send,
        ending: Ending,
        steps: Sequence[Fields],
        *,
        known_only: bool,
        beside: Iterable[str] = (),
        since: int | None = None,
        holds: bool = False,
    ) -> Inherited:
        found = Inherited([], [], [])
        args = present(source=source.tag, send=source.send, outcome=ending.as_json(), since=since)
        args |= present(unsure=source.attempt.dead, beside=dict.fromkeys(beside, True), holds=holds)
        args |= present(unsent=source.is_unsent and not holds)
        parts = self.partitions.split(steps, lambda step: step["tag"])
        for number, (partition, part) in enumerate(parts.items()):
            only = known_only and not found.known
            reply = self._run(partition, "inherit", steps=part, known_only=only, **args)
            found.taken.extend(reply.get("taken", ()))
            found.stale.extend(reply.get("stale", ()))
            found.held.extend(_sends(reply.get("held", ())))
            found = found._replace(known=found.known or reply["known"])
            if (known_only and not found.known) or (number == 0 and reply.get("beaten")):
                break
        return found

    def plain_ended(self, tag: str, send: str, ending: Ending, *, found: bool = False) -> None:
        self._about("plain_ended", tag=tag, send=send, outcome=ending.as_json(), found=found)

    def settled(self, worker: str | None, settled: Sequence[Settled]) -> None:
        self.settled_as_json(worker, [each.as_json() for each in settled])

    def settled_as_json(self, worker: str | None, rows: Sequence[Json]) -> None:
        parts = self.partitions.split(rows, lambda row: row["tag"])
        self.partitions.each(
            lambda at: self._run(at, "settled", worker=worker, rows=parts[at]), parts
        )

    def messages_restored(self, worker: str) -> None:
        self._run(0, "settled", dead=worker, app=self.app)

    # Reading

    def read(self, tags: Sequence[str], watch: float | None = None) -> list[Send | Counts]:
        """With no tags, it only shows that the ledger answers. The next change of each is
        announced if it comes within `watch` seconds."""
        options = {"watch": ms(watch)} if watch else {}
        found: list[Send | Counts] = []
        scopes: list[Json] = []
        for partition, part in (self.partitions.split(tags) or {0: []}).items():
            reply = self._run(partition, "read", tags=part, **options)
            found += _sends(reply.get("found", ()))
            scopes += reply.get("scopes", ())
        return found + counted(self.partitions, scopes, options) if scopes else found

    def reread(self, send: Send) -> Send | None:
        reply = self._run(self.partitions.of(send.tag), "read", tags=[send.tag], send=send.send)
        return next(iter(_sends(reply.get("found", ()))), None)

    def scan(self, indexes: Sequence[str]) -> Iterator[list[Send]]:
        """The sends that are in all these indexes, newest first, page by page."""
        scans = (self._scan(partition, indexes) for partition in self.partitions.all)
        merged = heapq.merge(*scans, key=lambda send: -send.created)
        while page := list(itertools.islice(merged, _PAGE)):
            yield page

    def _scan(self, partition: int, indexes: Sequence[str]) -> Iterator[Send]:
        page: Json | None = {}
        while page is not None:
            reply = self._run(partition, "read", indexes=indexes, **page)
            page = reply.get("next")
            yield from _sends(reply.get("found", ()))

    def exposed(self, send: str, chain: str) -> list[Send]:
        """Some of a workflow's steps in that chain that come straight after a plain task."""
        replies = (self._run(at, "exposed", tag=chain, send=send) for at in self.partitions.all)
        return _sends(shown for reply in replies for shown in reply.get("found", ()))

    def messages(self, sends: Sequence[Send]) -> list[Kept | None]:
        found: dict[str, Kept] = {}
        wanted = self.partitions.split((send for send in sends if send.kept), lambda send: send.tag)
        for partition, part in wanted.items():
            for batch in batches(part):
                rows = [{"tag": send.tag, "send": send.send} for send in batch]
                reply = self._run(partition, "message", rows=rows)
                blobs = [b"", *reply["blobs"]]
                for send, message, place in zip(batch, blobs[1:], reply["places"], strict=False):
                    if message:
                        found[send.tag] = Kept(message, blobs[place] or b"")
        return [found.get(send.tag) for send in sends]
