"""`memopt finetune`, `plan` and `merge` on checkpoints as they ship."""

import json
import re
import shutil

import memopt
import peft
import pytest
import torch
import transformers
from memopt.models import encodings
from memopt.models.checkpoints import Checkpoint
from memopt.training import folders
from safetensors.torch import load_file, save_file
from shipping import METHODS, ship

from bases import CHAT, QUICK, WORDS, change_config, save_base, write_jsonl
from tools import call

pytestmark = pytest.mark.usefixtures("cache")

DECODER = transformers.AutoModelForCausalLM
SIZES = {
    **{"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 49152},
}
CONFIGS = {
    "dense": transformers.LlamaConfig(**SIZES),
    "apart": transformers.Qwen3MoeConfig(
        num_experts=3, num_experts_per_tok=2, moe_intermediate_size=128, **SIZES
    ),
    "whole": transformers.GptOssConfig(num_local_experts=3, num_experts_per_tok=2, **SIZES),
}
TEXT = " ".join(WORDS)


def is_encoded(name):
    """As many checkpoints do, these leave a layer alone."""
    return bool(re.search(r"(?<!k)_proj(\.weight)?$", name))


def make_bases(tmp_path, kind, method):
    """A checkpoint in an encoding, and one with the values that it stands for."""
    plain = save_base(tmp_path / "plain", DECODER, CONFIGS[kind], CHAT)
    base = shutil.copytree(plain, tmp_path / "base")
    if method:
        chosen = is_encoded if kind != "whole" else lambda name: name.endswith("_proj")
        skipped = ["k_proj"] if kind != "whole" else ["model.layers.*.self_attn"]
        ship(plain, base, method, chosen, modules_to_not_convert=skipped)
    return base, plain


@pytest.fixture
def texts(tmp_path):
    return write_jsonl(tmp_path / "texts.jsonl", text=[TEXT] * 4)


def measure_loss(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    tokens = torch.tensor([[*tokenizer(TEXT).input_ids, tokenizer.eos_token_id]])
    return model(input_ids=tokens, labels=tokens).loss.item()


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("dense", "awq"),
        *(("apart", method) for method in (None, "fp8", "gptq", "bitsandbytes")),
        ("whole", "mxfp4"),
    ],
)
def test_adapters_train_on_the_base_as_it_is(kind, method, texts, device, cache, tmp_path, capfd):
    base, plain = make_bases(tmp_path, kind, method)
    options = QUICK | {
        "lora_rank": 2,
        "lr": 1e-2,
        "epochs": 2,
        "report": str(tmp_path / "plan.json"),
    }
    run = tmp_path / "run"
    result = memopt.finetune(base, texts, run, texts, device=device.split("=")[1], **options)
    log = capfd.readouterr().err
    assert "warning" not in log
    savings = json.loads((tmp_path / "plan.json").read_text())["savings"]
    assert ("quantization" in savings) == bool(method)
    assert not list((cache / "maps").rglob("*.safetensors"))
    adapted = peft.PeftModel.from_pretrained(DECODER.from_pretrained(plain), run)
    assert measure_loss(adapted) == pytest.approx(result.eval_loss, abs=1e-4)

    memopt.merge(run, tmp_path / "merged")
    names = [load_file(each / "model.safetensors").keys() for each in (tmp_path / "merged", plain)]
    assert names[0] == names[1]
    merged = DECODER.from_pretrained(tmp_path / "merged").state_dict()
    expected = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(merged, expected, rtol=1e-6, atol=1e-7)
    # The runtime also reads the folder without a map.
    flags = ("--weights", base, "--adapter", run, "--merge", "--out", tmp_path / "direct")
    call("run", run / folders.PROGRAM, *flags)
    torch.testing.assert_close(load_file(tmp_path / "direct/model.safetensors"), merged)


def test_full_tuning_starts_from_the_decoded_weights(texts, tmp_path):
    base, plain = make_bases(tmp_path, "dense", "gptq")
    memopt.finetune(base, texts, tmp_path / "run", freeze=["*mlp*"], **QUICK | {"lr": 0.0})
    found, expected = (DECODER.from_pretrained(each) for each in (tmp_path / "run", plain))
    assert not hasattr(found.config, "quantization_config")
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_the_config_alone_tells_the_encodings(method, tmp_path):
    base, _ = make_bases(tmp_path, "whole" if method == "mxfp4" else "apart", method)
    config = transformers.AutoConfig.from_pretrained(base)
    described = vars(config).pop("quantization_config")
    with torch.device("meta"):
        model = DECODER.from_config(config)
    stored = Checkpoint(base, model, described).find_encodings()
    assert len(stored) == (2 if method == "mxfp4" else 5)
    assert encodings.guess(model, described, config.dtype) == stored


def test_a_plan_needs_no_weights(tmp_path):
    base, _ = make_bases(tmp_path, "dense", "awq")
    (base / "model.safetensors").unlink()
    report = memopt.plan(base, lora_rank=2, target="cpu", max_length=8, batch_size=1)
    # Of four bytes a weight, half a byte stays, and three bytes for each 32.
    assert report["savings"]["quantization"] == (5 * 64 * 64 + 32 * 64) * (3.5 - 3 / 32)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quant_method": "hqq"}, "quantized with hqq, and memopt reads"),
        ({"quant_method": "gptq", "bits": 3}, "gptq to 3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "gptq in the format marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "awq in the format gemv"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "format nvfp4"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        ({"quant_method": "compressed-tensors", "config_groups": [1]}, "quantization_config of"),
    ],
)
def test_other_encodings_are_refused_by_name(fields, message, tmp_path):
    CONFIGS["dense"].save_pretrained(tmp_path)
    change_config(tmp_path, quantization_config=fields)
    with pytest.raises(memopt.MemoptError, match=message):
        memopt.plan(tmp_path, lora_rank=2, target="cpu")


def test_an_activation_that_awq_has_scaled_is_refused(texts, tmp_path):
    base, _ = make_bases(tmp_path, "dense", "awq")
    scales = {"model.layers.0.mlp.act_fn.scales": torch.ones(64)}
    save_file(load_file(base / "model.safetensors") | scales, base / "model.safetensors")
    with pytest.raises(memopt.MemoptError, match=r"scaled an activation by '.*act_fn\.scales'"):
        memopt.finetune(base, texts, tmp_path / "run", lora_rank=2, **QUICK)


def test_experts_that_transformers_cannot_place_are_refused(texts, tmp_path):
    """Unsloth makes a layer of each expert of gpt-oss, for bitsandbytes."""
    base, _ = make_bases(tmp_path, "whole", None)
    weights, name = load_file(base / "model.safetensors"), "model.layers.0.mlp.experts.down_proj"
    layers = {f"{name}s.{i}.weight": x.T.contiguous() for i, x in enumerate(weights.pop(name))}
    save_file(weights | layers, base / "model.safetensors")
    change_config(base, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    with pytest.raises(
        memopt.MemoptError, match=r"no place for '.*experts\.down_projs\.0\.weight'"
    ):
        memopt.finetune(base, texts, tmp_path / "run", lora_rank=2, **QUICK)
