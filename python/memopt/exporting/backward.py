"""Traces the code that a model runs in its backward pass: of autograd.Functions, and hooks.

A Tap takes a value's cotangent out of the compiler's differentiation. That code runs on a
Cotangent, which stands for it, and a CustomGradient gives the result back.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.utils.checkpoint
from torch import Tensor

from memopt.exporting import ops
from memopt.exporting.gradients import Gradients
from memopt.exporting.refusals import RefusalError


class _Context:
    """The `ctx` of an autograd.Function."""

    def __init__(self, needs_input_grad: tuple[bool, ...]):
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self.dirty_tensors: tuple[Tensor, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()

    @property
    def saved_variables(self) -> tuple[Tensor | None, ...]:
        return self.saved_tensors

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def save_for_forward(self, *_: Tensor) -> None:
        """Only forward-mode differentiation would read them."""

    def set_materialize_grads(self, _: bool) -> None:
        """An absent gradient is always zeros here, which `backward` must treat as None."""


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _is_among(tensor: Tensor, tensors: Sequence[Tensor]) -> bool:
    return any(tensor is each for each in tensors)


class Backward:
    def __init__(self, gradients: Gradients, state: Sequence[Tensor]):
        self.gradients, self.state = gradients, state

    @contextmanager
    def intercept(self) -> Iterator[None]:
        # The class below Function, so that an `apply` that was bound earlier comes here too.
        below = torch.autograd.function._SingleLevelFunction

        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            if self.gradients in torch.overrides._get_current_function_mode_stack():
                return self._apply(function, *args, **kwargs)
            return super(below, function).apply(*args, **kwargs)  # type: ignore[misc]

        with ExitStack() as undo:
            for owner, name, replacement in (
                (below, "apply", classmethod(apply)),
                (torch.nn.modules.module, "BackwardHook", partial(_ModuleHooks, self)),
                # The planner decides what to recompute.
                (torch.utils.checkpoint, "_checkpoint_without_reentrant_generator", _do_not_save),
                (torch.nn.Module, "_maybe_warn_non_full_backward_hook", _refuse_old_hook),
            ):
                undo.enter_context(patch.object(owner, name, replacement))
            yield

    def finish(self) -> None:
        """A tensor's hook runs only now, since it may read what was computed after it."""
        for tensor, hook in list(self.gradients.hooks.values()):
            tap = ops.emit("Tap", tensor, tensor)
            given = ops.emit("Cotangent", tap)
            changed = self.run(hook, given)
            self.gradients.add_rule(tensor, given if changed is None else changed, [tap])

    def carries_gradient(self, value: Any) -> bool:
        return (
            isinstance(value, Tensor)
            and value.is_floating_point()
            and not self.gradients.is_stopped(value)
        )

    def run(self, code: Callable[..., Any], *args: Any) -> Any:
        versions = [tensor._version for tensor in self.state]
        with torch.no_grad():
            result = code(*args)
        if versions != [tensor._version for tensor in self.state]:
            name = getattr(code, "__qualname__", repr(code))
            raise RefusalError(
                f"{name} changes a buffer or a parameter in the backward pass",
                "update it in forward",
            )
        return result

    def _apply(self, function: Any, *args: Any) -> Any:
        if function is torch.utils.checkpoint.CheckpointFunction:
            return args[0](*args[2:])
        needs = tuple(torch.is_grad_enabled() and self.carries_gradient(each) for each in args)
        # Copies, since `forward` may write to its arguments.
        sources = {place: args[place].clone() for place, need in enumerate(needs) if need}
        context = _Context(needs)
        with torch.no_grad():
            if function.setup_context is torch.autograd.Function.setup_context:
                result = function.forward(context, *args)
            else:
                result = function.forward(*args)
                function.setup_context(context, args, result)
        if not sources:
            return result
        outputs, taps = list(_as_tuple(result)), {}
        for place, output in enumerate(outputs):
            is_float = isinstance(output, Tensor) and output.is_floating_point()
            if is_float and not _is_among(output, context.non_differentiable):
                taps[place] = ops.emit("Tap", output, *sources.values())
        if taps:
            self._trace_backward(function, context, sources, outputs, taps)
        for place, tap in taps.items():
            is_dirty = _is_among(outputs[place], context.dirty_tensors)
            outputs[place] = outputs[place].copy_(tap) if is_dirty else tap
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    def _trace_backward(
        self,
        function: Any,
        context: _Context,
        sources: dict[int, Tensor],
        outputs: list[Any],
        taps: dict[int, Tensor],
    ) -> None:
        given = [torch.zeros_like(each) if isinstance(each, Tensor) else None for each in outputs]
        for place, tap in taps.items():
            given[place] = ops.emit("Cotangent", tap)
        is_named_vjp = function.backward is torch.autograd.Function.backward
        code = function.vjp if is_named_vjp else function.backward
        results = _as_tuple(self.run(code, context, *given))
        for place, source in sources.items():
            if results[place] is not None:
                gradient = results[place].sum_to_size(source.shape)
                self.gradients.add_rule(source, gradient, list(taps.values()))


class _ModuleHooks:
    """Takes the place of torch.utils.hooks.BackwardHook, for one call of a module."""

    def __init__(
        self,
        backward: Backward,
        module: torch.nn.Module,
        hooks: Sequence[Callable[..., Any]],
        pre_hooks: Sequence[Callable[..., Any]],
    ):
        self.backward, self.module, self.hooks, self.pre_hooks = backward, module, hooks, pre_hooks
        self.sources: dict[int, Tensor] = {}
        self.inputs: tuple[Any, ...] = ()

    def _tap(self, values: tuple[Any, ...]) -> tuple[dict[int, Tensor], tuple[Any, ...]]:
        sources = {
            place: value.clone()
            for place, value in enumerate(values)
            if torch.is_grad_enabled() and self.backward.carries_gradient(value)
        }
        return sources, tuple(
            ops.emit("Tap", sources[place], *sources.values()) if place in sources else value
            for place, value in enumerate(values)
        )

    def _connect(
        self,
        sources: dict[int, Tensor],
        tapped: tuple[Any, ...],
        hooks: Sequence[Callable[..., Any]],
        *more: Any,
    ) -> tuple[Any, ...]:
        gradients = tuple(
            ops.emit("Cotangent", value) if place in sources else None
            for place, value in enumerate(tapped)
        )
        for hook in hooks:
            changed = self.backward.run(hook, self.module, gradients, *more)
            gradients = gradients if changed is None else tuple(changed)
        for place, source in sources.items():
            if gradients[place] is not None:
                taps = [tapped[each] for each in sources]
                self.backward.gradients.add_rule(source, gradients[place], taps)
        return gradients

    def setup_input_hook(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self.sources, self.inputs = self._tap(args)
        return self.inputs

    def setup_output_hook(self, result: Any) -> Any:
        sources, outputs = self._tap(_as_tuple(result))
        of_outputs = self._connect(sources, outputs, self.pre_hooks)
        if any(each.requires_grad for each in self.sources.values()):
            self._connect(self.sources, self.inputs, self.hooks, of_outputs)
        else:
            # PyTorch gives such hooks no gradient to change.
            self._connect(self.sources, self.inputs, [])
        if not isinstance(result, tuple):
            return outputs[0]
        return outputs if type(result) is tuple else type(result)(*outputs)


def _do_not_save(*_: Any, **__: Any) -> Iterator[None]:
    yield


def _refuse_old_hook(*_: Any) -> None:
    raise RefusalError(
        "it has a hook from register_backward_hook, which sees only the module's last operation",
        "use register_full_backward_hook",
    )
