"""What `doctor` makes of the limits of each layer. No I/O."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rich.filesize import decimal

from .._engine.ladder import SHORTCOMINGS
from .._ledger.census import Holding
from .words import duration, plural

#: Seconds by which a host's clock may differ from the ledger's without remark.
MAX_OFFSET = 1.0


class Finding(NamedTuple):
    #: "danger" can lose work or repeat it.
    level: Literal["ok", "warning", "danger"]
    subject: str
    problem: str
    fix: str = ""


class TaskLimits(NamedTuple):
    """In seconds, with `math.inf` for no limit."""

    name: str
    budgeted: bool = True
    budget: float = math.inf
    grace: float = 0
    soft: float = math.inf
    hard: float = math.inf
    acks_late: bool = False
    resumable: bool = False
    #: The wait before its first retry, if it is known to retry.
    retry_delay: float = 0

    @property
    def ladder(self) -> float:
        """When the ladder's last rung comes."""
        return self.budget + 2 * self.grace

    @property
    def longest(self) -> float:
        return min(self.ladder, self.hard)


def of_task(task: TaskLimits) -> Iterator[Finding]:
    if task.hard <= task.soft < math.inf:
        yield Finding(
            "warning",
            task.name,
            f"Its soft_time_limit of {duration(task.soft)} is not before its time_limit of "
            f"{duration(task.hard)}, so it is killed with no warning",
            "Set soft_time_limit below time_limit",
        )
    if task.retry_delay and task.retry_delay >= task.budget:
        yield Finding(
            "warning",
            task.name,
            f"Its retry delay of {duration(task.retry_delay)} is not within its budget of "
            f"{duration(task.budget)}, which covers its retries too. So a retry ends timed_out",
            "Shorten the delay, or raise the budget to cover every try and the waits between them",
        )
    # A resumable task is queued again before Celery's limits, and goes on.
    if task.budget == math.inf or task.resumable:
        return
    budget = f"its budget of {duration(task.budget)}"
    fix = f"Remove time_limit, or raise it to {math.ceil(task.ladder)} (the budget and two graces)"
    if task.hard <= task.budget:
        problem = f"A time_limit of {duration(task.hard)} kills it within {budget}"
        yield Finding("danger", task.name, problem, fix)
    elif task.hard < task.ladder:
        problem = f"A time_limit of {duration(task.hard)} cuts short its cleanup after {budget}"
        yield Finding("warning", task.name, problem, fix)
    if task.soft <= task.budget:
        yield Finding(
            "warning",
            task.name,
            f"A soft_time_limit of {duration(task.soft)} interrupts it within {budget}, wherever "
            "it is, rather than at a safe point",
            f"Remove soft_time_limit, or raise it to {math.ceil(task.budget + task.grace)}",
        )


def _some(tasks: Sequence[TaskLimits]) -> str:
    more = f" and {len(tasks) - 3} more" if len(tasks) > 3 else ""
    return ", ".join(task.name for task in tasks[:3]) + more


def of_broker(tasks: Sequence[TaskLimits], setting: str, timeout: float) -> Iterator[Finding]:
    """`setting` is "visibility_timeout" or "consumer_timeout": the time allowed for an ack."""
    rabbit, limit = setting == "consumer_timeout", f"{setting} of {duration(timeout)}"
    over = [task for task in tasks if timeout < task.longest < math.inf]
    enough = math.ceil(max((task.longest for task in over), default=0))
    fix = f"Set broker_transport_options = {{'visibility_timeout': {2 * enough}}} in every app"
    if rabbit:
        fix = (
            f"Set consumer_timeout = {2000 * enough} in rabbitmq.conf. RabbitMQ does not tell "
            "clients its value: if you have raised it, pass --consumer-timeout"
        )
    by_outcome = defaultdict(list)
    for task in over:
        by_outcome[_overrun(task, rabbit)].append(task)
    for (harmful, outcome), named in by_outcome.items():
        problem = f"{_some(named)} may outlast the {limit}. {outcome}"
        yield Finding("danger" if harmful else "warning", "Broker", problem, fix)
    if endless := [task for task in tasks if task.acks_late and task.longest == math.inf]:
        problem = f"With acks_late and no limit, {_some(endless)} may outlast the {limit}"
        yield Finding("warning", "Broker", problem, "Give each a budget or a time_limit below it")
    if not (over or endless):
        yield Finding("ok", "Broker", f"No task's limit is beyond the {limit}")


