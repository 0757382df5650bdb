"""Where a run takes place, and with which versions."""

import functools
import hashlib
import importlib.metadata
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import memopt
import pynvml

from measuring import open_gpu
from tools import command

PACKAGES = ("torch", "transformers", "peft", "bitsandbytes", "liger-kernel")
EXPORTER = sorted(Path(memopt.__file__).with_name("exporting").glob("*.py"))


@functools.cache
def hash_files(*files):
    """By content, since times of change do not survive the copy to another machine."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def find_tool(name):
    return Path(*command(name))


@dataclass(frozen=True)
class Machine:
    device: str
    card: str
    gib: float
    versions: dict
    # The profile to compile for, or None for the card's own.
    target: str | None

    @property
    def imitates(self):
        """Whether memopt is held to what another card can do."""
        return self.target is not None and self.target.lower() not in self.card.lower()


def describe_machine(device, target):
    versions = {"memopt": hash_files(find_tool("compile"), find_tool("run"), *EXPORTER)}
    for package in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    if device == "cpu":
        return Machine(device, "CPU", float("inf"), versions, target or "cpu")
    with open_gpu() as gpu:
        versions["driver"] = pynvml.nvmlSystemGetDriverVersion()
        gib = pynvml.nvmlDeviceGetMemoryInfo(gpu).free / 2**30
        return Machine(device, pynvml.nvmlDeviceGetName(gpu), gib, versions, target)
