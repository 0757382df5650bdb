"""A module's random numbers are new in each step, and have PyTorch's distribution."""

import memopt
import pytest
import scipy.stats
import torch
from torch import distributions, nn
from torch.nn import functional

from agreeing import Case, make_rows
from levers import plan_with
from tools import GRADIENT_PLAN, Run, compile_model, write_rows

COUNT = 4000


def full(value):
    return torch.full((COUNT,), float(value))


DRAWS = {
    "rand": lambda: torch.rand(COUNT),
    "randn_like": lambda: torch.randn_like(full(0)),
    "normal": lambda: torch.normal(full(2), 3.0),
    "uniform": lambda: full(0).uniform_(-2, 5),
    "randint": lambda: torch.randint(3, 11, (COUNT,)),
    "bernoulli": lambda: torch.bernoulli(full(0.3)),
    "exponential": lambda: full(0).exponential_(2),
    "geometric": lambda: full(0).geometric_(0.3),
    "randperm": lambda: torch.randperm(40).repeat(COUNT // 40),
    "multinomial": lambda: torch.multinomial(torch.arange(5.0), COUNT, replacement=True),
    "categorical": lambda: distributions.Categorical(logits=torch.arange(3.0)).sample((COUNT,)),
    "gumbel": lambda: functional.gumbel_softmax(torch.arange(3.0).expand(COUNT, 3), 0.5)[:, 1],
    "beta": lambda: distributions.Beta(0.4, 0.7).sample((COUNT,)),
    "gamma": lambda: distributions.Gamma(2.5, 2.0).sample((COUNT,)),
    "laplace": lambda: distributions.Laplace(1.0, 2.0).rsample((COUNT,)),
    "dropout": lambda: functional.dropout(full(1), 0.25),
    "channel_dropout": lambda: functional.dropout2d(full(1).view(4, -1, 1, 1), 0.25).flatten(),
    "alpha_dropout": lambda: functional.alpha_dropout(full(1), 0.25, training=True),
}


class Drawing(nn.Module):
    """Keeps this step's draws and the last one's."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        for name in ("now", "before"):
            self.register_buffer(name, torch.zeros(len(DRAWS), COUNT))

    def forward(self, x, labels):
        if self.training:
            self.before = self.now
            self.now = torch.stack([draw().float() for draw in DRAWS.values()])
        return (self.scale * x).mean()


def run(module, folder, device, *options):
    rows = make_rows(4)
    memopt.export(module, rows, folder / "model.onnx")
    target = "--target=cpu" if device == "--device=cpu" else "--precision=fp32"
    compile_model(folder / "model.onnx", folder / "model.mopt", target, *GRADIENT_PLAN)
    data = write_rows(rows, folder / "rows")
    return Run(folder / "model.mopt", data, folder / "run", device, *options)


def test_draws_have_pytorchs_distribution(device, tmp_path):
    drawn = run(Drawing(), tmp_path, device, "--steps=2").weights
    torch.manual_seed(0)
    for (name, draw), now, before in zip(DRAWS.items(), drawn["now"], drawn["before"], strict=True):
        # Rounded, so that the values of a discrete draw are the same on both sides.
        ours, theirs = (each.double().round(decimals=4) for each in (now, draw()))
        assert scipy.stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-4, name
        assert not torch.equal(now, before), name


def test_a_scalar_draw_is_new_in_each_step(device, tmp_path):
    module = Case(lambda m, x, y: m.a(x).sum() * 0 + torch.rand(()))
    losses = run(module, tmp_path, device, "--steps=200").losses
    assert len(set(losses)) == 200
    assert scipy.stats.kstest(losses, "uniform").pvalue > 1e-4


def test_the_gradient_sees_the_draw_of_the_loss_under_any_plan(tmp_path):
    def noisy(m, x, y):
        h = m.a(x)
        noise = torch.randn_like(h)
        if m.training:
            m.noise.copy_(noise)
        return (m.b(h + noise * h.exp()) - x).square().mean()

    torch.manual_seed(0)
    module = Case(noisy, noise=torch.zeros(4, 6))
    step = ("--steps=1", "--lr=1", "--no-shuffle")
    whole = run(module, tmp_path, "--device=cpu", *step).weights
    plan_with(tmp_path / "model.onnx", tmp_path / "split.mopt", target="cpu", batches=2)
    split = Run(tmp_path / "split.mopt", tmp_path / "rows", tmp_path / "split", *step).weights
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randn_like", lambda _: whole["noise"])
        module(**make_rows(4)).backward()
    torch.optim.SGD(module.parameters(), 1).step()
    for ours in (whole, split):
        torch.testing.assert_close(ours, dict(module.state_dict()))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("kind", [nn.Dropout, nn.Dropout1d, nn.AlphaDropout])
def test_evaluation_drops_nothing(kind, inplace):
    torch.manual_seed(0)
    module = Case(lambda m, x, labels: m.b(m.drop(m.a(x))).square().mean(), drop=kind(0.5, inplace))
    with memopt.compile(module, batch := make_rows(8), device="cpu") as step:
        expected = module.eval()(**batch).item()
        assert step.evaluate(batch) == pytest.approx(expected, rel=1e-5)
        assert step.train(batch) != pytest.approx(expected, rel=1e-2)
