"""Runs `memopt finetune` as a user would, and notes when it prints each line."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from memopt.binaries import end_with_parent
from memopt.training import metrics

from tools import BUILD

MEMOPT = (sys.executable, "-m", "memopt")
# The small model that finetune checks is compiled too, but without the budget.
_REPORTING_COMPILER = """#!/bin/sh
{0} "$@" || exit
case " $* " in *{1}*) ;; *) exit 0;; esac
for word; do case $word in --report=*) cp "${{word#--report=}}" {2};; esac; done
"""


@dataclass(frozen=True)
class Timeline:
    # Seconds from the command to the end of its first step, and to that of its last.
    first_step: float
    last_step: float
    metrics: list


def make_reporting_build(folder, budget, report):
    """Tools that copy the cache's report to `report`. With --report, finetune skips its cache."""
    (folder / "bin").mkdir(parents=True)
    (folder / "lib").symlink_to(BUILD.resolve() / "lib")
    for tool in BUILD.resolve().glob("bin/memopt-*"):
        if tool.name == "memopt-compile":
            words = (str(tool), f" --budget={budget} ", str(report))
            script = _REPORTING_COMPILER.format(*map(shlex.quote, words))
            (folder / "bin" / tool.name).write_text(script)
            shutil.copymode(tool, folder / "bin" / tool.name)
        else:
            (folder / "bin" / tool.name).symlink_to(tool)
    return folder


def import_once():
    """A later start then finds the libraries in the page cache, and their bytecode written."""
    subprocess.run([*MEMOPT, "--version"], check=True)


def time_finetune(title, words, variables):
    """Prints the command's lines, each after the seconds since its start."""
    print(f"\n{title}: memopt finetune {shlex.join(words)}", flush=True)
    steps, last_line = [], ""
    with tempfile.TemporaryDirectory() as work:
        start, out = time.perf_counter(), Path(work, "run")
        with subprocess.Popen(
            [*MEMOPT, "finetune", *words, f"--out={out}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | {name: str(value) for name, value in variables.items()},
            preexec_fn=end_with_parent,
        ) as process:
            for last_line in process.stdout:
                seconds = time.perf_counter() - start
                print(f"{seconds:7.2f}  {last_line}", end="", flush=True)
                if re.match(r"step \d+/\d+", last_line):
                    steps.append(seconds)
        print(f"{time.perf_counter() - start:7.2f}  exit {process.returncode}", flush=True)
        if process.returncode:
            raise RuntimeError(f"memopt finetune exited with {process.returncode}: {last_line}")
        return Timeline(steps[0], steps[-1], metrics.read_all(out))


def read_plan(report):
    plan = json.loads(report.read_text())
    return {key: plan[key] for key in ("step_seconds", "budget_bytes", "peak_bytes")}
