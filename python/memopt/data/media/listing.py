"""Finds the files of a folder, and the columns of a table that names files."""

import os
from pathlib import Path
from typing import Any

from memopt.data import columns, jobs, sources
from memopt.data.tables import Table
from memopt.data.tasks import Task
from memopt.errors import MemoptError
from memopt.log import say
from memopt.options import Options

_PATHS = ["file_name", "filename", "file", "path", "file_path", "filepath"]
_INPUTS = {
    Task.IMAGES: ["image", "img", "image_path", "image_file", *_PATHS],
    Task.SPEECH: ["audio", "audio_path", "audio_filepath", "audio_file", "wav", *_PATHS],
}
_TARGETS = {
    Task.IMAGES: columns.CLASSES,
    Task.SPEECH: ["text", "sentence", "transcription", "transcript"],
}
_HELD_OUT = ("validation", "valid", "val", "dev", "test")
# As the library datasets lays a folder out.
_LISTS = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".ppm"}
IMAGE_SUFFIXES |= {".pgm", ".tif", ".tiff", ".heic"}


def _choose_split(folder: Path, is_held_out: bool) -> Path:
    splits = {each.name.lower(): each for each in folder.iterdir() if each.is_dir()}
    if "train" not in splits:
        return folder
    others = [name for name in splits if name != "train" and not _is_hidden(name)]
    if others and not any(name in _HELD_OUT for name in others):
        # A class may have that name too.
        if any(each.suffix.lower() in IMAGE_SUFFIXES for each in splits["train"].iterdir()):
            return folder
        raise MemoptError(
            f"it is not clear whether {splits['train']} is a split or a class; give that folder,"
            " or move its images up into it"
        )
    for name in _HELD_OUT if is_held_out else ("train",):
        if name in splits:
            say(f"{folder}: taking the split '{splits[name].name}'")
            return splits[name]
    raise MemoptError(f"{folder} has no split to evaluate on, such as validation or test")


def _is_hidden(name: str) -> bool:
    """macOS leaves such files beside each image, and such a folder in an archive."""
    return name.startswith((".", "__"))


def _list_by_class(folder: Path) -> Table:
    found = []
    for parent, inner, names in os.walk(folder, followlinks=True):
        inner[:] = [name for name in inner if not _is_hidden(name)]
        paths = (Path(parent, name).relative_to(folder) for name in names if not _is_hidden(name))
        found += [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    found.sort()
    classes = [path.parts[0] if path.parts[1:] else None for path in found]
    if not any(classes):
        raise MemoptError(f"{folder} has no folder of images for each class, and no {_LISTS[0]}")
    files = list(map(str, found))
    return Table(folder, {"image": files, "label": classes}, files)


def find_table(source: Any, is_held_out: bool) -> Any:
    """The table that a folder has beside its files, or else the source itself."""
    if not isinstance(source, str | os.PathLike) or not Path(source).is_dir():
        return source
    folder = _choose_split(Path(source), is_held_out)
    return next((folder / name for name in _LISTS if (folder / name).exists()), folder)


def open_list(source: Any, task: Task, options: Options, is_held_out: bool) -> tuple[Table, Path]:
    """The table, and the folder at which its relative paths start."""
    texts, label = jobs.name_columns(options)
    expected = [*_INPUTS[task], *_TARGETS[task], *texts, *([label] if label else [])]
    is_path = isinstance(source, str | os.PathLike)
    source = find_table(source, is_held_out)
    if is_path and Path(source).is_dir():
        if task == Task.IMAGES:
            return _list_by_class(source), source
        raise MemoptError(f"{source} has no {_LISTS[0]}, with the columns file_name and text")
    table = sources.open_table(source, expected, options.get("encoding"), is_held_out)
    return table, Path(source).parent if is_path else Path()


def match_job(table: Table, job: jobs.Job) -> jobs.Job:
    """The rows to evaluate may be laid out in another way than those that train."""
    has_columns = all(name in table.columns for name in (*job.texts, job.label))
    return job if has_columns else choose_job(table, job.task, {})


def choose_job(table: Table, task: Task, options: Options) -> jobs.Job:
    named, label = jobs.name_columns(options)
    jobs.require_columns(table, [*named, label])
    if len(named) > 1:
        raise MemoptError(f"the task {task} reads one column, and --text-column names {len(named)}")
    free = [name for name in table.columns if name != label]
    inputs = named or [name for name in _INPUTS[task] if name in free][:1]
    if not inputs:
        jobs.ask_for(table, "--text-column", free, "; it should name the files")
    free = [name for name in free if name not in inputs]
    targets = [label] if label else [name for name in _TARGETS[task] if name in free]
    if len(targets) != 1:
        jobs.ask_for(table, "--label-column", targets or free)
    return jobs.Job(task, inputs, targets[0])
