"""Reads a run's metrics.jsonl, and copies it to TensorBoard as it grows."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorboardX

from memopt.errors import attempt
from memopt.training.folders import METRICS, replace_files


def read_all(out: Path) -> list[dict[str, Any]]:
    """A kill may have cut the last line."""
    text = (out / METRICS).read_text() if (out / METRICS).exists() else ""
    return list(map(json.loads, text.split("\n")[:-1]))


def read_last(out: Path, rank: int | None = None) -> dict[str, Any]:
    path = out / (f"metrics.rank-{rank}.jsonl" if rank else METRICS)
    with attempt(f"read {path}"):
        return dict(json.loads(path.read_text().splitlines()[-1]))


def add_to_last(out: Path, figures: Mapping[str, float | None]) -> None:
    *earlier, last = (out / METRICS).read_text().splitlines()
    last = json.dumps(json.loads(last) | figures, separators=(",", ":"))
    with replace_files(out) as new:
        (new / METRICS).write_text("\n".join([*earlier, last, ""]))


@contextmanager
def copy_to_tensorboard(out: Path) -> Iterator[Callable[[], None]]:
    """Gives a function that copies the lines that are new. A resumed run starts over."""
    path, copied = out / METRICS, 0
    with tensorboardX.SummaryWriter(str(out / "tensorboard"), purge_step=0) as writer:

        def copy() -> None:
            nonlocal copied
            if not path.exists():
                return
            with path.open("rb") as file:
                file.seek(copied)
                complete, _, _ = file.read().rpartition(b"\n")
            copied += len(complete) + bool(complete)
            for step in map(json.loads, complete.splitlines()):
                for key, value in step.items():
                    if key != "step" and value is not None:
                        writer.add_scalar(key, value, step["step"])
            writer.flush()

        yield copy
