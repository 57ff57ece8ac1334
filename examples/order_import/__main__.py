import argparse
import csv
from pathlib import Path

from .app import app
from .tasks import import_orders


def write_sample(path, count):
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "customer", "cents"])
        writer.writerows([f"order-{n}", f"customer-{n % 997}", n] for n in range(count))


def main():
    parser = argparse.ArgumentParser(description="Import orders. Try killing the worker.")
    parser.add_argument("file", type=Path, help="if it is missing, a sample is written there")
    parser.add_argument("database", type=Path)
    options = parser.parse_args()
    if not options.file.exists():
        write_sample(options.file, 100_000)
    result = app.signature(import_orders.name).delay(
        str(options.file.resolve()), str(options.database.resolve())
    )
    print(f"Task {result.id}")
    print(f"Imported {result.get()} orders")


if __name__ == "__main__":
    main()
