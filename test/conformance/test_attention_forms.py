"""Attention as models write it, on each kind of card, padded and packed, against fp64."""

import itertools
import json
import math
import re
from dataclasses import replace

import onnx
import pytest
from attention_forms import Attention, Form, export_for_any_length, make_case
from safetensors.torch import load_file

from capi import open_session
from models import export_plainly
from tools import GRADIENT_PLAN, GRADIENT_RATE, HAS_GPU, call, recover_gradients, write_rows

FORMS = {
    "causal_128": Form(128),
    "window_256": Form(256, behind=40),
    "heads_512": Form(512, lengths=(104, 33)),
    "latent": Form(192, 128, key_heads=2, lengths=(136, 50)),
    "wide_values": Form(32, 320, ahead=math.inf, lengths=(72, 9)),
    "two_sided": Form(behind=24, ahead=24, key_heads=2),
    "lopsided": Form(96, behind=70, ahead=3),
    "soft_cap": Form(256, softcap=1.5),
    "sinks": Form(behind=31, has_sinks=True),
    "all_at_once": Form(80, 48, 4, 2, 50, 9, 2.0, True, dropout=0.2),
    "dropout_256": Form(256, ahead=math.inf, dropout=0.3, lengths=(72, 31)),
    "many_rows": Form(32, ahead=math.inf, lengths=(24, *range(1, 21), *range(1, 21))),
}
# By target: its precision, and the shared memory of a block in KiB.
CARDS = {"h100": ("bf16", 227), "a100": ("bf16", 163), "rtx4090": ("bf16", 99), "t4": ("fp16", 64)}
TOLERANCES = {"fp32": 1e-5, "bf16": 1.2e-2, "fp16": 2e-3}


def write_case(form, folder):
    model, batch = make_case(form)
    export_plainly(model, batch, folder / "case.onnx", dynamo=False)
    write_rows(batch | {"memopt.length": batch["mask"].sum(1)}, folder / "rows")
    return model, batch


def plan(folder, target, precision, *options):
    flags = (
        "--budget=8GiB",
        f"--target={target}",
        f"--precision={precision}",
        *GRADIENT_PLAN,
        *options,
    )
    call("opt", folder / "case.onnx", "-o", folder / "case.mlir", *flags)
    call("compile", folder / "case.mlir", "-o", folder / "case.mopt")
    return (folder / "case.mlir").read_text()


def find_gradients(folder, model, device):
    with open_session(folder / "case.mopt", folder / "rows", device) as session:
        session.train_step(GRADIENT_RATE)
        session.save_weights(folder / "weights")
    return recover_gradients(model.state_dict(), load_file(folder / "weights"))


def assert_close(ours, theirs, tolerance):
    errors = {name: ((ours[name] - x).norm() / x.norm()).item() for name, x in theirs.items()}
    assert all(error <= tolerance for error in errors.values()), errors


def differentiate(model, batch):
    exact = Attention(model.form, model.query.num_embeddings).double()
    exact.load_state_dict(model.state_dict())
    exact(**batch).backward()
    return {name: weight.grad for name, weight in exact.named_parameters()}


# Without a GPU, one other card shows that its kernels compile and fit.
PAIRS = [
    (name, card, precision)
    for index, name in enumerate(FORMS)
    for card, precision in [
        ("h100", "fp32"),
        *[(card, CARDS[card][0]) for card in (CARDS if HAS_GPU else [[*CARDS][index % 4]])],
    ]
]


