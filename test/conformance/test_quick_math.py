"""Kernels on 16-bit tensors take cheaper functions, whose error must hide in the rounding."""

import pytest
import torch
from safetensors.torch import load_file

from capi import open_session
from models import export_plainly
from tools import HAS_GPU, compile_model, write_rows

FUNCTIONS = {
    "quickErf": torch.erf,
    "quickExp": torch.exp,
    "quickDivide": lambda x: x / (x.abs() + 3),
}


class BetweenProducts(torch.nn.Module):
    """The products make the function's operand and result narrow, and change no value."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.identity = torch.nn.Parameter(torch.eye(256))

    def forward(self, x):
        return self.function(x @ self.identity) @ self.identity


def compile_between_products(function, x, precision, folder):
    model = export_plainly(BetweenProducts(function), {"x": x}, folder / "model.onnx", dynamo=False)
    options = ("--predict", "--target=h100", f"--precision={precision}")
    compile_model(model, folder / "model.mopt", *options)
    return (folder / "model.mopt").read_bytes()


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_every_value(name, precision, dtype, tmp_path):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).float().view(256, 256)
    # An infinite result would spoil its whole row in the second product.
    x = x.nan_to_num(0).clamp(-60000, 11)
    assert f"= {name}(".encode() in compile_between_products(
        FUNCTIONS[name], x, precision, tmp_path
    )
    data, limits = write_rows({"x": x}, tmp_path / "rows"), torch.finfo(dtype)
    results = []
    for device in ["cpu"] + ["cuda"] * HAS_GPU:
        with open_session(tmp_path / "model.mopt", data, device) as session:
            session.predict(tmp_path / device)
        results += load_file(tmp_path / device).values()
    exact = FUNCTIONS[name](x.double())
    # Half a unit in the last place for each op, of which the division has two.
    halves = 2 if name == "quickDivide" else 1
    for result in results:
        torch.testing.assert_close(
            result.double(), exact, rtol=0.55 * halves * limits.eps, atol=limits.tiny
        )


@pytest.mark.parametrize(
    ("function", "precision"), [(lambda x: (x / x.exp()).floor(), "bf16"), (torch.erf, "fp32")]
)
def test_kernels_in_which_an_error_would_show(function, precision, tmp_path):
    program = compile_between_products(function, torch.ones(256, 256), precision, tmp_path)
    assert b"] = quick" not in program
