"""A run's memopt.json, which says what it trained on, and how. docs/formats.md has the keys."""

import dataclasses
import datetime
import hashlib
import json
from pathlib import Path
from typing import Any

import huggingface_hub.dataclasses
import huggingface_hub.errors
import numpy as np
import safetensors.numpy

from memopt.data.rows import Rows
from memopt.data.tasks import Task
from memopt.errors import MemoptError
from memopt.options import Options
from memopt.training import folders, metrics

_VERSION_KEY, _VERSION = "memopt_run", 2
_FILES_OF_VERSION_1 = [
    *(folders.PROGRAM, folders.CONFIG, "chat_template.jinja", "additional_chat_templates"),
    *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "tokenizer.model"),
]


@huggingface_hub.dataclasses.strict
@dataclasses.dataclass
class Record:
    # The SHA-256 of the encoded rows, and that of the cells that they came from.
    data: str
    cells: str | None
    seed: int
    options: dict[str, Any]
    started: str
    # The last step, once the result is whole.
    finished: int | None = None
    tables: list[str] = dataclasses.field(default_factory=list)
    # What memopt has put beside the record, and so may replace.
    files: list[str] = dataclasses.field(default_factory=list)
    # The rest builds the model from its base again, on any machine. A module has none.
    model: str | None = None
    revision: str | None = None
    weights: str | None = None
    task: str | None = None
    classes: list[str] = dataclasses.field(default_factory=list)
    length: int = 0
    vocabulary: int | None = None
    has_tower: bool = False


def write(record: Record, folder: Path) -> None:
    fields = {_VERSION_KEY: _VERSION, **dataclasses.asdict(record)}
    (folder / folders.RECORD).write_text(json.dumps(fields, indent=2) + "\n")


def _clean_tags(classes: list[str]) -> list[str]:
    """Version 1 made classes of the pieces of a printed list, such as `['O',`."""
    cleaned: list[str] = []
    for name in classes:
        bare = name.strip("[]'\",")
        cleaned.append(bare if bare and bare not in cleaned and bare not in classes else name)
    return cleaned


def is_of_version_1(folder: Path) -> bool:
    """A module's run had no record then, so only the keys of its log tell."""
    steps = metrics.read_all(folder)
    return bool(steps) and not any("host_peak_bytes" in step for step in steps)


def read_peak_rate(folder: Path) -> float:
    """From the log of version 1. A run that was still warming up gets that version's default."""
    rates = [step["lr"] for step in metrics.read_all(folder)]
    is_warm = len(rates) == 1 or (len(rates) > 1 and rates[-1] <= rates[-2])
    return (is_warm and max(rates)) or 5e-5


def _migrate(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Version 1 has no options and no dates, but the files beside it tell some."""
    steps = metrics.read_all(folder)
    is_done = bool(steps) and folders.has_result(folder)
    is_done &= not (folder / folders.CHECKPOINT).exists() or folders.is_result_newest(folder)
    if fields["task"] == Task.TAGGING:
        fields["classes"] = _clean_tags(fields["classes"])
    started = datetime.datetime.fromtimestamp((folder / folders.RECORD).stat().st_mtime)
    return fields | {
        "cells": None,
        "options": {"seed": fields["seed"], "lr": read_peak_rate(folder)},
        "started": started.isoformat(timespec="seconds"),
        "finished": steps[-1]["step"] if is_done else None,
        "files": _FILES_OF_VERSION_1,
    }


def hash_as_version_1(rows: Rows) -> str:
    """It hashed a safetensors file of all rows, padded."""
    return hashlib.sha256(safetensors.numpy.save(dict(rows.take(np.arange(len(rows)))))).hexdigest()


def _check(record: Record) -> None:
    if record.model is not None:
        Task(str(record.task))
    datetime.datetime.fromisoformat(record.started)
    for name in record.options.keys() - Options.__annotations__.keys():
        raise ValueError(f"there is no option '{name}'")
    for name in record.files:
        if Path(name).name != name or name in {"", ".."}:
            raise ValueError(f"'{name}' is not in its folder")


def read(folder: Path) -> Record | None:
    if not (path := folder / folders.RECORD).exists():
        return None
    faults = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
    try:
        fields = dict(json.loads(path.read_bytes()))
        if (version := fields.pop(_VERSION_KEY, None)) is None:
            raise ValueError(f"it has no '{_VERSION_KEY}'")
        if version not in {1, _VERSION}:
            raise MemoptError(
                f"{path} has version {version}, and this memopt reads up to {_VERSION}"
            )
        record = Record(**(_migrate(fields, folder) if version == 1 else fields))
        _check(record)
    except (*faults, huggingface_hub.errors.StrictDataclassError) as error:
        raise MemoptError(f"{path} is cut short or corrupt: {error}") from error
    return record
