"""Says which module and line cannot be exported, and what to do."""

import ast
import functools
import inspect
import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType

import numpy as np
import torch

from memopt.errors import MemoptError

WRAPPED = "wrapped."
REWRITE = "write it with other operations; docs/exporting.md lists what exports"
FIXED_SHAPES = (
    "memory is planned for fixed shapes, so keep every element and mask the others, as in "
    "`(losses * mask).sum() / mask.sum()`, or give them the loss's ignore_index"
)
CHANGE_A_COPY = (
    "compute with a changed copy, such as weight.clamp(...); or, if it should get no gradient, "
    "call requires_grad_(False) on it"
)
_NO_BRANCHES = (
    "compute both cases and choose with torch.where, and index with tensors where it now takes "
    "int() or .item() of one; in arithmetic, use .detach() in place of float()"
)
_PLUMBING = tuple(str(Path(file).parent) + "/" for file in (torch.__file__, np.__file__, __file__))
_FRAME = re.compile(r'File "(.+)", line (\d+)')

Frames = list[tuple[FrameType, int]]


class ExportError(MemoptError):
    """The model does something that cannot be exported."""


class RefusalError(Exception):
    """Raised where the model does what cannot be exported, unless `place` says where that was."""

    def __init__(self, reason: str, way_out: str, place: Frames | None = None):
        super().__init__(reason)
        self.way_out, self.place = way_out, place


@functools.cache
def is_model_code(file: str) -> bool:
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return not (is_standard or file.startswith((*_PLUMBING, "<frozen", "<eval_with_key")))


def list_callers() -> Frames:
    """Outermost first, from the call of the model on."""
    frames: Frames = []
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_filename.endswith("exporting/step.py"):
            break
        frames.append((frame, line))
    return frames[::-1]


def place_of(module: torch.nn.Module) -> str:
    """For a fault that no one line has: where the module's `forward` starts."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return _quote(code.co_filename, code.co_firstlineno) if code else ""


def _quote(file: str, line: int) -> str:
    return f"\n  {file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")


def _quote_last(lines: list[tuple[str, int]]) -> str:
    """The model's own line, or else that of a layer of torch.nn."""
    own = [each for each in lines if is_model_code(each[0])]
    layers = [each for each in lines if "/torch/nn/" in each[0] and "module.py" not in each[0]]
    return _quote(*(own or layers)[-1]) if own or layers else ""


def _walk_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _summarize(error: BaseException) -> tuple[str, str]:
    """The reason and the way out."""
    if isinstance(error, RefusalError):
        return str(error), error.way_out
    kind, text = type(error).__name__, str(error).strip().partition("\n")[0]
    if "DataDependent" in kind:
        return "Python's control flow, or a shape, depends on the values of a tensor", _NO_BRANCHES
    if "DynamicOutputShape" in kind:
        return "the shape of its result depends on the data", FIXED_SHAPES
    if "fake tensor in the exported program" in text:
        return (
            "it uses a tensor that tracing cannot follow, from a global cache or from vmap",
            "keep that tensor in a buffer, or compute it in each step; broadcast in place of vmap",
        )
    if "numpy()" in text:
        return "it hands a tensor to NumPy", "do that step with torch's functions"
    if op := re.search(r"No ONNX function found for <OpOverload\(op='(.+?)'", text):
        return f"PyTorch has no ONNX form of {op[1]}", REWRITE
    return f"{kind}: {text}", f"if the model runs in PyTorch on this batch, {REWRITE}"


class Refuser:
    """Makes the errors of one model."""

    def __init__(self, model: torch.nn.Module):
        self.model = model
        self.paths = {id(module): path for path, module in model.named_modules()}

    def refuse(self, module: torch.nn.Module, place: str, reason: str, way_out: str) -> ExportError:
        path, kind = self.paths.get(id(module)), type(module).__name__
        name = f"the module '{path}' ({kind})" if path else kind
        return ExportError(f"cannot export {name}: {reason}{place}\nnote: {way_out}")

    def refuse_node(self, metadata: Mapping[str, str], reason: str, way_out: str) -> ExportError:
        scopes = ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        stack = metadata.get("pkg.torch.onnx.stack_trace", "")
        return self._refuse_traced(scopes, stack, reason, way_out)

    def explain(self, error: Exception) -> ExportError:
        causes = list(_walk_causes(error))
        reason, way_out = _summarize(causes[-1])
        frames = [each for cause in causes for each in traceback.walk_tb(cause.__traceback__)]
        if isinstance(error, RefusalError) and error.place:
            frames = error.place
        # After tracing, the model's code no longer runs, and the failing node remembers it.
        for frame, _ in reversed(frames):
            for node in frame.f_locals.values():
                if isinstance(node, torch.fx.Node) and node.meta.get("stack_trace"):
                    scopes = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
                    return self._refuse_traced(scopes, node.meta["stack_trace"], reason, way_out)
        owners = [frame.f_locals.get("self") for frame, _ in frames]
        module = next((each for each in reversed(owners) if id(each) in self.paths), self.model)
        place = _quote_last([(frame.f_code.co_filename, line) for frame, line in frames])
        return self.refuse(module, place or place_of(module), reason, way_out)

    def _refuse_traced(
        self, scopes: list[str], stack: str, reason: str, way_out: str
    ) -> ExportError:
        modules = dict(self.model.named_modules(remove_duplicate=False))
        module = modules.get(scopes[-1].removeprefix(WRAPPED) if scopes else "", self.model)
        place = _quote_last([(file, int(line)) for file, line in _FRAME.findall(stack)])
        return self.refuse(module, place or place_of(module), reason, way_out)
