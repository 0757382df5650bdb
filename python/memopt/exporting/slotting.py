"""Runs a vision-language model on rows that have slots for images, as `models/slots.py` makes them.

No shape then depends on the data, and no row on another, so that a batch can be split. The check
compares the result with that of the model as it is.
"""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from memopt.exporting.calls import Call, Mode
from memopt.exporting.picking import list_indices
from memopt.models import slots
from memopt.models.slots import Slots

# With "flash" in its name, a tower hands it all images at once.
_ATTENTION = "memopt_flash_slots"


def _take(table: Tensor, places: Tensor) -> Tensor:
    """From [row, entry, feature], those that [row, k] names."""
    if not torch.compiler.is_exporting():
        return table.take_along_dim(places[..., None], 1)
    shape = (*places.shape, table.shape[2])
    return torch.onnx.ops.symbolic(
        "GatherND", (table, places[..., None]), {"batch_dims": 1}, dtype=table.dtype, shape=shape
    )


def _spread(features: Tensor, mask: Tensor, are_real: Tensor | None = None) -> Tensor:
    """Gives each row's k-th marked token the k-th of that row's features that `are_real`."""
    by_row = features.reshape(mask.shape[0], -1, features.shape[-1])
    places = (mask.long().cumsum(1) - 1).clamp(min=0)
    if are_real is not None:
        count = by_row.shape[1]
        keys = torch.arange(count) + count * (~are_real.reshape(-1, count)).long()
        places = _take(keys.argsort(1)[..., None], places)[..., 0]
    return _take(by_row, places)


class _Slotting(Mode):
    """`x[mask]` keeps every entry, and what is written back by that mask is chosen then."""

    def __init__(self, order: Tensor | None) -> None:
        super().__init__()
        # The mask of each selection.
        self._masks = WeakIdKeyDictionary()
        # That by which the tower has dropped the padding of its features, if it has.
        self._are_real: Tensor | None = None
        # Indices that count within each row, and the same as [row, k].
        self._orders = WeakIdKeyDictionary()
        # The last tensor that was taken apart by its first axis, and those parts.
        self._unbound: tuple[Tensor, tuple[Tensor, ...]] | None = None
        self.order = None if order is None else self._flatten_order(order)

    def _flatten_order(self, by_row: Tensor) -> Tensor:
        self._orders[flat := by_row.flatten()] = by_row
        return flat

    def _select(self, whole: Tensor, mask: Tensor) -> Tensor:
        self._masks[kept := whole.flatten(0, mask.dim() - 1).clone()] = mask
        if whole.is_floating_point() and (whole.dim(), mask.dim()) == (3, 2):
            self._are_real = mask
        return kept

    def _index(self, call: Call) -> Any:
        whole, indices = call.args[0], list_indices(call.args[1])
        if len(indices) != 1 or not isinstance(index := indices[0], Tensor):
            return call.run()
        if call.name == "__setitem__":
            if not isinstance(value := call.args[2], Tensor) or value not in self._masks:
                return call.run()
            marks = index[(..., *[None] * (whole.dim() - index.dim()))]
            whole.copy_(torch.where(marks, value.reshape(whole.shape), whole))
            return None
        if index in self._orders:
            order = self._orders[index]
            return _take(whole.reshape(*order.shape, -1), order).reshape(whole.shape)
        return self._select(whole, index) if index.dtype == torch.bool else call.run()

    def _part_images(self, call: Call) -> Any:
        """A model gives the features of each image apart, only to join them again."""
        first = call.argument(0, "tensors" if call.name == "cat" else "input")
        if call.argument(1 + (call.name == "split"), "dim", 0) != 0:
            return call.run()
        if call.name == "split" and self._are_real is not None:
            return (first,) if first.shape[0] == self._are_real.numel() else call.run()
        if call.name == "unbind":
            self._unbound = (first, call.run())
            return self._unbound[1]
        if call.name == "cat" and self._unbound:
            whole, parts = self._unbound
            if list(map(id, first)) == list(map(id, parts)):
                return whole.flatten(0, 1)
        return call.run()

    def handle(self, call: Call) -> Any:
        name, first = call.name, call.argument(0, "input")
        if name in {"__getitem__", "__setitem__"}:
            return self._index(call)
        if name in {"split", "unbind", "cat"}:
            return self._part_images(call)
        if name == "masked_scatter":
            mask, are_real, self._are_real = call.argument(1, "mask")[..., 0], self._are_real, None
            features = _spread(call.argument(2, "source"), mask, are_real)
            return torch.where(mask[..., None], features, first)
        if name == "add" and first in self._masks:
            mask, self._are_real = self._masks[first], None
            self._masks[total := first + _spread(call.args[1], mask).flatten(0, 1)] = mask
            return total
        if name == "argsort" and first in self._orders:
            return self._flatten_order(self._orders[first].argsort(1))
        if name == "conv3d" and first.shape[1:] == call.args[1].shape[1:] and not any(call.args[4]):
            # Each patch is an image of its own there, which a product handles far better.
            product = functional.linear(first.flatten(1), call.args[1].flatten(1), call.args[2])
            return product[..., None, None, None]
        return call.run()


