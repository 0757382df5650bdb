"""Each lossless lever, alone and with the others, trains what the plain plan trains."""

import math

import memopt
import pytest
import torch
from torch.nn import functional

from levers import PLENTY, find_levers, plan_with
from models import (
    assert_gradients_agree,
    export_plainly,
    padded_rows,
    tiny_distilbert,
    tiny_llama,
    torch_gradients,
)
from tools import GRADIENT_PLAN, Run, compile_model, first_gradients, write_rows

ALL = {"batches": 2, "rows": 4, "heads": 2, "logits": 64, "variables": PLENTY}
LEVERS = {
    "micro-batches": ({"batches": 4}, {"batch"}),
    "rows": ({"rows": 4}, {"rows"}),
    "heads": ({"heads": 2}, {"heads"}),
    "variables": ({"variables": PLENTY}, {"offloaded table", "early updates"}),
    "activations": ({"budget": 0, "host": PLENTY}, {"offloaded activations"}),
    "all": (ALL | {"budget": 0, "host": PLENTY}, {"batch", "rows", "heads", "offloaded table"}),
}


def export(folder, model, rows):
    memopt.export(model, rows, folder / "model.onnx")
    return model, rows, folder / "model.onnx", write_rows(rows, folder / "rows")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    model = tiny_distilbert(
        vocab_size=600, dim=64, n_heads=4, hidden_dim=256, initializer_range=0.05
    )
    return export(tmp_path_factory.mktemp("encoder"), model, padded_rows(4, 96, classes=5))


@pytest.fixture(scope="module")
def noisy_encoder(tmp_path_factory):
    model = tiny_distilbert(
        0.3,
        vocab_size=600,
        dim=64,
        n_heads=4,
        hidden_dim=256,
        initializer_range=0.05,
        attention_dropout=0.0,
    )
    return export(tmp_path_factory.mktemp("noisy"), model, padded_rows(4, 96, classes=5))


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    model = tiny_llama(vocab_size=600, intermediate_size=256)
    return export(tmp_path_factory.mktemp("language"), model, padded_rows(4, 134))


@pytest.mark.parametrize("lever", LEVERS)
@pytest.mark.parametrize("fixture", ["encoder", "language_model"])
def test_gradients_agree_with_pytorch(fixture, lever, device, request, tmp_path):
    model, rows, onnx, data = request.getfixturevalue(fixture)
    choices, expected = LEVERS[lever]
    _, text = plan_with(onnx, tmp_path / "model.mopt", **choices)
    assert expected <= find_levers(text)
    checks = ["--check"] if device == "--device=cpu" else []
    loss, ours = first_gradients(
        tmp_path / "model.mopt", data, tmp_path / "run", model.state_dict(), device, *checks
    )
    expected_loss, theirs = torch_gradients(model, rows)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_gradients_agree(ours, theirs)


@pytest.mark.parametrize(
    ("fixture", "options"),
    [
        ("noisy_encoder", {"optimizer": "adamw"}),
        ("noisy_encoder", {"optimizer": "adamw8bit clip=false"}),
        ("noisy_encoder", {"optimizer": "adamw", "precision": "bf16"}),
        ("language_model", {"optimizer": "adamw", "before": ["insert-lora=rank=4 dropout=0.2"]}),
    ],
)
def test_training_evaluating_and_predicting_with_all_levers(
    fixture, options, device, request, tmp_path
):
    _, _, onnx, data = request.getfixturevalue(fixture)
    results = []
    for name, choices in (("plain", {}), ("all", ALL | {"budget": 0, "host": PLENTY})):
        program = tmp_path / f"{name}.mopt"
        _, text = plan_with(onnx, program, **options, **choices)
        assert ({"batch", "rows", "heads"} <= find_levers(text)) == bool(choices)
        run = Run(
            program, data, tmp_path / name, device, "--steps=4", "--lr=1e-3", "--eval-data", data
        )
        predicting = Run(program, data, tmp_path / f"{name}-predicting", device, "--predict")
        figures = [step[key] for step in run.metrics for key in ("loss", "eval_loss", "grad_norm")]
        results.append((torch.tensor(figures), predicting.predictions["logits"]))
    tolerance = 3e-2 if "precision" in options else 1e-3
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)


