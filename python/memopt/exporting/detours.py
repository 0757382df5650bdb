"""Replaces the calls that PyTorch's exporter cannot write, or writes wrongly, by equal ones."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from memopt.exporting import corrections, draws, fourier, losses
from memopt.exporting.calls import Call, Mode
from memopt.exporting.counting import Counts
from memopt.exporting.picking import Picks
from memopt.exporting.refusals import FIXED_SHAPES, RefusalError


class _Listed(list[Any]):
    """The result of `tolist`, which may become its tensor again, as the lengths of rows do."""

    tensor: Tensor
    items: list[Any]


def list_elements(tensor: Tensor, usual: Callable[[Tensor], Any] = FakeTensor.tolist) -> Any:
    """Takes the place of `tolist`, which no mode sees on the exporter's tensors."""
    if tensor.dim() != 1:
        return usual(tensor)
    listed = _Listed(usual(tensor))
    listed.tensor, listed.items = tensor.detach().clone(), list(listed)
    return listed


def _rebuild(data: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    """For torch.tensor and torch.as_tensor, which would need the values of tensors in a list."""
    if isinstance(data, _Listed) and list(map(id, data)) == list(map(id, data.items)):
        return data.tensor.to(dtype or data.tensor.dtype)
    if isinstance(data, list | tuple) and data and all(isinstance(x, Tensor) for x in data):
        stacked = torch.stack([each.detach().reshape(()) for each in data])
        return stacked.to(dtype or stacked.dtype)
    return NotImplemented


def _run_for_each(call: Call) -> list[Any]:
    def pick(argument: Any, index: int) -> Any:
        return argument[index] if isinstance(argument, list | tuple) else argument

    name = call.name.removeprefix("_foreach_")
    return [
        getattr(tensor, name)(*(pick(each, index) for each in call.args[1:]), **call.kwargs)
        for index, tensor in enumerate(call.args[0])
    ]


_BY_NAME = (
    draws.REPLACEMENTS
    | corrections.REPLACEMENTS
    | fourier.REPLACEMENTS
    | {"tensor": _rebuild, "as_tensor": _rebuild}
)


class Swaps(Mode):
    def __init__(self, parameters: Mapping[int, Tensor]):
        """The exporter swaps the `parameters` of modules, by id, but not those in a list."""
        super().__init__()
        self._parameters = parameters

    def handle(self, call: Call) -> Any:
        if any(id(tensor) in self._parameters for tensor in call.list_tensors()):
            call = call.with_tensors(lambda tensor: self._parameters.get(id(tensor), tensor))
        return call.run()


class Detours(Mode):
    def __init__(self) -> None:
        super().__init__()
        # By what stands in for each result of masked_select, its arguments.
        self._selections = WeakIdKeyDictionary()
        self._picks, self._counts = Picks(), Counts()

    def handle(self, call: Call) -> Any:
        name = call.name
        if call.kwargs.get("generator") is not None:
            raise RefusalError(
                "it draws from a torch.Generator of its own",
                "leave `generator` out; the run's seed decides every draw",
            )
        if call.function is functional.ctc_loss and call.args[1] in self._selections:
            call = self._pad_labels(call)
        if self._selections and any(each in self._selections for each in call.list_tensors()):
            raise RefusalError(
                "the shape of masked_select's result depends on the data", FIXED_SHAPES
            )
        if (picked := self._picks.handle(call)) is not NotImplemented:
            return picked
        if (counted := self._counts.handle(call)) is not NotImplemented:
            return counted
        if name.startswith("_foreach_"):
            return _run_for_each(call)
        if name == "masked_select":
            stand_in = call.argument(0, "input").flatten().clone()
            self._selections[stand_in] = (call.argument(0, "input"), call.argument(1, "mask"))
            return stand_in
        if replacement := losses.REPLACEMENTS.get(call.function) or _BY_NAME.get(name):
            result = replacement(*call.args, **call.kwargs)
            if result is not NotImplemented:
                return result
        self._counts.note(call, result := call.run())
        return result

    def _pad_labels(self, call: Call) -> Call:
        """Speech models pick out the labels for CTC, whose number depends on the data."""
        labels, mask = self._selections[call.args[1]]
        places: Tensor = torch.where(mask, mask.cumsum(-1) - 1, -1)
        is_there = places[..., None, :] == torch.arange(labels.shape[-1])[:, None]
        padded = (is_there * labels[..., None, :]).sum(-1)
        return Call(call.function, (call.args[0], padded, *call.args[2:]), call.kwargs)
