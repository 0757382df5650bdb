"""Pads encoded rows into tensors, and chooses the lengths to compile for."""

from typing import Any

import numpy as np
import torch
import transformers

from memopt.data.encoding import Encoded
from memopt.data.labels import IGNORED

Rows = dict[str, torch.Tensor]
# The runtime takes a batch's bucket from this column.
LENGTH = "memopt.length"


def round_up(length: int, multiple: int = 8) -> int:
    return -(-length // multiple) * multiple


def measure_longest(sets: list[Encoded], column: str) -> int:
    return max(len(row) for each in sets for row in each.columns[column])


def pad(encoded: Encoded, widths: dict[str, int], pad_id: int, on_left: bool = False) -> Rows:
    """Labels are padded by position, so an end token that also pads stays a label."""
    rows = {LENGTH: torch.tensor([len(ids) for ids in encoded.columns["input_ids"]])}
    for name, column in encoded.columns.items():
        if name not in widths:
            rows[name] = torch.tensor(column)
            continue
        fill = {"input_ids": pad_id, "labels": IGNORED}.get(name, 0)
        padded: np.ndarray = np.full((len(column), widths[name]), fill, dtype=np.int32)
        for index, row in enumerate(column):
            start = widths[name] - len(row) if on_left else 0
            padded[index, start : start + len(row)] = row
        rows[name] = torch.from_numpy(padded)
    if on_left:
        rows[LENGTH].fill_(widths["input_ids"])
    return rows


def mask_tokens(rows: Rows, tokenizer: Any, seed: int, copies: int = 1) -> Rows:
    """Each copy of the rows has other masks, as each of the Trainer's epochs does."""
    rows = {name: torch.cat([column] * copies) for name, column in rows.items()}
    is_special = torch.isin(rows["input_ids"], torch.tensor(tokenizer.all_special_ids))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        ids, labels = transformers.DataCollatorForLanguageModeling(tokenizer).torch_mask_tokens(
            rows["input_ids"].long(), is_special | (rows["attention_mask"] == 0)
        )
    return rows | {"input_ids": ids, "labels": labels}


def choose_buckets(lengths: torch.Tensor, batch_size: int, longest: int) -> list[int]:
    """The lengths that most shuffled batches fit in, where each saves a quarter or more."""
    buckets = [longest]
    for share_of_batches in (0.98, 0.85, 0.5):
        length = np.quantile(lengths.numpy(), share_of_batches ** (1 / batch_size), method="higher")
        if round_up(int(length)) <= 0.75 * buckets[-1]:
            buckets.append(round_up(int(length)))
    return buckets