def _overrun(task: TaskLimits, rabbit: bool) -> tuple[bool, str]:
    if not task.acks_late:
        fate = "make RabbitMQ close the worker's channel" if rabbit else "are delivered twice"
        return False, f"Messages that the worker has prefetched meanwhile {fate}"
    if rabbit:
        return True, "With acks_late, RabbitMQ then closes the channel, which stops the worker"
    if task.budgeted:
        return (
            False,
            "With acks_late it is delivered again, and only the ledger holds the copy back",
        )
    return True, "With acks_late, a plain task then runs twice at once"


def of_redis(
    subject: str, info: Mapping[str, Any], save: str | None, *, ledger: bool
) -> Iterator[Finding]:
    """`info` is what INFO gives, and `save` the setting of that name, where they are allowed."""
    holds = "cancels, states and the record of effects" if ledger else "queued tasks"
    policy, most = info.get("maxmemory_policy"), info.get("maxmemory")
    fix = "Set maxmemory-policy noeviction"
    if policy is None:
        fix = "Allow INFO (+info), or check by hand that maxmemory-policy is noeviction"
        yield Finding("warning", subject, "It does not tell its eviction policy", fix)
    # The volatile policies evict keys that expire: all of the ledger's, none of the broker's.
    elif policy == "noeviction" or (policy.startswith("volatile") and not ledger):
        yield Finding("ok", subject, f"Its eviction policy is {policy}")
    else:
        when = "when memory is full" if most else "as soon as it has a maxmemory and reaches it"
        problem = f"Its eviction policy is {policy}, so it drops {holds} {when}"
        yield Finding("danger", subject, problem, f"{fix}, and keep caches on another server")
    if most and (share := info["used_memory"] / most) > 0.9:
        yield Finding("warning", subject, f"It uses {share:.0%} of its memory", "Raise maxmemory")

    fix = "Set appendonly yes"
    if info.get("aof_enabled"):
        yield Finding("ok", subject, "Its persistence is an append-only file")
    elif "aof_enabled" not in info:
        fix = "Allow INFO (+info), or check by hand that appendonly is yes"
        yield Finding("warning", subject, "It does not tell whether it has persistence", fix)
    elif save == "":
        yield Finding("danger", subject, f"It has no persistence: a restart loses {holds}", fix)
    else:
        kind = "snapshots alone" if save else "snapshots at best (CONFIG is forbidden)"
        problem = f"Its persistence is {kind}: a crash loses the latest {holds}"
        yield Finding("warning", subject, problem, fix)


def of_holdings(subject: str, held: Mapping[str, Holding]) -> Finding:
    kinds = sorted(held.items(), key=lambda item: -item[1].bytes)
    parts = [f"{kind} {decimal(size)} in {plural(keys, 'key')}" for kind, (keys, size) in kinds]
    total = decimal(sum(each.bytes for each in held.values()))
    problem = f"It holds about {total}: {'; '.join(parts)}" if held else "It is empty"
    return Finding("ok", subject, problem)


def of_clock(subject: str, offset: float) -> Iterator[Finding]:
    if abs(offset) > MAX_OFFSET:
        yield Finding(
            "warning",
            subject,
            f"Its clock is {duration(abs(offset))} {'ahead of' if offset > 0 else 'behind'} the "
            "ledger's. Budgets allow for that, but eta, countdown, expires and deadline= do not",
            "Run NTP on both hosts",
        )


def of_worker(
    name: str, reply: Mapping[str, Any], *, version: str, connected: bool
) -> Iterator[Finding]:
    if "version" not in reply:
        problem = "It lacks budgeted_tasks, so what it runs heeds no deadline and no cancel"
        yield Finding("warning", name, problem, "Deploy code that calls install(app) to it")
        return
    if not connected:
        its_own = f". It uses {reply['ledger']}" if "ledger" in reply else ""
        yield Finding(
            "danger",
            name,
            f"It is not connected to this ledger, so cancels do not reach it{its_own}",
            "Check that it reaches Redis, with the same budget_redis_url and budget_key_prefix",
        )
    if reply["pool"] in SHORTCOMINGS:
        fix = "Use the prefork pool, or give every blocking call a timeout from clamp()"
        yield Finding("warning", name, SHORTCOMINGS[reply["pool"]], fix)
    else:
        yield Finding("ok", name, f"Its {reply['pool']} pool can enforce every limit")
    if reply["version"] != version:
        problem = f"It has budgeted_tasks {reply['version']}, and this host has {version}"
        yield Finding("warning", name, problem, "Finish the upgrade, workers first")
    yield from of_clock(name, reply["clock_offset"])
