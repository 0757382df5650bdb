"""Finds the header, the delimiter and the quoting of CSV and TSV text.

The csv module does the parsing. Its Sniffer is not used, because it takes the commas and
apostrophes of prose for structure.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from memopt.data.files import TableError

_DELIMITERS = ",\t;|"
# Text with a zero byte is refused earlier, so this splits nothing.
_NO_DELIMITER = "\0"
_LINES_SEARCHED_FOR_HEADER = 30
_SEPARATOR_LINE = re.compile(r'\A"?sep=(.)"?[,;\t]*$', re.IGNORECASE | re.MULTILINE)
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')
# A number, a sentence or the start of JSON.
_UNLIKE_A_NAME = re.compile(r"[-+]?\d[\d.,]*|.*[.?!]|(\S+\s+){5}.*|[\[{].*", re.DOTALL)

# The cells of each record, by the line on which it starts.
_Records = dict[int, tuple[str, ...]]
_Contents = tuple[dict[str, list[str]], list[str]]


def normalize_name(name: str) -> str:
    """The spelling by which column names are compared: " Input Text" is "input_text"."""
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip().casefold())


def check_names(names: Sequence[str], place: str = "") -> None:
    for name, count in Counter(map(normalize_name, names)).items():
        if count > 1:
            raise TableError(f"has {count} columns named {name!r}; rename all but one", place)


@dataclass(frozen=True)
class _Line:
    """A line that could be the header, split at the delimiter that suits it best."""

    number: int
    text: str
    delimiter: str
    cells: list[str]
    recognized: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def _count_known(cells: list[str], expected: frozenset[str]) -> int:
    return len(expected.intersection(map(normalize_name, cells)))


def _split_line(number: int, line: str, delimiters: str, expected: frozenset[str]) -> _Line:
    splits = []
    for delimiter in delimiters:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        splits.append(_Line(number, line, delimiter, cells, _count_known(cells, expected)))
    return max(splits, key=lambda split: (split.recognized, len(split.cells)))


def is_header_of_several_columns(line: str, expected: frozenset[str]) -> bool:
    return _split_line(1, line[:1000], _DELIMITERS, expected).recognized > 1


def read_delimited(text: str, expected: frozenset[str]) -> _Contents:
    """The columns of text whose lines end in LF, and each row's line."""
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiters = _DELIMITERS
    if declaration := _SEPARATOR_LINE.match(text):
        delimiters, text = declaration[1], text[declaration.end() :]
    lines = enumerate(text.split("\n"), 1)
    header = _find_header(_split_line(n, line, delimiters, expected) for n, line in lines)
    if header.delimiter == "\t" and len(header.cells) > 1 and '"' in text:
        records = _parse_tab_separated(text, header)
    else:
        records = _parse(text, header, quoted=True)
    return _name_columns(records, header.number, expected)


def read_grid(rows: list[list[str]], expected: frozenset[str]) -> _Contents:
    """The same for a sheet, whose cells are apart already."""
    header = _find_header(
        _Line(number, "", _NO_DELIMITER, cells, _count_known(cells, expected))
        for number, cells in enumerate(rows, 1)
    )
    below = islice(enumerate(rows, 1), header.number - 1, None)
    records = {number: tuple(cells) for number, cells in below if "".join(cells).strip()}
    return _name_columns(records, header.number, expected)


def has_known_names(rows: list[list[str]], expected: frozenset[str]) -> bool:
    return any(_count_known(cells, expected) for cells in rows[:_LINES_SEARCHED_FOR_HEADER])


def _name_columns(records: _Records, header: int, expected: frozenset[str]) -> _Contents:
    names = records.pop(header)
    _check_is_header(names, records, header, expected)
    return _gather_columns(names, records, header), [f"line {number}" for number in records]


def _find_header(lines: Iterable[_Line]) -> _Line:
    top = list(islice((line for line in lines if line.filled), _LINES_SEARCHED_FOR_HEADER))
    if not top:
        raise TableError("is empty")
    header = max(top, key=lambda line: line.recognized)
    if not header.recognized:
        return _find_header_by_shape(top)
    # A line with a blank one below it is a title, however many commas it has.
    numbers = {line.number for line in top}
    for line in top:
        is_title = line.number < header.number and line.number + 1 not in numbers
        if not is_title and _rivals(line, header):
            raise _two_headers_error(line, header)
    return header


def _two_headers_error(one: _Line, other: _Line) -> TableError:
    first, second = sorted([one.number, other.number])
    return TableError(
        f"either this line or line {second} could be the header; "
        "name the columns to use, or delete what is above the header",
        f"line {first}",
    )


def _rivals(line: _Line, header: _Line) -> bool:
    """Whether `line` could be the header instead: a title or a label can be a word like "text"."""
    if line.number == header.number + 1:
        return header.filled == 1 and line.filled > 1 and line.recognized > 0
    return (
        line.number < header.number
        and line.filled >= max(header.filled, 2)
        and (header.recognized == 1 or line.recognized > 0)
    )


