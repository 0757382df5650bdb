"""Cards that no test machine has: their kernels compile, and their capabilities suffice."""

import ctypes as c
import re
from importlib.metadata import files

import memopt
import pytest

from long_models import make_example, tiny_longformer
from models import padded_rows, tiny_llama, torch_gradients
from tools import HAS_CUDA, Run, call, compile_model, write_rows


@pytest.fixture(scope="module")
def longformer(tmp_path_factory):
    onnx = tmp_path_factory.mktemp("cards") / "model.onnx"
    model = tiny_longformer(
        num_hidden_layers=1, attention_window=16, attention_probs_dropout_prob=0.1
    )
    memopt.export(model, padded_rows(2, 64, classes=5), onnx)
    return onnx


def compile_for(architecture, model, folder, *options):
    """Returns the program's bytes."""
    capable = str(architecture >= 80).lower()
    (folder / "card.json").write_text(
        f'{{"architecture": {architecture}, "bf16": {capable}, "cudnn_attention": {capable}}}'
    )
    compile_model(model, folder / "model.mopt", "--target", folder / "card.json", *options)
    return (folder / "model.mopt").read_bytes()


@pytest.mark.skipif(not HAS_CUDA, reason="this build has no NVRTC")
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 120])
def test_kernels_compile(architecture, longformer, tmp_path):
    program = compile_for(architecture, longformer, tmp_path, "--lora-rank=4", "--quantize=nf4")
    suffix = "a" if architecture == 90 else ""
    assert f"-arch sm_{architecture}{suffix} ".encode() in program
    # The first attempt, which lets attention fit more blocks, must not always fail.
    assert b"-warn-spills" in program


@pytest.mark.parametrize(
    ("size", "is_masked", "dropout", "kernel"),
    [
        (16, False, 0.0, "cudnn"),
        (16, True, 0.0, "cudnn"),
        (16, False, 0.1, "tiled"),
        (64, True, 0.0, "tiled"),
        (128, False, 0.0, "cudnn"),
    ],
)
def test_the_attention_of_an_h100(size, is_masked, dropout, kernel, tmp_path):
    sizes = {"hidden_size": 2 * size, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = tiny_llama(num_hidden_layers=1, attention_dropout=dropout, **sizes)
    rows = padded_rows(2, 24)
    if not is_masked:
        del rows["attention_mask"]
    memopt.export(model, rows, tmp_path / "model.onnx")
    plan = tmp_path / "plan.mlir"
    call("opt", tmp_path / "model.onnx", "-o", plan, "--target=h100", "--budget=1GiB")
    (options,) = re.findall(r'"attention_grad" ({[^}]*})', plan.read_text())
    assert kernel in options


def open_cuda_12_nvrtc():
    paths = {path.name: path.locate() for path in files("nvidia-cuda-nvrtc-cu12")}
    c.CDLL(paths["libnvrtc-builtins.so.12.9"])
    return c.CDLL(paths["libnvrtc.so.12"])


@pytest.mark.parametrize(
    ("architecture", "options"),
    [(52, ["--precision=fp32"]), (61, ["--lora-rank=4", "--quantize=nf4"]), (70, [])],
)
def test_kernels_compile_with_cuda_12(architecture, options, longformer, tmp_path):
    """A program for a card that the build's own NVRTC does not know holds only source."""
    program = compile_for(architecture, longformer, tmp_path, *options)
    sources = re.findall(rb"#ifndef MEMOPT_BASE_PHILOX_H[^\0]*", program)
    assert any(b"_keys(" in source for source in sources)
    nvrtc = open_cuda_12_nvrtc()
    flags = (c.c_char_p * 3)(
        b"--gpu-architecture=sm_%d" % architecture,
        b"--std=c++17",
        b"--device-as-default-execution-space",
    )
    for source in sources:
        handle, size = c.c_void_p(), c.c_size_t()
        assert nvrtc.nvrtcCreateProgram(c.byref(handle), source, b"kernels.cu", 0, None, None) == 0
        status = nvrtc.nvrtcCompileProgram(handle, len(flags), flags)
        nvrtc.nvrtcGetProgramLogSize(handle, c.byref(size))
        log = c.create_string_buffer(size.value)
        nvrtc.nvrtcGetProgramLog(handle, log)
        nvrtc.nvrtcDestroyProgram(c.byref(handle))
        assert status == 0, log.value.decode()


def test_seq2seq_trains_with_the_capabilities_of_a_v100(device, tmp_path):
    model, batch = make_example("bigbird-seq2seq")
    memopt.export(model, batch, tmp_path / "model.onnx")
    compile_model(tmp_path / "model.onnx", tmp_path / "model.mopt", "--target=v100")
    data = write_rows(batch, tmp_path / "batch")
    run = Run(tmp_path / "model.mopt", data, tmp_path / "run", device, "--steps=16", "--lr=3e-3")
    loss, gradients = torch_gradients(model, batch)
    norm = sum(g.square().sum() for g in set(gradients.values()) - {None}).sqrt().item()
    first = next(step for step in run.metrics if not step.get("skipped"))
    assert (first["loss"], first["grad_norm"]) == pytest.approx((loss, norm), rel=5e-3)
    assert run.losses[-1] < loss - 0.3


def test_a_k80_is_refused(longformer, tmp_path):
    (tmp_path / "card.json").write_text('{"architecture": 37}')
    for target in ("k80", tmp_path / "card.json"):
        message = call("compile", longformer, "-o", tmp_path / "x", "--target", target, status=1)
        assert "sm_37" in message and "K80" in message
