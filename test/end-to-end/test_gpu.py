"""What only a GPU can show."""

import copy
import re
import shutil
import statistics
import subprocess

import memopt
import pytest
import torch
import transformers
from adapters import PROJECTIONS, adapter_gradients, peft_gradients, wrap

from models import export_plainly, padded_rows, tiny_llama
from tools import (
    GRADIENT_PLAN,
    HAS_GPU,
    Run,
    call,
    command,
    compile_model,
    patch_program,
    write_rows,
)

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
needs_sanitizer = pytest.mark.skipif(
    not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not installed"
)


def sanitize(program, data, out):
    run = command("run", program, "--data", data, "--eval-data", data, "--out", out)
    return subprocess.run(
        ["compute-sanitizer", "--error-exitcode=9", *run, "--check", "--steps=2"],
        capture_output=True,
        text=True,
        check=False,
    )


@needs_sanitizer
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_the_sanitizer_is_clean(noisy_classifier, precision, tmp_path):
    compile_model(noisy_classifier.onnx, tmp_path / "model.mopt", f"--precision={precision}")
    done = sanitize(tmp_path / "model.mopt", noisy_classifier.data, tmp_path / "run")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ERROR SUMMARY: 0 errors" in done.stdout


@needs_sanitizer
def test_the_sanitizer_is_clean_on_qlora(tmp_path):
    model, rows = tiny_llama(vocab_size=601, intermediate_size=85), padded_rows(3, 367)
    memopt.export(model, rows, tmp_path / "model.onnx")
    options = ("--lora-rank=64", "--lora-dropout=0.1", "--quantize=nf4", "--optimizer=adamw8bit")
    compile_model(tmp_path / "model.onnx", tmp_path / "model.mopt", *options, "--train=lm_head.*")
    done = sanitize(tmp_path / "model.mopt", write_rows(rows, tmp_path / "rows"), tmp_path / "run")
    assert done.returncode == 0, done.stdout + done.stderr


@needs_sanitizer
def test_the_sanitizer_catches_a_planted_overrun(classifier, tmp_path):
    # Cubins for an older card make the runtime compile the source, which is what gets changed.
    program = tmp_path / "model.mopt"
    (tmp_path / "card.json").write_text('{"architecture": 75}')
    compile_model(classifier.onnx, program, "--target", tmp_path / "card.json")
    # Gathers read indices past their end.
    patch_program(program, b"row % kAllIndices", b"row + kAllIndices")
    done = sanitize(program, classifier.data, tmp_path / "run")
    assert done.returncode != 0, done.stdout
    assert re.search(r"Invalid __global__ (read|write).*\n.*_gather", done.stdout)


def test_the_driver_shows_the_planned_figure_throughout(noisy_classifier, tmp_path):
    program, data = tmp_path / "model.mopt", noisy_classifier.data
    report = compile_model(noisy_classifier.onnx, program, "--budget=min")
    run = Run(program, data, tmp_path / "run", "--epochs=3", "--eval-data", data, "--save-every=1")
    (shown,) = {step["device_bytes"] for step in run.metrics}
    assert shown <= report["peak_bytes"] == report["budget_bytes"]


def test_a_target_that_allows_too_little_is_refused(classifier, tmp_path):
    (tmp_path / "card.json").write_text('{"runtime_bytes": 0, "startup_bytes": 0}')
    program = tmp_path / "model.mopt"
    compile_model(classifier.onnx, program, "--budget=64MiB", "--target", tmp_path / "card.json")
    message = call("run", program, "--data", classifier.data, "--out", tmp_path / "run", status=3)
    assert "above its budget of 64.00 MiB" in message and "starting CUDA takes" in message


