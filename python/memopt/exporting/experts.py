"""Traces a layer of experts as products by choice, memopt.ExpertMatMul.

transformers' own ways sort the tokens or loop over experts, with shapes that depend on the data.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from transformers.integrations import moe

from memopt.exporting import ops


class _Factors(NamedTuple):
    """An adapter, as [expert, input, rank] and [expert, rank, output]."""

    down: Tensor
    up: Tensor
    scale: float


# By module and name of a weight, the adapters that PEFT has put around the present call.
_Adapters = dict[tuple[torch.nn.Module, str], Sequence[_Factors]]


def multiply(rows: Tensor, weights: Tensor, choices: Tensor, bias: Tensor | None = None) -> Tensor:
    """Rows [token, choice, input] by the weights [expert, input, output] that they have chosen."""
    inputs = (rows, weights, choices, *([] if bias is None else [bias]))
    return ops.emit("ExpertMatMul", *inputs, shape=(*choices.shape, weights.shape[2]))


def _run_experts(
    adapters: _Adapters,
    layer: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """The last three have the names of transformers' interface."""
    hidden, choices = hidden_states, top_k_index
    shares = top_k_weights.to(hidden.dtype)[..., None]

    def project(rows: Tensor, name: str, bias: Tensor | None = None) -> Tensor:
        weights = getattr(layer, name)
        result = multiply(rows, weights if layer.is_transposed else weights.mT, choices, bias)
        for down, up, scale in adapters.get((layer, name), ()):
            result = result + multiply(multiply(rows, down, choices) * scale, up, choices)
        return result

    first = "gate_up_proj" if layer.has_gate else "up_proj"
    rows = hidden[:, None].expand(-1, choices.shape[1], -1)
    wide = project(rows, first, getattr(layer, f"{first}_bias") if layer.has_bias else None)
    inner = layer._apply_gate(wide) if layer.has_gate else layer.act_fn(wide)
    # Weighed before the last product, whose result the router's gradient then does not need.
    result = project(inner * shares, "down_proj").sum(1)
    if layer.has_bias:
        experts = torch.arange(len(layer.down_proj_bias), device=choices.device)
        result = result + (shares * (choices[..., None] == experts)).sum(1) @ layer.down_proj_bias
    return result.to(hidden.dtype)


def _call_wrapped(adapters: _Adapters, wrapper: Any, *args: Any, **named: Any) -> Any:
    """PEFT would add its adapter to all experts' weights, in every step."""
    layer, name = wrapper.get_base_layer(), wrapper.parameter_name
    is_idle = wrapper.disable_adapters or wrapper.merged
    active = [each for each in wrapper.active_adapters if each in wrapper.lora_A and not is_idle]
    weight = getattr(layer, name)
    if weight.dim() == 3 and hasattr(layer, "has_gate"):
        factors = [
            _Factors(
                wrapper.lora_A[each].weight.unflatten(0, (len(weight), -1)).mT,
                wrapper.lora_B[each].weight.unflatten(1, (-1, len(weight))).permute(2, 1, 0),
                wrapper.scaling[each],
            )
            for each in active
        ]
        adapted = patch.dict(adapters, {(layer, name): factors})
    else:
        whole = sum((wrapper.get_delta_weight(each) for each in active), weight)
        adapted = patch.dict(layer._parameters, {name: whole})
    with adapted:
        return wrapper.base_layer(*args, **named)


@contextmanager
def by_choice(model: torch.nn.Module) -> Iterator[None]:
    """Meanwhile, the model's experts can only be traced."""
    adapters: _Adapters = {}
    run = partial(_run_experts, adapters)
    with ExitStack() as undo:
        undo.enter_context(patch.object(moe.ALL_EXPERTS_FUNCTIONS, "get_interface", lambda *_: run))
        for module in model.modules():
            if hasattr(module, "parameter_name") and hasattr(module, "lora_A"):
                call = partial(_call_wrapped, adapters, module)
                undo.enter_context(patch.object(module, "forward", call))
        yield
