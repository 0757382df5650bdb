"""Layers of experts that do not use transformers' interface, each in a form that can be traced.

Most loop over the experts that were chosen, and Llama 4 runs every expert on every token.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from memopt.exporting.experts import multiply
from memopt.exporting.refusals import RefusalError


def _repeat(hidden: Tensor, choices: Tensor) -> Tensor:
    """As [token, choice, width]."""
    return hidden.flatten(0, -2)[:, None].expand(-1, choices.shape[1], -1)


def _run_gated(
    rows: Tensor, first: Tensor, last: Tensor, choices: Tensor, activate: Any, shares: Any = 1
) -> Tensor:
    gate, up = multiply(rows, first, choices).chunk(2, -1)
    return multiply(activate(gate) * up * shares, last, choices).sum(1)


def _run_aria(layer: Any, hidden: Tensor, router_logits: Tensor) -> Tensor:
    choices, shares = layer.route_tokens_to_experts(router_logits)
    weights = layer.fc1.weight, layer.fc2.weight
    return _run_gated(
        _repeat(hidden, choices), *weights, choices, functional.silu, shares[..., None]
    )


def _run_dbrx(layer: Any, hidden: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    mlp, rows = layer.mlp, _repeat(hidden, choices)
    gate, up, down = (x.unflatten(0, (layer.num_experts, -1)) for x in (mlp.w1, mlp.v1, mlp.w2))
    inner = mlp.activation_fn(multiply(rows, gate.mT, choices)) * multiply(rows, up.mT, choices)
    return multiply(inner * shares[..., None], down, choices).sum(1).view(hidden.shape)


def _run_jetmoe(layer: Any, rows: Tensor, counts: Any) -> Tensor:
    """The rows are sorted by expert. `counts` came from `tolist`, and remembers its tensor."""
    places = torch.arange(rows.shape[0], device=rows.device)[:, None]
    choices = (places >= counts.tensor.cumsum(0)).sum(1, keepdim=True)
    return multiply(rows[:, None], layer.weight.mT, choices)[:, 0]


def _run_llama4(layer: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """An expert's input is weighed, and not its result."""
    hidden, experts = hidden.flatten(0, -2), layer.experts
    _, logits = layer.router(hidden)
    scores, choices = logits.topk(layer.top_k, dim=1)
    rows = hidden[:, None] * scores.sigmoid()[..., None]
    routed = _run_gated(rows, experts.gate_up_proj, experts.down_proj, choices, experts.act_fn)
    return layer.shared_expert(hidden) + routed, logits


def _run_longcat(layer: Any, hidden: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    """The experts past the routed ones give their input back."""
    is_routed = choices < layer.num_routed_experts
    kept = hidden * (shares * ~is_routed).sum(1, keepdim=True)
    if not layer.num_routed_experts:
        return kept
    rows, weights = _repeat(hidden, choices), (layer.gate_up_proj.mT, layer.down_proj.mT)
    choices, shares = choices % layer.num_routed_experts, (shares * is_routed)[..., None]
    return kept + _run_gated(rows, *weights, choices, layer.act_fn, shares)


def _run_switch(layer: Any, hidden: Tensor, is_chosen: Tensor, shares: Tensor) -> Tensor:
    """Its experts are modules with weights of their own, so each runs on every token."""
    shares = (is_chosen * shares[..., None]).sum(1)
    parts = [expert(hidden) * shares[:, at, None] for at, expert in enumerate(layer.values())]
    return sum(parts[1:], parts[0])


def _refuse_nllb(*_: Any) -> NoReturn:
    raise RefusalError(
        "it loops over the experts that were chosen, and transformers takes the router's mask for"
        " their numbers, so that only the first two would train",
        "fine-tune one of NLLB's dense models",
    )


FORWARDS: dict[str, Callable[..., Any]] = {
    "AriaExperts": _run_aria,
    "DbrxExperts": _run_dbrx,
    "JetMoeParallelExperts": _run_jetmoe,
    "Llama4TextMoe": _run_llama4,
    "LongcatFlashExperts": _run_longcat,
    "NllbMoeExperts": _refuse_nllb,
    "SwitchTransformersExperts": _run_switch,
}
