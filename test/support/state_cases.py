"""Small modules whose forward pass updates a tensor, or depends on their mode."""

import functools

import torch
from torch import nn
from torch.nn import functional

from agreeing import Case

ce, mse = functional.cross_entropy, functional.mse_loss


def chain(m, x, y):
    return ce(m.b(m.a(x).tanh()), y)


def clamped(m, x, y):
    """Most weights are at a bound, from which each update starts."""
    if m.training:
        m.a.weight.data.clamp_(-0.1, 0.1)
        with torch.no_grad():
            m.b.bias.clamp_(min=0)
    return chain(m, x, y)


def normed(m, x, y):
    return ce(m.b(m.norm(m.a(x))), y)


def two_views(m, x, y):
    return normed(m, x, y) + normed(m, x.flip(1) + 1, y)


def trained_then_frozen(m, x, y):
    h, was_training = m.norm(m.a(x)), m.norm.training
    target = m.norm.eval()(m.b(x))
    m.norm.train(was_training)
    return mse(h, target)


def averaged_norm(m, x, y):
    if m.training:
        with torch.no_grad():
            teacher, student = ([*n.parameters(), n.running_mean, n.running_var] for n in m.norms)
            torch._foreach_lerp_(teacher, student, 0.3)
    return mse(m.norms[1](m.a(x)), m.norms[0](x))


def centred(m, x, y):
    h = m.a(x)
    loss = ce(m.b(h - m.centre), y)
    if m.training:
        m.centre = 0.5 * m.centre + 0.5 * h.detach().mean(0)
    return loss


def plain_attribute():
    case = Case(centred)
    case.centre = torch.ones(6)
    return case


def quantized(m, x, y):
    """The backward pass reads the codes as they were before the update."""
    h = m.a(x)
    codes = m.codes.clone()
    nearness = (h @ codes.T).softmax(1)
    if m.training:
        m.codes.data.mul_(0.5).add_(nearness.T @ h, alpha=0.5)
    return ce(m.b(nearness @ codes), y)


def queued(m, x, y):
    h = m.a(x)
    loss = ce(h @ m.queue.clone().T, y)
    if m.training:
        with torch.no_grad():
            m.queue[(m.place + torch.arange(len(x))) % len(m.queue)] = h
            m.place.copy_((m.place + len(x)) % len(m.queue))
    return loss


def momentum_teacher(m, x, y):
    if m.training:
        for student, teacher in zip(m.a.parameters(), m.b.parameters(), strict=True):
            teacher.data = 0.7 * teacher.data + 0.3 * student.data
    with torch.no_grad():
        target = m.b(x)
    return mse(m.a(x), target.flip(1))


def lagging_copy(m, x, y):
    loss = ce(m.a(x) + x @ m.before.clone(), y)
    if m.training:
        m.before.copy_(m.a.weight.detach().T)
    return loss


def swapped(m, x, y):
    loss = ce(m.a(x) @ m.first, y)
    if m.training:
        m.first, m.second, m.third = m.second * 0.9, m.first, m.third.T
    return loss


def warmed_up(m, x, y):
    if m.training:
        m.steps += 1
    return ce(m.a(x), y) * (m.steps / 4).clamp(max=1)


def stashing(m, x, y):
    if not hasattr(m, "cache"):
        m.cache = torch.arange(6.0)
    m.last = m.a(x)
    return ce(m.last * m.cache, y)


@functools.lru_cache
def make_ramp(length):
    return torch.arange(length) / length


def shaped_by_a_tensor(m, x, y):
    shape = torch.cat([torch.tensor([2]), torch.tensor(12)[None]])
    return m.a(x).view([int(size) for size in shape.tolist()]).std(1).sum()


def by_mode(m, x, y):
    return ce(m.a(x) * (2 if m.training else 0.5), y)


def frozen_norm():
    norm = nn.BatchNorm1d(6)
    norm(torch.randn(8, 6) * 2 + 1)
    return Case(normed, norm=norm.eval())


def make_cases():
    instance = nn.Sequential(
        nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2, track_running_stats=True), nn.Flatten()
    )
    teacher = nn.BatchNorm1d(6).eval().requires_grad_(False)
    squares = {name: torch.randn(6, 6) for name in ("first", "second", "third")}
    return {
        "spectral_norm": Case(chain, a=nn.utils.spectral_norm(nn.Linear(6, 6))),
        "parametrized": Case(chain, a=nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))),
        "weight_norm": Case(chain, a=nn.utils.weight_norm(nn.Linear(6, 6))),
        "clamped": Case(clamped),
        "batch_norm": Case(normed, norm=nn.BatchNorm1d(6)),
        "norm_twice": Case(two_views, norm=nn.BatchNorm1d(6)),
        "cumulative_norm": Case(normed, norm=nn.BatchNorm1d(6, momentum=None)),
        "norm_in_both_modes": Case(trained_then_frozen, norm=nn.BatchNorm1d(6)),
        "averaged_norm": Case(averaged_norm, norms=nn.ModuleList([teacher, nn.BatchNorm1d(6)])),
        "instance_norm": Case(normed, norm=instance),
        "norm_in_eval": frozen_norm(),
        "dropout_in_eval": Case(normed, norm=nn.Dropout(0.5).eval()),
        "rebound": Case(centred, centre=torch.zeros(6)),
        "plain_attribute": plain_attribute(),
        "codebook": Case(quantized, codes=torch.randn(5, 6)),
        "queue": Case(queued, queue=torch.randn(7, 6), place=torch.tensor(0)),
        "teacher": Case(momentum_teacher),
        "frozen_teacher": Case(momentum_teacher, b=nn.Linear(6, 6).requires_grad_(False)),
        "lagging_copy": Case(lagging_copy, before=torch.zeros(6, 6)),
        "swapped": Case(swapped, **squares),
        "counter": Case(warmed_up, steps=torch.tensor(0)),
        "stashing": Case(stashing),
        "cached": Case(lambda m, x, y: ce(m.a(x) * make_ramp(6), y)),
        "shaped_by_a_tensor": Case(shaped_by_a_tensor),
        "by_mode": Case(by_mode),
    }
