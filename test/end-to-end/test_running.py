"""Length buckets, stopping on a signal, and what a terminal shows."""

import json
import os
import pty
import signal
import subprocess
import time

import memopt
import pytest
import torch

from models import VOCABULARY, export_plainly, take, tiny_llama
from networks import Perceptron, point_rows
from tools import HAS_GPU, IS_SANITIZED, Run, call, command, compile_model, measure_peak, write_rows


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    """A model of any length, and rows whose batches of two need 8, 24 and 64 positions."""
    folder = tmp_path_factory.mktemp("ragged")
    torch.manual_seed(0)
    lengths = torch.tensor([3, 8, 9, 2, 64, 5, 24])
    ids = torch.randint(1, VOCABULARY, (7, 64))
    rows = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(64) >= lengths[:, None], -100)}
    model = tiny_llama(vocab_size=600, num_hidden_layers=1, intermediate_size=256)
    memopt.export(model, take(rows, 0, 2), folder / "model.onnx", varying=list(rows))
    marked = write_rows(rows | {"memopt.length": lengths}, folder / "marked")
    return folder / "model.onnx", write_rows(rows, folder / "plain"), marked


@pytest.mark.parametrize(
    "options",
    [
        (),
        ("--budget=min",),
        ("--gpus=2", "--sharding=parameters", "--lora-rank=4", "--quantize=nf4"),
    ],
    ids=str,
)
def test_buckets_train_what_the_longest_does(options, ragged, device, tmp_path):
    onnx, plain, marked = ragged
    program = tmp_path / "model.mopt"
    # For a GPU, so that the smallest plan keeps state on the host.
    target = ["--target=cpu"] * (device == "--device=cpu" and "--budget=min" not in options)
    report = compile_model(
        onnx, program, "--dim", "length=24,8,64", "--precision=fp32", *target, *options
    )
    checks = ["--check"] * (device == "--device=cpu")
    recipe = (device, *checks, "--no-shuffle", "--epochs=2", "--lr=1e-3")
    short, long = (
        Run(program, data, tmp_path / data.name, *recipe, "--eval-data", data)
        for data in (marked, plain)
    )
    for key in ("loss", "grad_norm", "eval_loss", "eval_accuracy"):
        ours, theirs = ([step[key] for step in run.metrics if key in step] for run in (short, long))
        assert ours and ours == pytest.approx(theirs, rel=1e-4)
    assert [step["tokens"] for step in short.metrics[:4]] == [11, 11, 69, 24]
    assert all(step["device_bytes"] <= report["peak_bytes"] for step in short.metrics)


def test_a_batch_takes_the_shortest_bucket_that_holds_it(ragged, tmp_path):
    """Rows that claim to be short lose their later labels only if a bucket cuts them."""
    onnx, _, _ = ragged
    compile_model(onnx, tmp_path / "model.mopt", "--dim", "length=8,24,64", "--target=cpu")
    ids = torch.randint(1, VOCABULARY, (2, 64), generator=torch.Generator().manual_seed(0))

    def find_loss(name, labelled, **lengths):
        labels = ids.masked_fill(torch.arange(64) >= labelled, -100)
        data = write_rows({"input_ids": ids, "labels": labels} | lengths, tmp_path / name)
        return Run(tmp_path / "model.mopt", data, tmp_path / f"{name}-run").losses

    for claimed, bucket in ((8, 8), (9, 24), (25, 64)):
        lengths = {"memopt.length": torch.tensor([1, claimed])}
        expected = find_loss(f"cut-{bucket}", bucket)
        assert find_loss(f"claim-{claimed}", 64, **lengths) == pytest.approx(expected, abs=1e-5)


