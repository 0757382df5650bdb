"""Watches each op of a step in PyTorch, to log it, deal its draws and shake its rounding."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from memopt.checking.draws import Dealer, Draw

_ATEN = torch.ops.aten
# About four units in the last place of fp32.
_SHAKE = 2.0**-21
# Two correct implementations of these differ in their last bits.
_INEXACT = frozenset(
    {"mm", "addmm", "bmm", "baddbmm", "convolution"}
    | {"sum", "mean", "var", "std", "linalg_vector_norm", "cumsum", "_softmax", "_log_softmax"}
    | {"exp", "log", "pow", "sin", "cos", "tanh", "erf", "rsqrt", "sigmoid", "gelu", "silu"}
)


def shake(values: Tensor, generator: torch.Generator, size: float) -> Tensor:
    """Adds a relative error of about `size`. Whole numbers stay, as counts and masks are exact."""
    if not values.is_floating_point():
        return values
    error = torch.randn(values.shape, generator=generator, dtype=values.dtype)
    return values * error.mul_(size).masked_fill_(values == values.round(), 0).add_(1)


class Shaker:
    """Errors like those of rounding. Seeds 2n and 2n + 1 give opposite ones, so that one of the
    two crosses any kink that is near."""

    def __init__(self, seed: int):
        self._generator = torch.Generator().manual_seed(seed // 2)
        self._size = -_SHAKE if seed % 2 else _SHAKE

    def __call__(self, values: Tensor) -> Tensor:
        return shake(values, self._generator, self._size)


def take_top(
    values: Tensor, count: int, dim: int = -1, largest: bool = True, *_: Any
) -> tuple[Tensor, ...]:
    """PyTorch leaves open which of equal values `topk` takes, and ONNX takes the first."""
    ordered = values.sort(stable=True, dim=dim, descending=largest)
    return tuple(each.narrow(dim, 0, count).contiguous() for each in ordered)


def _keep_in_fp32_on_host(named: Mapping[str, Any]) -> dict[str, Any]:
    changed = dict(named)
    if named.get("dtype") in (torch.float16, torch.bfloat16):
        changed["dtype"] = torch.float32
    if named.get("device") is not None:
        changed["device"] = torch.device("cpu")
    return changed


def is_draw(op: Any, result: Any) -> bool:
    # Attention and recurrences have the tag too, for a dropout that is an op of its own on a CPU.
    return torch.Tag.nondeterministic_seeded in op.tags and isinstance(result, Tensor)


class Watcher(TorchDispatchMode):
    """Appends to `draws`, or gives the values that are there already."""

    def __init__(self, draws: list[Draw], shaker: Shaker | None = None):
        super().__init__()
        self._dealer, self._shaker = Dealer(draws), shaker
        # Of the ops, with their shapes and constants but not the values of their tensors.
        self.log = hashlib.sha256()

    def _write_log(self, op: Any, args: Sequence[Any], named: Mapping[str, Any]) -> None:
        described = [
            each.shape if isinstance(each, Tensor) else each
            for each in tree_leaves((args, named))
            if isinstance(each, Tensor | int | float | str)
        ]
        if op is _ATEN.lift_fresh.default:
            described.append(args[0].tolist())
        self.log.update(f"{op}{described}".encode())

    def __torch_dispatch__(
        self,
        op: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        named, name = _keep_in_fp32_on_host(kwargs or {}), op.overloadpacket.__name__
        self._write_log(op, args, named)
        result = (take_top if op is _ATEN.topk.default else op)(*args, **named)
        if is_draw(op, result):
            self._dealer.deal(name, args, named, result)
        elif self._shaker and name in _INEXACT and isinstance(result, Tensor):
            result.copy_(self._shaker(result))
        return result
