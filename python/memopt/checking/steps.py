"""What both sides of a check report."""

from dataclasses import dataclass

from torch import Tensor

from memopt.errors import MemoptError

Tensors = dict[str, Tensor]


class UncheckedError(MemoptError):
    """The two sides cannot be compared. Its message says why, as a clause."""


@dataclass(frozen=True)
class Outcome:
    """Of one step, or of two if the first leaves state behind. Only the last one updates."""

    losses: list[float]
    # Of the last step. A parameter that the loss does not reach has none.
    gradients: Tensors
    # Buffers, and parameters that the forward pass changes, after the last step.
    state: Tensors
