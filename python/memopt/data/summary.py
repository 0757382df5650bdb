"""Tells the user, before the first step, what is about to train."""

import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch

from memopt.data import batching, labels
from memopt.data.encoding import NO_LABEL, Encoded
from memopt.data.jobs import Job
from memopt.data.labels import IGNORED
from memopt.data.tables import Table
from memopt.data.tasks import Task
from memopt.log import count, quote, say

_MOST_CLASSES_SHOWN, _MOST_PIECES_SHOWN = 100, 40


def tell_job(table: Table, job: Job, tokenizer: Any) -> None:
    used, targets = job.list_used(table), job.list_targets()
    inputs = [*job.texts, *(name for name in used if name not in {*job.texts, *targets})]
    read = ", ".join(inputs) or "what both answers start with"
    say(quote(f"{job.task} from {read}" + f" to {' over '.join(targets)}" * bool(targets)))
    if unused := [name for name in table.columns if name not in used]:
        say(f"columns not used: {quote(', '.join(unused), 2000)}")
    if job.task == Task.CAUSAL_LM and job.label and tokenizer.chat_template:
        say("note: these train as plain text; --task=chat puts them in the model's chat template")
    if job.task == Task.PREFERENCE and not job.pairs_chats and tokenizer.chat_template:
        say("note: these train as plain text; lists of messages would take the chat template")


@dataclass
class Tally:
    """What the parts of an encoded table hold together."""

    task: Task
    unknown_token: int | None
    rows: int = 0
    truncated: int = 0
    highest_token: int = 0
    # Pairs whose two rows are the same.
    ties: int = 0
    # The places of the table's rows that do not train, by what they have.
    left_out: dict[str, list[str]] = field(default_factory=dict)
    # The rows that hold the unknown token, by column; and how often each class or score occurs.
    unknown: Counter[str] = field(default_factory=Counter)
    labels: Counter[float] = field(default_factory=Counter)

    def add(self, part: Encoded) -> None:
        self.rows += len(part.columns["input_ids"])
        self.truncated += part.truncated
        if self.task == Task.PREFERENCE:
            rows = part.columns["input_ids"]
            self.ties += sum(map(operator.eq, rows[::2], rows[1::2]))
        for name in part.columns.keys() & {"input_ids", *["labels"] * (not self.task.has_classes)}:
            self.highest_token = max(self.highest_token, *map(max, part.columns[name]))
            self.unknown[name] += sum(self.unknown_token in row for row in part.columns[name])
        for row in part.columns["labels"] if self.task.has_classes else []:
            if self.task == Task.MULTI_LABEL:
                row = [index for index, holds in enumerate(row) if holds]
            self.labels.update(row if isinstance(row, list) else [row])


