"""ONNX's own node tests, forward only: each passes, or import refuses it by name."""

import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from onnx import helper
from onnx.backend.test.runner import Runner

from capi import open_session
from node_cases import (
    PAGE,
    REWRITE,
    TYPES,
    as_array,
    find_exclusion,
    is_random,
    load_cases,
    read_refused,
    render_page,
    write_model,
)
from tools import HAS_GPU, command, describe_card

REFUSED = read_refused()
OPTIONS = ("--predict", "--precision=fp32", "--round-as-declared")
DEVICES = ("cpu", "cuda") if HAS_GPU else ("cpu",)


def assert_refused_by_name(case, done):
    assert done.returncode == 1, done.stderr
    prefix, _, reason = done.stderr.partition('.onnx": ')
    assert prefix.startswith("error: cannot import"), done.stderr
    graph = case.model.graph
    names = [rf"\b{node.op_type}\b" for node in graph.node]
    names += [re.escape(f"'{info.name}'") for info in (*graph.input, *graph.output)]
    assert re.search("|".join([*names, r"element type \w+", r"opset \d+"]), reason), reason


def read_outputs(case, path, expected):
    stored = dict(safetensors.deserialize(path.read_bytes()))
    outputs = []
    for info, reference in zip(case.model.graph.output, expected, strict=True):
        tensor = stored[info.name]
        dtype = helper.tensor_dtype_to_np_dtype(TYPES[tensor["dtype"]])
        output = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
        # Predictions hold every float as f32.
        is_float = "float" in reference.dtype.name and dtype == np.float32
        outputs.append(output.astype(reference.dtype) if is_float else output)
    return outputs


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Starting CUDA takes longer than a case, so the compiler is spared it, and PyTorch keeps the
    context open between sessions."""
    if not HAS_GPU:
        return "cpu"
    torch.zeros(1, device="cuda")
    return describe_card(tmp_path_factory.mktemp("nodes"))


@pytest.mark.parametrize(
    "case", [case for case in load_cases() if not is_random(case)], ids=lambda case: case.name
)
def test_node(case, target):
    # Numbering so many of pytest's own folders would take longer than the cases.
    with tempfile.TemporaryDirectory() as folder:
        model, program, data, out = (
            Path(folder, name) for name in ("model.onnx", "model.mopt", "data", "out")
        )
        inputs = write_model(case, model)
        done = subprocess.run(
            command("compile", model, "-o", program, *OPTIONS, "--target", target),
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode != 0:
            assert_refused_by_name(case, done)
            assert case.name in REFUSED or find_exclusion(case), done.stderr
            return

        dense = {name: np.array(array, order="C") for name, array in inputs.items()}
        safetensors.numpy.save_file(dense, data)
        expected = [np.asarray(as_array(tensor)) for tensor in case.data_sets[0][1]]
        for device in DEVICES:
            with open_session(program, data, device) as session:
                session.predict(out)
            outputs = read_outputs(case, out, expected)
            Runner.assert_similar_outputs(expected, outputs, case.rtol, case.atol)
    assert case.name not in REFUSED, f"it passes now; run {REWRITE}"


def test_nine_in_ten_pass():
    counted = {case.name for case in load_cases() if not find_exclusion(case)}
    assert counted >= REFUSED
    assert len(REFUSED) <= len(counted) / 10


def test_the_page_is_current():
    assert PAGE.read_text() == render_page(REFUSED), f"run {REWRITE}"
