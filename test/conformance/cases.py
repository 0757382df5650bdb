"""The conformance cases: each is a PyTorch function and its arguments.

A shape stands for random floats that get a gradient. A tensor is fixed data.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as nn


@dataclass
class Case:
    name: str
    function: Callable
    arguments: tuple
    opset: int = 20
    # For an op that only the slower exporter writes.
    dynamo: bool = False
    # A kernel that the plan must hold, where the case is about one.
    kernel: str = "fused"
    # Whether finite differences are safe: the function has no kink, and no step.
    smooth: bool = True


CASES = []


def case(name, function, *arguments, **options):
    CASES.append(Case(name, function, arguments, **options))


def integers(high, *shape, low=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(1))


def positive(x):
    return x * x + 0.5


ODD, EVEN = (3, 7), (4, 16)

for name in ("exp", "tanh", "erf", "sin", "cos", "sigmoid", "neg"):
    case(name, getattr(torch, name), ODD)
for name in ("log", "sqrt", "rsqrt", "reciprocal"):
    case(name, lambda x, name=name: getattr(torch, name)(positive(x)), EVEN)
for name in ("silu", "gelu", "softplus"):
    case(name, getattr(nn, name), EVEN)
for name in ("relu", "leaky_relu", "elu", "hardswish", "hardsigmoid"):
    case(name, getattr(nn, name), EVEN, smooth=False)
for name in ("mish", "softsign"):
    case(name, getattr(nn, name), EVEN)
case("selu", lambda x: nn.selu(x) + nn.celu(x, 2.0), EVEN, smooth=False)
case("prelu", nn.prelu, (2, 3, 8), (3,), smooth=False)
case("angles", lambda x: x.atan() + (0.9 * x.tanh()).tan(), ODD)
case("inverse_angles", lambda x: (0.9 * x.sin()).asin() + (0.9 * x.cos()).acos(), ODD)
case("hyperbolic", lambda x: x.sinh() + x.cosh(), ODD, dynamo=True)
case(
    "inverse_hyperbolic",
    lambda x: x.asinh() + (positive(x) + 1).acosh() + (0.9 * x.sin()).atanh(),
    ODD,
    dynamo=True,
)
case("gelu_tanh", lambda x: nn.gelu(x, approximate="tanh"), EVEN)
case("gelu_from_erf", nn.gelu, EVEN, opset=13)
case("gelu_from_tanh", lambda x: nn.gelu(x, approximate="tanh"), EVEN, opset=13)
case("abs", torch.abs, ODD, smooth=False)
case("clamp", lambda x: x.clamp(-0.5, 0.7), ODD, smooth=False)
case("steps", lambda x: x * (x.floor() + x.ceil() + x.sign() + x.round()), ODD, smooth=False)
case("arithmetic", lambda x, y, z: (x + y) * z - x / positive(y), (2, 3, 8), (3, 1), (8,))
case("pow", lambda x, y: positive(x) ** y + x**2 + x**3, ODD, ODD)
case("extremes", lambda x, y: torch.maximum(x, y) * torch.minimum(x, y * 2), ODD, ODD, smooth=False)
case("fmod", lambda x, y: torch.fmod(x * 5, positive(y)), ODD, ODD, smooth=False)
case("where", lambda x, y, k: torch.where(k > 1, x, y), ODD, (7,), integers(4, *ODD))
case(
    "integer_arithmetic",
    lambda x, k: x * (k % 3 + k.abs() * 2 - torch.div(k, 2, rounding_mode="trunc") - k.clamp(0, 2)),
    ODD,
    integers(9, *ODD, low=-9),
)
case(
    "logic",
    lambda x, k: x * (((k < 2) | (k >= 5)) & ~(k == 1) ^ (k <= 0) ^ (k != 3)),
    ODD,
    integers(7, *ODD),
)
case(
    "casts", lambda x, k: x * (k.to(torch.int8) + (k / 3).to(torch.int32)), ODD, integers(300, *ODD)
)

for name, shape, axes in (
    ("rows", (5, 24), [1]),
    ("rows_of_three_warps", (6, 768), [1]),
    ("rows_in_chunks", (3, 3001), [1]),
    ("rows_streamed", (2, 20_008), [1]),
    ("columns", (9, 10), [0]),
    ("columns_in_parts", (700, 40), [0]),
    ("wide_columns_in_parts", (130, 1100), [0]),
    ("middle", (3, 5, 4), [1]),
    ("outer", (3, 5, 4), [0, 2]),
    ("long_vector", (1, 300_000), [0, 1]),
):
    case(f"sum_{name}", lambda x, axes=axes: x.tanh().sum(axes, keepdim=True), shape)
case("mean", lambda x: x.mean(-1), (3, 4, 5))
case("amax", lambda x: x.amax(1) + x.amin(0).sum(), (6, 40), smooth=False)
case("argmax", lambda x: x * x.argmax(1, keepdim=True), ODD, smooth=False)
# Over 32 MiB, a reduction on a GPU loads its operand in another way.
case("sum_columns_beyond_cache", lambda x: (x * x).sum(0), (8200, 1024))
case("sum_rows_beyond_cache", lambda x: (x * x).sum(1), (1000, 8400))
case("argmax_streamed", lambda x: x * x.argmax(1, keepdim=True), (3, 40_000), smooth=False)
case("integer_sum", lambda x, k: x * k.sum(1, keepdim=True), ODD, integers(9, *ODD))
case("norm", lambda x: x.norm(dim=1), ODD)
case("cumsum", lambda x: x.cumsum(1) + x.cumsum(0), (3, 70), kernel="cumsum")
case("integer_cumsum", lambda x, k: x * k.cumsum(1), ODD, integers(2, *ODD), kernel="cumsum")
case("log_sum_exp", lambda x: (30 * x).logsumexp(1), ODD)
case("product_with_zeros", lambda x, k: (x * k).prod(1), (6, 5), integers(6, 6, 5))
case("top_few", lambda x: x.topk(2, 0).values, (5, 7), smooth=False, kernel="gather")
case("sort", lambda x: x.sort(descending=True).values, (2, 1100), smooth=False, kernel="sort")
case("top_many", lambda x: x.topk(12, largest=False).values, EVEN, smooth=False, kernel="gather")

case("transpose", lambda x, y: x.permute(2, 0, 1) * y, (2, 3, 8), (8, 2, 3))
case("reshape_of_transpose", lambda x: x.t().reshape(4, 6).t().reshape(3, 8).exp(), (4, 6))
case("slice", lambda x: x[1:, 3:11] * x[:-1, :8], EVEN)
case("slice_across_merged_axes", lambda x: x.t().reshape(1, 24)[:, 5:14].exp(), (4, 6))
case("strided_slice", lambda x: x[:, 1::3] * x.flip(1)[:, :5], EVEN, kernel="gather")
case("split", lambda x: x.split(8, 1)[0] * x.split(8, 1)[1], EVEN)
case("concat", lambda x, y: torch.cat([x, y.t(), x * 2], 1), ODD, (5, 3), kernel="concat")
case("pad", lambda x: nn.pad(x, (2, -1, 0, 1), value=1.5), ODD, kernel="concat")
case("repeat", lambda x: x.repeat(2, 3), ODD)
case("triangle", lambda x: x.tril(1) + 2 * x.triu(), (2, 5, 5))
case("embedding", lambda w, k: nn.embedding(k, w), (11, 16), integers(11, 3, 9), kernel="gather")
case(
    "embedding_beyond_cache",
    lambda w, k: nn.embedding(k, w),
    *((8200, 1024), integers(30, 3, 9) * 280),
    kernel="gather",
)
case("index_select", lambda x, k: x[:, k], (3, 5, 3), integers(5, 4, low=-5), kernel="gather")
case("gather_elements", lambda x, k: x.gather(1, k), ODD, integers(7, 3, 4), kernel="gather")
for mode in ("reflect", "replicate", "circular"):
    case(f"pad_{mode}", lambda x, mode=mode: nn.pad(x, (2, 1, 0, 2), mode), (2, 2, 4, 5))
case("pixel_shuffle", lambda x: nn.pixel_shuffle(x, 2), (2, 8, 3, 5))
case("one_hot", lambda x, k: x * nn.one_hot(k, 7), ODD, integers(7, 3))
case("fold", lambda x: nn.fold(x, (4, 5), 2, padding=1, stride=(2, 1)), (2, 8, 18))


def assign_slice(x, y):
    x = x.clone()
    x[:, 2:6] = y
    return x


ORDER = torch.tensor([[4, 0, 2], [1, 6, 5], [0, 3, 6]])
case("assign_slice", assign_slice, ODD, (3, 4), kernel="gather")
case("index_put", lambda x, y, k: x.index_put((k,), y), (7, 4), (3, 4), ORDER[0], kernel="gather")
case("scatter", lambda x, y, k: x.scatter(1, k, y), (4, 7), (3, 3), ORDER, kernel="gather")
case(
    "scatter_add",
    lambda x, y, k: x.scatter_add(0, k, y),
    ODD,
    (9, 7),
    integers(3, 9, 7),
    kernel="scatter_add",
)
case(
    "scatter_max",
    lambda x, y, k: x.scatter_reduce(0, k, y, "amax"),
    ODD,
    (9, 7),
    integers(3, 9, 7),
    smooth=False,
)

IMAGE = (2, 3, 5, 6)
for mode in ("nearest", "bilinear", "bicubic"):
    case(f"resize_{mode}", lambda x, mode=mode: nn.interpolate(x, (8, 4), mode=mode), IMAGE)
    case(
        f"grid_sample_{mode}",
        lambda x, grid, mode=mode: (
            nn.grid_sample(x, grid, mode, "reflection")
            + nn.grid_sample(x, grid, mode, align_corners=True)
        ),
        *(IMAGE, (2, 4, 3, 2)),
        smooth=False,
    )
case(
    "resize_corners",
    lambda x: nn.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    IMAGE,
)

case("matmul", torch.matmul, (5, 7), (7, 3), kernel="matmul")
case("matmul_in_tiles", torch.matmul, (400, 24), (24, 392), kernel="matmul")
case("matmul_deep", lambda x, y: x.t() @ y / 32, (2048, 16), (2048, 24), kernel="matmul")
case("matmul_batched", torch.matmul, (2, 3, 4, 8), (1, 3, 8, 5), kernel="matmul")
case("matmul_vectors", lambda x, y, v: (x @ v) @ y, ODD, (3, 4), (7,), kernel="matmul")
case("matmul_outer", torch.matmul, (6, 1), (1, 4), kernel="matmul")
case("matmul_of_slices", lambda x, y: x[:, 1:9] @ y[3:11, 1:], EVEN, (12, 6), kernel="matmul")
for name, equation, *shapes in (
    ("heads", "bqhd,bkhd->bhqk", (2, 5, 3, 8), (2, 4, 3, 8)),
    ("broadcast", "...ij,...jk", (2, 1, 4, 8), (3, 8, 5)),
    ("chain", "ii,ijx,jk->k", (4, 4), (4, 6, 2), (6, 3)),
):
    case(
        f"einsum_{name}",
        lambda *x, equation=equation: torch.einsum(equation, *x),
        *shapes,
        kernel="matmul",
    )
case("determinant", torch.det, (3, 4, 4))
case("linear", nn.linear, (2, 5, 16), (24, 16), (24,), kernel="matmul")
case("linear_of_one_input", nn.linear, (5, 1), (24, 1), (24,), kernel="matmul")
case("linear_odd", nn.linear, (3, 9), (77, 9), (77,), kernel="matmul")

for opset in (13, 17):
    for shape in ((2, 3, 10), (200, 768)):
        case(
            f"layer_norm_{shape[-1]}_opset_{opset}",
            lambda x, w, b, width=shape[-1:]: nn.layer_norm(x, width, w, b),
            *(shape, shape[-1:], shape[-1:]),
            opset=opset,
        )
case(
    "rms_norm",
    lambda x, w: w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
    *((70, 4096), (4096,)),
)
case("softmax", lambda x: x.softmax(-1), (3, 50))
case("softmax_of_columns", lambda x: x.softmax(0), ODD)
# Whole steps of the kernel's pass see nothing but masked elements.
LATE = torch.stack([torch.arange(20_000) < hidden for hidden in (0, 9000, 19_999)])
case(
    "softmax_streamed",
    lambda x, k: (4 * x).masked_fill(k, -torch.inf).softmax(-1),
    *((3, 20_000), LATE),
)
# The kernel stores `y` in its first pass over a row, and reads that back in its second.
case("softmax_of_stored", lambda x: (y := x.tanh()).softmax(-1) @ y.T, (3, 9000))
case("layer_norm_streamed", lambda x: nn.layer_norm(x, [9000]), (3, 9000))
case("log_softmax", lambda x: x.log_softmax(-1), (3, 50))

LABELS = torch.tensor([3, -100, 0, 4, 4, -100])
case("cross_entropy", nn.cross_entropy, (6, 5), LABELS)
case("cross_entropy_streamed", nn.cross_entropy, (6, 30_522), LABELS)
case("cross_entropy_by_position", nn.cross_entropy, (2, 5, 3), LABELS.view(2, 3))
case("cross_entropy_sum", lambda x, k: nn.cross_entropy(x, k, reduction="sum"), (6, 5), LABELS)
case("cross_entropy_weighted", nn.cross_entropy, (6, 5), LABELS, torch.linspace(0.5, 2, 5))
case(
    "confident_binary_cross_entropy",
    lambda x, y: nn.binary_cross_entropy_with_logits(40 * x, y),
    *(ODD, integers(2, *ODD).float()),
)
case("normalize_with_zero_rows", lambda x, k: nn.normalize(x * k), (6, 4), integers(2, 6, 1))
case("nll_loss", lambda x, k: nn.nll_loss(x.tanh(), k), (6, 5), LABELS)


def key_mask(length):
    """Right padding, left padding, holes, and a row with no key at all."""
    mask = torch.ones(4, 1, 1, length, dtype=torch.bool)
    mask[0, ..., length // 2 :] = False
    mask[1, ..., : length * 3 // 4] = False
    mask[2, ..., ::3] = False
    mask[3] = False
    return mask


def attend(q, k, v, mask=None, causal=False):
    if causal:
        earlier = torch.arange(k.shape[2]) <= torch.arange(q.shape[2])[:, None]
        mask = earlier if mask is None else mask & earlier
    group = q.shape[1] // k.shape[1]
    k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
    return nn.scaled_dot_product_attention(q, k, v, mask)


def attention(name, queries, keys, *mask, size=16, heads=2, key_heads=2, causal=False):
    shapes = [(4, heads, queries, size)] + [(4, key_heads, keys, size)] * 2
    case(
        f"attention_{name}",
        lambda *tensors: attend(*tensors, causal=causal),
        *shapes,
        *mask,
        kernel="attention",
    )


attention("plain", 24, 24)
attention("one_query", 1, 40)
attention("across", 70, 33, size=24)
attention("odd_features", 9, 9, size=5)
attention("causal", 72, 72, causal=True, size=64)
attention("causal_wide", 136, 136, causal=True, size=128)
attention("padded", 40, 40, key_mask(40))
attention("padded_odd_length", 37, 37, key_mask(37))
attention("padded_long", 328, 328, key_mask(328), size=64)
attention("causal_padded", 200, 200, key_mask(200), causal=True, size=32)
attention("padded_half_tile", 64, 64, key_mask(64), size=32)
attention("causal_padded_half_tile", 192, 192, key_mask(192), causal=True, size=64)
attention("causal_padded_whole_tiles", 256, 256, key_mask(256), causal=True, size=64)
attention("one_head", 32, 32, key_mask(32), heads=1, key_heads=1)
attention("grouped", 136, 136, key_mask(136), heads=4, causal=True, size=128)
attention("dense_mask", 16, 16, integers(3, 4, 1, 16, 16) > 0)
attention("dense_bias", 16, 24, integers(5, 4, 2, 16, 24) / 2)
# With such lengths, our tiles take a bias for each pair.
attention("dense_bias_odd_length", 16, 21, integers(5, 4, 2, 16, 21) / 2)
attention("dense_bias_odd_length_wide", 70, 67, integers(5, 4, 2, 70, 67) / 2, size=64)
