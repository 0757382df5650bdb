"""Fine-tunes a model by name, or a module."""

import datetime
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np
import safetensors.torch
import torch

from memopt import cache, checking, compiling, option_files
from memopt.data import preparing, sources, splitting
from memopt.data.preferences import PairRows
from memopt.data.prepared import Prepared, Start
from memopt.data.tasks import Task
from memopt.data.tensors import TensorRows
from memopt.errors import MemoptError
from memopt.log import say
from memopt.models import saving, tokenizers
from memopt.models.encodings import Encoding
from memopt.models.prefetching import prefetch
from memopt.models.pretrained import Pretrained, balances_experts
from memopt.models.shards import WEIGHTS
from memopt.models.weights import Weights, expect_encodings
from memopt.options import DEFAULTS, LossOptions, Options, clean_options, spell_flag
from memopt.runtime import library
from memopt.training import (
    adapters,
    evaluating,
    folders,
    merging,
    metrics,
    programs,
    records,
    resuming,
)
from memopt.training.references import References
from memopt.training.resuming import Command, Data
from memopt.training.running import Run

# Gives the compiler's flags for a model.
_Speller = Callable[[torch.nn.Module], list[str]]


@dataclass(frozen=True)
class Result:
    """The last step's figures, and those of the saved weights' evaluation, if there was one."""

    out: Path
    steps: int
    loss: float
    eval_loss: float | None
    eval_accuracy: float | None
    # All of evaluation's, such as "eval_pearson".
    eval_metrics: Mapping[str, float | None] = field(default_factory=dict)
    # The step whose weights were saved, where a metric chose them.
    best_step: int | None = None


def _compile_and_find_weights(
    prepared: Prepared,
    program: Path,
    recipes: compiling.Recipes,
    spell_plan: _Speller,
    options: Options,
    shapes: compiling.Shapes,
) -> Weights:
    source = prepared.source

    def compile_model(model: torch.nn.Module, encodings: Mapping[str, Encoding]) -> None:
        arguments = compiling.export_cached(source, model, shapes, encodings)
        recipes.compile([*arguments, *spell_plan(model)], program)

    guessed = source.build_empty()
    expected = expect_encodings(source, guessed)
    # The check forks, which it should not do beside a thread.
    with checking.check_pretrained(source, prepared.sample, shapes), prefetch(source):
        # First, so that a model that does not fit is not downloaded.
        compile_model(guessed, expected)
        weights = Weights(source, options["seed"], options.get("allow_pickle", False))
        names = [dict(each.named_parameters()).keys() for each in (weights.model, guessed)]
        if names[0] != names[1] or weights.encodings != expected:
            compile_model(weights.model, weights.encodings)
    if source.quantization and "lora_rank" not in options:
        say("note: the quantized weights that train are decoded, and saved so; adapters keep them")
    return weights


def _compile_last_batch(
    prepared: Prepared,
    weights: Weights,
    work: Path,
    recipes: compiling.Recipes,
    spell_plan: _Speller,
    options: Options,
) -> dict[int, Path]:
    """Rows that filled it would count in the statistics of the batch."""
    rows, shapes = len(prepared.sets[0]) % options["batch_size"], prepared.shapes

    def compile_for_rows() -> Path:
        inputs = {name: (rows, *shape[1:]) for name, shape in shapes.inputs.items()}
        short = replace(shapes, inputs=inputs, packing=())
        arguments = compiling.export_cached(
            prepared.source, weights.model, short, weights.encodings
        )
        flags = [each for each in spell_plan(weights.model) if not each.startswith("--report=")]
        recipes.compile([*arguments, *flags], work / "short.mopt")
        return work / "short.mopt"

    found = rows and programs.try_shorter(compile_for_rows, rows, options["batch_size"], options)
    return {rows: found} if found else {}


def _find_start(name: str, options: Options, resumed: records.Record | None) -> Start:
    if resumed:
        revision = resumed.revision if resumed.model == name else None
        today = datetime.datetime.fromisoformat(resumed.started)
        return Start(
            revision, resumed.classes, resumed.vocabulary, resumed.task, resumed.has_tower, today
        )
    if "adapter" in options and (maker := adapters.find_run(options["adapter"])):
        revision = maker.revision if maker.model == name else None
        return Start(revision, maker.classes, maker.vocabulary, has_tower=maker.has_tower)
    return Start()


