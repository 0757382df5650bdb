"""Models of transformers that need more than their forward arithmetic, or more than 16 bits."""

import memopt
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers.models.ibert.quant_modules import QuantAct

from agreeing import Agreement, Case, make_rows
from models import (
    check_bf16_error,
    check_gradients,
    padded_rows,
    tiny_llama,
    torch_gradients,
    train_in_pytorch,
    unsettle,
)
from tools import HAS_GPU, Run, compile_model, write_rows

TEXT = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT |= {"intermediate_size": 48, "pad_token_id": 0}
# What the config of microsoft/deberta-v3-base has beyond its sizes.
DEBERTA_V3 = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "position_biased_input": False,
    "position_buckets": 256,
    "type_vocab_size": 0,
    "num_labels": 5,
}


def build(head, config):
    torch.manual_seed(0)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    return unsettle(head.from_config(config)).train()


def export(model, batch, folder, **options):
    memopt.export(model, batch, folder / "model.onnx", **options)
    return folder / "model.onnx"


def choose_target(device):
    return ["--target=cpu"] * (device == "--device=cpu")


def check_deberta(sizes, length, folder, device):
    config = transformers.DebertaV2Config(**DEBERTA_V3 | sizes)
    model = build(transformers.AutoModelForSequenceClassification, config)
    batches = [padded_rows(4, length, classes=5, seed=seed) for seed in range(3)]
    onnx = export(model, batches[0], folder)
    check_bf16_error(model, batches, onnx, folder, device)
    expected = torch_gradients(model, batches[0])[0]
    for precision in ("bf16", "fp16"):
        program = folder / f"{precision}.mopt"
        compile_model(onnx, program, f"--precision={precision}", *choose_target(device))
        data = write_rows(batches[0], folder / "rows")
        run = Run(program, data, folder / precision, "--steps=8", device)
        print(precision, expected, run.losses, [step.get("skipped") for step in run.metrics])
        assert run.losses[0] == pytest.approx(expected, rel=1e-2)
        assert run.losses[-1] < run.losses[0]


def test_deberta_trains_on_padded_rows_in_16_bits(device, tmp_path):
    check_deberta(TEXT | {"pooler_hidden_size": 32, "position_buckets": 8}, 24, tmp_path, device)


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
def test_deberta_at_its_real_size(tmp_path):
    sizes = {"vocab_size": 128100, "num_hidden_layers": 12, "num_attention_heads": 12}
    sizes |= {"hidden_size": 768, "pooler_hidden_size": 768, "intermediate_size": 3072}
    check_deberta(sizes, 256, tmp_path, "--device=cuda")


def test_flan_t5_follows_fp32_in_fp16(tmp_path):
    name, steps = "google/flan-t5-small", 6
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dropout_rate=0.0).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = dict(
        tokenizer(
            ["Translate to German: My card has not arrived yet.", "Name a colour."],
            text_target=["Meine Karte ist noch nicht da.", "It is green."],
            padding=True,
            return_tensors="pt",
        )
    )
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    program, data = tmp_path / "model.mopt", write_rows(batch, tmp_path / "rows")
    options = ("--target=cpu", "--precision=fp16", "--optimizer=sgd")
    compile_model(export(model, batch, tmp_path), program, *options)
    recipe = (f"--steps={steps}", "--lr=0.02", "--schedule=constant")
    run = Run(program, data, tmp_path / "run", *recipe)
    # While the loss scale falls to what the gradients allow, steps are skipped, as by GradScaler.
    taken = [step["loss"] for step in run.metrics if not step.get("skipped")]
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    expected = train_in_pytorch(model, [batch] * len(taken), optimizer)
    print(run.losses, expected)
    assert len(taken) >= steps // 2
    assert taken == pytest.approx(expected, rel=1e-2)


def test_wide_layers_stay_wide_with_adapters_and_quantization(device, tmp_path):
    sizes = {"vocab_size": 97, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1}
    config = transformers.T5Config(num_heads=2, decoder_start_token_id=0, **sizes)
    model, batch = build(transformers.AutoModelForSeq2SeqLM, config), padded_rows(4, 12)
    with torch.no_grad():
        model.encoder.block[0].layer[1].DenseReluDense.wo.weight *= 1e5
    onnx, data = export(model, batch, tmp_path), write_rows(batch, tmp_path / "rows")
    expected = model(**batch).loss.item()
    for name, options in {"lora": [], "int8": ["--quantize=int8"]}.items():
        program = tmp_path / f"{name}.mopt"
        options += ["--precision=fp16", "--lora-rank=4", *choose_target(device)]
        compile_model(onnx, program, *options)
        run = Run(program, data, tmp_path / name, "--steps=12", device)
        assert run.losses[0] == pytest.approx(expected, rel=1e-2)
        assert run.losses[-1] < run.losses[0]


