"""From a model's name and lists of files to the rows that a step takes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from memopt.data import batching, cells, class_weights, labels, splitting, summary
from memopt.data.encoding import NO_LABEL
from memopt.data.media import listing, transcripts
from memopt.data.media.decoding import Column
from memopt.data.media.features import Extractor, MediaRows, describe_shapes
from memopt.data.prepared import Prepared, Start, choose_classes, refuse_idle_options, tell_head
from memopt.data.tasks import Task
from memopt.errors import MemoptError
from memopt.log import quote
from memopt.models import pretrained, tokenizers
from memopt.options import Options

_SAMPLE_ROWS = 3


@dataclass
class _Labelled:
    """The rows of a table that train, with their labels and the seconds of their recordings."""

    column: Column
    tally: summary.Tally
    targets: dict[int, Any] = field(default_factory=dict)
    seconds: dict[int, float] = field(default_factory=dict)

    def leave_out(self, row: int, reason: str) -> None:
        self.tally.left_out.setdefault(reason, []).append(quote(self.column.table.places[row]))

    def read_classes(self, label: str, classes: labels.Classes) -> None:
        table = self.column.table
        for row, found in enumerate(labels.index_rows(table, label, Task.IMAGES, classes)):
            if found is None:
                self.leave_out(row, NO_LABEL)
                continue
            self.column.measure_image(row)
            self.targets[row] = found[0]
            self.tally.labels[found[0]] += 1

    def read_transcripts(self, label: str, extractor: Extractor, limit: int) -> None:
        """Cutting either side short would teach the model to make words up, or to drop them."""
        for row, text in enumerate(cells.read_texts(self.column.table, label, True)):
            tokens = transcripts.encode(text, extractor.processor.tokenizer, extractor.config)
            if not text.strip():
                self.leave_out(row, "no transcript")
            elif len(tokens) > limit:
                self.leave_out(row, f"a transcript of over {limit} tokens")
            elif (seconds := self.column.measure_seconds(row)) > extractor.most_seconds:
                self.leave_out(row, f"over {extractor.most_seconds:g} s of sound")
            elif not seconds:
                self.leave_out(row, "no sound")
            else:
                self.targets[row], self.seconds[row] = tokens, seconds

    def tell(self) -> None:
        self.tally.rows = len(self.targets)
        if not self.targets:
            reasons = " or ".join(self.tally.left_out)
            raise MemoptError(f"every row of {self.column.table.path} has {reasons}")
        summary.tell_counts(self.column.table, self.tally)

    def hash_rows(self) -> tuple[str, str]:
        """Without the files' sizes, and with them: a file that was mended is still its row."""
        names, sizes = hashlib.sha256(), hashlib.sha256()
        for row, label in self.targets.items():
            name, size = self.column.identify(row)
            names.update(ascii((name or size, label)).encode())
            sizes.update(ascii(size).encode())
        return names.hexdigest(), sizes.hexdigest()


def find_label_limit(config: Any, options: Options) -> int:
    most = getattr(config, "max_target_positions", None) or pretrained.find_length_limit(config)
    return int(min(most, options.get("max_length", most)))


def prepare_media(
    name: str, config: Any, task: Task, sources: Sequence[Any], options: Options, start: Start
) -> Prepared:
    refuse_idle_options(task, options)
    lists = [listing.open_list(each, task, options, at > 0) for at, each in enumerate(sources)]
    trained = lists[0][0]
    job = listing.choose_job(trained, task, options)
    assert job.label is not None
    processor = tokenizers.load(name, task, start.revision)
    summary.tell_job(trained, job, processor)
    extractor, limit = Extractor(task, processor, config), find_label_limit(config, options)
    classes, generation = choose_classes(trained, job, config, options, start.classes), {}
    if task == Task.SPEECH:
        generation = transcripts.set_language(name, processor.tokenizer, options.get("language"))

    if "eval_split" in options:
        lists = [(part, lists[0][1]) for part in splitting.split_tables([trained], options)]
        trained = lists[0][0]
    found = []
    for table, folder in lists:
        own = listing.match_job(table, job)
        assert own.label is not None
        found.append(
            each := _Labelled(Column(table, own.texts[0], folder), summary.Tally(task, None))
        )
        if task == Task.IMAGES:
            each.read_classes(own.label, classes)
        else:
            each.read_transcripts(own.label, extractor, limit)
        each.tell()

    row, label = next(iter(found[0].targets.items()))
    # The longest recording sets the shape, unless the processor pads all to one length.
    recordings = [(seconds, x.column, at) for x in found for at, seconds in x.seconds.items()]
    _, column, largest = max(
        recordings, key=lambda each: each[0], default=(0, found[0].column, row)
    )
    if task == Task.IMAGES:
        summary.tell_classes(trained, job, found[0].tally, classes)
        width, target = 0, classes.names[label]
    else:
        longest = max(len(tokens) for each in found for tokens in each.targets.values())
        width = min(batching.round_up(longest), limit)
        target = processor.tokenizer.decode(label, clean_up_tokenization_spaces=False)
    summary.tell_first_row(f"{quote(trained.places[row])} → {summary.mark(quote(target))}")

    shapes = describe_shapes(extractor.extract(column, largest), width, options["batch_size"])
    sets = [MediaRows(x.column, x.targets, list(x.targets), extractor, shapes) for x in found]
    first = sets[0].take(np.arange(min(len(sets[0]), _SAMPLE_ROWS)))
    sample = {key: torch.as_tensor(each) for key, each in first.items()}
    source = pretrained.Pretrained.configure(
        name, task, max(shapes.lengths), classes.names, revision=start.revision
    )
    source.class_weights = class_weights.choose(classes, found[0].tally.labels, options)
    tell_head(source, config, start)
    hashes = found[0].hash_rows()
    return Prepared(source, processor, shapes, sets, sample, *hashes, generation=generation)
