"""Trains a module here and in PyTorch, and compares the losses and every tensor of its state."""

import copy
import math

import memopt
import pytest
import torch
from torch import nn

from tools import GRADIENT_PLAN, Run, compile_model, write_rows

RATE = 0.1
STEPS = 3
RECIPE = (f"--steps={STEPS}", f"--lr={RATE}", "--schedule=constant", "--no-shuffle")


def make_rows(rows=4 * STEPS):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(rows, 6, generator=generator)
    return {"x": x, "labels": torch.randint(0, 6, (rows,), generator=generator)}


class Case(nn.Module):
    """Two layers, and a function of the module and the batch that gives the loss."""

    def __init__(self, loss, **more):
        super().__init__()
        self.a, self.b, self.loss = nn.Linear(6, 6), nn.Linear(6, 6), loss
        for name, value in more.items():
            if type(value) is torch.Tensor:
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, x, labels):
        return self.loss(self, x, labels)


class Together(nn.ModuleDict):
    """One export for many cases. A tensor that differs has its case's name."""

    def forward(self, x, labels):
        return sum(case(x, labels) for case in self.values())


def split_batches(rows):
    parts = zip(*(column.chunk(STEPS) for column in rows.values()), strict=True)
    return [dict(zip(rows, part, strict=True)) for part in parts]


def loss_of(result):
    return result if isinstance(result, torch.Tensor) else result["loss"]


class Agreement:
    """Exports the module, and then trains it in PyTorch."""

    def __init__(self, module, folder, rows=None):
        rows = rows or make_rows()
        batches = split_batches(rows)
        self.folder, self.onnx = folder, folder / "model.onnx"
        self.data = write_rows(rows, folder / "rows")
        self.eval_data = write_rows(batches[0], folder / "eval")
        self.start = copy.deepcopy(module.state_dict())
        memopt.export(module, batches[0], self.onnx)
        optimizer, self.losses = torch.optim.SGD(module.parameters(), RATE), []
        for batch in batches:
            optimizer.zero_grad()
            loss = loss_of(module(**copy.deepcopy(batch)))
            loss.backward()
            optimizer.step()
            self.losses.append(loss.item())
        self.end = copy.deepcopy(module.state_dict())
        with torch.no_grad():
            self.eval_loss = loss_of(module.eval()(**batches[0])).item()

    def compile(self, device, *options):
        target = ["--target=cpu"] * (device == "--device=cpu")
        precision = ["--precision=fp32"] * (not any("--precision" in each for each in options))
        program = self.folder / "model.mopt"
        compile_model(self.onnx, program, *target, *precision, *GRADIENT_PLAN, *options)
        return program

    def check(self, device, *options):
        self.check_program(self.compile(device, *options), device, "--check")

    def check_finite(self, device, precision):
        program = self.compile(device, f"--precision={precision}")
        # Enough steps for the loss scale to come down.
        recipe = ("--steps=24", "--lr=1e-3", device)
        run = Run(program, self.data, self.folder / f"{precision}{device}", *recipe)
        assert sum("skipped" in step for step in run.metrics) < 12
        assert all(math.isfinite(step["loss"]) for step in run.metrics)
        assert all(tensor.isfinite().all() for tensor in run.weights.values())

    def check_resumed(self, program):
        Run(program, self.data, self.folder / "stopped", *RECIPE[1:], "--steps=2", "--save-every=1")
        self.check_program(program, "--resume", out=self.folder / "stopped")

    def check_program(self, program, *options, out=None):
        out = out or self.folder / f"run{len(list(self.folder.glob('run*')))}"
        run = Run(program, self.data, out, *RECIPE, f"--eval-data={self.eval_data}", *options)
        ours = self.start | run.weights
        wrong = [
            name
            for name, theirs in self.end.items()
            if not torch.allclose(ours[name].double(), theirs.double(), rtol=1e-4, atol=2e-6)
        ]
        assert not wrong, wrong
        assert run.losses == pytest.approx(self.losses, rel=2e-5, abs=1e-6)
        assert run.metrics[-1]["eval_loss"] == pytest.approx(self.eval_loss, rel=2e-5, abs=1e-6)
