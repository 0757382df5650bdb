"""The ONNX project's node tests, and the page that counts them.

Run this file to rewrite docs/ops.md.
"""

import functools
import re
import subprocess
import sys
import tempfile
import textwrap
import warnings
from collections import Counter
from pathlib import Path

import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

sys.path.append(str(Path(__file__).parents[1] / "support"))
from tools import ROOT, command

PAGE = ROOT / "docs/ops.md"
REWRITE = ".venv/bin/python test/conformance/node_cases.py"

# By the names that safetensors gives them.
TYPES = {
    "BOOL": TensorProto.BOOL,
    "BF16": TensorProto.BFLOAT16,
    "F16": TensorProto.FLOAT16,
    "F32": TensorProto.FLOAT,
    "F64": TensorProto.DOUBLE,
    **{f"I{bits}": getattr(TensorProto, f"INT{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(TensorProto, f"UINT{bits}") for bits in (8, 16, 32, 64)},
}

LEFT_OUT = {
    "control flow": "If Loop Scan SequenceMap",
    "random": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    "signal": "BlackmanWindow DFT HammingWindow HannWindow MelWeightMatrix STFT",
    "image decoding": "ImageDecoder",
    "shapes that depend on data": "Compress NonMaxSuppression NonZero Unique",
}

# The inputs that give shapes, axes or a mode, by position.
STATIC_INPUTS = {
    "AffineGrid": [1],
    "CenterCropPad": [1],
    "Col2Im": [1, 2],
    "ConstantOfShape": [0],
    "CumProd": [1],
    "CumSum": [1],
    "Dropout": [1, 2],
    "Expand": [1],
    "MaxUnpool": [2],
    "OneHot": [1],
    "Pad": [1, 3],
    "Range": [0, 1, 2],
    "Reshape": [1],
    "Resize": [1, 2, 3],
    "Slice": [1, 2, 3, 4],
    "Split": [1],
    "Squeeze": [1],
    "Tile": [1],
    "TopK": [1],
    "Trilu": [1],
    "Unsqueeze": [1],
    "Upsample": [1],
} | {schema.name: [1] for schema in onnx.defs.get_all_schemas() if schema.name.startswith("Reduce")}


@functools.cache
def load_cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def as_array(tensor):
    return numpy_helper.to_array(tensor) if isinstance(tensor, TensorProto) else tensor


def read_inputs(case):
    names = (info.name for info in case.model.graph.input)
    return dict(zip(names, map(as_array, case.data_sets[0][0]), strict=True))


def is_random(case):
    """Dropout is random where it trains with a ratio above 0."""
    inputs = read_inputs(case)
    return any(
        node.op_type in LEFT_OUT["random"].split()
        or (
            node.op_type == "Dropout"
            and len(node.input) == 3
            and all(inputs[x] for x in node.input[1:])
        )
        for node in case.model.graph.node
    )


def find_exclusion(case):
    """Why a case is not counted, or None."""
    graph = case.model.graph
    if any(node.domain == "ai.onnx.ml" for node in graph.node):
        return "ai.onnx.ml"
    for reason, ops in LEFT_OUT.items():
        if any(node.op_type in ops.split() for node in graph.node):
            return reason
    types = {info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)}
    if not types <= set(TYPES.values()):
        return "other types, sequences and optionals"
    return "random" if is_random(case) else None


def find_static_names(graph):
    """The tensors whose values some shape or axis depends on."""
    names = set()
    for node in reversed(graph.node):
        positions = STATIC_INPUTS.get(node.op_type, ())
        names.update(name for position, name in enumerate(node.input) if position in positions)
        if node.op_type not in {"Shape", "Size"} and not names.isdisjoint(node.output):
            names.update(node.input[:1] if node.op_type == "CastLike" else node.input)
        names.discard("")
    return names


def write_model(case, path):
    """Binds the static inputs as constants, and returns the others."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, inputs = model.graph, read_inputs(case)
    static = find_static_names(graph)
    for info in [info for info in graph.input if info.name in static]:
        if info.type.HasField("tensor_type"):
            value = numpy_helper.from_array(inputs.pop(info.name))
            graph.node.insert(0, helper.make_node("Constant", [], [info.name], value=value))
            graph.input.remove(info)
    onnx.save(model, path)
    return inputs


def is_refused(case):
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        write_model(case, file.name)
        done = subprocess.run(command("import", file.name), capture_output=True, check=False)
    return done.returncode != 0


def read_refused():
    """The counted cases that the page lists as refused."""
    return set(re.findall(r"test_\w+", PAGE.read_text().partition("## Refused cases")[2]))


def render_page(refused):
    listing = subprocess.run(command("import", "--list-ops"), capture_output=True, check=True)
    ops = listing.stdout.decode().split()
    exclusions = Counter(map(find_exclusion, load_cases()))
    counted = exclusions.pop(None)
    passed = counted - len(refused)
    left_out = "\n".join(f"| {reason} | {count} |" for reason, count in sorted(exclusions.items()))
    return f"""# Supported ops

<!-- Generated by: {REWRITE} -->

`memopt-import --list-ops` prints these {len(ops)}. Import lists every other op, with its nodes,
in one error. [Exporting](exporting.md#ops) gives their limits.

{textwrap.fill(", ".join(ops), 100)}

## ONNX's node tests

onnx {onnx.__version__} has {len(load_cases())} cases, of which {counted} count here. \
**{passed} of those pass ({100 * passed / counted:.1f}%)**, and
import refuses the other {len(refused)} by name. Each is compiled with `--predict --precision=fp32
--round-as-declared`, with its shape and axis inputs as constants, and is judged by ONNX's runner
and tolerances. The cases that do not count must also pass or be refused, unless they are random.

| not counted | cases |
|---|---|
{left_out}

`pytest test/conformance/test_onnx_nodes.py` runs them on the CPU, and on a GPU if there is one.

## Refused cases

{textwrap.fill(", ".join(sorted(refused)), 100)}
"""


if __name__ == "__main__":
    counted_cases = (case for case in load_cases() if not find_exclusion(case))
    PAGE.write_text(render_page({case.name for case in counted_cases if is_refused(case)}))
