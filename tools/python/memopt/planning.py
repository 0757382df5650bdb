"""Says whether a model will fit, and how fast, from its config alone."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

import torch

from memopt import binaries, compiling, exporting
from memopt.data import preparing, tasks
from memopt.models import pretrained
from memopt.options import DEFAULTS, InputOptions, Options, PlanOptions, check_options, spell_flags

_USUAL_LENGTH = 512


def _describe(name: str, options: Options) -> tuple[pretrained.Pretrained, compiling.Shapes]:
    config = pretrained.load_config(name)
    task = tasks.choose_plain_task(config)
    task = tasks.parse_task(options["task"]) if "task" in options else task
    length = options.get("max_length", min(_USUAL_LENGTH, pretrained.find_length_limit(config)))
    names = ["input_ids", "attention_mask", "labels"]
    if task in {tasks.Task.CAUSAL_LM, tasks.Task.CHAT}:
        names.remove("attention_mask")
    inputs: dict[str, tuple[int, ...]] = dict.fromkeys(names, (options["batch_size"], length))
    if task == tasks.Task.CLASSIFICATION:
        inputs["labels"] = (options["batch_size"],)
    classes = [str(index) for index in range(max(config.num_labels, 2))]
    source = pretrained.Pretrained.configure(name, task, length, classes)
    return source, compiling.Shapes(inputs, [length], preparing.list_varying(task, names))


def _plan(arguments: list[str], flags: list[str], work: Path, options: Options) -> dict[str, Any]:
    report = work / "plan.json"
    if page := options.get("report"):
        binaries.run_tool("opt", *arguments, *flags, "-o", work / "planned.mlir")
        if page.lower().endswith(".json"):
            return dict(json.loads(Path(page).read_text()))
        arguments, flags = [str(work / "planned.mlir")], []
    binaries.run_tool("opt", *arguments, *flags, f"--report={report}")
    return dict(json.loads(report.read_text()))


def plan(
    model: str | os.PathLike[str] | torch.nn.Module,
    batch: Mapping[str, torch.Tensor] | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """The memory report, for a model's name or for a module and an example batch.

    It needs no GPU and no weights. Raises DoesNotFitError if the budget is too small.
    """
    check_options(options, InputOptions, PlanOptions)
    chosen = compiling.choose_hardware(DEFAULTS | options, needs_card=False)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        if isinstance(model, str | os.PathLike):
            source, shapes = _describe(os.fspath(model), chosen)
            empty = source.build_empty()
            arguments = compiling.export_cached(source, empty, shapes)
            return _plan(arguments, compiling.spell_plan(source, empty, chosen), work, chosen)
        if batch is None:
            raise TypeError("a module needs an example batch")
        exporting.export(model, batch, work / "model.onnx")
        return _plan([str(work / "model.onnx")], spell_flags(chosen, PlanOptions), work, chosen)


def export_pretrained(name: str, path: Path, options: Options) -> None:
    """Writes a model by name for the tools, without its weights."""
    source, shapes = _describe(name, DEFAULTS | options)
    model = source.build_empty()
    path.write_bytes(Path(compiling.export_cached(source, model, shapes)[0]).read_bytes())
    compiling.say(f"wrote {path}; memopt-run takes its weights with --weights")
