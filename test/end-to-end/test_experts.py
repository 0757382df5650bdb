"""Mixtures of experts train as in PyTorch, under every lever, and their adapters are PEFT's."""

import copy
import json
from functools import cache

import memopt
import peft
import pytest
import torch
import transformers
from adapters import assert_agrees_with_peft, round_trip, wrap
from safetensors.torch import load_file

from bases import CHAT, QUICK, make_texts, write_jsonl
from expert_models import CHANGES, tiny_experts
from levers import find_levers, plan_with
from models import (
    VOCABULARY,
    assert_gradients_agree,
    check_bf16_error,
    check_gradients,
    torch_gradients,
)
from ranks import Job
from tools import (
    GRADIENT_PLAN,
    GRADIENT_RATE,
    Run,
    call,
    compile_model,
    recover_gradients,
    write_rows,
)

LENGTHS, LENGTH = [72, 5, 40, 31], 72
EXPERTS = ["gate_up_proj", "down_proj"]
ON_CPU = "--device=cpu"


def make_batch(seed=0):
    generator = torch.Generator().manual_seed(seed)
    is_token = torch.arange(LENGTH) < torch.tensor(LENGTHS)[:, None]
    ids = torch.randint(3, VOCABULARY, is_token.shape, generator=generator) * is_token
    labels = ids.masked_fill(~is_token, -100)
    return {"input_ids": ids, "attention_mask": is_token.long(), "labels": labels}


BATCH = make_batch()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def export(name, **changes):
        model, path = tiny_experts(name, **changes), tmp_path_factory.mktemp(name) / "model.onnx"
        memopt.export(model, BATCH, path)
        return model, path

    return export


def choose_target(device):
    return "--target=cpu" if device == ON_CPU else "--precision=fp32"


def assert_step_agrees(model, program, folder, *options):
    data = write_rows(BATCH | {"memopt.length": torch.tensor(LENGTHS)}, folder / "rows")
    before = {name: weight.detach() for name, weight in model.named_parameters()}
    run = Run(program, data, folder / "run", "--steps=1", f"--lr={GRADIENT_RATE}", *options)
    loss, theirs = torch_gradients(model, BATCH)
    assert run.losses == [pytest.approx(loss, rel=1e-5)]
    after = {name: run.weights[name] for name in before}
    assert_gradients_agree(recover_gradients(before, after), theirs)
    return run


@pytest.mark.parametrize("budget", [[], ["--budget=min"]], ids=["roomy", "min"])
@pytest.mark.parametrize("rows", [[], ["--row-lengths=5,40,72"]], ids=["padded", "packed"])
@pytest.mark.parametrize("name", CHANGES)
def test_gradients_are_pytorchs(name, rows, budget, exported, device, tmp_path):
    model, onnx = exported(name)
    plan = (choose_target(device), *GRADIENT_PLAN, *rows, *budget)
    report = compile_model(onnx, tmp_path / "model.mopt", *plan)
    assert not [note for note in report["notes"] if "slots" in note]
    checks = ["--check"] * (device == ON_CPU)
    assert_step_agrees(model, tmp_path / "model.mopt", tmp_path, device, *checks)


def test_bf16_is_as_close_as_pytorchs(exported, device, tmp_path):
    model, onnx = exported("qwen3_moe")
    check_bf16_error(model, [make_batch(seed) for seed in range(3)], onnx, tmp_path, device)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_chunks_of_tokens_save_memory(name, exported, device, tmp_path):
    model, onnx = exported(name, num_experts_per_tok=4)
    whole, _ = plan_with(onnx, tmp_path / "whole.mopt")
    parts, text = plan_with(onnx, tmp_path / "parts.mopt", rows=4)
    train = text.split("exec.entry @evaluate")[0].splitlines()
    assert "rows" in find_levers(text)
    assert all(line.startswith(" " * 6) for line in train if 'launch "expert_' in line)
    assert parts["arena_bytes"] < whole["arena_bytes"]
    assert_step_agrees(model, tmp_path / "parts.mopt", tmp_path, device, "--check")


