"""What cannot be exported is refused with its module, its line and a way out."""

import random

import memopt
import numpy as np
import pytest
import torch
from torch import nn

from agreeing import Case, make_rows


class Inner(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, 0
        self.linear, self.generator = nn.Linear(6, 6), np.random.default_rng(0)

    def forward(self, x):
        return self.function(self, self.linear(x))


def counting(m, h):
    m.calls += 1
    return h * m.calls


def branching(m, h):
    if h.sum() > 0:
        return h
    return -h


def skipping(m, h):
    if torch.rand(()) < 0.5:
        return h
    return -h


def overwriting(m, h):
    places = torch.arange(6)
    places[1:].copy_(h[0, 1:] > 0)
    return h if int(places[2]) else -h


def clamping(m, h):
    m.linear.weight.data.clamp_(-1, 1)
    return h


def penalizing(m, h):
    return h + torch.autograd.grad(h.sum(), m.linear.bias, create_graph=True)[0]


FAULTS = {
    "numpy": (lambda m, h: h * np.random.rand(), "np.random.rand", "NumPy's random", "torch.rand"),
    "python": (lambda m, h: h * random.random(), "random.random", "Python's or", "torch.rand"),
    "own": (lambda m, h: h * m.generator.normal(), "generator.normal", "random", "torch.rand"),
    "counter": (counting, "m.calls += 1", "'calls'", "register_buffer"),
    "branch": (branching, "if h.sum() > 0", "branches", "torch.where"),
    "chance": (skipping, "if torch.rand(())", "branches", "torch.where"),
    "written": (overwriting, "int(places[2])", "values of a tensor", "torch.where"),
    "mask": (lambda m, h: h[h > 0], "h[h > 0]", "depends on the data", "mask"),
    "unique": (lambda m, h: h.unique(), "h.unique()", "depends on the data", "mask"),
    "to_numpy": (lambda m, h: h * h.detach().numpy().max(), ".numpy()", "NumPy", "torch's"),
    "no_onnx": (lambda m, h: torch.linalg.svdvals(h), "svdvals", "svd", "other operations"),
    "no_op": (lambda m, h: torch.fft.rfft(h).abs(), "rfft", "DFT", "other operations"),
    "weights": (clamping, "clamp_", "changes the parameter", "copy"),
    "second_order": (penalizing, "autograd.grad", "differentiates", "derivative"),
    "bug": (lambda m, h: h @ h, "h @ h", "RuntimeError", "runs in PyTorch"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_refusal_names_the_module_and_the_line(fault, tmp_path):
    function, code, reason, way_out = FAULTS[fault]
    module = Case(lambda m, x, y: m.inner(m.a(x)).sum(), inner=Inner(function))
    with pytest.raises(memopt.MemoptError) as caught:
        memopt.export(module, make_rows(4), tmp_path / "model.onnx")
    first, place, note = str(caught.value).splitlines()
    assert "'inner' (Inner)" in first and reason in first
    assert __file__ in place and code in place
    assert note.startswith("note: ") and way_out in note


def test_a_model_without_weights_may_not_change_them_either(tmp_path):
    with torch.device("meta"):
        module = Case(lambda m, x, y: m.inner(m.a(x)).sum(), inner=Inner(clamping))
    with pytest.raises(memopt.MemoptError, match=r"changes a parameter\n.*clamp_"):
        memopt.export(module, make_rows(4), tmp_path / "model.onnx")


def test_a_result_without_a_loss_is_refused(tmp_path):
    module = Case(lambda m, x, y: {"total": m.a(x).sum()})
    with pytest.raises(memopt.MemoptError, match=r"(?s)the keys \['total'\].*the key 'loss'"):
        memopt.finetune(module, make_rows(4), tmp_path / "run", batch_size=4)
