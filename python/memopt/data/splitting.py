"""Holds a share of the rows out for evaluation."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from memopt.data.rows import Rows
from memopt.data.tables import Table
from memopt.errors import MemoptError
from memopt.log import count, quote, say
from memopt.options import Options
from memopt.runtime.library import Arrays

_MOST_NAMED = 3


def _choose(rows: int, name_row: Callable[[int], str], options: Options) -> list[np.ndarray]:
    """Those of `Dataset.train_test_split` with the same seed, but in the order of the data."""
    share = options["eval_split"]
    if (held := math.ceil(share * rows)) >= rows:
        raise MemoptError(f"--eval-split={share} leaves none of {count(rows, 'row')} to train on")
    order = np.random.default_rng(options["seed"]).permutation(rows)
    parts = [np.sort(order[held:]), np.sort(order[:held])]
    named = ", ".join(map(name_row, parts[1][:_MOST_NAMED]))
    rest = f" and {held - _MOST_NAMED} more" * (held > _MOST_NAMED)
    say(f"holding out {held} of {count(rows, 'row')} for evaluation: {quote(named)}{rest}")
    return parts


def split_tables(tables: list[Table], options: Options) -> list[Table]:
    """Before they are encoded, so that all rows of one chat fall on the same side."""
    if "eval_split" not in options:
        return tables
    places = tables[0].places
    parts = _choose(len(places), places.__getitem__, options)
    return [tables[0].select(part.tolist()) for part in parts]


@dataclass(frozen=True)
class _Part(Rows):
    whole: Rows
    chosen: np.ndarray
    # One part checks for both, so that a fault has its row's number in the data.
    checks: bool

    def __len__(self) -> int:
        return len(self.chosen)

    def take(self, indices: np.ndarray, epoch: int = 0) -> Arrays:
        return self.whole.take(self.chosen[indices], epoch)

    def check(self, check_part: Callable[[Arrays], object]) -> None:
        if self.checks:
            self.whole.check(check_part)


def split_rows(sets: list[Rows], options: Options) -> list[Rows]:
    if "eval_split" not in options:
        return sets
    parts = _choose(len(sets[0]), lambda row: f"row {row}", options)
    return [_Part(sets[0], chosen, not place) for place, chosen in enumerate(parts)]
