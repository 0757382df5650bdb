"""Gives `bincount` a fixed shape where its values are known to be below `minlength`."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from memopt.exporting.calls import Call, base_of


class Counts:
    """A router's loss counts the positions that `topk` gave, which the axis's size bounds."""

    def __init__(self) -> None:
        self._bounds = WeakIdKeyDictionary()

    def note(self, call: Call, result: Any) -> None:
        if call.name == "topk":
            self._bounds[result[1]] = call.argument(0, "input").shape[call.argument(2, "dim", -1)]

    def handle(self, call: Call) -> Any:
        if call.name != "bincount":
            return NotImplemented
        values, weights = call.argument(0, "input"), call.argument(1, "weights")
        bins = call.argument(2, "minlength", 0)
        if self._bounds.get(base_of(values), bins + 1) > bins:
            return NotImplemented
        is_there = values[:, None] == torch.arange(bins, device=values.device)
        return (is_there if weights is None else is_there * weights[:, None]).sum(0)
