"""Plans with levers that a test chooses, where a budget would choose the fastest."""

import json
import os
import re
import subprocess

from tools import call, command, compile_model

PLENTY = 2**40


def list_passes(options, *flags):
    """Those of the pipeline up to offload, with `options` in place of their own."""
    line = command("opt", "--memopt-prepare-step", "--dump-pass-pipeline", *flags, os.devnull)
    listed = subprocess.run(line, capture_output=True, text=True, check=False).stderr
    # MLIR cannot read back an option that it printed with no value.
    listed = re.sub(r"[\w-]+=(?=[ }])", "", listed)
    passes = re.findall(r"^  memopt-([\w-]+)(?:\{(.*)\})?", listed, re.MULTILINE)
    return [f"{name}={options.get(name, own)}".strip("= ") for name, own in passes]


def plan_with(
    model,
    program,
    *,
    target="h100",
    precision="fp32",
    before=(),
    optimizer="sgd clip=false",
    batches=1,
    logits=1024,
    rows=1,
    heads=1,
    variables=0,
    budget=PLENTY,
    host=0,
    ranks=1,
    sharding="replicated",
    without=(),
):
    """Returns the report, and the planned module's text."""
    options = {
        "set-target": f"target={target}",
        "split-ranks": f"count={ranks}",
        "flatten-logits": f"rows={logits} batches={batches}",
        "assign-precisions": f"precision={precision}",
        "split-batch": f"count={batches}",
        "chunk-logits": f"rows={logits}",
        "chunk-layers": f"rows={rows} heads={heads}",
        "shard-state": f"level={sharding}",
        "add-optimizer": f"optimizer={optimizer}",
    }
    passes = list_passes(options, *["--quantize=nf4"] * any("insert-lora" in x for x in before))
    place = passes.index("find-layers") + 1
    passes[place:place] = before
    passes += [f"offload-variables=bytes={variables}"]
    passes += [f"schedule-kernels=budget={budget} host-budget={host}", "share-buffers"]
    imported, planned = program.with_suffix(".in.mlir"), program.with_suffix(".mlir")
    call("import", model, "-o", imported)
    call("opt", imported, *(f"--memopt-{x}" for x in passes if x not in without), "-o", planned)
    return compile_model(planned, program), planned.read_text()


def plan_for(model, planned, *options):
    """Returns the report, and the planned module's text."""
    report = planned.with_suffix(".json")
    call("opt", model, "-o", planned, f"--report={report}", *options)
    return json.loads(report.read_text()), planned.read_text()


def find_levers(text):
    """The levers that a planned module's training uses."""
    train = text.split("exec.entry @evaluate")[0]
    launches = re.findall(r'exec.launch "(\w+)"', train)
    signs = {
        "recomputation": "recomputed" in train,
        "offloaded activations": re.search(r'buffer "activations" at \d+ \{on_host', train),
        "offloaded state": re.search(r"variable optimizer .*on_host", train),
        "offloaded table": "from_host" in train,
        "early updates": "squared_norm" in launches
        and "matmul" in launches[launches.index("squared_norm") :],
    }
    return {name for name, sign in signs.items() if sign} | set(
        re.findall(r"exec.loop \d+ over (\w+)", train)
    )
