"""Checks a user's module: whole if there is time, and else on fewer rows and layers."""

import hashlib
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

import onnx
import onnx_ir as ir
import torch

from memopt.checking import cutting, verdicts
from memopt.checking.borrowing import borrow, widen
from memopt.checking.steps import Tensors, UncheckedError
from memopt.checking.trial import Trial, export_quietly
from memopt.options import Options, listed


def _list_thawed(model: torch.nn.Module, options: Options) -> list[str]:
    """Frozen parameters that the run trains all the same, or puts adapters beside."""
    globs = ["*"] if "lora_rank" in options else listed(options.get("train", []))
    return [
        name
        for name, weight in model.named_parameters()
        if weight.is_floating_point()
        and any(fnmatchcase(name, glob) or fnmatchcase(name, f"*.{glob}") for glob in globs)
    ]


def _digest_export(exported: onnx.ModelProto, model: torch.nn.Module) -> str:
    """Takes the weights out first, since a script draws them anew each time."""
    names = model.state_dict().keys()
    for tensor in exported.graph.initializer:
        if tensor.name in names:
            tensor.ClearField("raw_data")
    return hashlib.sha256(exported.SerializeToString()).hexdigest()


def _digest_batch(batch: Tensors) -> str:
    digest = hashlib.sha256()
    for name, column in batch.items():
        digest.update(name.encode() + widen(column).numpy().tobytes())
    return digest.hexdigest()


def _check_cut(
    model: torch.nn.Module, batch: Tensors, graph: Path | None, digest: str, options: Options
) -> None:
    """Without a `graph`, the module is exported again for this batch."""
    with borrow(model, _list_thawed(model, options)) as loan:
        trial = Trial(loan, batch, options.get("loss"))

        def compare() -> None:
            with tempfile.TemporaryDirectory() as work:
                if graph is None:
                    loan.load(loan.values)
                    given = {n: widen(c) for n, c in batch.items()}
                    if "loss" in options:
                        del given["labels"]
                    export_quietly(model, given, Path(work, "model.onnx"))
                trial.compare(type(model).__name__, graph or Path(work, "model.onnx"))

        # The export alone would not do as a key: what it leaves out is what a check looks for.
        verdicts.remember((digest, trial.theirs.log, _digest_batch(batch)), compare)


def check_cut_down(model: torch.nn.Module, batch: Tensors, graph: Path, options: Options) -> str:
    """Returns what was checked, for the log."""
    rows, exported = len(next(iter(batch.values()))), onnx.load(graph, load_external_data=False)
    digest, errors = _digest_export(exported, model), []
    for cut in cutting.list_cuts(model, ir.from_proto(exported).graph, rows):
        part = {name: column[: cut.rows] for name, column in batch.items()}
        try:
            with cutting.leave_out(model, cut.blocks):
                is_whole = cut == cutting.Cut(rows)
                _check_cut(model, part, graph if is_whole else None, digest, options)
        # It may count on its number of rows or layers.
        except UncheckedError as error:
            errors.append(error)
        else:
            without = f", without {len(cut.blocks)} repeated layers" * bool(cut.blocks)
            return f"{cut.rows} row{'s' * (cut.rows > 1)}{without}"
    raise errors[0] if errors else UncheckedError("it is too large to check in a few seconds")