def _choose_defaults(source: Pretrained, options: Options) -> Options:
    has_adapters = "lora_rank" in options
    usual = adapters.choose_defaults(source.config) if has_adapters else Options()
    # TRL's rates. Those of other tasks would take the model far from its reference at once.
    return (
        usual | {"lr": 1e-5 if has_adapters else 1e-6} if source.task == Task.PREFERENCE else usual
    )


def _tune_pretrained(
    name: str, command: Command, out: Path, work: Path, earlier: records.Record | None
) -> None:
    options, program = compiling.choose_hardware(command.options), work / folders.PROGRAM
    resumed = earlier if options.get("resume") else None
    start = _find_start(name, options, resumed)
    prepared = preparing.prepare(name, command.list_sets(), options, start)
    usual = _choose_defaults(prepared.source, options)
    options = usual | options
    if prepared.source.task == Task.PREFERENCE and "adapter" in options:
        options = adapters.drop_own_dropout(options)
    evaluation = evaluating.plan_for_task(prepared, options) if prepared.sets[1:] else None

    def spell_plan(model: torch.nn.Module) -> list[str]:
        flags = compiling.spell_plan(prepared.source, model, options)
        answers = evaluation.answers if evaluation else None
        return flags + (answers.spell_flags(model) if answers else [])

    recipes = compiling.Recipes()
    work_for = partial(_compile_and_find_weights, prepared, program, recipes, spell_plan, options)
    source, weights = prepared.source, compiling.try_packed(work_for, prepared.shapes)
    if resumed:
        merging.refuse_other_weights(out, resumed, weights)

    record = records.Record(
        data=prepared.digest,
        cells=prepared.fingerprint,
        seed=options["seed"],
        options=resuming.keep_options(usual | command.options),
        started=start.today.isoformat(timespec="seconds"),
        tables=[sources.name_for_later(each) or "" for each in command.list_sets()],
        model=os.fspath(Path(name).resolve()) if Path(name).is_dir() else name,
        revision=source.revision,
        weights=weights.checkpoint.fingerprint(),
        task=source.task.value,
        classes=list(source.config.id2label.values()) if source.task.has_classes else [],
        length=max(prepared.shapes.lengths),
        vocabulary=source.vocabulary if source.stored_vocabulary else None,
        has_tower=source.has_tower,
    )

    def describe(new: Path) -> None:
        shutil.copyfile(program, new / folders.PROGRAM)
        tokenizers.save(prepared.tokenizer, new)
        saving.copy_companions(weights.folder, new)
        saving.amend_generation(source.config, new, prepared.end_of_turn, prepared.generation)

    run = Run(out, program, weights.find_map(), prepared.sets, options, record, earlier, describe)
    if programs.has_batch_norm(weights.model) or balances_experts(source.config):
        run.shorter = _compile_last_batch(prepared, weights, work, recipes, spell_plan, options)
    run.evaluation, run.replan = evaluation, recipes.replan
    if pairs := [each for each in prepared.sets if isinstance(each, PairRows)]:
        run.references = References(pairs, out, options)
    if library.find_rank(options.get("gpus", 1)):
        out.mkdir(parents=True, exist_ok=True)
        run.take_steps()
        return
    with run.train():
        if "lora_rank" not in options:
            merging.make_whole(out, weights)
            return
        if (out / folders.ADAPTER).exists():
            adapters.describe_base(out, record, weights.model)
        if source.task.has_classes or source.is_joined or source.stored_vocabulary:
            merging.merge_in_place(out, weights)


