"""Times DistilBERT at 16 x 512 in memopt and in PyTorch, with the driver's memory figure.

Both sides use bf16 compute, fp32 parameters, default dropout, clipping and AdamW. Every row has
padding, so neither can drop the mask.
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

from measuring import run_and_watch
from tools import command, compile_model, write_rows

STEPS, WARM_UP, ROWS, LENGTH = 200, 20, 16, 512
MIB = 2**20


def make_workload():
    torch.manual_seed(0)
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    mask = torch.arange(LENGTH) < torch.randint(LENGTH - 32, LENGTH, (ROWS, 1))
    return model, {
        "input_ids": torch.randint(1, model.config.vocab_size, (ROWS, LENGTH)) * mask,
        "attention_mask": mask.long(),
        "labels": torch.randint(0, 2, (ROWS,)),
    }


def time_pytorch(mode):
    model, batch = make_workload()
    model.cuda().train()
    batch = {name: tensor.cuda() for name, tensor in batch.items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0, fused=True)
    forward = model if mode == "eager" else torch.compile(model, mode=mode)
    seconds, losses = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = forward(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": statistics.median(seconds[WARM_UP:]), "loss": losses[0]}))


def show(name, seconds, highest, loss, remark=""):
    figures = f"{1000 * seconds:6.2f} ms {highest / MIB:6.0f} MiB  first loss {loss:.3f}"
    print(f"{name:24}{figures}  {remark}", flush=True)


def time_memopt(budget, folder):
    program, out = folder / f"{budget}.mopt", folder / budget
    report = compile_model(folder / "model.onnx", program, f"--budget={budget}")
    data = folder / "rows.safetensors"
    _, highest = run_and_watch(
        command("run", program, "--data", data, "--out", out, f"--steps={STEPS}")
    )
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    steady = sorted({step["device_bytes"] // MIB for step in steps[1:]})
    seconds = statistics.median(step["seconds"] for step in steps[WARM_UP:])
    planned = f"{1000 * report['step_seconds']:.2f} ms, {report['peak_bytes'] / MIB:.0f} MiB"
    remark = f"steps 2 to {STEPS}: {steady} MiB; planned: {planned}"
    show(f"memopt {budget}", seconds, highest, steps[0]["loss"], remark)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budgets", nargs="*", default=["3GiB", "2GiB", "min"])
    parser.add_argument("--peers", nargs="*", default=["eager", "default", "reduce-overhead"])
    parser.add_argument("--time-pytorch", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time_pytorch:
        time_pytorch(arguments.time_pytorch)
        return

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, batch = make_workload()
        memopt.export(model, batch, folder / "model.onnx")
        write_rows(batch, folder / "rows.safetensors")
        for budget in arguments.budgets:
            time_memopt(budget, folder)
    for mode in arguments.peers:
        output, highest = run_and_watch([sys.executable, __file__, "--time-pytorch", mode])
        result = json.loads(output.splitlines()[-1])
        show(f"pytorch {mode}", result["seconds"], highest, result["loss"])


if __name__ == "__main__":
    main()
