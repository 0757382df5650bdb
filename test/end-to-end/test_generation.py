"""Generation against transformers' own, on the weights of a program that also trains."""

import copy
import json

import memopt
import pytest
import torch
import transformers
from adapters import round_trip, wrap
from generators import (
    assert_same_logits,
    compile_alone,
    export_alone,
    generate_both,
    make_prompts,
    opened,
)
from memopt import generating
from memopt.runtime.sessions import Session

from bases import CHAT
from expert_models import SIZES, tiny_experts
from long_models import bigbird_config, join_bigbirds, with_targets
from models import VOCABULARY, padded_rows, tiny_llama, unsettle
from tools import call, compile_model

ROOM = memopt.Generation(prompt_length=150, max_new_tokens=12, rows=4)
# The longest takes two turns of `prefill`.
LENGTHS = [150, 1, 9, 30]
HYBRID = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
ROW_NAMES = ("input_ids", "attention_mask", "labels")
SEQ2SEQ = {"vocab_size": VOCABULARY, "d_model": 32, "decoder_start_token_id": 0}


def build(kind, head=transformers.AutoModelForCausalLM, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **fields)
    return unsettle(head.from_config(config, attn_implementation="eager"))


MODELS = {
    # A window, and soft caps on scores and logits.
    "gemma2": lambda: build(
        "gemma2", **SIZES, head_dim=24, sliding_window=5, attn_logit_softcapping=0.3
    ),
    # Sinks, a window and experts.
    "gpt_oss": lambda: tiny_experts("gpt_oss"),
    # Keys and values of unequal size.
    "deepseek_v3": lambda: tiny_experts("deepseek_v3"),
    # Learned positions, and transposed weights.
    "gpt2": lambda: build("gpt2", **SIZES),
    # A convolution and the delta rule, beside attention.
    "qwen3_5_text": lambda: build("qwen3_5_text", **SIZES | HYBRID),
    "mamba": lambda: build("mamba", **SIZES, state_size=6),
    # A bias that is learned, and a source.
    "t5": lambda: build(
        "t5",
        transformers.AutoModelForSeq2SeqLM,
        **SEQ2SEQ | {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 3},
    ),
}


def name_device(device):
    return device.removeprefix("--device=")


def choose_target(device):
    return ("--precision=fp32", *["--target=cpu"] * (name_device(device) == "cpu"))


@pytest.mark.parametrize("name", MODELS)
def test_each_steps_logits_are_those_of_transformers(name, device, tmp_path):
    model = MODELS[name]()
    report = compile_alone(export_alone(model, ROOM, tmp_path), 4, *choose_target(device))
    assert any("generation runs 4 rows" in note for note in report["notes"])
    with opened(tmp_path / "model.mopt", name_device(device)) as ranks:
        prompts = make_prompts(LENGTHS, model.config.is_encoder_decoder)
        assert_same_logits(ranks, model, prompts, 12)
        prompts = make_prompts([7, 2], model.config.is_encoder_decoder)
        assert torch.equal(*generate_both(ranks, model, prompts, max_new_tokens=8, num_beams=4))


def test_beams_share_their_source_where_the_budget_has_room_for_few(tmp_path):
    model = MODELS["t5"]()
    graph = export_alone(model, memopt.Generation(512, 6), tmp_path)
    budget = compile_alone(graph, 4, "--target=cpu")["peak_bytes"] - 2**18
    notes = compile_alone(graph, 4, "--target=cpu", f"--budget={budget}")["notes"]
    assert any("runs 4 rows at once, as beams of" in note for note in notes)
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "num_beams": 2}
    with opened(tmp_path / "model.mopt") as ranks:
        prompts = make_prompts([512, 40, 7], is_source=True)
        assert torch.equal(*generate_both(ranks, model, prompts, **settings))


def test_layers_without_a_cache_run_whole_rows_and_the_report_says_so(tmp_path):
    def add_earlier_token(_module, _inputs, hidden):
        return hidden + torch.nn.functional.pad(hidden, (0, 0, 1, 0))[:, :-1]

    model, prompts = tiny_llama(), make_prompts([6, 6])
    model.model.layers[0].mlp.register_forward_hook(add_earlier_token)
    graph = export_alone(model, memopt.Generation(9, 6), tmp_path)
    notes = compile_alone(graph, 4, "--target=cpu")["notes"]
    assert any("no cache for" in note and "model.layers.0.mlp" in note for note in notes)
    with opened(tmp_path / "model.mopt") as ranks:
        assert torch.equal(*generate_both(ranks, model, prompts, max_new_tokens=6, use_cache=False))


