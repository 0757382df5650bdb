"""Fine-tunes a model by name, or a module."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import safetensors.torch
import torch

from memopt import binaries, checking, compiling
from memopt.data import preparing
from memopt.errors import MemoptError, attempt
from memopt.exporting import export
from memopt.models.weights import find_weights, list_untied
from memopt.options import DEFAULTS, Options, PlanOptions, RunOptions, check_options, spell_flags
from memopt.training import folders, launchers, merging, metrics, records

Data = str | os.PathLike[str] | Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Result:
    """The last step's figures. Those of evaluation need `eval_data`."""

    out: Path
    steps: int
    loss: float
    eval_loss: float | None
    eval_accuracy: float | None


def _write_sets(sets: list[Mapping[str, torch.Tensor]], folder: Path) -> list[str]:
    flags = []
    for flag, rows in zip(("data", "eval-data"), sets, strict=False):
        columns = {name: column.cpu().clone().contiguous() for name, column in rows.items()}
        with attempt(f"write to {folder}"):
            safetensors.torch.save_file(columns, folder / flag)
        flags.append(f"--{flag}={folder / flag}")
    return flags


def _make_record(prepared: preparing.Prepared, data: Path, seed: int) -> records.Record:
    source = prepared.source
    with data.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return records.Record(
        data=digest,
        model=os.fspath(Path(source.name).resolve()) if Path(source.name).is_dir() else source.name,
        revision=source.revision,
        task=source.task.value,
        classes=list(source.config.id2label.values()) if source.task.has_classes else [],
        length=max(prepared.shapes.lengths),
        seed=seed,
    )


def _describe_run(
    prepared: preparing.Prepared, record: records.Record, program: Path, out: Path, is_adapted: bool
) -> None:
    """Writes all that the folder needs beside the weights."""
    # transformers would look for a whole model beside a config.json, which a failed run may leave.
    if is_adapted and (out / records.NAME).exists() and not (out / folders.WEIGHTS).exists():
        (out / folders.CONFIG).unlink(missing_ok=True)
    with attempt(f"write to {out}"), folders.replace_files(out) as new:
        records.write(record, new)
        shutil.copyfile(program, new / folders.PROGRAM)
        prepared.tokenizer.save_pretrained(new)
        if not is_adapted:
            prepared.source.config.save_pretrained(new)


def _run(program: Path, out: Path, options: Options, *flags: str) -> None:
    watching = options.get("tensorboard")
    with metrics.copy_to_tensorboard(out) if watching else nullcontext(lambda: None) as copy:
        flags += tuple(spell_flags(options, RunOptions))
        binaries.run_tool("run", program, f"--out={out}", *flags, meanwhile=copy)


def _compile_and_find_weights(
    prepared: preparing.Prepared, program: Path, options: Options
) -> Path:
    source = prepared.source

    def compile_model(model: torch.nn.Module) -> None:
        arguments = compiling.export_cached(source, model, prepared.shapes)
        compiling.compile_cached(
            [*arguments, *compiling.spell_plan(source, model, options)], program
        )

    # First, so that a model that does not fit is not downloaded.
    compile_model(guessed := source.build_empty())
    weights = find_weights(source, options["seed"], options.get("allow_pickle", False))
    stored = source.build_empty(list_untied(source, weights))
    if dict(stored.named_parameters()).keys() != dict(guessed.named_parameters()).keys():
        compile_model(stored)
    checking.check_pretrained(stored, prepared.sets[0], prepared.shapes)
    return weights


def _tune_pretrained(
    name: str, sets: list[Data], out: Path, program: Path, options: Options, rank: int | None
) -> None:
    paths = [each for each in sets if not isinstance(each, Mapping)]
    if len(paths) < len(sets):
        raise TypeError("a model's name takes files, and a module takes tensors")
    resume, is_adapted = options.get("resume", False), "lora_rank" in options
    earlier = records.read(out) if resume and (out / records.NAME).exists() else None
    revision = earlier.revision if earlier and earlier.model == name else None
    prepared = preparing.prepare(name, paths, options, revision)
    source, weights = prepared.source, _compile_and_find_weights(prepared, program, options)

    flags = [*_write_sets(list(prepared.sets), program.parent), f"--weights={weights}"]
    options = options | {"epochs": prepared.epochs}
    record = _make_record(prepared, program.with_name("data"), options["seed"])
    if earlier and earlier.data != record.data:
        raise MemoptError(f"{out} was trained on other rows; resume with the same command")
    if rank:
        _run(program, out, options | {"tensorboard": False}, *flags)
        return
    with folders.hold(out, resume):
        if not resume:
            _describe_run(prepared, record, program, out, is_adapted)
        _run(program, out, options, *flags)
        # Only now is it known that the checkpoint suits this command.
        if resume:
            _describe_run(prepared, record, program, out, is_adapted)
        if is_adapted and (source.task.has_classes or source.is_joined):
            merging.merge_in_place(out, weights)


def _tune_module(
    model: torch.nn.Module, sets: list[Data], out: Path, program: Path, options: Options
) -> None:
    tensors = [each for each in sets if isinstance(each, Mapping)]
    if len(tensors) < len(sets):
        raise TypeError("a module takes tensors, and a model's name takes files")
    picked = torch.arange(options["batch_size"])
    batch = {name: column[picked % len(column)] for name, column in tensors[0].items()}
    given = {
        name: rows for name, rows in batch.items() if name != "labels" or "loss" not in options
    }
    graph = program.with_suffix(".onnx")
    export(model, given, graph)
    binaries.run_tool("compile", graph, *spell_flags(options, PlanOptions), "-o", program)
    checking.check_module(model, batch, graph, options)
    _run(program, out, options, *_write_sets(tensors, program.parent))
    if (out / folders.WEIGHTS).exists():
        model.load_state_dict(safetensors.torch.load_file(out / folders.WEIGHTS), strict=False)


def finetune(
    model: str | os.PathLike[str] | torch.nn.Module,
    data: Data,
    out: str | os.PathLike[str],
    eval_data: Data | None = None,
    **options: Unpack[Options],
) -> Result:
    """Trains under a memory budget, and writes the result to the folder `out`.

    `model` is a name on the Hugging Face Hub or a folder, and the data then are tables. Or it is a
    module that returns its loss, and the data then have a tensor for each of its arguments, with
    rows on the first axis. Unless it is given adapters, such a module ends with the new weights.
    """
    check_options(options, Options)
    chosen, folder = compiling.choose_hardware(DEFAULTS | options), Path(out)
    folders.check(folder, options.get("resume", False))
    sets = [data] if eval_data is None else [data, eval_data]
    rank = launchers.find_rank(options.get("gpus", 1))
    with tempfile.TemporaryDirectory() as work:
        program = Path(work, folders.PROGRAM)
        if isinstance(model, str | os.PathLike):
            _tune_pretrained(os.fspath(model), sets, folder, program, chosen, rank)
        elif rank is None:
            _tune_module(model, sets, folder, program, chosen)
        else:
            raise MemoptError(
                "each process would export a module of its own; call finetune once, without a"
                " launcher, or export the module and launch memopt-run"
            )
    last = metrics.read_last(folder, rank)
    return Result(
        folder, last["step"], last["loss"], *map(last.get, ("eval_loss", "eval_accuracy"))
    )
