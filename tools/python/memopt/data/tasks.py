"""Tells from a table and a model's config what to learn, and from which columns."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import transformers

from memopt.data.tables import Table, normalize_name
from memopt.errors import MemoptError
from memopt.options import InputOptions, listed


class Task(StrEnum):
    CLASSIFICATION = "sequence-classification"
    TAGGING = "token-classification"
    MASKED_LM = "masked-lm"
    CAUSAL_LM = "causal-lm"
    CHAT = "chat"
    SEQ2SEQ = "seq2seq"

    @property
    def has_classes(self) -> bool:
        return self in {Task.CLASSIFICATION, Task.TAGGING}


_OTHER_NAMES = {
    "classification": Task.CLASSIFICATION,
    "text-classification": Task.CLASSIFICATION,
    "ner": Task.TAGGING,
    "fill-mask": Task.MASKED_LM,
    "text-generation": Task.CAUSAL_LM,
    "sequence-to-sequence": Task.SEQ2SEQ,
}
_TEXTS = "messages conversations tokens words text sentence prompt source input question document"
_CLASSES = "label labels category class intent sentiment ner_tags tags"
_ANSWERS = "completion target output response answer summary"
KNOWN_COLUMNS = f"{_TEXTS} {_CLASSES} {_ANSWERS}".split()
_ROW_NUMBERS = {"", "id", "idx", "index"}


@dataclass(frozen=True)
class Job:
    task: Task
    texts: list[str]
    label: str | None


def parse_task(name: str) -> Task:
    spelled = name.strip().lower().replace("_", "-")
    try:
        return _OTHER_NAMES.get(spelled) or Task(spelled)
    except ValueError:
        raise MemoptError(f"--task takes {', '.join(Task)}, not '{name}'") from None


def name_columns(options: InputOptions) -> tuple[list[str], str | None]:
    """The text columns and the label column that the user has named."""
    label = options.get("label_column")
    texts = [normalize_name(name) for name in listed(options.get("text_column", []))]
    return texts, normalize_name(label) if label else None


def require_columns(table: Table, names: list[str | None]) -> None:
    for name in names:
        if name is not None and name not in table.columns:
            raise MemoptError(
                f"{table.path} has no column '{name}'; it has {', '.join(table.columns)}"
            )


def is_decoder(config: Any) -> bool:
    kind = type(config)
    return (
        kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
        and not config.is_encoder_decoder
    )


def choose_plain_task(config: Any) -> Task:
    """What a model most often learns."""
    if config.is_encoder_decoder:
        return Task.SEQ2SEQ
    return Task.CAUSAL_LM if is_decoder(config) else Task.CLASSIFICATION


def _pick(table: Table, left: list[str], known: str, flag: str) -> str:
    candidates = [name for name in left if name in known.split()] or left
    if len(candidates) != 1:
        columns = ", ".join(table.columns)
        raise MemoptError(f"give {flag}: it is not clear among {columns} of {table.path}")
    return candidates[0]


def _infer_task(table: Table, config: Any, texts: list[str], label: str | None) -> Task:
    if label is None:
        return Task.CAUSAL_LM if is_decoder(config) else Task.MASKED_LM
    values = table.columns[label]
    if isinstance(values[0], list) and isinstance(table.columns[texts[0]][0], list):
        return Task.TAGGING
    task = choose_plain_task(config)
    has_classes = label in _CLASSES.split() or 4 * len(set(map(str, values))) <= len(values)
    if task == Task.CAUSAL_LM and has_classes and label not in _ANSWERS.split():
        return Task.CLASSIFICATION
    if task == Task.CLASSIFICATION and not has_classes:
        raise MemoptError(
            f"give --task: most values of '{label}' are rare, so it may be "
            f"{Task.SEQ2SEQ} as well as {Task.CLASSIFICATION}"
        )
    return task


def _holds_messages(table: Table, name: str) -> bool:
    first = table.columns[name][0]
    return name in {"messages", "conversations"} or (
        isinstance(first, list) and bool(first) and isinstance(first[0], dict)
    )


def choose_job(table: Table, config: Any, options: InputOptions) -> Job:
    task = parse_task(options["task"]) if "task" in options else None
    texts, label = name_columns(options)
    require_columns(table, [*texts, label])
    left = [name for name in table.columns if name not in {*texts, label, *_ROW_NUMBERS}]
    if not texts:
        others = f"{_CLASSES} {_ANSWERS}".split()
        texts = [_pick(table, [n for n in left if n not in others], _TEXTS, "--text-column")]
        left.remove(texts[0])
    if _holds_messages(table, texts[0]) and task in {None, Task.CAUSAL_LM, Task.CHAT}:
        return Job(Task.CHAT, texts[:1], None)
    if task == Task.MASKED_LM:
        return Job(task, texts, None)
    if task == Task.CAUSAL_LM:
        left = [name for name in left if name in _ANSWERS.split()]
    if label is None and (left or task not in {None, Task.CAUSAL_LM}):
        label = _pick(table, left, f"{_CLASSES} {_ANSWERS}", "--label-column")
    return Job(task or _infer_task(table, config, texts, label), texts, label)