def _find_header_by_shape(top: list[_Line]) -> _Line:
    """The first line, unless it is a lone cell above lines that split alike."""
    for index, line in enumerate(top):
        if line.filled > 1 or not line.cells[0].strip():
            below = top[index + 1 :]
            alike = sum(len(other.cells) == len(line.cells) for other in below)
            if index == 0 or 2 * alike <= len(below):
                break
            # Prose in a single column splits like this too.
            if f"{line.delimiter} " in line.text:
                raise _two_headers_error(top[0], line)
            return line
    return top[0]


def _has_spaced_delimiter(text: str, header: _Line) -> bool:
    """Whether the file is typed as `text, label`, where the space belongs to no cell."""
    spaced = f"{header.delimiter} "
    first_row = text.split("\n", header.number + 1)[header.number : header.number + 1]
    return f'{spaced}"' in header.text or all(
        0 < line.count(spaced) == line.count(header.delimiter) for line in [header.text, *first_row]
    )


def _parse(text: str, header: _Line, quoted: bool) -> _Records:
    """The records from the header on, without the blank ones."""
    lines = islice(io.StringIO(text), header.number - 1, None)
    one_column = len(header.cells) == 1
    reader = csv.reader(
        lines,
        delimiter=_NO_DELIMITER if one_column else header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=_has_spaced_delimiter(text, header),
        strict=True,
    )
    records: _Records = {}
    start = header.number
    try:
        for cells in reader:
            if "".join(cells).strip():
                records[start] = tuple(cells)
            start = header.number + reader.line_num
    except csv.Error:
        raise TableError(
            "has a quote that is not closed at the end of its field; "
            'close it, and write a quote inside quotes as ""',
            f"line {start}",
        ) from None
    return records


def _parse_tab_separated(text: str, header: _Line) -> _Records:
    """Spreadsheets and pandas quote a TSV's fields as in CSV; most scripts leave quotes bare."""
    bare = _parse(text, header, quoted=False)
    with_quotes = [cell for cells in bare.values() for cell in cells if '"' in cell]
    well_quoted = [cell for cell in with_quotes if _QUOTED_CELL.fullmatch(cell)]
    if len(well_quoted) == len(with_quotes):
        return _parse(text, header, quoted=True)
    writer_quotes = any('""' in cell[1:-1] for cell in well_quoted) or any(
        _QUOTED_CELL.fullmatch(name) for name in bare[header.number]
    )
    try:
        quoted = _parse(text, header, quoted=True)
    except TableError:
        if writer_quotes:
            raise
        return bare
    if writer_quotes or len({len(cells) for cells in bare.values()}) > 1:
        return quoted
    if swallowed := bare.keys() - quoted.keys():
        raise TableError(
            "could be a row, or part of a quoted field that starts above; "
            "save the table as CSV or JSON Lines",
            f"line {min(swallowed)}",
        )
    return bare


def _check_is_header(
    names: tuple[str, ...], records: _Records, line: int, expected: frozenset[str]
) -> None:
    if len(names) > 1:
        for number, cells in records.items():
            if cells[1:] == names[1:] and cells[0].lstrip("\ufeff") == names[0]:
                raise TableError("repeats the header; delete this line", f"line {number}")
    data_like = []
    for index, name in enumerate(names):
        # A label recurs in its column, and a name does not.
        recurs = len(names) > 1 and any(
            cells[index : index + 1] == (name,) for cells in islice(records.values(), 1000)
        )
        if _UNLIKE_A_NAME.fullmatch(name.strip()) and normalize_name(name) not in expected:
            data_like.append(name)
        elif normalize_name(name) in expected and not recurs:
            return
        elif recurs and name.strip():
            data_like.append(name)
    if data_like and not expected.issuperset(map(normalize_name, names)):
        raise TableError(
            f"there is no header: {data_like[0][:60]!r} looks like data; "
            "add a line of column names, such as text,label",
            f"line {line}",
        )


def _gather_columns(names: tuple[str, ...], records: _Records, line: int) -> dict[str, list[str]]:
    named = {index: name for index, name in enumerate(names) if name.strip()}
    check_names(list(named.values()), f"line {line}")
    width = max(named, default=0) + 1
    # Empty fields at the end are harmless where the header or most rows have them. On a row
    # alone, they can mean that a bare delimiter has shifted its cells.
    usual = [length for length, _ in Counter(map(len, records.values())).most_common(1)]
    lengths = {length for length in (width, len(names), *usual) if length >= width}
    # The first column may be nameless and filled: it is pandas' index.
    nameless = [index for index in range(1, len(names)) if index not in named]
    for number, cells in records.items():
        if len(cells) not in lengths or "".join(cells[len(names) :]).strip():
            advice = (
                "put quotes around text that holds the delimiter"
                if len(cells) > width
                else "fill in the rest, or put quotes around text that holds a line break"
            )
            fields = "1 field" if len(cells) == 1 else f"{len(cells)} fields"
            raise TableError(
                f"has {fields}, but the header on line {line} has {width}; {advice}",
                f"line {number}",
            )
        for index in nameless:
            if index < len(cells) and cells[index].strip():
                raise TableError(
                    f"has a value in column {index + 1}, which has no name on line {line}",
                    f"line {number}",
                )
    return {
        normalize_name(name): [cells[index] for cells in records.values()]
        for index, name in named.items()
    }
