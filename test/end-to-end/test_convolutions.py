"""Networks of convolutions and recurrences: agreement with PyTorch, and running statistics."""

import copy
from dataclasses import dataclass
from pathlib import Path

import memopt
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from models import (
    assert_gradients_agree,
    check_bf16_error,
    export_plainly,
    take,
    torch_gradients,
    unsettle,
)
from networks import ConvLstm, frame_rows, image_rows, resnet
from tools import GRADIENT_PLAN, HAS_GPU, Run, call, compile_model, first_gradients, write_rows

BATCH = 4


def make_network(family):
    torch.manual_seed(0)
    if family == "resnet":
        sizes = {"embedding_size": 8, "hidden_sizes": [32, 32, 64, 64], "depths": [1] * 4}
        return resnet(num_labels=5, **sizes), image_rows(3 * BATCH, 64, 5)
    if family == "vit":
        sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
        config = transformers.ViTConfig(
            image_size=16, patch_size=4, num_hidden_layers=1, num_labels=5, **sizes
        )
        return transformers.ViTForImageClassification(config), image_rows(3 * BATCH, 16, 5)
    cell = nn.LSTM if family == "conv-lstm" else nn.GRU
    return ConvLstm(10, 16, 5, cell), frame_rows(3 * BATCH, 12, 10, 5)


@dataclass
class Network:
    model: nn.Module
    rows: dict
    onnx: Path


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    """Exports each family once. Every call gives a model of its own, whose statistics may move."""
    exported = {}

    def get(family):
        if family not in exported:
            model, rows = make_network(family)
            path = tmp_path_factory.mktemp(family) / "model.onnx"
            memopt.export(unsettle(model).train(), take(rows, 0, BATCH), path)
            exported[family] = Network(model, rows, path)
        return copy.deepcopy(exported[family])

    return get


def check_step(model, batch, path, folder, device, *options):
    """Compares the gradients and the running statistics of one step in fp32."""
    program, before = folder / "model.mopt", copy.deepcopy(model.state_dict())
    target = "--target=cpu" if device == "--device=cpu" else "--precision=fp32"
    report = compile_model(path, program, target, *GRADIENT_PLAN, *options)
    data = write_rows(batch, folder / "batch")
    loss, ours = first_gradients(program, data, folder / "run", before, device, "--check")
    expected_loss, theirs = torch_gradients(model, batch)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_gradients_agree({name: ours[name] for name in theirs}, theirs)
    saved = load_file(folder / "run/model.safetensors")
    for name, buffer in model.named_buffers():
        if "running" in name:
            torch.testing.assert_close(saved[name], buffer)
    return report


@pytest.mark.parametrize("budget", ["1GiB", "min"])
@pytest.mark.parametrize("family", ["conv-lstm", "resnet", "vit"])
def test_gradients_in_fp32(networks, family, budget, device, tmp_path):
    network = networks(family)
    batch = take(network.rows, 0, BATCH)
    check_step(network.model, batch, network.onnx, tmp_path, device, f"--budget={budget}")


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, frames, labels):
        return self.model(frames, labels).loss


def test_the_legacy_exporter(device, tmp_path):
    model, rows = make_network("conv-gru")
    module = Loss(unsettle(model))
    path = export_plainly(module, rows, tmp_path / "model.onnx", dynamo=False)
    check_step(module, rows, path, tmp_path, device, "--budget=min")


@pytest.mark.parametrize("family", ["conv-lstm", "resnet", "vit"])
def test_bf16_error_is_near_that_of_autocast(networks, family, device, tmp_path):
    network = networks(family)
    batches = [take(network.rows, BATCH * index, BATCH) for index in range(3)]
    check_bf16_error(network.model, batches, network.onnx, tmp_path, device)


def test_statistics_serve_evaluation_and_survive_a_resume(networks, device, tmp_path):
    network, program = networks("conv-lstm"), tmp_path / "model.mopt"
    # A glob for whole layers also matches their statistics.
    compile_model(network.onnx, program, "--precision=fp32", "--budget=min", "--train=*")
    data = write_rows(network.rows, tmp_path / "rows")
    recipe = (device, "--lr=1e-2", "--schedule=constant", "--save-every=2", "--eval-data", data)
    whole = Run(program, data, tmp_path / "whole", "--steps=4", *recipe)
    Run(program, data, tmp_path / "parts", "--steps=2", *recipe)
    parts = Run(program, data, tmp_path / "parts", "--steps=4", "--resume", *recipe)
    torch.testing.assert_close(parts.weights, whole.weights, atol=1e-4, rtol=1e-4)

    network.model.load_state_dict(whole.weights)
    expected = network.model.eval()(**network.rows)
    assert whole.metrics[-1]["eval_loss"] == pytest.approx(expected.loss.item(), abs=1e-4)
    weights = f"--weights={whole.out / 'model.safetensors'}"
    predicted = Run(program, data, tmp_path / "predicted", device, "--predict", weights)
    torch.testing.assert_close(predicted.predictions["logits"], expected.logits, atol=1e-4, rtol=0)


