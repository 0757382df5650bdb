"""Times each of attention's kernels alone, beside the time that the cost model gives it."""

import argparse
import json
import math
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from attention_forms import Form, export_for_any_length

from tools import Run, call, write_rows

LONG = Form(128, heads=32, key_heads=8, lengths=(4096,))
MIXED = (1900, 700, 500, 400, 300, 150, 100, 46)
FORMS = {
    "causal 128": LONG,
    "window 1024 of 128": replace(LONG, behind=1023),
    "window 256 of 128": replace(LONG, behind=255),
    "packed 128": replace(LONG, lengths=MIXED),
    "causal 256": Form(256, heads=8, key_heads=4, lengths=(4096,) * 2),
    "window 512 of 256": Form(256, heads=4, behind=511, lengths=(4096,) * 2),
    "soft cap 256": Form(256, heads=8, key_heads=4, softcap=50, lengths=(4096,) * 2),
    "causal 512": Form(512, heads=8, key_heads=2, lengths=(4096,)),
    "dense 64": Form(heads=12, key_heads=12, ahead=math.inf, lengths=(4096,) * 2),
    "two-sided 64": Form(heads=12, key_heads=12, behind=64, ahead=64, lengths=(8192,) * 2),
    "odd 100": Form(100, heads=8, key_heads=8, lengths=(2048,)),
}
# This card's rates, with what another card can do.
TILES = {"cudnn_attention": False}
KERNELS = {
    "chosen": ({}, "bf16"),
    # With warp groups, the planner prefers tiles wherever there is a mask.
    "cudnn": ({"architecture": 89}, "bf16"),
    "warp groups": (TILES, "bf16"),
    "mma": (TILES | {"architecture": 89, "shared_bytes": 99 * 1024}, "bf16"),
    "fp32": ({}, "fp32"),
}


def name_kernel(launch):
    signs = {"cudnn": "cudnn", "warp groups": "warp_groups", "mma": "tiled"}
    return next(
        (name for name, sign in signs.items() if re.search(rf"\b{sign}\b", launch)), "plain"
    )


def prepare(folder, form, profile, precision):
    """Gives the kernel that was chosen, and its predicted seconds forward and backward."""
    (folder / "card.json").write_text(json.dumps(profile))
    mask = torch.arange(max(form.lengths)) < torch.tensor(form.lengths)[:, None]
    ids = torch.randint(8, mask.shape)
    rows = {"ids": ids, "mask": mask.long(), "labels": ids, "memopt.length": mask.sum(1)}
    write_rows(rows | {"labels": ids.masked_fill(~mask, -100)}, folder / "rows")
    flags = [f"--dim=length={mask.shape[1]}", f"--precision={precision}", "--budget=16GiB"]
    if not mask.all():
        flags += [f"--row-lengths={n}" for n in form.lengths] + [f"--most-tokens={mask.sum()}"]
    call(
        "opt", folder / "case.onnx", *flags, "--target", folder / "card.json", "-o", folder / "plan"
    )
    call("compile", folder / "plan", "-o", folder / "case.mopt")
    text = (folder / "plan").read_text()
    lines = [re.search(f'launch "{name}" .*', text)[0] for name in ("attention", "attention_grad")]
    return name_kernel(lines[0]), [float(re.search(r"seconds = (\S+)", line)[1]) for line in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", type=Path, help="this card's, from memopt-run --probe")
    parser.add_argument("cases", nargs="*", help="each as FORM:KERNEL; default: all")
    arguments = parser.parse_args()
    cases = [each.split(":") for each in arguments.cases] or [
        (f, k) for f in FORMS for k in KERNELS
    ]
    profile, predictions = json.loads(arguments.profile.read_text()), []
    with tempfile.TemporaryDirectory() as work:
        folders = [Path(work, str(index)) for index in range(len(cases))]
        with ThreadPoolExecutor() as threads:
            for folder, (form, kernel) in zip(folders, cases, strict=True):
                folder.mkdir()
                export_for_any_length(FORMS[form], folder / "case.onnx")
                changes, precision = KERNELS[kernel]
                what = (folder, FORMS[form], profile | changes, precision)
                predictions.append(threads.submit(prepare, *what))
        for folder, case, predicted in zip(folders, cases, predictions, strict=True):
            kernel, planned = predicted.result()
            Run(folder / "case.mopt", folder / "rows", folder / "run", "--profile")
            kinds = json.loads((folder / "run/profile.json").read_text())["kinds"]
            timed = sorted((k["kernel"], k) for k in kinds if k["kernel"].startswith("attention"))
            figures = (
                f"{1e6 * each['seconds']:8.0f} µs ({1e6 * seconds:6.0f} predicted),"
                f" {each['flops'] / each['seconds'] / 1e12:4.0f} TFLOP/s"
                for (_, each), seconds in zip(timed, planned, strict=True)
            )
            print(f"{case[0]:19} {case[1]:12} ran {kernel:12}", *figures, flush=True)


if __name__ == "__main__":
    main()
