"""Gives every row of a vision-language model the same room for images.

A processor gives the images of a batch as *pieces*, end to end: whole images or tiles of one size,
or the patches of grids of any size. Here a row has a fixed number of *slots* for pieces. Its own
come first, and no token reads the rest. What a model works out from the grids, in Python, its own
functions work out on the host. `exporting/slotting.py` runs a model on such rows.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.exporters.utils import precompute_export_inputs

from memopt.errors import MemoptError
from memopt.models.processors import Tensors

PIXELS, GRIDS, POSITIONS = "pixel_values", "image_grid_thw", "position_ids"
# An argument whose name ends so is 1 at the tokens of images.
KINDS = "token_type_ids"
# Where each patch of a piece lies, or that it is padding.
PLACES = "image_position_ids"
# transformers hands the arguments that start so to the vision tower.
FOR_TOWER = "image_"
# In these, a slot has the number of its image or of its window, in place of where each starts.
IMAGES, WINDOWS = "image_cu_seqlens", "image_cu_window_seqlens"
# The order in which the tower takes a row's tokens.
ORDER = "image_window_index"

_IGNORED = -100
_SIZES = re.compile("size|shape|grid|num_")


def refuse(name: str, reason: str) -> NoReturn:
    raise MemoptError(
        f"'{name}' cannot train on images, since {reason}; it trains on text alone, with"
        " --image-column=none if the images are in a column"
    )


def is_per_token(name: str) -> bool:
    return name in {"input_ids", "labels", POSITIONS} or name.endswith(KINDS)


def list_pieces(row: Tensors) -> Tensors:
    """Of what a processor gave for one row, the parts that have an entry for each piece."""
    is_nested = row[PIXELS].dim() == 5
    return {
        name: each[0] if is_nested else each
        for name, each in row.items()
        if not is_per_token(name) and name != GRIDS
    }


def check_pieces(name: str, row: Tensors) -> None:
    if PIXELS not in row:
        refuse(name, f"its processor gives no '{PIXELS}'")
    pieces = list_pieces(row)
    for key, each in pieces.items():
        if _SIZES.search(key) or each.shape[:1] != pieces[PIXELS].shape[:1]:
            refuse(name, f"the shapes of its features depend on '{key}'")


def find_tower(model: Any) -> Any:
    return model.base_model.get_encoder("image")


def find_merge_size(model: Any) -> int:
    """The patches on each side of a token."""
    return int(getattr(find_tower(model), "spatial_merge_size", 1))


@dataclass(frozen=True)
class Slots:
    """What a model's code depends on, beside the shapes of its inputs."""

    # Whether the model takes pieces by row, and not end to end.
    is_nested: bool
    has_several_images: bool


@dataclass(frozen=True)
class Filler:
    """Makes batches for a `model`, which needs no weights, from what its processor gives."""

    model: Any
    # Any row that has an image.
    example: Tensors
    slots: int
    length: int
    padding: int

    @cached_property
    def _spare(self) -> Tensors:
        """An unused slot holds a real piece, on which the tower is sure to stay finite."""
        return {name: each[:1] for name, each in list_pieces(self.example).items()}

    def _fill_tokens(self, row: Tensors) -> Tensors:
        count = row["input_ids"].shape[1]
        names = ["labels", *filter(is_per_token, self.example)]
        tokens = {name: row.get(name, torch.zeros(1, count, dtype=torch.long)) for name in names}
        if GRIDS in self.example:
            tokens[GRIDS] = row.get(GRIDS)
            precompute_export_inputs(self.model.base_model, tokens)
            del tokens[GRIDS]
            if POSITIONS in tokens:
                tokens[POSITIONS] = tokens[POSITIONS].movedim(0, -1)
        filled = {}
        for name, each in tokens.items():
            fill = {"input_ids": self.padding, "labels": _IGNORED}.get(name, 0)
            filled[name] = each.new_full((self.length, *each.shape[2:]), fill)
            filled[name][:count] = each[0]
        return filled

    def _fill_pieces(self, row: Tensors) -> Tensors:
        own, filled = list_pieces(row) if PIXELS in row else {}, {}
        for name, spare in self._spare.items():
            given = own.get(name, spare[:0])
            rest = spare.expand(self.slots - len(given), *spare.shape[1:])
            filled[name] = torch.cat([given, rest]).to(torch.bool if "mask" in name else rest.dtype)
        return filled

    def _describe_grids(self, row: Tensors) -> Tensors:
        """The unused slots are one more image."""
        grids, side = row.get(GRIDS, self.example[GRIDS][:0]), find_merge_size(self.model)
        if unused := self.slots - int(grids.prod(1).sum()):
            grids = torch.cat([grids, torch.tensor([[1, side, unused // side]])])
        found = {"grid_thw": grids}
        precompute_export_inputs(find_tower(self.model), found)
        del found["grid_thw"]
        made = {FOR_TOWER + name: each for name, each in found.items() if isinstance(each, Tensor)}
        for name, each in made.items():
            if name in {IMAGES, WINDOWS}:
                made[name] = torch.repeat_interleave(each.diff().long())
            elif name != ORDER and (name.endswith("index") or len(each) != self.slots):
                refuse(self.model.config.name_or_path, f"its tower needs '{name}'")
        return made

    def fill_row(self, row: Tensors) -> Tensors:
        grids = self._describe_grids(row) if GRIDS in self.example else {}
        return self._fill_tokens(row) | self._fill_pieces(row) | grids

    def fill(self, rows: Sequence[Tensors]) -> Tensors:
        filled = list(map(self.fill_row, rows))
        return {name: torch.stack([each[name] for each in filled]) for name in filled[0]}
