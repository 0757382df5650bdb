"""A module's rows: a tensor for each of its arguments, or an item for each row."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import datasets
import numpy as np
import torch

from memopt.data.rows import Rows
from memopt.errors import MemoptError
from memopt.runtime.library import Arrays


def to_array(tensor: Any, name: str) -> np.ndarray:
    if isinstance(tensor, torch.Tensor):
        tensor = tensor.detach().cpu()
        # NumPy has no bf16.
        tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    try:
        array: np.ndarray = np.asarray(tensor)
    except ValueError as error:
        raise MemoptError(f"a module needs numbers of one shape as '{name}': {error}") from error
    if array.dtype.kind not in "biuf":
        raise MemoptError(f"a module needs numbers as '{name}', and it holds {array.dtype}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def require_names(batch: Any, what: str = "a batch") -> list[str]:
    """Those of the arguments that are given."""
    if not isinstance(batch, Mapping):
        kind = type(batch).__name__
        raise TypeError(f"{what} is a dict of the module's arguments by name, not a {kind}")
    return [name for name, each in batch.items() if each is not None]


def _to_tensor(values: Any, name: str) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values
    array = to_array(values, name)
    # PyTorch takes Python's floats for fp32.
    return torch.as_tensor(array if isinstance(values, np.ndarray) else values)


def to_tensors(batch: Any) -> dict[str, torch.Tensor]:
    return {name: _to_tensor(batch[name], name) for name in require_names(batch)}


class TensorRows(Rows):
    def __init__(self, data: Any) -> None:
        is_streamed = isinstance(data, torch.utils.data.IterableDataset)
        if is_streamed or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
            raise TypeError(
                "a module takes a dict of tensors, or a data set with a length and an item for each"
                f" row; this is a {type(data).__name__}"
            )
        if isinstance(data, datasets.DatasetDict):
            raise TypeError(f"give one of the splits {', '.join(data)}, as in data['train']")
        if isinstance(data, Mapping):
            data = to_tensors(data)
        self._data = data.to_dict("records") if hasattr(data, "iloc") else data
        columns = data if isinstance(data, Mapping) else {"": data}
        counts = {name: len(each) for name, each in columns.items() if getattr(each, "ndim", 1)}
        if len(set(counts.values())) > 1:
            listed = " and ".join(f"{count} rows of '{name}'" for name, count in counts.items())
            raise MemoptError(f"the data has {listed}")
        self._count = max(counts.values(), default=0)
        if not self._count:
            raise MemoptError("the data has no rows")

    def __len__(self) -> int:
        return self._count

    def take_tensors(self, indices: np.ndarray) -> dict[str, torch.Tensor]:
        if isinstance(self._data, Mapping):
            return {name: x[indices] if x.ndim else x for name, x in self._data.items()}
        items = [self._data[index] for index in indices.tolist()]
        tensors = {}
        for name in require_names(items[0], "a row"):
            try:
                tensors[name] = torch.stack([torch.as_tensor(item[name]) for item in items])
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                cause = f"a module needs numbers of one shape as '{name}' in every row"
                raise MemoptError(f"{cause}: {error}") from error
        return tensors

    def take(self, indices: np.ndarray, epoch: int = 0) -> Arrays:
        return {name: to_array(each, name) for name, each in self.take_tensors(indices).items()}

    def check(self, check_part: Callable[[Arrays], object]) -> None:
        start = 0
        for part in self.cut(1):
            try:
                check_part(part)
            except MemoptError as error:
                # The runtime counts from the start of the part.
                if row := re.search(r"row (\d+) of", str(error)):
                    error.args = (str(error).replace(row[0], f"row {start + int(row[1])} of"),)
                raise
            start += max(len(each) for each in part.values() if each.ndim)

    def hash_all(self) -> str:
        digest = hashlib.sha256()
        for part in self.cut(1):
            for _, each in sorted(part.items()):
                digest.update(np.asarray(each, order="C"))
        return digest.hexdigest()
