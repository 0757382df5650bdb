"""Quantized weights against bitsandbytes, and 8-bit AdamW against fp32."""

import copy
import json

import bitsandbytes.functional as bnb
import memopt
import pytest
import torch
import transformers
from adapters import PROJECTIONS, assert_agrees_with_peft, read_spider, round_trip, wrap
from memopt.runtime.library import list_variables
from safetensors.torch import save_file

from models import export_plainly, take, train_in_pytorch
from networks import Projection
from tools import DATA, GRADIENT_PLAN, Run, call, compile_model, write_rows

ENCODINGS = {
    "int8": ["--quantize=int8"],
    "nf4": ["--quantize=nf4"],
    "nf4-wide": ["--quantize=nf4", "--no-double-quant"],
}


def decode(weight, encoding, folder, *options):
    """The weight as the product sees it, and the log."""
    rows = {"x": torch.eye(weight.shape[1])}
    names = {"output_names": ["loss", "hidden"], "dynamo": False}
    module = Projection(*weight.shape)
    module.inner.weight.data = weight.clone()
    model = export_plainly(module, rows, folder / "model.onnx", **names)
    plan = ("--freeze=inner.*", "--precision=fp32", *ENCODINGS[encoding])
    compile_model(model, folder / "model.mopt", *plan)
    data = write_rows(rows, folder / "rows")
    run = Run(folder / "model.mopt", data, folder / "run", "--predict", "--check", *options)
    return run.predictions["hidden"].T, run.log


def make_weight(rows, columns):
    torch.manual_seed(0)
    return torch.randn(rows, columns) * torch.rand(rows, 1)


@pytest.mark.parametrize("shape", [(200, 192), (6, 34)], ids=str)
@pytest.mark.parametrize("encoding", ["int8", "nf4-wide"])
def test_weights_decode_as_in_bitsandbytes(encoding, shape, device, tmp_path):
    weight = make_weight(*shape)
    ours, _ = decode(weight, encoding, tmp_path, device)
    theirs = round_trip(weight, encoding, double_quant=False)
    torch.testing.assert_close(ours, theirs, rtol=2e-7, atol=0)


def test_double_quantization_decodes_as_in_bitsandbytes(device, tmp_path):
    weight = make_weight(200, 192)
    ours, _ = decode(weight, "nf4", tmp_path, device)
    ours, theirs, exact = (
        tensor.reshape(-1, 64)
        for tensor in (ours, round_trip(weight, "nf4"), round_trip(weight, "nf4", False))
    )
    # On the CPU, bitsandbytes finds a scale's code in a table, and sometimes misses the nearest.
    agrees = torch.isclose(ours, theirs, rtol=1e-6, atol=0).all(1)
    is_nearer = (ours - exact).norm(dim=1) < (theirs - exact).norm(dim=1)
    assert (agrees | is_nearer).all()
    assert agrees.float().mean() > 0.99


@pytest.mark.parametrize(
    ("encoding", "kind"), [("int8", "int8"), ("nf4", "nf4"), ("nf4-wide", "nf4"), ("nf4", "fp4")]
)
def test_a_quantized_checkpoint_loads_as_it_is(encoding, kind, device, tmp_path):
    weight = make_weight(200, 192)
    if kind == "int8":
        codes, scales, _ = bnb.int8_vectorwise_quant(weight.half())
        tensors, theirs = {"inner.SCB": scales}, bnb.int8_vectorwise_dequant(codes, scales)
    else:
        codes, state = bnb.quantize_4bit(
            weight, blocksize=64, quant_type=kind, compress_statistics=encoding == "nf4"
        )
        tensors = {f"inner.weight.{key}": t for key, t in state.as_dict(packed=True).items()}
        theirs = bnb.dequantize_4bit(codes, state)
    save_file(tensors | {"inner.weight": codes}, tmp_path / "quantized.safetensors")
    options = (device, "--weights", tmp_path / "quantized.safetensors")
    ours, log = decode(torch.ones_like(weight), encoding, tmp_path, *options)
    torch.testing.assert_close(ours, theirs, rtol=2e-7, atol=0)
    assert "second time" not in log


