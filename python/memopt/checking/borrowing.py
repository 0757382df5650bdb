"""Runs a user's module on copies of its tensors, and hands it back as it was.

A deep copy would not do: it drops the hooks of parameters, and closures go on naming the original.
"""

import copy
import random
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memopt.checking.steps import Tensors


def widen(tensor: Tensor) -> Tensor:
    """On the host, with floats of at least 32 bits."""
    is_narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().cpu().float() if is_narrow else tensor.detach().cpu()


def name_tensors(model: torch.nn.Module) -> Tensors:
    """Parameters, buffers, and tensors that are plain attributes; each under its first name."""
    plain = (
        (f"{prefix}.{name}".lstrip("."), value)
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_leaf
    )
    firsts: dict[Tensor, str] = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers(), *plain):
        firsts.setdefault(tensor, name)
    return {name: tensor for tensor, name in firsts.items()}


def _is_same(now: Any, before: Any) -> bool:
    if isinstance(now, dict):
        return now.keys() == before.keys() and all(now[key] is before[key] for key in now)
    if isinstance(now, list):
        return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))
    return bool(now == before)


class _Attributes:
    """The attributes of all submodules, and the contents of those that are containers."""

    def __init__(self, model: torch.nn.Module):
        self._saved: list[tuple[str, Any, Any]] = []
        for prefix, module in model.named_modules():
            self._saved.append((prefix, vars(module), dict(vars(module))))
            for name, value in vars(module).items():
                if isinstance(value, dict | list | set):
                    self._saved.append((f"{prefix}.{name}", value, copy.copy(value)))

    def list_changed(self) -> list[str]:
        names = []
        for path, now, before in self._saved:
            if not _is_same(now, before):
                keys = [k for k in now if now[k] is not before.get(k)] if type(now) is dict else []
                names += [f"{path}.{key}" for key in keys] or [path]
        return [name.replace("._buffers.", ".").lstrip(".") for name in names]

    def restore(self) -> None:
        for _, now, before in self._saved:
            if not _is_same(now, before):
                now.clear()
                (now.extend if isinstance(now, list) else now.update)(before)


def _read_generators() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


class Loan:
    """A module that may be run again and again from the same start."""

    def __init__(self, model: torch.nn.Module):
        self.model, self.tensors = model, name_tensors(model)
        # These may share the user's memory, so they are never written.
        self.values = {name: widen(tensor) for name, tensor in self.tensors.items()}
        self._attributes, self._generators = _Attributes(model), _read_generators()

    def rewind(self) -> None:
        self._attributes.restore()
        random.setstate(self._generators[0])
        np.random.set_state(self._generators[1])

    def load(self, values: Mapping[str, Tensor]) -> None:
        self.rewind()
        for name, tensor in self.tensors.items():
            tensor.grad = None
            tensor.data = values[name].clone()

    def list_assigned(self) -> list[str]:
        """The attributes that have been given other objects since `load`."""
        return self._attributes.list_changed()

    def has_drawn_outside_pytorch(self) -> bool:
        (python, numpy), (old_python, old_numpy) = _read_generators(), self._generators
        return bool(python != old_python or not all(map(np.array_equal, numpy, old_numpy)))


def _enter_training(model: torch.nn.Module) -> None:
    """Each part keeps its mode, unless all are in `eval()`, as `from_pretrained` leaves them."""
    if not any(module.training for module in model.modules()):
        model.train()


@contextmanager
def borrow(model: torch.nn.Module, thawed: Collection[str] = ()) -> Iterator[Loan]:
    """Meanwhile the module is on the host, in training mode, and `thawed` need gradients."""
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.callback(_Attributes(model).restore)
        for name, tensor in name_tensors(model).items():
            for field in ("requires_grad", "grad", "data"):
                undo.callback(setattr, tensor, field, getattr(tensor, field))
            undo.callback(setattr, tensor, "grad", None)
            if name in thawed:
                tensor.requires_grad_()
        _enter_training(model)
        loan = Loan(model)
        undo.callback(loan.rewind)
        yield loan
