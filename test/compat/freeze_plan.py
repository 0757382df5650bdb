"""Keeps a planned module with loops and many kinds of kernel. Those there never change.

usage: PYTHONPATH=test/support python test/compat/freeze_plan.py test/compat/VERSION/plan
"""

import lzma
import sys
import tempfile
from pathlib import Path

import memopt
import torch
from torch import nn
from torch.nn import functional

from tools import call, write_rows


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(12, 8)
        self.convolution = nn.Conv1d(8, 8, 3, padding=2, dilation=2, groups=2)
        self.lstm = nn.LSTM(8, 4, batch_first=True, bidirectional=True)
        self.head = nn.Linear(8, 12)

    def forward(self, tokens, labels):
        slid = self.convolution(self.embedding(tokens).mT)
        states = self.lstm(functional.max_pool1d(slid, 3, 1, 1).mT)[0]
        heads = states.unflatten(2, (2, 4)).transpose(1, 2)
        seen = (tokens > 0)[:, None, None]
        mixed = functional.scaled_dot_product_attention(heads, heads, heads, seen)
        logits = self.head(mixed.transpose(1, 2).flatten(2).cumsum(1))
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def freeze(folder, work):
    folder.mkdir()
    torch.manual_seed(0)
    model = Tagger()
    rows = {"tokens": torch.randint(12, (4, 16)), "labels": torch.randint(12, (4, 16))}
    memopt.export(model, rows, work / "model.onnx")
    call("import", work / "model.onnx", "-o", work / "model.mlir")
    call("opt", work / "model.mlir", "--target=cpu", "--budget=min", "-o", work / "planned.mlir")
    text = (work / "planned.mlir").read_text().replace(str(work), "/absent")
    (folder / "planned.mlir.xz").write_bytes(lzma.compress(text.encode()))
    write_rows(model.state_dict(), folder / "weights.safetensors")
    write_rows(rows, folder / "rows.safetensors")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        freeze(Path(sys.argv[1]), Path(scratch))