def test_statistics_go_with_an_adapter(networks, tmp_path):
    network, program = networks("conv-lstm"), tmp_path / "model.mopt"
    compile_model(network.onnx, program, "--target=cpu", "--lora-rank=2", "--lora-targets=head")
    batch = take(network.rows, 0, BATCH)
    data = write_rows(batch, tmp_path / "batch")
    Run(program, data, tmp_path / "run", "--device=cpu", "--steps=1", "--lr=0")
    options = ("--device=cpu", "--predict", f"--adapter={tmp_path / 'run'}")
    logits = Run(program, data, tmp_path / "predicted", *options).predictions["logits"]
    network.model(**batch)
    torch.testing.assert_close(logits, network.model.eval()(**batch).logits)


class Normalized(nn.Module):
    """Deep enough that its smallest plan computes its norms again.

    One norm runs twice, and one keeps no statistics.
    """

    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.BatchNorm1d(8), nn.BatchNorm1d(8)
        self.last = nn.BatchNorm1d(8, track_running_stats=False)
        self.layers = nn.ModuleList(nn.Conv1d(8, 8, 3, padding=1, bias=False) for _ in range(6))

    def forward(self, x):
        x = self.first(x)
        for index, layer in enumerate(self.layers):
            x = (self.shared(layer(x)) if index < 2 else layer(x)).tanh()
        return self.last(x).exp().mean()


@pytest.mark.parametrize("options", [{"dynamo": False}, {"optimize": False}], ids=str)
def test_recomputation_moves_a_statistic_once(options, device, tmp_path):
    torch.manual_seed(0)
    model, noise = Normalized(), torch.randn(8, 8, 512)
    batch = {"x": 10 + noise - noise.mean((0, 2), keepdim=True)}
    path = export_plainly(model, batch, tmp_path / "model.onnx", **options)
    # The legacy exporter runs the model, and writes the statistics as that leaves them.
    expected = 0.9 * model.first.running_mean + 1
    check_step(model, batch, path, tmp_path, device, "--budget=min")
    mean = load_file(tmp_path / "run/model.safetensors")["first.running_mean"]
    torch.testing.assert_close(mean, expected)
    call("opt", path, "--target=cpu", "--budget=min", "-o", tmp_path / "plan.mlir")
    assert "recomputed" in (tmp_path / "plan.mlir").read_text()


class Unnormalized(nn.Module):
    """Has no batch norm, so its smallest plan runs micro-batches."""

    def __init__(self):
        super().__init__()
        self.down = nn.Conv1d(3, 8, 3, padding=1)
        self.norm = nn.GroupNorm(2, 8)
        self.up = nn.ConvTranspose1d(8, 8, 4, stride=2, padding=1)
        self.recurrent = nn.LSTM(16, 8, batch_first=True)

    def forward(self, x):
        skipped = self.norm(self.down(x)).tanh()
        joined = torch.cat([self.up(nn.functional.max_pool1d(skipped, 2)), skipped], 1)
        return self.recurrent(joined.transpose(1, 2))[0].square().mean()


def test_micro_batches(device, tmp_path):
    torch.manual_seed(0)
    model, batch = unsettle(Unnormalized()), {"x": torch.randn(8, 3, 64)}
    path = export_plainly(model, batch, tmp_path / "model.onnx", dynamo=False)
    check_step(model, batch, path, tmp_path, device, "--budget=min")
    call("opt", path, "--target=cpu", "--budget=min", "-o", tmp_path / "plan.mlir")
    assert "over batch" in (tmp_path / "plan.mlir").read_text().split("@evaluate")[0]


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "message"),
    [
        ("Conv", [(1, 4, 8), (2, 3, 3)], {}, "do not suit an input of shape [1, 4, 8]"),
        ("Conv", [(1, 4, 2), (2, 4, 3)], {}, "longer than the input's 2 positions"),
        ("Conv", [(1, 4, 8), (2, 4, 3)], {"strides": [0]}, "strides must have 1 values from 1"),
        ("MaxPool", [(1, 4, 8)], {}, "kernel_shape is missing"),
        ("LSTM", [(2, 1, 3), (1, 8, 3), (1, 8, 2)], {"clip": 1.0}, "clip and input_forget"),
        ("GRU", [(200, 1, 3), (1, 6, 3), (1, 6, 2)], {}, "linear_before_reset=0 it is supported"),
    ],
)
def test_refusals(op, shapes, attributes, message, tmp_path):
    inputs = [
        onnx.helper.make_tensor_value_info(f"x{index}", onnx.TensorProto.FLOAT, shape)
        for index, shape in enumerate(shapes)
    ]
    node = onnx.helper.make_node(op, [each.name for each in inputs], ["y"], **attributes)
    graph = onnx.helper.make_graph([node], "refused", inputs, [onnx.ValueInfoProto(name="y")])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)])
    onnx.save(model, tmp_path / "model.onnx")
    assert message in call("import", tmp_path / "model.onnx", status=1)


