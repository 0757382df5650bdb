"""The installed runtime and tools, as a C project and as Python find them."""

import subprocess

import pytest
from memopt import binaries

from tools import BUILD, IS_SANITIZED, ROOT, Run, compile_model


def run(*line):
    return subprocess.run(list(map(str, line)), capture_output=True, text=True, check=True).stdout


@pytest.mark.skipif(not (BUILD / "cmake_install.cmake").exists(), reason="only tools were copied")
@pytest.mark.skipif(IS_SANITIZED, reason="the example does not link the sanitizers")
def test_the_c_example_trains_as_the_tool_does(classifier, tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "prefix")
    folders = ("-S", ROOT / "runtime/example", "-B", tmp_path / "build", "-G", "Ninja")
    run("cmake", *folders, f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    run("cmake", "--build", tmp_path / "build")
    program = tmp_path / "model.mopt"
    compile_model(classifier.onnx, program, "--target=cpu")
    losses = run(tmp_path / "build/train", program, classifier.data, tmp_path / "weights").split()
    recipe = ("--steps=10", "--lr=1e-3", "--schedule=constant")
    expected = Run(program, classifier.data, tmp_path / "run", *recipe).losses
    assert list(map(float, losses)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("packages", ["", "lib/python3.11/site-packages"], ids=["target", "user"])
def test_the_tools_are_found_where_pip_puts_them(packages, tmp_path, monkeypatch):
    (tool := tmp_path / "bin/memopt-run").parent.mkdir()
    tool.touch(mode=0o755)
    monkeypatch.setattr(binaries, "__file__", str(tmp_path / packages / "memopt/binaries.py"))
    monkeypatch.setenv("MEMOPT_BUILD", str(tmp_path / "absent"))
    assert binaries.find_tool("run") == tool
