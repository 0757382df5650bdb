"""Reads a table's cells as the texts and lists that a task needs."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any, NoReturn

import pyarrow

from memopt.data.tables import Table, normalize_name
from memopt.errors import MemoptError
from memopt.log import quote

_PRINTED_PIECE = re.compile(
    r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|,\s*dtype=[^)]*+|[\w.+-]++\(?|\S""", re.DOTALL
)
# In other columns, a text that looks like a list is meant as text.
_LISTS = {"answers", "choices", "options", "contexts"}
_UNPARSABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def refuse(table: Table, row: int, reason: str) -> NoReturn:
    raise MemoptError(f"{table.describe(row)}: {reason}")


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def is_blank(cell: Any) -> bool:
    return is_missing(cell) or (isinstance(cell, str) and not cell.strip())


def list_filled(table: Table, column: str) -> list[Any]:
    return [cell for cell in table.columns[column] if not is_blank(cell)]


def _parse_printed(text: str) -> Any:
    """As Python or NumPy prints a value. NumPy has no commas, and names its types."""
    pieces = ["("]
    for piece in _PRINTED_PIECE.findall(text):
        if piece.startswith(",") and piece != ",":
            continue
        piece = "(" if piece.endswith("(") else {"nan": "None"}.get(piece, piece)
        if pieces[-1] not in {*"[({,:"} and piece not in {*"])},:"}:
            pieces.append(",")
        pieces.append(piece)
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval("".join(pieces[1:]))


def parse_nested(cell: Any) -> Any:
    """The list or object that a CSV's cell spells, or else the cell."""
    if isinstance(cell, str) and (text := cell.strip())[:1] + text[-1:] in ("[]", "{}"):
        for parse in (json.loads, _parse_printed):
            with suppress(*_UNPARSABLE):
                if isinstance(parsed := parse(text), list | dict):
                    return parsed
    return cell


def parse_words(cell: Any) -> list[Any]:
    """A list, or words with spaces between."""
    parsed = parse_nested(cell)
    return parsed if isinstance(parsed, list) else str(cell).split()


def read_lists(table: Table, column: str) -> list[list[Any]]:
    lists = [[] if is_missing(cell) else parse_words(cell) for cell in table.columns[column]]
    for row, items in enumerate(lists):
        if ... in items:
            refuse(table, row, f"'{column}' was cut short with ... when it was saved")
        if any(isinstance(each, list | dict) for each in items):
            refuse(table, row, f"'{column}' is not a list of words or numbers")
    return lists


def _spell_nested(cell: Any, is_answer: bool) -> Any:
    """Choices and passages, one on each line; or the first of SQuAD's answers."""
    if is_answer:
        texts = cell.get("text") if isinstance(cell, dict) else cell
        if not isinstance(texts, list) or not all(isinstance(each, str) for each in texts):
            return cell
        return next(iter(texts), "") if isinstance(cell, dict) or len(texts) < 2 else cell
    items = list(cell.values() if isinstance(cell, dict) else cell)
    if any(isinstance(each, list | dict) for each in items):
        return cell
    lines = (f"{key}: {each}" for key, each in cell.items()) if isinstance(cell, dict) else items
    return "\n".join(map(str, lines))


def read_texts(table: Table, column: str, are_targets: bool = False) -> list[str]:
    """A missing text is empty."""
    texts = []
    for row, cell in enumerate(table.columns[column]):
        if column == "tokens" and isinstance(cell, list):
            cell = " ".join(map(str, cell))
        if isinstance(nested := parse_nested(cell) if column in _LISTS else cell, list | dict):
            cell = _spell_nested(nested, are_targets)
        if isinstance(cell, dict):
            keys = quote(", ".join(f"{column}.{key}" for key in cell))
            refuse(table, row, f"'{column}' is not text, but an object; name one of {keys}")
        if isinstance(cell, pyarrow.Scalar):
            refuse(table, row, f"'{column}' is not text, but an image or a recording")
        if isinstance(cell, list | bytes):
            refuse(table, row, f"'{column}' is not text, but {quote(repr(cell), 60)}")
        texts.append("" if is_missing(cell) else str(cell))
        if not texts[-1].isascii() and re.search("[\ud800-\udfff]", texts[-1]):
            refuse(table, row, f"'{column}' has half of a character, such as a cut emoji")
    return texts


def _holds(cell: Any) -> bool:
    return str(cell).strip().lower() in {"1", "1.0", "true"}


def derive_columns(table: Table, names: list[str]) -> Table:
    """Adds what names such as `translation.de` and `toxic,obscene` stand for."""
    made: dict[str, list[Any]] = {}
    for name in set(names) - table.columns.keys():
        (outer, _, key), parts = name.partition("."), [n.strip("_") for n in name.split(",")]
        if outer in table.columns:
            objects = (parse_nested(cell) for cell in table.columns[outer])
            fields = (each if isinstance(each, dict) else {} for each in objects)
            found = [{normalize_name(k): v for k, v in each.items()}.get(key) for each in fields]
            made |= {name: found} if any(cell is not None for cell in found) else {}
        elif table.columns.keys() >= set(parts):
            rows = zip(*(table.columns[part] for part in parts), strict=True)
            made[name] = [list(compress(parts, map(_holds, row))) for row in rows]
    sources = {part.strip("_") for name in made for part in name.partition(".")[0].split(",")}
    kept = {n: column for n, column in table.columns.items() if n in names or n not in sources}
    return replace(table, columns=kept | made)


def join_texts(table: Table, columns: list[str]) -> list[str]:
    rows = zip(*(read_texts(table, name) for name in columns), strict=True)
    return ["\n".join(filter(str.strip, row)) for row in rows]
