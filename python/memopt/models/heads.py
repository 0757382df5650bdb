"""The head that a task puts on a model, and the loss of one that gives scores."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.nn import functional

from memopt.data.tasks import Task

# An input of zeros. The runtime fills a short batch with rows that hold -100 here.
COUNTED = "counted"
_PROBLEMS = {Task.MULTI_LABEL: "multi_label_classification", Task.REGRESSION: "regression"}


def _name_kind(task: Task) -> str:
    if task.reads_media:
        return "ForImageClassification" if task == Task.IMAGES else "ForSpeechSeq2Seq"
    if task.labels_rows:
        return "ForSequenceClassification"
    kinds = {Task.TAGGING: "ForTokenClassification", Task.MASKED_LM: "ForMaskedLM"}
    return "ForCausalLM" if task.is_causal else kinds.get(task, "ForSeq2SeqLM")


def find_auto_class(task: Task) -> Any:
    return getattr(transformers, f"AutoModel{_name_kind(task)}")


def find_classes(config: Any, task: Task) -> list[str] | None:
    """Those of a checkpoint that has a head of the task's kind. Nameless ones are numbers."""
    names = [str(name) for _, name in sorted((config.id2label or {}).items())]
    are_nameless = names == [f"LABEL_{index}" for index in range(len(names))]
    kinds = config.architectures or [_name_kind(task)] * (not are_nameless)
    if not any(kind.endswith(_name_kind(task)) for kind in kinds):
        return None
    return [str(index) for index in range(len(names))] if are_nameless else names


def set_classes(config: Any, task: Task, classes: list[str]) -> bool:
    """Says whether the checkpoint's head, if it has one, must be replaced."""
    own = find_classes(config, task) or []
    config.id2label = dict(enumerate(classes))
    config.label2id = {label: index for index, label in enumerate(classes)}
    config.problem_type = _PROBLEMS.get(task, "single_label_classification")
    return len(own) != 1 if task == Task.REGRESSION else own != classes


def list_new_modules(model: Any) -> list[str]:
    """The modules on top of the checkpoint's model."""
    owners = {name.partition(".")[0] for name, _ in model.named_parameters()}
    return sorted(owners - {model.base_model_prefix})


def list_class_parameters(model: Any) -> list[str]:
    """Those of the layer that has an output for each class."""
    layers = [
        (f"{owner}.{name}".rstrip("."), layer)
        for owner in list_new_modules(model)
        for name, layer in model.get_submodule(owner).named_modules()
        if getattr(layer, "out_features", None) == model.config.num_labels
    ]
    return [name for path, layer in layers[-1:] for name, _ in layer.named_parameters(path)]


def _score(forward: Callable[..., Any], task: Task, **batch: torch.Tensor) -> dict[str, Any]:
    labels, counted = batch.pop("labels"), batch.pop(COUNTED)
    logits = forward(**batch).logits
    if task == Task.REGRESSION:
        losses = (logits - labels).square()
    else:
        losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    # The mean over the rows that count.
    return {"loss": functional.nll_loss(-losses.mean(1, keepdim=True), counted), "logits": logits}


def attach_score_loss(model: Any, task: Task) -> None:
    """The loss that transformers has, in a form that can leave out a row."""
    model.forward = functools.partial(_score, model.forward, task)
