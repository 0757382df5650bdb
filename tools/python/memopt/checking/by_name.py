"""Checks a model by name on its twin, which is also exported without weights or rows."""

import copy
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from memopt.checking import verdicts
from memopt.checking.borrowing import borrow
from memopt.checking.steps import UncheckedError
from memopt.checking.trial import Trial, export_quietly
from memopt.models import twins


def _compare(model: Any, rows: Mapping[str, Tensor], varying: Collection[str]) -> None:
    (twin,), batch = twins.make_twins([model], rows)
    with borrow(twin) as loan, tempfile.TemporaryDirectory() as work:
        trial, graph = Trial(loan, batch), Path(work, "model.onnx")
        empty = twins.build_like(model, copy.deepcopy(twin.config), "meta")
        ones = {name: torch.ones_like(column) for name, column in batch.items()}
        try:
            export_quietly(empty, ones, graph, varying)
        except UncheckedError:
            if not varying:
                raise
            # The run has then fallen back to one length too.
            export_quietly(empty, ones, graph, varying := ())
        length = next((batch[name].shape[1] for name in varying), None)
        trial.compare(f"a small twin of {type(model).__name__}", graph, length)


def check_twin(model: Any, rows: Mapping[str, Tensor], varying: Collection[str]) -> str:
    """Returns what was checked."""
    config = model.config.to_dict() | {"_name_or_path": "", "id2label": None, "label2id": None}
    kinds = (type(model), model.config._attn_implementation, model.config.num_labels)
    columns = [(name, column.shape[1:], column.dtype) for name, column in rows.items()]
    key = (config, kinds, columns, sorted(varying))
    verdicts.remember(key, lambda: _compare(model, rows, varying))
    return "a small twin"
