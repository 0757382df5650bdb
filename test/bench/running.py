"""A workload in memopt-run."""

import json
import math
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from memopt import cache
from preparing import read_report
from safetensors import safe_open

from tools import command, write_rows

PLANNED = ("step_seconds", "budget_bytes", "peak_bytes", "running_bytes", "host_bytes", "breakdown")


def _summarize(metrics, warm_up):
    timed = metrics[warm_up:] or metrics
    figures = {
        "seconds": statistics.median(step["seconds"] for step in timed),
        "loss": metrics[0]["loss"],
        "running_bytes": sorted({step["device_bytes"] for step in metrics[1:]}),
    }
    skipped = sum("skipped" in step for step in timed)
    return figures | ({"remark": f"{skipped} timed steps changed no weight"} if skipped else {})


def _count_elements(path):
    with safe_open(path, "pt") as file:
        return sum(math.prod(file.get_slice(name).get_shape()) for name in file.offset_keys())


def measure_memopt(workload, program, device, options, name):
    """All that the run wrote but its tensors stays in the cache, under `name`."""
    out, batch = cache.find_root() / "bench/runs" / name, workload.make_batch()
    shutil.rmtree(out, ignore_errors=True)
    mode = f"--steps={workload.steps}" if workload.trains else "--predict"
    if not workload.trains:
        batch = {key: column.repeat(workload.steps, 1) for key, column in batch.items()}
    with tempfile.TemporaryDirectory() as folder:
        paths = ("--data", write_rows(batch, Path(folder, "rows")), "--out", out)
        line = command("run", program, *paths, f"--device={device}", "--weights=random", mode)
        status = subprocess.run([*line, *options], check=False).returncode
    adapter = out / "adapter_model.safetensors"
    figures = {"trained": _count_elements(adapter)} if adapter.exists() else {}
    for tensors in out.glob("*.safetensors"):
        tensors.unlink()
    if status:
        return {"error": f"memopt-run exited with {status}"}
    report, metrics = read_report(program), out / "metrics.jsonl"
    figures |= {"planned": {key: report[key] for key in PLANNED}}
    steps = metrics.read_text().splitlines() if metrics.exists() else []
    return figures | (_summarize([*map(json.loads, steps)], workload.warm_up) if steps else {})