@pytest.mark.parametrize("is_packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize(("name", "card", "precision"), PAIRS)
def test_gradients(name, card, precision, is_packed, tmp_path):
    form = FORMS[name]
    model, batch = write_case(form, tmp_path)
    text = plan(tmp_path, card, precision, *["--row-lengths=50"] * is_packed)
    launch = re.search(r'exec.launch "attention_grad" .*', text)[0]
    assert "stored whole" not in call(
        "opt", tmp_path / "case.mlir", "--report", tmp_path / "plan.json"
    )
    assert f"shared_bytes = {CARDS[card][1] * 1024}" in launch
    on_tensor_cores = precision != "fp32" and (card != "t4" or form.key_size < 512)
    assert ("mma_depth = 0" not in launch) == on_tensor_cores

    on_cpu = find_gradients(tmp_path, model, "cpu")
    if not form.dropout:
        assert_close(on_cpu, differentiate(model, batch), TOLERANCES[precision])
    if HAS_GPU:
        assert_close(find_gradients(tmp_path, model, "cuda"), on_cpu, TOLERANCES[precision])


@pytest.mark.parametrize("name", ["all_at_once", "dropout_256"])
def test_packing_keeps_the_dropout_masks(name, tmp_path):
    model, _ = write_case(FORMS[name], tmp_path)
    found = []
    for options in ([], ["--row-lengths=50"]):
        plan(tmp_path, "cpu", "fp32", *options)
        found.append(find_gradients(tmp_path, model, "cpu"))
    assert_close(*found, TOLERANCES["fp32"])


@pytest.mark.parametrize(("length", "ahead"), [*itertools.product([136, 2048, 16384], [0, 64])])
def test_a_window_costs_no_more_than_none(length, ahead, tmp_path):
    def predict(behind, ahead):
        form = replace(FORMS["causal_128"], behind=behind, ahead=ahead, lengths=(8,))
        export_for_any_length(form, tmp_path / "case.onnx")
        report = tmp_path / "report.json"
        flags = (f"--dim=length={length}", "--target=h100", f"--report={report}")
        call("opt", tmp_path / "case.onnx", *flags)
        return json.loads(report.read_text())

    whole = predict(math.inf, math.inf if ahead else 0)
    for behind in (16, length // 4, length - 2, length):
        windowed = predict(behind, ahead)
        assert not windowed["notes"] and not whole["notes"]
        assert windowed["peak_bytes"] <= whole["peak_bytes"]
        assert windowed["step_seconds"] <= whole["step_seconds"]


def test_a_stored_band_is_a_window(tmp_path):
    """As older exporters leave a mask: a constant matrix."""
    model, batch = write_case(Form(behind=9, ahead=4), tmp_path)
    export_plainly(model, batch, tmp_path / "case.onnx", dynamo=True, optimize=True)
    assert "Range" not in {node.op_type for node in onnx.load(tmp_path / "case.onnx").graph.node}
    assert "window = 9 : i64, window_ahead = 4" in plan(tmp_path, "cpu", "fp32")


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
def test_tiles_take_over_where_cudnn_has_no_engine(tmp_path):
    model, batch = write_case(FORMS["heads_512"], tmp_path)
    (tmp_path / "case.mlir").write_text(plan(tmp_path, "h100", "bf16").replace("tiled", "cudnn"))
    call("compile", tmp_path / "case.mlir", "-o", tmp_path / "case.mopt")
    rows = ("--data", tmp_path / "rows", "--out", tmp_path / "run")
    assert "memopt's own kernels run attention" in call("run", tmp_path / "case.mopt", *rows)
    ours = find_gradients(tmp_path, model, "cuda")
    assert_close(ours, differentiate(model, batch), TOLERANCES["bf16"])


@pytest.mark.parametrize(
    ("size", "precision", "cause"),
    [(64, "bf16", None), (64, "fp32", "in fp32"), (100, "bf16", "no multiple of 8")],
)
def test_a_slow_path_is_named(size, precision, cause, tmp_path):
    export_for_any_length(Form(size), tmp_path / "case.onnx")
    flags = ("--dim=length=2048", "--target=h100", f"--precision={precision}", "--budget=8GiB")
    said = call("opt", tmp_path / "case.onnx", *flags, "-o", tmp_path / "case.mlir")
    assert ("a slow path" in said) == bool(cause) and (cause or "") in said
