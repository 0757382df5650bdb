"""The kernels of experts against PyTorch, in each form and however the tokens route.

Programs run in the arena-checking mode. Each also compiles for a GPU, with or without one.
"""

from dataclasses import dataclass

import memopt
import pytest
import torch
from adapters import round_trip
from memopt.exporting.experts import multiply
from safetensors.torch import load_file

from tools import GRADIENT_PLAN, GRADIENT_RATE, HAS_GPU, Run, call, recover_gradients, write_rows


@dataclass(frozen=True)
class Form:
    tokens: int = 150
    picks: int = 2
    experts: int = 3
    depth: int = 160
    columns: int = 136
    is_transposed: bool = False
    has_bias: bool = False
    rank: int = 0
    encoding: str | None = None


FORMS = {
    "wide": Form(has_bias=True),
    "transposed": Form(is_transposed=True, depth=72, columns=264),
    "narrow": Form(depth=40, columns=24, experts=70, picks=5),
    "odd": Form(tokens=70, depth=19, columns=67, has_bias=True),
    "adapted": Form(rank=16, columns=256, is_transposed=True, has_bias=True),
    "nf4": Form(rank=8, encoding="nf4", depth=224, columns=200),
    "int8": Form(rank=72, encoding="int8", depth=96, columns=160, is_transposed=True),
}


class Layer(torch.nn.Module):
    """Its rows train too, so that the product runs in both directions."""

    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        self.form, experts = form, form.experts

        def make(*shape, trains=True):
            return torch.nn.Parameter(torch.randn(shape), trains)

        stored = (form.depth, form.columns) if form.is_transposed else (form.columns, form.depth)
        self.rows = make(form.tokens, form.depth)
        self.weights = make(experts, *stored, trains=not form.encoding)
        self.shifts = make(experts, form.columns) if form.has_bias else None
        if form.rank:
            self.down = make(experts, form.rank, form.depth)
            self.up = make(experts, form.rank, form.columns)

    def forward(self, choices, weighting, multiply=multiply):
        choices, rows = choices[0], self.rows[:, None].expand(-1, self.form.picks, -1)
        weights = self.weights if self.form.is_transposed else self.weights.mT
        result = multiply(rows, weights, choices, self.shifts)
        if self.form.rank:
            result = result + multiply(multiply(rows, self.down.mT, choices) / 16, self.up, choices)
        return {"loss": (result * weighting[0]).sum(), "logits": result[None]}


def multiply_densely(rows, weights, choices, bias=None):
    every = torch.einsum("tki,eio->tkeo", rows, weights) + (0 if bias is None else bias)
    return (every * (choices[..., None] == torch.arange(len(weights)))[..., None]).sum(2)


def list_routings(form):
    shape, generator = (1, form.tokens, form.picks), torch.Generator().manual_seed(1)
    return {
        "spread": torch.randint(form.experts, shape, generator=generator),
        "all to one": torch.ones(shape, dtype=torch.long),
        "some to none": torch.randint(-1, form.experts + 1, shape, generator=generator),
    }


def compute_exactly(form, batch):
    layer = Layer(form)
    if form.encoding:
        stored = layer.weights.data.mT if form.is_transposed else layer.weights.data
        stored.copy_(round_trip(stored.flatten(0, 1), form.encoding, False).view(stored.shape))
    outputs = layer.double()(**batch, multiply=multiply_densely)
    outputs["loss"].backward()
    gradients = {name: x.grad for name, x in layer.named_parameters() if x.requires_grad}
    return gradients | {"result": outputs["logits"].detach()}


@pytest.fixture(scope="module", params=FORMS)
def exported(request, tmp_path_factory):
    form, folder = FORMS[request.param], tmp_path_factory.mktemp(request.param)
    weighting = torch.randn(1, form.tokens, form.picks, form.columns)
    batches = [{"choices": x, "weighting": weighting} for x in list_routings(form).values()]
    memopt.export(Layer(form), batches[0], folder / "layer.onnx")
    return form, folder / "layer.onnx", batches


@pytest.mark.parametrize(
    ("target", "precision", "tolerance"),
    [
        ("h100", "bf16", 1e-2),
        ("rtx4090", "bf16", 1e-2),
        ("t4", "fp16", 2e-3),
        ("h100", "fp32", 1e-5),
    ],
)
def test_results_and_gradients(exported, target, precision, tolerance, tmp_path):
    form, onnx, batches = exported
    options = [f"--target={target}", f"--precision={precision}", *GRADIENT_PLAN]
    options += [f"--quantize={form.encoding}", "--no-double-quant"] * bool(form.encoding)
    call("opt", onnx, *options, "--budget=8GiB", "-o", tmp_path / "plan.mlir")
    plan = (tmp_path / "plan.mlir").read_text()
    assert ('"dequantize"' in plan) == (bool(form.encoding) and precision == "fp32")
    assert ("thin_lhs" in plan) == bool(form.rank)
    call("compile", tmp_path / "plan.mlir", "-o", program := tmp_path / "layer.mopt")

    before = Layer(form).state_dict()
    for index, batch in enumerate(batches):
        data, theirs = write_rows(batch, tmp_path / "rows"), compute_exactly(form, batch)
        for device in ("cpu", "cuda")[: 1 + HAS_GPU]:
            out, flags = tmp_path / f"{device}{index}", (f"--device={device}", "--check")
            result = Run(program, data, out / "predicted", "--predict", *flags).predictions
            ours = {"result": result["logits"]}
            if precision != "fp16":
                Run(program, data, out, "--steps=1", f"--lr={GRADIENT_RATE}", *flags)
                ours |= recover_gradients(before, load_file(out / "model.safetensors"))
            for name in ours.keys() & theirs.keys():
                error = (ours[name] - theirs[name]).norm() / theirs[name].norm()
                assert error <= tolerance, (device, index, name, error)
            assert precision == "fp16" or theirs.keys() <= ours.keys()
