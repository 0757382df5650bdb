"""Reads a run's metrics.jsonl, and copies it to TensorBoard as it grows."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorboardX


def read_last(out: Path, rank: int | None = None) -> dict[str, Any]:
    name = f"metrics.rank-{rank}.jsonl" if rank else "metrics.jsonl"
    return dict(json.loads((out / name).read_text().splitlines()[-1]))


@contextmanager
def copy_to_tensorboard(out: Path) -> Iterator[Callable[[], None]]:
    """Gives a function that copies the lines that are new. A resumed run starts over."""
    path, copied = out / "metrics.jsonl", 0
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
