"""PyTorch's random functions, from `rand` and `randn` alone.

The exporter lacks some of the others, and gives some another distribution or a gradient.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memopt.exporting.refusals import RefusalError

_TINY = torch.finfo(torch.float32).tiny
# Each is accepted with a chance above 0.95, so all fail once in 10^10 draws.
_GAMMA_TRIES = 8


def _open_uniform(shape: torch.Size) -> Tensor:
    return torch.rand(shape).clamp(min=2.0**-25)


def _exponential(shape: torch.Size) -> Tensor:
    return -_open_uniform(shape).log()


def _normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, **_: Any) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    shape = torch.broadcast_shapes(*(each.shape for each in tensors)) if tensors else size
    return (torch.randn(shape) * std + mean).detach()


def _bernoulli(input: Tensor, p: Any = None, **_: Any) -> Tensor:
    return (torch.rand(input.shape) < (input if p is None else p)).to(input.dtype)


def _integers(shape: Any, low: Any, high: Any) -> Tensor:
    """From 48 bits, so that no value of a large range is favoured or left out."""
    upper, lower = ((torch.rand(shape) * 2**24).long() for _ in range(2))
    return (upper * 2**24 + lower) % (high - low) + low


def _randint(*args: Any, dtype: torch.dtype | None = None, **named: Any) -> Tensor:
    given = [*args, *(named[name] for name in ("low", "high", "size") if name in named)]
    low, high, size = [0, *given][-3:]
    return _integers(size, low, high).to(dtype or torch.long)


def _randint_like(input: Tensor, *args: Any, dtype: Any = None, **named: Any) -> Tensor:
    return _randint(*args, size=input.shape, dtype=dtype or input.dtype, **named)


def _random(tensor: Tensor, *bounds: int, **named: Any) -> Tensor:
    given = [*bounds, *(named[name] for name in ("from", "to") if name in named)]
    if not given:
        raise RefusalError("random_ has no bounds", "give them, or use torch.randint")
    return _integers(tensor.shape, *[0, *given][-2:])


def _multinomial(input: Tensor, num_samples: int, replacement: bool = False, **_: Any) -> Tensor:
    if not replacement:
        # The first to end of exponential clocks with these rates (Efraimidis and Spirakis, 2006).
        return (input / _exponential(input.shape)).topk(num_samples).indices
    ends = input.cumsum(-1)
    points = torch.rand(*input.shape[:-1], num_samples) * ends[..., -1:]
    passed = (ends[..., None, :] <= points[..., None]).sum(-1)
    return passed.clamp(max=input.shape[-1] - 1)


def _gumbel_softmax(
    logits: Tensor, tau: Any = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> Tensor:
    soft = ((logits - _exponential(logits.shape).log()) / tau).softmax(dim)
    if not hard:
        return soft
    chosen = torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0)
    return chosen - soft.detach() + soft


def _log_gamma(concentration: Tensor) -> Tensor:
    """Marsaglia and Tsang (2000), at concentration + 1, and then scaled down to it."""
    if concentration.requires_grad and torch.is_grad_enabled():
        raise RefusalError(
            "it takes the gradient of a Gamma, Beta or Dirichlet draw",
            "call sample() in place of rsample(), or detach the concentration",
        )
    shape, centre = concentration.shape, concentration + 2 / 3
    normal = torch.randn(_GAMMA_TRIES, *shape)
    cube = ((1 + normal / (9 * centre).sqrt()) ** 3).clamp(min=_TINY)
    bound = normal * normal / 2 + centre * (1 - cube + cube.log())
    accepted = (-_exponential(normal.shape) < bound).long()
    is_first = (accepted.cumsum(0) == 1) & (accepted == 1)
    logs = torch.where(is_first, cube.log(), 0.0).sum(0) + centre.log()
    return (logs - _exponential(shape) / concentration).detach()


def _rrelu(
    input: Tensor, lower: float, upper: float, training: bool, inplace: bool = False
) -> Tensor:
    slope = torch.rand(input.shape) * (upper - lower) + lower if training else (lower + upper) / 2
    result = torch.where(input > 0, input, input * slope)
    return input.copy_(result) if inplace else result


def _filling(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def fill(tensor: Tensor, *args: Any, generator: None = None, **named: Any) -> Tensor:
        return tensor.copy_(draw(tensor, *args, **named))

    return fill


def _uniform(tensor: Tensor, a: float = 0.0, b: float = 1.0, **named: float) -> Tensor:
    low, high = named.get("from", a), named.get("to", b)
    return torch.rand(tensor.shape) * (high - low) + low


def _cauchy(tensor: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    return median + sigma * (math.pi * (_open_uniform(tensor.shape) - 0.5)).tan()


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "normal": _normal,
    "bernoulli": _bernoulli,
    "randint": _randint,
    "randint_like": _randint_like,
    "randperm": lambda n, dtype=torch.long, **_: torch.rand(n).topk(n).indices.to(dtype),
    "multinomial": _multinomial,
    "gumbel_softmax": _gumbel_softmax,
    "rrelu": _rrelu,
    "_standard_gamma": lambda each: _log_gamma(each).exp().clamp(min=_TINY),
    "_sample_dirichlet": lambda each: _log_gamma(each).softmax(-1).clamp(_TINY, 1 - 2.0**-24),
    "uniform_": _filling(_uniform),
    "random_": _filling(_random),
    "cauchy_": _filling(_cauchy),
    "normal_": _filling(lambda x, mean=0.0, std=1.0: _normal(mean, std, x.shape)),
    "log_normal_": _filling(lambda x, mean=1.0, std=2.0: _normal(mean, std, x.shape).exp()),
    "bernoulli_": _filling(lambda x, p=0.5: _bernoulli(x, p)),
    "exponential_": _filling(lambda x, lambd=1.0: _exponential(x.shape) / lambd),
    "geometric_": _filling(lambda x, p: (_exponential(x.shape) / -math.log1p(-p)).ceil()),
}
