"""Turns a cell into an image or a recording."""

import base64
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

import numpy as np
import pyarrow
import soundfile
import soxr
from PIL import ExifTags, Image, ImageOps

from memopt.data import cells
from memopt.data.tables import Table
from memopt.errors import attempt
from memopt.log import quote


@dataclass(frozen=True)
class Column:
    """Its cells hold paths, or files' bytes as the library datasets does, or decoded objects."""

    table: Table
    name: str
    folder: Path

    def _find_file(self, row: int, written: str) -> Path:
        if re.match(r"\s*(https?|s3|gs)://", written, re.IGNORECASE):
            reason = f"'{quote(written)}' is a URL, which memopt does not fetch"
            cells.refuse(self.table, row, f"{reason}; download it, and give its path")
        spellings = [written, PureWindowsPath(written.strip()).as_posix()]
        if written.startswith("file://"):
            spellings = [path := written.removeprefix("file://"), unquote(path)]
        # macOS spells an accent apart from its letter.
        spellings += [normalize(form, each) for each in spellings for form in ("NFC", "NFD")]
        paths = (start / each for start in (self.folder, Path()) for each in spellings)
        # Path.is_file would raise for a long text.
        if not (found := next(filter(os.path.isfile, paths), None)):
            where = "the working folder" if self.folder == Path() else self.folder
            cells.refuse(self.table, row, f"there is no file '{quote(written)}' in {where}")
        return found

    def find(self, row: int) -> Any:
        cell = self.table.columns[self.name][row]
        cell = cell.as_py() if isinstance(cell, pyarrow.Scalar) else cell
        if isinstance(cell, dict) and "array" not in cell:
            cell = cell.get("bytes") or cell.get("path")
        if cells.is_blank(cell):
            cells.refuse(self.table, row, f"'{self.name}' is missing")
        if isinstance(cell, str) and (header := re.match(r"data:[^,]*;base64,", cell)):
            cell = base64.b64decode(cell[header.end() :])
        if isinstance(cell, str | os.PathLike):
            return self._find_file(row, os.fspath(cell))
        return io.BytesIO(cell) if isinstance(cell, bytes) else cell

    def identify(self, row: int) -> tuple[str | None, object]:
        """A name and a size, by which a resume tells other files without reading them all."""
        found = self.find(row)
        if isinstance(found, Path):
            return found.name, found.stat().st_size
        if isinstance(found, io.BytesIO):
            return None, found.getbuffer().nbytes
        return None, len(found["array"]) if isinstance(found, dict) else found.size

    @contextmanager
    def _reading(self, row: int, what: str) -> Iterator[Any]:
        with attempt(f"read the {what} of {quote(self.table.describe(row))}"):
            yield self.find(row)

    def measure_image(self, row: int) -> tuple[int, int]:
        """Its width and height once it is upright, from its header."""
        with self._reading(row, "image") as found:
            if isinstance(found, Image.Image):
                return _measure(found)
            with Image.open(found) as image:
                return _measure(image)

    def read_image(self, row: int, mode: str) -> Image.Image:
        with self._reading(row, "image") as found:
            if isinstance(found, Image.Image):
                return _convert(found, mode)
            with Image.open(found) as image:
                return _convert(image, mode)

    def measure_seconds(self, row: int) -> float:
        with self._reading(row, "recording") as found:
            if isinstance(found, dict):
                return float(len(found["array"]) / found["sampling_rate"])
            return float(soundfile.info(found).duration)

    def read_audio(self, row: int, rate: int) -> np.ndarray:
        """One channel, at that rate."""
        sound: np.ndarray
        with self._reading(row, "recording") as found:
            if isinstance(found, dict):
                sound, own_rate = np.asarray(found["array"], np.float32), found["sampling_rate"]
            else:
                channels, own_rate = soundfile.read(found, dtype="float32", always_2d=True)
                sound = channels.mean(1)
            if own_rate != rate:
                sound = soxr.resample(sound, own_rate, rate)
            return sound


def _measure(image: Image.Image) -> tuple[int, int]:
    # A PNG's own method would decode it.
    is_turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if is_turned else (image.width, image.height)


def _convert(image: Image.Image, mode: str) -> Image.Image:
    """Upright, as a camera meant it. Pillow would cut wider values off at 255."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in {"I", "F"}:
        raise ValueError("its values have 32 bits, and no known range; save it with 8 or 16")
    return image.convert(mode)
