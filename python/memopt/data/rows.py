"""Rows from which a batch is made when it is needed."""

import abc
from collections.abc import Callable, Iterator

import numpy as np

from memopt.runtime.library import Arrays

_PART_BYTES = 2**23


class Rows(abc.ABC):
    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def take(self, indices: np.ndarray, epoch: int = 0) -> Arrays:
        """The same for the same arguments, so that a resume sees what an unbroken run would."""

    @abc.abstractmethod
    def check(self, check_part: Callable[[Arrays], object]) -> None:
        """Has a fault found before the first step, if a row could have one."""

    def cut(self, batch_size: int) -> Iterator[Arrays]:
        """All rows in order, in parts of a few whole batches."""
        row_bytes = sum(each.nbytes for each in self.take(np.arange(1)).values())
        size = batch_size * max(_PART_BYTES // (batch_size * row_bytes), 1)
        for start in range(0, len(self), size):
            yield self.take(np.arange(start, min(start + size, len(self))))
