"""Chooses how much of a module, and of its batch, a check has time for."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import onnx_ir as ir
import torch

# Seconds on one core. A fixed estimate, so that a module is checked the same way on any machine.
_MOST_SECONDS = 7.0
_PER_WEIGHT, _PER_OPERATION, _PER_ELEMENT = 4e-8, 2e-10, 1.5e-8
_PER_COMPILED_NODE, _PER_TRACED_NODE, _PER_EXPORT = 4e-4, 3e-3, 1.0

# Batch norm and contrastive losses say little about fewer rows than the first of these.
_ROW_COUNTS = (4, 2, 1)
_LIKE_BLOCKS = 2
_VIEWS = frozenset({"Constant", "Expand", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_RECURRENCES = frozenset({"GRU", "LSTM", "RNN"})
_NODES_PER_TIME_STEP = 20


@dataclass(frozen=True)
class Cut:
    rows: int
    # The names of the submodules that are left out.
    blocks: tuple[str, ...] = ()


def _read_shape(value: ir.Value | None) -> list[int]:
    shape = value.shape if value and value.shape is not None else ()
    return [size if isinstance(size, int) else 1 for size in shape] or [1]


def _count_operations(node: ir.Node) -> float:
    first, second = (_read_shape(value) for value in (*node.inputs, None, None)[:2])
    result = _read_shape(node.outputs[0])
    if node.op_type in ("MatMul", "Gemm"):
        return 2 * math.prod(first) * (result[-1] if node.op_type == "Gemm" else second[-1])
    if node.op_type in ("Conv", "ConvTranspose"):
        return 2 * math.prod(result if node.op_type == "Conv" else first) * math.prod(second[1:])
    return 0


def _estimate_node(node: ir.Node) -> float:
    """The seconds of its share in a step on both sides."""
    elements = 0 if node.op_type in _VIEWS else math.prod(_read_shape(node.outputs[0]))
    return _PER_OPERATION * _count_operations(node) + _PER_ELEMENT * elements


def _is_inside(name: str, blocks: Collection[str]) -> bool:
    return any(name.startswith(f"{block}.") for block in blocks)


class _Estimate:
    def __init__(self, model: torch.nn.Module, graph: ir.Graph, rows: int):
        self._model, self._graph, self._rows = model, graph, rows

    def __call__(self, cut: Cut) -> float:
        nodes = [
            node
            for node in self._graph
            if not any(
                f"'{block}'" in node.metadata_props.get("pkg.torch.onnx.name_scopes", "")
                for block in cut.blocks
            )
        ]
        tensors = (*self._model.named_parameters(), *self._model.named_buffers())
        weights = sum(t.numel() for name, t in tensors if not _is_inside(name, cut.blocks))
        seconds = _PER_WEIGHT * weights + _PER_COMPILED_NODE * len(nodes)
        seconds += sum(map(_estimate_node, nodes)) * cut.rows / self._rows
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
def leave_out(model: torch.nn.Module, blocks: Collection[str]) -> Iterator[None]:
    with ExitStack() as undo:
        for name in blocks:
            owner, _, key = name.rpartition(".")
            stack = model.get_submodule(owner)
            undo.callback(vars(stack).update, _modules=stack._modules)
            vars(stack)["_modules"] = {k: b for k, b in stack._modules.items() if k != key}
        yield
