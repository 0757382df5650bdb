"""Plans with levers that a test chooses, where a budget would choose the fastest."""

import json
import re

from tools import call, compile_model

PLENTY = 2**40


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
    passes = [
        f"set-target=target={target}",
        "find-layers",
        *before,
        "simplify-graph",
        "raise-composites",
        "raise-attention",
        "simplify-graph",
        "skip-unread-rows",
        "derive-entries",
        f"split-ranks=count={ranks}",
    ]
    passes += [
        f"flatten-logits=rows={logits} batches={batches}",
        "count-hits",
        f"assign-precisions=precision={precision}",
    ]
    passes += ["quantize-weights"] * any("insert-lora" in name for name in before)
    passes += [
        "differentiate-loss",
        "prune-gradients",
        f"split-batch=count={batches}",
        f"chunk-logits=rows={logits}",
        f"chunk-layers=rows={rows} heads={heads}",
        f"shard-state=level={sharding}",
        "sink-dequantize",
    ]
    passes += [
        f"add-optimizer=optimizer={optimizer}",
        "decompose-composites",
        "delay-assignments",
        "resolve-layouts",
        "fuse-regions",
        "bucket-collectives",
        "hoist-updates",
        "merge-small-kernels",
        f"offload-variables=bytes={variables}",
    ]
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
        re.findall(r'memopt.over = "(\w+)"', train)
    )
