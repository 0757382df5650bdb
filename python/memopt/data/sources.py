"""Makes a table of whatever holds the rows: a file, a data set on the Hub, or an object."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas
import torch

from memopt.data import tables
from memopt.data.delimited import check_names
from memopt.data.json_tables import gather_columns, number_rows
from memopt.data.tables import Table
from memopt.errors import MemoptError, attempt
from memopt.log import say

_ON_THE_HUB = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[^@/]+))?(@(?P<split>[^/]+))?")
_HELD_OUT = ("validation", "dev", "test")


def is_on_the_hub(source: Any) -> bool:
    """A path that is mistyped must not be sent there."""
    match = _ON_THE_HUB.fullmatch(source) if isinstance(source, str) else None
    path = Path(match["name"] if match else "")
    return bool(match) and not path.parent.exists() and not path.suffix[1:2].isalpha()


def name_for_later(source: Any) -> str | None:
    """What a resume can open again, from any working folder."""
    if not isinstance(source, str | os.PathLike):
        return None
    return str(source) if is_on_the_hub(source) else os.path.abspath(source)  # noqa: PTH100


def _download(source: str) -> Any:
    match = _ON_THE_HUB.fullmatch(source)
    assert match is not None
    with attempt(f"load '{source}', which is no file, as a data set of the Hub"):
        return datasets.load_dataset(match["name"], match["config"], split=match["split"])


def _choose_split(splits: Any, name: str, is_held_out: bool) -> Any:
    for split in _HELD_OUT if is_held_out else ("train",):
        if split in splits:
            say(f"{name}: taking the split '{split}'")
            return splits[split]
    raise MemoptError(f"{name} has the splits {', '.join(splits)}; name one, as in NAME@SPLIT")


def _make_plain(cell: Any) -> Any:
    if cell is pandas.NA or cell is pandas.NaT:
        return None
    if isinstance(cell, np.ndarray | np.generic | torch.Tensor):
        cell = cell.tolist()
    if isinstance(cell, Mapping):
        return {str(key): _make_plain(each) for key, each in cell.items()}
    return list(map(_make_plain, cell)) if isinstance(cell, list | tuple) else cell


def _convert(rows: Any, name: str) -> Table:
    if isinstance(rows, datasets.Dataset) and rows.format["type"] == "custom":
        # Its transform is applied only as rows are read.
        rows = list(rows)
    if isinstance(rows, datasets.Dataset):
        # It may be a selection of the rows that it stores.
        table = rows.with_format("arrow")[:]
        return tables.from_arrow(
            name, table.replace_schema_metadata(rows.features.arrow_schema.metadata)
        )
    if isinstance(rows, pandas.DataFrame):
        check_names(list(map(str, rows.columns)))
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    if not isinstance(rows, list | tuple):
        raise TypeError(
            "a model's name takes a file, a Dataset, a DataFrame or a list of dicts, and a module"
            f" takes tensors; this is a {type(rows).__name__}"
        )
    return Table(name, *gather_columns(_make_plain(rows), number_rows(len(rows))))


def open_table(
    source: Any, expected: Collection[str], encoding: str | None, is_held_out: bool
) -> Table:
    name = "eval_data" if is_held_out else "data"
    if is_on_the_hub(source):
        name, source = source, _download(source)
    elif isinstance(source, str | os.PathLike):
        return tables.read_table(source, expected, encoding)
    if isinstance(source, datasets.DatasetDict):
        source = _choose_split(source, name, is_held_out)
    return tables.read_named(name, lambda: _convert(source, name))
