"""Guards a run's output folder against other runs, kills and a full disk."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from memopt.errors import MemoptError

PROGRAM, CONFIG = "model.mopt", "config.json"
WEIGHTS, ADAPTER = "model.safetensors", "adapter_model.safetensors"
_CHECKPOINT, _SCRATCH = "checkpoint.safetensors", "memopt.partial"
_OTHER_WEIGHTS = (f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def check(out: Path, resume: bool) -> None:
    """What memopt-run would refuse, but before the export, and before anything is written."""
    has_checkpoint = (out / _CHECKPOINT).exists()
    if resume:
        if not has_checkpoint:
            raise MemoptError(f"{out} has no checkpoint to resume from")
        return
    if any((out / name).exists() for name in (WEIGHTS, ADAPTER, _CHECKPOINT)):
        way = ", or continue it with --resume" if has_checkpoint else ""
        raise MemoptError(f"{out} already holds a run; give another --out{way}")
    for name in _OTHER_WEIGHTS:
        if (out / name).exists():
            raise MemoptError(f"{out} already holds {name}; give another --out")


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
def hold(out: Path, resume: bool) -> Iterator[None]:
    """Keeps other runs out. memopt-run locks `out` itself, so this locks a folder in it."""
    (out / _SCRATCH).mkdir(parents=True, exist_ok=True)
    with _lock(out / _SCRATCH, out):
        try:
            with _lock(out, out):
                check(out, resume)
            yield
        finally:
            shutil.rmtree(out / _SCRATCH)


@contextmanager
def replace_files(out: Path) -> Iterator[Path]:
    """Gives an empty folder, whose files go to the held `out` once all of them are on the disk."""
    new = out / _SCRATCH / "new"
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir()
    yield new
    files = sorted(filter(Path.is_file, new.rglob("*")))
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    for path in files:
        place = out / path.relative_to(new)
        place.parent.mkdir(parents=True, exist_ok=True)
        path.replace(place)
