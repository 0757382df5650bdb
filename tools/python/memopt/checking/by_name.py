"""Checks a model by name on its twin, which is exported as the model is: without its weights."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from memopt import compiling
from memopt.checking import verdicts
from memopt.checking.borrowing import borrow
from memopt.checking.steps import Tensors
from memopt.checking.trial import Trial, export_quietly
from memopt.data.tasks import Task
from memopt.models import heads, twins
from memopt.models.pretrained import Pretrained


def _compare(model: Any, task: Task, rows: Tensors, shapes: compiling.Shapes) -> None:
    def add_loss(twin: Any) -> Any:
        if task.has_scores:
            heads.attach_score_loss(twin, task)
        return twin

    def try_out(models: list[Any], batch: Tensors) -> None:
        twins.take_step(list(map(add_loss, models)), batch)

    (twin,), batch = twins.make_twins([model], rows, try_out)
    shapes = replace(shapes, inputs={name: column.shape for name, column in batch.items()})
    with borrow(twin) as loan, tempfile.TemporaryDirectory() as work:
        trial, graph = Trial(loan, batch), Path(work, "model.onnx")
        empty = add_loss(twins.build_like(model, copy.deepcopy(twin.config), "meta"))
        export_quietly(empty, shapes.make_batch(), graph, shapes.varying)
        length = next((batch[name].shape[1] for name in shapes.varying), None)
        trial.compare(f"a small twin of {type(model).__name__}", graph, length)


def check_twin(source: Pretrained, model: Any, rows: Tensors, shapes: compiling.Shapes) -> str:
    """Returns what was checked."""
    # The twin's length is symbolic only if the model's is, whose export is in the cache by now.
    if "--dim" not in compiling.export_cached(source, model, shapes):
        shapes = replace(shapes, varying=())
    config = model.config.to_dict() | {"_name_or_path": "", "id2label": None, "label2id": None}
    kinds = (type(model), model.config._attn_implementation, model.config.num_labels)
    columns = [(name, column.shape[1:], column.dtype) for name, column in rows.items()]
    key = (config, kinds, columns, sorted(shapes.varying), twins.is_padded_on_left(rows))
    verdicts.remember(key, lambda: _compare(model, source.task, rows, shapes))
    return "a small twin"
