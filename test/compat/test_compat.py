"""The files of every release still train as PyTorch does."""

import lzma
import shutil
from pathlib import Path

import pytest
import torch
from freeze import RECIPE, make_model
from freeze_plan import Tagger
from safetensors.torch import load_file

from tools import HAS_GPU, Run, compile_model

STEPS = 5


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def losses(release):
    return train_in_pytorch(make_model(), release)


def train_in_pytorch(model, folder):
    rows = load_file(folder / "rows.safetensors")
    weights = load_file(folder / "weights.safetensors")
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0)
    found = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        outputs = model(**rows)
        loss = getattr(outputs, "loss", outputs)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        found.append(loss.item())
    return found


def train(program, release, out, *options):
    options = ("--weights", release / "weights.safetensors", *RECIPE, *options)
    run = Run(program, release / "rows.safetensors", out, f"--steps={STEPS}", *options)
    assert "warning" not in run.log
    return pytest.approx(run.losses, abs=1e-4)


def test_the_program(release, losses, tmp_path):
    for device in ["cpu"] + ["cuda"] * HAS_GPU:
        program = release / "model.mopt"
        assert losses == train(program, release, tmp_path / device, f"--device={device}")


def test_the_module_and_the_checkpoint(release, losses, tmp_path):
    program = tmp_path / "model.mopt"
    compile_model(release / "model.mlir", program, "--target=cpu")
    assert losses == train(program, release, tmp_path / "whole")
    shutil.copy(release / "checkpoint.safetensors", tmp_path)
    assert losses[2:] == train(program, release, tmp_path, "--resume")


def test_the_planned_module(release, tmp_path):
    plan, program = release / "plan", tmp_path / "model.mopt"
    module = tmp_path / "planned.mlir"
    module.write_bytes(lzma.decompress((plan / "planned.mlir.xz").read_bytes()))
    compile_model(module, program)
    assert train_in_pytorch(Tagger(), plan) == train(program, plan, tmp_path / "run")
