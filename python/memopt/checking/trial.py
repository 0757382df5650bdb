"""One comparison of an export with the module that it came from."""

import math
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
import torch

from memopt.binaries import CANNOT_PACK
from memopt.checking import explaining
from memopt.checking.borrowing import Loan
from memopt.checking.comparing import Difference, list_differences
from memopt.checking.compiled import Compiled, NotFiniteError
from memopt.checking.graphs import read_graph
from memopt.checking.pinning import pin_draws
from memopt.checking.reference import Observed, Reference
from memopt.checking.steps import Outcome, Tensors, UncheckedError
from memopt.checking.watching import Shaker, shake
from memopt.data.batching import LENGTH
from memopt.errors import NeedsPaddingError
from memopt.exporting import ExportError, export

_SHAKEN_RUNS = 4
# Far enough to leave a tie or a kink behind.
_NEARBY = 1e-2
# Padding that leaks into a row moves a gradient far more than another order of its sums does.
_PACKING_TOLERANCE = 1e-3


def _is_finite(outcome: Outcome) -> bool:
    sums = [gradient.sum().item() for gradient in outcome.gradients.values()]
    return all(map(math.isfinite, outcome.losses + sums))


def _unsettle(values: Tensors, names: Sequence[str]) -> Tensors:
    """A layer of zeros hides every gradient before it, and equal weights make ties."""
    generator, changed = torch.Generator().manual_seed(0), dict(values)
    for name in names:
        weight = values[name]
        if weight.numel() and weight.min() == weight.max() and (weight.numel() > 1 or weight == 0):
            changed[name] = weight + 0.05 * torch.rand(weight.shape, generator=generator)
    return changed


def export_quietly(model: torch.nn.Module, batch: Tensors, graph: Path) -> None:
    """The run's own export has given the warnings."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            export(model, batch, graph)
    except ExportError as error:
        reason = str(error).partition("\n")[0]
        raise UncheckedError(f"cut down, it does not export: {reason}") from error


class Trial:
    """Takes PyTorch's step at once, and ours in `compare`."""

    def __init__(self, loan: Loan, batch: Tensors, added_loss: str | None = None):
        self._loan, self._is_repeatable = loan, True
        self._trained = [n for n, p in loan.model.named_parameters() if p.requires_grad]
        for start in (_unsettle(loan.values, self._trained), loan.values):
            self._start, self._reference = start, Reference(loan, batch, added_loss)
            self.theirs = self._reference.run(self._start)
            if _is_finite(self.theirs):
                return
        raise UncheckedError("PyTorch's own loss or gradients are not finite on the first rows")

    def _try_step(self, start: Tensors, shaker: Shaker | None = None) -> Observed | None:
        """Other weights may be out of a module's range, which must not excuse a difference."""
        with suppress(UncheckedError):
            step = self._reference.run(start, len(self.theirs.losses), shaker)
            return step if _is_finite(step) else None
        return None

    def _find_differences(
        self, compiled: Compiled, start: Tensors, theirs: Observed
    ) -> list[Difference]:
        ours = compiled.run(start, theirs)
        theirs = replace(theirs, state=self._select_kept(theirs.state, ours.state))
        differences, log = list_differences(ours, theirs, start), theirs.log
        for seed in range(_SHAKEN_RUNS):
            if not differences:
                break
            if (shaken := self._try_step(start, Shaker(seed))) is None:
                continue
            # Other ops show more than rounding. One such run may only have filled a cache.
            if shaken.log == log:
                differences = [each for each in differences if not each.is_explained_by(shaken)]
            elif seed:
                self._is_repeatable = False
            log = shaken.log
        return differences

    def _select_kept(self, theirs: Tensors, ours: Tensors) -> Tensors:
        """State that is not saved matters only by what it does to the second step."""
        saved = self._loan.model.state_dict().keys()
        return {
            name: values
            for name, values in theirs.items()
            if name in ours or (name in saved and not name.endswith("num_batches_tracked"))
        }

    def _agrees_nearby(self, compiled: Compiled) -> bool:
        """At a tie or a kink, several gradients are right. A fault stays when the weights move."""
        generator = torch.Generator().manual_seed(0)
        moved = {name: shake(self._start[name], generator, _NEARBY) for name in self._trained}
        # Whole numbers too, since ties are often among them.
        start = self._start | {
            name: weight + _NEARBY**2 * torch.randn(weight.shape, generator=generator)
            for name, weight in moved.items()
        }
        if (theirs := self._try_step(start)) is None:
            return False
        return not self._find_differences(compiled, start, theirs) and self._is_repeatable

    def _prepare(self, model: ir.Model, folder: Path, flags: list[str]) -> Compiled:
        if self._reference.added_loss:
            flags = [*flags, f"--loss={self._reference.added_loss}"]
        saved = self._loan.model.state_dict().keys()
        stored = [name for name in self._start if name in saved]
        batch = self._reference.batch
        compiled = Compiled(ir.to_proto(model), folder, flags, batch, self._trained, stored)
        compiled.compile(self._trained)
        return compiled

    def compare(self, subject: str, graph: Path, length: int | None = None) -> None:
        """Raises a MemoptError about `subject` if the export in `graph` trains in another way.

        `length` is the size of its symbolic axis, if it has one.
        """
        model = read_graph(graph)
        pairing = pin_draws(model.graph, self._reference.draws, length)
        if pairing.changes_draws:
            self.theirs = self._reference.run(self._start, len(self.theirs.losses))
        with tempfile.TemporaryDirectory() as work:
            compiled = self._prepare(model, Path(work), [f"--dim=length={length}"] * bool(length))
            try:
                differences = self._find_differences(compiled, self._start, self.theirs)
                if not differences or self._agrees_nearby(compiled):
                    return
            except NotFiniteError:
                name = compiled.find_not_finite(self._start, len(self.theirs.losses))
                raise explaining.explain_not_finite(subject, name) from None
        evidence = explaining.Evidence(
            self._loan.model, differences, self.theirs, pairing, self._is_repeatable
        )
        raise explaining.explain(subject, evidence)

    def compare_packed(self, graph: Path) -> None:
        """Raises NeedsPaddingError if our own step changes when its rows lose their padding.

        The compiler cannot see that a mask hides the padding, since the mask is data.
        """
        batch, outcomes = self._reference.batch, []
        # Without a mask, a row ends with its last label.
        lengths = batch.get("attention_mask", torch.zeros_like(batch["input_ids"])).sum(1)
        for flags in ([f"--row-lengths={batch['input_ids'].shape[1]}"], []):
            with tempfile.TemporaryDirectory() as work:
                try:
                    compiled = self._prepare(read_graph(graph), Path(work), flags)
                except UncheckedError as error:
                    # The run's own compilation decides, and may train fewer weights.
                    if CANNOT_PACK in str(error):
                        return
                    raise
                compiled.batch = batch | {LENGTH: lengths}
                try:
                    outcomes.append(compiled.run(self._start, self.theirs))
                except NotFiniteError:
                    raise NeedsPaddingError(f"{CANNOT_PACK}, since it reads the padding") from None
        for each in list_differences(outcomes[0], outcomes[1], self._start):
            if not each.distance <= _PACKING_TOLERANCE * each.size:
                raise NeedsPaddingError(f"{CANNOT_PACK}, since the padding changes its results")
