"""Adapters merged into expanded weights, and their thin products joined and paired."""

import re
import statistics

import memopt
import pytest
import torch
from adapters import PROJECTIONS, adapter_gradients, peft_gradients, round_trip, wrap

from models import VOCABULARY, export_plainly, tiny_llama
from networks import Projection
from tools import GRADIENT_PLAN, Run, call, write_rows

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
ENCODINGS = {
    "none": [],
    "int8": ["--quantize=int8"],
    "nf4": ["--quantize=nf4", "--no-double-quant"],
}


def plan(model, device, *options):
    """Compiles for tensor cores on either device, and returns the program and its launches."""
    text, program = model.with_suffix(".mlir"), model.with_suffix(".mopt")
    target = ["--target=a100"] if device == "--device=cpu" else []
    call("opt", model, "-o", text, *target, *options, "--report", model.with_suffix(".json"))
    call("compile", text, "-o", program)
    return program, re.findall(r"exec.launch (.*)", text.read_text())


def find_merged_weight(shape, rank, encoding, precision, shrink, device, folder):
    """Ours, what bitsandbytes decodes, and the adapter's change in the factors' 16 bits."""
    torch.manual_seed(0)
    model, rows = Projection(*shape), {"x": torch.eye(shape[1])}
    model.inner.weight.data = 0.02 * torch.randn(shape)
    names = {"output_names": ["loss", "hidden"], "dynamo": False}
    onnx = export_plainly(model, rows, folder / "model.onnx", **names)
    wrapped = wrap(model, folder / "start", r=rank, lora_alpha=3, target_modules=["inner"])
    up, down = (wrapped.inner.lora_B.default.weight, wrapped.inner.lora_A.default.weight)
    up.data /= shrink
    wrapped.save_pretrained(folder / "start")
    lora = (f"--lora-rank={rank}", "--lora-alpha=3", "--lora-targets=inner")
    program, _ = plan(onnx, device, *lora, f"--precision={precision}", *ENCODINGS[encoding])
    options = ("--predict", "--check", "--adapter", folder / "start", device)
    run = Run(program, write_rows(rows, folder / "rows"), folder / "run", *options)
    up, down = (factor.detach().to(TYPES[precision]).float() for factor in (up, down))
    decoded = round_trip(model.inner.weight.data, encoding, double_quant=False)
    return run.predictions["hidden"].T, decoded, 3 / rank * up @ down


@pytest.mark.parametrize(
    ("shape", "rank", "encoding", "precision"),
    [
        ((128, 512), 16, "nf4", "bf16"),
        ((203, 328), 4, "nf4", "fp16"),
        ((300, 264), 24, "int8", "bf16"),
        ((272, 256), 64, "nf4", "bf16"),
    ],
    ids=str,
)
def test_the_sum_is_rounded_once(shape, rank, encoding, precision, device, tmp_path):
    ours, base, change = find_merged_weight(shape, rank, encoding, precision, 1, device, tmp_path)
    expected = (base + change).to(TYPES[precision]).float()
    assert (ours == expected).float().mean() > 0.995
    torch.testing.assert_close(ours, expected, rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("encoding", ["int8", "nf4"])
def test_an_adapter_far_below_the_rounding_counts_on_average(encoding, device, tmp_path):
    ours, base, change = find_merged_weight(
        (1024, 1024), 16, encoding, "bf16", 64, device, tmp_path
    )
    assert change.std() < base.std() / 2**11
    moved = ours - base.bfloat16().float()
    assert (moved * change).sum() / change.square().sum() == pytest.approx(1, abs=0.05)


LENGTHS = [520, 301, 77, 410]


@pytest.mark.parametrize(
    ("encoding", "rank", "precision", "options"),
    [
        ("none", 16, "bf16", []),
        ("none", 24, "fp16", ["--row-lengths=520"]),
        ("none", 8, "bf16", ["--budget=min"]),
        ("nf4", 16, "bf16", ["--row-lengths=520"]),
        ("nf4", 32, "bf16", []),
        ("int8", 8, "bf16", ["--budget=min"]),
    ],
    ids=str,
)
def test_gradients_are_as_exact_as_pefts(encoding, rank, precision, options, device, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 4104, "initializer_range": 0.04}
    model = tiny_llama(attention_bias=True, max_position_embeddings=520, **sizes)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    ids = torch.randint(VOCABULARY, mask.shape)
    rows = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    memopt.export(model, rows, onnx := tmp_path / "model.onnx")
    lora = (f"--lora-rank={rank}", "--lora-alpha=20", f"--precision={precision}", *GRADIENT_PLAN)
    program, launches = plan(onnx, device, *lora, *ENCODINGS[encoding], *options)
    if "--budget=min" not in options:
        assert any(launch.startswith('"thin_pair"') for launch in launches)

    for name, module in model.named_modules():
        if encoding != "none" and name.rpartition(".")[2] in PROJECTIONS:
            module.weight.data = round_trip(module.weight.data, encoding, double_quant=False)
    wrapped = wrap(model, tmp_path / "start", r=rank, lora_alpha=20, target_modules=PROJECTIONS)
    data = write_rows(rows | {"memopt.length": mask.sum(1)}, tmp_path / "rows")
    _, ours = adapter_gradients(
        program, data, tmp_path / "start", tmp_path / "run", device, "--check"
    )
    _, exact = peft_gradients(wrapped, rows)
    with torch.autocast("cpu", torch.bfloat16):
        _, rounded = peft_gradients(wrapped, rows)
    ratios = [(ours[n] - exact[n]).norm() / (rounded[n] - exact[n]).norm() for n in exact]
    assert statistics.median(ratios) <= 1.5
    assert max(ratios) <= 2.5
