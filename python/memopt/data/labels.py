"""Reads labels as classes or scores, however they are spelled."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from typing import Any, NoReturn

from memopt.data import cells, columns
from memopt.data.tables import Table
from memopt.data.tasks import Task
from memopt.errors import MemoptError
from memopt.log import quote

IGNORED = -100
# In 1,234 the comma may or may not be a decimal one.
_NUMBER = re.compile(
    r"[-+]?(?![1-9]\d{0,2},\d{3}$)(\d{1,40}([.,]\d{0,40})?|\.\d{1,40})(e[-+]?\d\d?)?"
)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_NO_VALUE = {"", "nan", "#n/a", "<na>", str(IGNORED)}
# Among words, these may be classes.
_NO_NUMBER = {"na", "n/a", "null", "none", "?", "-"}
_SEPARATOR = re.compile(r"[|;,]")
_SPAN_TAG = re.compile(r"O|[BIESLU]-\S+")


@lru_cache(maxsize=4096)
def _parse_number(name: str) -> Fraction | None:
    spelled = name.strip().lower().replace("\u2212", "-")
    return Fraction(spelled.replace(",", ".")) if _NUMBER.fullmatch(spelled) else None


def _identify(name: str) -> str:
    """What all spellings of a label have in common."""
    if (number := _parse_number(name)) is not None:
        return str(number)
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def _spell(cell: Any) -> str:
    return "" if cells.is_missing(cell) else str(cell).strip()


def _find_non_classes(names: Iterable[str]) -> set[str]:
    """The keys that stand for a missing label, in the company of the others."""
    keys = set(map(_identify, names)) - _NO_VALUE
    rest = keys - _NO_NUMBER
    if not (rest <= {"true", "false"} or all(re.fullmatch(r"[-\d/]+", key) for key in rest)):
        return _NO_VALUE
    # Beside 1 alone, or in a scale that goes lower, -1 is a class.
    counts_from_zero = "0" in rest and all(key.isdigit() for key in rest - {"-1"})
    return _NO_VALUE | _NO_NUMBER | ({"-1"} if counts_from_zero else set())


def are_tags(table: Table, text: str, label: str) -> bool:
    """Whether the rows have a label for each word."""
    rows = [
        (cells.parse_words(words), cells.parse_words(tags))
        for words, tags in zip(table.columns[text][:1000], table.columns[label], strict=False)
        if not cells.is_blank(words) and not cells.is_blank(tags)
    ]
    matching = sum(len(words) == len(tags) for words, tags in rows)
    tags = [str(tag) for _, row in rows for tag in row]
    if len(tags) <= len(rows):
        return label == "ner_tags"
    if label == "ner_tags" or all(map(_SPAN_TAG.fullmatch, tags)):
        return True
    if text in columns.WORDS or are_lists(table, text):
        return label == "tags" or 2 * matching > len(rows)
    return matching == len(rows) and (are_lists(table, label) or len(tags) > 3 * len(rows))


def are_lists(table: Table, column: str) -> bool:
    filled = cells.list_filled(table, column)[:1000]
    return any(isinstance(cells.parse_nested(cell), list) for cell in filled)


def _ask_for_task(table: Table, column: str, doubt: str) -> NoReturn:
    raise MemoptError(f"give --task: in '{column}' of {table.path}, {doubt}")


def are_scores(table: Table, column: str) -> bool:
    names = [name for name in map(_spell, table.columns[column]) if name]
    bare = [name.strip("%$€£ ") for name in names]
    numbers = [number for number in map(_parse_number, bare) if number is not None]
    grouped = [name for name in bare if _GROUPED.fullmatch(name) and _parse_number(name) is None]
    if 2 * (len(numbers) + len(grouped)) <= len(names):
        return False
    if column in columns.SCORES or grouped:
        return True
    if any(number.denominator > 1 for number in numbers):
        doubtful = [name for name in bare if "," in name]
        if doubtful and all(re.fullmatch(r"\d+,(0|[1-9]\d*)", name) for name in doubtful):
            kinds = f"a number for {Task.REGRESSION}, or two classes for {Task.MULTI_LABEL}"
            _ask_for_task(table, column, f"{doubtful[0]} may be {kinds}")
        return True
    distinct = len(set(numbers))
    if distinct > max(20, len(numbers) / 2) and max(numbers) - min(numbers) > 4 * distinct:
        kinds = f"{Task.REGRESSION} as well as {Task.CLASSIFICATION}"
        _ask_for_task(table, column, f"most numbers are rare, so it may be {kinds}")
    return False


def refuse_joined_classes(table: Table, column: str) -> None:
    names = dict.fromkeys(map(_spell, table.columns[column]))
    for name in names:
        parts = [part.strip() for part in _SEPARATOR.split(name) if part.strip()]
        is_joined = len(parts) > 1 and any(part in names for part in parts)
        if _parse_number(name) is None and (is_joined or (column == "tags" and " " in name)):
            kinds = f"one class for {Task.CLASSIFICATION}, or several for {Task.MULTI_LABEL}"
            _ask_for_task(table, column, f"'{quote(name)}' may be {kinds}")


def read_scores(table: Table, column: str) -> list[float | None]:
    scores: list[float | None] = []
    for row, name in enumerate(map(_spell, table.columns[column])):
        number = _parse_number(name)
        if number is None and name.lower() not in _NO_VALUE | _NO_NUMBER:
            cells.refuse(table, row, f"'{quote(name)}' in '{column}' is not a plain number")
        scores.append(None if number is None else float(number))
    return scores


def _read_sets(table: Table, column: str) -> list[list[str] | None]:
    """An empty list is a row of no class, and an empty cell one that has no label."""
    rows: list[list[str] | None] = []
    # Without another separator, no row would have two classes.
    has_separators = any(_SEPARATOR.search(_spell(cell)) for cell in table.columns[column])
    separator = _SEPARATOR if has_separators else re.compile(r"\s+")
    for row, cell in enumerate(table.columns[column]):
        items = cells.parse_nested(cell)
        if not isinstance(items, list | dict):
            items = separator.split(_spell(cell).strip("[]"))
        if isinstance(items, dict) or any(isinstance(each, list | dict) for each in items):
            cells.refuse(table, row, f"'{column}' is not a list of classes")
        rows.append(None if cells.is_blank(cell) else list(map(_spell, items)))
    filled = [row for row in rows if row is not None]
    keys = {_identify(name) for row in filled for name in row}
    if (
        len(set(map(len, filled))) > 1
        or not keys <= {"0", "1", "true", "false"}
        or not any(row[1:] for row in filled)
    ):
        return rows
    # Each place in the list is a class.
    return [
        row and [str(at) for at, name in enumerate(row) if _identify(name) in {"1", "true"}]
        for row in rows
    ]


def read_names(table: Table, column: str, task: Task) -> list[list[str] | None]:
    """Each row's labels as they are spelled."""
    if task == Task.MULTI_LABEL:
        return _read_sets(table, column)
    if task == Task.TAGGING:
        return [list(map(_spell, row)) or None for row in cells.read_lists(table, column)]
    return [[name.strip()] for name in cells.read_texts(table, column, are_targets=True)]


