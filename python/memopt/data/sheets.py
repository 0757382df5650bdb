"""Reads the table of a spreadsheet."""

import datetime
import io
from typing import Any

import python_calamine

from memopt.data.delimited import has_known_names, read_grid
from memopt.data.files import File, TableError
from memopt.log import quote, say


def _spell(cell: Any) -> str:
    """As the sheet would be saved as CSV."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat().replace("T", " ")
    return str(cell).replace("\r\n", "\n")


def _read_grids(file: File) -> dict[str, list[list[str]]]:
    """Of the sheets that are neither hidden nor empty."""
    try:
        book = python_calamine.load_workbook(io.BytesIO(file.data))
        sheets = [
            book.get_sheet_by_name(each.name)
            for each in book.sheets_metadata
            if each.visible == python_calamine.SheetVisibleEnum.Visible
            and each.typ == python_calamine.SheetTypeEnum.WorkSheet
        ]
    except python_calamine.CalamineError as error:
        raise TableError(f"is not a spreadsheet that can be read: {error}") from None
    return {
        # Blank rows on top are kept, so that messages count rows as the sheet does.
        sheet.name: [[]] * sheet.start[0] + [list(map(_spell, row)) for row in sheet.to_python()]
        for sheet in sheets
        if sheet.start
    }


def read_sheet(file: File, expected: frozenset[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Of several sheets, it takes the only one that has known column names."""
    grids = _read_grids(file)
    if len(grids) < 2:
        return read_grid(next(iter(grids.values()), []), expected)
    titled = [name for name, grid in grids.items() if has_known_names(grid, expected)]
    if len(titled) != 1:
        names = quote(", ".join(titled or grids))
        raise TableError(f"has several sheets ({names}); save the one to use as a file of its own")
    say(f"{file.path}: of {len(grids)} sheets, only '{quote(titled[0])}' is read")
    return read_grid(grids[titled[0]], expected)
