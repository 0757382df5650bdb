"""What a model keeps from one step to the next: tensors, Python's values, and generators."""

import copy
import functools
import gc
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from memopt.exporting.calls import find_tensors
from memopt.exporting.refusals import Frames, is_model_code, list_callers

_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set")
# transformers adds those that record hidden states in a first run, and notes that in an attribute.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


class Attributes:
    """The attributes of a model's modules as they are now, with what their containers hold."""

    def __init__(self, model: torch.nn.Module):
        self._own = {module: dict(vars(module)) for module in model.modules()}
        self._contents = [
            (value, copy.copy(value))
            for own in self._own.values()
            for name, value in own.items()
            if name in _HOOKS
            or (type(value) in (list, dict, set, deque) and (name in _TABLES or "hook" not in name))
        ]

    def restore(self) -> None:
        for module, own in self._own.items():
            vars(module).clear()
            vars(module).update(own)
        for container, contents in self._contents:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(contents)

    def list_changed_numbers(self) -> list[str]:
        return [
            name
            for module, own in self._own.items()
            for name, before in own.items()
            if isinstance(before, int | float)
            and isinstance(after := vars(module).get(name), int | float)
            and after != before
        ]


@contextmanager
def restoring(model: torch.nn.Module) -> Iterator[Attributes]:
    before = Attributes(model)
    try:
        yield before
    finally:
        before.restore()


def list_slots(model: torch.nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
    """Each parameter and buffer, with the table that holds it and its key there."""
    return [
        (table, name, tensor)
        for module in model.modules()
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None
    ]


@contextmanager
def tensors_as_buffers(model: torch.nn.Module) -> Iterator[None]:
    """Meanwhile, a tensor in a plain attribute is a buffer, so that its updates count too."""
    copies = {tensor: tensor for tensor in model.buffers()}
    with restoring(model):
        for module in model.modules():
            for name, value in list(vars(module).items()):
                if type(value) is Tensor and not value.is_meta and not hasattr(type(module), name):
                    # A copy, since it may share a parameter's memory.
                    own = copies.setdefault(value, value.detach().clone())
                    del vars(module)[name]
                    module.register_buffer(name, own, persistent=False)
        yield


class Caches:
    """Those of functools, which would carry a tensor without values from one run to the next."""

    def __init__(self) -> None:
        self._all = [x for x in gc.get_objects() if type(x) is functools._lru_cache_wrapper]
        self._misses = [each.cache_info().misses for each in self._all]

    def drop_stand_ins(self) -> None:
        for cache, misses in zip(self._all, self._misses, strict=True):
            if cache.cache_info().misses != misses:
                held = find_tensors(gc.get_referents(cache))
                if any(isinstance(each, FakeTensor) for each in held):
                    cache.cache_clear()


class Generators:
    """Those of Python and NumPy that a model can reach, whose draws tracing would fix for good."""

    def __init__(self, model: torch.nn.Module):
        holders = [vars(module) for module in model.modules()]
        kinds = {type(module).__module__ for module in model.modules()}
        holders += [vars(sys.modules[name]) for name in kinds if name in sys.modules]
        found = [
            x for holder in holders for x in holder.values() if issubclass(type(x), _GENERATORS)
        ]
        self._all: list[Any] = [random, np.random, *found]
        self._start = self._read()

    def _read(self) -> list[Any]:
        states: list[Any] = [torch.initial_seed()]
        for each in self._all:
            if isinstance(each, np.random.Generator):
                states.append(str(each.bit_generator.state))
            elif hasattr(each, "get_state"):
                _, key, *rest = each.get_state()
                states.append((key.tobytes(), *rest))
            elif not isinstance(each, random.SystemRandom):
                states.append(each.getstate())
        return states

    def have_moved(self) -> bool:
        return self._read() != self._start


def find_line(run: Callable[[], object], has_happened: Callable[[], bool]) -> Frames | None:
    """Runs the model line by line, up to the one that makes `has_happened` true."""
    last: list[Frames | None] = [None]

    def step(frame: FrameType, event: str, _: Any) -> Any:
        if not is_model_code(frame.f_code.co_filename):
            return None
        with torch._C.DisableTorchFunction():
            if has_happened():
                sys.settrace(None)
                return None
        if event != "return":
            last[0] = list_callers()
        return step

    earlier = sys.gettrace()
    sys.settrace(step)
    try:
        with suppress(Exception):
            run()
    finally:
        sys.settrace(earlier)
    return last[0]
