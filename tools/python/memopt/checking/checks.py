"""The checks that `finetune` makes. Each raises a MemoptError for a difference, or says its result."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from memopt import sparse
from memopt.checking.on_modules import check_cut_down
from memopt.checking.on_twins import check_twin
from memopt.checking.steps import UncheckedError
from memopt.compiling import Shapes, say
from memopt.options import Options


def _say_agrees(what: str) -> None:
    say(f"checked against PyTorch on {what}: the loss, gradients and buffers agree")


def _say_unchecked(model: torch.nn.Module, reason: object) -> None:
    say(f"warning: {type(model).__name__} is unchecked against PyTorch: {reason}")


def _check_on_twin(model: Any, rows: Mapping[str, Tensor], varying: Collection[str] = ()) -> None:
    try:
        check_twin(model, dict(rows), varying)
    except UncheckedError as error:
        _say_unchecked(model, error)
    else:
        _say_agrees("a small twin")


def check_pretrained(model: Any, rows: Mapping[str, Tensor], shapes: Shapes) -> None:
    """`model` is on the meta device, and is to train on `rows` in batches of `shapes`."""
    varies = len(shapes.lengths) > 1 and not sparse.is_sparse(model)
    columns = {name: rows[name] for name in shapes.inputs}
    _check_on_twin(model, columns, shapes.varying if varies else ())


def _is_as_built(model: torch.nn.Module) -> bool:
    """A twin has the model's classes, and nothing that was hung on the model later."""
    hooks = [
        hook for weight in model.parameters() for hook in (weight._backward_hooks or {}).values()
    ]
    for module in model.modules():
        hooks += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        hooks += [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]
        hooks += [vars(module)["forward"]] if "forward" in vars(module) else []
    return all(getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def check_module(
    model: torch.nn.Module, batch: Mapping[str, Tensor], graph: Path, options: Options
) -> None:
    """`graph` is the export of `model` for `batch`. The module is left as it was."""
    try:
        _say_agrees(check_cut_down(model, dict(batch), graph, options))
    except UncheckedError as error:
        inner: Any = model.get_base_model() if hasattr(model, "peft_type") else model
        has_twin = isinstance(inner, transformers.PreTrainedModel) and "loss" not in options
        if has_twin and _is_as_built(model):
            _check_on_twin(inner, batch)
        else:
            _say_unchecked(model, error)