def _tune_module(
    model: torch.nn.Module, command: Command, out: Path, earlier: records.Record | None
) -> None:
    options = compiling.choose_hardware(command.options)
    if any(map(sources.name_for_later, command.list_sets())):
        raise TypeError("a module takes tensors, and a model's name takes files")
    for name in options.keys() & LossOptions.__annotations__.keys():
        raise MemoptError(f"{spell_flag(name)} does not apply to a module, which has its own loss")
    whole = [TensorRows(each) for each in command.list_sets()]
    sets = splitting.split_rows([*whole], options)
    evaluation = evaluating.plan_for_module(sets[1], options) if sets[1:] else None
    batch = whole[0].take_tensors(np.arange(options["batch_size"]) % len(whole[0]))
    digest, started = whole[0].hash_all(), datetime.datetime.now().isoformat(timespec="seconds")
    kept = resuming.keep_options(command.options)
    record = records.Record(digest, digest, options["seed"], kept, started)
    with closing(programs.Programs(model, batch, options)) as compiled:
        for rows in sets:
            compiled.find(len(rows) % options["batch_size"])
        with Run(
            out, compiled, None, sets, options, record, earlier, evaluation=evaluation
        ).train():
            # A resume may find the adapter written, and take no step.
            if hasattr(model, "peft_config") and (out / folders.ADAPTER).exists():
                adapters.describe_as_wrapped(out, model)


def _fill_defaults(command: Command) -> Command:
    options, is_wrapped = command.options, hasattr(command.model, "peft_config")
    if "adapter" in options and not is_wrapped:
        implied = adapters.infer_options(options["adapter"])
        options = implied | options | {"adapter": implied["adapter"]}
    if isinstance(command.model, torch.nn.Module) and (is_wrapped or "lora_rank" in options):
        options = adapters.choose_defaults(getattr(command.model, "config", None)) | options
    return replace(command, options=DEFAULTS | options)


def _tune(command: Command, out: Path, earlier: records.Record | None) -> None:
    if not command.options.get("resume"):
        folders.check_new(out, earlier.files if earlier else None)
    elif not (out / folders.CHECKPOINT).exists() and not (earlier and folders.has_result(out)):
        raise MemoptError(f"{out} has no checkpoint to resume from")
    if command.model is None or command.data is None:
        raise MemoptError(f"give {'a model' if command.model is None else '--data'} to train")
    evaluating.check_options(command.options, command.eval_data is not None)
    with cache.in_use(), tempfile.TemporaryDirectory() as work:
        if isinstance(command.model, str):
            _tune_pretrained(command.model, _fill_defaults(command), out, Path(work), earlier)
        else:
            _tune_module(command.model, _fill_defaults(command), out, earlier)


def _read_result(out: Path, rank: int | None) -> Result:
    saved = last = metrics.read_last(out, rank)
    if best := last.get("best_step"):
        saved = next((line for line in metrics.read_all(out, rank) if line["step"] == best), {})
    figures = {name: value for name, value in saved.items() if name.startswith("eval_")}
    loss, accuracy = map(figures.get, ("eval_loss", "eval_accuracy"))
    return Result(out, last["step"], last["loss"], loss, accuracy, figures, best)


def finetune(
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    data: Data | None = None,
    out: str | os.PathLike[str] | None = None,
    eval_data: Data | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Trains under a memory budget, and writes the result to the folder `out`.

    `model` is a name on the Hugging Face Hub or a folder, and the data then are tables: files,
    data sets of the Hub, Datasets, DataFrames or lists of dicts. Or it is a module that returns its
    loss, and the data then have a tensor for each of its arguments, with rows on the first axis, or
    such an item for each row. Unless it is given adapters, such a module ends with the new weights.

    The YAML file `config` stands in for arguments and options that are left out. With `resume`, so
    do the run's own model, tables and options.
    """
    if config is not None:
        arguments = {"model": model, "data": data, "out": out, "eval_data": eval_data}
        return finetune(**option_files.complete({**arguments, **options}, config))
    if out is None:
        raise TypeError("finetune needs the folder `out`")
    given, folder = clean_options(options, Options), Path(out)
    model = os.fspath(model) if isinstance(model, os.PathLike) else model
    command, earlier = Command(model, data, eval_data, given), records.read(folder)
    if earlier and given.get("resume"):
        command = resuming.recall(folder, earlier, command)
    if given.get("resume"):
        command = resuming.recall_version_1(folder, command)
    if not (earlier and given.get("resume") and resuming.is_finished(folder, earlier, given)):
        _tune(command, folder, earlier)
    if isinstance(model, torch.nn.Module) and (folder / WEIGHTS).exists():
        model.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS), strict=False)
    return _read_result(folder, library.find_rank(command.options.get("gpus", 1)))
