"""Tells the user, before the first step, what is about to train."""

from collections import Counter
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
    used = job.list_used(table)
    inputs = [*job.texts, *(name for name in used if name not in {*job.texts, job.label})]
    say(quote(f"{job.task} from {', '.join(inputs)}" + (f" to {job.label}" if job.label else "")))
    if unused := [name for name in table.columns if name not in used]:
        say(f"columns not used: {quote(', '.join(unused), 2000)}")
    if job.task == Task.CAUSAL_LM and job.label and tokenizer.chat_template:
        say("note: these train as plain text; --task=chat puts them in the model's chat template")


def tell_rows(table: Table, task: Task, encoded: Encoded, tokenizer: Any, limit: int) -> None:
    cut = f", of which {encoded.truncated} are truncated to {limit} tokens"
    say(f"{table.path}: {len(encoded.columns['input_ids'])} rows{cut * bool(encoded.truncated)}")
    for reason, places in encoded.left_out.items():
        where = f", the first at {places[0]}" if places[0] else ""
        say(f"warning: left out {count(len(places), 'row')} with {reason}{where}")
    # Where the unknown token also ends a text, it is no sign of a loss.
    if (unknown := tokenizer.unk_token_id) in {
        None,
        tokenizer.eos_token_id,
        tokenizer.bos_token_id,
    }:
        return
    has_words = task.is_causal or task == Task.SEQ2SEQ
    parts = {"input": "input_ids"} | ({"target": "labels"} if has_words else {})
    for part, name in parts.items():
        if holders := sum(unknown in row for row in encoded.columns[name]):
            say(
                f"warning: {count(holders, part)} hold{'s' * (holders == 1)} {tokenizer.unk_token},"
                " in place of characters that the tokenizer lacks"
            )


def tell_classes(
    table: Table, job: Job, encoded: Encoded, rows: batching.Rows, classes: labels.Classes
) -> None:
    found = rows["labels"]
    if job.task == Task.REGRESSION:
        say(f"scores from {found.min():g} to {found.max():g}, with a mean of {found.mean():g}")
        return
    indices = found.nonzero()[:, 1] if job.task == Task.MULTI_LABEL else found.flatten()
    counts = Counter(indices.tolist())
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
    if absent and NO_LABEL in encoded.left_out:
        say(f"note: {quote(', '.join(absent))} is read as no label, unless --classes has it")


def _mark(text: str) -> str:
    return f"⟦{text}⟧"


def tell_example(task: Task, rows: batching.Rows, tokenizer: Any, classes: list[str]) -> None:
    def decode(ids: list[int]) -> str:
        return quote(tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    is_token = torch.arange(rows["input_ids"].shape[1]) < rows[batching.LENGTH][0]
    if "attention_mask" in rows:
        is_token = rows["attention_mask"][0] != 0
    ids, target = rows["input_ids"][0, is_token].tolist(), rows["labels"][0]
    if task == Task.SEQ2SEQ:
        pieces = [decode(ids), " → ", _mark(decode(target[target != IGNORED].tolist()))]
    elif task == Task.REGRESSION:
        pieces = [decode(ids), " → ", _mark(f"{target.item():g}")]
    elif task.labels_rows:
        chosen = target.nonzero().flatten().tolist() if task.has_scores else [target.item()]
        pieces = [decode(ids), " → ", _mark(quote(", ".join(classes[at] for at in chosen)))]
    elif task.is_causal:
        # Nothing comes before the first token to predict it.
        pairs = zip(ids, [IGNORED, *target[is_token].tolist()[1:]], strict=True)
        runs = groupby(pairs, key=lambda pair: pair[1] != IGNORED)
        texts = [(has_loss, decode([token for token, _ in run])) for has_loss, run in runs]
        pieces = [_mark(text) if has_loss else text for has_loss, text in texts]
    else:
        name = classes.__getitem__ if classes else tokenizer.convert_ids_to_tokens
        tokens = zip(tokenizer.convert_ids_to_tokens(ids), target[is_token].tolist(), strict=True)
        pieces = [
            quote(token + (_mark(name(label)) if label != IGNORED else "")) + " "
            for token, label in tokens
        ]
    shown = "".join(pieces[:_MOST_PIECES_SHOWN]).strip() + " …" * (len(pieces) > _MOST_PIECES_SHOWN)
    say(f"the first row, with the loss on {_mark('this')}:\n  {shown}")
