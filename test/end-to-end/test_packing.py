"""Rows end to end give the step that padded rows give, in PyTorch and in memopt."""

import json
import math
from functools import cache

import memopt
import pytest
import torch
import transformers

from models import assert_gradients_agree, take, torch_gradients, unsettle
from ranks import Job
from tools import (
    GRADIENT_PLAN,
    GRADIENT_RATE,
    Run,
    call,
    compile_model,
    first_gradients,
    recover_gradients,
    write_rows,
)

LENGTH, BATCH = 88, 4
# The first batch fills two micro-batches of the longest row, and the last is short.
LENGTHS = [88, 5, 70, 31, 9, 2, 17, 12, 66, 67, 88, 65, 40, 3]
PACKED = ("--row-lengths=5,31,70,88",)
SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "pad_token_id": 0,
}
GROUPED = {"num_key_value_heads": 1, "head_dim": 16}
EAGER = {"attn_implementation": "eager"}
CLASSES, TAGS, MASKS, TEXT = "SequenceClassification", "TokenClassification", "MaskedLM", "CausalLM"
# By name: the head, and changes to the config.
MODELS = {
    # Rotary positions.
    "llama": (TEXT, GROUPED),
    "qwen3": (CLASSES, GROUPED),
    "gemma2": (TEXT, GROUPED | EAGER | {"sliding_window": 20, "attn_logit_softcapping": 0.05}),
    "mistral": (TAGS, GROUPED | {"sliding_window": 7, "classifier_dropout": 0.0}),
    "gpt_neox": (TEXT, {}),
    "modernbert": (MASKS, {"local_attention": 16, "global_attn_every_n_layers": 2}),
    # Learned positions, which RoBERTa and OPT count from their inputs.
    "gpt2": (TEXT, {}),
    "opt": (TEXT, {"ffn_dim": 48, "word_embed_proj_dim": 32, "max_position_embeddings": 96}),
    "bert": (CLASSES, {}),
    "roberta": (TAGS, {}),
    "distilbert": (MASKS, {"hidden_dim": 48}),
    # Relative positions: a slope for each head, and a table of distances.
    "falcon": (TEXT, {"alibi": True}),
    "mpt": (TEXT, {}),
    "mpnet": (CLASSES, {}),
}


def make_rows(head, lengths=LENGTHS):
    generator = torch.Generator().manual_seed(0)
    is_token = torch.arange(LENGTH) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, 97, is_token.shape, generator=generator) * is_token
    labels = torch.randint(5, is_token.shape, generator=generator)
    has_label = is_token & (torch.rand(is_token.shape, generator=generator) < 0.4)
    labels = labels[:, 0] if head == CLASSES else labels.masked_fill(~has_label, -100)
    return {"input_ids": ids, "attention_mask": is_token.long(), "labels": labels}


def write_with_lengths(rows, path):
    return write_rows(rows | {"memopt.length": rows["attention_mask"].sum(1)}, path)


