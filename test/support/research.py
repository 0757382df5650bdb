"""Small modules as researchers write them. Each takes `x` and `y`, and returns its loss."""

import copy
import math

import torch
from torch import nn
from torch.nn import functional

from gradient_cases import Reverse

WIDTH, CLASSES = 16, 4


def research_rows(count=8):
    generator = torch.Generator().manual_seed(0)
    return {
        "x": torch.randn(count, WIDTH, generator=generator),
        "y": torch.randint(CLASSES, (count,), generator=generator),
    }


def mlp(inputs=WIDTH, outputs=WIDTH, activation=nn.GELU):
    return nn.Sequential(nn.Linear(inputs, 24), activation(), nn.Linear(24, outputs))


class Distillation(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = mlp(outputs=CLASSES), mlp(outputs=CLASSES)

    def forward(self, x, y):
        logits = self.student(x)
        with torch.no_grad():
            soft = (self.teacher(x) / 2).softmax(-1)
        distance = functional.kl_div((logits / 2).log_softmax(-1), soft, reduction="batchmean")
        return 4 * distance + functional.cross_entropy(logits, y, label_smoothing=0.1)


class VqVae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(outputs=4), mlp(inputs=4)
        self.codes = nn.Embedding(10, 4)

    def forward(self, x, y):
        z = self.encoder(x)
        code = self.codes(torch.cdist(z, self.codes.weight).argmin(1))
        pull = functional.mse_loss(code, z.detach()) + 0.25 * functional.mse_loss(z, code.detach())
        return functional.mse_loss(self.decoder(z + (code - z).detach()), x) + pull


class AveragedCodebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(outputs=4), mlp(inputs=4)
        self.register_buffer("codes", 0.2 * torch.randn(6, 4))
        self.register_buffer("sums", self.codes.clone())
        self.register_buffer("counts", torch.ones(6))

    def forward(self, x, y):
        z = self.encoder(x)
        picks = functional.one_hot((z[:, None] - self.codes).square().sum(-1).argmin(1), 6).float()
        code = picks @ self.codes
        if self.training:
            self.counts.mul_(0.9).add_(picks.sum(0), alpha=0.1)
            self.sums.mul_(0.9).add_(picks.T @ z.detach(), alpha=0.1)
            self.codes.copy_(self.sums / self.counts[:, None])
        rebuilt = self.decoder(z + (code - z).detach())
        return functional.mse_loss(rebuilt, x) + functional.mse_loss(z, code)


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(outputs=8), mlp(inputs=4)

    def forward(self, x, y):
        mean, log_variance = self.encoder(x).chunk(2, -1)
        z = mean + torch.randn_like(mean) * (0.5 * log_variance).exp()
        divergence = -0.5 * (1 + log_variance - mean.pow(2) - log_variance.exp()).sum(1).mean()
        error = functional.binary_cross_entropy_with_logits(self.decoder(z), x.sigmoid())
        return error + 0.1 * divergence


class GumbelAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(outputs=6), mlp(inputs=6)

    def forward(self, x, y):
        choice = functional.gumbel_softmax(self.encoder(x), tau=0.7, hard=True)
        return functional.smooth_l1_loss(self.decoder(choice), x)


class SimClr(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Dropout(0.2), mlp(), nn.BatchNorm1d(WIDTH))
        self.log_scale = nn.Parameter(torch.tensor(math.log(5.0)))

    def forward(self, x, y):
        z = functional.normalize(torch.cat([self.encoder(x), self.encoder(x)]), dim=1)
        scores = self.log_scale.exp().clamp(max=100) * z @ z.T
        scores = scores.masked_fill(torch.eye(len(z), dtype=torch.bool), -torch.inf)
        return functional.cross_entropy(scores, torch.arange(len(z)).roll(len(x)))


class Byol(nn.Module):
    def __init__(self):
        super().__init__()
        self.online, self.predictor = mlp(), mlp()
        self.target = mlp().requires_grad_(False)

    def forward(self, x, y):
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.online.parameters(), strict=True):
                slow.lerp_(fast, 0.1)
            goal = self.target(x.flip(1))
        return 2 - 2 * functional.cosine_similarity(self.predictor(self.online(x)), goal).mean()


