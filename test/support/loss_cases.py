"""PyTorch's losses, with each of their options."""

import itertools

import torch
from torch import nn
from torch.nn import functional as f

from agreeing import Case

WEIGHTS = torch.tensor([0.5, 2.0, 1.0, 0.1, 3.0, 1.5])


def case(loss):
    """`loss` takes scores of [4, 6], other scores that also train, and labels."""

    def run(m, x, y):
        losses = loss(m.a(x), m.b(x), y)
        # Each element of an unreduced loss gets a weight of its own.
        return (losses.flatten() * (1 + torch.arange(losses.numel()) / 8)).sum() / 8

    return Case(run)


def signs(y):
    return (y % 2 * 2 - 1).float()


def marks(y):
    return (torch.arange(6) <= y[:, None]).float()


def cross_entropies():
    for reduction, weight in itertools.product(("mean", "sum", "none"), (None, WEIGHTS)):
        options = {"reduction": reduction, "weight": weight, "label_smoothing": 0.2}
        name = f"{reduction}_{'plain' if weight is None else 'weighted'}"
        yield (
            f"smoothed_{name}",
            lambda p, q, y, o=options: f.cross_entropy(p, y, ignore_index=2, **o),
        )
        yield f"soft_{name}", lambda p, q, y, o=options: f.cross_entropy(p, q.softmax(1), **o)


def ctc(p, q, y, targets=None, lengths=None, **options):
    scores = torch.stack([p, q, p * q, -p, p + q, q * 2])
    frames = 6 - y % 2
    targets = torch.stack([y % 5 + 1, y % 2 + 1, y % 3 + 1], 1) if targets is None else targets
    lengths = y % 4 if lengths is None else lengths
    return f.ctc_loss(scores.log_softmax(2), targets, frames, lengths, **options)


def picked_ctc(p, q, y):
    labels = torch.stack([y + (y == 0), y % 3 - 1, 5 - y % 2], 1)
    mask = labels > 0
    return ctc(p, q, y, labels.masked_select(mask), mask.sum(1), reduction="sum")


LOSSES = dict(cross_entropies()) | {
    "ce_module": lambda p, q, y: nn.CrossEntropyLoss(label_smoothing=0.1)(p, y),
    "ce_weighted": lambda p, q, y: f.cross_entropy(p, y, WEIGHTS, ignore_index=1),
    "ce_images": lambda p, q, y: f.cross_entropy(
        torch.stack([p, q], 2), torch.stack([y, 5 - y], 1), WEIGHTS, label_smoothing=0.3
    ),
    "ce_one_row": lambda p, q, y: f.cross_entropy(p[0], y[0], label_smoothing=0.1),
    "ce_old_options": lambda p, q, y: f.cross_entropy(p, y, size_average=False),
    "nll": lambda p, q, y: f.nll_loss(p, y, WEIGHTS, ignore_index=3),
    "nll_none": lambda p, q, y: f.nll_loss(p.log_softmax(1), y, WEIGHTS, reduction="none"),
    "bce": lambda p, q, y: f.binary_cross_entropy(p.sigmoid(), q.sigmoid(), WEIGHTS),
    "bce_saturated": lambda p, q, y: f.binary_cross_entropy(
        (p * 0 + marks(5 - y) * 300 - 150).sigmoid(), marks(y)
    ),
    "logits": lambda p, q, y: f.binary_cross_entropy_with_logits(
        p, q.sigmoid(), WEIGHTS, pos_weight=WEIGHTS.flip(0), reduction="sum"
    ),
    "logits_large": lambda p, q, y: f.binary_cross_entropy_with_logits(p * 300, marks(y)) / 300,
    "logits_at_zero": lambda p, q, y: f.binary_cross_entropy_with_logits(p - p.detach(), marks(y)),
    "log_sigmoid": lambda p, q, y: f.logsigmoid(p * 300) / 300 + f.logsigmoid(q - q.detach()),
    "kl": lambda p, q, y: f.kl_div(p.log_softmax(1), q.softmax(1), reduction="batchmean"),
    "kl_zeros": lambda p, q, y: f.kl_div(p.log_softmax(1), marks(y), reduction="mean"),
    "kl_log": lambda p, q, y: f.kl_div(p, q, reduction="none", log_target=True),
    "mse": lambda p, q, y: f.mse_loss(p, q, reduction="sum") + f.mse_loss(p, q, weight=marks(y)),
    "l1": lambda p, q, y: f.l1_loss(p, q, reduction="none") + f.l1_loss(p, q, weight=marks(y)),
    "smooth_l1": lambda p, q, y: f.smooth_l1_loss(p, q, beta=0.3) + f.smooth_l1_loss(p, q, beta=0),
    "huber": lambda p, q, y: f.huber_loss(p, q, delta=0.4, reduction="none"),
    "poisson": lambda p, q, y: f.poisson_nll_loss(p, marks(y) * 3, full=True),
    "poisson_rates": lambda p, q, y: f.poisson_nll_loss(p.exp(), q.exp(), log_input=False),
    "gaussian": lambda p, q, y: f.gaussian_nll_loss(p, marks(y), q.exp(), full=True, eps=0.8),
    "gaussian_rows": lambda p, q, y: f.gaussian_nll_loss(p, marks(y), q[:, 0].exp()),
    "ranking": lambda p, q, y: f.margin_ranking_loss(p[:, 0], q[:, 0], signs(y), margin=0.5),
    "hinge": lambda p, q, y: f.hinge_embedding_loss(p, marks(y) * 2 - 1, margin=0.3),
    "cosine": lambda p, q, y: f.cosine_embedding_loss(p, q, signs(y), margin=-0.2),
    "soft_margin": lambda p, q, y: f.soft_margin_loss(p, marks(y) * 2 - 1),
    "multi_margin": lambda p, q, y: f.multi_margin_loss(p, y, p=2, margin=0.5, weight=WEIGHTS),
    "multilabel_soft": lambda p, q, y: f.multilabel_soft_margin_loss(p, marks(y), WEIGHTS),
    "multilabel": lambda p, q, y: f.multilabel_margin_loss(
        p, torch.where(marks(y) > 0, 5 - torch.arange(6), -1)
    ),
    "triplet": lambda p, q, y: f.triplet_margin_loss(p, q, q.flip(0), p=1.5, swap=True),
    "triplet_distance": lambda p, q, y: f.triplet_margin_with_distance_loss(p, q, q.flip(0)),
    "ctc": ctc,
    "ctc_none": lambda p, q, y: ctc(p, q, y, y[:, None] % 5, y * 0 + 1, blank=5, reduction="none"),
    "ctc_impossible": lambda p, q, y: ctc(
        p, q, y, torch.ones(4, 5).long(), y % 4 + 2, zero_infinity=True
    ),
    "ctc_joined": lambda p, q, y: ctc(p, q, y, y.repeat(2)[:7] % 5 + 1, torch.tensor([2, 1, 3, 1])),
    "ctc_picked": picked_ctc,
    "ctc_unnormalized": lambda p, q, y: f.ctc_loss(
        torch.stack([p, q]), y[:, None] % 5 + 1, (2, 2, 2, 1), (1, 1, 1, 1)
    ),
}


def make_cases():
    return {name: case(loss) for name, loss in LOSSES.items()}
