"""From a model's name and tables to the tensors that the runtime reads."""

import os
from dataclasses import dataclass
from typing import Any

from memopt.compiling import Shapes, say
from memopt.data import batching, cells, tasks
from memopt.data.encoding import IGNORED, Encoded, Encoder
from memopt.data.tables import Table, read_table
from memopt.data.tasks import Job, Task
from memopt.errors import MemoptError
from memopt.models import pretrained
from memopt.options import Options


@dataclass(frozen=True)
class Prepared:
    source: pretrained.Pretrained
    tokenizer: Any
    shapes: Shapes
    # The rows to train on, and then any to evaluate.
    sets: list[batching.Rows]
    epochs: int


def list_varying(task: Task, names: list[str]) -> list[str]:
    has_own_shape = task in {Task.CLASSIFICATION, Task.SEQ2SEQ}
    return [name for name in names if name != "labels" or not has_own_shape]


def _list_classes(table: Table, job: Job) -> list[str]:
    if not job.task.has_classes or job.label is None:
        return []
    rows = cells.read_classes(table, job.label, job.task == Task.TAGGING)
    classes = cells.sort_classes({name for row in rows for name in row})
    if len(classes) < 2:
        raise MemoptError(f"'{job.label}' of {table.path} has only one class")
    return classes


def _report(table: Table, encoded: Encoded, limit: int) -> None:
    rows = len(table.places)
    cut = f", of which {encoded.truncated} are truncated to {limit} tokens"
    say(f"{table.path}: {rows} rows{cut if encoded.truncated else ''}")
    labels = encoded.columns.get("labels", [])
    if empty := sum(isinstance(row, list) and set(row) <= {IGNORED} for row in labels):
        if empty == rows:
            raise MemoptError(f"no row of {table.path} has a label within --max-length={limit}")
        say(f"warning: {empty} of them have no label left to learn from")


def prepare(
    name: str, paths: list[str | os.PathLike[str]], options: Options, revision: str | None = None
) -> Prepared:
    texts, label = tasks.name_columns(options)
    expected = [*tasks.KNOWN_COLUMNS, *texts, *([label] if label else [])]
    tables = [read_table(path, expected) for path in paths]
    config = pretrained.load_config(name, revision)
    job = tasks.choose_job(tables[0], config, options)
    say(f"{job.task} from {', '.join(job.texts)}" + (f" to {job.label}" if job.label else ""))

    tokenizer = pretrained.load_tokenizer(name, job.task, revision)
    most = pretrained.find_length_limit(config, tokenizer)
    limit = options.get("max_length", most)
    if not 2 < limit <= most:
        raise MemoptError(f"--max-length is {limit}, and '{name}' takes 3 to {most} tokens")
    classes = _list_classes(tables[0], job)
    encoded = [Encoder(job, tokenizer, limit, classes).encode(table) for table in tables]
    for table, each in zip(tables, encoded, strict=True):
        _report(table, each, limit)

    def choose_width(column: str, multiple: int) -> int:
        return min(batching.round_up(batching.measure_longest(encoded, column), multiple), most)

    length = choose_width("input_ids", pretrained.find_length_multiple(config))
    widths = dict.fromkeys(list_varying(job.task, list(encoded[0].columns)), length)
    if job.task == Task.SEQ2SEQ:
        widths["labels"] = choose_width("labels", 8)
    sets = [batching.pad(each, widths, tokenizer.pad_token_id) for each in encoded]
    epochs = options["epochs"]
    if job.task == Task.MASKED_LM:
        sets = [
            batching.mask_tokens(rows, tokenizer, options["seed"], copies)
            for rows, copies in zip(sets, (epochs, 1), strict=False)
        ]
        epochs = 1

    rows, size = sets[0], options["batch_size"]
    inputs = {key: (size, *rows[key].shape[1:]) for key in rows if key != batching.LENGTH}
    buckets = batching.choose_buckets(rows[batching.LENGTH], size, length)
    return Prepared(
        pretrained.Pretrained.configure(name, job.task, length, classes, tokenizer, revision),
        tokenizer,
        Shapes(inputs, buckets, list_varying(job.task, list(inputs))),
        sets,
        epochs,
    )
