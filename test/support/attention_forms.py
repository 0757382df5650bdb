"""Attention as models write it.

A row's queries, keys and values are entries of trained tables, so the tables' gradients are theirs.
"""

import math
from dataclasses import dataclass, replace

import torch

from models import export_plainly

CLASSES = 8


@dataclass(frozen=True)
class Form:
    key_size: int = 64
    value_size: int | None = None
    heads: int = 2
    key_heads: int = 1
    # How far before and after its query a key may lie.
    behind: float = math.inf
    ahead: float = 0
    softcap: float | None = None
    has_sinks: bool = False
    dropout: float = 0.0
    lengths: tuple = (200, 70, 1, 129)


class Attention(torch.nn.Module):
    def __init__(self, form, tokens):
        super().__init__()
        self.form, value_size = form, form.value_size or form.key_size
        self.query = torch.nn.Embedding(tokens, form.heads * form.key_size)
        self.key = torch.nn.Embedding(tokens, form.key_heads * form.key_size)
        self.value = torch.nn.Embedding(tokens, form.key_heads * value_size)
        self.sinks = torch.nn.Parameter(torch.randn(form.heads)) if form.has_sinks else None
        self.head = torch.nn.Linear(form.heads * value_size, CLASSES, bias=False)

    def split_heads(self, table, ids, heads):
        apart = table(ids).view(*ids.shape, heads, -1).transpose(1, 2)[:, :, None]
        return apart.expand(-1, -1, self.form.heads // heads, -1, -1).flatten(1, 2)

    def find_visible(self, mask):
        form, positions = self.form, torch.arange(mask.shape[1])
        lead, visible = positions - positions[:, None], mask.bool()[:, None, None]
        if form.behind == form.ahead:
            return visible & (lead.abs() <= form.behind)
        if form.behind < math.inf:
            visible = visible & (lead >= -form.behind)
        return visible & (lead <= form.ahead) if form.ahead < math.inf else visible

    def forward(self, ids, mask, labels):
        form = self.form
        query = self.split_heads(self.query, ids, form.heads)
        key, value = (self.split_heads(x, ids, form.key_heads) for x in (self.key, self.value))
        scores = query @ key.transpose(2, 3) / math.sqrt(form.key_size)
        if form.softcap:
            scores = torch.tanh(scores / form.softcap) * form.softcap
        scores = scores.masked_fill(~self.find_visible(mask), -1e35)
        if form.has_sinks:
            sinks = self.sinks.view(1, -1, 1, 1).expand(len(ids), -1, ids.shape[1], -1)
            scores = torch.cat([scores, sinks], -1)
            weights = (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1]
        else:
            weights = scores.softmax(-1)
        weights = torch.nn.functional.dropout(weights, form.dropout, form.dropout > 0)
        logits = self.head((weights @ value).transpose(1, 2).flatten(2))
        # Small, so that fp16's first loss scale holds.
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()) / 8


def make_case(form):
    """The model, and a batch of the form's lengths."""
    torch.manual_seed(0)
    mask = torch.arange(max(form.lengths)) < torch.tensor(form.lengths)[:, None]
    labels = torch.randint(CLASSES, mask.shape).masked_fill(~mask, -100)
    ids = torch.arange(mask.numel()).view(mask.shape)
    return Attention(form, mask.numel()), {"ids": ids, "mask": mask.long(), "labels": labels}


def export_for_any_length(form, path):
    """The tools then need --dim=length=N. Its tables have eight entries for each row."""
    model, batch = make_case(replace(form, lengths=(8,) * len(form.lengths)))
    axes = {name: {1: "length"} for name in batch}
    return export_plainly(model, batch, path, dynamo=False, dynamic_axes=axes)
