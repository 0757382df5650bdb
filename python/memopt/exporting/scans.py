"""Traces the layers that carry a state along the tokens as ops of memopt's domain.

transformers gives such models the same few functions, for which a package of kernels may stand in.
Their own code would be unrolled over the tokens, or take memory for every pair in a chunk.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from memopt.exporting import ops

# The compiler's limit for the state of a selective scan's channel.
_MOST_SELECTIVE_FEATURES = 128


def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    rate: Tensor,
    state: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    """Gives the output and the last state."""
    batch, _, heads, features = value.shape
    output, last = torch.onnx.ops.symbolic_multi_out(
        f"{ops.DOMAIN}::LinearAttention",
        (query, key, value, decay, rate, *([] if state is None else [state])),
        attributes,
        dtypes=(value.dtype, torch.float32),
        shapes=(value.shape, (batch, heads, key.shape[3], features)),
        version=1,
    )
    return output, last


def _convolve(
    _usual: Callable[..., Any],
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    from transformers.activations import ACT2FN

    is_silu = activation in ("silu", "swish")
    operands = (hidden_states.transpose(1, 2), weight, *([] if bias is None else [bias]))
    output = ops.emit("CausalConv", *operands, silu=int(is_silu))
    if activation is not None and not is_silu:
        output = ACT2FN[activation](output)
    return output.transpose(1, 2)


def _apply_delta_rule(
    _usual: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    attributes = {"scale": query.shape[-1] ** -0.5, "delta": 1}
    if use_qk_l2norm_in_kernel:
        attributes["epsilon"] = 1e-6
    output, last = linear_attention(query, key, value, g, beta, initial_state, **attributes)
    return output, last if output_final_state else None


def _scan_by_heads(
    _usual: Callable[..., Any],
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    return_final_states: bool = False,
    **_: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Mamba-2, whose states have their value features first."""
    if dt_bias is not None:
        dt = dt + dt_bias.to(dt.dtype)
    steps = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit).float()
    first = None if initial_states is None else initial_states.transpose(2, 3)
    values = hidden_states.float()
    output, last = linear_attention(C, B, values, A.float() * steps, steps, first)
    if D is not None:
        output = output + D[..., None] * values
    return (output, last.transpose(2, 3)) if return_final_states else output


def _scan_by_channels(
    usual: Callable[..., Any],
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **others: Any,
) -> Any:
    """Mamba, whose tensors have their positions last."""
    if A.shape[-1] > _MOST_SELECTIVE_FEATURES:
        options = (D, z, delta_bias, delta_softplus, return_last_state)
        return usual(hidden_states, dt, A, B, C, *options, **others)
    inputs, dt, keys, queries = (x.transpose(1, 2) for x in (hidden_states, dt, B, C))
    if delta_bias is not None:
        dt = dt + delta_bias.to(dt.dtype)
    steps = functional.softplus(dt) if delta_softplus else dt
    output = ops.emit("SelectiveScan", inputs, steps, keys, queries, A)
    if D is not None:
        output = output + inputs * D
    if z is not None:
        output = output * functional.silu(z.transpose(1, 2))
    if not return_last_state:
        return output.transpose(1, 2)
    # Mostly only a cache reads this, and the graph then drops it.
    later = steps.sum(1, keepdim=True) - steps.cumsum(1)
    terms = (later[..., None] * A).exp() * (steps * inputs)[..., None] * keys[:, :, None]
    return output.transpose(1, 2), terms.sum(1)


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": _apply_delta_rule,
    "chunk_kimi_delta_attention": _apply_delta_rule,
    "mamba2_chunk_scan": _scan_by_heads,
    "mamba_selective_scan": _scan_by_channels,
}


@contextmanager
def one_op_scans(model: torch.nn.Module) -> Iterator[None]:
    """Meanwhile, those functions can only be traced. One that a user has replaced is left alone."""
    files = {base.__module__ for module in model.modules() for base in type(module).__mro__}
    with ExitStack() as undo:
        for file in (each for each in files if each.startswith("transformers.models.")):
            for name, replacement in _REPLACEMENTS.items():
                usual = getattr(sys.modules[file], name, None)
                # Where the package `kernels` is installed, it wraps them.
                if getattr(usual, "__module__", "").startswith((file, "kernels.")):
                    traced = partial(replacement, usual)
                    undo.enter_context(patch.object(sys.modules[file], name, traced))
        yield
