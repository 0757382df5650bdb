"""Our own attention kernels, on each pattern and for each kind of card, against dense fp64."""

import itertools
import math
from dataclasses import dataclass, field

import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from safetensors.torch import load_file

from capi import open_session
from tools import GRADIENT_PLAN, GRADIENT_RATE, HAS_GPU, call, recover_gradients, write_rows

ROWS = 3


@dataclass
class Case:
    queries: int
    keys: int
    size: int = 64
    heads: int = 2
    key_heads: int = 2
    causal: bool = False
    dropout: float = 0.0
    pattern: dict = field(default_factory=dict)


def lists(length, block_size, heads=2):
    """With repeats, empty entries, a list of every block and a list of none."""
    count = math.ceil(length / block_size)
    blocks = torch.randint(-1, count, (heads, count, 3), generator=torch.Generator().manual_seed(0))
    blocks[:, 0, 0] = -2
    blocks[0, 1] = -1
    blocks[1, 1] = torch.tensor([1, 1, 0])
    return {"block_size": block_size, "blocks": blocks.flatten().tolist()}


CASES = {
    "window": Case(200, 200, pattern={"window": 40}),
    "window_and_globals": Case(320, 323, dropout=0.25, pattern={"window": 70}),
    "narrow_window": Case(50, 52, size=8, pattern={"window": 3}),
    "long_window": Case(2200, 2201, size=16, heads=1, key_heads=1, pattern={"window": 8}),
    "blocks": Case(384, 384, pattern=lists(384, 64)),
    "small_blocks": Case(150, 150, size=24, dropout=0.5, pattern=lists(150, 12)),
    "wide_blocks": Case(300, 300, size=96, pattern=lists(300, 128)),
    "across": Case(70, 133, size=80, dropout=0.1),
    "mostly_dropped": Case(192, 192, dropout=0.7),
    "causal": Case(192, 192, causal=True),
    "one_query": Case(1, 90),
    # Several blocks share each tile that has this many partners.
    "few_queries": Case(70, 4100, dropout=0.1, heads=1, key_heads=1),
    "few_grouped_keys": Case(1100, 40, heads=2, key_heads=1),
    "long_blocks": Case(1088, 1088, pattern=lists(1088, 64)),
    "long_window_and_globals": Case(2100, 2170, heads=1, key_heads=1, pattern={"window": 70}),
    "short_blocks_of_64": Case(200, 200, dropout=0.2, pattern=lists(200, 40)),
    "causal_grouped": Case(136, 136, size=128, heads=4, causal=True),
}
# The architecture decides how the tiles multiply.
CARDS = {
    "plain": (90, "fp32"),
    "hopper": (90, "bf16"),
    "hopper_fp16": (90, "fp16"),
    "ampere": (80, "bf16"),
    "ampere_fp16": (80, "fp16"),
    "turing": (75, "fp16"),
    "volta": (70, "fp16"),
}


def make_tensors(case):
    torch.manual_seed(0)
    queries = (ROWS, case.queries, case.heads, case.size)
    keys = (ROWS, case.keys, case.key_heads, case.size)
    bias = torch.randint(-2, 3, (ROWS, case.keys)) / 2
    bias[1, case.keys // 3 : -1] = bias[2, : case.keys // 2] = -torch.inf
    weights = {"q": torch.randn(queries), "k": torch.randn(keys), "v": torch.randn(keys)}
    # Small, so that fp16's first loss scale holds.
    return weights, {"bias": bias, "weighting": torch.randn(queries) / 256}


def write_model(case, weights, batch, path):
    node = helper.make_node
    if case.causal:
        nodes = [node("Transpose", [name], [name + "t"], perm=[0, 2, 1, 3]) for name in "qkv"]
        nodes += [
            node("Constant", [], ["axes"], value_ints=[1, 2]),
            node("Unsqueeze", ["bias", "axes"], ["mask"]),
            node("Attention", ["qt", "kt", "vt", "mask"], ["heads"], is_causal=1),
            node("Transpose", ["heads"], ["result"], perm=[0, 2, 1, 3]),
        ]
    else:
        options = {"domain": "memopt", "dropout": case.dropout, **case.pattern}
        nodes = [node("SparseAttention", [*"qkv", "bias"], ["result"], **options)]
    nodes += [
        node("Mul", ["result", "weighting"], ["terms"]),
        node("ReduceSum", ["terms"], ["loss"], keepdims=0),
    ]
    graph = helper.make_graph(
        nodes,
        "attention",
        [helper.make_tensor_value_info(name, 1, x.shape) for name, x in batch.items()],
        [helper.make_tensor_value_info(name, 1, None) for name in ("loss", "result")],
        [numpy_helper.from_array(x.numpy(), name) for name, x in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]), path)
    return path


