"""Guards a run's output folder against other runs, kills, a full disk and memopt itself."""

import fcntl
import filecmp
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import safetensors

from memopt.errors import MemoptError, attempt
from memopt.models.shards import INDEX, WEIGHTS

RECORD, PROGRAM, CONFIG, METRICS = "memopt.json", "model.mopt", "config.json", "metrics.jsonl"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
CHECKPOINT, PREDICTIONS = "checkpoint.safetensors", "predictions.safetensors"
# Where the adapter of a merged run lies.
ADAPTER_FOLDER = "adapter"
RESULTS = (WEIGHTS, ADAPTER)
_SCRATCH = "memopt.partial"
_OTHER_WEIGHTS = (INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
# What is written once training is under way, when it is too late to refuse.
_WRITTEN_LATER = (CONFIG, METRICS, ADAPTER_CONFIG, PREDICTIONS, ADAPTER_FOLDER)


def has_result(out: Path) -> bool:
    return any((out / name).exists() for name in RESULTS)


def count_saved_steps(out: Path) -> int | None:
    if not (path := out / CHECKPOINT).exists():
        return None
    with attempt(f"read {path}"), safetensors.safe_open(path, "pt") as file:
        return int(file.metadata()["steps_done"])


def _refuse(out: Path, name: str) -> MemoptError:
    return MemoptError(f"{out} already holds {name}; give another --out")


def check_new(out: Path, own: Collection[str] | None = None) -> None:
    """Before anything is written. `own` names the files of a run that failed there."""
    has_checkpoint = (out / CHECKPOINT).exists()
    if has_checkpoint or has_result(out):
        way = ", or continue it with --resume" if has_checkpoint else ""
        what = "a run" if has_checkpoint or (out / METRICS).exists() else "a model"
        raise MemoptError(f"{out} already holds {what}; give another --out{way}")
    replaceable = () if own is None else (*own, METRICS, ADAPTER_CONFIG, PREDICTIONS)
    for name in (*_OTHER_WEIGHTS, *_WRITTEN_LATER):
        if (out / name).exists() and name not in replaceable:
            raise _refuse(out, name)


def check_resumed(out: Path, own: Collection[str]) -> None:
    """The user may have put a file there since the run stopped."""
    for name in (CONFIG, ADAPTER_FOLDER):
        if (out / name).exists() and name not in own and not has_result(out):
            raise MemoptError(f"{out} holds {name}, which this run did not write; move it away")


def refuse_to_overwrite(out: Path, new: Path, own: Collection[str] = ()) -> None:
    for path in filter(Path.is_file, sorted(new.rglob("*"))):
        name = path.relative_to(new)
        is_foreign = (out / name).exists() and name.parts[0] not in own
        if is_foreign and not filecmp.cmp(path, out / name, shallow=False):
            raise _refuse(out, str(name))


@contextmanager
def _lock(folder: Path, out: Path) -> Iterator[None]:
    with ExitStack() as undo:
        descriptor = os.open(folder, os.O_RDONLY)
        undo.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MemoptError(f"another run is writing to {out}; give another --out") from None
        except OSError:
            # A file system without locks goes unguarded.
            pass
        yield


@contextmanager
def hold(out: Path) -> Iterator[None]:
    """Keeps other runs out. memopt-run locks `out` itself, so this locks a folder in it."""
    (out / _SCRATCH).mkdir(parents=True, exist_ok=True)
    with _lock(out / _SCRATCH, out):
        try:
            with _lock(out, out):
                pass
            yield
        finally:
            shutil.rmtree(out / _SCRATCH)


@contextmanager
def replace_files(out: Path) -> Iterator[Path]:
    """Gives an empty folder, whose files go to the held `out` once all of them are on the disk."""
    new = out / _SCRATCH / "new"
    shutil.rmtree(new, ignore_errors=True)
    with attempt(f"write to {out}"):
        new.mkdir()
        yield new
        # Weights come last, since a folder that has them counts as whole.
        files = sorted(
            filter(Path.is_file, new.rglob("*")), key=lambda p: (p.name in {WEIGHTS, INDEX}, p)
        )
        for path in files:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        for path in files:
            place = out / path.relative_to(new)
            place.parent.mkdir(parents=True, exist_ok=True)
            path.replace(place)
