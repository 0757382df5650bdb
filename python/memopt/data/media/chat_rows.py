"""Makes the rows of chats that have images, with the model's own processor."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from PIL import Image

from memopt.compiling import Shapes
from memopt.data import batching, cells
from memopt.data.media.decoding import Column
from memopt.data.rows import Rows
from memopt.data.templates import Spans
from memopt.data.tokens import Tokenizer
from memopt.errors import attempt
from memopt.log import quote
from memopt.models import slots
from memopt.models.processors import Processor, Tensors
from memopt.runtime.library import Arrays


@dataclass(frozen=True)
class Rendered:
    """A chat's text, with a placeholder for each of these rows of a column of images."""

    text: str
    spans: Spans
    images: range

    def expand(self, placeholder: str, replacements: Sequence[str]) -> tuple[str, Spans]:
        first, *rest = self.text.split(placeholder)
        shifts = [0, *accumulate(len(each) - len(placeholder) for each in replacements)]
        spans = [
            (start + (shift := shifts[self.text.count(placeholder, 0, start)]), end + shift)
            for start, end in self.spans
        ]
        return first + "".join(chain(*zip(replacements, rest, strict=True))), spans


@dataclass(frozen=True)
class Footprint:
    """What an image takes of a row."""

    text: str
    tokens: int
    pieces: int


@dataclass
class Measurer:
    """Tells an image's footprint from its size, so that no image is decoded before its step."""

    processor: Processor
    config: Any
    # What the processor gave for the first image.
    example: Tensors = field(default_factory=dict)
    _known: dict[object, Footprint] = field(default_factory=dict)

    def measure(self, size: tuple[int, int]) -> Footprint:
        if (kind := self.processor.classify_size(size)) not in self._known:
            self._known[kind] = self._try_blank(size)
        return self._known[kind]

    def _try_blank(self, size: tuple[int, int]) -> Footprint:
        name, token = self.processor.name, getattr(self.config, "image_token_id", None)
        row, (text,) = self.processor.run(self.processor.placeholder, [Image.new("RGB", size)])
        slots.check_pieces(name, row)
        if token is None or not (tokens := int((row["input_ids"] == token).sum())):
            slots.refuse(name, "its processor gives an image no tokens of the kind that it reads")
        self.example = self.example or row
        pixels, usual = (slots.list_pieces(each)[slots.PIXELS] for each in (row, self.example))
        made = Footprint(text, tokens, len(pixels))
        first = next(iter(self._known.values()), made)
        if pixels.shape[1:] != usual.shape[1:]:
            slots.refuse(name, "its processor gives them several shapes")
        if made.tokens * first.pieces != first.tokens * made.pieces and slots.PLACES not in row:
            slots.refuse(name, "the number of an image's features depends on its padding")
        return made


@dataclass(frozen=True)
class ChatRows(Rows):
    rows: list[Rendered]
    images: Column
    processor: Processor
    tokenizer: Tokenizer
    filler: slots.Filler

    def __len__(self) -> int:
        return len(self.rows)

    def check(self, check_part: Callable[[Arrays], object]) -> None:
        """Each file's header has been read. To decode them all would take an epoch."""

    def _encode(self, text: str, spans: Spans) -> Tensors:
        columns, _ = self.tokenizer.encode_spans([(text, spans)], are_framed=True)
        return {name: torch.tensor(each) for name, each in columns.items()}

    def _make_row(self, row: Rendered) -> Tensors:
        if not row.images:
            return self._encode(row.text, row.spans)
        table, first = self.images.table, row.images[0]
        images = [self.images.read_image(each, "RGB") for each in row.images]
        with attempt(f"apply the processor to {quote(table.describe(first))}"):
            made, texts = self.processor.run(row.text, images)
        own = self._encode(*row.expand(self.processor.placeholder, texts))
        length, pieces = own["labels"].shape[1], len(slots.list_pieces(made)[slots.PIXELS])
        made = {name: x[:, :length] if slots.is_per_token(name) else x for name, x in made.items()}
        if not torch.equal(made["input_ids"], own["input_ids"]):
            cells.refuse(table, first, "the processor gives it other tokens than the tokenizer")
        if length > self.filler.length or pieces > self.filler.slots:
            cells.refuse(table, first, "its images take more tokens than when the run began")
        return made | own

    def take(self, indices: np.ndarray, epoch: int = 0) -> Arrays:
        with ThreadPoolExecutor() as threads:
            rows = list(threads.map(self._make_row, [self.rows[index] for index in indices]))
        batch = {name: each.numpy() for name, each in self.filler.fill(rows).items()}
        return batch | {batching.LENGTH: np.array([row["labels"].shape[1] for row in rows])}


def describe_shapes(filler: slots.Filler, batch_size: int, lengths: list[int]) -> Shapes:
    row = filler.fill_row(dict.fromkeys(("input_ids", "labels"), torch.zeros(1, 1).long()))
    return Shapes(
        {name: (batch_size, *each.shape) for name, each in row.items()},
        lengths,
        list(filter(slots.is_per_token, row)),
        [name for name, each in row.items() if each.is_floating_point()],
        flags=[name for name, each in row.items() if each.dtype == torch.bool],
    )
