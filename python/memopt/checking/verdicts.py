"""Remembers the checks that found no difference."""

from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from memopt import binaries, cache
from memopt.checking.steps import UncheckedError
from memopt.models.twins import NoTwinError

_REASON = "unchecked.txt"


def _stamp_code() -> list[object]:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    files += map(binaries.find_tool, ("compile", "run"))
    stamps = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]
    return [torch.__version__, transformers.__version__, *stamps]


def remember(key: object, check: Callable[[], None]) -> None:
    """Calls `check` unless it has passed under `key`, or found that there is no twin."""

    def write_verdict(folder: Path) -> None:
        try:
            check()
        except NoTwinError as error:
            (folder / _REASON).write_text(f"no small twin of it can be built: {error}")

    folder = cache.fill("checks", (key, _stamp_code()), write_verdict)
    if (folder / _REASON).exists():
        raise UncheckedError((folder / _REASON).read_text())
