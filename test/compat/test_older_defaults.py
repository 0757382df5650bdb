"""Version 1 recorded no options, so a resume must find what its defaults were.

It had a rate of 5e-5 for adapters too, and neither adapted nor quantized a layer outside the
numbered blocks. Its runs are made here by giving those as options, and taking away what it did not
write.
"""

import json
import shutil

import memopt
import pytest
import torch
import transformers
from freeze_runs import save_base
from memopt.runtime.library import list_variables
from safetensors.torch import load_file
from torch import nn

RECIPE = {"batch_size": 2, "device": "cpu", "precision": "fp32", "schedule": "constant"}
RECIPE |= {"lora_rank": 2, "lora_dropout": 0.25, "save_every": 1}
LOGGED = ("step", "loss", "seconds", "device_bytes", "lr", "grad_norm")
RECORDED = ("data", "model", "revision", "task", "classes", "length", "seed")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMOPT_CACHE", str(tmp_path / "cache"))


class Stack(nn.Module):
    """The name of its last layer ends as that of its first block does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.unused = nn.Linear(4, 8), nn.Linear(4, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.head = nn.ModuleDict({"layers": nn.ModuleList([nn.Linear(8, 1)])})

    def forward(self, x):
        for layer in (self.stem, *self.layers, *self.head["layers"]):
            x = layer(x).tanh()
        return x.square().mean()


def stop_as_version_1(model, data, run, targets, **more):
    """After two steps. Gives the folder of a run that took four without a stop."""
    options = RECIPE | {"lr": 5e-5, "lora_targets": targets} | more
    memopt.finetune(model, data, run.with_name("today"), steps=2, **options)
    run.mkdir()
    shutil.copy(run.with_name("today") / "checkpoint.safetensors", run)
    log = (run.with_name("today") / "metrics.jsonl").read_text().splitlines()
    lines = [json.dumps({key: line[key] for key in LOGGED}) for line in map(json.loads, log)]
    (run / "metrics.jsonl").write_text("\n".join(lines) + "\n")
    record = json.loads((run.with_name("today") / "memopt.json").read_text())
    if record["model"]:
        shutil.copy(run.with_name("today") / "model.mopt", run)
        kept = {key: record[key] for key in RECORDED}
        (run / "memopt.json").write_text(json.dumps({"memopt_run": 1, **kept}))
    return memopt.finetune(model, data, run.with_name("unbroken"), steps=4, **options).out


def assert_same_adapter(run, unbroken):
    found, expected = (load_file(each / "adapter_model.safetensors") for each in (run, unbroken))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_module_keeps_its_adapters_and_its_rate(tmp_path):
    run, data = tmp_path / "run", {"x": torch.linspace(-1, 1, 16).reshape(4, 4)}
    unbroken = stop_as_version_1(Stack(), data, run, ["!stem"])
    # The second resume has only the record that the first one wrote.
    for steps in (3, 4):
        memopt.finetune(Stack(), data, run, steps=steps, resume=True, **RECIPE)
    assert_same_adapter(run, unbroken)


def test_a_module_keeps_the_layers_that_were_not_quantized(tmp_path):
    run, data = tmp_path / "run", {"x": torch.linspace(-1, 1, 16).reshape(4, 4)}
    unbroken = stop_as_version_1(
        Stack(), data, run, ["!stem"], quantize="nf4", no_quantize=["stem.*"]
    )
    for steps in (3, 4):
        memopt.finetune(Stack(), data, run, steps=steps, resume=True, quantize="nf4", **RECIPE)
    assert_same_adapter(run, unbroken)


def test_the_projection_between_an_encoder_and_a_decoder_stays_as_it_was(tmp_path):
    base, run, data = tmp_path / "base", tmp_path / "run", tmp_path / "rows.csv"
    save_base(base)
    (base / "generation_config.json").unlink()
    sizes = {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    halves = [transformers.BertConfig(hidden_size=n, vocab_size=6, **sizes) for n in (8, 12)]
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*halves)
    config.decoder_start_token_id = config.pad_token_id = 1
    transformers.EncoderDecoderModel(config).save_pretrained(base)
    data.write_text("source,target\na b,c\nd,c a\n")
    unbroken = stop_as_version_1(
        base, data, run, ["!enc_to_dec_proj"], quantize="nf4", no_quantize=["enc_to_dec_proj.*"]
    )
    memopt.finetune(base, data, run, steps=4, resume=True, quantize="nf4", **RECIPE)
    types = {each["name"]: each["dtype"] for each in list_variables(run / "model.mopt")}
    assert types["enc_to_dec_proj.weight"] == "F32"
    assert "U8" in types.values()
    assert_same_adapter(run, unbroken)
    memopt.merge(run, tmp_path / "merged")
    merged, started = (load_file(x / "model.safetensors") for x in (tmp_path / "merged", base))
    assert merged["enc_to_dec_proj.weight"].equal(started["enc_to_dec_proj.weight"])
