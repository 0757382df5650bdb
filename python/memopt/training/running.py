"""Runs a program into a folder, and keeps that folder's record true meanwhile."""

import dataclasses
import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch

from memopt import binaries
from memopt.errors import attempt
from memopt.options import PATHS, Options, RunOptions, spell_flags
from memopt.training import folders, metrics, records, resuming


def write_sets(sets: Sequence[Mapping[str, torch.Tensor]], work: Path) -> tuple[list[str], str]:
    """The flags that name them, and the SHA-256 of the first."""
    flags = []
    for flag, rows in zip(("data", "eval-data"), sets, strict=False):
        columns = {name: column.cpu().clone().contiguous() for name, column in rows.items()}
        with attempt(f"write to {work}"):
            safetensors.torch.save_file(columns, work / flag)
        flags.append(f"--{flag}={work / flag}")
    with (work / "data").open("rb") as file:
        return flags, hashlib.file_digest(file, "sha256").hexdigest()


@dataclass
class Run:
    out: Path
    program: Path
    options: Options
    record: records.Record
    # That of the run which is resumed, or which failed in this folder.
    earlier: records.Record | None
    # Writes what the folder needs beside the weights.
    describe: Callable[[Path], None] = lambda _: None

    def call(self, *flags: str, meanwhile: Callable[[], None] = lambda: None) -> None:
        flags += (f"--out={self.out.absolute()}", *spell_flags(self.options, RunOptions))
        binaries.run_tool("run", self.program, *flags, meanwhile=meanwhile)

    def _write_description(self) -> None:
        own = self.earlier.files if self.earlier else []
        with folders.replace_files(self.out) as new:
            self.describe(new)
            # A resumed run without a record has only files of its own.
            if self.earlier or not self.options.get("resume"):
                folders.refuse_to_overwrite(self.out, new, own)
            names = {path.name for path in new.iterdir()}
            self.record.files = sorted(n for n in names if n in own or not (self.out / n).exists())
            records.write(self.record, new)
        if not self.options.get("resume"):
            for path in (self.out / name for name in {*own} - names):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def _stamp_log(self) -> tuple[int, int] | None:
        log = self.out / folders.METRICS
        return (log.stat().st_mtime_ns, log.stat().st_size) if log.exists() else None

    def _train(self, flags: Sequence[str]) -> None:
        resumes, before = self.options.get("resume", False), self._stamp_log()
        is_described = False

        def describe_once() -> None:
            nonlocal is_described
            if not is_described:
                self._write_description()
                is_described = True

        def follow() -> None:
            # Only a step shows that a checkpoint suits this command.
            if self._stamp_log() != before:
                describe_once()
            copy()

        if not resumes:
            describe_once()
        with ExitStack() as stack:
            copy: Callable[[], None] = lambda: None  # noqa: E731
            if self.options.get("tensorboard"):
                copy = stack.enter_context(metrics.copy_to_tensorboard(self.out))
            self.call(*flags, meanwhile=follow)
        describe_once()

    @contextmanager
    def train(self, *flags: str) -> Iterator[None]:
        """The body completes the result. If it is cut short, a resume comes back to it."""
        with folders.hold(self.out):
            if not self.options.get("resume"):
                folders.check_new(self.out, self.earlier.files if self.earlier else None)
            elif self.earlier:
                resuming.check_rows(self.out, self.earlier, self.record)
                folders.check_resumed(self.out, self.earlier.files)
            if (self.out / folders.CHECKPOINT).exists() or not folders.has_result(self.out):
                self._train(flags)
            else:
                self._write_description()
            yield
            self._finish()

    def _finish(self) -> None:
        record = dataclasses.replace(self.record, finished=metrics.read_last(self.out)["step"])
        # Nothing can go on from here, and the folder may be uploaded.
        if not (self.out / folders.CHECKPOINT).exists():
            options = {n: v for n, v in record.options.items() if n not in {*PATHS, "target"}}
            record = dataclasses.replace(record, tables=[], options=options)
        with folders.replace_files(self.out) as new:
            records.write(record, new)
