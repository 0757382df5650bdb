"""The ONNX ops of memopt's domain, which docs/formats.md defines. They can only be traced."""

from typing import Any

import torch
from torch import Tensor

DOMAIN = "memopt"


def emit(op: str, *inputs: Tensor, like: Tensor | None = None, **attributes: Any) -> Tensor:
    """The result has the type of the first input, unless it is `like` another tensor."""
    like = inputs[0] if like is None else like
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{op}", inputs, attributes, dtype=like.dtype, shape=like.shape, version=1
    )
