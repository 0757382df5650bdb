"""Gives an exported graph the random numbers that PyTorch drew, as constants.

Draws of one distribution and shape are paired in order. The order is in doubt if the sides have
unequal counts, as when the export drops a draw that nothing uses, or if the backward pass draws.
All of them then get the same numbers, which makes the order irrelevant.
"""

from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir
from torch import Tensor

from memopt.checking.draws import Draw

_DISTRIBUTIONS = {
    **dict.fromkeys(("RandomUniform", "RandomUniformLike", "Bernoulli", "Dropout"), "rand"),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), "randn"),
}
_COPIES = ("Cast", "CastLike", "Identity", "Reshape")
_FLOAT = int(ir.DataType.FLOAT)

# A distribution and a shape.
_Group = tuple[str, tuple[object, ...] | None]


@dataclass(frozen=True)
class Pairing:
    # The random functions that only one side has.
    only_in_pytorch: list[str]
    only_in_export: list[str]
    # Whether PyTorch must take its step again.
    changes_draws: bool


def _list_training_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Without those of evaluation alone, which ByMode takes as its second input."""
    evaluated: set[ir.Node] = set()
    for node in reversed(graph):
        uses = [use for value in node.outputs for use in value.uses()]
        is_output = any(value.is_graph_output() for value in node.outputs)
        others = [u for u, at in uses if u not in evaluated and (u.op_type, at) != ("ByMode", 1)]
        if uses and not others and not is_output:
            evaluated.add(node)
    return [node for node in graph if node not in evaluated]


def _read_scalar(node: ir.Node, index: int, default: float) -> float:
    value = node.inputs[index] if index < len(node.inputs) else None
    while value and (producer := value.producer()) and producer.op_type in _COPIES:
        value = producer.inputs[0]
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return default if tensor is None else float(tensor.numpy().item())


def _read_share(dropout: ir.Node) -> float:
    """Of the elements, those that it keeps."""
    return 1 - _read_scalar(dropout, 1, 0.5) * _read_scalar(dropout, 2, 0)


def _group_nodes(nodes: list[ir.Node], length: int | None) -> dict[_Group, list[ir.Node]]:
    groups: dict[_Group, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        is_idle = node.op_type == "Dropout" and _read_share(node) in (0, 1)
        if node.op_type in _DISTRIBUTIONS and not is_idle:
            shape = node.outputs[0].shape
            sizes = None if shape is None else [_measure_axis(axis, length) for axis in shape]
            key = (_DISTRIBUTIONS[node.op_type], None if sizes is None else tuple(sizes))
            groups[key].append(node)
    return groups


def _measure_axis(axis: int | ir.SymbolicDim, length: int | None) -> object:
    if isinstance(axis, int) or not length:
        return axis
    return axis.evaluate({"length": length})


def _follows_softmax(node: ir.Node) -> bool:
    operand = node.inputs[-1 if node.op_type == "Where" else 0] if node.inputs else None
    if operand is None or (source := operand.producer()) is None:
        return False
    passes_on = source.op_type in (*_COPIES, "Where")
    return source.op_type == "Softmax" or (passes_on and _follows_softmax(source))


def _replace(node: ir.Node, op: str, *inputs: ir.Value | Tensor | None) -> None:
    graph, old = node.graph, node.outputs[0]
    assert graph is not None
    operands = []
    for each in inputs:
        if isinstance(each, Tensor):
            name = f"drawn.{len(graph.initializers)}"
            graph.register_initializer(stored := ir.val(name, const_value=ir.tensor(each.numpy())))
            graph.insert_before(node, cast := ir.node("Cast", [stored], {"to": _FLOAT}))
            each = cast.outputs[0]
        operands.append(each)
    graph.insert_before(node, new := ir.node(op, operands))
    graph.insert_before(
        node, typed := ir.node("Cast", new.outputs, {"to": int(old.dtype or _FLOAT)})
    )
    # The old node stays, unused, and import drops it.
    old.replace_all_uses_with(typed.outputs[0], replace_graph_outputs=True)


def _pin(node: ir.Node, drawn: Tensor) -> None:
    setting = node.attributes.get_float
    if node.op_type == "Dropout":
        share = _read_share(node)
        _replace(node, "Mul", node.inputs[0], (drawn < share) / share)
    elif node.op_type == "Bernoulli":
        _replace(node, "Less", drawn, node.inputs[0])
    elif "Uniform" in node.op_type:
        low, high = setting("low", 0.0), setting("high", 1.0)
        _replace(node, "Identity", drawn * (high - low) + low)
    else:
        _replace(node, "Identity", drawn * setting("scale", 1.0) + setting("mean", 0.0))


def _switch_off_dropout(nodes: list[ir.Node], draws: list[Draw]) -> list[str]:
    """On both sides, at the rates that both have among these. Names the nodes that still draw."""
    theirs, left = {round(draw.share, 5) for draw in draws if draw.share}, []
    for node in nodes:
        is_fused = node.op_type not in _DISTRIBUTIONS
        if not is_fused and node.op_type != "Dropout":
            left.append(_DISTRIBUTIONS[node.op_type])
            continue
        share = 1 - node.attributes.get_float("dropout") if is_fused else _read_share(node)
        if round(share, 5) not in theirs:
            left.append("dropout")
        elif is_fused:
            node.attributes["dropout"] = ir.AttrFloat32("dropout", 0.0)
        else:
            _replace(node, "Identity", node.inputs[0])
        for draw in draws:
            draw.is_off |= round(draw.share or 0, 5) == round(share, 5)
    return left


def pin_draws(graph: ir.Graph, draws: list[Draw], length: int | None) -> Pairing:
    """`length` is the size of the graph's symbolic axis, if it has one."""
    nodes = _list_training_nodes(graph)
    theirs: dict[_Group, list[Draw]] = defaultdict(list)
    for draw in draws:
        theirs[draw.distribution, tuple(draw.values.shape)].append(draw)
    # Sparse attention lays its mask out in its own way, as do packed sequences.
    unpaired = [n for n in nodes if n.domain and n.attributes.get_float("dropout", 0.0)]
    is_shared = False
    for key, group in _group_nodes(nodes, length).items():
        # A mask here would keep the compiler from fusing the attention, as it does for the run.
        if key not in theirs or any(n.op_type == "Dropout" and _follows_softmax(n) for n in group):
            unpaired += group
            continue
        partners = theirs.pop(key)
        if len(partners) != len(group) or any(draw.is_in_backward for draw in partners):
            is_shared = True
            for draw in partners:
                draw.values = partners[0].values
        for place, node in enumerate(group):
            _pin(node, partners[min(place, len(partners) - 1)].values)
    left = [draw for group in theirs.values() for draw in group]
    only_in_export = _switch_off_dropout(unpaired, left)
    return Pairing(
        ["dropout" if draw.share else draw.distribution for draw in left if not draw.is_off],
        only_in_export,
        is_shared or any(draw.is_off for draw in left),
    )
