"""Reads a file of examples into named columns. docs/tables.md lists the forms."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from memopt.data.delimited import (
    TableError,
    check_names,
    is_header_of_several_columns,
    normalize_name,
    read_delimited,
)
from memopt.errors import MemoptError

__all__ = ["Table", "normalize_name", "read_table"]

_Contents = tuple[dict[str, list[Any]], list[str]]
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


@dataclass(frozen=True)
class Table:
    """At least one row, in columns of equal length whose names are normalised."""

    path: Path
    columns: dict[str, list[Any]]
    places: list[str]

    def describe(self, row: int) -> str:
        """Where a row is, for a message: "train.csv, line 12"."""
        return f"{self.path}, {self.places[row]}"


def read_table(path: str | os.PathLike[str], expected: Collection[str] = ()) -> Table:
    """Reads a table, or raises a MemoptError that names the file, the cause and the place.

    `expected` holds normalised names that mark a line as the header. None is required.
    """
    path = Path(path)
    try:
        columns, places = _choose_reader(path)(path, frozenset(expected))
        if not places or not columns:
            raise TableError("has no rows")
    except TableError as error:
        where = f"{path}, {error.place}" if error.place else path
        raise MemoptError(f"{where}: {error}") from None
    except OSError as error:
        raise MemoptError(f"{path}: cannot be read: {error.strerror or error}") from None
    return Table(path, columns, places)


def _choose_reader(path: Path) -> Callable[[Path, frozenset[str]], _Contents]:
    suffix = path.suffix.lower()
    if path.is_dir():
        raise TableError("is a folder; name a file in it")
    if not path.exists():
        raise TableError("no such file")
    if suffix in _SPREADSHEET_SUFFIXES:
        raise TableError("is a spreadsheet; save it as CSV UTF-8")
    if suffix not in _READERS:
        raise TableError(f"has an unknown format; the name must end in {', '.join(_READERS)}")
    return _READERS[suffix]


def _read_text(path: Path) -> str:
    """The file's text, with every line ending as LF."""
    data = path.read_bytes()
    if not data.strip(b"\xef\xbb\xbf\xff\xfe"):  # A byte-order mark alone counts as empty.
        raise TableError("is empty")
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text: str = decoded.unicode_markup or ""
    encoding = decoded.original_encoding or ""
    if "\0" in text:
        raise TableError(
            "has a zero byte, as binary files and UTF-16 without a byte-order mark do; "
            "save it as UTF-8 text",
            _line_at(text, text.index("\0")),
        )
    if decoded.contains_replacement_characters or not encoding.startswith("utf"):
        as_utf8 = data.decode(errors="replace")
        invalid = as_utf8.count("\ufffd")
        valid = len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) - invalid
        # Reading damaged UTF-8 as Windows-1252 would garble all of its sound characters.
        if valid >= invalid or encoding != "windows-1252" or "\ufffd" in text:
            raise TableError(
                "has bytes that are not UTF-8, and the file is not Windows-1252 either; "
                "save it as UTF-8",
                _line_at(as_utf8, as_utf8.find("\ufffd")),
            )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _line_at(text: str, offset: int) -> str:
    number = text.count("\n", 0, offset) + 1
    return f"line {number}"


def _number_rows(count: int) -> list[str]:
    return [f"row {number}" for number in range(1, count + 1)]


def _read_csv(path: Path, expected: frozenset[str]) -> _Contents:
    return read_delimited(_read_text(path), expected)


def _read_plain_text(path: Path, expected: frozenset[str]) -> _Contents:
    # splitlines() would also break at form feeds and U+2028, which editors do not count.
    lines = {n: line for n, line in enumerate(_read_text(path).split("\n"), 1) if line.strip()}
    places = [f"line {number}" for number in lines]
    texts = list(lines.values())
    # Excel gives its tab-separated files this suffix.
    if texts and is_header_of_several_columns(texts[0], expected):
        raise TableError(
            "is a table's header, but a .txt file is read as plain lines; "
            "rename it to .csv or .tsv",
            places[0],
        )
    return {"text": texts}, places


def _read_parquet(path: Path, expected: frozenset[str]) -> _Contents:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read()
        kept = [
            (name, column.to_pylist())
            for name, column in zip(table.column_names, table.columns, strict=True)
            if not re.fullmatch(r"__index_level_\d+__", name)  # pandas' unnamed index
        ]
    except (pyarrow.ArrowException, ValueError) as error:
        raise TableError(f"is not valid Parquet: {error}") from None
    check_names([name for name, _ in kept])
    return {normalize_name(name): cells for name, cells in kept}, _number_rows(table.num_rows)


class _ObjectWithRepeatedKey(dict[str, Any]):
    """Keeps the fault until the object's row is known; json alone would drop a value."""

    repeated_key: str


def _make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        members = _ObjectWithRepeatedKey(members)
        members.repeated_key = Counter(key for key, _ in pairs).most_common(1)[0][0]
    return members