def test_ragged_blocks(device, tmp_path):
    weight = make_weight(5, 13)
    ours, _ = decode(weight, "nf4-wide", tmp_path, device)
    codes, state = bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    assert torch.equal(ours, bnb.dequantize_4bit(codes, state))
    assert ours[-1, -1] == weight[-1, -1]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_all_zero_block(encoding, device, tmp_path):
    weight = make_weight(4, 64)
    weight[1] = 0
    ours, _ = decode(weight, encoding, tmp_path, device)
    assert not ours[1].any()
    assert (ours - weight).norm() < 0.15 * weight.norm()


def quantize_projections(model, encoding, double_quant=True):
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in PROJECTIONS:
            module.weight.data = round_trip(module.weight.data, encoding, double_quant)
    return model


@pytest.mark.parametrize("encoding", ["int8", "nf4-wide"])
def test_gradients_through_quantized_weights(decoder, encoding, device, tmp_path):
    base = quantize_projections(decoder.model, encoding, double_quant=False)
    wrapped = wrap(base, tmp_path / "start", r=8, target_modules=PROJECTIONS)
    target = "--target=cpu" if device == "--device=cpu" else "--precision=fp32"
    options = ("--lora-rank=8", "--budget=min", target, *ENCODINGS[encoding], *GRADIENT_PLAN)
    compile_model(decoder.onnx, tmp_path / "model.mopt", *options)
    batch = take(decoder.rows, 0, 4)
    start = tmp_path / "start"
    assert_agrees_with_peft(wrapped, batch, tmp_path / "model.mopt", start, device, "--check")


def test_weights_can_be_left_out(decoder, tmp_path):
    program, options = tmp_path / "model.mopt", ("--target=cpu", "--lora-rank=4")
    left_out = "--no-quantize=*.mlp.*,model.layers.0.self_attn.q_proj.weight"
    compile_model(decoder.onnx, program, *options, "--quantize=nf4", left_out)
    encoded = {each["name"] for each in list_variables(program) if each["dtype"] == "U8"}
    attention = {f"model.layers.{n}.self_attn.{x}_proj.weight" for n in (0, 1) for x in "qkvo"}
    assert encoded == attention - {"model.layers.0.self_attn.q_proj.weight"}
    assert "give that too" in call(
        "compile", decoder.onnx, "-o", program, *options, left_out, status=1
    )