class Attending(torch.nn.Module):
    def __init__(self, size, is_causal):
        super().__init__()
        self.projection, self.is_causal = torch.nn.Linear(8, 6 * size), is_causal

    def forward(self, x):
        q, k, v = self.projection(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        return (y - 1).square().mean()


@pytest.mark.parametrize(
    ("size", "length", "is_causal"),
    [(16, 24, True), (16, 24, False), (64, 72, True), (128, 24, True), (128, 136, False)],
)
def test_cudnn_replays_a_partial_tile_of_keys(size, length, is_causal, tmp_path):
    """Up to cuDNN 9.15.0, lengths that cudnn-frontend adds are freed before a graph replays."""
    torch.manual_seed(0)
    batch, program = {"x": torch.randn(4, length, 8)}, tmp_path / "model.mopt"
    onnx = export_plainly(Attending(size, is_causal), batch, tmp_path / "model.onnx", dynamo=False)
    call("opt", onnx, "--target=h100", "--optimizer=sgd", "--budget=1GiB", "-o", tmp_path / "plan")
    assert re.search(r'"attention_grad" {[^}]*cudnn[,}]', (tmp_path / "plan").read_text())
    call("compile", tmp_path / "plan", "-o", program)
    data, recipe = write_rows(batch, tmp_path / "rows"), ("--steps=20", "--lr=1")
    runs = [Run(program, data, tmp_path / on, f"--device={on}", *recipe) for on in ("cuda", "cpu")]
    assert "own kernels" not in runs[0].log
    ours, expected = ([step["grad_norm"] for step in run.metrics] for run in runs)
    assert ours == pytest.approx(expected, rel=0.02)


def test_two_layers_of_llama_8b_in_bf16(tmp_path):
    """Our error against PyTorch's fp32 is near that of PyTorch's own bf16."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes, **heads)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "base")
    narrow = wrap(model, tmp_path / "start", r=16, lora_alpha=16, target_modules=PROJECTIONS)
    wide = copy.deepcopy(narrow).float()
    batches = [
        dict.fromkeys(("input_ids", "labels"), ids) for ids in torch.randint(128256, (3, 1, 2048))
    ]
    with torch.device("meta"):
        empty = transformers.LlamaForCausalLM(config)
    memopt.export(empty, batches[0], tmp_path / "model.onnx")
    program = tmp_path / "model.mopt"
    compile_model(
        tmp_path / "model.onnx", program, "--lora-rank=16", "--budget=min", *GRADIENT_PLAN
    )

    errors = {"ours": [], "theirs": []}
    for index, batch in enumerate(batches):
        paths = (write_rows(batch, tmp_path / "batch"), tmp_path / "start", tmp_path / str(index))
        _, ours = adapter_gradients(program, *paths, "--weights", tmp_path / "base")
        on_gpu = {name: ids.cuda() for name, ids in batch.items()}
        _, exact = peft_gradients(wide, on_gpu)
        with torch.autocast("cuda", torch.bfloat16):
            _, theirs = peft_gradients(narrow, on_gpu)
        for side, gradients in (("ours", ours), ("theirs", theirs)):
            errors[side] += [
                ((gradients[n].cuda() - g).norm() / g.norm()).item() for n, g in exact.items()
            ]
    medians = {side: statistics.median(values) for side, values in errors.items()}
    print("median relative error:", medians)
    assert medians["ours"] <= 1.5 * medians["theirs"]


def test_a_probed_profile_holds(noisy_classifier, tmp_path):
    done = subprocess.run(command("run", "--probe"), capture_output=True, text=True, check=True)
    print(done.stdout)
    (tmp_path / "card.json").write_text(done.stdout)
    program = tmp_path / "model.mopt"
    report = compile_model(noisy_classifier.onnx, program, "--target", tmp_path / "card.json")
    (shown,) = {
        step["device_bytes"]
        for step in Run(program, noisy_classifier.data, tmp_path / "run").metrics
    }
    assert not report["target_estimated"]
    assert 0 <= report["running_bytes"] - shown <= 32 * 2**20


def test_a_card_with_too_little_free_is_refused(tmp_path):
    model = tiny_llama(vocab_size=32000, hidden_size=896, num_hidden_layers=1)
    memopt.export(model, padded_rows(2, 16), tmp_path / "model.onnx")
    program, data = tmp_path / "model.mopt", write_rows(padded_rows(2, 16), tmp_path / "rows")
    compile_model(tmp_path / "model.onnx", program)
    taken = torch.empty(torch.cuda.mem_get_info()[0] - 2**30, dtype=torch.uint8, device="cuda")
    try:
        message = call("run", program, "--data", data, "--out", tmp_path / "run", status=3)
        compile_model(tmp_path / "model.onnx", program, re.search(r"--budget=\w+", message)[0])
        Run(program, data, tmp_path / "run")
    finally:
        del taken
        torch.cuda.empty_cache()
    assert re.search(r"needs [\d.]+ .iB and .* has [\d.]+ .iB free", message)
