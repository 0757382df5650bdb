"""Fine-tunes a model by name, or a module."""

import datetime
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

import safetensors.torch
import torch

from memopt import binaries, cache, checking, compiling
from memopt.data import preparing
from memopt.errors import MemoptError
from memopt.exporting import export
from memopt.log import say
from memopt.models import saving
from memopt.models.shards import WEIGHTS
from memopt.models.weights import Weights
from memopt.options import ADAPTER_RATE, DEFAULTS, Options, PlanOptions, clean_options, spell_flags
from memopt.training import (
    adapters,
    folders,
    launchers,
    merging,
    metrics,
    records,
    resuming,
    scores,
)
from memopt.training.resuming import Command, Data
from memopt.training.running import Run, write_sets


@dataclass(frozen=True)
class Result:
    """The last step's figures. Those of evaluation need `eval_data`."""

    out: Path
    steps: int
    loss: float
    eval_loss: float | None
    eval_accuracy: float | None
    # All of evaluation's, such as "eval_pearson".
    eval_metrics: Mapping[str, float | None] = field(default_factory=dict)


def _compile_and_find_weights(
    prepared: preparing.Prepared, program: Path, options: Options
) -> Weights:
    source = prepared.source

    def compile_model(model: torch.nn.Module) -> None:
        arguments = compiling.export_cached(source, model, prepared.shapes)
        compiling.compile_cached(
            [*arguments, *compiling.spell_plan(source, model, options)], program
        )

    # First, so that a model that does not fit is not downloaded.
    compile_model(guessed := source.build_empty())
    weights = Weights(source, options["seed"], options.get("allow_pickle", False))
    if dict(weights.model.named_parameters()).keys() != dict(guessed.named_parameters()).keys():
        compile_model(weights.model)
    return weights


def _find_start(name: str, options: Options, resumed: records.Record | None) -> preparing.Start:
    if resumed:
        revision = resumed.revision if resumed.model == name else None
        today = datetime.datetime.fromisoformat(resumed.started)
        return preparing.Start(revision, resumed.classes, resumed.vocabulary, resumed.task, today)
    if "adapter" in options and (maker := adapters.find_run(options["adapter"])):
        revision = maker.revision if maker.model == name else None
        return preparing.Start(revision, maker.classes, maker.vocabulary)
    return preparing.Start()


def _report_scores(out: Path, prepared: preparing.Prepared) -> None:
    if (path := out / folders.PREDICTIONS).exists():
        logits = safetensors.torch.load_file(path)["logits"]
        found = scores.measure(prepared.source.task, logits, prepared.sets[1]["labels"])
        metrics.add_to_last(out, {f"eval_{name}": value for name, value in found.items()})
        path.unlink()
        say("  ".join(f"{name} {value:.4f}" for name, value in found.items() if value is not None))


def _tune_pretrained(
    name: str, command: Command, out: Path, work: Path, earlier: records.Record | None
) -> None:
    paths = [each for each in command.list_sets() if not isinstance(each, Mapping)]
    if len(paths) < len(command.list_sets()):
        raise TypeError("a model's name takes files, and a module takes tensors")
    options, program = compiling.choose_hardware(command.options), work / folders.PROGRAM
    resumed = earlier if options.get("resume") else None
    start = _find_start(name, options, resumed)
    prepared = preparing.prepare(name, paths, options, start)
    with checking.check_pretrained(prepared.source, prepared.sets[0], prepared.shapes):
        source, weights = prepared.source, _compile_and_find_weights(prepared, program, options)
    if resumed:
        merging.refuse_other_weights(out, resumed, weights)

    flags, digest = write_sets(prepared.sets, work)
    flags.append(f"--weights={weights.find_map()}")
    is_scored = source.task.has_scores and len(paths) > 1
    flags += ["--predict-eval"] * is_scored
    record = records.Record(
        data=digest,
        cells=prepared.fingerprint,
        seed=options["seed"],
        options=resuming.keep_options(command.options),
        started=start.today.isoformat(timespec="seconds"),
        tables=list(map(os.path.abspath, paths)),
        model=os.fspath(Path(name).resolve()) if Path(name).is_dir() else name,
        revision=source.revision,
        weights=weights.checkpoint.fingerprint(),
        task=source.task.value,
        classes=list(source.config.id2label.values()) if source.task.has_classes else [],
        length=max(prepared.shapes.lengths),
        vocabulary=source.vocabulary if source.stored_vocabulary else None,
    )

    def describe(new: Path) -> None:
        shutil.copyfile(program, new / folders.PROGRAM)
        prepared.tokenizer.save_pretrained(new)
        saving.copy_companions(weights.folder, new)
        if prepared.end_of_turn is not None:
            saving.add_end_token(source.config, new, prepared.end_of_turn)

    run = Run(out, program, options | {"epochs": prepared.epochs}, record, earlier, describe)
    if launchers.find_rank(options.get("gpus", 1)):
        run.call(*flags)
        return
    with run.train(*flags):
        if is_scored:
            _report_scores(out, prepared)
        if "lora_rank" not in options:
            merging.make_whole(out, weights)
            return
        if (out / folders.ADAPTER).exists():
            adapters.describe_base(out, record, weights.model, options.get("adapter"))
        if source.task.has_classes or source.is_joined or source.stored_vocabulary:
            merging.merge_in_place(out, weights)


