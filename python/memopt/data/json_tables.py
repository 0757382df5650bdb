"""Finds the rows of JSON and JSON Lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from memopt.data.delimited import check_names, normalize_name
from memopt.data.files import File, TableError
from memopt.log import quote

_Contents = tuple[dict[str, list[Any]], list[str]]


def number_rows(count: int) -> list[str]:
    return [f"row {number}" for number in range(1, count + 1)]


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
            near = text[error.pos - min(error.colno - 1, 20) : error.pos + 20].partition("\n")[0]
            cause += f" at column {error.colno}, near: {quote(near)}"
            raise TableError(cause, f"line {error.lineno}") from None
        except (RecursionError, ValueError) as error:
            raise TableError(f"invalid JSON: {error}", f"line {line}") from None
        yield value, f"line {line}"


def _is_chat(value: Any) -> bool:
    """Whether it is a bare list of messages, with no object around it."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(each, dict) and "role" in each for each in value)
        and any("content" in each for each in value)
    )


def read_json(file: File, expected: frozenset[str]) -> _Contents:
    one_per_line = file.suffix != ".json"
    parsed = list(_parse_json_values(file.read_text(), one_per_line))
    values, places = [value for value, _ in parsed], [place for _, place in parsed]
    if values and all(map(_is_chat, values)):
        return {"messages": values}, places
    if len(values) == 1 and isinstance(values[0], list):
        if values[0] and all(map(_is_chat, values[0])):
            return {"messages": values[0]}, number_rows(len(values[0]))
        return gather_columns(values[0], number_rows(len(values[0])))
    if len(values) == 1 and isinstance(values[0], dict) and not one_per_line:
        return _read_json_object(values[0], places[0], expected)
    return gather_columns(values, places)


def _read_json_object(members: dict[str, Any], place: str, expected: frozenset[str]) -> _Contents:
    """A file's only object is a set of columns, a wrapper around the rows, or itself a row."""
    _check_keys(members)
    if _is_pandas_split(members):
        rows = [dict(zip(members["columns"], row, strict=True)) for row in members["data"]]
        check_names(members["columns"])
        return gather_columns(rows, number_rows(len(rows)))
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
            return gather_columns([members], [place])
    elif len(row_lists) > 1:
        raise TableError(f"has several lists of rows ({', '.join(row_lists)}); give each a file")
    elif row_lists:
        (rows,) = row_lists.values()
        return gather_columns(rows, number_rows(len(rows)))
    if not only_lists or not members:
        if not _has_expected_key(members, expected) and any(
            isinstance(value, list | dict) for value in members.values()
        ):
            raise TableError("has no list of rows at its top level; save it as a list of objects")
        return gather_columns([members], [place])
    if not could_be_columns:
        lengths = ", ".join(f"{name} has {len(cells)}" for name, cells in lists.items())
        raise TableError(f"has columns of different lengths: {lengths}")
    check_names(list(lists))
    columns = {normalize_name(name): cells for name, cells in lists.items()}
    return columns, number_rows(len(next(iter(lists.values()))))


def _has_expected_key(members: dict[str, Any], expected: frozenset[str]) -> bool:
    return any(normalize_name(key) in expected for key in members)


def _is_pandas_split(members: dict[str, Any]) -> bool:
    names, rows = members.get("columns"), members.get("data")
    return (
        isinstance(names, list)
        and isinstance(rows, list)
        and all(isinstance(name, str) for name in names)
        and all(isinstance(row, list) and len(row) == len(names) for row in rows)
    )


def _is_pandas_columns(members: dict[str, Any]) -> bool:
    """By default, to_json writes each column as an object keyed by row number."""
    first = next(iter(members.values()), None)
    return (
        isinstance(first, dict)
        and all(key.isdigit() for key in first)
        and all(type(cells) is dict and list(cells) == list(first) for cells in members.values())
    )


def gather_columns(rows: list[Any], places: list[str]) -> _Contents:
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
