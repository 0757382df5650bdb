"""Models with linear attention, Mamba or short causal convolutions train as in PyTorch."""

import re
from functools import cache

import memopt
import pytest
import torch
import transformers

from bases import CHAT, QUICK, make_texts, save_base, write_jsonl
from models import (
    assert_gradients_agree,
    check_bf16_error,
    check_gradients,
    padded_rows,
    take,
    torch_gradients,
    unsettle,
)
from tools import GRADIENT_PLAN, Run, call, compile_model, first_gradients, write_rows

LENGTH = 88
# Rows start and end inside chunks, and two are shorter than the convolution.
LENGTHS = [88, 2, 70, 1, 31]
SIZES = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 48}
MODELS = {
    "qwen3_5_text": HEADS
    | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 8},
    "kimi_linear": HEADS
    | {"layer_types": ["linear_attention"] * 2, "mlp_layer_types": ["dense"] * 2}
    | {"linear_num_heads": 2, "linear_head_dim": 16, "pad_token_id": 0, "use_cache": False},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 16, "chunk_size": 16},
    "mamba": {"state_size": 6},
}


def make_config(name, **changes):
    return transformers.AutoConfig.for_model(name, **SIZES | MODELS[name] | changes)


def make_model(name):
    torch.manual_seed(0)
    model = unsettle(transformers.AutoModelForCausalLM.from_config(make_config(name)))
    with torch.no_grad():
        for weight_name, weight in model.named_parameters():
            # A state that lasts for many tokens shows whatever leaks through it.
            if weight_name.endswith("A_log"):
                weight -= 4
    return model.train()


def make_rows():
    is_token = torch.arange(LENGTH) < torch.tensor(LENGTHS)[:, None]
    ids = padded_rows(len(LENGTHS), LENGTH)["input_ids"] * is_token
    labels = ids.masked_fill(~is_token, -100)
    return {"input_ids": ids, "attention_mask": is_token.long(), "labels": labels}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def export(name):
        model, path = make_model(name), tmp_path_factory.mktemp(name) / "model.onnx"
        memopt.export(model, make_rows(), path)
        return model, path

    return export


def compile_packed(onnx, folder, device, *options):
    target = ["--target=cpu"] * (device == "--device=cpu")
    report = compile_model(onnx, folder / "packed.mopt", "--row-lengths=2,31,88", *target, *options)
    assert not [note for note in report["notes"] if "slots" in note]
    return folder / "packed.mopt"


def write_with_lengths(rows, folder):
    return write_rows(rows | {"memopt.length": rows["attention_mask"].sum(1)}, folder / "rows")


def check_packed(model, onnx, rows, folder, device, *options):
    program = compile_packed(onnx, folder, device, "--precision=fp32", *GRADIENT_PLAN, *options)
    data, before = write_with_lengths(rows, folder), dict(model.state_dict())
    loss, ours = first_gradients(program, data, folder / "run", before, device, "--check")
    expected, theirs = torch_gradients(model, rows)
    assert loss == pytest.approx(expected, rel=1e-5)
    assert_gradients_agree(ours, theirs)


every_model = pytest.mark.parametrize("name", MODELS)
every_budget = pytest.mark.parametrize("budget", [[], ["--budget=min"]], ids=["roomy", "min"])


@every_budget
@every_model
def test_padded_rows_agree(name, budget, exported, device, tmp_path):
    """Their padding is on either side, or in holes."""
    model, onnx = exported(name)
    check_gradients(model, padded_rows(len(LENGTHS), LENGTH), onnx, tmp_path, device, *budget)


@every_budget
@every_model
def test_packed_rows_agree(name, budget, exported, device, tmp_path):
    check_packed(*exported(name), make_rows(), tmp_path, device, *budget)


def test_a_packed_batch_of_one_row_agrees(device, tmp_path):
    """The decays come from a comparison of activations, which then has no axis of rows."""
    model, rows = make_model("qwen3_5_text"), take(make_rows(), 2, 1)
    memopt.export(model, rows, tmp_path / "model.onnx")
    check_packed(model, tmp_path / "model.onnx", rows, tmp_path, device)


