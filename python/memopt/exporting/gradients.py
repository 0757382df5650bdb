"""Marks where PyTorch stops a gradient, which ONNX would let pass.

`requires_grad` cannot tell: the compiler may later train a frozen layer, or give it an adapter.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from memopt.exporting import ops
from memopt.exporting.calls import Call, Mode, base_of, find_tensors
from memopt.exporting.refusals import CHANGE_A_COPY, Frames, RefusalError, list_callers

Hook = Callable[[Tensor], Tensor | None]

_DIFFERENTIATES = {"grad", "backward"}


class Gradients(Mode):
    """A tensor is stopped if no gradient passes through it, whichever weights train.

    What is computed from stopped tensors alone is stopped too, so the op StopGradient comes only
    where one meets another float. So a teacher's layers keep the patterns that the compiler knows.
    """

    def __init__(self, parameters: Iterable[Tensor]):
        super().__init__()
        self.trained = {parameter for parameter in parameters if parameter.requires_grad}
        # Those that a gradient may reach, and where each of the trained ones was written.
        self.differentiated: set[Tensor] = set()
        self.writers: dict[Tensor, Frames] = {}
        # The results of CustomGradient ops, which the exporter must be made to keep.
        self.rules: list[Tensor] = []
        self.hooks: OrderedDict[int, tuple[Tensor, Hook]] = OrderedDict()
        self._stopped = WeakIdKeyDictionary()
        # For each result of `detach`, the tensor whose memory it shares.
        self._owners = WeakIdKeyDictionary()

    def is_stopped(self, tensor: Tensor) -> bool:
        if tensor in self.trained:
            return not tensor.requires_grad
        return tensor in self._stopped and tensor.grad_fn is None

    def seal(self, tensor: Tensor) -> Tensor:
        """The tensor as an operand of an op that is differentiated."""
        if not self.is_stopped(tensor):
            return tensor
        return ops.emit("StopGradient", tensor.detach() if tensor.requires_grad else tensor)

    def add_rule(self, source: Tensor, gradient: Tensor, taps: Sequence[Tensor]) -> None:
        self.rules.append(ops.emit("CustomGradient", source, gradient, *taps))

    def watch(self, tensor: Tensor, hook: Hook) -> RemovableHandle:
        """Hook stands for the tensor as it is now, in all its uses; see `tracing`."""
        handle = RemovableHandle(self.hooks)
        self.hooks[handle.id] = (ops.emit("Hook", tensor), hook)
        return handle

    def handle(self, call: Call) -> Any:
        name = call.name
        if name in ("detach", "data.get"):
            return self._detach(call.argument(0, "input"))
        if name == "detach_":
            return self._mark(call.args[0].detach_())
        if name == "data.set":
            with torch.no_grad():
                self.handle(Call(Tensor.copy_, call.args, {}))
            return None
        if name == "register_hook":
            return self.watch(*call.args)
        if name in _DIFFERENTIATES:
            raise RefusalError(
                "it differentiates inside the forward pass",
                "write that derivative out with ordinary operations, or as a finite difference",
            )
        if name.endswith((".get", ".set")) and name not in ("T.get", "mT.get", "H.get", "mH.get"):
            return call.run()
        if name in ("item", "tolist") and call.args[0].is_floating_point():
            with torch.no_grad():
                return call.function(ops.emit("StopGradient", call.args[0]))
        return self._compute(call)

    def _mark(self, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            self._stopped[tensor] = True
        return tensor

    def _detach(self, tensor: Tensor) -> Tensor:
        alias = tensor.detach()
        self._owners[alias] = self._find_owner(tensor)
        return self._mark(alias)

    def _find_owner(self, tensor: Tensor) -> Tensor:
        return self._owners.get(base_of(tensor), base_of(tensor))

    def _compute(self, call: Call) -> Any:
        floats = [tensor for tensor in call.list_tensors() if tensor.is_floating_point()]
        written = [tensor for tensor in call.list_written() if tensor.is_floating_point()]
        stopped = [self.is_stopped(tensor) for tensor in floats]
        is_recorded = torch.is_grad_enabled() and not (stopped and all(stopped))
        histories = self._note_histories(written)
        if is_recorded and any(stopped):
            for tensor in filter(self.is_stopped, written):
                base_of(tensor).copy_(self.seal(self._mark(base_of(tensor))))
                self._stopped.pop(tensor, None)
                self._stopped.pop(base_of(tensor), None)
            call = call.with_tensors(self.seal)
        result = call.run()
        for owner, before in histories:
            self._restore_history(owner, before)
        for tensor in find_tensors(result):
            if any(tensor is each for each in floats):
                continue
            if not is_recorded or (not tensor.requires_grad and _requires_grad(floats, stopped)):
                self._mark(tensor)
            elif tensor.requires_grad:
                self.differentiated.update(
                    each for each in floats if each in self.trained and each.requires_grad
                )
        return result

    def _note_histories(self, written: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """The tensors that a write changes unseen by autograd, each with its value before."""
        histories = []
        for tensor in written:
            owner = self._find_owner(tensor)
            if owner in self.trained:
                # The stand-in for a weight without values cannot be written.
                if 0 in owner.stride():
                    raise RefusalError("its forward pass changes a parameter", CHANGE_A_COPY)
                self.writers.setdefault(owner, list_callers())
            is_seen = torch.is_grad_enabled() and owner is base_of(tensor)
            if not is_seen and not self.is_stopped(owner):
                with torch.enable_grad():
                    histories.append((owner, owner.clone()))
        return histories

    def _restore_history(self, owner: Tensor, before: Tensor) -> None:
        """The new value takes the gradient of the old one."""
        with torch.no_grad():
            tap = ops.emit("Tap", owner, before)
            self.add_rule(before, ops.emit("Cotangent", tap), [tap])
            owner.copy_(tap)


def _requires_grad(floats: list[Tensor], stopped: list[bool]) -> bool:
    return any(
        each.requires_grad and not is_stopped
        for each, is_stopped in zip(floats, stopped, strict=True)
    )
