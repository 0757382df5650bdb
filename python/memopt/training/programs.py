"""Compiles a module for its batch, and again for each shorter one."""

import inspect
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path

import onnx
import torch

from memopt import binaries, checking, generating
from memopt.errors import MemoptError
from memopt.exporting import ExportError, export
from memopt.log import say
from memopt.options import Options, PlanOptions, spell_flags
from memopt.runtime import library
from memopt.training import adapters

Batch = Mapping[str, torch.Tensor]


def _unwrap(model: torch.nn.Module) -> torch.nn.Module:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_batch_norm(model: torch.nn.Module) -> bool:
    return any(isinstance(x, torch.nn.modules.batchnorm._BatchNorm) for x in model.modules())


def try_shorter(make: Callable[[], Path], rows: int, whole: int, options: Options) -> Path | None:
    """The program for a batch of fewer rows, or else a warning."""
    if rows % options.get("gpus", 1):
        cause = "the GPUs cannot share it evenly"
    else:
        say(f"compiling for a batch of {rows} too")
        try:
            return make()
        except ExportError as error:
            cause = str(error).partition("\n")[0]
    say(
        f"warning: a batch of {rows} is filled up to {whole}, which changes a loss that"
        f" mixes rows, since {cause}"
    )
    return None


def _ignores_rows(model: torch.nn.Module, batch: Batch) -> bool:
    """Whether rows without labels are known to change nothing, so that they can fill a batch."""
    return (
        type(_unwrap(model)).__module__.startswith("transformers.models.")
        and "labels" in batch
        and not batch["labels"].is_floating_point()
        and not getattr(model.config, "output_router_logits", False)
        and not has_batch_norm(model)
    )


def _match_floats(model: torch.nn.Module, batch: Batch) -> Batch:
    """NumPy's floats have 64 bits, which PyTorch would not multiply with narrower weights."""
    if any(each.dtype == torch.float64 for each in model.parameters()):
        return batch
    return {name: x.float() if x.dtype == torch.float64 else x for name, x in batch.items()}


class Programs:
    """Rows that fill a batch would count in its norms, its negatives and its means."""

    def __init__(
        self,
        model: torch.nn.Module,
        batch: Batch,
        options: Options,
        generation: generating.Generation | None = None,
    ) -> None:
        if library.find_rank(options.get("gpus", 1)) is not None:
            raise MemoptError(
                "each process would export a module of its own; call memopt once, without a"
                " launcher, or export the module and launch memopt-run"
            )
        if hasattr(model, "peft_config"):
            adapters.check_wrapped(model)
        self.model, self._batch, self._options = model, _match_floats(model, batch), options
        self._modes = {module: module.training for module in model.modules()}
        self._work, self._shorter = tempfile.TemporaryDirectory(), dict[int, Path]()
        self._rows = library.count_rows(batch)
        self._can_fill = _ignores_rows(model, batch)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            work = Path(self._work.name)
            self._flags = generating.export(model, generation, work) if generation else []
            graph = self._export(self._rows)
            checking.check_module(model, self._batch, graph, options)
            self.whole = self._compile(graph, options)
            on_failure.pop_all()

    def close(self) -> None:
        self._work.cleanup()

    def _export(self, rows: int) -> Path:
        (folder := Path(self._work.name, str(rows))).mkdir(exist_ok=True)
        given = {
            name: each[:rows] if each.ndim and rows < self._rows else each
            for name, each in self._batch.items()
            if name != "labels" or "loss" not in self._options
        }
        # The caller may have changed them since.
        with ExitStack() as undo:
            for module, mode in self._modes.items():
                undo.callback(setattr, module, "training", module.training)
                module.training = mode
            export(self.model, given, folder / "model.onnx")
        return folder / "model.onnx"

    def _compile(self, graph: Path, options: Mapping[str, object]) -> Path:
        program = graph.with_suffix(".mopt")
        if kept := self._options.get("no_quantize"):
            # A graph lacks the weights that its forward pass does not use.
            stored = onnx.load(graph, load_external_data=False).graph.initializer
            unused = dict(self.model.named_parameters()).keys() - {each.name for each in stored}
            options = {**options, "no_quantize": [name for name in kept if name not in unused]}
        flags = [*spell_flags(options, PlanOptions), *self._flags]
        binaries.run_tool("compile", graph, *flags, "-o", program)
        return program

    def _compile_shorter(self, rows: int) -> Path:
        def make() -> Path:
            return self._compile(self._export(rows), {**self._options, "report": None})

        return try_shorter(make, rows, self._rows, self._options) or self.whole

    def replan(self, program: Path, budget: str) -> None:
        unreported = {} if program == self.whole else {"report": None}
        self._compile(
            program.with_suffix(".onnx"), {**self._options, **unreported, "budget": budget}
        )

    def find(self, rows: int) -> Path:
        if self._can_fill or not 0 < rows < self._rows:
            return self.whole
        if rows not in self._shorter:
            self._shorter[rows] = self._compile_shorter(rows)
        return self._shorter[rows]

    def refuse_new_arguments(self, names: Collection[str]) -> None:
        for name in inspect.signature(_unwrap(self.model).forward).parameters:
            if name in names and name not in self._batch:
                raise MemoptError(f"the batch has '{name}', which the example batch must have too")
