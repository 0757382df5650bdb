"""What only a GPU can show."""

import re
import shutil
import subprocess

import pytest

from tools import HAS_GPU, Run, call, command, compile_model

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
def test_the_sanitizer_catches_a_planted_overrun(classifier, tmp_path):
    # Cubins for an older card make the runtime compile the source, which is what gets changed.
    program = tmp_path / "model.mopt"
    (tmp_path / "card.json").write_text('{"architecture": 75}')
    compile_model(classifier.onnx, program, "--target", tmp_path / "card.json")
    # Gathers read indices past their end.
    planted, count = re.subn(rb"row % kIndices", b"row + kIndices", program.read_bytes())
    assert count > 0
    program.write_bytes(planted)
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
    assert "above its budget of 64.00 MiB" in message
