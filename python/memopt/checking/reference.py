"""PyTorch's side of a check."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional
from transformers import masking_utils

from memopt.checking.borrowing import Loan, name_tensors, widen
from memopt.checking.draws import Draw
from memopt.checking.steps import Outcome, Tensors, UncheckedError
from memopt.checking.watching import Shaker, Watcher

_STATISTIC = re.compile(r"(^|\.)(running_mean|running_var|num_batches_tracked)$")


@dataclass(frozen=True)
class Observed(Outcome):
    # Equal for two steps that ran the same ops with the same constants.
    log: str
    # Attributes that the forward pass changed, and that are neither parameters nor buffers.
    attributes: list[str]
    draws_outside_pytorch: bool
    # The `autograd.Function`s that the gradients went through.
    functions: list[str]


def _name_functions(loss: Tensor) -> list[str]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return sorted({node._forward_cls.__name__ for node in seen if hasattr(node, "_forward_cls")})


def building_causal_masks() -> AbstractContextManager[Any]:
    """As under any tracing, and with eager attention.

    Without padding, transformers leaves causality to a flag of the attention. UMT5 and Doge lose
    that flag, and then see later tokens.
    """
    return patch.object(masking_utils, "_ignore_causal_mask_sdpa", lambda *_, **__: False)


def _pick(result: Any, name: str) -> Tensor:
    if isinstance(result, Tensor):
        return result
    if isinstance(result, Mapping):
        return result[name]
    return getattr(result, name) if hasattr(result, name) else result[0]


@dataclass
class Reference:
    loan: Loan
    batch: Tensors
    # The option `loss`, for a module that returns logits.
    added_loss: str | None = None
    # The first step makes these, and all others take them again.
    draws: list[Draw] = field(default_factory=list)

    def _compute_loss(self) -> Tensor:
        batch = {name: widen(column).clone() for name, column in self.batch.items()}
        if self.added_loss is None:
            return _pick(self.loan.model(**batch), "loss")
        labels = batch.pop("labels")
        logits = _pick(self.loan.model(**batch), "logits")
        if self.added_loss == "mse":
            return functional.mse_loss(logits, labels.reshape(logits.shape).to(logits.dtype))
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten().long())

    @contextmanager
    def _keeping_updates(self, start: Tensors) -> Iterator[None]:
        """Activation checkpointing updates a buffer again in the backward pass; we do so once."""
        buffers, changed = self.loan.model.named_buffers, self._list_changed(start)
        kept = {name: buffer.detach().clone() for name, buffer in buffers() if name in changed}
        yield
        for name, buffer in buffers():
            buffer.data = kept.get(name, buffer.data)

    def _take_step(self, start: Tensors, shaker: Shaker | None) -> tuple[float, str, list[str]]:
        self.loan.model.zero_grad()
        try:
            with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
                warnings.simplefilter("ignore")
                with Watcher(self.draws, shaker) as watcher, building_causal_masks():
                    loss = self._compute_loss()
                if loss.requires_grad:
                    with self._keeping_updates(start), watcher:
                        loss.backward()
        # It is the user's code.
        except Exception as error:
            raise UncheckedError(f"PyTorch's own step raises {error!r}") from error
        return loss.item(), watcher.log.hexdigest(), _name_functions(loss)

    def _list_changed(self, start: Tensors) -> list[str]:
        now = name_tensors(self.loan.model)
        written = [n for n in start if n in now and not torch.equal(now[n], start[n])]
        return list(dict.fromkeys(written + self.loan.list_assigned()))

    def run(
        self, start: Tensors, steps: int | None = None, shaker: Shaker | None = None
    ) -> Observed:
        """By default, a second step follows if the first changed anything."""
        model = self.loan.model
        if shaker:
            start = start | {name: shaker(start[name]) for name, _ in model.named_parameters()}
        self.loan.load(start)
        torch.default_generator.manual_seed(0)
        loss, log, functions = self._take_step(start, shaker)
        losses, changed = [loss], self._list_changed(start)
        draws_outside = self.loan.has_drawn_outside_pytorch()
        # Running statistics do nothing to a later step.
        is_stateful = draws_outside or any(not _STATISTIC.search(name) for name in changed)
        if steps == 2 or (steps is None and is_stateful):
            loss, later_log, functions = self._take_step(start, shaker)
            losses, log = [*losses, loss], log + later_log
            changed = self._list_changed(start)
        parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
        # One of another shape is a cache.
        state = {
            name: tensor
            for name, tensor in name_tensors(model).items()
            if name in changed and name in start and tensor.shape == start[name].shape
        }
        return Observed(
            losses,
            {name: p.grad.to_dense() for name, p in parameters.items() if p.grad is not None},
            {name: tensor.detach() for name, tensor in state.items()},
            log,
            [name for name in changed if name not in parameters and name not in buffers],
            draws_outside,
            functions,
        )
