"""Exports and compiles workloads. What it makes stays in memopt's cache, which can be copied."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import memopt
import onnx
import torch
import transformers
from experts import find_stacks
from machine import EXPORTER, find_tool, hash_files
from memopt import cache

from models import export_plainly
from networks import frame_rows
from tools import compile_model


def _export_recurrence(workload, path):
    """The dynamo exporter traces an LSTM step by step, which at 1,000 frames takes minutes."""
    sample = frame_rows(2, 8)
    axes = {name: {0: "rows", 1: "length"} for name in sample}
    export_plainly(workload.make_model(), sample, path, dynamo=False, dynamic_axes=axes)


def _mark_experts(model, path, encoding):
    """As `memopt finetune` does for a checkpoint that is quantized."""
    graph, stacks = onnx.load(path, load_external_data=False), find_stacks(model)
    for tensor in graph.graph.initializer:
        if tensor.name in stacks:
            tensor.metadata_props.add(key="memopt.encoding", value=encoding)
    path.write_bytes(graph.SerializeToString())


def export(workload):
    """The arguments that give the compiler the model, which has no weights of its own."""
    with torch.device("meta"):
        model = workload.make_model()
    batch, recurs = workload.make_batch(), workload.family.is_recurrent

    def export_into(folder):
        if recurs:
            _export_recurrence(workload, folder / "model.onnx")
        else:
            memopt.export(model, batch, folder / "model.onnx")
        if workload.ships_mxfp4:
            _mark_experts(model, folder / "model.onnx", "mxfp4")

    config = model.config.to_json_string() if hasattr(model, "config") else None
    shapes = {name: tuple(column.shape) for name, column in batch.items()}
    versions = (torch.__version__.partition("+")[0], transformers.__version__)
    variant = (workload.spreads_tokens, workload.ships_mxfp4)
    key = (repr(model), config, variant, shapes, versions, hash_files(*EXPORTER))
    sizes = [f"--dim=rows={workload.rows}", f"--dim=length={workload.length}"] if recurs else []
    return [cache.fill("bench/exports", key, export_into) / "model.onnx", *sizes]


def _compile(model, flags, machine):
    graph, *sizes = model
    flags = [*sizes, *flags, *([f"--target={machine.target}"] if machine.target else [])]
    profile = Path(machine.target or "")
    card = hash_files(profile) if profile.is_file() else machine.target or machine.card
    key = (graph.parent.name, flags, card, hash_files(find_tool("compile")))
    folder = cache.fill(
        "bench/programs", key, lambda to: compile_model(graph, to / "model.mopt", *flags)
    )
    return folder / "model.mopt"


def make_program(workload, machine, plan=()):
    return _compile(export(workload), [*workload.flags, *plan], machine)


def make_programs(workload, machine, plans):
    """Gives each plan's `program`, or its `error`: one that does not fit leaves the others."""
    model = export(workload)

    def attempt(plan):
        try:
            return {"program": _compile(model, [*workload.flags, *plan], machine)}
        except AssertionError as error:
            print(error)
            return {"error": " ".join(str(error).split())[:300]}

    with ThreadPoolExecutor() as threads:
        return {"programs": dict(zip(plans, threads.map(attempt, plans.values()), strict=True))}


def read_report(program):
    return json.loads(program.with_suffix(".json").read_text())
