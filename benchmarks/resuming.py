"""What `iterate` and `effect` cost in a real worker, and that a long loop's size stays flat.

Run from the top of the repository: python -m benchmarks.resuming
"""

import argparse
import time
from importlib import import_module
from unittest import mock

import psutil
import redis
from celery import shared_task

import budgeted_tasks as bt
from tests.harness import Stack

MODULE = "benchmarks.resuming"


def numbers(count, batch=None):
    def source(after):
        return range(0 if after is None else after + 1, count)

    return bt.iterate("numbers", source, key=int, batch=batch)


def loop(count, batch=None):
    for _ in numbers(count * (batch or 1), batch):
        pass


def effects(count):
    for number in range(count):
        bt.effect(number, lambda token: None)


WORK = {"item": loop, "batch of 500": lambda count: loop(count, 500), "effect": effects}


@shared_task(base=bt.BudgetedTask, resumable=True)
def cost(kind, count):
    """Counts every write to a Redis socket in the process, heartbeats included."""
    send, trips = redis.Connection.send_packed_command, 0

    def counted(*args, **kwargs):
        nonlocal trips
        trips += 1
        return send(*args, **kwargs)

    with mock.patch.object(redis.Connection, "send_packed_command", counted):
        began = time.perf_counter()
        WORK[kind](count)
        return trips / count, (time.perf_counter() - began) / count


@shared_task(base=bt.BudgetedTask, resumable=True)
def sizes(count, url):
    client, samples = redis.Redis.from_url(url), []
    marks = {count // 100, count // 10, count // 2, count}
    for number in numbers(count):
        if number + 1 in marks:
            keys = client.keys("budget:*")
            size = sum(client.memory_usage(key) or 0 for key in keys)
            samples.append((number + 1, psutil.Process().memory_info().rss, len(keys), size))
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000, help="in the long loop")
    parser.add_argument("--samples", type=int, default=5000, help="for each cost")
    options = parser.parse_args()
    with Stack(MODULE, kind="redis", budget_lease=10) as stack:
        stack.worker(concurrency=1)
        rows = sizes.delay(options.items, stack.redis.url).get()
        print("| After items | Worker's memory | Ledger keys | Ledger size |")
        print("| --- | --- | --- | --- |")
        for items, memory, keys, size in rows:
            print(f"| {items:,} | {memory / 2**20:.1f} MiB | {keys} | {size:,} bytes |")
        print("\n| For each | Round trips | Time |\n| --- | --- | --- |")
        for kind in WORK:
            before = stack.redis.client.info("memory")["used_memory"]
            trips, seconds = cost.delay(kind, options.samples).get()
            print(f"| {kind} | {trips:.3f} | {seconds * 1e6:.0f} µs |")
        grown = stack.redis.client.info("memory")["used_memory"] - before
        print(f"\nEach effect keeps {grown / options.samples:.0f} bytes in Redis")


if __name__ == "__main__":
    import_module(MODULE).main()  # So that the tasks have the names that the worker knows.
