"""Small modules that stop or change a gradient."""

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional

from agreeing import Case

ce, mse = functional.cross_entropy, functional.mse_loss


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


reverse = Reverse.apply


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return (x > 0).float()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0].abs() > 0.5] = 0
        return gradient


class Several(torch.autograd.Function):
    """Three results, of which one is unused, and a gradient that mixes rows."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        best = x.argmax(1)
        ctx.mark_non_differentiable(best)
        return x @ weight.T, best, x * 2

    @staticmethod
    def backward(ctx, of_product, _, of_double):
        x, weight = ctx.saved_tensors
        of_x = of_product @ weight + of_double
        return of_x / of_x.norm(), (of_product.T @ x).tanh() if ctx.needs_input_grad[1] else None


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.5


def under(context):
    def loss(m, x, y):
        with context():
            target = m.b(x).tanh()
        return mse(m.a(x), target.clone())

    return loss


def shared_teacher(m, x, y):
    with torch.no_grad():
        target = m.b(m.a(x.flip(0)))
        with torch.enable_grad():
            extra = m.b(x).square().mean()
    return mse(m.b(m.a(x)), target) + extra


def straight_through(m, x, y):
    h = m.a(x) * 3
    return ce(m.b(h + (h.round() - h).detach()), y)


def unseen_writes(m, x, y):
    h, g = m.a(x) + 0, m.a(x.flip(0)) + 0
    with torch.no_grad():
        h.clamp_(-0.2, 0.2)
        h[:, 0] = m.b(x)[:, 1]
    g.data = g.data.sign()
    return ce(m.b(h + g), y)


def writes_into_a_stopped_tensor(m, x, y):
    h = m.a(x).detach().clone()
    h[:, :3] += m.b(x)[:, :3]
    return ce(h, y)


def paused(m, x, y):
    m.b.requires_grad_(False)
    fooled = ce(m.b(m.a(x)), y)
    m.b.requires_grad_(True)
    return fooled + ce(m.b(m.a(x).detach()), 5 - y)


def several(m, x, y):
    product, best, _ = Several.apply(m.a(x), m.b.weight)
    return ce(product, y) + ce(product, best)


def dirty(m, x, y):
    h = m.a(x)
    Dirty.apply(h)
    return ce(m.b(h), y)


def tensor_hooks(m, x, y):
    h = m.a(x)
    early = h.square().mean()
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        h.register_hook(lambda gradient: gradient * later.detach().sigmoid())
        h.register_hook(lambda gradient: None)
        h.register_hook(lambda gradient: gradient * 0).remove()
    later = m.b(h)
    return ce(later, y) + early


def chain(m, x, y):
    return ce(m.b(m.a(x).tanh()), y)


def hooked(register):
    case = Case(chain)
    register(case)
    return case


def checkpointed(reentrant):
    checkpoint = torch.utils.checkpoint.checkpoint
    return Case(lambda m, x, y: ce(checkpoint(m.b, m.a(x), use_reentrant=reentrant), y))


def listed():
    case = Case(lambda m, x, y: ce(x @ m.held[0] + m.held[1], y))
    case.held = [case.a.weight, case.b.bias]
    return case


def make_cases():
    return {
        "no_grad": Case(under(torch.no_grad)),
        "inference_mode": Case(under(torch.inference_mode)),
        "detach": Case(lambda m, x, y: mse(m.a(x), m.b(x).detach())),
        "data": Case(lambda m, x, y: mse(m.a(x), m.b(x).data.T.T)),
        "detach_in_place": Case(lambda m, x, y: mse(m.a(x), m.b(x).detach_())),
        "detached_weight": Case(lambda m, x, y: ce(m.a(x) @ m.a.weight.detach(), y)),
        "item": Case(lambda m, x, y: ce(m.a(x) / m.b(x).abs().mean().item(), y)),
        "copied": Case(lambda m, x, y: mse(m.a(x), torch.tensor(m.b(x)))),
        "variable": Case(lambda m, x, y: mse(m.a(x), torch.autograd.Variable(m.b(x)))),
        "scalars": Case(lambda m, x, y: (m.a(x)[0, :2] * torch.tensor([*m.b(x)[0, :2]])).sum()),
        "shared_teacher": Case(shared_teacher),
        "straight_through": Case(straight_through),
        "unseen_writes": Case(unseen_writes),
        "stopped_then_written": Case(writes_into_a_stopped_tensor),
        "paused": Case(paused),
        "reversal": Case(lambda m, x, y: ce(m.b(reverse(m.a(x), 0.7)), y)),
        "reversed_twice": Case(lambda m, x, y: ce(reverse(reverse(m.a(x), 2), 3), y)),
        "sign": Case(lambda m, x, y: ce(m.b(Sign.apply(m.a(x))), y)),
        "several": Case(several),
        "dirty": Case(dirty),
        "tensor_hooks": Case(tensor_hooks),
        "parameter_hook": hooked(lambda m: m.a.weight.register_hook(lambda g: g.triu().sign())),
        "module_hook": hooked(
            lambda m: m.b.register_full_backward_hook(lambda _, i, o: (o[0] - i[0],))
        ),
        "module_pre_hook": hooked(
            lambda m: m.a.register_full_backward_pre_hook(lambda _, o: (o[0].clamp(min=0),))
        ),
        "forward_hook": hooked(lambda m: m.a.register_forward_hook(lambda _, i, o: o + i[0])),
        "checkpoint": checkpointed(False),
        "reentrant_checkpoint": checkpointed(True),
        "listed": listed(),
        "frozen": Case(chain, b=nn.Linear(6, 6).requires_grad_(False)),
    }
