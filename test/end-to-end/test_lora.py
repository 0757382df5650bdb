"""Adapters against PEFT's: gradients, saved folders and merging."""

import json
import shutil

import memopt
import peft
import pytest
import torch
import transformers
from adapters import PROJECTIONS, assert_agrees_with_peft, logits_in_new_process, wrap
from safetensors.torch import load_file

from models import (
    LossOf,
    check_gradients,
    export_plainly,
    padded_rows,
    take,
    tiny_distilbert,
    tiny_llama,
    unsettle,
)
from tools import GRADIENT_PLAN, Run, call, compile_model, write_rows

ENCODER_TARGETS = ["q_lin", "k_lin", "v_lin", "out_lin"]
HEAD = "--train=*classifier.*"
EXACT = ("--precision=fp32", *GRADIENT_PLAN)


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def predict(program, data, out, *options):
    return Run(program, data, out, "--predict", *options).predictions["logits"]


@pytest.mark.parametrize("budget", ["1GiB", "min"])
def test_a_decoder_agrees_with_peft(decoder, budget, device, tmp_path):
    wrapped = wrap(
        decoder.model, tmp_path / "start", r=4, lora_alpha=12, target_modules=PROJECTIONS
    )
    program = tmp_path / "model.mopt"
    target = ["--target=cpu"] if device == "--device=cpu" else []
    options = ("--lora-rank=4", "--lora-alpha=12", f"--budget={budget}", *target)
    compile_model(decoder.onnx, program, *options, *EXACT)
    batch = take(decoder.rows, 0, 4)
    assert_agrees_with_peft(wrapped, batch, program, tmp_path / "start", device, "--check")


@pytest.mark.parametrize("exporter", [{"optimize": False}, {"dynamo": False}], ids=str)
@pytest.mark.parametrize("inserter", ["memopt", "peft"])
def test_plain_exports_of_an_encoder(exporter, inserter, tmp_path):
    model, batch = tiny_distilbert(n_layers=2), padded_rows(4, 24, classes=5)
    config = {
        "target_modules": ["q_lin", "v_lin"],
        "modules_to_save": ["pre_classifier", "classifier"],
    }
    wrapped = wrap(model, tmp_path / "start", r=2, lora_alpha=5, **config)
    options = ["--train=*lora_*,*modules_to_save*"]
    if inserter == "memopt":
        options = ["--lora-rank=2", "--lora-alpha=5", "--lora-targets=q_lin,v_lin", HEAD]
    module = LossOf(model if inserter == "memopt" else wrapped)
    onnx = export_plainly(module, batch, tmp_path / "model.onnx", **exporter)
    compile_model(onnx, tmp_path / "model.mopt", *options, *EXACT)
    assert_agrees_with_peft(wrapped, batch, tmp_path / "model.mopt", tmp_path / "start")
    saved = peft.LoraConfig.from_pretrained(tmp_path / "gradients")
    assert (saved.r, saved.lora_alpha, saved.target_modules) == (2, 5, {"q_lin", "v_lin"})
    assert saved.modules_to_save == ["classifier", "pre_classifier"]


