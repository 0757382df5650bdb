"""Gives `x[mask].view(rows, -1, width)[:, k]` a shape that does not depend on the data.

That is each row's k-th marked token, as the classifiers of BART and T5 pick their last end token.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from memopt.exporting.calls import Call
from memopt.exporting.refusals import FIXED_SHAPES, RefusalError


def list_indices(index: Any) -> list[Any]:
    """Without those at the end that take a whole axis."""
    indices = list(index) if isinstance(index, tuple) else [index]
    while indices and (indices[-1] is Ellipsis or _is_whole(indices[-1])):
        indices.pop()
    return indices


def _is_whole(index: Any) -> bool:
    return isinstance(index, slice) and index == slice(None)


def _pick(tokens: Tensor, mask: Tensor, place: int) -> Tensor:
    """A row with too few marks reads past its end, which makes the step's loss not finite."""
    counts = mask.long().cumsum(1)
    wanted = place + 1 + counts[:, -1:] * (place < 0)
    positions = ((counts < wanted) | (wanted < 1)).long().sum(1)
    return tokens.gather(1, positions[:, None, None].expand(-1, 1, tokens.shape[2]))[:, 0]


class Picks:
    def __init__(self) -> None:
        # The tokens and the mask behind each selection, and behind its stand-in with a row axis.
        self._flat, self._by_row = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def handle(self, call: Call) -> Any:
        """NotImplemented for a call that is no part of the pattern."""
        first = call.args[0] if call.args else None
        indices = list_indices(call.args[1]) if call.name == "__getitem__" else []
        if self._by_row and any(each in self._by_row for each in call.list_tensors()):
            if len(indices) == 2 and _is_whole(indices[0]) and isinstance(indices[1], int):
                tokens, mask = self._by_row[first]
                return _pick(tokens, mask, indices[1])
            raise RefusalError("the shape of a tensor depends on the data", FIXED_SHAPES)
        if not isinstance(first, Tensor):
            return NotImplemented
        if call.name in {"view", "reshape"} and first in self._flat:
            tokens, _ = self._flat[first]
            if tuple(call.args[1:]) == (tokens.shape[0], -1, tokens.shape[2]):
                self._by_row[stand_in := tokens.clone()] = self._flat[first]
                return stand_in
        mask = indices[0] if len(indices) == 1 else None
        if isinstance(mask, Tensor) and (mask.dtype, mask.dim(), first.dim()) == (torch.bool, 2, 3):
            # Copies, since the model may change either in place before it picks.
            self._flat[selected := call.run()] = (first.clone(), mask.clone())
            return selected
        return NotImplemented