def make_model(name, head, changes, dropout=0.0):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, num_labels=5, **SIZES | changes)
    for field, value in config.to_dict().items():
        if "drop" in field and "layerdrop" not in field and isinstance(value, float):
            setattr(config, field, dropout)
    model = unsettle(getattr(transformers, f"AutoModelFor{head}").from_config(config))
    for weight_name, weight in model.named_parameters():
        # Attention has no gradient for its bias.
        weight.requires_grad_("relative_attention_bias" not in weight_name)
    return model.train()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives a model, its ONNX file and its rows."""

    @cache
    def export(name, dropout=0.0, batch=BATCH):
        head, changes = MODELS[name]
        model, rows = make_model(name, head, changes, dropout), make_rows(head)
        path = tmp_path_factory.mktemp(name) / "model.onnx"
        memopt.export(model, take(rows, 0, batch), path)
        return model, path, rows

    return export


def compile_packed(onnx, folder, device, *options):
    """Every kernel that can must leave out the unused slots."""
    target = ["--target=cpu"] * (device == "--device=cpu")
    report = compile_model(onnx, folder / "packed.mopt", *PACKED, *target, *options)
    assert report["tokens_in_flight"] >= LENGTH
    assert not [note for note in report["notes"] if "slots" in note]
    return folder / "packed.mopt", report


def check_against_pytorch(model, onnx, rows, folder, device, *options, batch=BATCH):
    plan = ("--precision=fp32", *GRADIENT_PLAN, *options)
    program, report = compile_packed(onnx, folder, device, *plan)
    data = write_with_lengths(rows, folder / "rows")
    before = {name: weight.detach() for name, weight in model.named_parameters()}
    checks = ["--check"] * (device == "--device=cpu")
    loss, ours = first_gradients(program, data, folder / "run", before, device, *checks)
    expected, theirs = torch_gradients(model, take(rows, 0, batch))
    assert loss == pytest.approx(expected, rel=1e-5)
    assert_gradients_agree(ours, theirs)
    return report


@pytest.mark.parametrize("budget", ["roomy", "min"])
@pytest.mark.parametrize("name", MODELS)
def test_a_packed_step_is_pytorchs_padded_one(name, budget, exported, device, tmp_path):
    options = ["--budget=min"] * (budget == "min")
    report = check_against_pytorch(*exported(name), tmp_path, device, *options)
    if budget == "min" and device == "--device=cpu":
        assert report["tokens_in_flight"] < sum(LENGTHS[:BATCH])


def test_all_labels_count_where_the_slots_are_as_many_as_the_padded_tokens(device, tmp_path):
    """The sum of the losses stops at the last slot in use, and the count must not stop with it."""
    model, rows = make_model("llama", *MODELS["llama"]), make_rows(TEXT)
    rows = take(rows, 0, 8)
    memopt.export(model, rows, onnx := tmp_path / "model.onnx")
    longest = f"--row-lengths={','.join([str(LENGTH)] * 60)}"
    report = check_against_pytorch(model, onnx, rows, tmp_path, device, longest, batch=8)
    assert report["tokens_in_flight"] == 8 * LENGTH


@pytest.mark.parametrize("name", ["llama", "distilbert"])
def test_the_smallest_plan_for_a_card_needs_no_card(name, exported, tmp_path):
    compile_packed(exported(name)[1], tmp_path, "--device=cuda", "--target=t4", "--budget=min")


@pytest.mark.parametrize("name", ["llama", "bert", "qwen3"])
def test_a_batch_of_one_row(name, exported, device, tmp_path):
    model, onnx, rows = exported(name, batch=1)
    check_against_pytorch(model, onnx, take(rows, 2, 2), tmp_path, device, batch=1)


@pytest.mark.parametrize(("name", "ranks"), [("qwen3", 1), ("qwen3", 2), ("bert", 1), ("llama", 2)])
def test_a_short_batch_has_only_its_own_row(name, ranks, exported, device, tmp_path):
    """A classifier must not look for the last token of a row that fills it. One rank gets none."""
    model, onnx, rows = exported(name)
    plan, rows = ("--precision=fp32", *GRADIENT_PLAN, f"--gpus={ranks}"), take(rows, 2, 1)
    program, _ = compile_packed(onnx, tmp_path, device, *plan)
    data, recipe = write_with_lengths(rows, tmp_path / "rows"), (f"--lr={GRADIENT_RATE}", device)
    job = Job("memopt-run", ranks, program, data, tmp_path / "run", *recipe)
    loss, theirs = torch_gradients(model, rows)
    assert job.losses == [pytest.approx(loss, rel=1e-5)]
    before = {name: weight.detach() for name, weight in model.named_parameters()}
    assert_gradients_agree(recover_gradients(before, job.weights), theirs)


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_an_epoch_draws_the_masks_of_padded_rows(name, exported, device, tmp_path):
    _, onnx, rows = exported(name, dropout=0.3)
    data, plan = (
        write_with_lengths(rows, tmp_path / "rows"),
        ("--precision=fp32", "--optimizer=sgd"),
    )
    packed, _ = compile_packed(onnx, tmp_path, device, *plan, "--budget=min")
    compile_model(onnx, tmp_path / "padded.mopt", "--target=cpu", *plan)
    recipe = ("--lr=0.1", "--eval-data", data)
    ours = Run(packed, data, tmp_path / "packed", device, *recipe)
    padded = Run(tmp_path / "padded.mopt", data, tmp_path / "padded", "--device=cpu", *recipe)
    assert ours.losses == pytest.approx(padded.losses, rel=1e-4)
    for figure in ("eval_loss", "eval_accuracy"):
        assert ours.metrics[-1][figure] == pytest.approx(padded.metrics[-1][figure], rel=1e-4)
    torch.testing.assert_close(ours.weights, padded.weights, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["llama", "modernbert"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_row_changes_no_other(name, precision, exported, device, tmp_path):
    """With labels in one row alone, the loss is a function of that row's logits."""
    _, onnx, rows = exported(name)
    program, _ = compile_packed(onnx, tmp_path, device, f"--precision={precision}")
    rows = {key: column[:BATCH].clone() for key, column in rows.items()}
    rows["labels"][[0, 1, 3]] = -100

    def find_loss(changed):
        ids = rows["input_ids"].clone()
        ids[changed] = (ids[changed] + 1) % 97 * rows["attention_mask"][changed]
        data = write_with_lengths(rows | {"input_ids": ids}, tmp_path / "rows")
        return Run(program, data, tmp_path / f"run{changed}", device, "--no-shuffle").losses

    assert find_loss([]) == find_loss([0, 1, 3]) != find_loss([2])