@pytest.mark.parametrize(
    ("name", "head"),
    [
        (CHAT, transformers.AutoModelForCausalLM),
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
    ],
)
def test_pretrained_models_give_the_tokens_of_transformers(name, head, tmp_path):
    model = head.from_pretrained(name, dtype=torch.float32)
    side = "right" if model.config.is_encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    texts = ["translate English to German: The house is small, and its garden is large.", "Once"]
    prompts = tokenizer([*texts, "summarize: Paris is in France."], padding=True)
    compile_alone(export_alone(model, memopt.Generation(24, 16), tmp_path), 3, "--target=cpu")
    with opened(tmp_path / "model.mopt") as ranks:
        tensors = prompts.convert_to_tensors("pt")
        assert torch.equal(*generate_both(ranks, model, tensors, max_new_tokens=16))


@pytest.fixture(scope="module")
def flags(decoder, tmp_path_factory):
    return generating.export(decoder.model, ROOM, tmp_path_factory.mktemp("generation"))


@pytest.fixture(scope="module")
def program(decoder, flags, tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "model.mopt"
    compile_model(decoder.onnx, path, "--target=cpu", *flags)
    return path


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": [5]},
        {"eos_token_id": list(range(4, 24)), "pad_token_id": 0},
    ],
    ids=["sampled", "penalties", "ends"],
)
def test_it_follows_the_models_generation_config(settings, decoder, program):
    model = copy.deepcopy(decoder.model)
    model.generation_config.update(max_new_tokens=12, **settings)
    with opened(program) as ranks:
        assert torch.equal(*generate_both(ranks, model, make_prompts(LENGTHS)))


def test_a_prompt_may_be_padded_on_the_right(decoder, program, warned):
    prompts = make_prompts(LENGTHS, is_source=True)
    with opened(program) as ranks:
        generating.generate(ranks, decoder.model, **prompts, max_new_tokens=2)
    assert "padding" not in warned.text


