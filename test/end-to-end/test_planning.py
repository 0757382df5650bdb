"""Budgets are kept, and never change what is learned."""

import re

import memopt
import pytest
import torch

from levers import list_passes, plan_with
from models import LossOf, check_gradients, export_plainly, padded_rows, tiny_llama
from tools import Run, call, compile_model, write_rows


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_sharing_order_and_recomputation_keep_every_bit(noisy_classifier, precision, tmp_path):
    model, options = tmp_path / "model.mlir", ("--target=cpu", f"--precision={precision}")
    call("import", noisy_classifier.onnx, "-o", model)
    reports = {}

    def plan(name, *passes):
        call("opt", model, *options, "--memopt-prepare-step", *passes, "-o", tmp_path / "plan.mlir")
        reports[name] = compile_model(tmp_path / "plan.mlir", tmp_path / f"{name}.mopt")

    plan("apart", "--memopt-share-buffers=share=false")
    plan("roomy", "--memopt-share-buffers")
    plan("tightest", "--memopt-schedule-kernels", "--memopt-share-buffers")
    between = (reports["roomy"]["peak_bytes"] + reports["tightest"]["peak_bytes"]) // 2
    plan("between", f"--memopt-schedule-kernels=budget={between}", "--memopt-share-buffers")

    names = ("apart", "roomy", "between", "tightest")
    peaks = [reports[name]["peak_bytes"] for name in names]
    assert peaks[0] > peaks[1] > between >= peaks[2] > peaks[3]
    assert 0 == reports["roomy"]["recomputed_launches"] < reports["between"]["recomputed_launches"]
    saved = set()
    for name in names:
        program = tmp_path / f"{name}.mopt"
        run = Run(
            program, noisy_classifier.data, tmp_path / name, "--check", "--steps=8", "--lr=1e-3"
        )
        assert {step["device_bytes"] for step in run.metrics} == {reports[name]["peak_bytes"]}
        assert not any(step.get("skipped") for step in run.metrics)
        saved.add((run.out / "model.safetensors").read_bytes())
    assert len(saved) == 1
    start = noisy_classifier.model.state_dict()
    assert not any(torch.equal(weight, start[name]) for name, weight in run.weights.items())


def test_skipped_rows_and_merged_kernels_change_no_step(noisy_classifier, tmp_path):
    """Half of everything is dropped, so another mask would show."""
    reports, runs = [], []
    for left_out in ((), ("skip-unread-rows",), ("merge-small-kernels",)):
        program = tmp_path / f"{len(runs)}.mopt"
        reports.append(plan_with(noisy_classifier.onnx, program, without=left_out)[0])
        options = ("--device=cpu", "--check", "--lr=0.1")
        runs.append(Run(program, noisy_classifier.data, program.with_suffix(""), *options))
    both, all_rows, apart = reports
    assert both["launches"] < 0.8 * apart["launches"]
    assert both["arena_bytes"] < all_rows["arena_bytes"]
    torch.testing.assert_close(runs[0].weights, runs[1].weights, atol=1e-5, rtol=0)
    torch.testing.assert_close(runs[0].weights, runs[2].weights, atol=0, rtol=0)


class LastFrame(torch.nn.Module):
    """Reads one position of a batch norm, and one of a table's rows."""

    def __init__(self):
        super().__init__()
        self.filter = torch.nn.Conv1d(3, 4, 1, bias=False)
        self.norm = torch.nn.BatchNorm1d(4)
        self.table = torch.nn.Embedding(10, 4)

    def forward(self, x, ids):
        last = self.norm(self.filter(x)).tanh()[:, :, -1]
        return (last * self.table(ids).tanh()[:, 3]).sum()


def test_rows_that_seem_unread_still_count(tmp_path):
    torch.manual_seed(0)
    module, batch = LastFrame(), {"x": torch.randn(4, 3, 6), "ids": torch.randint(10, (4, 6))}
    model = export_plainly(module, batch, tmp_path / "model.onnx", dynamo=False)
    check_gradients(module, batch, model, tmp_path, "--device=cpu")
    compile_model(model, tmp_path / "model.mopt", "--target=cpu")
    batch["ids"][2, 3] = -3
    paths = ("--data", write_rows(batch, tmp_path / "wrong"), "--out", tmp_path / "refused")
    assert "row 2 of 'ids' holds -3" in call("run", tmp_path / "model.mopt", *paths, status=1)


