"""Gives Python the value of a tensor that was computed from no input, weight or draw."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from memopt.exporting.calls import Call, Mode, base_of

_SOURCES = {"arange", "linspace", "ones", "zeros", "full", "tensor"}
_READERS = {"arange", "item", "__int__", "__index__", "__float__"}


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, slice):
        bounds = value.start, value.stop, value.step
        return not all(each is None or isinstance(each, int) for each in bounds)
    if isinstance(value, torch.Size):
        return any(map(_is_symbolic, value))
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


@dataclass(eq=False)
class _Recipe:
    """A call that has recipes in the place of its tensors."""

    call: Call
    value: Any = None

    def compute(self) -> Any:
        if self.value is None:
            given = self.call.args, dict(self.call.kwargs)
            args, kwargs = tree_map_only(_Recipe, _Recipe.compute, given)
            self.value = self.call.function(*args, **kwargs)
        return self.value


class Constants(Mode):
    """Funnel, for one, takes the bounds of a range from another range."""

    def __init__(self) -> None:
        super().__init__()
        self._recipes = WeakIdKeyDictionary()

    def handle(self, call: Call) -> Any:
        tensors = call.list_tensors()
        is_known = all(each in self._recipes for each in tensors)
        if tensors and is_known and call.name in _READERS:
            call = self._read(call)
            tensors = call.list_tensors()
        result = call.run()
        written = call.args[:1] if call.name == "data.set" else call.list_written()
        if any(each in self._recipes or base_of(each) in self._recipes for each in written):
            # Any of them may share that memory.
            self._recipes.clear()
        elif is_known and isinstance(result, Tensor) and (tensors or call.name in _SOURCES):
            self._note(call, result)
        return result

    def _note(self, call: Call, result: Tensor) -> None:
        arguments = call.args, dict(call.kwargs)
        if "empty" in call.name or any(map(_is_symbolic, tree_leaves(arguments))):
            return
        args, kwargs = tree_map_only(Tensor, self._recipes.__getitem__, arguments)
        self._recipes.setdefault(result, _Recipe(Call(call.function, args, kwargs)))

    def _read(self, call: Call) -> Call:
        """With numbers for its tensors, unless those were drawn."""
        with (
            torch._C.DisableTorchFunction(),
            disable_proxy_modes_tracing(),
            unset_fake_temporarily(),
        ):
            before = torch.get_rng_state()
            numbers = call.with_tensors(lambda each: self._recipes[each].compute().item())
            has_drawn = not torch.equal(before, torch.get_rng_state())
        if has_drawn:
            self._recipes.clear()
            return call
        if call.name == "arange":
            return numbers
        kind = {"__int__": int, "__float__": float}.get(call.name, type(numbers.args[0]))
        return Call(kind, numbers.args, {})
