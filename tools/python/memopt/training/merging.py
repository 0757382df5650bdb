"""Adds a run's adapter to its base model."""

import os
from pathlib import Path

from memopt import binaries
from memopt.data.tasks import Task
from memopt.errors import MemoptError, attempt
from memopt.models import pretrained
from memopt.models.weights import find_weights
from memopt.training import folders, records


def _merge_weights(run: Path, weights: Path, out: Path) -> None:
    flags = (f"--adapter={run}", f"--weights={weights}", f"--out={out}")
    binaries.run_tool("run", run / folders.PROGRAM, "--merge", *flags)


def merge_in_place(run: Path, weights: Path) -> None:
    """transformers loads an adapter without its new head, so this puts the merged model there."""
    with folders.replace_files(run) as new:
        _merge_weights(run, weights, new)
    (run / "adapter").mkdir(exist_ok=True)
    for name in ("adapter_config.json", folders.ADAPTER):
        (run / name).replace(run / "adapter" / name)


def merge(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    base: str | os.PathLike[str] | None = None,
    allow_pickle: bool = False,
) -> None:
    """Adds the adapter that `finetune` left in `run` to its base, as a plain model in `out`.

    `base` names that model, if it is no longer where it was.
    """
    folder = Path(run)
    if not all((folder / name).exists() for name in (records.NAME, folders.ADAPTER)):
        if (folder / "adapter").exists():
            raise MemoptError(f"{folder} is merged already")
        raise MemoptError(f"{folder} holds no adapter from memopt finetune")
    record = records.read(folder)
    folders.check(Path(out), resume=False)
    name, revision = (record.model, record.revision) if base is None else (os.fspath(base), None)
    if base is None and Path(name).is_absolute() and not Path(name).is_dir():
        raise MemoptError(f"{folder} was trained from {name}, which is gone; name it with --base")
    tokenizer = pretrained.load_tokenizer(os.fspath(folder))
    source = pretrained.Pretrained.configure(
        name, Task(record.task), record.length, record.classes, tokenizer, revision
    )
    weights = find_weights(source, record.seed, allow_pickle)
    # Weights come last, since a folder that has them cannot be written again.
    with attempt(f"write to {out}"):
        tokenizer.save_pretrained(out)
    _merge_weights(folder, weights, Path(out))