def test_our_export_keeps_a_peft_model_frozen(decoder, tmp_path):
    wrapped = wrap(decoder.model, tmp_path / "start", r=4, target_modules=["v_proj"])
    batch = take(decoder.rows, 0, 4)
    memopt.export(wrapped, batch, tmp_path / "model.onnx")
    compile_model(tmp_path / "model.onnx", tmp_path / "model.mopt", *EXACT)
    assert_agrees_with_peft(wrapped, batch, tmp_path / "model.mopt", tmp_path / "start")
    refusal = call("opt", tmp_path / "model.onnx", "--budget=min", "--lora-rank=4", status=1)
    assert "has adapters already" in refusal


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_transposed_weights_train_and_merge(quantize, tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=97, n_embd=32, n_layer=2, n_head=2, n_positions=32)
    model, batch = unsettle(transformers.GPT2LMHeadModel(config)), padded_rows(4, 24)
    memopt.export(model, batch, tmp_path / "model.onnx")
    program, data = tmp_path / "model.mopt", write_rows(batch, tmp_path / "batch")
    options = ("--lora-rank=4", "--lora-dropout=0.1", f"--quantize={quantize}", "--target=cpu")
    compile_model(tmp_path / "model.onnx", program, *options)
    adapter = Run(program, data, tmp_path / "adapter", "--steps=3", "--lr=1e-2").out
    ours = predict(program, data, tmp_path / "predicted", "--adapter", adapter)
    call("run", program, "--adapter", adapter, "--merge", "--out", tmp_path / "merged")
    references = [transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")]
    if quantize == "none":
        references.append(peft.PeftModel.from_pretrained(model, adapter))
    real = batch["attention_mask"].bool()
    for reference in references:
        assert_same_logits(ours[real], reference.eval()(**batch).logits[real])


def test_starved_adapters(decoder, device, tmp_path):
    program = tmp_path / "model.mopt"
    target = ["--target=cpu"] if device == "--device=cpu" else []
    report = compile_model(decoder.onnx, program, "--lora-rank=4", "--budget=min", *target, *EXACT)
    assert report["recomputed_launches"] > 0 or device == "--device=cuda"
    start = Run(program, decoder.data, tmp_path / "start", "--steps=1", "--lr=0", device).adapter
    moved = Run(program, decoder.data, tmp_path / "moved", "--steps=1", "--lr=1", device).adapter
    assert len(moved) == 2 * 2 * len(PROJECTIONS)
    for name, factor in moved.items():
        assert start[name].any() == ("lora_A" in name)
        assert torch.equal(factor, start[name]) == ("lora_A" in name)


@pytest.mark.parametrize("head", [[HEAD], []], ids=["trained", "frozen"])
def test_lost_head(classifier, head, tmp_path):
    classifier.model.distilbert.save_pretrained(tmp_path / "base")
    program = tmp_path / "model.mopt"
    report = compile_model(classifier.onnx, program, "--target=cpu", "--lora-rank=4", *head)
    assert any("the head is frozen" in note for note in report["notes"]) == (not head)
    base = ("--weights", tmp_path / "base")
    adapter = Run(program, classifier.data, tmp_path / "adapter", *base, "--lr=1e-2").out
    ours = predict(
        program, classifier.data, tmp_path / "ours", *base, "--adapter", adapter, "--seed=7"
    )
    kind = transformers.AutoModelForSequenceClassification
    assert_same_logits(
        ours, logits_in_new_process(kind, tmp_path / "base", adapter, classifier.data)
    )


@pytest.mark.parametrize("export", ["memopt", "plain"])
def test_merging_a_tie(export, tmp_path):
    model, batch = tiny_llama(tie_word_embeddings=True), padded_rows(4, 24)
    if export == "memopt":
        memopt.export(model, batch, tmp_path / "model.onnx")
    else:
        export_plainly(LossOf(model), batch, tmp_path / "model.onnx", optimize=False)
    program, data = tmp_path / "model.mopt", write_rows(batch, tmp_path / "batch")
    options = ("--target=cpu", "--lora-rank=4", "--lora-targets=lm_head,q_proj")
    compile_model(tmp_path / "model.onnx", program, *options)
    run = Run(program, data, tmp_path / "adapter", "--steps=4", "--lr=2e-2", "--eval-data", data)
    call("run", program, "--adapter", run.out, "--merge", "--out", tmp_path / "merged")
    if export == "plain":
        tiny_llama(tie_word_embeddings=False).config.save_pretrained(tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert torch.equal(merged.model.embed_tokens.weight, model.model.embed_tokens.weight)
    assert not torch.equal(merged.lm_head.weight, model.lm_head.weight)
    assert merged(**batch).loss.item() == pytest.approx(run.metrics[-1]["eval_loss"], abs=1e-4)
    adapted = peft.PeftModel.from_pretrained(model, run.out)
    assert_same_logits(merged(**batch).logits, adapted(**batch).logits)


def test_resuming_an_adapter(decoder, tmp_path):
    program = tmp_path / "model.mopt"
    options = ("--lora-rank=64", "--lora-dropout=0.2", "--quantize=nf4", "--optimizer=adamw8bit")
    compile_model(decoder.onnx, program, "--target=cpu", *options)
    recipe = ("--lr=1e-2", "--schedule=constant", "--save-every=1")
    whole = Run(program, decoder.data, tmp_path / "whole", *recipe, "--steps=5").adapter
    Run(program, decoder.data, tmp_path / "broken", *recipe, "--steps=2")
    resumed = Run(program, decoder.data, tmp_path / "broken", *recipe, "--steps=5", "--resume")
    assert all(torch.equal(factor, whole[name]) for name, factor in resumed.adapter.items())


def test_no_backward_work_below_the_lowest_adapter(classifier, tmp_path):
    def count_attention_gradients(targets):
        options = ("--budget=1GiB", "--lora-rank=4", f"--lora-targets={targets}")
        call("opt", classifier.onnx, *options, "-o", tmp_path / "plan.mlir")
        plan = (tmp_path / "plan.mlir").read_text()
        assert '"scatter_add"' not in plan
        assert all("lora_" in line for line in plan.splitlines() if "variable optimizer" in line)
        assert all("xbf16>" in line for line in plan.splitlines() if "variable frozen" in line)
        return plan.count('exec.launch "attention_grad"')

    assert count_attention_gradients("q_lin") == 3
    assert count_attention_gradients("layer.2.attention.q_lin") == 1
    assert count_attention_gradients("layer.2.ffn.lin1") == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--lora-rank=0"], "--lora-rank must be from 1"),
        (["--lora-alpha=8"], "need --lora-rank"),
        (["--lora-rank=4", "--lora-dropout=1"], "--lora-dropout must be"),
        (["--lora-rank=4", "--lora-targets=q_lin,query"], "'query' matches no linear layer"),
        (["--lora-rank=4", "--lora-targets=word_embeddings"], "is no linear layer"),
    ],
    ids=str,
)
def test_wrong_options(classifier, options, message):
    assert message in call("opt", classifier.onnx, "--budget=min", *options, status=1)