def _tune_module(
    model: torch.nn.Module, command: Command, out: Path, work: Path, earlier: records.Record | None
) -> None:
    options, program = compiling.choose_hardware(command.options), work / folders.PROGRAM
    if launchers.find_rank(options.get("gpus", 1)) is not None:
        raise MemoptError(
            "each process would export a module of its own; call finetune once, without a"
            " launcher, or export the module and launch memopt-run"
        )
    tensors = [each for each in command.list_sets() if isinstance(each, Mapping)]
    if len(tensors) < len(command.list_sets()):
        raise TypeError("a module takes tensors, and a model's name takes files")
    if hasattr(model, "peft_config"):
        adapters.check_wrapped(model)
    picked = torch.arange(options["batch_size"])
    batch = {name: column[picked % len(column)] for name, column in tensors[0].items()}
    given = {n: column for n, column in batch.items() if n != "labels" or "loss" not in options}
    graph = program.with_suffix(".onnx")
    export(model, given, graph)
    binaries.run_tool("compile", graph, *spell_flags(options, PlanOptions), "-o", program)
    checking.check_module(model, batch, graph, options)
    flags, digest = write_sets(tensors, work)
    started = datetime.datetime.now().isoformat(timespec="seconds")
    kept = resuming.keep_options(command.options)
    record = records.Record(digest, digest, options["seed"], kept, started)
    with Run(out, program, options, record, earlier).train(*flags):
        if hasattr(model, "peft_config") and (out / folders.ADAPTER).exists():
            adapters.describe_as_wrapped(out, model)


def _fill_defaults(command: Command) -> Command:
    options, is_wrapped = command.options, hasattr(command.model, "peft_config")
    if "adapter" in options and not is_wrapped:
        implied = adapters.infer_options(options["adapter"])
        options = implied | options | {"adapter": implied["adapter"]}
    rate: Options = {"lr": ADAPTER_RATE} if is_wrapped or "lora_rank" in options else {}
    return replace(command, options=DEFAULTS | rate | options)


def _tune(command: Command, out: Path, earlier: records.Record | None) -> None:
    if not command.options.get("resume"):
        folders.check_new(out, earlier.files if earlier else None)
    elif not (out / folders.CHECKPOINT).exists() and not (earlier and folders.has_result(out)):
        raise MemoptError(f"{out} has no checkpoint to resume from")
    if command.model is None or command.data is None:
        raise MemoptError(f"give {'a model' if command.model is None else '--data'} to train")
    with cache.in_use(), tempfile.TemporaryDirectory() as work:
        if isinstance(command.model, str):
            _tune_pretrained(command.model, _fill_defaults(command), out, Path(work), earlier)
        else:
            _tune_module(command.model, _fill_defaults(command), out, Path(work), earlier)


def finetune(
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    data: Data | None = None,
    out: str | os.PathLike[str] | None = None,
    eval_data: Data | None = None,
    **options: Unpack[Options],
) -> Result:
    """Trains under a memory budget, and writes the result to the folder `out`.

    `model` is a name on the Hugging Face Hub or a folder, and the data then are tables. Or it is a
    module that returns its loss, and the data then have a tensor for each of its arguments, with
    rows on the first axis. Unless it is given adapters, such a module ends with the new weights.

    With `resume`, the run's own model, tables and options stand in for those that are left out.
    """
    if out is None:
        raise TypeError("finetune needs the folder `out`")
    given, folder = clean_options(options, Options), Path(out)
    model = os.fspath(model) if isinstance(model, os.PathLike) else model
    command, earlier = Command(model, data, eval_data, given), records.read(folder)
    if earlier and given.get("resume"):
        command = resuming.recall(folder, earlier, command)
    if not (earlier and given.get("resume") and resuming.is_finished(folder, earlier, given)):
        _tune(command, folder, earlier)
    if isinstance(model, torch.nn.Module) and (folder / WEIGHTS).exists():
        model.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS), strict=False)
    last = metrics.read_last(folder, launchers.find_rank(command.options.get("gpus", 1)))
    figures = {name: value for name, value in last.items() if name.startswith("eval_")}
    loss, accuracy = map(figures.get, ("eval_loss", "eval_accuracy"))
    return Result(folder, last["step"], last["loss"], loss, accuracy, figures)
