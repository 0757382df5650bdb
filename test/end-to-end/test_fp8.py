"""Products in FP8, against PyTorch's own rounding to float8_e4m3fn."""

import copy
import json

import memopt
import pytest
import torch
from adapters import PROJECTIONS, adapter_gradients, peft_gradients, round_trip, wrap

from levers import PLENTY, find_levers, plan_with
from models import export_plainly, padded_rows, tiny_llama, torch_gradients
from tools import GRADIENT_PLAN, HAS_CUDA, Run, call, compile_model, first_gradients, write_rows

FP8 = "--precision=fp8"


def round_to_fp8(matrix, *axes):
    """With the least power of two as the scale of what lies along the axes."""
    values = matrix.bfloat16().double()
    scale = (values.abs().amax(axes, keepdim=True) / 448).log2().ceil().exp2().clamp(min=2**-60)
    return ((values / scale).float().to(torch.float8_e4m3fn).double() * scale).float()


class RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return round_to_fp8(x, -1) @ round_to_fp8(weight, 0, 1).T

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        of_weight = gradient.flatten(0, -2).T @ x.flatten(0, -2)
        return round_to_fp8(gradient, -1) @ round_to_fp8(weight, 0, 1), of_weight


def round_layers(model):
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if type(layer) is torch.nn.Linear and "head" not in name and "lora_" not in name:
            layer.forward = lambda x, own=layer: (
                RoundedProduct.apply(x, own.weight) + (0 if own.bias is None else own.bias)
            )
    return model


class Probe(torch.nn.Module):
    """The gradient of `gain` is the product, and that of `shift` is the product backward."""

    def __init__(self, rows, depth, columns):
        super().__init__()
        torch.manual_seed(0)
        self.inner = torch.nn.Linear(depth, columns, bias=False)
        self.inner.weight.data = torch.randn(columns, depth) * torch.rand(columns, 1)
        self.shift = torch.nn.Parameter(torch.zeros(rows, depth))
        self.gain = torch.nn.Parameter(draw_rows(rows, columns).flip(0))
        self.head = torch.nn.Linear(1, 1)
        torch.nn.init.ones_(self.head.weight)

    def forward(self, x):
        return self.head((self.inner(x + self.shift) * self.gain).sum(1, keepdim=True)).sum()


def draw_rows(rows, width):
    """Their sizes lie further apart than one scale could serve, and one is all zeros."""
    values = torch.randn(rows, width) * torch.logspace(-6, 6, rows)[:, None]
    return values.index_fill(0, torch.tensor(1), 0).bfloat16().float()


def export_probe(folder, shape):
    model = Probe(*shape)
    rows = {"x": draw_rows(*shape[:2])}
    export_plainly(model, rows, folder / "model.onnx", dynamo=False)
    return model, rows


