"""Reads a file of examples into named columns. docs/tables.md lists the forms."""

import json
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from memopt.data import conll
from memopt.data.delimited import (
    check_names,
    is_header_of_several_columns,
    normalize_name,
    read_delimited,
)
from memopt.data.files import PACKINGS, File, TableError, open_file
from memopt.data.json_tables import number_rows, read_json
from memopt.data.sheets import read_sheet
from memopt.errors import MemoptError

__all__ = ["Table", "from_arrow", "normalize_name", "read_named", "read_table"]

_Contents = tuple[dict[str, list[Any]], list[str]]


@dataclass(frozen=True)
class Table:
    """At least one row, in columns of equal length whose names are normalised."""

    # Or what else messages call it.
    path: Path | str
    columns: dict[str, list[Any]]
    places: list[str]
    # What a column's class numbers stand for, where the file says.
    class_names: dict[str, list[str]] = field(default_factory=dict)

    def describe(self, row: int) -> str:
        """Where a row is, for a message: "train.csv, line 12"."""
        return f"{self.path}, {self.places[row]}"

    def select(self, rows: Sequence[int]) -> "Table":
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, places=[self.places[row] for row in rows])


def read_table(
    path: str | os.PathLike[str], expected: Collection[str] = (), encoding: str | None = None
) -> Table:
    """Reads a table, or raises a MemoptError that names the file, the cause and the place.

    `expected` holds normalised names that mark a line as the header. None is required.
    """
    return read_named(
        Path(path), lambda: _read(open_file(Path(path), encoding), frozenset(expected))
    )


def read_named(name: Path | str, read: Callable[[], Table]) -> Table:
    """Puts the name into any error."""
    try:
        table = read()
        if not table.places or not table.columns:
            raise TableError("has no rows")
    except TableError as error:
        where = f"{name}, {error.place}" if error.place else name
        raise MemoptError(f"{where}: {error}") from None
    except OSError as error:
        raise MemoptError(f"{name}: cannot be read: {error.strerror or error}") from None
    return table


def _read(file: File, expected: frozenset[str]) -> Table:
    if file.suffix == ".parquet":
        return _read_parquet(file)
    if file.suffix not in _READERS:
        raise TableError(
            f"has an unknown format; the name must end in {', '.join(_READERS)} or .parquet, "
            f"which {', '.join(PACKINGS)} may follow"
        )
    return Table(file.path, *_READERS[file.suffix](file, expected))


def _read_plain_text(file: File, expected: frozenset[str]) -> _Contents:
    text = file.read_text()
    # splitlines() would also break at form feeds and U+2028, which editors do not count.
    lines = {f"line {n}": line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    places, texts = list(lines), list(lines.values())
    # Excel gives its tab-separated files this suffix.
    if texts and is_header_of_several_columns(texts[0], expected):
        raise TableError(
            "is a table's header, but a .txt file is read as plain lines; "
            "rename it to .csv or .tsv",
            places[0],
        )
    return conll.read_conll(text) if conll.looks_tagged(text) else ({"text": texts}, places)


def _read_csv(file: File, expected: frozenset[str]) -> _Contents:
    text = file.read_text()
    has_header = is_header_of_several_columns(text.lstrip().partition("\n")[0], expected)
    if (
        file.suffix == ".tsv"
        and "\n\n" in text.strip()
        and not has_header
        and conll.looks_tagged(text)
    ):
        return conll.read_conll(text)
    return read_delimited(text, expected)


def _drop_nulls(cell: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others."""
    if isinstance(cell, dict):
        return {key: _drop_nulls(value) for key, value in cell.items() if value is not None}
    return list(map(_drop_nulls, cell)) if isinstance(cell, list) else cell


def _find_class_names(feature: Any) -> list[str] | None:
    """In a column's description by `datasets`: a ClassLabel, or a list of them."""
    if isinstance(feature, list) and feature:
        return _find_class_names(feature[0])
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "ClassLabel":
        return list(map(str, feature["names"]))
    return _find_class_names(feature.get("feature"))


def _is_embedded_file(kind: Any) -> bool:
    return bool(pyarrow.types.is_struct(kind) and "bytes" in kind.names)


def _list_cells(cells: Any) -> list[Any]:
    if hasattr(cells.type, "value_field") and _is_embedded_file(cells.type.value_type):
        return [_list_cells(cell.values) if cell.is_valid else None for cell in cells]
    if _is_embedded_file(cells.type):
        # Images and recordings stay where Arrow has them, which may be a mapped file.
        return [cell if cell.is_valid else None for cell in cells]
    found = cells.to_pylist()
    return list(map(_drop_nulls, found) if "struct" in str(cells.type) else found)


def from_arrow(name: Path | str, table: Any) -> Table:
    kept = [
        (key, _list_cells(cells))
        for key, cells in zip(table.column_names, table.columns, strict=True)
        if not re.fullmatch(r"__index_level_\d+__", key)  # pandas' unnamed index
    ]
    described = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    class_names = {
        normalize_name(key): names
        for key, feature in described.get("info", {}).get("features", {}).items()
        if (names := _find_class_names(feature))
    }
    check_names([key for key, _ in kept])
    columns = {normalize_name(key): cells for key, cells in kept}
    return Table(name, columns, number_rows(table.num_rows), class_names)


def _read_parquet(file: File) -> Table:
    try:
        return from_arrow(
            file.path, pyarrow.parquet.ParquetFile(pyarrow.BufferReader(file.data)).read()
        )
    except (pyarrow.ArrowException, ValueError, KeyError, TypeError, AttributeError) as error:
        raise TableError(f"is not valid Parquet: {error}") from None


_READERS: dict[str, Callable[[File, frozenset[str]], _Contents]] = {
    **dict.fromkeys((".csv", ".tsv"), _read_csv),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_sheet),
    **dict.fromkeys(
        (".conll", ".conllu", ".iob", ".iob2", ".bio"),
        lambda file, _: conll.read_conll(file.read_text()),
    ),
    ".txt": _read_plain_text,
}
