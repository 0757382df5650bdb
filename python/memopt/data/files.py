"""Gives a file's bytes, unpacked, and its text."""

import lzma
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO

import chardet
import pyarrow

from memopt.errors import MemoptError
from memopt.log import quote, say

PACKINGS = (".gz", ".bz2", ".xz", ".zst", ".zip")
_MOST_UNPACKED_BYTES = 2**31
# What today's programs save. Each rarer one would only make ties.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-32"),
    *(f"cp{page}" for page in (850, 866, 874, 932, 949, *range(1250, 1259))),
    *("big5hkscs", "euc_jis_2004", "gb18030", "iso8859-2", "koi8-r", "mac-roman"),
)
_WESTERN = "cp1252"
# Of chardet's confidences: a guess needs the first, and leads another only by the second.
_LEAST_CONFIDENCE, _LEAD = 0.1, 1.05
_WAY_OUT = "save it as UTF-8, or give --encoding"


class TableError(MemoptError):
    """A fault in a table, to which the caller adds the file's name."""

    def __init__(self, cause: str, place: str = "") -> None:
        super().__init__(cause)
        self.place = place


@dataclass(frozen=True)
class File:
    path: Path
    # In lower case, and without that of the packing.
    suffix: str
    data: bytes
    encoding: str | None

    def read_text(self) -> str:
        """With every line ending as LF."""
        if not self.data.strip(b"\xef\xbb\xbf\xff\xfe"):  # A byte-order mark alone counts as empty.
            raise TableError("is empty")
        encoding = self.encoding or _detect_encoding(self.data)
        try:
            text = self.data.decode(encoding)
        except UnicodeDecodeError as error:
            line = _line_at(self.data[: error.start].decode(encoding, errors="replace"))
            raise TableError(f"has bytes that are not {encoding}; {_WAY_OUT}", line) from None
        except (LookupError, UnicodeError):
            raise MemoptError(f"--encoding takes a name such as cp1252, not '{encoding}'") from None
        text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        if "\0" in text:
            raise TableError(
                "has a zero byte, as binary files and UTF-16 without a byte-order mark do; "
                + _WAY_OUT,
                _line_at(text[: text.index("\0")]),
            )
        if "utf" not in encoding.lower() and not text.isascii():
            self._show_sample(text, encoding)
        return text

    def _show_sample(self, text: str, encoding: str) -> None:
        line = next(each for each in text.split("\n") if not each.isascii())
        start = max(next(at for at, each in enumerate(line) if not each.isascii()) - 40, 0)
        sample = quote(line[start : start + 120])
        say(f"{self.path} is read as {encoding}; give --encoding if this is garbled: {sample}")


def _line_at(text_before: str) -> str:
    number = text_before.count("\n") + 1
    return f"line {number}"


def _detect_encoding(data: bytes) -> str:
    # chardet scores only the start of what it is given, and plain lines tell it nothing.
    telling = b"".join(line for line in data.splitlines(keepends=True) if not line.isascii())
    guesses = chardet.detect_all(
        telling,
        max_bytes=len(data),
        ignore_threshold=True,
        include_encodings=_ENCODINGS,
        compat_names=False,
        no_match_encoding=None,
    )
    scores = {each["encoding"]: each["confidence"] for each in guesses if each["encoding"]}
    best = next(iter(scores), None)
    if best is None:
        raise TableError(f"is binary, or in no encoding that is known; {_WAY_OUT}")
    if best.startswith("utf"):
        return str(best)
    _refuse_damaged_utf8(data)
    if _LEAD * scores.get(_WESTERN, 0) >= scores[best]:
        return _WESTERN
    close = [name for name, score in scores.items() if _LEAD * score >= scores[best]]
    readings = {telling.decode(name, errors="replace") for name in close}
    if scores[best] < _LEAST_CONFIDENCE or len(readings) > 1:
        names = ", ".join(dict.fromkeys([*close[:3], _WESTERN]))
        raise TableError(f"is not UTF-8, and too like several encodings ({names}); {_WAY_OUT}")
    return str(best)


def _refuse_damaged_utf8(data: bytes) -> None:
    """Reading it as anything else would garble all of its sound characters."""
    text = data.decode(errors="replace")
    invalid = text.count("\ufffd")
    if len(text) - len(text.encode("ascii", "ignore")) >= 2 * invalid:
        raise TableError(
            f"has bytes that are not UTF-8 among others that are; {_WAY_OUT}",
            _line_at(text[: text.find("\ufffd")]),
        )


def _read_within_limit(stream: IO[bytes]) -> bytes:
    pieces, size = [], 0
    with stream:
        while piece := stream.read(2**24):
            pieces.append(piece)
            if (size := size + len(piece)) > _MOST_UNPACKED_BYTES:
                raise TableError("unpacks to more than 2 GiB; unpack it, or take a part")
    return b"".join(pieces)


def _unpack(path: Path) -> tuple[str, bytes]:
    """The name and the bytes of what is inside."""
    packing = path.suffix.lower()
    if packing == ".xz":
        return path.stem, _read_within_limit(lzma.open(path))
    if packing != ".zip":
        method = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}[packing]
        return path.stem, _read_within_limit(pyarrow.input_stream(path, compression=method))
    with zipfile.ZipFile(path) as archive:
        # macOS adds hidden files of its own.
        names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.", name)]
        if len(names) != 1:
            raise TableError(f"holds {len(names)} files; unpack it, and name one")
        return names[0], _read_within_limit(archive.open(names[0]))


def open_file(path: Path, encoding: str | None = None) -> File:
    if path.is_dir():
        raise TableError("is a folder; name a file in it")
    if not path.exists():
        raise TableError("no such file")
    if path.suffix.lower() not in PACKINGS:
        return File(path, path.suffix.lower(), path.read_bytes(), encoding)
    faults = (OSError, EOFError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
    try:
        name, data = _unpack(path)
    except faults as error:
        raise TableError(f"cannot be unpacked: {error}") from None
    return File(path, PurePath(name).suffix.lower(), data, encoding)
