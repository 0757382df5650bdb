"""PyTorch's side: the loss and gradients of a step."""

from dataclasses import dataclass

import torch
from memopt.checking.borrowing import Loan
from memopt.checking.draws import Dealer
from memopt.checking.reference import building_causal_masks
from memopt.checking.watching import Watcher, is_draw, take_top
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass
class Outcome:
    loss: float
    gradients: dict


class _Pinned(TorchDispatchMode):
    """Every step gets the first one's random numbers, and `topk` takes the first of equals."""

    def __init__(self, draws):
        super().__init__()
        self._dealer = Dealer(draws)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = (take_top if op is torch.ops.aten.topk.default else op)(*args, **kwargs or {})
        if is_draw(op, result):
            self._dealer.deal(op.overloadpacket.__name__, args, kwargs or {}, result)
        return result


class Reference:
    """Raises whatever the model does, unless it trains on `batch`."""

    def __init__(self, model, batch):
        self.model, self.draws, self._loan = model, [], Loan(model)
        self.start = self._loan.values
        self.first = self.take_step(batch)
        if not all(each.isfinite().all() for each in self.first.gradients.values()):
            raise ArithmeticError("its gradients are not finite")

    def take_step(self, batch, autocast=False, dtype=torch.float32, shaker=None):
        def cast(tensor):
            return tensor.to(dtype, copy=True) if tensor.is_floating_point() else tensor.clone()

        self._loan.load(self.start)
        for weight in self.model.parameters() if shaker else ():
            weight.data = shaker(weight.data)
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            tensor.data = cast(tensor.data)
        with (
            Watcher(self.draws, shaker) if shaker else _Pinned(self.draws),
            building_causal_masks(),
        ):
            with torch.autocast("cpu", torch.bfloat16, autocast):
                loss = self.model(**{name: cast(each) for name, each in batch.items()})["loss"]
            loss.backward()
        named = self.model.named_parameters()
        return Outcome(loss.item(), {n: p.grad.to_dense() for n, p in named if p.grad is not None})
