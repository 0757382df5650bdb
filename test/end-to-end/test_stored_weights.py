"""All that a checkpoint holds reaches training and the saved model, as transformers reads it."""

import memopt
import pytest
import torch
import transformers
from memopt.data import batching
from safetensors.torch import load_file, save_file

from bases import ENCODER, QUICK, WORDS, change_config, save_base, write_jsonl
from models import padded_rows, tiny_llama
from rows import prepare
from tools import Run, call, compile_model, write_rows

pytestmark = pytest.mark.usefixtures("cache")

HEAD = transformers.AutoModelForSeq2SeqLM
TOKENS = {"vocab_size": 30522, "pad_token_id": 0, "decoder_start_token_id": 0, "d_model": 32}
T5 = transformers.T5Config(d_kv=16, d_ff=48, num_layers=1, num_heads=2, **TOKENS)
SMALL = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()
}


def store(folder, name, *shape):
    weights = load_file(folder / "model.safetensors") | {name: 0.1 * torch.randn(shape)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def claim_an_own_head(folder):
    """As FLAN-T5's config does, which T5Config then overrules."""
    change_config(folder, tie_word_embeddings=False)


def assert_kept(base, tmp_path, **options):
    """A run that learns nothing has the base's loss, and leaves the base's logits."""
    options |= QUICK | {"lr": 0.0, "seed": 1}
    data = write_jsonl(tmp_path / "rows.jsonl", source=WORDS[:4], target=WORDS[4:8])
    result = memopt.finetune(base, data, tmp_path / "run", data, **options)
    out = result.out
    if "lora_rank" in options:
        memopt.merge(result.out, out := tmp_path / "merged")
    (rows,) = prepare(base, data, **options).sets
    batch = {name: column.long() for name, column in rows.items() if name != batching.LENGTH}
    expected, found = (HEAD.from_pretrained(folder).eval()(**batch) for folder in (base, out))
    assert result.eval_loss == pytest.approx(expected.loss.item(), abs=1e-4)
    assert torch.equal(found.logits, expected.logits)


@pytest.mark.parametrize(("is_stored", "is_claimed"), [(True, True), (True, False), (False, True)])
def test_a_head_is_tied_as_the_weights_have_it(is_stored, is_claimed, tmp_path):
    base = save_base(tmp_path / "base", HEAD, T5, ENCODER)
    if is_stored:
        store(base, "lm_head.weight", 30522, 32)
    if is_claimed:
        claim_an_own_head(base)
    assert_kept(base, tmp_path)
    assert ("lm_head.weight" in load_file(tmp_path / "run/model.safetensors")) == is_stored


def test_a_plan_counts_the_head_that_a_config_claims(tmp_path):
    T5.save_pretrained(tmp_path)
    tied = memopt.plan(tmp_path, target="h100", max_length=8)
    claim_an_own_head(tmp_path)
    untied = memopt.plan(tmp_path, target="h100", max_length=8)
    # AdamW has two moments in fp32.
    added = untied["breakdown"]["optimizer"] - tied["breakdown"]["optimizer"]
    assert added == pytest.approx(30522 * 32 * 8, abs=512)


# Marian's weights have to be converted, since they lack its positions.
@pytest.mark.parametrize(
    ("family", "options"), [("bart", {}), ("bart", {"lora_rank": 4}), ("marian", {})]
)
def test_a_stored_buffer_is_used_and_saved(family, options, tmp_path):
    config = transformers.AutoConfig.for_model(family, **TOKENS, **SMALL)
    base = save_base(tmp_path / "base", HEAD, config, ENCODER)
    store(base, "final_logits_bias", 1, 30522)
    assert_kept(base, tmp_path, **options)


class Scaled(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("scale", torch.tensor(1.0))
        self.register_buffer("derived", torch.tensor([1.0, 2.0]), persistent=False)

    def forward(self, points):
        return super().forward(points) * self.scale + self.derived


def test_a_stored_scalar_is_not_folded(tmp_path):
    model, rows = Scaled(), {"points": torch.randn(4, 3), "labels": torch.tensor([0, 1, 1, 0])}
    memopt.export(model, {"points": rows["points"]}, tmp_path / "model.onnx")
    program = tmp_path / "model.mopt"
    compile_model(tmp_path / "model.onnx", program, "--target=cpu", "--loss=cross-entropy")
    model.scale.fill_(3)
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    options = ("--weights", tmp_path / "weights.safetensors", "--lr=0", "--steps=1")
    run = Run(program, write_rows(rows, tmp_path / "rows"), tmp_path / "run", *options)
    loss = torch.nn.functional.cross_entropy(model(rows["points"]), rows["labels"])
    assert run.losses == pytest.approx([loss.item()], abs=1e-5)
    torch.testing.assert_close(run.weights, dict(model.state_dict()), rtol=0, atol=0)


def test_two_tensors_do_not_become_one_tied_weight(tmp_path):
    model, batch = tiny_llama(tie_word_embeddings=True), padded_rows(4, 24)
    memopt.export(model, batch, tmp_path / "model.onnx")
    program, path = tmp_path / "model.mopt", tmp_path / "weights.safetensors"
    compile_model(tmp_path / "model.onnx", program, "--target=cpu")
    flags = ("--data", write_rows(batch, tmp_path / "rows"), "--weights", path, "--steps=1")
    weights = {name: each.clone() for name, each in model.state_dict().items()}
    for dtype in (torch.float32, torch.bfloat16):
        head = weights["lm_head.weight"].to(dtype, copy=True)
        save_file(weights | {"lm_head.weight": head}, path)
        call("run", program, *flags, "--out", tmp_path / str(dtype))
        head[-1, -1] += 1
        save_file(weights | {"lm_head.weight": head}, path)
        message = call("run", program, *flags, "--out", tmp_path / "refused", status=1)
        assert "'lm_head.weight' differ, and the model ties them" in message
