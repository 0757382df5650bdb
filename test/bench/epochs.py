"""Times an epoch of LoRA on rows of mixed length, in `memopt finetune` and in Unsloth.

The cases prepare side by side, and each is timed while the others are paused. Model folders stay
under $MEMOPT_CACHE/bench for later calls. Arguments after `--` go to `memopt finetune`.
"""

import os

# With this, looking for a GPU does not start CUDA, which a forked process could then not use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import argparse
import shutil
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import results
from epoch_sides import BATCH_SIZE, Epoch, prepare_memopt, prepare_unsloth
from machine import describe_machine
from peers import UNSLOTH_GIB
from processes import Processes, Task
from workloads import WORKLOADS

from measuring import MIB
from tools import DATA, HAS_GPU, ROOT

# The workload whose model and adapters each takes, and its budgets.
EPOCHS = {
    "llama-mixed": ("llama-4k", ["16GiB", "8GiB"]),
    "qwen-mixed": ("qwen-4k", ["5GiB"]),
    "gemma-mixed": ("gemma", ["4GiB"]),
    "gemma2-mixed": ("gemma2", ["8GiB"]),
    "olmo2-mixed": ("olmo2", ["5GiB"]),
}
USUAL, SIDES = ["llama-mixed", "qwen-mixed"], ["memopt", "unsloth"]
# What the card must have free for a run of memopt.
MEMOPT_GIB = 16
TOKENIZER, TOKENIZER_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152


def parse_arguments(words):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"of {', '.join(EPOCHS)}; default: the first two")
    add("--budgets", nargs="+", help="sizes or min; default: each workload's own")
    add("--sides", nargs="+", choices=SIDES, default=SIDES, help="default: both")
    add(
        "--starts",
        choices=["first", "all", "none"],
        default="first",
        help="the budgets at which to time a start with an empty cache; default: first",
    )
    add("--layers", type=int, help="default: all that the model has")
    add("--steps", type=int, help="default: those of an epoch")
    add("--target", help="for memopt finetune; default: this card")
    add(
        "--data",
        type=Path,
        default=DATA / "spider/mixed-lengths.jsonl",
        help="prompts and completions; default: $MEMOPT_DATA/spider/mixed-lengths.jsonl",
    )
    add("--tokenizer", default=TOKENIZER, help=f"a name or a folder; default: {TOKENIZER}")
    add("--small", action="store_true", help="tiny models and the shortest rows, on the CPU")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes at once")
    add("--out", type=Path, default=ROOT / "build/epochs", help="for results.json and log.txt")
    end = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:end])
    arguments.options = words[end + 1 :] + [f"--target={arguments.target}"] * bool(arguments.target)
    arguments.options += ["--device=cpu"] * arguments.small
    for name in set(arguments.workloads) - set(EPOCHS):
        parser.error(f"there is no workload {name}; choose from {', '.join(EPOCHS)}")
    for name in ("layers", "steps", "jobs"):
        if (value := getattr(arguments, name)) is not None and value < 1:
            parser.error(f"--{name} must be at least 1")
    if not arguments.data.is_file():
        parser.error(f"there is no file {arguments.data}; set MEMOPT_DATA, or give --data")
    if not HAS_GPU and not arguments.small:
        parser.error("there is no GPU; try --small")
    return arguments


def keep_shortest_rows(data, path):
    path.write_text("\n".join(sorted(data.read_text().splitlines(), key=len)[: 2 * BATCH_SIZE]))
    return path


def describe_epoch(name, arguments):
    workload, data = WORKLOADS[EPOCHS[name][0]], arguments.data.resolve()
    if arguments.small:
        small = workload.family.small | {"vocab_size": TOKENIZER_SIZE}
        workload = replace(workload, changes=small)
        data = keep_shortest_rows(data, arguments.out.resolve() / "rows.jsonl")
    workload = replace(workload, layers=arguments.layers)
    return Epoch(workload, arguments.tokenizer, data, arguments.steps)


