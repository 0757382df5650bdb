"""Checks a model by name on its twin, which is exported as the model is: without its weights."""

import copy
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from memopt import compiling
from memopt.checking import causality, verdicts
from memopt.checking.borrowing import borrow
from memopt.checking.steps import Tensors, UncheckedError
from memopt.checking.trial import Trial
from memopt.data.tasks import Task
from memopt.exporting import ExportError
from memopt.log import hiding
from memopt.models import twins
from memopt.models.pretrained import Pretrained

# Up to these, a step of the whole model is quicker than an export of a shrunk one.
_FEW_WEIGHTS, _FEW_TOKENS = 5_000_000, 1024


@dataclass
class TwinCheck:
    """`model` is on the meta device, and is to train on `rows` in batches of `shapes`."""

    source: Pretrained
    model: Any
    rows: Tensors
    shapes: compiling.Shapes

    def _has_few_weights(self) -> bool:
        return twins.count_elements(self.model) <= _FEW_WEIGHTS

    def _is_small(self) -> bool:
        tokens = max(map(math.prod, self.shapes.inputs.values()))
        return tokens <= _FEW_TOKENS and self._has_few_weights()

    def _complete(self, models: list[Any], batch: Tensors) -> None:
        self.source.attach_loss(models[0])
        twins.take_step(models, batch)

    def _make_twin(self) -> tuple[Any, Tensors]:
        size = self.shapes.inputs["input_ids"][0] if self._is_small() else None
        (twin,), batch = twins.make_twins([self.model], self.rows, self._complete, size)
        return twin, batch

    def _keep_text(self, twin: Any, batch: Tensors) -> Tensors:
        """Without labels, a model of preferences gives its logits."""
        return {"input_ids": batch["input_ids"]} if self.source.task == Task.PREFERENCE else batch

    def _export(self, twin: Any, batch: Tensors) -> tuple[Path, int | None]:
        """The graph, and the size of its symbolic axis if it has one."""
        source = replace(self.source, config=copy.deepcopy(twin.config))
        inputs = {name: tuple(x.shape) for name, x in batch.items()}
        shapes = replace(self.shapes, inputs=inputs, packing=())
        try:
            graph, *dims = compiling.export_cached(source, source.build_empty(()), shapes)
        except ExportError as error:
            reason = str(error).partition("\n")[0]
            raise UncheckedError(f"its small twin does not export: {reason}") from error
        return Path(graph), batch["input_ids"].shape[1] if dims else None

    def prepare(self) -> None:
        """Puts the verdict in the cache, unless the twin's export is the run's own."""
        if not self._is_small():
            self.run()

    # A decoder's rows are padded on the right, where it needs no mask.
    @hiding("transformers.modeling_utils", "recommend passing in an `attention_mask`")
    def _compare(self) -> None:
        twin, batch = self._make_twin()
        if self.source.task.is_causal:
            causality.require(twin, self._keep_text(twin, batch))
        graph, length = self._export(twin, batch)
        with borrow(twin) as loan:
            trial = Trial(loan, batch)
            trial.compare(f"a small twin of {type(twin).__name__}", graph, length)
            if self.shapes.packing:
                trial.compare_packed(graph)

    def run(self) -> str:
        """Returns what was checked."""
        config, shapes = self.model.config, self.shapes
        fields = config.to_dict() | {"_name_or_path": "", "id2label": None, "label2id": None}
        kinds = (
            type(self.model),
            config._attn_implementation,
            config.num_labels,
            self.source.slots,
            self.source.describe_loss(),
        )
        layout = (shapes.inputs, len(shapes.lengths) > 1, twins.is_padded_on_left(self.rows))
        verdicts.remember((fields, kinds, layout, bool(shapes.packing)), self._compare)
        return "a small twin"
