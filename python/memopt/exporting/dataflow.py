"""Tells whether two runs of a model compute the same thing, without any values."""

import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from memopt.exporting.calls import Call, Mode, base_of, find_tensors

# By function, the arguments that the compiler itself sets for evaluation.
_SET_BY_COMPILER: dict[str, tuple[int | str, ...]] = {
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": ("training",),
    "batch_norm": ("training", "momentum"),
}


class Dataflow(Mode):
    """Gives each tensor a hash of how it was computed. Dropout leaves no trace in it."""

    def __init__(self) -> None:
        super().__init__()
        self._hashes = WeakIdKeyDictionary()
        # For a view or a detached tensor, the one that has the memory.
        self._owners = WeakIdKeyDictionary()
        # By owner, a hash of the writes to its memory.
        self.writes = WeakIdKeyDictionary()

    def describe(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return self._describe_tensor(value)
        if isinstance(value, list | tuple):
            return tuple(map(self.describe, value))
        if isinstance(value, slice):
            return self.describe((value.start, value.stop, value.step))
        if isinstance(value, np.ndarray):
            return value.tobytes()
        if isinstance(value, torch.SymInt | torch.SymFloat):
            # Each run numbers the results of `item` anew.
            return re.sub(r"(z?uf?)\d+", r"\1", repr(value))
        return None if callable(value) else repr(value)

    def _describe_tensor(self, tensor: Tensor) -> tuple[int, int | None]:
        return self._hashes.get(tensor, id(tensor)), self.writes.get(self._find_owner(tensor))

    def alias(self, copy: Tensor, original: Tensor) -> None:
        """From here on, `copy` counts as `original` was before any write."""
        self._hashes[copy] = id(original)
        self.writes.pop(copy, None)

    def _find_owner(self, tensor: Tensor) -> Tensor:
        return self._owners.get(tensor, tensor)

    def handle(self, call: Call) -> Any:
        result = call.run()
        name = call.name
        written = call.args[:1] if name == "data.set" else call.list_written()
        results = list(find_tensors(result))
        if (not results and not written) or name == "_base.get":
            return result
        if name == "dropout":
            if result is not call.args[0]:
                self._hashes[result], self.writes[result] = self._describe_tensor(call.args[0])
            return result
        ignored = _SET_BY_COMPILER.get(name, ())
        arguments = [
            (key, value)
            for key, value in (*enumerate(call.args), *call.kwargs.items())
            if key not in ignored
        ]
        digest = hash((name, self.describe(arguments)))
        operands = call.list_tensors()
        for tensor in written:
            self.writes[self._find_owner(tensor)] = digest
        for place, tensor in enumerate(results):
            if any(tensor is each for each in operands):
                continue
            self._hashes[tensor] = hash((digest, place))
            if operands and (name in ("detach", "data.get") or base_of(tensor) is not tensor):
                self._owners[tensor] = self._find_owner(operands[0])
        return result
