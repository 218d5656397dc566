"""Prints the tables of docs/speed.md: ours beside its peers, in one run.

    python benchmarks/run.py [methods commands network tracking recordings velocity spray] [--sizes small paper large]

A peer that is not installed is left out, and said to be: pip install ".[peers]"
"""

import argparse
import importlib
import importlib.util
import os
import platform
from importlib.metadata import version

from harness import SIZES, print_table

PARTS = ("methods", "commands", "network", "tracking", "recordings", "velocity", "spray")
PEERS = ("numba", "pyopenlpt", "openpiv", "torch")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART", help=" ".join(PARTS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--only", nargs="+", default=[], help="of the methods or commands, those with these names")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, JAX {version('jax')}")
    print(*(f"{name} is not installed" for name in PEERS if not importlib.util.find_spec(name)), sep="\n")
    for part in args.parts:
        print(f"## {part}\n")
        print_table(importlib.import_module(part).rows(args))
