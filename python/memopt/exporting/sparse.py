"""Traces the attention of Longformer and BigBird as one op, memopt.SparseAttention.

Their own code is thousands of nodes a layer, some with shapes that depend on the data.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from memopt.exporting import ops

GLOBAL_INPUT = "global_attention_mask"
_NO_BLOCK, _EVERY_BLOCK = -1, -2


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, **pattern: Any) -> Tensor:
    return ops.emit("SparseAttention", query, key, value, bias, **pattern).flatten(2)


def _hide_unless(visible: Tensor, like: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(like.dtype)


def _keep_marks(pad: Callable[..., Any], marks: list[Tensor], *args: Any, **named: Any) -> Any:
    """Takes the padded mask, with 1 for a token and 2 for a global one, where it is still a vector.

    The mask that reaches the layers is cut from a square one.
    """
    padded = pad(*args, **named)
    marks[:] = [padded[2]]
    return padded


def _attend_in_windows(
    layer: Any, slots: int, marks: list[Tensor], hidden_states: Tensor, **_: Any
) -> tuple[Tensor]:
    """Each global token has a slot, and its key and value are appended there.

    Products with the slots' one-hot rows move tokens to them and back, row by row of the batch.
    """
    hidden, is_real, is_global = hidden_states, marks[0] > 0, marks[0] > 1
    dropout = layer.dropout if layer.training else 0.0

    def split(features: Tensor) -> Tensor:
        return features.unflatten(2, (layer.num_heads, layer.head_dim))

    key, value, visible = layer.key(hidden), layer.value(hidden), is_real & ~is_global
    counts = is_global.long().cumsum(1)
    if slots:
        numbers = torch.arange(1, slots + 1)[:, None]
        picks = ((counts[:, None] == numbers) & is_global[:, None]).to(hidden.dtype)
        key, value = (torch.cat([x, picks @ x], 1) for x in (key, value))
        visible = torch.cat([visible, counts[:, -1:] >= numbers.T], 1)
    # The runtime checks an input's marks. Too many that the model made itself spoil the loss.
    bias = torch.where(counts[:, -1:] > slots, torch.nan, _hide_unless(visible, hidden))
    pattern = {"window": layer.one_sided_attn_window_size, "global_input": GLOBAL_INPUT}
    query = split(layer.query(hidden))
    output = _attend(query, split(key), split(value), bias, dropout=float(dropout), **pattern)
    if slots:
        query, key, value = (
            split(x).transpose(1, 2)
            for x in (
                layer.query_global(picks @ hidden),
                layer.key_global(hidden),
                layer.value_global(hidden),
            )
        )
        seen = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_real[:, None, None], dropout
        )
        placed = picks.transpose(1, 2) @ seen.transpose(1, 2).flatten(2)
        output = torch.where(is_global[..., None], placed, output)
    return (torch.where(is_real[..., None], output, 0.0),)


def _draw_random_blocks(layer: Any, length: int) -> Any:
    """The model's own table of [head, inner block of queries, entry], for training."""
    size, count, heads = layer.block_size, layer.num_random_blocks, layer.num_attention_heads
    with ExitStack() as undo:
        undo.callback(np.random.set_state, np.random.get_state())
        np.random.seed(layer.seed)
        # The pretrained checkpoints had another plan, which transformers keeps at their lengths.
        if length in (1024, 3072, 4096):
            most = layer.max_seqlen
            draw = partial(layer._bigbird_block_rand_mask, most, most, size, size, count, 1024)
            return [draw()[: length // size - 2] for _ in range(heads)]
        plan = layer._get_rand_attn_plan(length, size, count)
        return layer._bigbird_block_rand_mask_with_head(length, length, size, size, heads, *plan)


def _list_blocks(layer: Any, length: int) -> np.ndarray:
    drawn, last = np.stack(_draw_random_blocks(layer, length)), length // layer.block_size - 1
    most_fixed = 5
    lists: np.ndarray = np.full((len(drawn), last + 1, most_fixed + drawn.shape[2]), _NO_BLOCK)
    lists[:, [0, last], 0] = _EVERY_BLOCK
    for block in range(1, last):
        fixed = sorted({0, block - 1, block, block + 1, last})
        lists[:, block, : len(fixed)] = fixed
    lists[:, 1:last, most_fixed:] = drawn
    return lists


def _attend_in_blocks(
    layer: Any, hidden: Tensor, _band: Tensor, _rows: Tensor, mask: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    is_real = mask.flatten(1) != 0
    query, key, value = (
        project(hidden).unflatten(2, (layer.num_attention_heads, -1))
        for project in (layer.query, layer.key, layer.value)
    )
    output = _attend(
        query,
        key,
        value,
        _hide_unless(is_real, hidden),
        block_size=layer.block_size,
        blocks=_list_blocks(layer, hidden.shape[1]).flatten().tolist(),
        random_blocks=layer.num_random_blocks,
    )
    return torch.where(is_real[..., None], output, 0.0), None


def _count_global_tokens(model: torch.nn.Module, batch: Mapping[str, Tensor]) -> int:
    if GLOBAL_INPUT in batch:
        return int(batch[GLOBAL_INPUT].count_nonzero(-1).max())
    # That class makes its first token global.
    classes = {base.__name__ for module in model.modules() for base in type(module).__mro__}
    return int("LongformerForSequenceClassification" in classes)


@contextmanager
def one_op_attention(
    model: torch.nn.Module, batch: Mapping[str, Tensor], global_tokens: int | None
) -> Iterator[None]:
    """Meanwhile, the model's sparse attention can only be traced.

    Layers are told by their parts, so that LED's and BigBird-Pegasus's copies count too.
    """
    if global_tokens is None:
        global_tokens = _count_global_tokens(model, batch)
    if global_tokens < 0:
        raise ValueError(f"global_tokens is {global_tokens}, and must be 0 or more")
    marks: list[Tensor] = []
    with ExitStack() as undo:

        def replace(module: torch.nn.Module, name: str, method: Callable[..., Any]) -> None:
            undo.enter_context(patch.object(module, name, method))

        for module in model.modules():
            if pad := getattr(module, "_pad_to_window_size", None):
                replace(module, "_pad_to_window_size", partial(_keep_marks, pad, marks))
            elif hasattr(module, "one_sided_attn_window_size"):
                replace(
                    module, "forward", partial(_attend_in_windows, module, global_tokens, marks)
                )
            elif hasattr(module, "bigbird_block_sparse_attention"):
                replace(module, "forward", partial(_attend_in_blocks, module))
        yield


def is_sparse(model: torch.nn.Module) -> bool:
    """Its pattern is then exported for one length."""
    marks = ("one_sided_attn_window_size", "bigbird_block_sparse_attention")
    return any(hasattr(module, mark) for module in model.modules() for mark in marks)
