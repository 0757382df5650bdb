"""A model that PEFT has wrapped trains as in PEFT, and its adapter is saved as what it is."""

import copy
import json

import memopt
import peft
import pytest
import torch
import transformers
from adapters import assert_agrees_with_peft, wrap
from safetensors.torch import load_file

from models import padded_rows, tiny_llama, train_in_pytorch
from tools import GRADIENT_PLAN, Run, call, compile_model, write_rows

LORA = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"]}
RECIPE = {"batch_size": 4, "epochs": 2, "lr": 0.3, "schedule": "constant", "optimizer": "sgd"}


@pytest.mark.parametrize(
    "fields",
    [
        {"use_dora": True, "task_type": "CAUSAL_LM"},
        {"use_rslora": True, "rank_pattern": {"down_proj": 2}},
        {"init_lora_weights": "pissa"},
        {"lora_bias": True, "target_modules": ["q_proj"]},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"trainable_token_indices": [3, 5, 8]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_the_saved_adapter_gives_pefts_loss(fields, tmp_path):
    base, rows = tiny_llama(num_hidden_layers=1, attention_bias=True), padded_rows(4, 12)
    wrapped = wrap(base, tmp_path / "start", **LORA | fields)
    memopt.finetune(wrapped, rows, tmp_path / "run", precision="fp32", **RECIPE)
    train_in_pytorch(wrapped, [rows] * 2, torch.optim.SGD(wrapped.parameters(), RECIPE["lr"]))

    saved = load_file(tmp_path / "run/adapter_model.safetensors")
    expected = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    torch.testing.assert_close(
        {name: saved[name] for name in expected}, expected, rtol=1e-4, atol=1e-6
    )
    config = json.loads((tmp_path / "run/adapter_config.json").read_text())
    assert all(config[key] == (LORA | fields)[key] for key in {*LORA, *fields} - {"target_modules"})
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "run")
    assert loaded(**rows).loss.item() == pytest.approx(wrapped(**rows).loss.item(), rel=1e-5)
    with pytest.raises(memopt.MemoptError, match="merge_and_unload"):
        memopt.merge(tmp_path / "run", tmp_path / "merged")


def make_gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": 97, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.1}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates))


@pytest.mark.parametrize("transposed", [False, True])
def test_the_tools_train_and_merge_dora(transposed, tmp_path):
    base = make_gpt2() if transposed else tiny_llama(num_hidden_layers=1)
    targets = {"target_modules": ["c_attn"], "fan_in_fan_out": True} if transposed else {}
    wrapped = wrap(base, tmp_path / "start", use_dora=True, **LORA | targets)
    rows, program = padded_rows(4, 12), tmp_path / "model.mopt"
    memopt.export(wrapped, rows, tmp_path / "model.onnx")
    compile_model(tmp_path / "model.onnx", program, "--target=cpu", *GRADIENT_PLAN)
    assert_agrees_with_peft(wrapped, rows, program, tmp_path / "start")

    trained, merged = tmp_path / "trained", tmp_path / "merged"
    call("run", program, "--data", tmp_path / "batch", "--out", trained, "--steps=2", "--lr=1")
    call("run", program, "--adapter", trained, "--merge", "--out", merged)
    loaded = peft.PeftModel.from_pretrained(base, trained)
    assert loaded.peft_config["default"].use_dora
    ours = type(base).from_pretrained(merged).state_dict()
    torch.testing.assert_close(ours, loaded.merge_and_unload().state_dict())


def test_a_loaded_model_trains_with_dropout_once_wrapped(tmp_path):
    base = tiny_llama(num_hidden_layers=1).eval()
    wrapped = wrap(base, tmp_path / "start", use_dora=True, lora_dropout=0.5, **LORA)
    rows, program = padded_rows(4, 12), tmp_path / "model.mopt"
    memopt.export(wrapped, rows, tmp_path / "model.onnx")
    compile_model(tmp_path / "model.onnx", program, "--target=cpu")
    data = write_rows(rows, tmp_path / "rows")
    run = Run(program, data, tmp_path / "run", "--steps=2", "--lr=0", "--eval-data", data)
    assert abs(run.losses[0] - run.losses[1]) > 1e-4
    expected = wrapped.eval()(**rows).loss.item()
    assert run.metrics[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)
    config = json.loads((run.out / "adapter_config.json").read_text())
    assert (config["lora_dropout"], config["lora_alpha"]) == (0.5, 12)


def test_an_adapter_of_an_embedding_is_not_merged_in_part(tmp_path):
    targets = {"target_modules": ["embed_tokens", "v_proj"]}
    wrapped = wrap(tiny_llama(num_hidden_layers=1), tmp_path / "start", **LORA | targets)
    memopt.export(wrapped, padded_rows(4, 12), tmp_path / "model.onnx")
    compile_model(tmp_path / "model.onnx", tmp_path / "model.mopt", "--target=cpu")
    options = ("--adapter", tmp_path / "start", "--merge", "--out", tmp_path / "merged")
    message = call("run", tmp_path / "model.mopt", *options, status=1)
    assert "cannot merge 'model.embed_tokens.lora_embedding_" in message
