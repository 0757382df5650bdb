"""Decodes a weight that bitsandbytes has quantized, where no program does."""

import json
import math
from collections.abc import Mapping

import torch

# What follows a weight's name, without "weight", in the names of its other tensors.
PARTS = (
    *("SCB", "weight_format", "weight.absmax", "weight.quant_map"),
    *("weight.nested_absmax", "weight.nested_quant_map"),
    *(f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")),
)


def _scale(
    codes: torch.Tensor, book: torch.Tensor, scales: torch.Tensor, block: int
) -> torch.Tensor:
    return book.float()[codes.int()] * scales.repeat_interleave(block)[: len(codes)]


def decode(codes: torch.Tensor, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if "SCB" in parts:
        return codes.float() * parts["SCB"][:, None] / 127
    (text,) = (each for name, each in parts.items() if ".quant_state." in name)
    state, scales = json.loads(text.numpy().tobytes()), parts["weight.absmax"]
    if "nested_offset" in state:
        book, outer = parts["weight.nested_quant_map"], parts["weight.nested_absmax"]
        scales = _scale(scales, book, outer, state["nested_blocksize"]) + state["nested_offset"]
    pairs = codes.flatten().view(torch.uint8)
    nibbles = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: math.prod(state["shape"])]
    return _scale(nibbles, parts["weight.quant_map"], scales, state["blocksize"]).view(
        state["shape"]
    )
