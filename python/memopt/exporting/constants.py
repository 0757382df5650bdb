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
    """Funnel takes the bounds of a range from another range, and X-MOD picks rows by a mask."""

    def __init__(self) -> None:
        super().__init__()
        self._recipes = WeakIdKeyDictionary()

    def handle(self, call: Call) -> Any:
        if call.name in _READERS and all(each in self._recipes for each in call.list_tensors()):
            call = self._read(call)
        elif call.name in ("__getitem__", "__setitem__") and self._is_known_mask(call.args[1]):
            call = self._index_by_places(call)
        tensors = call.list_tensors()
        is_known = all(each in self._recipes for each in tensors)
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

    def _compute(self, tensors: list[Tensor]) -> dict[Tensor, Any] | None:
        """Their values, as Python's numbers or lists. Nothing, if one was drawn."""
        with (
            torch._C.DisableTorchFunction(),
            disable_proxy_modes_tracing(),
            unset_fake_temporarily(),
        ):
            before = torch.get_rng_state()
            values = {each: self._recipes[each].compute().tolist() for each in tensors}
            if torch.equal(before, torch.get_rng_state()):
                return values
        self._recipes.clear()
        return None

    def _read(self, call: Call) -> Call:
        tensors = call.list_tensors()
        if not tensors or any(each.dim() for each in tensors):
            return call
        if (values := self._compute(tensors)) is None:
            return call
        numbers = call.with_tensors(values.__getitem__)
        if call.name == "arange":
            return numbers
        kind = {"__int__": int, "__float__": float}.get(call.name, type(numbers.args[0]))
        return Call(kind, numbers.args, {})

    def _is_known_mask(self, index: Any) -> bool:
        is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.dim() == 1
        return is_mask and index in self._recipes

    def _index_by_places(self, call: Call) -> Call:
        tensor, mask, *value = call.args
        if (values := self._compute([mask])) is None:
            return call
        places = [at for at, is_marked in enumerate(values[mask]) if is_marked]
        if len(places) == len(mask):
            # No op then tells the rows apart.
            whole = Call(call.function, (tensor, ..., *value), {})
            return whole if value else Call(Tensor.clone, (tensor,), {})
        if value and not places:
            return Call(lambda: None, (), {})
        index = torch.tensor(places, dtype=torch.long, device=mask.device)
        return Call(call.function, (tensor, index, *value), {})
