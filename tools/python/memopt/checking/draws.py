"""Gives an exported graph the random numbers that PyTorch drew, as constants."""

import re
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from memopt.checking.watching import Draw

_RANDOM_NODE = re.compile("Random|Bernoulli|Multinomial")
# The exporter notes on each node the call that it translates.
_CALL = re.compile(r"%(\w+) .*?target=torch\.ops\.\w+\.(\w+)")
_PASSED_ON = ("Cast", "CastLike", "Identity", "Where", "Reshape")


@dataclass(frozen=True)
class _Site:
    """A place where the graph draws."""

    op: str
    value: ir.Value
    # For a Dropout node, the share that it keeps.
    share: float | None = None


@dataclass(frozen=True)
class Unpaired:
    """The random ops that only one side has."""

    in_pytorch: list[str]
    in_export: list[str]


def _normalize(op: str) -> str:
    return op.removesuffix("_").removesuffix("_like")


def _read_scalar(node: ir.Node, index: int, default: float) -> float:
    value = node.inputs[index] if index < len(node.inputs) else None
    while value and (producer := value.producer()) and producer.op_type in _PASSED_ON[:3]:
        value = producer.inputs[0]
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return default if tensor is None else float(tensor.numpy().item())


def _list_sites(graph: ir.Graph) -> list[_Site]:
    values = {value.name: value for node in graph for value in node.outputs}
    sites: dict[ir.Value, _Site] = {}
    for node in graph:
        if node.op_type == "Dropout":
            ratio = _read_scalar(node, 1, 0.5) * _read_scalar(node, 2, 0)
            if 0 < ratio < 1:
                sites[node.outputs[0]] = _Site("bernoulli", node.outputs[0], 1 - ratio)
        elif _RANDOM_NODE.search(node.op_type):
            call = _CALL.match(node.metadata_props.get("pkg.torch.onnx.fx_node", ""))
            name, op = call.groups() if call else (None, node.op_type)
            value = values.get(name, node.outputs[0])
            sites[value] = _Site(_normalize(op), value)
    return list(sites.values())


def _suits(draw: Draw, site: _Site) -> bool:
    if _normalize(draw.op) != site.op:
        return False
    if site.share is not None and abs((draw.share or 0) - site.share) > 1e-6:
        return False
    shape, drawn = site.value.shape, draw.values.shape
    return shape is None or (
        len(shape) == len(drawn)
        and all(a == b for a, b in zip(shape, drawn, strict=True) if isinstance(a, int))
    )


def _add_constant(graph: ir.Graph, values: Tensor, like: ir.Value, before: ir.Node) -> ir.Value:
    constant = ir.val(f"drawn.{len(graph.initializers)}", const_value=ir.tensor(values.numpy()))
    graph.register_initializer(constant)
    kind = like.dtype or ir.DataType.FLOAT
    graph.insert_before(before, cast := ir.node("Cast", [constant], {"to": int(kind)}))
    return cast.outputs[0]


def _follows_softmax(dropout: ir.Node) -> bool:
    node: ir.Node | None = dropout
    while node is dropout or (node and node.op_type in _PASSED_ON):
        assert node is not None
        operand = node.inputs[-1 if node.op_type == "Where" else 0]
        node = operand.producer() if operand else None
    return node is not None and node.op_type == "Softmax"


def _switch_off(mask: Draw, draws: list[Draw]) -> None:
    """PyTorch divides a mask by its share. Activation checkpointing draws it again, the same."""
    assert mask.share is not None
    drawn = mask.values
    for draw in draws:
        if draw.share == mask.share and torch.equal(draw.values, drawn) and not drawn.all():
            draw.values = torch.full_like(drawn, mask.share)
    mask.values = torch.full_like(drawn, mask.share)


def _pin(graph: ir.Graph, site: _Site, draw: Draw, draws: list[Draw]) -> None:
    node = site.value.producer()
    assert node is not None
    if site.share is None:
        pinned = _add_constant(graph, draw.values, site.value, node)
    elif _follows_softmax(node):
        # A mask here would keep the compiler from fusing the attention, as it does for the run.
        _switch_off(draw, draws)
        pinned = node.inputs[0]
    else:
        mask = _add_constant(graph, draw.values.float() / site.share, site.value, node)
        graph.insert_before(node, product := ir.node("Mul", [node.inputs[0], mask]))
        pinned = product.outputs[0]
    # The value keeps its name and its notes, and may be an output of the graph.
    graph.insert_after(node, same := ir.node("Identity", [pinned]))
    same.metadata_props.update(node.metadata_props)
    ir.convenience.replace_all_uses_with(site.value, same.outputs[0], replace_graph_outputs=True)
    same.outputs[0].name, site.value.name = site.value.name, f"{site.value.name}.unpinned"


def _switch_off_fused_dropout(graph: ir.Graph, left: list[Draw], draws: list[Draw]) -> list[Draw]:
    """An op of our own, such as sparse attention, lays its mask out in another way than PyTorch."""
    shares = set()
    for node in graph:
        if node.domain and (ratio := node.attributes.get_float("dropout", 0.0)):
            shares.add(round(1 - ratio, 6))
            node.attributes["dropout"] = ir.AttrFloat32("dropout", 0.0)
    masks = [draw for draw in left if draw.share and round(draw.share, 6) in shares]
    for mask in masks:
        _switch_off(mask, draws)
    return [draw for draw in left if not any(draw is mask for mask in masks)]


def pin_draws(graph: ir.Graph, draws: list[Draw]) -> Unpaired:
    """Pairs the two sides' random ops in order. Dropout inside attention is switched off on both."""
    left, lonely = list(draws), []
    for site in _list_sites(graph):
        index = next((i for i, draw in enumerate(left) if _suits(draw, site)), None)
        if index is None:
            lonely.append("dropout" if site.share else site.op)
        else:
            _pin(graph, site, left.pop(index), draws)
    left = _switch_off_fused_dropout(graph, left, draws)
    return Unpaired(["dropout" if d.share else _normalize(d.op) for d in left], lonely)
