"""Makes batches of images and of speech, with the model's own processor."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from memopt.compiling import Shapes
from memopt.data import cells
from memopt.data.labels import IGNORED
from memopt.data.media.decoding import Column
from memopt.data.rows import Rows
from memopt.data.tasks import Task
from memopt.errors import attempt
from memopt.runtime.library import Arrays

_USUAL_SECONDS, _USUAL_PIXELS = 30, 224


@dataclass(frozen=True)
class Extractor:
    task: Task
    processor: Any
    config: Any

    @property
    def _own(self) -> Any:
        part = "image_processor" if self.task == Task.IMAGES else "feature_extractor"
        return getattr(self.processor, part, self.processor)

    @property
    def _mode(self) -> str:
        return "L" if getattr(self.config, "num_channels", 3) == 1 else "RGB"

    @property
    def most_seconds(self) -> float:
        """Whisper's processor drops what lies beyond this."""
        return float(getattr(self._own, "n_samples", np.inf) / self._own.sampling_rate)

    def _process(self, value: Any) -> Arrays:
        how = {"sampling_rate": self._own.sampling_rate} if self.task == Task.SPEECH else {}
        with attempt(f"apply the processor of '{self.config.name_or_path}'"):
            made = self._own([value], return_tensors="np", **how)
        arrays = {name: np.asarray(each)[0] for name, each in made.items()}
        return {n: x.astype(np.float32) if x.dtype.kind == "f" else x for n, x in arrays.items()}

    def extract(self, column: Column, row: int) -> Arrays:
        if self.task == Task.IMAGES:
            return self._process(column.read_image(row, self._mode))
        return self._process(column.read_audio(row, self._own.sampling_rate))

    def make_blank(self) -> Arrays:
        """A row's inputs, for a plan without data."""
        if self.task == Task.IMAGES:
            return self._process(Image.new(self._mode, (_USUAL_PIXELS, _USUAL_PIXELS)))
        return self._process(np.zeros(_USUAL_SECONDS * self._own.sampling_rate, np.float32))


def describe_shapes(row: Arrays, label_width: int, batch_size: int) -> Shapes:
    """A class has a `label_width` of 0."""
    inputs = {name: (batch_size, *each.shape) for name, each in row.items()}
    inputs["labels"] = (batch_size, label_width) if label_width else (batch_size,)
    real = [name for name, each in row.items() if each.dtype.kind == "f"]
    return Shapes(inputs, [max(label_width, 1)], (), real)


@dataclass(frozen=True)
class MediaRows(Rows):
    column: Column
    # By row of the table: a class, or a transcript's tokens.
    labels: Mapping[int, Any]
    kept: list[int]
    extractor: Extractor
    shapes: Shapes

    def __len__(self) -> int:
        return len(self.kept)

    def check(self, check_part: Callable[[Arrays], object]) -> None:
        """Each file's header has been read. To decode them all would take an epoch."""

    def _make_row(self, row: int) -> Arrays:
        made = {**self.extractor.extract(self.column, row), "labels": np.asarray(self.labels[row])}
        for name, values in made.items():
            wanted = self.shapes.inputs[name][1:]
            gaps = np.subtract(wanted, values.shape)
            if (gaps < 0).any() or (gaps.any() and self.extractor.task == Task.IMAGES):
                sizes = f"{list(values.shape)} here, and {list(wanted)} in another row"
                cells.refuse(self.column.table, row, f"the processor's '{name}' has shape {sizes}")
            if gaps.any():
                fill = IGNORED if name == "labels" else 0
                made[name] = np.pad(values, [(0, gap) for gap in gaps], constant_values=fill)
        return made

    def take(self, indices: np.ndarray, epoch: int = 0) -> Arrays:
        with ThreadPoolExecutor() as threads:
            rows = list(threads.map(self._make_row, [self.kept[index] for index in indices]))
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