def _check_keys(members: dict[str, Any], place: str = "") -> None:
    if isinstance(members, _ObjectWithRepeatedKey):
        raise TableError(f"has the key {members.repeated_key!r} twice; rename one", place)


def _parse_json_values(text: str, one_per_line: bool) -> Iterator[tuple[Any, str]]:
    """Each top-level value, and the line on which it starts."""
    decoder = json.JSONDecoder(object_pairs_hook=_make_object)
    # Joining files leaves byte-order marks between values.
    value_start = re.compile(r"[^\s\ufeff]")
    line, start, end = 1, 0, 0
    while match := value_start.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"invalid JSON: {error.msg.removesuffix(' at')}"
            # The parser notices that a line was cut short only on a later one.
            if error.lineno > line and (one_per_line or end > 0):
                raise TableError(f"{cause} on line {error.lineno}", f"line {line}") from None
            raise TableError(f"{cause} at column {error.colno}", f"line {error.lineno}") from None
        except (RecursionError, ValueError) as error:
            raise TableError(f"invalid JSON: {error}", f"line {line}") from None
        yield value, f"line {line}"


def _read_json(path: Path, expected: frozenset[str]) -> _Contents:
    one_per_line = path.suffix.lower() != ".json"
    parsed = list(_parse_json_values(_read_text(path), one_per_line))
    values, places = [value for value, _ in parsed], [place for _, place in parsed]
    if len(values) == 1 and isinstance(values[0], list):
        return _gather_columns(values[0], _number_rows(len(values[0])))
    if len(values) == 1 and isinstance(values[0], dict) and not one_per_line:
        return _read_json_object(values[0], places[0], expected)
    return _gather_columns(values, places)


def _read_json_object(members: dict[str, Any], place: str, expected: frozenset[str]) -> _Contents:
    """A file's only object is a set of columns, a wrapper around the rows, or itself a row."""
    _check_keys(members)
    if _is_pandas_columns(members):
        members = {name: list(cells.values()) for name, cells in members.items()}
    lists = {name: value for name, value in members.items() if isinstance(value, list)}
    # A recognised name, such as "messages", holds a cell rather than the rows.
    row_lists = {
        name: rows
        for name, rows in lists.items()
        if rows and isinstance(rows[0], dict) and normalize_name(name) not in expected
    }
    only_lists = len(lists) == len(members)
    could_be_columns = only_lists and len({len(cells) for cells in lists.values()}) == 1
    if could_be_columns and _has_expected_key(members, expected):
        if any(_has_expected_key(rows[0], expected) for rows in row_lists.values()):
            raise TableError(
                f"could be columns, or rows under {next(iter(row_lists))!r}; "
                "save it as a list of objects"
            )
        if len(lists) == 1 and any(isinstance(cell, dict) for cell in next(iter(lists.values()))):
            return _gather_columns([members], [place])
    elif len(row_lists) > 1:
        raise TableError(f"has several lists of rows ({', '.join(row_lists)}); give each a file")
    elif row_lists:
        (rows,) = row_lists.values()
        return _gather_columns(rows, _number_rows(len(rows)))
    if not only_lists or not members:
        if not _has_expected_key(members, expected) and any(
            isinstance(value, list | dict) for value in members.values()
        ):
            raise TableError("has no list of rows at its top level; save it as a list of objects")
        return _gather_columns([members], [place])
    if not could_be_columns:
        lengths = ", ".join(f"{name} has {len(cells)}" for name, cells in lists.items())
        raise TableError(f"has columns of different lengths: {lengths}")
    check_names(list(lists))
    columns = {normalize_name(name): cells for name, cells in lists.items()}
    return columns, _number_rows(len(next(iter(lists.values()))))


def _has_expected_key(members: dict[str, Any], expected: frozenset[str]) -> bool:
    return any(normalize_name(key) in expected for key in members)


def _is_pandas_columns(members: dict[str, Any]) -> bool:
    """By default, to_json writes each column as an object keyed by row number."""
    first = next(iter(members.values()), None)
    return (
        isinstance(first, dict)
        and all(key.isdigit() for key in first)
        and all(type(cells) is dict and list(cells) == list(first) for cells in members.values())
    )


def _gather_columns(rows: list[Any], places: list[str]) -> _Contents:
    columns: dict[str, list[Any]] = {}
    columns_by_keys: dict[tuple[str, ...], list[list[Any]]] = {}
    for index, (row, place) in enumerate(zip(rows, places, strict=True)):
        if not isinstance(row, dict):
            raise TableError('is not an object such as {"text": ...}', place)
        _check_keys(row, place)
        keys = tuple(row)
        if keys not in columns_by_keys:
            check_names(keys, place)
            names = [normalize_name(key) for key in keys]
            columns.update({name: [None] * len(rows) for name in names if name not in columns})
            columns_by_keys[keys] = [columns[name] for name in names]
        for column, cell in zip(columns_by_keys[keys], row.values(), strict=True):
            column[index] = cell
    return columns, places


_READERS = {
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
    ".txt": _read_plain_text,
}
