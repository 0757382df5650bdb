"""Checks a transformers model on its twin."""

import copy
import hashlib
import sys
import tempfile
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from memopt.checking import verdicts
from memopt.checking.borrowing import borrow
from memopt.checking.steps import Tensors
from memopt.checking.trial import Trial, export_quietly
from memopt.models import twins


def _describe_rows(rows: Mapping[str, Tensor]) -> list[object]:
    """All that a twin's batch depends on."""
    described: list[object] = []
    for name, column in rows.items():
        is_made_up = name.endswith(("input_ids", "attention_mask", "labels"))
        sample = column.max() if name == "labels" else column[: twins.ROWS * (not is_made_up)]
        digest = hashlib.sha256(repr(sample.tolist()).encode()).hexdigest()
        described.append((name, column.shape[1:], column.dtype, digest))
    return described


def _describe_code(model: torch.nn.Module) -> list[object]:
    """The classes of a user's own model change while the versions of libraries do not."""
    kinds = {(kind.__module__, kind.__name__) for kind in map(type, model.modules())}
    files = {getattr(sys.modules.get(owner), "__file__", None) for owner, _ in kinds}
    paths = sorted(Path(file) for file in files if file and Path(file).is_file())
    # Code from a notebook has no file, so its verdict is never found again.
    return [*sorted(kinds), *verdicts.stamp(paths), uuid.uuid4() if None in files else None]


def _compare(model: Any, rows: Mapping[str, Tensor], varying: Collection[str]) -> None:
    twin = twins.make_twin(model, rows)
    with borrow(twin.model) as loan, tempfile.TemporaryDirectory() as work:
        trial, graph = Trial(loan, twin.batch), Path(work, "model.onnx")
        exported, example = twin.model, twin.batch
        # A model by name is traced without weights and rows, and so its twin is too.
        if any(weight.is_meta for weight in model.parameters()):
            exported = twins.build_like(model, copy.deepcopy(twin.model.config), "meta")
            example = {name: torch.ones_like(column) for name, column in example.items()}
        try:
            export_quietly(exported, example, graph, varying)
        except UncheckedError:
            if not varying:
                raise
            # The run has then fallen back to one length too.
            export_quietly(exported, example, graph, varying := ())
        sizes = [f"--dim=length={twin.batch[name].shape[1]}" for name in varying]
        trial.compare(f"a small twin of {type(model).__name__}", graph, sizes[:1])


def check_twin(model: Any, rows: Tensors, varying: Collection[str] = ()) -> None:
    config = model.config.to_dict() | {"_name_or_path": "", "id2label": None, "label2id": None}
    settings = (model.config._attn_implementation, getattr(model.config, "num_labels", 0))
    key = (config, settings, _describe_code(model), _describe_rows(rows), sorted(varying))
    verdicts.remember(key, lambda: _compare(model, rows, varying))