def test_a_checkpoint_moves_between_the_host_and_the_device(noisy_encoder, device, tmp_path):
    _, _, onnx, data = noisy_encoder
    plain, offloaded = tmp_path / "plain.mopt", tmp_path / "offloaded.mopt"
    plan_with(onnx, plain, optimizer="adamw")
    report, text = plan_with(onnx, offloaded, optimizer="adamw", variables=PLENTY)
    assert "offloaded state" in find_levers(text) and report["host_bytes"] > 0
    options = (device, "--lr=1e-3", "--schedule=constant", "--save-every=1")
    unbroken = Run(plain, data, tmp_path / "unbroken", "--steps=6", *options)
    Run(offloaded, data, tmp_path / "run", "--steps=2", *options)
    Run(plain, data, tmp_path / "run", "--steps=4", "--resume", *options)
    resumed = Run(offloaded, data, tmp_path / "run", "--steps=6", "--resume", *options)
    assert resumed.losses == pytest.approx(unbroken.losses, rel=1e-4)


class Scores(torch.nn.Module):
    """The rows are the logits, so that each token's loss can be chosen."""

    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.zeros(2))

    def forward(self, x, labels):
        return functional.cross_entropy((x + self.shift).flatten(0, 1), labels.flatten())


@pytest.mark.parametrize(("first_labels", "expected"), [(1, 1.3), (0, 1.0)])
def test_micro_batches_keep_the_mean_over_all_labels(first_labels, expected, device, tmp_path):
    x, labels = torch.zeros(2, 9, 2), torch.zeros(2, 9, dtype=torch.long)
    x[0, :, 1], x[1, :, 1] = math.log(math.expm1(4)), math.log(math.expm1(1))
    labels[0, first_labels:] = -100
    module, batch = Scores(), {"x": x, "labels": labels}
    onnx = export_plainly(module, batch, tmp_path / "model.onnx", dynamo=False)
    assert "batch" in find_levers(plan_with(onnx, tmp_path / "model.mopt", batches=2)[1])
    data = write_rows(batch, tmp_path / "rows")
    loss, ours = first_gradients(
        tmp_path / "model.mopt", data, tmp_path / "run", module.state_dict(), device
    )
    assert loss == pytest.approx(expected, abs=1e-5)
    assert_gradients_agree(ours, torch_gradients(module, batch)[1])


class Coupled(torch.nn.Module):
    def __init__(self, couple):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.couple = couple

    def forward(self, x):
        return self.second(self.couple(self.first(x).tanh())).sin().mean()


@pytest.mark.parametrize(
    "couple",
    [
        pytest.param(lambda h: (h - h.mean(0)) / (h.square().mean(0) + 1).sqrt(), id="batch norm"),
        pytest.param(lambda h: (h @ h.T).softmax(-1) @ h, id="contrastive"),
        pytest.param(lambda h: torch.cat([h[1:], h[:1]]) * h, id="neighbours"),
    ],
)
def test_rows_that_depend_on_each_other_stay_together(couple, tmp_path):
    module, batch = Coupled(couple), {"x": torch.randn(4, 8)}
    onnx = export_plainly(module, batch, tmp_path / "model.onnx", dynamo=False)
    assert "batch" not in find_levers(plan_with(onnx, tmp_path / "model.mopt", batches=2)[1])
    data = write_rows(batch, tmp_path / "rows")
    _, ours = first_gradients(
        tmp_path / "model.mopt", data, tmp_path / "run", module.state_dict(), "--device=cpu"
    )
    assert_gradients_agree(ours, torch_gradients(module, batch)[1])


def test_updates_are_early_without_clipping_but_not_in_fp16(encoder, tmp_path):
    def find(**options):
        return find_levers(plan_with(encoder[2], tmp_path / "model.mopt", **options)[1])

    assert "early updates" in find(optimizer="adamw clip=false", precision="bf16")
    assert "early updates" not in find(optimizer="adamw clip=false", precision="fp16")
    assert "early updates" not in find(optimizer="adamw", precision="bf16")


def test_early_updates_lower_the_peak(tmp_path):
    model = tiny_distilbert(dim=128, n_layers=6, hidden_dim=512)
    onnx = export(tmp_path, model, padded_rows(1, 8, classes=5))[2]
    early, late = (
        compile_model(onnx, tmp_path / "model.mopt", "--target=cpu", *options)["breakdown"][
            "gradients"
        ]
        for options in (GRADIENT_PLAN, ["--optimizer=sgd"])
    )
    assert early < late / 8
