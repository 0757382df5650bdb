"""Reads a table's cells as the texts and lists that a task needs."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any, NoReturn

from memopt.data.tables import Table
from memopt.errors import MemoptError

_PRINTED_PIECE = re.compile(
    r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|,\s*dtype=[^)]*+|[\w.+-]++\(?|\S""", re.DOTALL
)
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


def read_texts(table: Table, column: str) -> list[str]:
    """A missing text is empty."""
    texts = []
    for row, cell in enumerate(table.columns[column]):
        if column == "tokens" and isinstance(cell, list):
            cell = " ".join(map(str, cell))
        if isinstance(cell, list | dict | bytes):
            refuse(table, row, f"'{column}' is not text")
        texts.append("" if is_missing(cell) else str(cell))
        if not texts[-1].isascii() and re.search("[\ud800-\udfff]", texts[-1]):
            refuse(table, row, f"'{column}' has half of a character, such as a cut emoji")
    return texts


def join_texts(table: Table, columns: list[str]) -> list[str]:
    rows = zip(*(read_texts(table, name) for name in columns), strict=True)
    return ["\n".join(filter(str.strip, row)) for row in rows]
