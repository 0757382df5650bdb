"""A run's memopt.json, which says what it trained on."""

import dataclasses
import json
from pathlib import Path

import huggingface_hub.dataclasses
import huggingface_hub.errors

from memopt.data.tasks import Task
from memopt.errors import MemoptError

NAME = "memopt.json"
_VERSION_KEY, _VERSION = "memopt_run", 1


@huggingface_hub.dataclasses.strict
@dataclasses.dataclass
class Record:
    # The SHA-256 of the encoded rows.
    data: str
    # The rest finds the base's weights again, on any machine.
    model: str
    revision: str | None
    task: str
    classes: list[str]
    length: int
    seed: int


def write(record: Record, folder: Path) -> None:
    fields = {_VERSION_KEY: _VERSION, **dataclasses.asdict(record)}
    (folder / NAME).write_text(json.dumps(fields, indent=2) + "\n")


def read(folder: Path) -> Record:
    path = folder / NAME
    faults = (ValueError, TypeError, RecursionError, huggingface_hub.errors.StrictDataclassError)
    try:
        fields = dict(json.loads(path.read_bytes()))
        if (version := fields.pop(_VERSION_KEY, None)) is None:
            raise ValueError(f"it has no '{_VERSION_KEY}'")
        if version != _VERSION:
            raise MemoptError(f"{path} has version {version}, and this memopt reads {_VERSION}")
        record = Record(**fields)
        Task(record.task)
    except faults as error:
        raise MemoptError(f"{path} is cut short or corrupt: {error}") from error
    return record
