"""The usual metrics of a regression and of a multi-label head."""

import tempfile
from pathlib import Path

import safetensors.torch
import torch

from memopt.data.rows import Rows
from memopt.data.tasks import Task
from memopt.runtime.sessions import Session
from memopt.training.steps import Step


def _correlate(one: torch.Tensor, other: torch.Tensor) -> float | None:
    """There is none for a constant."""
    if one.min() == one.max() or other.min() == other.max():
        return None
    return float(torch.corrcoef(torch.stack([one, other]))[0, 1])


def _rank(values: torch.Tensor) -> torch.Tensor:
    """Equal values share the mean of their ranks."""
    _, places, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - (counts.double() - 1) / 2)[places]


def _compare(task: Task, logits: torch.Tensor, labels: torch.Tensor) -> dict[str, float | None]:
    logits, labels = logits.double(), labels.double()
    if task == Task.REGRESSION:
        found, meant = logits.flatten(), labels.flatten()
        return {
            "mse": float((found - meant).square().mean()),
            "mae": float((found - meant).abs().mean()),
            "pearson": _correlate(found, meant),
            "spearman": _correlate(_rank(found), _rank(meant)),
        }
    chosen = (logits > 0).double()
    hits, marks = 2 * (chosen * labels).sum(0), (chosen + labels).sum(0)
    return {
        "accuracy": float((chosen == labels).all(1).double().mean()),
        "f1_micro": float(hits.sum() / marks.sum().clamp(min=1)),
        "f1_macro": float((hits / marks.clamp(min=1)).mean()),
    }


def measure(task: Task, rows: Rows, size: int, step: Step) -> dict[str, float | None]:
    """Under a launcher, only the first rank gets any."""
    logits, labels = [], []
    with tempfile.TemporaryDirectory() as work:
        for part in rows.cut(size):
            step.ranks.call(Session.predict, part, path := Path(work, "predictions"))
            if not step.ranks.first:
                logits.append(safetensors.torch.load(path.read_bytes())["logits"])
                labels.append(torch.as_tensor(part["labels"]))
    return _compare(task, torch.cat(logits), torch.cat(labels)) if logits else {}