@pytest.mark.parametrize("sharding", ["replicated", "parameters"])
@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_ranks_take_the_step_of_one(name, sharding, exported, device, tmp_path):
    model, onnx, rows = exported(name, dropout=0.3)
    data, plan = write_with_lengths(rows, tmp_path / "rows"), ("--precision=fp32", *GRADIENT_PLAN)
    before = {name: weight.detach() for name, weight in model.named_parameters()}
    one, _ = compile_packed(onnx, tmp_path, "--device=cpu", *plan)
    loss, theirs = first_gradients(one, data, tmp_path / "one", before, "--device=cpu")
    several = ("--gpus=2", f"--sharding={sharding}", *["--budget=min"] * (sharding != "replicated"))
    two, _ = compile_packed(onnx, tmp_path, device, *plan, *several)
    recipe = ("--steps=1", "--no-shuffle", f"--lr={GRADIENT_RATE}", device)
    job = Job("memopt-run", 2, two, data, tmp_path / "two", *recipe)
    assert job.losses == [pytest.approx(loss, rel=1e-5)]
    assert_gradients_agree(recover_gradients(before, job.weights), theirs)


def test_a_stopped_run_resumes_exactly(exported, tmp_path):
    _, onnx, rows = exported("gpt2", dropout=0.3)
    program, _ = compile_packed(onnx, tmp_path, "--device=cpu", "--budget=min")
    data = write_with_lengths(rows, tmp_path / "rows")
    recipe = ("--device=cpu", "--schedule=constant", "--lr=1e-2", "--save-every=3")
    whole = Run(program, data, tmp_path / "whole", *recipe, "--steps=6")
    Run(program, data, tmp_path / "parts", *recipe, "--steps=3")
    parts = Run(program, data, tmp_path / "parts", *recipe, "--steps=6", "--resume")
    assert parts.losses == whole.losses
    torch.testing.assert_close(parts.weights, whole.weights, rtol=0, atol=0)