# Each is a layer, and the shape of its input.
SWEEPS = {
    "dense": lambda: [
        (nn.Conv2d(3, 64, 7, 2, 3), (32, 3, 224, 224)),
        (nn.Conv2d(3, 192, 16, 16), (8, 3, 224, 224)),
        (nn.Conv2d(64, 64, 3, 1, 1), (32, 64, 56, 56)),
        (nn.Conv2d(256, 512, 1, 2), (16, 256, 56, 56)),
        (nn.Conv2d(512, 512, 3, 2, 1), (1, 512, 7, 7)),
        (nn.Conv2d(1, 1, 5), (2, 1, 300, 9)),
        (nn.Conv1d(80, 100, 5, dilation=4), (16, 80, 1000)),
    ],
    "grouped": lambda: [
        (nn.Conv2d(96, 96, 7, 1, 3, groups=96), (16, 96, 56, 56)),
        (nn.Conv2d(128, 128, 3, 2, 1, groups=32), (16, 128, 28, 28)),
        (nn.Conv1d(30, 60, 31, groups=30), (4, 30, 500)),
    ],
    "transposed and deep": lambda: [
        (nn.ConvTranspose2d(128, 3, 4, 2, 1), (8, 128, 64, 64)),
        (nn.ConvTranspose1d(64, 32, 16, 8, 4), (4, 64, 200)),
        (nn.Conv3d(16, 32, 3, 1, 1), (2, 16, 16, 32, 32)),
        (nn.ConvTranspose3d(6, 5, 2, 2), (2, 6, 8, 9, 10)),
    ],
    "recurrent": lambda: [
        (nn.LSTM(700, 33, bidirectional=True), (50, 37, 700)),
        (nn.LSTM(16, 512), (300, 64, 16)),
        (nn.GRU(64, 256, bidirectional=True), (20, 128, 64)),
        (nn.GRU(1, 1), (1, 1, 1)),
        (nn.RNN(300, 40, nonlinearity="relu"), (280, 5, 300)),
    ],
}


class Sweep(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.layers = nn.ModuleList(layer for layer, _ in cases)
        self.shapes = [shape for _, shape in cases]
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        level = (x * self.gain).sum()
        results = (f(level.expand(s)) for f, s in zip(self.layers, self.shapes, strict=True))
        return sum((y[0] if isinstance(y, tuple) else y).square().mean() for y in results)


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_cudnn_fits_the_planned_workspace(sweep, precision, tmp_path):
    """The runtime refuses to start if cuDNN needs more than the plan has."""
    torch.manual_seed(0)
    model, batch = Sweep(SWEEPS[sweep]()), {"x": torch.ones(1, 1)}
    path = export_plainly(model, batch, tmp_path / "model.onnx", dynamo=False)
    compile_model(path, tmp_path / "model.mopt", f"--precision={precision}")
    data = write_rows(batch, tmp_path / "batch")
    run = Run(tmp_path / "model.mopt", data, tmp_path / "run", "--steps=2", "--eval-data", data)
    assert run.losses[0] == pytest.approx(model(**batch).item(), rel=1e-2)


def test_a_recurrence_too_long_for_cudnn_is_refused_when_compiling(tmp_path):
    def export(steps):
        module, batch = Sweep([(nn.LSTM(1, 1), (steps, 1, 1))]), {"x": torch.ones(1, 1)}
        return export_plainly(module, batch, tmp_path / f"{steps}.onnx", dynamo=False)

    program, too_long = tmp_path / "model.mopt", export(65536)
    message = call("compile", too_long, "--target=h100", "-o", program, status=1)
    assert "a recurrence has 65536 steps, and cuDNN runs at most 65535" in message
    assert not program.exists()
    compile_model(too_long, program, "--target=cpu")
    compile_model(export(65535), program, "--target=h100")
