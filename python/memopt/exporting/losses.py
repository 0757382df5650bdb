"""The losses that the exporter lacks, or writes with another value or gradient than PyTorch's."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from memopt.exporting import ops
from memopt.exporting.refusals import list_callers


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    return {"none": lambda: losses, "sum": losses.sum, "mean": losses.mean}[reduction]()


def _with_slope(value: Tensor, input: Tensor, slope: Tensor) -> Tensor:
    return value + (input - input.detach()) * slope.detach()


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    if input.dim() == 1:
        options = (weight, ignore_index, reduction, label_smoothing)
        target = target[None] if target.is_floating_point() else target.reshape(1)
        return _cross_entropy(input[None], target, *options).reshape(())
    classes = input.shape[1]

    def sum_classes(shares: Tensor | float) -> Tensor:
        terms = input.log_softmax(1) * shares
        return -(terms if weight is None else terms * weight.view(-1, *[1] * (input.dim() - 2)))

    if target.is_floating_point():
        shares = target * (1 - label_smoothing) + label_smoothing / classes
        return _reduce(sum_classes(shares).sum(1), reduction)
    hard = functional.cross_entropy(
        input, target, weight, ignore_index=ignore_index, reduction=reduction
    )
    if not label_smoothing:
        return hard
    counts = target != ignore_index
    spread = torch.where(counts, sum_classes(1.0).sum(1), 0.0)
    if reduction != "none":
        spread = spread.sum()
    if reduction == "mean":
        total = (counts if weight is None else weight[target * counts] * counts).sum()
        spread = spread / torch.where(total == 0, 1, total)
    return hard * (1 - label_smoothing) + spread * (label_smoothing / classes)


def _binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: str
) -> Tensor:
    """PyTorch bounds the logarithms and the slope apart, so both are finite at 0 and 1."""
    chance = input.detach()
    hit, miss = chance.log().clamp(min=-100), (-chance).log1p().clamp(min=-100)
    slope = (chance - target) / (chance * (1 - chance)).clamp(min=1e-12)
    losses = _with_slope((target - 1) * miss - target * hit, input, slope)
    return _reduce(losses if weight is None else losses * weight, reduction)


def _gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool, eps: float, reduction: str
) -> Tensor:
    spread = var if isinstance(var, Tensor) else torch.full_like(input, var)
    if spread.dim() < input.dim():
        spread = spread[..., None]
    spread = spread.detach().clamp(min=eps) + (spread - spread.detach())
    losses = (spread.log() + (input - target) ** 2 / spread) / 2
    return _reduce(losses + math.log(2 * math.pi) / 2 if full else losses, reduction)


def _l1_loss(input: Tensor, target: Tensor, reduction: str) -> Tensor:
    # The function does not pass this argument on to a mode.
    frame = next(x for x, _ in list_callers() if x.f_code is functional.l1_loss.__code__)
    weight, losses = frame.f_locals["weight"], (input - target).abs()
    if weight is None:
        return _reduce(losses, reduction)
    losses = losses * weight
    return losses.sum() / weight.sum() if reduction == "mean" else _reduce(losses, reduction)


def _multilabel_margin_loss(input: Tensor, target: Tensor, reduction: str) -> Tensor:
    counts = (target < 0).cumsum(-1) == 0
    labels = torch.where(counts, target, 0)
    is_label = (labels[..., None] == torch.arange(input.shape[-1])) & counts[..., None]
    margins = (1 - input.gather(-1, labels)[..., None] + input[..., None, :]).relu()
    is_pair = counts[..., None] & ~is_label.any(-2, keepdim=True)
    return _reduce(torch.where(is_pair, margins, 0.0).sum(-2).mean(-1), reduction)


def _pad_targets(targets: Tensor, lengths: Tensor, most: int) -> Tensor:
    places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(min(most, targets.shape[0]))
    return targets[places.clamp(max=targets.shape[0] - 1)]


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    frames, lengths = (torch.as_tensor(x).reshape(-1) for x in (input_lengths, target_lengths))
    if log_probs.dim() == 2:
        options = (frames, lengths, blank, reduction, zero_infinity)
        return _ctc_loss(log_probs[:, None], targets.reshape(1, -1), *options).reshape(())
    steps = log_probs.shape[0]
    if targets.dim() == 1:
        targets = _pad_targets(targets, lengths, steps)
    labels = torch.where(torch.arange(targets.shape[1]) < lengths[:, None], targets.long(), blank)
    # A path's states are the labels, with a blank before, between and after them.
    states = torch.stack([torch.full_like(labels, blank), labels], 2).flatten(1)
    states = functional.pad(states, (0, 1), value=blank)
    may_skip = (states != blank) & (states != functional.pad(states, (2, 0), value=blank)[:, :-2])
    distances = 2 * lengths[:, None] - torch.arange(states.shape[1])
    scores = log_probs.gather(2, states.expand(steps, -1, -1))
    is_final = (distances == 0) | (distances == 1)
    losses = ops.emit("CtcLoss", scores, may_skip, frames, is_final, like=scores[0, :, 0])
    # PyTorch's gradient has this term more, which a log-softmax before it cancels.
    mass = torch.where(torch.arange(steps)[:, None] < frames, log_probs.exp().sum(2), 0.0).sum(0)
    losses = losses + (mass - mass.detach())
    if zero_infinity:
        losses = torch.where(losses == torch.inf, 0.0, losses)
    return _reduce(losses / lengths.clamp(min=1) if reduction == "mean" else losses, reduction)


def _taking_old_options(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(*args: Any, size_average: Any = None, reduce: Any = None, **named: Any) -> Tensor:
        if size_average is not None or reduce is not None:
            named["reduction"] = torch.nn._reduction.legacy_get_string(size_average, reduce)
        return loss(*args, **named)

    return call


# By the function of torch.nn.functional, which passes on every option by name.
REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    functional.cross_entropy: _taking_old_options(_cross_entropy),
    functional.binary_cross_entropy: _taking_old_options(_binary_cross_entropy),
    functional.gaussian_nll_loss: _gaussian_nll_loss,
    functional.l1_loss: _taking_old_options(_l1_loss),
    functional.multilabel_margin_loss: _taking_old_options(_multilabel_margin_loss),
    functional.ctc_loss: _ctc_loss,
}
