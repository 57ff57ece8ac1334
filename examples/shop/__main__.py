"""Start an import and print its id: `python -m shop [--orders 1000] [--budget 2m]`."""

import argparse

from . import import_orders

parser = argparse.ArgumentParser(prog="python -m shop", description="Start an order import.")
parser.add_argument("--orders", type=int, default=1000, help="each takes 50 ms (default: 1000)")
parser.add_argument("--budget", default="2m", help="for all three steps (default: 2m)")
arguments = parser.parse_args()
try:
    print(import_orders(arguments.orders, arguments.budget).id)
except ValueError as error:
    parser.error(str(error))