@every_model
def test_one_row_changes_no_other(name, exported, device, tmp_path):
    program = compile_packed(exported(name)[1], tmp_path, device, "--precision=bf16")

    def find_loss(changed):
        rows = make_rows()
        rows["labels"][:4] = -100
        rows["input_ids"][changed] //= 2
        data = write_with_lengths(rows, tmp_path)
        return Run(program, data, tmp_path / f"run{changed}", device, "--no-shuffle").losses

    assert find_loss([]) == find_loss([0, 1, 2, 3]) != find_loss([4])


@every_model
def test_bf16_error_is_near_that_of_autocast(name, exported, device, tmp_path):
    model, onnx = exported(name)
    batches = [padded_rows(len(LENGTHS), LENGTH, seed=seed) for seed in range(2)]
    check_bf16_error(model, batches, onnx, tmp_path, device)


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba"])
def test_memory_is_linear_in_length_and_the_graph_constant(name, tmp_path):
    ids = make_rows()["input_ids"][:1]
    batch = {"input_ids": ids, "labels": ids}
    memopt.export(make_model(name), batch, tmp_path / "model.onnx", varying=batch)

    def plan(length):
        options = (
            f"--dim=length={length}",
            "--target=h100",
            "--budget=64GiB",
            "-o",
            tmp_path / "plan.mlir",
        )
        call("opt", tmp_path / "model.onnx", *options)
        text = (tmp_path / "plan.mlir").read_text()
        scans = re.findall(r'launch "(?:linear_attention|selective_scan)', text)
        return int(re.search(r"memopt\.arena\w* = (\d+)", text)[1]), len(scans)

    (short, few), (long, many) = plan(2**14), plan(2**17)
    assert long <= 8.1 * short
    assert 0 < few == many


class ReadsLastState(torch.nn.Module):
    def __init__(self, model, field):
        super().__init__()
        self.model, self.field = model, field

    def forward(self, input_ids):
        result = self.model(input_ids, use_cache=True)
        return getattr(result, self.field).layers[0].recurrent_states[0].tanh().mean()


@pytest.mark.parametrize(
    ("name", "field"),
    [("qwen3_5_text", "past_key_values"), ("mamba2", "cache_params"), ("mamba", "cache_params")],
)
def test_a_loss_may_read_the_last_state(name, field, tmp_path):
    model, batch = ReadsLastState(make_model(name), field), {"input_ids": make_rows()["input_ids"]}
    memopt.export(model, batch, tmp_path / "model.onnx")
    check_gradients(model, batch, tmp_path / "model.onnx", tmp_path, "--device=cpu")


def test_a_function_that_the_user_replaced_is_traced_as_it_is(monkeypatch, tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(make_config("mamba", num_hidden_layers=1))
    monkeypatch.setattr(f"{type(model).__module__}.causal_conv1d_fn", lambda x, *_, **__: x.tanh())
    memopt.export(model, make_rows(), tmp_path / "model.onnx")
    graph = (tmp_path / "model.onnx").read_bytes()
    assert b"SelectiveScan" in graph and b"CausalConv" not in graph


def test_keys_too_wide_for_a_gpu_are_refused(tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(
        make_config("mamba2", state_size=272, num_hidden_layers=1)
    )
    memopt.export(model, make_rows(), tmp_path / "model.onnx")
    said = call(
        "opt",
        tmp_path / "model.onnx",
        "--target=h100",
        "--budget=64GiB",
        "-o",
        tmp_path / "out",
        status=1,
    )
    assert "keys of 272 features, and a GPU takes at most 256" in said


@pytest.mark.usefixtures("cache")
def test_finetune_packs_the_rows_and_peft_loads_the_adapter(tmp_path):
    config = make_config("qwen3_5_text", vocab_size=49152)
    base = save_base(tmp_path / "base", transformers.AutoModelForCausalLM, config, CHAT)
    texts = [text + " today" for text in make_texts(12)]
    data = write_jsonl(tmp_path / "rows.jsonl", text=texts)
    result = memopt.finetune(base, data, tmp_path / "run", data, lora_rank=4, **QUICK)
    assert b"memopt.spans" in (result.out / "model.mopt").read_bytes()

    model = transformers.AutoModelForCausalLM.from_pretrained(result.out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    rows = [[*tokenizer(text).input_ids, tokenizer.eos_token_id] for text in texts]
    total = sum(
        (len(row) - 1) * model(torch.tensor([row]), labels=torch.tensor([row])).loss.item()
        for row in rows
    )
    assert result.eval_loss == pytest.approx(total / sum(len(row) - 1 for row in rows), abs=1e-4)