def count_sightings(case):
    """How often each query of each head sees each key."""
    query, key = torch.arange(case.queries)[:, None], torch.arange(case.keys)
    counts = torch.ones(case.heads, case.queries, case.keys)
    if case.causal:
        counts *= key <= query
    if "window" in case.pattern:
        counts *= ((key - query).abs() <= case.pattern["window"]) | (key >= case.queries)
    if size := case.pattern.get("block_size"):
        entries = torch.tensor(case.pattern["blocks"]).view(case.heads, -1, 3)[:, query // size]
        counts *= ((entries == key[:, None] // size) | (entries == -2)).sum(-1)
    return counts


def attend_densely(case, weights, batch):
    leaves = [x.double().requires_grad_() for x in weights.values()]
    q, k, v = (x.repeat_interleave(case.heads // x.shape[2], 2).transpose(1, 2) for x in leaves)
    scores = q @ k.transpose(2, 3) / math.sqrt(case.size) + batch["bias"][:, None, None]
    shares = scores.exp() * count_sightings(case)
    result = (shares / shares.sum(-1, keepdim=True).clamp(min=1e-30) @ v).transpose(1, 2)
    return [result.detach(), *torch.autograd.grad((result * batch["weighting"]).sum(), leaves)]


def run(folder, weights, device):
    outputs, after = (folder / f"{device}-{name}" for name in ("outputs", "weights"))
    with open_session(folder / "case.mopt", folder / "rows", device) as session:
        session.predict(outputs)
        session.train_step(GRADIENT_RATE)
        session.save_weights(after)
    gradients = recover_gradients(weights, load_file(after))
    return [load_file(outputs)["result"].double(), *(gradients[name] for name in weights)]


def assert_close(ours, theirs, tolerance):
    errors = [((x - y).norm() / y.norm()).item() for x, y in zip(ours, theirs, strict=False)]
    assert all(error <= tolerance for error in errors), errors


# The CPU has one kernel for all cards.
PAIRS = itertools.product(CASES, CARDS if HAS_GPU else ["plain"])


@pytest.mark.parametrize(("name", "card"), [*PAIRS])
def test_values_and_gradients(name, card, tmp_path):
    case, (architecture, precision) = CASES[name], CARDS[card]
    weights, batch = make_tensors(case)
    write_rows(batch, tmp_path / "rows")
    model = write_model(case, weights, batch, tmp_path / "case.onnx")
    profile, plan = tmp_path / "card.json", tmp_path / "case.mlir"
    profile.write_text(f'{{"architecture": {architecture}, "cudnn_attention": false}}')
    options = ("--budget=8GiB", "--target", profile, f"--precision={precision}", *GRADIENT_PLAN)
    call("opt", model, "-o", plan, *options)
    assert '"attention_grad"' in plan.read_text()
    assert ("tiled" in plan.read_text()) == (precision != "fp32")
    call("compile", plan, "-o", tmp_path / "case.mopt")

    tolerance = {"fp32": 1e-5, "bf16": 1e-2, "fp16": 2e-3}[precision]
    on_cpu = run(tmp_path, weights, "cpu")
    # Predictions have no dropout. Both back ends draw the same masks for the gradients.
    assert_close(
        on_cpu[: 1 if case.dropout else 4], attend_densely(case, weights, batch), tolerance
    )
    if HAS_GPU:
        assert_close(run(tmp_path, weights, "cuda"), on_cpu, tolerance)


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [
        ({"window": -1}, "needs a window and a block size"),
        ({"block_size": 8, "blocks": [0, 1, 0]}, "a list of one length"),
        ({"blocks": [0, 1, 0, 1]}, "it needs a block_size"),
        ({"block_size": 8, "blocks": [0, 1, 0, 2]}, "it lists block 2 of 2"),
    ],
)
def test_a_broken_pattern_is_refused(pattern, complaint, tmp_path):
    case = Case(16, 16, pattern=pattern)
    model = write_model(case, *make_tensors(case), tmp_path / "case.onnx")
    assert complaint in call("import", model, "-o", tmp_path / "case.mlir", status=1)
