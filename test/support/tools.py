"""Runs the built tools, for tests and benchmarks."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MEMOPT_BUILD", ROOT / "build"))
DATA = Path(os.environ.get("MEMOPT_DATA", ROOT.parent / "shared/data"))
HAS_GPU = bool(
    shutil.which("nvidia-smi")
    and subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).stdout
)

_SETTINGS = "".join(path.read_text() for path in BUILD.glob("CMakeCache.txt"))
HAS_CUDA = "MEMOPT_WITH_CUDA:BOOL=OFF" not in _SETTINGS
IS_SANITIZED = "MEMOPT_SANITIZE:BOOL=ON" in _SETTINGS

# One SGD step this long turns a change of weights into a gradient with all its digits.
GRADIENT_RATE = 2.0**30
GRADIENT_PLAN = ("--optimizer=sgd", "--no-clip")


def command(tool, *arguments):
    return [str(BUILD / "bin" / f"memopt-{tool}"), *map(str, arguments)]


def call(tool, *arguments, status=0, **options):
    """Returns what the tool wrote to standard error."""
    done = subprocess.run(
        command(tool, *arguments), capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == status, f"exit {done.returncode}\n{done.stderr}"
    return done.stderr


def measure_peak(line):
    """The most resident bytes of a command. A child of this process would inherit its own peak."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    found = subprocess.check_output([sys.executable, "-S", "-c", script, *line], text=True)
    return 1024 * int(found.split()[-1])


def compile_model(model, program, *options):
    """Returns the report."""
    report = program.with_suffix(".json")
    call("compile", model, "-o", program, f"--report={report}", *options)
    return json.loads(report.read_text())


def describe_card(folder, **fields):
    """A profile with this GPU's architecture, for which the runtime need not compile again."""
    major, minor = torch.cuda.get_device_capability()
    (folder / "card.json").write_text(json.dumps({"architecture": 10 * major + minor, **fields}))
    return folder / "card.json"


def patch_program(program, old, new):
    """Replaces bytes by as many others, and corrects the checksum."""
    contents = program.read_bytes()[:-8]
    assert old in contents and len(old) == len(new)
    contents = contents.replace(old, new)
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    xxh3.restype, xxh3.argtypes = ctypes.c_uint64, (ctypes.c_char_p, ctypes.c_size_t)
    program.write_bytes(contents + xxh3(contents, len(contents)).to_bytes(8, "little"))


def write_rows(rows, path):
    save_file({name: column.clone().contiguous() for name, column in rows.items()}, path)
    return path


class Run:
    """One call of memopt-run, and what it left in its folder."""

    def __init__(self, program, data, out, *options):
        self.out = out
        self.log = call("run", program, "--data", data, "--out", out, *options)

    @property
    def weights(self):
        return load_file(self.out / "model.safetensors")

    @property
    def adapter(self):
        return load_file(self.out / "adapter_model.safetensors")

    @property
    def predictions(self):
        return load_file(self.out / "predictions.safetensors")

    @property
    def metrics(self):
        lines = (self.out / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    @property
    def losses(self):
        return [step["loss"] for step in self.metrics]


def recover_gradients(before, after):
    return {name: (before[name].double() - after[name].double()) / GRADIENT_RATE for name in after}


def first_gradients(program, data, out, before, *options):
    """The first batch's loss and gradients, from a program compiled with GRADIENT_PLAN."""
    run = Run(program, data, out, "--steps=1", "--no-shuffle", f"--lr={GRADIENT_RATE}", *options)
    return run.losses[0], recover_gradients(before, run.weights)