def _name_class(spellings: Counter[str]) -> str:
    """The commonest spelling; but a whole number is plain, unless it is a code such as 007."""
    name = max(sorted(spellings), key=spellings.__getitem__)
    number = _parse_number(name)
    if number is None or (len(spellings) == 1 and re.fullmatch(r"0\d+", name)):
        return name
    return str(number) if number.denominator == 1 else repr(float(number))


def list_classes(rows: list[list[str] | None]) -> list[str]:
    """Numbers sort as numbers, so that classes 0 to n keep their indices."""
    counts = Counter(name for row in rows for name in row or [])
    absent = _find_non_classes(counts)
    spellings: dict[str, Counter[str]] = {}
    for name, number in counts.items():
        if (key := _identify(name)) not in absent:
            spellings.setdefault(key, Counter())[name] = number
    names = sorted(map(_name_class, spellings.values()))
    if all(_parse_number(name) is not None for name in names):
        names.sort(key=lambda name: _parse_number(name) or 0)
    return names


def are_indices(names: Collection[str], count: int) -> bool:
    return all(name.isdigit() and int(name) < count for name in names)


def are_among(names: Collection[str], classes: Collection[str]) -> bool:
    return set(map(_identify, names)) <= set(map(_identify, classes))


@dataclass
class Classes:
    """The outputs of a head, and the labels that stand for each."""

    names: list[str]
    # Whether the user named them, so that none can mean a missing label.
    are_given: bool = False
    # Whether the rows give a class by its place in `names`.
    are_numbered: bool = False
    _indices: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        places = list(enumerate(self.names))[::-1]
        numbers = {str(index): index for index, _ in places} if self.are_numbered else {}
        keys = numbers | {_identify(name): index for index, name in places}
        absent = dict.fromkeys(_find_non_classes(numbers or self.names), IGNORED)
        self._indices = absent | keys if self.are_given else keys | absent

    def find(self, name: str) -> int | None:
        """A label's class, IGNORED if it stands for none, or None if it is unknown."""
        if self.are_given and name in self.names:
            return self.names.index(name)
        return self._indices.get(_identify(name))


def index_rows(table: Table, column: str, task: Task, classes: Classes) -> list[list[int] | None]:
    """Each row's classes, or None if it has no label."""
    stands_for = dict(enumerate(table.class_names.get(column, [])))
    found: dict[str, int] = {}
    rows: list[list[int] | None] = []
    for row, names in enumerate(read_names(table, column, task)):
        for name in {*(names or [])} - found.keys():
            meant = classes.find(stands_for.get(int(name), name)) if name.isdecimal() else None
            index = classes.find(name) if meant is None else meant
            if index is None:
                lack = "--classes has" if classes.are_given else "the training data has"
                hint = "; numbers stand for its classes from 0" * (
                    classes.are_given and name.isdecimal()
                )
                cells.refuse(table, row, f"{lack} no label '{quote(name)}'{hint}")
            found[name] = index
        indices = [found[name] for name in names or []]
        rows.append(None if names is None or set(indices) == {IGNORED} else indices)
    return rows
