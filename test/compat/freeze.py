"""Writes today's formats into a new folder. The folders that are there never change.

usage: PYTHONPATH=test/support python test/compat/freeze.py test/compat/VERSION
"""

import shutil
import sys
import tempfile
from pathlib import Path

import memopt

from models import padded_rows, tiny_llama
from tools import Run, call, write_rows

SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
RECIPE = ("--device=cpu", "--no-shuffle", "--schedule=constant", "--lr=0.01")


def make_model():
    return tiny_llama(**SIZES, **HEADS)


def freeze(folder, work):
    folder.mkdir()
    model, rows = make_model(), padded_rows(4, 8)
    memopt.export(model, rows, work / "model.onnx")
    call("import", work / "model.onnx", "-o", folder / "model.mlir")
    # The weights come with --weights, since no path is the same on every machine.
    text = (folder / "model.mlir").read_text().replace(str(work), "/absent")
    (folder / "model.mlir").write_text(text)
    # For this card a program holds its kernels as source only, which is smaller.
    # The budget must also hold on the GPU that runs the tests.
    options = ("--target=v100", "--precision=fp32", "--budget=1GiB")
    call("compile", folder / "model.mlir", *options, "-o", folder / "model.mopt")
    tensors = model.state_dict() | dict(model.named_buffers())
    weights = write_rows(tensors, folder / "weights.safetensors")
    data = write_rows(rows, folder / "rows.safetensors")
    options = ("--weights", weights, *RECIPE, "--steps=2", "--save-every=2")
    run = Run(folder / "model.mopt", data, work / "run", *options)
    shutil.copy(run.out / "checkpoint.safetensors", folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        freeze(Path(sys.argv[1]), Path(scratch))