class Moco(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = mlp()
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", functional.normalize(torch.randn(24, WIDTH), dim=1))

    def forward(self, x, y):
        query = functional.normalize(self.query(x), dim=1)
        key = functional.normalize(self.key(x + 0.1 * torch.randn_like(x)), dim=1)
        own = torch.einsum("nc,nc->n", query, key)[:, None]
        scores = torch.cat([own, query @ self.queue.clone().T], 1) / 0.2
        self.queue = torch.cat([key, self.queue[: -len(key)]]).detach()
        return functional.cross_entropy(scores, torch.zeros_like(y))


class BarlowTwins(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = mlp(outputs=6)

    def forward(self, x, y):
        views = (self.encoder(x * (torch.rand_like(x) > 0.2)) for _ in range(2))
        first, second = ((z - z.mean(0)) / z.std(0) for z in views)
        correlation = first.T @ second / len(x)
        diagonal = torch.diagonal(correlation)
        others = correlation.square().sum() - diagonal.square().sum()
        return (diagonal - 1).square().sum() + 0.05 * others


class HardTriplets(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = mlp(outputs=6)

    def forward(self, x, y):
        z = self.encoder(x)
        distances = (z[:, None] - z[None]).norm(dim=-1)
        is_same = y[:, None] == y[None]
        farthest = (distances * is_same).max(1).values
        nearest = distances.masked_fill(is_same, 1e4).min(1).values
        return functional.relu(farthest - nearest + 0.3).mean()


class ArcFace(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.centres = mlp(), nn.Parameter(torch.randn(CLASSES, WIDTH))

    def forward(self, x, y):
        cosine = functional.linear(*map(functional.normalize, (self.encoder(x), self.centres)))
        angle = cosine.clamp(-1 + 1e-6, 1 - 1e-6).acos()
        margin = torch.zeros_like(angle).scatter_(1, y[:, None], 0.3)
        losses = functional.cross_entropy(16 * (angle + margin).cos(), y, reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses).mean()


class HingeGan(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = mlp(inputs=4)
        first = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, 12))
        self.critic = nn.Sequential(first, nn.LeakyReLU(0.2), nn.Linear(12, 1))

    def forward(self, x, y):
        fake = self.generator(torch.randn(len(x), 4))
        critic = (1 - self.critic(x)).relu().mean() + (1 + self.critic(fake.detach())).relu().mean()
        return critic + functional.softplus(-self.critic(fake)).mean()


class GradientPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = mlp(outputs=1, activation=nn.Tanh)

    def forward(self, x, y):
        between = torch.lerp(x, x.roll(1, 0), torch.rand(len(x), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        return self.critic(x).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()


class DomainAdversary(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head, self.domain = mlp(), nn.Linear(WIDTH, CLASSES), mlp(outputs=1)

    def forward(self, x, y):
        features = self.encoder(x)
        guess = self.domain(Reverse.apply(features, 0.5)).squeeze(1).sigmoid()
        confusion = functional.binary_cross_entropy(guess, (y % 2).float())
        return functional.cross_entropy(self.head(features), y) + confusion


class Diffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = mlp(inputs=8, outputs=8, activation=nn.SiLU)
        self.down, self.norm = nn.Conv2d(1, 8, 3, padding=1), nn.GroupNorm(2, 8)
        self.out = nn.Conv2d(8, 1, 3, padding=1)
        nn.init.zeros_(self.out.weight)
        self.register_buffer("signal", (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0))

    def forward(self, x, y):
        image, time = x.view(-1, 1, 4, 4), torch.randint(1000, (len(x),))
        noise, signal = torch.randn_like(image), self.signal[time].view(-1, 1, 1, 1)
        angles = time[:, None] * torch.exp(-math.log(1e4) * torch.arange(4) / 4)
        shift = self.time(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None]
        hidden = self.down(signal.sqrt() * image + (1 - signal).sqrt() * noise) + shift
        return functional.mse_loss(self.out(functional.silu(self.norm(hidden))), noise)


class Mixup(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(outputs=CLASSES)

    def forward(self, x, y):
        share, order = torch.distributions.Beta(0.4, 0.4).sample(), torch.randperm(len(x))
        logits = self.net(share * x + (1 - share) * x[order])
        targets = functional.one_hot(y, CLASSES).float()
        return functional.cross_entropy(logits, share * targets + (1 - share) * targets[order])


class MaskedAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(2, 8), nn.Linear(8, 2)
        self.places, self.blank = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.zeros(8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)

    def forward(self, x, y):
        patches = x.view(-1, 8, 2)
        is_hidden = torch.rand(len(x), 8).argsort(1).argsort(1) >= 3
        tokens = torch.where(is_hidden[..., None], self.blank, self.embed(patches))
        errors = (self.head(self.block(tokens + self.places)) - patches).square().mean(-1)
        return (errors * is_hidden).sum() / is_hidden.sum()


class StochasticDepth(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(WIDTH), mlp()) for _ in range(2))
        self.scale = nn.Parameter(torch.full((WIDTH,), 1e-6))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x, y):
        for block in self.blocks:
            x = x + self.scale * block(x) * x.new_empty(len(x), 1).bernoulli_(0.7).div_(0.7)
        return functional.nll_loss(self.head(x).log_softmax(-1), y)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, CLASSES) for _ in range(4))

    def forward(self, x, y):
        scores = self.router(x)
        top, chosen = scores.topk(2)
        gates = torch.zeros_like(scores).scatter(1, chosen, top.softmax(-1))
        logits = sum(gates[:, i, None] * expert(x) for i, expert in enumerate(self.experts))
        balance = ((gates > 0).float().mean(0) * scores.softmax(-1).mean(0)).sum()
        return functional.cross_entropy(logits, y) + balance + scores.logsumexp(-1).square().mean()


class Reinforce(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy, self.value = mlp(outputs=CLASSES), mlp(outputs=1)

    def forward(self, x, y):
        policy = torch.distributions.Categorical(logits=self.policy(x))
        action = policy.sample()
        advantage = (action == y).float() - self.value(x).squeeze(1)
        gain = policy.log_prob(action) * advantage.detach() + 0.01 * policy.entropy()
        return advantage.square().mean() - gain.mean()


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * (x.abs() <= 1)


class BinaryNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(WIDTH, 12, bias=False), nn.Linear(12, CLASSES)
        self.norm = nn.BatchNorm1d(12)

    def forward(self, x, y):
        hidden = self.norm(functional.linear(x, Sign.apply(self.first.weight)))
        return functional.cross_entropy(self.head(Sign.apply(hidden)), y)


class Dino(nn.Module):
    def __init__(self):
        super().__init__()
        head = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, 6, bias=False))
        self.student = nn.Sequential(mlp(), head)
        self.teacher = nn.Sequential(mlp(outputs=6), nn.Dropout(0.5)).eval()
        self.register_buffer("centre", torch.zeros(1, 6))

    def forward(self, x, y):
        seen = self.teacher(x).detach()
        goal = ((seen - self.centre) / 0.1).softmax(-1)
        self.centre = 0.9 * self.centre + 0.1 * seen.mean(0, keepdim=True)
        return -(goal * (self.student(x) / 0.3).log_softmax(-1)).sum(-1).mean()


MODULES = [
    *(Distillation, VqVae, AveragedCodebook, Vae, GumbelAutoencoder, SimClr, Byol, Moco),
    *(BarlowTwins, HardTriplets, ArcFace, HingeGan, GradientPenalty, DomainAdversary, Diffusion),
    *(Mixup, MaskedAutoencoder, StochasticDepth, Experts, Reinforce, BinaryNetwork, Dino),
]