# The last has whole blocks of NF4 in each row, and rows too long for a block's registers.
@pytest.mark.parametrize("shape", [(37, 48, 16), (130, 400, 272), (24, 8256, 144)], ids=str)
@pytest.mark.parametrize("weight", ["trained", "none", "int8", "nf4"])
def test_products_round_as_in_pytorch(weight, shape, device, tmp_path):
    model, rows = export_probe(tmp_path, shape)
    before = copy.deepcopy(model.state_dict())
    frozen = ("--freeze=inner.*", f"--quantize={weight}", "--no-double-quant")
    plan = (FP8, *GRADIENT_PLAN, *frozen * (weight != "trained"))
    compile_model(tmp_path / "model.onnx", tmp_path / "model.mopt", *plan)
    data = write_rows(rows, tmp_path / "rows")
    _, ours = first_gradients(
        tmp_path / "model.mopt", data, tmp_path / "run", before, device, "--check"
    )
    if weight in ("int8", "nf4"):
        model.inner.weight.data = round_trip(model.inner.weight.data, weight, double_quant=False)
    _, theirs = torch_gradients(round_layers(model), rows)
    # Rows whose gradient is far below the parameter itself lose their digits in the step.
    seen = {"shift": slice(None), "gain": slice(shape[0] // 4, None), "inner.weight": slice(None)}
    for name in seen.keys() - ({"inner.weight"} if weight != "trained" else set()):
        own, expected = ours[name][seen[name]], theirs[name][seen[name]]
        # What is left is bf16's rounding of the result. FP8's own is ten times as large.
        assert ((own - expected).norm(dim=1) <= 2**-8 * expected.norm(dim=1)).all(), name


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_skips_the_step(value, device, tmp_path):
    _, rows = export_probe(tmp_path, (4, 16, 16))
    compile_model(tmp_path / "model.onnx", tmp_path / "model.mopt", FP8)
    spoiled = torch.cat([rows["x"], rows["x"]])
    spoiled[2, 5] = value
    data = write_rows({"x": spoiled}, tmp_path / "rows")
    run = Run(tmp_path / "model.mopt", data, tmp_path / "run", "--steps=2", "--no-shuffle", device)
    assert ["skipped" in step for step in run.metrics] == [True, False]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A head's 24 features are no multiple of 16, which a loop over heads must pad."""
    folder = tmp_path_factory.mktemp("fp8")
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_key_value_heads": 4}
    model, rows = tiny_llama(attention_bias=True, **sizes), padded_rows(4, 96)
    memopt.export(model, rows, folder / "model.onnx")
    return model, rows, folder / "model.onnx", write_rows(rows, folder / "rows")


def measure_error(gradients, exact):
    """The median over parameters."""
    errors = [(gradients[name] - exact[name]).norm() / exact[name].norm() for name in gradients]
    return torch.stack(errors).median()


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_adapters_get_the_gradients_of_rounded_products(quantize, llama, device, tmp_path):
    model, rows, onnx, data = llama
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if quantize and name.endswith("proj.weight"):
            weight.data = round_trip(weight.data, quantize)
    wrapped = wrap(model, tmp_path / "start", r=16, lora_alpha=16, target_modules=PROJECTIONS)
    plan = (FP8, "--lora-rank=16", f"--quantize={quantize or 'none'}", *GRADIENT_PLAN)
    compile_model(onnx, tmp_path / "model.mopt", *plan)
    _, ours = adapter_gradients(
        tmp_path / "model.mopt", data, tmp_path / "start", tmp_path / "run", device, "--check"
    )
    exact, rounded = (peft_gradients(each, rows)[1] for each in (wrapped, round_layers(wrapped)))
    assert 0.67 < measure_error(ours, exact) / measure_error(rounded, exact) < 1.5


LEVERS = {
    "micro-batches": ({"batches": 4}, {"batch"}),
    "rows": ({"rows": 4, "budget": 0, "host": PLENTY}, {"rows", "offloaded activations"}),
    "heads": ({"heads": 4}, {"heads"}),
}


@pytest.mark.parametrize("lever", LEVERS)
def test_every_plan_trains_the_same_model(lever, llama, device, tmp_path):
    model, rows, onnx, data = llama
    choices, expected = LEVERS[lever]

    def train(name, **levers):
        program = tmp_path / f"{name}.mopt"
        _, text = plan_with(onnx, program, precision="fp8", **levers)
        train, _, evaluate = text.partition("exec.entry @evaluate")
        # Seven products in each of two layers, forward and backward.
        assert train.count('"fp8_matmul"') >= 28 and "fp8" not in evaluate.partition("#loc")[0]
        return text, first_gradients(program, data, tmp_path / name, model.state_dict(), device)[1]

    (_, plain), (text, ours) = train("plain"), train("levered", **choices)
    assert expected <= find_levers(text)
    exact, rounded = (torch_gradients(each, rows)[1] for each in (model, round_layers(model)))
    noise = measure_error(rounded, exact)
    assert 0.67 < measure_error(ours, exact) / noise < 1.5
    # A sum in another order differs in bf16's last place, which now and then changes a code.
    assert measure_error(ours, plain) < noise / 2


def test_packed_rows_train(chat_model, cache, device, tmp_path):
    rows = [{"prompt": "Count. " * (1 + n % 7), "completion": f"It is {n}."} for n in range(16)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def tune(precision):
        out = tmp_path / precision
        options = {"lora_rank": 16, "quantize": "nf4", "steps": 4, "batch_size": 4}
        options |= {"device": device.partition("=")[2], "precision": precision}
        options |= {"report": out.with_suffix(".json")}
        memopt.finetune(chat_model, data=tmp_path / "rows.jsonl", out=out, **options)
        lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        return [line["loss"] for line in lines], json.loads(options["report"].read_text())

    (ours, report), (theirs, _) = tune("fp8"), tune("bf16")
    assert ours != theirs and ours == pytest.approx(theirs, rel=0.02)
    assert not any("runs all its slots" in note for note in report["notes"])


@pytest.mark.skipif(not HAS_CUDA, reason="this build has no NVRTC")
@pytest.mark.parametrize("target", ["rtx4090", "h100"])
@pytest.mark.parametrize("quantize", ["none", "int8", "nf4"])
def test_its_kernels_compile(target, quantize, tmp_path):
    export_probe(tmp_path, (37, 48, 16))
    plan = (FP8, f"--target={target}", "--freeze=inner.*", f"--quantize={quantize}")
    compile_model(tmp_path / "model.onnx", tmp_path / "model.mopt", *plan)
    assert b"cvt.rn.satfinite.e4m3x2" in (tmp_path / "model.mopt").read_bytes()


@pytest.mark.parametrize(
    ("target", "depth", "cause"),
    [("rtx3090", 16, "'rtx3090' is sm_86, and FP8 needs sm_89"), ("h100", 24, "multiples of 16")],
)
def test_what_cannot_use_it_is_refused(target, depth, cause, tmp_path):
    export_probe(tmp_path, (4, depth, 16))
    paths = (tmp_path / "model.onnx", "-o", tmp_path / "model.mopt")
    assert cause in call("compile", *paths, FP8, f"--target={target}", status=1)