def test_work_follows_the_tokens_and_the_head_the_labels(tmp_path):
    model = make_model("llama", TEXT, GROUPED | {"vocab_size": 4096})
    memopt.export(model, take(make_rows(TEXT), 0, BATCH), tmp_path / "model.onnx")
    program, _ = compile_packed(tmp_path / "model.onnx", tmp_path, "--device=cpu")

    def count_flops(lengths, labels):
        rows = make_rows(TEXT, lengths)
        is_labelled = (torch.arange(LENGTH) < labels) & rows["attention_mask"].bool()
        rows["labels"] = rows["input_ids"].masked_fill(~is_labelled, -100)
        data, out = write_with_lengths(rows, tmp_path / "rows"), tmp_path / f"{lengths[1]}-{labels}"
        Run(program, data, out, "--device=cpu", "--profile", "--steps=1")
        ops = json.loads((out / "profile.json").read_text())["ops"]
        return [
            sum(op["flops"] for op in ops if op["kernel"] == "matmul" and part in op["label"])
            for part in ("layers.*.self_attn.q_proj", "lm_head")
        ]

    layer, head = count_flops([80] * 4, 80)
    assert count_flops([80, 16, 16, 16], 80) == pytest.approx([layer * 0.4, head * 0.4])
    assert count_flops([80] * 4, 16) == pytest.approx([layer, head * 0.2])


def test_one_long_row_does_not_make_every_batch_pay(tmp_path):
    model = make_model("llama", TEXT, GROUPED | {"max_position_embeddings": 4096})
    ids = torch.ones(16, 4096, dtype=torch.long)
    memopt.export(model, {"input_ids": ids, "labels": ids}, tmp_path / "model.onnx")
    plan = (tmp_path / "model.onnx", tmp_path / "model.mopt", "--target=cpu")
    padded = compile_model(*plan)
    packed = compile_model(*plan, "--row-lengths=20", "--most-tokens=4500")
    assert packed["tokens_in_flight"] == 4608
    assert packed["peak_bytes"] < padded["peak_bytes"] / 8
    assert packed["step_seconds"] < padded["step_seconds"] / 100


def test_a_batch_beyond_the_most_tokens_is_refused(exported, tmp_path):
    _, onnx, rows = exported("llama")
    program, _ = compile_packed(onnx, tmp_path, "--device=cpu", "--most-tokens=100")
    data = write_with_lengths(rows, tmp_path / "rows")
    said = call("run", program, "--data", data, "--out", tmp_path / "run", "--no-shuffle", status=1)
    assert f"a batch has {sum(LENGTHS[:BATCH])} tokens" in said


@pytest.mark.parametrize(
    ("name", "head", "changes", "cause"),
    [
        ("convbert", CLASSES, {"embedding_size": 32}, "mixes the positions of a row"),
        ("xglm", TEXT, {"ffn_dim": 48}, "matmul in 'model.layers.0.self_attn' mixes"),
        ("bart", "Seq2SeqLM", {"decoder_layers": 1, "d_model": 32}, "rows cannot lie end to end"),
    ],
)
def test_what_mixes_positions_is_named(name, head, changes, cause, tmp_path):
    batch = take(make_rows(head), 0, BATCH)
    if head == "Seq2SeqLM":
        batch["labels"] = batch["labels"][:, :16].contiguous()
    memopt.export(make_model(name, head, changes), batch, tmp_path / "model.onnx")
    said = call("compile", tmp_path / "model.onnx", *PACKED, "-o", tmp_path / "out", status=1)
    assert cause in said


def test_attention_without_a_mask_is_not_packed(tmp_path):
    batch = take(make_rows(CLASSES), 0, BATCH)
    del batch["attention_mask"]
    memopt.export(make_model("bert", CLASSES, {}), batch, tmp_path / "model.onnx")
    said = call("compile", tmp_path / "model.onnx", *PACKED, "-o", tmp_path / "out", status=1)
    assert "attends to the padding too" in said and "layer.0.attention" in said


def test_a_planned_module_keeps_its_packing(exported, tmp_path):
    _, onnx, rows = exported("llama")
    call("opt", onnx, *PACKED, "--target=cpu", "--budget=min", "-o", tmp_path / "plan.mlir")
    call("compile", tmp_path / "plan.mlir", "-o", tmp_path / "stored.mopt")
    direct, _ = compile_packed(onnx, tmp_path, "--device=cpu", "--budget=min")
    data = write_with_lengths(rows, tmp_path / "rows")
    stored = Run(tmp_path / "stored.mopt", data, tmp_path / "stored", "--device=cpu").losses
    assert stored == Run(direct, data, tmp_path / "direct", "--device=cpu").losses
    assert all(map(math.isfinite, stored))
