"""The checks that `finetune` makes. Each says its result, or raises a MemoptError."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from memopt.checking.by_name import check_twin
from memopt.checking.on_modules import ModuleCheck
from memopt.checking.steps import UncheckedError
from memopt.compiling import Shapes
from memopt.log import say
from memopt.models.pretrained import Pretrained
from memopt.options import Options


def _report(model: torch.nn.Module, check: Callable[[], str]) -> None:
    try:
        say(f"checked against PyTorch on {check()}: the loss, gradients and buffers agree")
    except UncheckedError as error:
        say(f"warning: {type(model).__name__} is unchecked against PyTorch: {error}")


def check_pretrained(
    source: Pretrained, model: Any, rows: Mapping[str, Tensor], shapes: Shapes
) -> None:
    """`model` is on the meta device, and is to train on `rows` in batches of `shapes`."""
    columns = {name: rows[name] for name in shapes.inputs}
    _report(model, lambda: check_twin(source, model, columns, shapes))


def check_module(
    model: torch.nn.Module, batch: Mapping[str, Tensor], graph: Path, options: Options
) -> None:
    """`graph` is the export of `model` for `batch`. The module is left as it was."""
    _report(model, ModuleCheck(model, dict(batch), graph, options).run)
