"""Our side of a check: an export, compiled and run on the CPU in fp32 by the tools."""

import json
import shutil
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import safetensors.torch
import torch

from memopt import binaries
from memopt.checking.borrowing import widen
from memopt.checking.steps import Outcome, Tensors, UncheckedError
from memopt.errors import attempt

# After one SGD step this long, the change of a weight is its gradient with all its digits.
_RATE = 2.0**40


class NotFiniteError(Exception):
    """The runtime found a loss or a gradient that is not finite."""


def _call(tool: str, *arguments: object) -> None:
    line = [str(binaries.find_tool(tool)), *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, errors="replace", check=False)
    if tool == "run" and "not finite" in done.stderr:
        raise NotFiniteError
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        reason = errors[0].partition("error: ")[2] if errors else f"status {done.returncode}"
        raise UncheckedError(f"memopt-{tool} refuses the check's step on the CPU: {reason}")


def _save(tensors: Tensors, path: Path) -> Path:
    with attempt(f"write to {path.parent}"):
        safetensors.torch.save_file({n: t.contiguous() for n, t in tensors.items()}, path)
    return path


@dataclass
class Compiled:
    model: onnx.ModelProto
    folder: Path
    flags: Sequence[str]
    batch: Tensors
    # The names of the parameters that need a gradient, and of all that a checkpoint holds.
    trained: list[str]
    stored: list[str]

    def compile(self, trained: Collection[str]) -> None:
        for tensor in self.model.graph.initializer:
            if tensor.name in self.trained:
                notes = {note.key: note.value for note in tensor.metadata_props}
                notes["memopt.frozen"] = "" if tensor.name in trained else "1"
                onnx.helper.set_metadata_props(tensor, notes)
        with attempt(f"write to {self.folder}"):
            (graph := self.folder / "model.onnx").write_bytes(self.model.SerializeToString())
        plan = ["--target=cpu", "--precision=fp32", "--optimizer=sgd", "--no-clip", *self.flags]
        _call("compile", graph, *plan, "-o", self.folder / "model.mopt")

    def _run(self, start: Tensors, steps: int, rate: float) -> tuple[list[float], Tensors]:
        folder = self.folder
        shutil.rmtree(out := folder / "out", ignore_errors=True)
        rows = _save(
            {n: widen(column).clone() for n, column in self.batch.items()}, folder / "rows"
        )
        # Parameters that overlap in memory cannot be saved as they are.
        owners = {start[name].untyped_storage().data_ptr() for name in self.stored}
        copy = torch.clone if len(owners) < len(self.stored) else torch.detach
        weights = _save({name: copy(start[name]) for name in self.stored}, folder / "weights")
        # A model that PEFT has wrapped ends as an adapter, whose tensors have other names.
        is_adapted = any("lora_" in name for name in self.stored)
        _call(
            *("run", folder / "model.mopt", "--device=cpu", "--no-shuffle"),
            *(f"--data={rows}", f"--weights={weights}", f"--out={out}", f"--steps={steps}"),
            # Warm-up starts at a rate of 0.
            *(f"--lr={rate}", "--schedule=constant", f"--warmup={steps - 1}"),
            *[f"--save-every={steps}"] * is_adapted,
        )
        lines = (out / "metrics.jsonl").read_text().splitlines()
        losses = [json.loads(line)["loss"] for line in lines]
        result = "checkpoint.safetensors" if is_adapted else "model.safetensors"
        return losses, safetensors.torch.load_file(out / result)

    def run(self, start: Tensors, like: Outcome) -> Outcome:
        losses, end = self._run(start, len(like.losses), _RATE)
        state = {name: end[name] for name in end if name not in self.trained}
        # An update would hide what the forward pass does to a trained parameter.
        if any(name in like.state for name in self.trained):
            state = {n: t.clone() for n, t in self._run(start, len(like.losses), 0)[1].items()}
        trained = [name for name in self.trained if name in end]
        gradients = {n: (state.get(n, start[n]).float() - end[n]).div_(_RATE) for n in trained}
        return Outcome(losses, gradients, state)

    def find_not_finite(self, start: Tensors, steps: int) -> str:
        """The first parameter whose gradient is not finite. The runtime does not say which."""
        names = self.trained
        while len(names) > 1:
            first, rest = names[: len(names) // 2], names[len(names) // 2 :]
            try:
                self.compile(first)
                self._run(start, steps, _RATE)
            except NotFiniteError:
                rest = first
            except UncheckedError:
                # None of them reaches the loss.
                pass
            names = rest
        return names[0]
