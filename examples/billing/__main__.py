import argparse

import budgeted_tasks as bt

from .app import app
from .provider import Provider
from .tasks import bill


def main():
    parser = argparse.ArgumentParser(description="Bill customers. Try killing the worker.")
    parser.add_argument("month", help="such as 2030-01; nobody is charged twice for one month")
    parser.add_argument("--customers", type=int, default=100)
    options = parser.parse_args()
    with Provider() as provider:
        result = app.signature(bill.name).delay(options.month, options.customers, provider.url)
        print(f"Task {result.id}")
        result.get(propagate=False)
        status = bt.status(result.id)
        print(f"{status.state}: {len(provider.charges)} charges made")
        for key in sorted(status.uncertain):
            print(f"To review: {key}")


if __name__ == "__main__":
    main()
