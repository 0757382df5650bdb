"""Lets a model on PyTorch's meta device be traced, though its weights are nowhere."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import onnx_ir as ir
import torch

from memopt.exporting.refusals import ExportError


def has_weights(model: torch.nn.Module) -> bool:
    return not any(parameter.is_meta for parameter in model.parameters())


def _compute_buffers(owner: torch.nn.Module, module: torch.nn.Module, names: list[str]) -> None:
    """No checkpoint has such buffers as rotary frequencies; transformers derives them."""
    attempts = []
    for fill in (0, 1):
        for name in names:
            setattr(module, name, torch.full_like(module.get_buffer(name), fill, device="cpu"))
        getattr(owner, "_init_weights", lambda _: None)(module)
        attempts.append([module.get_buffer(name) for name in names])
    for name, first, second in zip(names, *attempts, strict=True):
        if not torch.equal(first, second):
            raise ExportError(
                f"the buffer {name} of {type(module).__name__} has no values; "
                "make the model under accelerate.init_empty_weights(), which keeps buffers"
            )


@contextmanager
def stand_ins(model: torch.nn.Module) -> Iterator[None]:
    """Meanwhile, each parameter has one element of storage, and each buffer its values."""
    owners = {
        module: owner
        for owner in model.modules()
        if owner is model or hasattr(owner, "_init_weights")
        for module in owner.modules()
    }
    # By identity, so that tied weights stay tied.
    parameters = {
        parameter: torch.nn.Parameter(
            torch.zeros((), dtype=parameter.dtype).expand(parameter.shape), parameter.requires_grad
        )
        for parameter in model.parameters()
        if parameter.is_meta
    }
    with ExitStack() as undo:
        for module, owner in owners.items():
            buffers = {n: b for n, b in module.named_buffers(recurse=False) if b.is_meta}
            for name, buffer in buffers.items():
                undo.callback(setattr, module, name, buffer)
            if buffers:
                _compute_buffers(owner, module, list(buffers))
        for module in owners:
            for name, own in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                undo.callback(setattr, module, name, own)
                setattr(module, name, parameters.get(own, own))
        yield


def leave_out(weight: ir.Value, location: str) -> None:
    """Makes an initializer refer to a file that is never written."""
    tensor = weight.const_value
    assert tensor is not None and weight.name is not None
    weight.const_value = ir.ExternalTensor(
        location, 0, tensor.nbytes, tensor.dtype, shape=ir.Shape(tensor.shape), name=weight.name
    )
