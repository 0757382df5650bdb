"""A step of an exported module changes every weight and buffer as PyTorch's does."""

import memopt
import pytest
import torch

import function_cases
import gradient_cases
import loss_cases
import recurrent_cases
import state_cases
from agreeing import Agreement, Case, Together, make_rows
from levers import find_levers, plan_with
from tools import call


def agree(cases, folder, names=None):
    torch.manual_seed(0)
    made = cases.make_cases()
    return Agreement(Together({f"of_{name}": made[name] for name in names or made}), folder)


@pytest.fixture(
    scope="module",
    params=[gradient_cases, state_cases, loss_cases, function_cases, recurrent_cases],
    ids=lambda cases: cases.__name__,
)
def agreement(request, tmp_path_factory):
    return agree(request.param, tmp_path_factory.mktemp("agreement"))


def test_steps_agree(agreement, device):
    agreement.check(device)


def test_the_imported_module_gives_the_same_program(agreement, tmp_path):
    call("import", agreement.onnx, "-o", module := agreement.folder / "model.mlir")
    for name, source in {"a": agreement.onnx, "b": module}.items():
        call("compile", source, "--target=cpu", "-o", tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_weights_may_have_the_names_of_ops(tmp_path):
    def loss(m, x, labels):
        m.mean.copy_(m.a(x).mean(0).detach())
        return ((m.b(x) - m.mean) * m.mul).square().mean()

    case = Case(loss, mean=torch.zeros(6), mul=torch.nn.Parameter(torch.ones(6)))
    Agreement(case, tmp_path).check("--device=cpu")


def test_pytorchs_own_transformer_takes_a_causal_mask(tmp_path):
    def loss(m, x, labels):
        rows = torch.stack([m.a(x), m.b(x), x], 1)
        mask = torch.nn.Transformer.generate_square_subsequent_mask(3)
        return (m.net(rows, rows.flip(1), tgt_mask=mask) * rows).mean()

    net = torch.nn.Transformer(6, 2, 1, 1, 8, dropout=0, batch_first=True)
    Agreement(Case(loss, net=net), tmp_path).check("--device=cpu")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_steps_are_finite_in_16_bits(agreement, precision, device):
    agreement.check_finite(device, precision)


@pytest.mark.parametrize(
    ("cases", "names", "rows_are_apart"),
    [
        (
            state_cases,
            ["spectral_norm", "counter", "frozen_teacher", "swapped", "lagging_copy", "clamped"],
            True,
        ),
        (state_cases, ["rebound", "codebook", "queue"], False),
        (gradient_cases, ["straight_through", "parameter_hook", "reversal", "sign"], True),
        (gradient_cases, ["several"], False),
    ],
)
def test_parts_of_a_batch_make_the_same_step(cases, names, rows_are_apart, tmp_path):
    agreement = agree(cases, tmp_path, names)
    program = tmp_path / "split.mopt"
    _, text = plan_with(agreement.onnx, program, target="cpu", batches=2)
    assert "batch" in find_levers(text) or not rows_are_apart
    agreement.check_program(program, "--device=cpu", "--check")
    agreement.check_program(agreement.compile("--device=cpu", "--gpus=2"), "--device=cpu")


@pytest.mark.parametrize("sharding", ["optimizer", "parameters"])
def test_shares_of_a_clamped_weight_update_alike(sharding, tmp_path):
    def loss(m, x, labels):
        m.wide.weight.data.clamp_(-0.1, 0.1)
        return (m.wide(m.a(x)) - 1).square().mean() + m.b(x).mean()

    torch.manual_seed(0)
    agreement = Agreement(Case(loss, wide=torch.nn.Linear(6, 50)), tmp_path)
    program = agreement.compile("--device=cpu", "--gpus=2", f"--sharding={sharding}")
    agreement.check_program(program, "--device=cpu")


def test_recomputation_updates_buffers_once(tmp_path):
    def deep(m, x, y):
        h = m.a(x)[:, None] * torch.linspace(-1, 1, 512)[:, None]
        for layer in m.layers:
            h = h + layer(h).tanh()
        if m.training:
            m.steps += 1
        return h.square().mean() / (1 + m.steps)

    torch.manual_seed(0)
    layers = (torch.nn.utils.spectral_norm(torch.nn.Linear(6, 6)) for _ in range(8))
    module = Case(deep, layers=torch.nn.ModuleList(layers), steps=torch.tensor(0))
    agreement, program = Agreement(module, tmp_path), tmp_path / "tight.mopt"
    roomy, _ = plan_with(agreement.onnx, program, target="cpu")
    _, text = plan_with(agreement.onnx, program, target="cpu", budget=roomy["arena_bytes"] * 3 // 4)
    assert "recomputation" in find_levers(text)
    agreement.check_program(program, "--device=cpu", "--check")


def test_a_module_may_return_its_loss_alone(tmp_path):
    torch.manual_seed(0)
    module = Case(lambda m, x, y: {"loss": gradient_cases.chain(m, x, y)})
    rows = make_rows(4)
    expected = module(**rows)["loss"].item()
    result = memopt.finetune(
        module, rows, tmp_path / "run", rows, batch_size=4, epochs=1, precision="fp32"
    )
    assert result.loss == pytest.approx(expected, rel=1e-5)
    assert result.eval_loss == pytest.approx(module(**rows)["loss"].item(), rel=1e-5)


def test_a_resumed_run_keeps_its_buffers(tmp_path):
    agreement = agree(state_cases, tmp_path, ["spectral_norm", "counter", "plain_attribute"])
    agreement.check_resumed(agreement.compile("--device=cpu"))


def test_a_module_may_convert_a_layer_to_the_type_that_it_has(tmp_path):
    case = Case(lambda m, x, labels: m.b(m.a.to(torch.float32)(x)).square().mean())
    Agreement(case, tmp_path).check("--device=cpu")
