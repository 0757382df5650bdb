"""The random numbers of a step in PyTorch, kept so that every other step can have the same.

The export makes all its random numbers from `rand` and `randn`. Here PyTorch's random ops get their
values by the same formulas, and keep their own gradients.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from memopt.exporting.draws import REPLACEMENTS


@dataclass
class Draw:
    # "rand" or "randn".
    distribution: str
    values: Tensor
    is_in_backward: bool
    # For a dropout's mask, the share that it keeps, and whether it is to do nothing.
    share: float | None = None
    is_off: bool = False


class Dealer:
    """Deals the numbers of `draws` in order, and adds new ones to them at their end."""

    def __init__(self, draws: list[Draw]):
        self._draws, self._count = draws, 0

    def _take(self, distribution: str, shape: torch.Size) -> Draw:
        place, self._count = self._count, self._count + 1
        if place < len(self._draws) and self._draws[place].values.shape == shape:
            return self._draws[place]
        values = getattr(torch, distribution)(shape, dtype=torch.float32)
        if distribution == "rand" and not shape:
            # A low one makes LayerDrop skip a layer, which would then go unchecked.
            values = 0.9 + 0.05 * values
        draw = Draw(distribution, values, torch._C._current_graph_task_id() != -1)
        if place == len(self._draws):
            self._draws.append(draw)
        return draw

    def deal(
        self, name: str, args: Sequence[Any], named: Mapping[str, Any], result: Tensor
    ) -> None:
        """Overwrites the `result` of a random op."""
        if name in ("rand", "rand_like", "randn", "randn_like"):
            result.copy_(self._take(name.removesuffix("_like"), result.shape).values)
        elif name == "bernoulli_" and len(args) > 1 and isinstance(share := args[1], float):
            draw = self._take("rand", result.shape)
            draw.share = share
            # Dropout goes on to divide its mask by the share.
            result.fill_(share) if draw.is_off else result.copy_(draw.values < share)
        elif name == "rrelu_with_noise" and list(args[4:5]) == [True]:
            given, slopes, low, high = args[:4]
            drawn = low + (high - low) * self._take("rand", result.shape).values
            result.copy_(given * slopes.copy_(torch.where(given > 0, 1.0, drawn)))
        elif name in REPLACEMENTS:
            with _Primitives(self):
                result.copy_(REPLACEMENTS[name](*args, **named))


class _Primitives(torch.overrides.TorchFunctionMode):
    def __init__(self, dealer: Dealer):
        super().__init__()
        self._dealer = dealer

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in (torch.rand, torch.randn):
            self._dealer.deal(function.__name__, args, {}, result)
        return result
