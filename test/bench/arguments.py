"""Runs workloads in memopt and in PyTorch on one card, and compares step time and memory.

It first prepares them in parallel, and checks memopt's loss against PyTorch's. A workload that
fails there is not timed. Meanwhile the peers warm up, and each is timed while all else is
paused. Then memopt runs alone. Exports, programs and logs stay under $MEMOPT_CACHE/bench. Arguments
after `--` go to memopt-run.
"""

import argparse
import os
from pathlib import Path

from peers import PEERS
from workloads import BUDGETS, USUAL, WORKLOADS

from tools import HAS_GPU, ROOT


def parse_arguments(words):
    parser = argparse.ArgumentParser(prog="test/bench", description=__doc__)
    add, others = parser.add_argument, [name for name in WORKLOADS if name not in USUAL]
    add("workloads", nargs="*", help=f"default: {', '.join(USUAL)}; also: {', '.join(others)}")
    add("--budgets", nargs="*", default=BUDGETS, help=f"sizes, min, or {', '.join(BUDGETS)}")
    add("--peers", nargs="*", default=PEERS, choices=PEERS, help="default: all that a workload has")
    add("--host-budget", help="for memopt-compile")
    add("--target", help="for memopt-compile; default: this card")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="default: cuda")
    add("--small", action="store_true", help="tiny models, to try the benchmark itself")
    add("--no-check", action="store_true", help="time without comparing with PyTorch first")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes at once")
    add("--prepare", action="store_true", help="only export and compile; with --target, anywhere")
    add("--results", type=Path, default=ROOT / "build/bench.json", help="the file to add to")
    add("--resume", action="store_true", help="leave out what the results already have")
    add("--show", action="store_true", help="only print the results as a table")
    add("--plot", type=Path, help="also draw the results, into a .png or .svg file")
    end = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:end])
    arguments.run_options = words[end + 1 :]
    for name in set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {name}; choose from {', '.join(WORKLOADS)}")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if arguments.show and not arguments.results.exists():
        parser.error(f"there are no results in {arguments.results}")
    if arguments.prepare and arguments.target:
        arguments.device = "cpu"
    if arguments.device == "cuda" and not HAS_GPU and not arguments.show:
        parser.error("there is no GPU; try --device cpu --small, or --prepare with a --target")
    return arguments
