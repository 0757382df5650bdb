"""Traces a forward pass that clamps a trained weight in place before it reads that weight."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from memopt.exporting.calls import Call, Mode, find_tensors
from memopt.exporting.refusals import CHANGE_A_COPY, RefusalError

_CLAMPS = ("clamp_", "clip_", "clamp_min_", "clamp_max_")
_ALIASES = ("data.get", "detach")


class Clamps(Mode):
    """The step reads the clamped weight, and its update starts from there.

    Unlike other changes, this one can be left out if the weight is later frozen: to clamp anew in
    each step gives the same values.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self._unread = {each for each in parameters if each.requires_grad}
        self._owners = WeakIdKeyDictionary()
        # By weight, its clamped values; and the same with the weight's gradient.
        self.clamped: dict[Tensor, Tensor] = {}
        self._stand_ins: dict[Tensor, Tensor] = {}

    def _replace(self, tensor: Tensor) -> Tensor:
        if tensor in self._owners:
            return self.clamped.get(self._owners[tensor], tensor)
        return self._stand_ins.get(tensor, tensor)

    def _clamp(self, weight: Tensor, call: Call) -> Tensor:
        clamp = getattr(weight.detach(), call.name.removesuffix("_"))
        self.clamped[weight] = clamp(*call.args[1:], **call.kwargs)
        with torch.enable_grad():
            self._stand_ins[weight] = self.clamped[weight] + (weight - weight.detach())
        self._unread.remove(weight)
        return self.clamped[weight]

    def handle(self, call: Call) -> Any:
        weights = [self._owners.get(each, each) for each in call.list_tensors()]
        only = weights[0] if len(weights) == 1 else None
        if only in self._unread and call.name in _CLAMPS:
            return self._clamp(weights[0], call)
        if call.name in _ALIASES and (only in self._unread or only in self.clamped):
            self._owners[alias := call.run()] = only
            return alias
        if any(each in self.clamped for each in weights):
            if any(self._owners.get(each, each) in self.clamped for each in call.list_written()):
                raise RefusalError(
                    "its forward pass clamps a parameter, and then changes it again",
                    CHANGE_A_COPY,
                )
            call = call.with_tensors(self._replace)
        result = call.run()
        # To ask for a weight's shape or type is not to read it.
        if call.name in ("item", "tolist") or next(find_tensors(result), None) is not None:
            self._unread.difference_update(weights)
        return result
