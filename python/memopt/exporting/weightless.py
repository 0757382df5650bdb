"""Lets a model on PyTorch's meta device be traced, though its weights are nowhere."""

import copy
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import onnx_ir as ir
import torch

from memopt.exporting.refusals import ExportError


def has_weights(model: torch.nn.Module) -> bool:
    return not any(parameter.is_meta for parameter in model.parameters())


def _derive_buffers(owner: Any, module: torch.nn.Module, names: list[str]) -> bool:
    """No checkpoint has such buffers as rotary frequencies. Says if transformers derives them."""
    attempts = []
    for fill in (0, 1):
        for name in names:
            setattr(module, name, torch.full_like(module.get_buffer(name), fill, device="cpu"))
        getattr(owner, "_init_weights", lambda _: None)(module)
        attempts.append([module.get_buffer(name) for name in names])
    return all(map(torch.equal, *attempts))


def _build_with_buffers(owner: Any) -> dict[torch.nn.Module, torch.nn.Module]:
    """For each module, a new one that has values in its buffers, but none in its parameters."""

    def empty(_: Any, __: str, weight: torch.nn.Parameter) -> torch.nn.Parameter:
        return torch.nn.Parameter(weight.to("meta"), weight.requires_grad)

    if not hasattr(owner, "_from_config"):
        return {}
    hook = torch.nn.modules.module.register_module_parameter_registration_hook(empty)
    with hook, torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        built = dict(type(owner)._from_config(copy.deepcopy(owner.config)).named_modules())
    return {module: built[name] for name, module in owner.named_modules() if name in built}


def _fill_buffers(owner: Any, module: torch.nn.Module, names: list[str], build: Any) -> None:
    types = [module.get_buffer(name).dtype for name in names]
    if _derive_buffers(owner, module, names):
        return
    made = dict(build(owner).get(module, torch.nn.Module()).named_buffers(recurse=False))
    for name, dtype in zip(names, types, strict=True):
        if name not in made or made[name].is_meta:
            raise ExportError(
                f"the buffer {name} of {type(module).__name__} has no values; "
                "make the model under accelerate.init_empty_weights(), which keeps buffers"
            )
        setattr(module, name, made[name].to(dtype))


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
    build = functools.cache(_build_with_buffers)
    with ExitStack() as undo:
        for module, owner in owners.items():
            buffers = {n: b for n, b in module.named_buffers(recurse=False) if b.is_meta}
            for name, buffer in buffers.items():
                undo.callback(setattr, module, name, buffer)
            if buffers:
                _fill_buffers(owner, module, list(buffers), build)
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
