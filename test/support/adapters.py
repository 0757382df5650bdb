"""PEFT and bitsandbytes as references."""

import copy
import json
import re
import subprocess
import sys

import bitsandbytes.functional as bnb
import peft
import torch
from safetensors.torch import load_file

from models import assert_gradients_agree, torch_gradients
from tools import DATA, GRADIENT_RATE, Run, recover_gradients, write_rows

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def wrap(model, folder, random_up=True, **config):
    """A PEFT model of a copy, whose adapter is saved. B at zero would leave A untested."""
    torch.manual_seed(1)
    wrapped = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**config))
    for name, parameter in wrapped.named_parameters():
        if random_up and "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    return wrapped


def peft_gradients(wrapped, batch):
    """Under the names that a saved adapter has."""
    loss, gradients = torch_gradients(wrapped, batch)
    return loss, {
        re.sub(r"\.modules_to_save|(?<=magnitude_vector).*|\.default", "", name): gradient
        for name, gradient in gradients.items()
        if gradient is not None
    }


def adapter_gradients(program, data, start, out, *options):
    """The first batch's loss and gradients, from a program compiled with GRADIENT_PLAN."""
    step = ("--steps=1", "--no-shuffle", f"--lr={GRADIENT_RATE}", "--adapter", start)
    run = Run(program, data, out, *step, *options)
    before = load_file(start / "adapter_model.safetensors")
    return run.losses[0], recover_gradients(before, run.adapter)


def assert_agrees_with_peft(wrapped, batch, program, start, *options):
    data = write_rows(batch, start.parent / "batch")
    loss, ours = adapter_gradients(program, data, start, start.parent / "gradients", *options)
    expected_loss, theirs = peft_gradients(wrapped, batch)
    assert abs(loss - expected_loss) <= 1e-5 * max(1, expected_loss), (loss, expected_loss)
    assert_gradients_agree(ours, theirs)


_RELOAD = """
import json, sys, peft, torch, transformers
from safetensors.torch import load_file, save_file
kind, base, adapter, data, out = sys.argv[1:]
torch.manual_seed(12345)
model = getattr(transformers, kind).from_pretrained(base, dtype=torch.float32)
model = peft.PeftModel.from_pretrained(model, adapter).eval()
with torch.no_grad():
    save_file({"logits": model(**load_file(data)).logits.contiguous()}, out)
"""


def logits_in_new_process(kind, base, adapter, data):
    out = adapter.parent / "reloaded.safetensors"
    arguments = (kind.__name__, base, adapter, data, out)
    subprocess.run([sys.executable, "-c", _RELOAD, *map(str, arguments)], check=True)
    return load_file(out)["logits"]


def round_trip(weight, encoding, double_quant=True):
    """What bitsandbytes decodes after it has quantized a weight."""
    if encoding == "int8":
        codes, scales, _ = bnb.int8_vectorwise_quant(weight.half())
        return bnb.int8_vectorwise_dequant(codes, scales)
    # As one row, since its CPU kernel misplaces the scales of blocks that span rows.
    codes, state = bnb.quantize_4bit(
        weight.reshape(1, -1), blocksize=64, quant_type="nf4", compress_statistics=double_quant
    )
    return bnb.dequantize_4bit(codes, state).reshape(weight.shape)


def read_spider(tokenizer, count, length):
    """Rows that fit, padded on the right, with labels on the query alone."""
    rows = []
    for line in (DATA / "spider/dev.jsonl").read_text().splitlines():
        example = json.loads(line)
        prompt = tokenizer.encode(f"{example['schema']}\n{example['question']}\n")
        answer = [*tokenizer.encode(example["query"]), tokenizer.eos_token_id]
        padding = length - len(prompt) - len(answer)
        if padding >= 0 and len(rows) < count:
            ids = prompt + answer + [tokenizer.eos_token_id] * padding
            rows.append((ids, [-100] * len(prompt) + answer + [-100] * padding))
    assert len(rows) == count
    ids, labels = zip(*rows, strict=True)
    return {"input_ids": torch.tensor(ids), "labels": torch.tensor(labels)}
