"""A Python loop over `step.train` against memopt-run: the median step, and the driver's figure.

Both train a DistilBERT with random weights on the same rows, under the same budget.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import memopt
import torch
import transformers

from measuring import MIB, run_and_watch
from tools import command, compile_model, write_rows

STEPS = 300


def make_case(arguments):
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(n_layers=arguments.layers)
    count = STEPS * arguments.rows
    rows = {
        "input_ids": torch.randint(config.vocab_size, (count, arguments.length)),
        "attention_mask": torch.ones(count, arguments.length, dtype=torch.long),
        "labels": torch.randint(2, (count,)),
    }
    parts = zip(*(column.split(arguments.rows) for column in rows.values()), strict=True)
    batches = [dict(zip(rows, part, strict=True)) for part in parts]
    return transformers.DistilBertForSequenceClassification(config).train(), rows, batches


def run_loop(arguments):
    model, _, batches = make_case(arguments)
    with memopt.compile(model, batches[0], budget=arguments.budget) as step:
        lines = []
        for batch in batches:
            start = time.perf_counter()
            step.train(batch)
            lines.append(json.dumps({"seconds": time.perf_counter() - start}))
    (arguments.loop_out / "metrics.jsonl").write_text("\n".join(lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"layers": 6, "rows": 16, "length": 128, "budget": "2GiB"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--loop-out", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.loop_out:
        run_loop(arguments)
        return
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        model, rows, batches = make_case(arguments)
        memopt.export(model, batches[0], work / "model.onnx")
        compile_model(work / "model.onnx", work / "model.mopt", f"--budget={arguments.budget}")
        data = write_rows(rows, work / "rows")
        sides = {
            "memopt-run": command("run", work / "model.mopt", f"--data={data}", "--out"),
            "step.train": [sys.executable, *sys.argv, "--loop-out"],
        }
        for side, line in sides.items():
            (out := work / side).mkdir()
            highest = run_and_watch([*line, str(out)])
            steps = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
            median = statistics.median(step["seconds"] for step in steps)
            print(f"{side}  {1000 * median:.3f} ms  {highest // MIB} MiB")


if __name__ == "__main__":
    main()