def test_merging_qlora(decoder, tmp_path):
    program = tmp_path / "model.mopt"
    compile_model(decoder.onnx, program, "--target=cpu", "--lora-rank=4", "--quantize=nf4")
    adapter = ("--adapter", Run(program, decoder.data, tmp_path / "adapter", "--lr=2e-2").out)
    seen = Run(program, decoder.data, tmp_path / "seen", "--predict", *adapter).predictions
    call("run", program, *adapter, "--merge", "--out", tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert (merged(**decoder.rows).logits - seen["logits"]).abs().max() <= 1e-4
    assert (decoder.model(**decoder.rows).logits - seen["logits"]).abs().max() > 0.1


def test_each_option_lowers_the_figure_and_says_by_how_much(decoder, tmp_path):
    def plan(*options):
        return compile_model(decoder.onnx, tmp_path / "model.mopt", "--target=cpu", *options)

    lora = ("--budget=min", "--lora-rank=2")
    full, adapted = plan("--budget=min"), plan(*lora)
    int8, nf4 = plan(*lora, "--quantize=int8"), plan(*lora, "--quantize=nf4")
    assert full["peak_bytes"] > adapted["peak_bytes"] > int8["peak_bytes"] > nf4["peak_bytes"]
    assert adapted["savings"]["lora"] == pytest.approx(
        full["peak_bytes"] - adapted["peak_bytes"], rel=0.25
    )
    for report in (int8, nf4):
        saved = adapted["peak_bytes"] - report["peak_bytes"]
        assert report["savings"]["quantization"] == pytest.approx(saved, rel=0.25)

    def saving_at(budget):
        report = plan(f"--budget={budget}", "--lora-rank=2", "--quantize=auto")
        assert budget == "min" or report["peak_bytes"] <= budget
        return report["savings"].get("quantization", 0)

    savings = [report["savings"]["quantization"] for report in (int8, nf4)]
    assert saving_at(adapted["peak_bytes"]) == 0
    assert 0 < saving_at((adapted["peak_bytes"] + int8["peak_bytes"]) // 2) < savings[0]
    assert savings[0] < saving_at((int8["peak_bytes"] + nf4["peak_bytes"]) // 2) < savings[1]
    assert saving_at("min") == savings[1]
    call(
        "opt",
        decoder.onnx,
        "--target=cpu",
        "--budget=1KiB",
        "--lora-rank=2",
        "--quantize=auto",
        status=3,
    )


def test_quantizing_with_nothing_frozen(decoder):
    refusal = call("opt", decoder.onnx, "--budget=min", "--quantize=nf4", status=1)
    assert "frozen weights" in refusal
    assert "--lora-rank" in refusal


def test_eight_bit_adamw_follows_adamw(decoder, device, tmp_path):
    runs, state = {}, {}
    for optimizer in ("adamw", "adamw8bit"):
        program = tmp_path / f"{optimizer}.mopt"
        report = compile_model(
            decoder.onnx, program, "--precision=fp32", f"--optimizer={optimizer}"
        )
        state[optimizer] = report["breakdown"]["optimizer"]
        recipe = ("--steps=60", "--lr=1e-3", "--check", device)
        runs[optimizer] = Run(program, decoder.data, tmp_path / optimizer, *recipe)
    assert state["adamw8bit"] < 0.4 * state["adamw"]
    assert runs["adamw"].losses[-1] < 0.5 * runs["adamw"].losses[0]
    assert runs["adamw8bit"].losses == pytest.approx(runs["adamw"].losses, abs=0.02)
    exact, rounded = runs["adamw"].weights, runs["adamw8bit"].weights
    for name, start in decoder.model.state_dict().items():
        assert (rounded[name] - exact[name]).norm() <= 0.1 * (exact[name] - start).norm()


@pytest.mark.skipif(not (DATA / "spider").exists(), reason="Spider is not in MEMOPT_DATA")
def test_qlora_follows_peft_on_spider(tmp_path):
    name, steps = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    rows = read_spider(transformers.AutoTokenizer.from_pretrained(name), steps, 128)
    memopt.export(model, take(rows, 0, 1), tmp_path / "model.onnx")
    options = ("--target=cpu", "--lora-rank=8", "--quantize=nf4", "--budget=min")
    compile_model(tmp_path / "model.onnx", tmp_path / "model.mopt", *options)

    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, quantization_config=four_bits, device_map="cpu"
    )
    wrapped = wrap(base, tmp_path / "start", random_up=False, r=8, target_modules=PROJECTIONS)
    trained = [parameter for parameter in wrapped.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-4, weight_decay=0)
    expected = train_in_pytorch(
        wrapped.train(), (take(rows, i, 1) for i in range(steps)), optimizer
    )

    recipe = ("--adapter", tmp_path / "start", "--lr=5e-4", "--schedule=constant", "--no-shuffle")
    run = Run(
        tmp_path / "model.mopt", write_rows(rows, tmp_path / "rows"), tmp_path / "run", *recipe
    )
    print(json.dumps({"memopt": run.losses, "peft": expected}))
    assert run.losses == pytest.approx(expected, abs=0.02)
