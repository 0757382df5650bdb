"""Trains a small model of each of transformers' types, here and in PyTorch, and compares them."""

import argparse
import fnmatch
import os
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import nullcontext, redirect_stderr
from datetime import UTC, datetime
from functools import partial
from io import StringIO
from pathlib import Path

import judging
import page
import results
import torch
import transformers
import workers
from entries import ENTRIES
from memopt import binaries, export
from results import Result, Verdict

ROOT = Path(__file__).resolve().parents[2]


def _parse(words):
    parser = argparse.ArgumentParser("python test/catalogue", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="types or TYPE:TASK, with wildcards, to run again; by default, "
        "all that have no result")  # fmt: skip
    add("--precision", action="append", choices=("fp32", "bf16"), help="by default, both")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where bf16 runs")
    add("--jobs", type=int, default=os.cpu_count(), help="how many run at once")
    add("--retry", action="store_true", help="also run those that have a result, unless they agree")
    add("--sample", type=int, help="run only this many")
    add("--seed", type=int, default=0, help="of the order, and so of the sample")
    add("--minutes", type=float, default=float("inf"), help="start none after this time")
    add("--limit", type=float, default=300, help="the most CPU seconds for each")
    add("--results", type=Path, default=ROOT / "build/catalogue.jsonl", help="is appended to")
    add("--page", type=Path, help="write the results there, as Markdown")
    add("--keep", type=Path, help="a folder in which each model and its programs stay")
    return parser.parse_args(words)


def _is_named(entry, names):
    return any(fnmatch.fnmatch(text, name) for name in names for text in (entry.kind, str(entry)))


def _choose_jobs(options):
    """Entries, each with the precisions and devices that it still needs."""
    done, jobs = results.read(options.results), []
    for name in options.names:
        if not any(_is_named(entry, [name]) for entry in ENTRIES):
            sys.exit(f"no entry of the catalogue is called '{name}'")

    def is_due(entry, precision):
        found = done.get((str(entry), precision))
        if options.retry:
            return not found or found.verdict != Verdict.AGREES
        return not found or options.names

    for entry in random.Random(options.seed).sample(ENTRIES, len(ENTRIES)):
        precisions = [x for x in options.precision or ("fp32", "bf16") if is_due(entry, x)]
        if precisions and _is_named(entry, options.names or ["*"]):
            jobs.append(
                (entry, [(x, options.device if x == "bf16" else "cpu") for x in precisions])
            )
    return jobs[: options.sample]


def _warm_up():
    """The exporter's first call imports and builds much, which the workers then inherit."""
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    batch = dict.fromkeys(("input_ids", "labels"), torch.ones(2, 4, dtype=torch.long))
    with tempfile.TemporaryDirectory() as work:
        export(transformers.AutoModelForCausalLM.from_config(config), batch, Path(work, "model"))


def _record(options, entry, trial, verdict, reason):
    stamp = datetime.now(UTC).isoformat(timespec="milliseconds")
    results.append(options.results, Result(str(entry), *trial, verdict, reason, stamp))
    print(stamp[11:19], entry, trial[0], verdict, reason.partition("\n")[0][:200], flush=True)


def _work(options, job):
    entry, left = job[0], list(job[1])
    kept = options.keep and options.keep / str(entry)
    with nullcontext(kept) if kept else tempfile.TemporaryDirectory() as work:
        os.environ["MEMOPT_CACHE"] = os.fspath(work)
        try:
            with redirect_stderr(sys.stderr if kept else StringIO()):
                for verdict, reason in judging.judge(entry, job[1], Path(work)):
                    _record(options, entry, left.pop(0), verdict, reason)
        except Exception as error:
            traceback.print_exc(-4)
            for trial in left:
                _record(options, entry, trial, Verdict.FAILS, f"{type(error).__name__}: {error}")


def _run(options, jobs, end):
    # PyTorch's side runs on the CPU. An export starts the driver even so, and then no process
    # that is forked from this one could use the GPU.
    torch.cuda.is_available = lambda: False
    if options.device == "cpu":
        _warm_up()
    binaries.offer_cuda_libraries()
    earlier = results.read(options.results)
    timely = (job for job in jobs if time.monotonic() < end)
    work = partial(_work, options)
    for (entry, trials), cause in workers.run(work, timely, options.jobs, options.limit):
        found = results.read(options.results)
        for trial in trials:
            if found.get(key := (str(entry), trial[0])) == earlier.get(key):
                _record(options, entry, trial, Verdict.FAILS, cause)


def main(words):
    options = _parse(words)
    end = time.monotonic() + 60 * options.minutes
    warnings.simplefilter("ignore")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    if jobs := _choose_jobs(options):
        _run(options, jobs, end)
    found = results.read(options.results)
    counts = Counter((each.precision, each.verdict) for each in found.values())
    print(*(f"{count} {' '.join(key)}" for key, count in sorted(counts.items())), sep=", ")
    if options.page:
        options.page.write_text(page.write(found))
    return any(verdict in (Verdict.DIFFERS, Verdict.FAILS) for _, verdict in counts)
