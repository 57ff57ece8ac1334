"""How long `budget ls` takes beyond start-up, with each filter, on a ledger of 100,000 records.

Run from the top of the repository: python -m benchmarks.listing
"""

import argparse
import statistics
import time
import uuid

from celery.bin.base import CLIContext
from click.testing import CliRunner

from budgeted_tasks._cli import budget
from budgeted_tasks._scopes.lineage import tag_of
from tests.harness import Stack

CASES = [
    "",
    "--json",
    "--limit 1000",
    "--name shop.even",
    "--state completed",
    "--state failed",
    "--state stopping",
    "--label customer=42",
    "--name shop.even --state completed --label region=0",
    # The worst case: two large indexes with nothing in common.
    "--name shop.even --label region=1",
]


def fill(ledger, count):
    """Through the ledger's own scripts. A fifth stay queued, and one in 1,000 fails."""
    for number in range(count):
        id = str(uuid.uuid4())
        tag = tag_of(id)
        task = {
            "id": id,
            "tag": tag,
            "name": "shop.odd" if number % 2 else "shop.even",
            "kind": "budgeted",
            "queue": "celery",
            "scopes": f"c{tag}",
            "chain": tag,
            "gen": int(time.time() * 1000),
            "labels": {"customer": str(number % 1000), "region": str(number % 2)},
        }
        ledger.run("publish", task=task, how="call")
        if number % 5 != 4:
            ending = {"state": "completed" if number % 1000 else "failed"}
            ledger.run("start", tag=tag, attempt="a", owner="o", worker="celery@web1")
            ledger.run("finish", tag=tag, attempt="a", ending=ending, settled=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with Stack(kind="redis") as stack:
        fill(stack.app.budgeted_tasks.ledger, options.records)
        context = CLIContext(stack.app, no_color=True, workdir=None)
        print("| Options | Tasks listed | Median | Slowest |\n| --- | ---: | ---: | ---: |")
        for case in CASES:
            times = []
            for _ in range(options.runs):
                began = time.perf_counter()
                done = CliRunner().invoke(budget, ["ls", *case.split()], obj=context)
                times.append(1000 * (time.perf_counter() - began))
                assert done.exit_code == 0, done.output
            print(
                f"| {f'`{case}`' if case else 'no filter'} | {done.stdout.count('shop.')} "
                f"| {statistics.median(times):.0f} ms | {max(times):.0f} ms |"
            )


if __name__ == "__main__":
    main()