def test_the_peak_holds_when_all_tokens_choose_one_expert(device, tmp_path):
    """The others get none."""
    model = tiny_experts("gpt_oss", num_experts_per_tok=1)
    memopt.export(model, BATCH, tmp_path / "model.onnx")
    plan = (choose_target(device), *GRADIENT_PLAN, "--budget=min")
    report = compile_model(tmp_path / "model.onnx", tmp_path / "model.mopt", *plan)
    peaks = []
    for bias in (0, 100):
        for layer in model.model.layers:
            layer.mlp.router.bias.data[2] = bias
        model.save_pretrained(folder := tmp_path / str(bias))
        run = assert_step_agrees(
            model, tmp_path / "model.mopt", folder, device, "--weights", folder
        )
        peaks.append(run.metrics[0]["device_bytes"])
    used = model.model.layers[0].mlp.experts.down_proj.grad.flatten(1).any(1)
    assert used.tolist() == [False, False, True, False]
    assert peaks[0] == peaks[1] <= report["peak_bytes"]


@pytest.mark.parametrize("masks", [True, False])
def test_the_routers_loss_counts(masks, device, tmp_path):
    model = tiny_experts("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    batch = {name: column for name, column in BATCH.items() if masks or name != "attention_mask"}
    memopt.export(model, batch, tmp_path / "model.onnx")
    check_gradients(model, batch, tmp_path / "model.onnx", tmp_path, device, "--budget=min")


@pytest.mark.parametrize("sharding", ["replicated", "parameters"])
@pytest.mark.parametrize("balances", [False, True])
def test_ranks_take_the_step_of_one(sharding, balances, exported, tmp_path):
    model, onnx = exported("qwen3_moe", **{"output_router_logits": True} if balances else {})
    plan = ("--target=cpu", *GRADIENT_PLAN, "--gpus=2", f"--sharding={sharding}")
    compile_model(onnx, tmp_path / "model.mopt", *plan)
    data, recipe = write_rows(BATCH, tmp_path / "rows"), (f"--lr={GRADIENT_RATE}", ON_CPU)
    job = Job("memopt-run", 2, tmp_path / "model.mopt", data, tmp_path / "run", *recipe)
    loss, theirs = torch_gradients(model, BATCH)
    assert job.losses == [pytest.approx(loss, rel=1e-5)]
    assert_gradients_agree(recover_gradients(model.state_dict(), job.weights), theirs)


def test_latent_attention_is_one_kernel(exported, tmp_path):
    call(
        "opt", exported("deepseek_v3")[1], "--target=h100", "--budget=8GiB", "-o", tmp_path / "plan"
    )
    launches = [x for x in (tmp_path / "plan").read_text().splitlines() if '"attention_grad"' in x]
    assert len(launches) == 2 and all("tiled" in line for line in launches)


def quantize_in_place(model, encoding):
    for name, weight in model.named_parameters():
        if name.endswith(("_proj", "_proj.weight")):
            is_transposed = getattr(
                model.get_submodule(name.rpartition(".")[0]), "is_transposed", 0
            )
            stored = weight.data.mT if is_transposed else weight.data
            stored.copy_(round_trip(stored.flatten(0, -2), encoding, False).view(stored.shape))


@pytest.mark.parametrize(
    ("name", "encoding", "options"),
    [
        ("qwen3_moe", "none", []),
        ("qwen3_moe", "nf4", ["--budget=min", "--no-double-quant"]),
        ("gpt_oss", "int8", []),
    ],
)
def test_adapters_have_pefts_gradients(name, encoding, options, exported, device, tmp_path):
    model, onnx = exported(name)
    model = copy.deepcopy(model)
    if encoding != "none":
        quantize_in_place(model, encoding)
    targets = {"target_modules": ["q_proj"], "target_parameters": EXPERTS}
    wrapped = wrap(model, tmp_path / "start", r=8, lora_alpha=12, **targets)
    lora = ("--lora-rank=8", "--lora-alpha=12", "--lora-targets=q_proj,gate_proj,up_proj,down_proj")
    plan = (choose_target(device), *GRADIENT_PLAN, f"--quantize={encoding}", *options)
    compile_model(onnx, tmp_path / "model.mopt", *lora, *plan)
    assert_agrees_with_peft(wrapped, BATCH, tmp_path / "model.mopt", tmp_path / "start", device)


def test_a_model_that_peft_has_wrapped(device, tmp_path):
    """Here PEFT adapts the router too, and doubles the rank of the joined weight."""
    start = tmp_path / "start"
    wrapped = wrap(tiny_experts("qwen3_moe"), start, r=4, lora_alpha=6, target_modules="all-linear")
    memopt.export(wrapped, BATCH, tmp_path / "model.onnx")
    plan = (choose_target(device), *GRADIENT_PLAN)
    compile_model(tmp_path / "model.onnx", tmp_path / "model.mopt", *plan)
    assert_agrees_with_peft(wrapped, BATCH, tmp_path / "model.mopt", start, device)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2_moe", {"lora_dropout": 0.1}),
        ("gpt_oss", {"lora_targets": ["router", "down_proj"], "train": ["*down_proj_bias"]}),
        ("mixtral", {"lora_targets": ["w1:6:3", "o_proj", "!layers.0.self_attn.o_proj"]}),
        # PEFT takes neither its `out_proj` nor, as a module, PhiMoE's router.
        ("nemotron_h", {}),
        ("phimoe", {"lora_targets": ["router", "q_proj"]}),
    ],
)
@pytest.mark.usefixtures("cache")
def test_a_run_loads_in_peft_and_merges(name, options, tmp_path):
    base, run, merged = (tmp_path / each for each in ("base", "run", "merged"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    tiny_experts(name, vocab_size=len(tokenizer)).save_pretrained(base)
    tokenizer.save_pretrained(base)
    texts = make_texts(8)
    data = write_jsonl(tmp_path / "rows.jsonl", text=texts)
    recipe = QUICK | {"lr": 0.02, "lora_rank": 4, "eval_data": data}
    memopt.finetune(str(base), data, run, **recipe, **options)
    printed = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
    memopt.merge(run, merged)

    batch = tokenizer(
        [text + tokenizer.eos_token for text in texts], padding=True, return_tensors="pt"
    )
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    load = transformers.AutoModelForCausalLM.from_pretrained
    with torch.no_grad():
        assert load(base)(**batch).loss > printed + 0.01
        for model in (peft.AutoPeftModelForCausalLM.from_pretrained(run), load(run), load(merged)):
            assert model(**batch).loss.item() == pytest.approx(printed, rel=1e-5)

    again = {"adapter": str(run), "eval_data": data, "lr": 0.0}
    memopt.finetune(str(base), data, tmp_path / "again", **QUICK | again)
    saved = [load_file(each / "adapter_model.safetensors") for each in (run, tmp_path / "again")]
    torch.testing.assert_close(*saved, rtol=0, atol=0)


@pytest.mark.usefixtures("cache")
def test_by_name_the_routers_loss_counts_no_padding(tmp_path):
    """Neither that of a row, nor the rows that would fill the batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    balancing = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = tiny_experts("mixtral", vocab_size=len(tokenizer), **balancing)
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "base")
    data = write_jsonl(tmp_path / "rows.jsonl", text=(texts := make_texts(3)))
    result = memopt.finetune(tmp_path / "base", data, tmp_path / "run", **QUICK)
    batch = tokenizer([x + tokenizer.eos_token for x in texts], padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert result.loss == pytest.approx(model(**batch).loss.item(), rel=1e-6)


@pytest.mark.usefixtures("cache")
def test_pefts_own_adapter_starts_a_run(tmp_path):
    """It has another rank for the joined weight, and adapts the routers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    model = tiny_experts("qwen3_moe", vocab_size=len(tokenizer))
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "base")
    wrapped = wrap(model, tmp_path / "start", r=4, lora_alpha=40, target_modules="all-linear")
    data = write_jsonl(tmp_path / "rows.jsonl", text=["lost my card today"])
    recipe = QUICK | {"adapter": str(tmp_path / "start"), "lr": 0.0}
    memopt.finetune(str(tmp_path / "base"), data, tmp_path / "run", **recipe)
    ids = tokenizer("lost my card today" + tokenizer.eos_token, return_tensors="pt")["input_ids"]
    printed = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])["loss"]
    for each in (wrapped, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run")):
        assert each(input_ids=ids, labels=ids).loss.item() == pytest.approx(printed, rel=1e-5)
