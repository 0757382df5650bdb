"""A run that a release stopped goes on from its state, with the rows as they now encode."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from freeze_runs import FLAGS, RECIPE
from memopt.cli import main
from safetensors.torch import load_file

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*/runs"))
pytestmark = pytest.mark.parametrize("runs", RELEASES, ids=lambda path: path.parent.name)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMOPT_CACHE", str(tmp_path / "cache"))


def train_on(model, batch, run, count):
    """PyTorch's next losses, from the weights and the state in the run's checkpoint."""
    saved, done = load_file(run / "checkpoint.safetensors"), len(read_losses(run))
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr=0.01, weight_decay=0)
    for name, weight in trained.items():
        own = name.removeprefix("base_model.model.").replace(".default", "")
        weight.data = saved[own].clone()
        averages = {k: saved[f"optimizer/{k}/{own}"].clone() for k in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = averages | {"step": torch.tensor(float(done))}
    losses = []
    for _ in range(count):
        optimizer.zero_grad()
        (
            loss := model(**{name: torch.tensor(rows) for name, rows in batch.items()}).loss
        ).backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1)
        optimizer.step()
        losses.append(loss.item())
    return losses


def read_losses(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_goes_on(model, batch, data, tmp_path):
    run = shutil.copytree(data.with_suffix(""), tmp_path / "run")
    expected = read_losses(run) + train_on(model, batch, run, 3)
    flags = [*RECIPE, *FLAGS[data.name], f"--batch-size={len(batch['labels'])}"]
    flags += [f"--data={data}", f"--out={run}", f"--steps={len(expected)}", "--resume"]
    assert main(["finetune", str(data.with_name("base")), *flags]) == 0
    assert read_losses(run) == pytest.approx(expected, abs=1e-4)
    return run


def test_an_adapter_sees_the_instruction(runs, tmp_path, capfd):
    base = transformers.AutoModelForCausalLM.from_pretrained(runs / "base")
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=2, lora_alpha=2, target_modules="all-linear")
    )
    batch = {
        "input_ids": [[2, 3, 4, 5, 1, 1], [3, 2, 5, 4, 2, 1]],
        "labels": [[-100, -100, -100, 5, 1, -100], [-100, -100, -100, 4, 2, 1]],
    }
    run = assert_goes_on(model, batch, runs / "adapter.jsonl", tmp_path)
    said = capfd.readouterr().err
    assert f"resuming after step {len(read_losses(runs / 'adapter'))} of" in said
    assert ("the rows encode differently" in said) == (runs.parent.name == "1")
    assert main(["merge", str(run), f"--out={tmp_path / 'merged'}"]) == 0
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict())


def test_a_classifier_keeps_its_classes(runs, tmp_path):
    head = transformers.AutoModelForSequenceClassification
    classes = json.loads((runs / "classes/memopt.json").read_text())["classes"]
    model = head.from_pretrained(runs / "base", num_labels=len(classes), pad_token_id=1)
    batch = {"input_ids": [[2, 3], [4, 1], [3, 5]], "labels": [1, 0, 1]}
    run = assert_goes_on(model, batch, runs / "classes.csv", tmp_path)
    assert list(head.from_pretrained(run).config.id2label.values()) == classes


def test_a_target_that_was_guessed_is_not_dropped(runs, tmp_path, capfd):
    run, data = shutil.copytree(runs / "adapter", tmp_path / "run"), tmp_path / "rows.csv"
    data.write_text("text,reply\nc,d\nd,c a\n")
    assert main(["finetune", str(runs / "base"), f"--data={data}", f"--out={run}", "--resume"]) == 1
    assert "give --label-column" in capfd.readouterr().err