def test_more_rows_and_beams_than_the_cache_holds_take_turns(decoder, program):
    settings = {"max_new_tokens": 6, "eos_token_id": list(range(4, 44)), "pad_token_id": 1}
    prompts = make_prompts([5, 9, 2, 7, 8, 3])
    with opened(program) as ranks:
        for beams in (1, 5):
            pair = generate_both(ranks, decoder.model, prompts, num_beams=beams, **settings)
            assert torch.equal(*pair)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_new_tokens": 14}, "a row of 150 tokens and 14 new ones does not fit the 162"),
        ({"penalty_alpha": 0.6, "top_k": 4}, "has no contrastive search"),
        ({"guidance_scale": 2.0}, "has no guidance_scale"),
        ({"pixel_values": torch.ones(4, 3)}, "has no pixel_values"),
        ({"input_ids": torch.full((4, 150), 97)}, "the token 97, and the model has 97"),
        ({"attention_mask": torch.zeros(4, 150)}, "hides all of its tokens"),
        ({"attention_mask": torch.ones(4, 9)}, r"attention_mask has shape \[4, 9\]"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(settings, message, decoder, program):
    given = make_prompts(LENGTHS) | {"max_new_tokens": 2} | settings
    with opened(program) as ranks, pytest.raises(memopt.MemoptError, match=message):
        generating.generate(ranks, decoder.model, **given)


def test_the_compiler_refuses_another_model(classifier, decoder, flags, tmp_path):
    line = ("-o", tmp_path / "model.mopt", "--target=cpu")
    assert "has no such tensor" in call("compile", classifier.onnx, *line, *flags, status=1)
    wrong = f"--generate={decoder.onnx}"
    assert "one row of tokens" in call("compile", decoder.onnx, *line, wrong, status=1)


@pytest.mark.parametrize(
    "options",
    [("--row-lengths=9,24",), ("--gpus=2", "--sharding=parameters")],
    ids=["packed", "sharded"],
)
def test_it_joins_any_plan(options, decoder, flags, tmp_path):
    compile_model(decoder.onnx, tmp_path / "model.mopt", "--target=cpu", *flags, *options)
    with opened(tmp_path / "model.mopt", gpus=2 if "--gpus=2" in options else 1) as ranks:
        assert_same_logits(ranks, decoder.model, make_prompts(LENGTHS), 4)


def test_it_joins_buckets_and_weights_on_the_host(device, tmp_path):
    model = tiny_llama(hidden_size=256, intermediate_size=2048, vocab_size=4096)
    memopt.export(model, padded_rows(2, 16), onnx := tmp_path / "model.onnx", varying=ROW_NAMES)
    target = ["--target=h100"] * (name_device(device) == "cpu")
    plan = ("--dim=length=8,16", "--lora-rank=4", "--budget=min", "--precision=fp32", *target)
    flags = generating.export(model, memopt.Generation(9, 4, rows=2), tmp_path)
    assert compile_model(onnx, tmp_path / "model.mopt", *plan, *flags)["host_frozen_bytes"] > 2**23
    with opened(tmp_path / "model.mopt", name_device(device)) as ranks:
        assert_same_logits(ranks, model, make_prompts([9]), 4)


def test_fewer_rows_generate_at_once_where_the_budget_has_no_room(decoder, flags, tmp_path):
    def plan(budget):
        line = ("--target=cpu", flags[0], "--generate-rows=64", f"--budget={budget}")
        return compile_model(decoder.onnx, tmp_path / "model.mopt", *line)

    assert "generation runs 64 rows" in json.dumps(plan("1GiB")["notes"])
    least = plan("min")["peak_bytes"]
    report = plan(least)
    assert report["peak_bytes"] <= least and "runs 64 rows" not in json.dumps(report["notes"])
    with opened(tmp_path / "model.mopt") as ranks:
        pair = generate_both(ranks, decoder.model, make_prompts(LENGTHS), max_new_tokens=4)
    assert torch.equal(*pair)


@pytest.mark.parametrize(
    ("encoding", "rows", "precision", "error"),
    [("nf4", 4, "bf16", 0.04), ("int8", 20, "fp16", 0.01)],
)
def test_products_read_quantized_weights(encoding, rows, precision, error, device, tmp_path):
    """The reference has the decoded weights, so only the rounding to 16 bits differs."""
    model = tiny_llama(
        hidden_size=160, intermediate_size=1184, attention_bias=True, num_hidden_layers=1
    )
    model = wrap(model, tmp_path, r=8, lora_alpha=80, target_modules=["o_proj", "up_proj"])
    graph = export_alone(model, ROOM, tmp_path)
    target = ["--target=h100"] * (name_device(device) == "cpu")
    compile_alone(graph, rows, f"--quantize={encoding}", f"--precision={precision}", *target)
    assert b"encoded_matmul" in (tmp_path / "model.mopt").read_bytes()
    for name, weight in model.named_parameters():
        if name.endswith(("proj.weight", "base_layer.weight")):
            weight.data = round_trip(weight.data, encoding).float()
    prompts = make_prompts(LENGTHS * (rows // 4))
    settings = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    with opened(tmp_path / "model.mopt", name_device(device)) as ranks:
        ours, theirs = (x.logits[0] for x in generate_both(ranks, model, prompts, **settings))
    assert (ours - theirs).norm() < error * theirs.norm()


def assert_generates_as_trained(model, batch, prompts, room, device, **options):
    """Generating between two steps spoils neither, though they share their memory."""
    options |= {"device": name_device(device), "precision": "fp32"}
    with memopt.compile(model, batch, generation=room, **options) as step:
        assert "decode" in step.ranks.call(Session.describe)[0]["entries"]
        before = step.generate(**prompts, max_new_tokens=8)
        step.train(batch, lr=0.03)
        loss = step.evaluate(batch)
        after = step.generate(**prompts, max_new_tokens=8)
        assert step.evaluate(batch) == pytest.approx(loss, rel=1e-6)
        model.load_state_dict(step.state_dict(), strict=False)
    assert torch.equal(after, model.eval().generate(**prompts, max_new_tokens=8, use_cache=False))
    assert not torch.equal(before, after)


def test_a_step_generates_with_its_adapters_as_they_are_now(device, tmp_path):
    model = wrap(tiny_llama(pad_token_id=0), tmp_path, r=4, target_modules="all-linear")
    room = memopt.Generation(9, 8)
    assert_generates_as_trained(model, padded_rows(2, 16), make_prompts([9, 4]), room, device)


def test_a_sparse_encoder_generates_in_the_smallest_budget(device):
    torch.manual_seed(0)
    model = unsettle(join_bigbirds(bigbird_config))
    model.generation_config.update(decoder_start_token_id=1, pad_token_id=0)
    batch, prompts = with_targets(padded_rows(1, 128), 8), make_prompts([128, 70], is_source=True)
    room = memopt.Generation(128, 8)
    assert_generates_as_trained(model, batch, prompts, room, device, budget="min")
