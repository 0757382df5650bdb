"""Writes out the batch norms whose running statistics the compiler's own op cannot keep.

That op moves them at a fixed rate, and nothing else in the step sees it do so.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from memopt.exporting.calls import Call, Mode, find_tensors


class _Cumulative(float):
    """Stands for `momentum=None`, with which the module would turn its count into a float."""

    norm: torch.nn.Module


def _normalize(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    mean, variance = running_mean.clone(), running_var.clone()
    if training:
        axes, rows = [0, *range(2, input.dim())], input.numel() // input.shape[1]
        mean, variance = input.mean(axes), input.var(axes, correction=0)
        is_cumulative = isinstance(momentum, _Cumulative)
        rate = 1 / momentum.norm.num_batches_tracked if is_cumulative else momentum  # type: ignore[attr-defined]
        running_mean.add_((mean.detach() - running_mean) * rate)
        running_var.add_((variance.detach() * rows / (rows - 1) - running_var) * rate)
    shape = (-1, *[1] * (input.dim() - 2))
    result = (input - mean.view(shape)) * (variance + eps).rsqrt().view(shape)
    result = result if weight is None else result * weight.view(shape)
    return result if bias is None else result + bias.view(shape)


class Norms(Mode):
    def __init__(self, originals: Mapping[Tensor, Tensor], shared: set[Tensor]):
        """`originals` has the model's own tensor for each that stands in for one in this run.

        `shared` holds the statistics that a norm moves and other code uses too, as far as known.
        """
        super().__init__()
        self._originals, self._shared = originals, shared
        self._moved: set[Tensor] = set()
        self._used: set[Tensor] = set()

    @contextmanager
    def intercept(self, model: torch.nn.Module) -> Iterator[None]:
        with ExitStack() as undo:
            for module in model.modules():
                is_norm = isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
                if is_norm and module.momentum is None:
                    marker = _Cumulative()
                    marker.norm = module
                    undo.enter_context(patch.object(module, "momentum", marker))
            yield
        self._shared |= self._moved & self._used

    def _find_originals(self, tree: Any) -> set[Tensor]:
        return {self._originals[x] for x in find_tensors(tree) if x in self._originals}

    def handle(self, call: Call) -> Any:
        if call.function is functional.batch_norm and call.args[1] is not None:
            statistics = self._find_originals(call.args[1:3])
            if statistics & self._shared or isinstance(call.kwargs["momentum"], _Cumulative):
                return _normalize(*call.args, **call.kwargs)
            (self._moved if call.kwargs["training"] else self._used).update(statistics)
            return call.run()
        result = call.run()
        if (
            call.name == "data.set"
            or call.list_written()
            or any(True for _ in find_tensors(result))
        ):
            self._used |= self._find_originals(call.list_tensors())
        return result