@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_an_impossible_budget_names_the_smallest_that_fits(classifier, target):
    model = (classifier.onnx, f"--target={target}")
    message = call("opt", *model, "--budget=100KiB", status=3)
    assert "does not fit in 100.00 KiB; the smallest plan needs" in message
    number, unit = re.search(r"--budget=(\d+)(\w*)", message).groups()
    assert "peak" in call("opt", *model, f"--budget={number}{unit}")
    call("opt", *model, f"--budget={int(number) - 1}{unit}", status=3)


def test_the_report_adds_up(classifier, tmp_path):
    report = compile_model(
        classifier.onnx, tmp_path / "model.mopt", "--budget=1.5g", "--target=cpu"
    )
    parameters = 4 * sum(parameter.numel() for parameter in classifier.model.parameters())
    breakdown = report["breakdown"]
    assert report["budget_bytes"] == 3 * 2**29
    assert sum(breakdown.values()) == report["peak_bytes"] < report["unoptimized_bytes"]
    assert breakdown["weights"] == pytest.approx(parameters, rel=0.05)
    assert breakdown["optimizer"] == pytest.approx(2 * parameters, rel=0.05)
    assert min(breakdown.values()) == breakdown["runtime"] == report["host_bytes"] == 0


def test_every_route_compiles_to_the_same_bytes(classifier, tmp_path, monkeypatch):
    monkeypatch.delenv("MEMOPT_KERNEL_CACHE", raising=False)
    options = ("--budget=min", "--target=h100")
    call("import", classifier.onnx, "-o", tmp_path / "model.mlir")
    call("opt", tmp_path / "model.mlir", *options, "-o", tmp_path / "planned.mlir")
    call("compile", classifier.onnx, *options, "-o", tmp_path / "a")
    call("compile", tmp_path / "model.mlir", *options, "-o", tmp_path / "b")
    call("compile", tmp_path / "planned.mlir", "-o", tmp_path / "c")
    assert len({(tmp_path / name).read_bytes() for name in "abc"}) == 1
    again = call("compile", tmp_path / "planned.mlir", *options, "-o", tmp_path / "d", status=1)
    assert "planned already" in again


def test_the_module_parses_back_after_every_pass(tmp_path):
    model = tmp_path / "model.mlir"
    memopt.export(tiny_llama(attention_dropout=0.1), padded_rows(3, 367), tmp_path / "model.onnx")
    call("import", tmp_path / "model.onnx", "-o", model)
    options = ("--budget=2GiB", "--target=h100", "--lora-rank=8", "--quantize=nf4")
    call("opt", model, *options, "-o", tmp_path / "planned.mlir")
    call("opt", tmp_path / "planned.mlir", "-o", tmp_path / "expected.mlir")
    scheduling = ["schedule-kernels=budget=2147483648", "share-buffers", "verify-plan"]
    passes = list_passes({}, *options[1:])
    passes.insert(passes.index("join-expert-products") + 1, "keep-rounded-weights")
    for name in passes + scheduling:
        call("opt", model, f"--memopt-{name}", "-o", tmp_path / "next.mlir")
        (tmp_path / "next.mlir").replace(model)
    bodies = [path.read_text().split("\n", 1)[1] for path in (model, tmp_path / "expected.mlir")]
    assert bodies[0] == bodies[1]


def test_memory_is_linear_in_length(tmp_path):
    tokens = {1: "seq"}
    model = export_plainly(
        LossOf(tiny_llama(num_hidden_layers=1)),
        padded_rows(4, 24),
        tmp_path / "model.onnx",
        optimize=False,
        dynamic_shapes=(tokens, tokens, tokens),
    )
    short, long = (
        compile_model(model, tmp_path / "model.mopt", "--target=cpu", f"--dim=seq={length}")
        for length in (2048, 65536)
    )
    assert long["notes"] == []
    assert long["peak_bytes"] <= 33 * short["peak_bytes"]
