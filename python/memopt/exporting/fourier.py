"""Fourier transforms, as products with matrices of cosines and sines."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memopt.exporting.refusals import RefusalError

# The time is quadratic in the length. Up to this one, tensor cores make up for that.
_MOST_POINTS = 4096


def _transform_axis(
    real: Tensor, imaginary: Tensor | None, axis: int, sign: int
) -> tuple[Tensor, Tensor]:
    count = real.shape[axis]
    if count > _MOST_POINTS:
        raise RefusalError(
            f"its Fourier transform has {count} points, and memopt takes {_MOST_POINTS}",
            "transform shorter pieces",
        )
    places = torch.arange(count, device=real.device)
    # Whole turns go first, since a large angle would lose its digits.
    angles = (places[:, None] * places % count).to(real.dtype) * (sign * 2 * math.pi) / count
    cosines, sines, real = angles.cos(), angles.sin(), real.movedim(axis, -1)
    parts = real @ cosines, real @ sines
    if imaginary is not None:
        imaginary = imaginary.movedim(axis, -1)
        parts = parts[0] - imaginary @ sines, parts[1] + imaginary @ cosines
    return parts[0].movedim(-1, axis), parts[1].movedim(-1, axis)


def _transform(
    sign: int, input: Tensor, s: Any = None, dim: Sequence[int] | None = None, norm: Any = None
) -> Any:
    if s is not None or not (input.is_floating_point() or input.is_complex()):
        return NotImplemented
    real, imaginary = (input.real, input.imag) if input.is_complex() else (input, None)
    axes = range(input.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    for axis in axes:
        real, imaginary = _transform_axis(real, imaginary, axis, sign)
    if imaginary is None:
        return NotImplemented
    power = 0.5 if norm == "ortho" else int((norm == "forward") == (sign < 0))
    count = math.prod(input.shape[axis] for axis in axes)
    return torch.complex(*(each / count**power if power else each for each in (real, imaginary)))


def _transform_one(sign: int, input: Tensor, n: Any = None, dim: int = -1, norm: Any = None) -> Any:
    return _transform(sign, input, n, [dim], norm)


def _transform_two(
    sign: int, input: Tensor, s: Any = None, dim: Sequence[int] = (-2, -1), norm: Any = None
) -> Any:
    return _transform(sign, input, s, dim, norm)


_BY_SUFFIX: dict[str, Callable[..., Any]] = {
    "": _transform_one,
    "2": _transform_two,
    "n": _transform,
}
REPLACEMENTS: dict[str, Callable[..., Any]] = {
    f"fft_{name}{suffix}": partial(function, sign)
    for name, sign in (("fft", -1), ("ifft", 1))
    for suffix, function in _BY_SUFFIX.items()
}
