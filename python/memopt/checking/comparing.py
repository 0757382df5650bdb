"""Finds where two outcomes differ by more than rounding explains."""

import math
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from memopt.checking.steps import Outcome, Tensors

TOLERANCE = 1e-4
# A difference may also be this many times what rounding errors do to PyTorch's own result.
_NOISE_FACTOR = 4
# Beside the largest gradient, one this small on both sides is the rounding error of a zero.
_NEGLIGIBLE = 1e-6
# A loss near zero is a difference of logits, and has their rounding error: this, at a logit of 32.
_LOSS_ROUNDING = 2.0**-18


class Kind(Enum):
    LOSS = "loss"
    GRADIENT = "gradient"
    STATE = "state"


def _measure(values: Tensor) -> float:
    size = torch.linalg.vector_norm(values).item()
    # The squares may leave the range of fp32.
    return float(size if 1e-15 < size < 1e15 else torch.linalg.vector_norm(values.double()).item())


def _measure_distance(one: Tensor, other: Tensor) -> float:
    if one.shape != other.shape:
        return math.inf
    difference = one.float() - other.float()
    if math.isfinite(distance := _measure(difference)):
        return distance
    # A buffer may hold infinities, or a NaN for "not yet".
    return _measure(difference.masked_fill((one == other) | (one.isnan() & other.isnan()), 0))


@dataclass(frozen=True)
class Difference:
    kind: Kind
    # For a loss, the number of its step.
    name: str
    ours: Tensor
    theirs: Tensor
    distance: float
    size: float

    def is_explained_by(self, shaken: Outcome) -> bool:
        """Whether PyTorch's result moves as far when its own rounding errors change."""
        again = _tabulate(shaken).get((self.kind, self.name), self.theirs)
        noise = _measure_distance(again, self.theirs)
        allowed = TOLERANCE * self.size + _NOISE_FACTOR * noise
        return math.isfinite(noise) and self.distance <= allowed


def _tabulate(outcome: Outcome) -> dict[tuple[Kind, str], Tensor]:
    return (
        {(Kind.LOSS, str(n)): torch.tensor(loss) for n, loss in enumerate(outcome.losses, 1)}
        | {(Kind.GRADIENT, name): values for name, values in outcome.gradients.items()}
        | {(Kind.STATE, name): values for name, values in outcome.state.items()}
    )


def list_differences(ours: Outcome, theirs: Outcome, start: Tensors) -> list[Difference]:
    """Losses first, then gradients and state in the order of `start`."""
    our_table, their_table = _tabulate(ours), _tabulate(theirs)
    keys = [key for key in their_table if key[0] == Kind.LOSS]
    keys += [(kind, name) for kind in (Kind.GRADIENT, Kind.STATE) for name in start]
    negligible = _NEGLIGIBLE * max(map(_measure, theirs.gradients.values()), default=0)
    differences = []
    for key in (key for key in keys if key in our_table or key in their_table):
        kind, name = key
        absent = torch.zeros(()).expand(start[name].shape) if kind == Kind.GRADIENT else None
        absent = start[name] if kind == Kind.STATE else absent
        one, other = our_table.get(key, absent), their_table.get(key, absent)
        assert one is not None and other is not None
        distance = _measure_distance(one, other)
        size = _measure(other.float().nan_to_num(0, 0, 0) if kind == Kind.STATE else other)
        is_noise = kind == Kind.GRADIENT and key in their_table and distance + size <= negligible
        is_noise |= kind == Kind.LOSS and distance <= _LOSS_ROUNDING
        if not distance <= TOLERANCE * size and not is_noise:
            differences.append(Difference(kind, name, one, other, distance, size))
    return differences