def test_buckets_fit_the_budget_that_a_refusal_names(ragged, tmp_path):
    options = (ragged[0], "--dim", "length=8,64", "--target=cpu", f"--report={tmp_path}/plan.json")
    refusal = call("opt", *options, "--budget=1KiB", status=3)
    budget = refusal.split("(--budget=")[1].split(")")[0]
    call("opt", *options, f"--budget={budget}")
    assert json.loads((tmp_path / "plan.json").read_text())["peak_bytes"] <= int(budget)


@pytest.mark.parametrize(("gpus", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_signal_saves_and_a_resume_goes_on_exactly(gpus, number, noisy_classifier, tmp_path):
    program, data, out = tmp_path / "model.mopt", noisy_classifier.data, tmp_path / "run"
    compile_model(noisy_classifier.onnx, program, "--target=cpu", f"--gpus={gpus}")
    line = command("run", program, "--data", data, "--out", out, "--schedule=constant")
    with subprocess.Popen([*line, "--steps=1000000"], stderr=subprocess.PIPE, text=True) as process:
        while not ((out / "metrics.jsonl").exists() and (out / "metrics.jsonl").stat().st_size):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(number)
        assert "add --resume" in process.communicate(timeout=30)[1]
    assert process.returncode == 1
    steps = len((out / "metrics.jsonl").read_text().splitlines()) + 3
    recipe = ("--schedule=constant", f"--steps={steps}")
    resumed = Run(program, data, out, *recipe, "--resume").weights
    unbroken = Run(program, data, tmp_path / "unbroken", *recipe).weights
    assert all(torch.equal(resumed[name], unbroken[name]) for name in unbroken)


@pytest.mark.skipif(IS_SANITIZED, reason="the sanitizer holds on to freed memory")
def test_evaluating_and_saving_take_no_more_host_memory(tmp_path):
    """The largest tensor has 32 MiB, and the rows' hidden values together 1 GiB."""
    rows, program = point_rows(256), tmp_path / "model.mopt"
    graph = export_plainly(Perceptron(2**20), take(rows, 0, 2), tmp_path / "m.onnx", dynamo=False)
    report = compile_model(graph, program, "--target=cpu", "--budget=min")
    data = write_rows(rows, tmp_path / "rows")
    options = ("--steps=2", "--weights=random", "--eval-data", data, "--save-every=1")
    peak = measure_peak(command("run", program, "--data", data, "--out", tmp_path, *options))
    assert (tmp_path / "checkpoint.safetensors").stat().st_size > 2**27
    assert report["arena_bytes"] * 0.9 < peak < report["arena_bytes"] + 2**25


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
def test_evaluating_and_saving_take_no_more_device_memory(classifier, tmp_path):
    program = tmp_path / "model.mopt"
    report = compile_model(classifier.onnx, program, "--budget=min")
    figures = []
    for count in (10, 10_000):
        rows = {name: column[torch.arange(count) % 10] for name, column in classifier.rows.items()}
        options = ("--eval-data", write_rows(rows, tmp_path / "rows"), "--save-every=1")
        run = Run(program, classifier.data, tmp_path / str(count), "--steps=2", *options)
        figures.append([run.metrics[-1][key] for key in ("eval_loss", "eval_accuracy")])
        figures[-1] += [step["device_bytes"] for step in run.metrics]
    assert figures[0] == pytest.approx(figures[1], rel=1e-3)
    assert figures[0][2:] == figures[1][2:] and max(figures[1][2:]) <= report["peak_bytes"]


def test_a_terminal_gets_a_bar(classifier, tmp_path):
    compile_model(classifier.onnx, tmp_path / "model.mopt", "--target=cpu", "--budget=8MiB")
    reader, terminal = pty.openpty()
    line = command("run", tmp_path / "model.mopt", "--data", classifier.data, "--out", tmp_path)
    subprocess.run(line, stderr=terminal, check=True)
    shown = os.read(reader, 2**16).decode()
    os.close(reader)
    os.close(terminal)
    assert "of 8.00 MiB" in shown and "left  ##.............." in shown and "\r\033[K" in shown
