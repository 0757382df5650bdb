"""Reads a table's cells as the texts, lists, classes and messages that a task needs."""

import json
import math
import re
from typing import Any, NoReturn

from memopt.data.tables import Table
from memopt.errors import MemoptError


def refuse(table: Table, row: int, reason: str) -> NoReturn:
    raise MemoptError(f"{table.describe(row)}: {reason}")


def read_texts(table: Table, column: str) -> list[str]:
    for row, cell in enumerate(table.columns[column]):
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            refuse(table, row, f"'{column}' is missing")
        if not isinstance(cell, str | int | float):
            refuse(table, row, f"'{column}' is not text")
    return [str(cell) for cell in table.columns[column]]


def join_texts(table: Table, columns: list[str]) -> list[str]:
    return ["\n".join(row) for row in zip(*(read_texts(table, c) for c in columns), strict=True)]


def _parse_list(cell: Any) -> Any:
    """A CSV holds a list as JSON, or as words with spaces between."""
    if not isinstance(cell, str):
        return cell
    try:
        parsed = json.loads(cell)
    except ValueError:
        return cell.split()
    return parsed if isinstance(parsed, list) else cell.split()


def read_lists(table: Table, column: str) -> list[list[Any]]:
    lists = [_parse_list(cell) for cell in table.columns[column]]
    for row, cell in enumerate(lists):
        if not isinstance(cell, list):
            refuse(table, row, f"'{column}' is not a list")
    return lists


def read_classes(table: Table, column: str, per_word: bool) -> list[list[str]]:
    """Each row's class names, of which there is one unless each word has its own."""
    cells = (
        read_lists(table, column) if per_word else [[text] for text in read_texts(table, column)]
    )
    names = [[str(name).strip() for name in cell] for cell in cells]
    for row, cell in enumerate(names):
        if "" in cell:
            refuse(table, row, f"'{column}' is empty")
    return names


def sort_classes(names: set[str]) -> list[str]:
    """Numbers sort as numbers, so that classes 0 to n keep their indices."""
    are_numbers = all(re.fullmatch(r"-?\d+", name) for name in names)
    return sorted(names, key=int) if are_numbers else sorted(names)


def read_conversations(table: Table, column: str) -> list[list[dict[str, Any]]]:
    conversations = read_lists(table, column)
    for row, messages in enumerate(conversations):
        if not all(
            isinstance(each, dict) and {"role", "content"} <= set(each) for each in messages
        ):
            refuse(table, row, f"each item of '{column}' needs a role and a content")
        if not any(each["role"] == "assistant" for each in messages[1:]):
            refuse(table, row, "no assistant answers, so there is nothing to learn")
    return conversations