def tell_counts(table: Table, tally: Tally, limit: int = 0) -> None:
    cut = f", of which {tally.truncated} are truncated to {limit} tokens"
    size = (
        count(tally.rows // 2, "pair")
        if tally.task == Task.PREFERENCE
        else count(tally.rows, "row")
    )
    say(f"{table.path}: {size}{cut * bool(tally.truncated)}")
    if tally.ties:
        say(f"warning: the answers of {count(tally.ties, 'pair')} are the same, and teach nothing")
    for reason, places in tally.left_out.items():
        where = f", the first at {places[0]}" if places[0] else ""
        say(f"warning: left out {count(len(places), 'row')} with {reason}{where}")


def tell_rows(table: Table, tally: Tally, tokenizer: Any, limit: int) -> None:
    tell_counts(table, tally, limit)
    # Where the unknown token also ends a text, it is no sign of a loss.
    if tokenizer.unk_token_id in {tokenizer.eos_token_id, tokenizer.bos_token_id}:
        return
    for part, name in {"input": "input_ids", "target": "labels"}.items():
        if holders := tally.unknown[name]:
            say(
                f"warning: {count(holders, part)} hold{'s' * (holders == 1)} {tokenizer.unk_token},"
                " in place of characters that the tokenizer lacks"
            )


def tell_classes(table: Table, job: Job, tally: Tally, classes: labels.Classes) -> None:
    counts = tally.labels
    if job.task == Task.REGRESSION:
        mean = sum(score * times for score, times in counts.items()) / counts.total()
        say(f"scores from {min(counts):g} to {max(counts):g}, with a mean of {mean:g}")
        return
    listed = [f"{quote(name, 60)} ({counts[at]})" for at, name in enumerate(classes.names)]
    rest = len(listed) - _MOST_CLASSES_SHOWN
    shown = ", ".join(listed[:_MOST_CLASSES_SHOWN]) + f" and {rest} more" * (rest > 0)
    say(f"{len(listed)} classes: {shown}")
    assert job.label is not None
    spelled = {name for row in labels.read_names(table, job.label, job.task) for name in row or []}
    spellings: dict[int | None, list[str]] = {}
    for name in sorted(spelled):
        spellings.setdefault(classes.find(name), []).append(name)
    merged = [" = ".join(names) for at, names in spellings.items() if names[1:] and at != IGNORED]
    if merged and not table.class_names:
        say(f"note: these spell one class each: {quote(', '.join(merged))}")
    if classes.are_numbered and not classes.are_given and not table.class_names:
        meant = ", ".join(f"{at} is {name}" for at, name in enumerate(classes.names))
        say(f"warning: the labels are numbers, so {quote(meant)}; if not, name them with --classes")
    absent = sorted(name for name in spelled if name and classes.find(name) == IGNORED)
    if absent and NO_LABEL in tally.left_out:
        say(f"note: {quote(', '.join(absent))} is read as no label, unless --classes has it")


def tell_first_row(shown: str) -> None:
    say(f"the first row, with the loss on {mark('this')}:\n  {shown}")


def mark(text: str) -> str:
    return f"⟦{text}⟧"


def tell_example(
    task: Task, rows: Mapping[str, torch.Tensor], tokenizer: Any, classes: list[str]
) -> None:
    def decode(ids: list[int]) -> str:
        return quote(tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    is_token = torch.arange(rows["input_ids"].shape[1]) < rows[batching.LENGTH][0]
    if "attention_mask" in rows:
        is_token = rows["attention_mask"][0] != 0
    ids, target = rows["input_ids"][0, is_token].tolist(), rows["labels"][0]
    if task == Task.SEQ2SEQ:
        pieces = [decode(ids), " → ", mark(decode(target[target != IGNORED].tolist()))]
    elif task == Task.REGRESSION:
        pieces = [decode(ids), " → ", mark(f"{target.item():g}")]
    elif task.labels_rows:
        chosen = target.nonzero().flatten().tolist() if task.has_scores else [target.item()]
        pieces = [decode(ids), " → ", mark(quote(", ".join(classes[at] for at in chosen)))]
    elif task.is_causal:
        # Nothing comes before the first token to predict it.
        pairs = zip(ids, [IGNORED, *target[is_token].tolist()[1:]], strict=True)
        runs = groupby(pairs, key=lambda pair: pair[1] != IGNORED)
        texts = [(has_loss, decode([token for token, _ in run])) for has_loss, run in runs]
        pieces = [mark(text) if has_loss else text for has_loss, text in texts]
    else:
        name = classes.__getitem__ if classes else tokenizer.convert_ids_to_tokens
        tokens = zip(tokenizer.convert_ids_to_tokens(ids), target[is_token].tolist(), strict=True)
        pieces = [
            quote(token + (mark(name(label)) if label != IGNORED else "")) + " "
            for token, label in tokens
        ]
    shown = "".join(pieces[:_MOST_PIECES_SHOWN]).strip() + " …" * (len(pieces) > _MOST_PIECES_SHOWN)
    tell_first_row(shown)
