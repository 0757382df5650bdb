"""The ONNX ops of memopt's domain, which docs/formats.md defines. They can only be traced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

DOMAIN = "memopt"


def emit(
    op: str,
    *inputs: Tensor,
    like: Tensor | None = None,
    shape: Sequence[int] | None = None,
    **attributes: Any,
) -> Tensor:
    """The result has the type of the first input, unless it is `like` another or has a `shape`."""
    like = inputs[0] if like is None else like
    shape = like.shape if shape is None else shape
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{op}", inputs, attributes, dtype=like.dtype, shape=shape, version=1
    )