def test_an_adapter_that_does_not_suit_the_program(decoder, tmp_path):
    program = tmp_path / "model.mopt"
    compile_model(decoder.onnx, program, "--target=cpu", "--lora-rank=4", "--lora-targets=q_proj")
    for config, message in (
        ({"r": 8, "target_modules": ["q_proj"]}, "has shape [8, 64]"),
        ({"r": 4, "lora_alpha": 16, "target_modules": ["q_proj"]}, "--lora-alpha=16"),
        ({"r": 4, "target_modules": ["v_proj"]}, "has no '"),
        ({"r": 4, "target_modules": ["q_proj", "v_proj"]}, "has no place"),
    ):
        shutil.rmtree(tmp_path / "start", ignore_errors=True)
        wrap(decoder.model, tmp_path / "start", **config)
        run = ("--data", decoder.data, "--out", tmp_path / "run", "--adapter", tmp_path / "start")
        assert message in call("run", program, *run, status=1)


def test_export_without_weights(decoder, tmp_path):
    with torch.device("meta"):
        empty = transformers.LlamaForCausalLM(decoder.model.config)
    (tmp_path / "export").mkdir()
    memopt.export(empty, take(decoder.rows, 0, 4), tmp_path / "export/model.onnx")
    assert [file.name for file in (tmp_path / "export").iterdir()] == ["model.onnx"]
    assert all(tensor.is_meta for tensor in (*empty.parameters(), *empty.buffers()))
    program = tmp_path / "model.mopt"
    compile_model(tmp_path / "export/model.onnx", program, "--target=cpu", "--lora-rank=4")
    run = ("--data", decoder.data, "--out", tmp_path / "run")
    assert "give --weights" in call("run", program, *run, status=1)
    decoder.model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    index = json.loads((tmp_path / "shards/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    # The shards lack the rotary frequencies, so the program must hold them.
    shutil.rmtree(tmp_path / "export")
    ours = predict(program, decoder.data, tmp_path / "run", "--weights", tmp_path / "shards")
    assert_same_logits(ours, decoder.model(**decoder.rows).logits)


def next_token_loss(logits, labels, **_):
    """PyTorch's fp32 softmax over a whole vocabulary is itself off by most of the tolerance."""
    rows = logits[:, :-1].flatten(0, 1).double()
    return torch.nn.functional.cross_entropy(rows, labels[:, 1:].flatten())


@pytest.mark.parametrize("family", ["decoder", "encoder"])
def test_pretrained_models(family, tmp_path):
    if family == "decoder":
        name, kind = "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM
        loading, config, options = {}, {"target_modules": PROJECTIONS}, []
    else:
        name = "distilbert/distilbert-base-uncased"
        kind = transformers.AutoModelForSequenceClassification
        loading = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
        config = {"target_modules": ENCODER_TARGETS, "task_type": "SEQ_CLS"}
        options = [f"--lora-targets={','.join(ENCODER_TARGETS)}", HEAD]
    torch.manual_seed(0)
    model = kind.from_pretrained(name, dtype=torch.float32, **loading)
    texts = ["How many singers do we have, and how old are they?", "List the stadiums by capacity."]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    batch = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    next_tokens = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch["labels"] = next_tokens if family == "decoder" else torch.tensor([0, 1])
    wrapped = wrap(model, tmp_path / "start", r=8, lora_alpha=16, **config)
    if family == "decoder":
        wrapped.get_base_model().loss_function = next_token_loss
    memopt.export(model, batch, tmp_path / "model.onnx")
    program, data = tmp_path / "model.mopt", write_rows(batch, tmp_path / "rows")
    options += ["--lora-rank=8", "--lora-alpha=16", "--target=cpu"]
    compile_model(tmp_path / "model.onnx", program, *options, *GRADIENT_PLAN)
    assert_agrees_with_peft(wrapped, batch, program, tmp_path / "start")

    adapter = Run(program, data, tmp_path / "adapter", "--steps=3", "--lr=0.05").out
    assert all(t.any() for t in load_file(adapter / "adapter_model.safetensors").values())
    ours = predict(program, data, tmp_path / "predicted", "--adapter", adapter)
    theirs = logits_in_new_process(kind, name, adapter, data)
    print("largest difference in logits:", (ours - theirs).abs().max().item())
    assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


def test_a_decoder_without_a_mask_is_only_causal(tmp_path):
    """transformers then builds a mask of packed sequences from constant positions."""
    model, rows = tiny_llama(), padded_rows(2, 24)
    batch = {"input_ids": rows["input_ids"], "labels": rows["labels"]}
    memopt.export(model, batch, tmp_path / "model.onnx")
    assert (
        check_gradients(model, batch, tmp_path / "model.onnx", tmp_path, "--device=cpu")["notes"]
        == []
    )
