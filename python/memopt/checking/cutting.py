"""Chooses how much of a module, and of its batch, a check has time for."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import torch

# Seconds on one core. A fixed estimate, so that a module is checked the same way on any machine.
_MOST_SECONDS = 7.0
_PER_WEIGHT, _PER_OPERATION, _PER_ELEMENT = 5e-8, 2e-10, 1.5e-8
_PER_COMPILED_NODE, _PER_TRACED_NODE, _PER_EXPORT = 4e-4, 3e-3, 1.0
_BYTES_PER_WEIGHT, _BYTES_PER_ELEMENT = 28, 8

# Batch norm and contrastive losses say little about fewer rows than the first of these.
_ROW_COUNTS = (4, 2, 1)
_LIKE_BLOCKS = 2
_VIEWS = frozenset({"Constant", "Expand", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_THIN_ROWS = 16
_SCAN_TENSORS, _DELTA_CHUNK, _MAMBA_CHUNK = 4, 64, 256
_SCOPES = "pkg.torch.onnx.name_scopes"


@dataclass(frozen=True)
class Cut:
    rows: int
    # The names of the submodules that are left out.
    blocks: tuple[str, ...] = ()


def _read_shape(value: ir.Value | None) -> list[int]:
    shape = value.shape if value and value.shape is not None else ()
    return [size if isinstance(size, int) else 1 for size in shape] or [1]


def _count_operations(node: ir.Node) -> float:
    first, second, third = (_read_shape(value) for value in (*node.inputs, None, None, None)[:3])
    result = _read_shape(node.outputs[0])
    if node.op_type in ("MatMul", "Gemm"):
        return 2 * math.prod(first) * result[-1]
    if node.op_type in ("Conv", "ConvTranspose"):
        return 2 * math.prod(result if node.op_type == "Conv" else first) * math.prod(second[1:])
    if node.op_type in ("GRU", "LSTM", "RNN"):
        # Its products are thin, which takes as long as this many rows would.
        rows = max(math.prod(first[1:-1]), _THIN_ROWS)
        return 2 * first[0] * rows * (math.prod(second) + math.prod(third))
    return 0


def _count_scan_elements(node: ir.Node) -> int:
    """transformers' own code stores a number for each state feature, or each pair in a chunk."""
    result, key = _read_shape(node.outputs[0]), _read_shape(node.inputs[1])
    if node.op_type == "SelectiveScan":
        return _SCAN_TENSORS * math.prod(result) * _read_shape(node.inputs[2])[-1]
    is_delta, decay = "delta" in node.attributes, _read_shape(node.inputs[3])
    chunk = _DELTA_CHUNK if is_delta else _MAMBA_CHUNK
    features = 1 if is_delta and len(decay) < len(key) else key[-1]
    return _SCAN_TENSORS * math.prod(result[:-1]) * (chunk * features + key[-1] + result[-1])


def _count_elements(node: ir.Node) -> int:
    if node.op_type in ("LinearAttention", "SelectiveScan") and node.domain == "memopt":
        return _count_scan_elements(node)
    return 0 if node.op_type in _VIEWS else math.prod(_read_shape(node.outputs[0]))


def _measure_free_bytes() -> float:
    found = re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    return int(found[1]) * 1024 if found else math.inf


def _is_inside(name: str, blocks: Collection[str]) -> bool:
    return any(name.startswith(f"{block}.") for block in blocks)


class _Estimate:
    """Of the seconds that a check takes. They are infinite if the host lacks the memory."""

    def __init__(self, model: torch.nn.Module, graph: ir.Graph, rows: int):
        self._rows, self._free_bytes = rows, _measure_free_bytes()
        self._tensors = [*model.named_parameters(), *model.named_buffers()]
        self._nodes = [
            (node.metadata_props.get(_SCOPES, ""), _count_operations(node), _count_elements(node))
            for node in graph
        ]
        self._steps = 2 if any(node.op_type == "Assign" for node in graph) else 1

    def __call__(self, cut: Cut) -> float:
        nodes = [n for n in self._nodes if not any(f"'{block}'" in n[0] for block in cut.blocks)]
        operations, elements = (sum(n[i] for n in nodes) * cut.rows / self._rows for i in (1, 2))
        weights = sum(t.numel() for name, t in self._tensors if not _is_inside(name, cut.blocks))
        if _BYTES_PER_WEIGHT * weights + _BYTES_PER_ELEMENT * elements > self._free_bytes / 2:
            return math.inf
        seconds = _PER_WEIGHT * weights + _PER_COMPILED_NODE * len(nodes)
        seconds += self._steps * (_PER_OPERATION * operations + _PER_ELEMENT * elements)
        if cut != Cut(self._rows):
            seconds += _PER_EXPORT + _PER_TRACED_NODE * len(nodes)
        return seconds


def _describe_block(block: torch.nn.Module) -> tuple[object, ...]:
    modes = [(m.training, len(m._forward_hooks), len(m._backward_hooks)) for m in block.modules()]
    weights = [(w.shape, w.requires_grad, bool(w._backward_hooks)) for w in block.parameters()]
    return repr(block), *modes, *weights


def _list_repeated_blocks(model: torch.nn.Module) -> tuple[str, ...]:
    """In each list of layers, those that have enough of their like before them."""
    names: list[str] = []
    for prefix, stack in model.named_modules():
        if isinstance(stack, torch.nn.ModuleList | torch.nn.Sequential):
            if _is_inside(prefix, names):
                continue
            seen: Counter[object] = Counter()
            for key, block in stack.named_children():
                seen[kind := _describe_block(block)] += 1
                if seen[kind] > _LIKE_BLOCKS and next(block.parameters(), None) is not None:
                    names.append(f"{prefix}.{key}".lstrip("."))
    return tuple(names)


def list_cuts(model: torch.nn.Module, graph: ir.Graph, rows: int) -> list[Cut]:
    """Those that there is time for, the most telling first. `graph` is the export for `rows`."""
    if any(weight.is_meta for weight in model.parameters()):
        return []
    estimate, blocks = _Estimate(model, graph, rows), _list_repeated_blocks(model)
    counts = [min(count, rows) for count in _ROW_COUNTS]
    # The whole batch needs no export of its own, so for most small modules it is the quickest.
    cuts = sorted([Cut(rows), Cut(counts[0])], key=estimate)
    cuts += [Cut(counts[1]), *(Cut(count, blocks) for count in counts)]
    return [cut for cut in dict.fromkeys(cuts) if estimate(cut) <= _MOST_SECONDS]


@contextmanager
def replace_parts(
    model: torch.nn.Module, parts: Mapping[str, torch.nn.Module | None]
) -> Iterator[None]:
    """Meanwhile the submodules of these names are others, or are left out."""
    with ExitStack() as undo:
        for name, part in parts.items():
            path, _, key = name.rpartition(".")
            owner = vars(model.get_submodule(path))
            undo.callback(owner.update, _modules=owner["_modules"])
            owner["_modules"] = owner["_modules"] | {key: part}
            if part is None:
                del owner["_modules"][key]
        yield
