"""Seeded random graphs, which mix views, reductions and products as no model does."""

import random

import pytest
import torch

from models import assert_gradients_agree, export_plainly, torch_gradients
from tools import GRADIENT_PLAN, call, compile_model, describe_card, first_gradients, write_rows

SHAPES = [(6, 4, 8), (24, 8), (4, 48), (8, 6, 4), (2, 96), (96, 2), (192,)]

# Each takes two tensors of 192 elements and a draw, and gives another.
STEPS = [
    lambda x, y, draw: x + y.reshape(x.shape),
    lambda x, y, draw: x * y.reshape(x.shape).tanh(),
    lambda x, y, draw: torch.nn.functional.gelu(x),
    lambda x, y, draw: x.reshape(draw.choice(SHAPES)),
    lambda x, y, draw: x.permute(draw.sample(range(x.dim()), x.dim())),
    lambda x, y, draw: x - y.reshape(x.shape).mean(draw.randrange(x.dim()), keepdim=True),
    lambda x, y, draw: x * y.mean().cos(),
    lambda x, y, draw: x.softmax(draw.randrange(x.dim())) + x,
    lambda x, y, draw: torch.nn.functional.layer_norm(x.reshape(24, 8), [8]),
    lambda x, y, draw: x.reshape(24, 8) @ y.reshape(8, 24)[:, 3:11] / 4,
    lambda x, y, draw: x.reshape(3, 8, 8).transpose(1, 2) @ y.reshape(3, 8, 8) / 4,
    lambda x, y, draw: torch.cat([x[1:], y.reshape(x.shape)[:1]]),
    lambda x, y, draw: x + y.reshape(x.shape)[..., 1:2].sin(),
]


class RandomGraph(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.seed = seed
        self.weights = torch.nn.ParameterList(torch.randn(shape) for shape in SHAPES[:3])

    def forward(self, x):
        draw = random.Random(self.seed)
        values = [weight * x.reshape(weight.shape) for weight in self.weights]
        unread = set(range(len(values)))
        for _ in range(40):
            first, second = draw.randrange(len(values)) // 4, draw.randrange(len(values))
            values.append(draw.choice(STEPS)(values[-1 - first], values[second], draw))
            unread = unread - {len(values) - 2 - first} | {len(values) - 1}
        return sum(values[index].sin().mean() for index in sorted(unread))


@pytest.mark.parametrize("seed", range(24))
def test_gradients_agree_with_and_without_recomputation(seed, device, tmp_path):
    module = RandomGraph(seed)
    batch = {"x": torch.randn(1, 192)}
    onnx = export_plainly(module, batch, tmp_path / "model.onnx", dynamo=False)
    data = write_rows(batch, tmp_path / "rows")
    model, plan, program = (tmp_path / name for name in ("model.mlir", "plan.mlir", "model.mopt"))
    call("import", onnx, "-o", model)
    on_cpu = device == "--device=cpu"
    # A launch takes more memory than these tensors do, so none would be recomputed.
    target = "cpu" if on_cpu else describe_card(tmp_path, bytes_per_launch=0)
    options = ("--target", target, "--precision=fp32", *GRADIENT_PLAN)
    start = {name: weight.clone() for name, weight in module.state_dict().items()}
    _, exact = torch_gradients(module.double(), {"x": batch["x"].double()})

    results = []
    # By passes, since on a GPU any budget that holds a context has room for all of this.
    for middle in ([], ["--memopt-schedule-kernels"]):
        passes = ("--memopt-prepare-step", *middle, "--memopt-share-buffers")
        call("opt", model, *options, *passes, "-o", plan)
        assert (compile_model(plan, program)["recomputed_launches"] > 0) == bool(middle)
        out = tmp_path / str(len(results))
        checks = ["--check"] if on_cpu else []
        results.append(first_gradients(program, data, out, start, device, *checks)[1])
        assert_gradients_agree(results[-1], exact)
    if on_cpu:
        assert all(torch.equal(results[0][name], results[1][name]) for name in start)