def list_tasks(arguments):
    """Unsloth's come first, since it compiles for minutes."""
    theirs, ours = [], []
    for name in dict.fromkeys(arguments.workloads or USUAL):
        epoch = describe_epoch(name, arguments)
        if "unsloth" in arguments.sides:
            theirs.append(Task(f"{name} unsloth", prepare_unsloth, (epoch,), UNSLOTH_GIB))
        if "memopt" in arguments.sides:
            budgets = dict.fromkeys(arguments.budgets or EPOCHS[name][1])
            ours += [(name, epoch, budget, not index) for index, budget in enumerate(budgets)]
    tasks = list(theirs)
    for name, epoch, budget, is_first in ours:
        if arguments.starts == "all" or (arguments.starts == "first" and is_first):
            first_run = "timed"
        else:
            first_run = "shared" if len(theirs) + len(ours) > 1 else None
        report = arguments.out.resolve() / f"{name}-{budget}.json"
        what = (epoch, budget, arguments.options, report, first_run)
        tasks.append(Task(f"{name} memopt {budget}", prepare_memopt, what, MEMOPT_GIB))
    return tasks


def describe_result(result):
    if "error" in result:
        return [result["error"]]
    seconds, elapsed, tokens = (result[key] for key in ("seconds", "elapsed_seconds", "tokens"))
    lines = [
        f"{elapsed:.2f} s, {seconds:.2f} s of it in {len(result['step_seconds'])} steps",
        f"{tokens:,} tokens, {tokens / elapsed:,.0f} a second; first loss {result['loss']}",
    ]
    step = f"mean step {1000 * statistics.mean(result['step_seconds']):.1f} ms"
    peak = f"peak {result['bytes'] / MIB:,.0f} MiB" if result["bytes"] else "peak not measured"
    if planned := result.get("planned"):
        step += f", predicted {1000 * planned['step_seconds']:.1f}"
        peak += f", planned {planned['peak_bytes'] / MIB:,.0f}"
        peak += f", budget {planned['budget_bytes'] / MIB:,.0f}"
        peak += ", over its budget" * (0 < planned["budget_bytes"] < (result["bytes"] or 0))
    starts = [f"{s:.1f} s (cache {state})" for state, s in result.get("start_seconds", {}).items()]
    lines += [step, peak, starts and f"step 1 after {', '.join(starts)}", result.get("remark")]
    return [line for line in lines if line]


def compare(finished):
    """By tokens a second, so that memopt wins above 1."""
    rates = {name: each["tokens"] / each["elapsed_seconds"] for name, each in finished.items()}
    for name, rate in sorted(rates.items()):
        workload, side, *_ = name.split()
        if side == "memopt" and (peer := rates.get(f"{workload} unsloth")):
            print(f"{name}: {rate / peer:.2f}\N{MULTIPLICATION SIGN} Unsloth")


def main(words):
    arguments = parse_arguments(words)
    arguments.out.mkdir(parents=True, exist_ok=True)
    machine = describe_machine("cpu" if arguments.small else "cuda", arguments.target)
    setting = {key: getattr(arguments, key) for key in ("small", "layers", "steps", "options")}
    setting |= {"card": machine.card, "versions": machine.versions}
    tasks, finished = list_tasks(arguments), {}
    for task, result in Processes(machine).run_together(tasks, arguments.jobs):
        results.append(arguments.out / "results.json", {"case": task.name} | setting | result)
        with (arguments.out / "log.txt").open("ab") as log, task.log.open("rb") as own:
            log.write(f"\n==== {task.name}\n".encode())
            shutil.copyfileobj(own, log)
        lines = describe_result(result)
        if "error" in result:
            lines += [line[:200] for line in task.log.read_text(errors="replace").split("\n")[-25:]]
        else:
            finished[task.name] = result
        print(f"{task.name} [{result['wall_seconds']:.0f} s]", *lines, sep="\n    ", flush=True)
    compare(finished)
    return int(len(finished) < len(tasks))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