ROPES = {
    "longrope": {
        "short_factor": [1.0 + index / 8 for index in range(8)],
        "long_factor": [2.0 + index for index in range(8)],
        "original_max_position_embeddings": 16,
        "factor": 4.0,
    },
    "dynamic": {"factor": 4.0},
}


@pytest.mark.parametrize("kind", ROPES)
def test_rope_that_depends_on_length(kind, tmp_path):
    def make():
        rope = {"rope_type": kind, "rope_theta": 100.0, **ROPES[kind]}
        most = 16 if kind == "dynamic" else 64
        return tiny_llama(num_hidden_layers=1, max_position_embeddings=most, rope_parameters=rope)

    rows = padded_rows(4, 24)
    onnx = export(make(), rows, tmp_path, varying=list(rows))
    for length in (12, 16, 17, 24):
        batch = {name: column[:, :length].contiguous() for name, column in rows.items()}
        (folder := tmp_path / str(length)).mkdir()
        check_gradients(make(), batch, onnx, folder, "--device=cpu", f"--dim=length={length}")


def take_first_of_equals(scores, count, dim, **_):
    """PyTorch leaves open which of equal values topk takes, and ONNX takes the first."""
    order = scores.sort(dim=dim, descending=True, stable=True)
    return torch.return_types.topk([each.narrow(dim, 0, count) for each in order])


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        # Its mask is a trained bias, of which each query keeps the largest. Equal tokens tie.
        ("doge", {"num_key_value_heads": 2, "keep_window_size": 8}),
        # Its first cycles run under no_grad.
        ("hrm_text", {"head_dim": 16, "L_cycles": 2, "L_bp_cycles": [1]}),
        # Its attention has a backward of its own, which is not the derivative.
        ("yoso", {"initializer_range": 0.2}),
    ],
)
def test_gradients_are_the_models_own(kind, fields, device, tmp_path, monkeypatch):
    config = transformers.AutoConfig.for_model(kind, **TEXT | fields)
    if kind == "yoso":
        head, batch = transformers.AutoModelForSequenceClassification, padded_rows(4, 24, classes=2)
    else:
        head, batch = transformers.AutoModelForCausalLM, padded_rows(4, 24)
    model = build(head, config)
    onnx = export(model, batch, tmp_path)
    monkeypatch.setattr(torch, "topk", take_first_of_equals)
    check_gradients(model, batch, onnx, tmp_path, device)


def test_doge_is_causal_without_padding(tmp_path):
    """transformers then omits the mask for SDPA, and so lets this model see later tokens."""
    config = transformers.DogeConfig(num_key_value_heads=2, **TEXT)
    model = build(transformers.AutoModelForCausalLM, config)
    batch = padded_rows(4, 24) | {"attention_mask": torch.ones(4, 24, dtype=torch.long)}
    onnx = export(model, batch, tmp_path)
    model.set_attn_implementation("eager")
    check_gradients(model, batch, onnx, tmp_path, "--device=cpu")


def test_a_branch_that_only_chooses_how_a_buffer_changes(tmp_path):
    """I-BERT sets a range at its first step, and then keeps a moving average."""

    def loss(m, x, labels):
        return m.b(m.tracker(m.a(x))[0]).square().mean()

    tracker = QuantAct(8)
    Agreement(Case(loss, tracker=tracker), tmp_path).check("--device=cpu")


def test_rwkv_is_evaluated_without_rescaling_its_weights(tmp_path):
    config = transformers.RwkvConfig(**TEXT | {"num_hidden_layers": 2, "rescale_every": 1})
    model, batch = build(transformers.AutoModelForCausalLM, config), padded_rows(4, 3)
    check_gradients(model, batch, export(model, batch, tmp_path), tmp_path, "--device=cpu")


def test_a_saved_table_of_integers_comes_with_the_weights(tmp_path):
    """As DeepSeek-V4's choice of experts for each token, which its config cannot give."""

    class Routed(Case):
        def _init_weights(self, module):
            self.table.zero_()

    def make():
        table = torch.tensor([3, 1, 4, 1, 5, 2])
        return Routed(lambda m, x, y: cross_entropy(m.b(m.a(x)), m.table[y]), table=table)

    model, batch = make(), make_rows(4)
    with torch.device("meta"):
        empty = make()
    compile_model(export(empty, batch, tmp_path), program := tmp_path / "a.mopt", "--target=cpu")
    weights = f"--weights={write_rows(model.state_dict(), tmp_path / 'weights')}"
    run = Run(program, write_rows(batch, tmp_path / "rows"), tmp_path / "run", weights, "--steps=1")
    assert run.losses == pytest.approx([model(**batch).item()])
    assert torch.equal(run.weights["table"], model.table)