def _attend(
    _: Any, query: Tensor, key: Tensor, value: Tensor, cu_seq_lens_q: Tensor, **named: Any
) -> tuple[Tensor, None]:
    """`cu_seq_lens_q` has each slot's group, or else whether it is in use."""
    groups, longest = cu_seq_lens_q, named["max_length_q"]
    sees = groups[:, None, None, :]
    if groups.dtype != torch.bool:
        sees = sees == groups[:, None, :, None]
    if longest < groups.shape[1]:
        # It changes nothing, but lets the kernel skip the keys that are far away.
        keys = torch.arange(groups.shape[1])
        sees = sees & (keys < keys[:, None] + longest) & (keys > keys[:, None] - longest)
    query, key, value = (
        x[0].unflatten(1, groups.shape).transpose(0, 1) for x in (query, key, value)
    )
    result = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=sees,
        dropout_p=named["dropout"],
        scale=named["scaling"],
        enable_gqa=key.shape[1] != query.shape[1],
    )
    by_token = result.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    return by_token.flatten(0, 1)[None], None


def _describe_grids(model: Any, layout: Slots, batch: dict[str, Tensor]) -> dict[str, Any]:
    """With all else given, the model reads only the number of tokens from its grids."""
    tower, side, images = slots.find_tower(model), slots.find_merge_size(model), batch[slots.IMAGES]
    arguments = {
        slots.GRIDS: torch.tensor([[1, side, images.numel() // side]]),
        slots.IMAGES: images if layout.has_several_images else images == 0,
        "image_max_seqlen": images.shape[1],
    }
    if slots.WINDOWS in batch:
        arguments[slots.WINDOWS] = batch[slots.WINDOWS]
        arguments["image_max_window_seqlen"] = (tower.window_size // tower.patch_size) ** 2
    if slots.POSITIONS in batch:
        arguments[slots.POSITIONS] = batch[slots.POSITIONS].movedim(-1, 0)
    return arguments


def _run(model: Any, forward: Callable[..., Any], layout: Slots, **batch: Tensor) -> Any:
    arguments: dict[str, Any] = {
        name: each if layout.is_nested or slots.is_per_token(name) else each.flatten(0, 1)
        for name, each in batch.items()
    }
    mode, token = _Slotting(batch.get(slots.ORDER)), model.config.image_token_id

    def merge(input_ids: Tensor, inputs_embeds: Tensor, image_hidden_states: Tensor) -> Tensor:
        return inputs_embeds.masked_scatter((input_ids == token)[..., None], image_hidden_states)

    with ExitStack() as undo:
        # Such checks count the features, of which there now are more than tokens.
        undo.enter_context(patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"))
        if hasattr(model.base_model, "inputs_merger"):
            # Some forms of it count the images of the rows before.
            undo.enter_context(patch.object(model.base_model, "inputs_merger", merge))
        if slots.IMAGES in batch:
            arguments |= _describe_grids(model, layout, batch)
            arguments |= {slots.ORDER: mode.order} if slots.ORDER in batch else {}
            transformers.AttentionInterface.register(_ATTENTION, _attend)
            config = slots.find_tower(model).config
            undo.enter_context(patch.object(config, "_attn_implementation_internal", _ATTENTION))
        with mode:
            return forward(**arguments, use_cache=False)


def attach_slots(model: Any, layout: Slots) -> None:
    model.forward = functools.partial(_run, model, model.forward, layout)
