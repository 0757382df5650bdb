"""A plan with room keeps trained weights in 16 bits too, which must change no result."""

import memopt
import pytest
import torch
from memopt.runtime.library import list_variables
from memopt.runtime.sessions import Opening, Session

from models import padded_rows, take, tiny_distilbert
from tools import HAS_GPU, Run, compile_model, write_rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has rows, and a program with the copies and one without."""
    folder, rows = tmp_path_factory.mktemp("rounded"), padded_rows(12, 32, classes=5)
    model = tiny_distilbert(dim=256, hidden_dim=1024, n_layers=2, initializer_range=0.05)
    memopt.export(model, take(rows, 0, 4), folder / "model.onnx")
    write_rows(rows, folder / "rows")
    (card := folder / "card.json").write_text('{"architecture": 90, "startup_bytes": 0}')
    budget = 2**31
    for name in ("roomy", "snug"):
        options = (f"--target={card}", f"--budget={budget}")
        report = compile_model(folder / "model.onnx", folder / f"{name}.mopt", *options)
        budget = report["running_bytes"] + 2**26
        roles = {each["role"] for each in list_variables(folder / f"{name}.mopt")}
        assert ("Rounded" in roles) == (name == "roomy")
    return folder


def train(folder, name, out, *options, device="--device=cpu"):
    options = (device, "--lr=1e-3", "--schedule=constant", "--check", *options)
    return Run(folder / f"{name}.mopt", folder / "rows", out, *options)


def test_it_trains_the_same_bits_and_resumes_any_checkpoint(folder, tmp_path):
    expected = train(folder, "snug", tmp_path / "snug", "--steps=4")
    whole = train(folder, "roomy", tmp_path / "roomy", "--steps=4")
    train(folder, "snug", tmp_path / "broken", "--steps=2", "--save-every=2")
    resumed = train(folder, "roomy", tmp_path / "broken", "--steps=4", "--resume")
    for run in (whole, resumed):
        assert run.losses == expected.losses
        torch.testing.assert_close(run.weights, expected.weights, rtol=0, atol=0)


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
def test_a_gpu_trains_the_same_model(folder, tmp_path):
    """Its atomic adds change the last bits."""
    snug, roomy = (
        train(folder, name, tmp_path / name, "--steps=8", device="--device=cuda")
        for name in ("snug", "roomy")
    )
    assert roomy.losses == pytest.approx(snug.losses, rel=2e-3)


def test_a_weight_that_is_written_takes_effect(folder):
    rows = {name: each.numpy() for name, each in take(padded_rows(12, 32, 5), 0, 4).items()}
    name = next(
        each["name"]
        for each in list_variables(folder / "roomy.mopt")
        if each["name"].endswith("pre_classifier.weight") and each["role"] == "Trained"
    )
    losses = {}
    for program in ("roomy", "snug"):
        session = Session(Opening(folder / f"{program}.mopt", device="cpu"))
        before = session.run_entry("evaluate", rows, {"loss": []})["loss"]
        session.write_variables({name: torch.eye(256).numpy()})
        losses[program] = before, session.run_entry("evaluate", rows, {"loss": []})["loss"]
        session.close()
    assert losses["roomy"] == losses["snug"]
    assert losses["roomy"][0] != losses["roomy"][1]
