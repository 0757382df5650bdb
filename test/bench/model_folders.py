"""Quickly writes a workload's model as the Hub would have it, with random weights."""

import fcntl
import json
import math
import random
import string
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import experts
import tokenizers
import torch
import transformers
from memopt import cache

SHARDS = 8
# All matrices repeat this many values. It is a prime, so no two rows of one are equal.
PERIOD = 4_194_319
DEVIATION = 0.02
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        *("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")
    ],
}


@dataclass(frozen=True)
class _Stored:
    """A tensor whose bytes are `pattern` over and over."""

    dtype: str
    shape: tuple
    pattern: memoryview

    @property
    def width(self):
        return 2 if self.dtype == "BF16" else 1

    @property
    def size(self):
        return self.width * math.prod(self.shape)


def _view_bytes(tensor):
    return memoryview(tensor.detach().bfloat16().view(torch.uint8).numpy())


def _draw_noise(deviation):
    return _view_bytes(deviation * torch.randn(PERIOD, generator=torch.Generator().manual_seed(0)))


def _initialize_vectors(model):
    """Their values depend on the model: Gemma adds 1 to a norm's weight."""
    for module in model.modules():
        if {each.dim() for each in module.parameters(recurse=False)} == {1}:
            model._init_weights(module.to_empty(device="cpu", recurse=False))


def _pack_experts(model, tensors):
    codes = memoryview(random.Random(0).randbytes(PERIOD))
    scales = memoryview(bytes([experts.MXFP4_SCALE]) * PERIOD)
    for name in experts.find_stacks(model):
        shape = experts.shape_mxfp4(tensors.pop(name))
        tensors[f"{name}_blocks"] = _Stored("U8", shape, codes)
        tensors[f"{name}_scales"] = _Stored("U8", shape[:-1], scales)


def _describe_shard(tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, each in tensors.items():
        start, end = end, end + each.size
        header[name] = {"dtype": each.dtype, "shape": [*each.shape], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_shard(path, tensors):
    with path.open("wb") as file:
        file.write(_describe_shard(tensors))
        for name, each in tensors.items():
            # Each matrix starts elsewhere, so that layers differ.
            start = each.width * zlib.crc32(name.encode()) % len(each.pattern)
            left = each.size
            while left:
                left -= file.write(each.pattern[start : start + left])
                start = 0


def _write_weights(workload, model, folder):
    _initialize_vectors(model)
    noise = _draw_noise(DEVIATION)
    tensors = {
        name: _Stored("BF16", weight.shape, noise if weight.is_meta else _view_bytes(weight))
        for name, weight in model.named_parameters()
    }
    if workload.spreads_tokens:
        name, noise = (
            experts.name_embedding(model),
            _draw_noise(DEVIATION * experts.EMBEDDING_SCALE),
        )
        tensors[name] = replace(tensors[name], pattern=noise)
    if workload.ships_mxfp4:
        _pack_experts(model, tensors)
    names = [f"model-{index + 1:05}-of-{SHARDS:05}.safetensors" for index in range(SHARDS)]
    shards, sizes = {name: {} for name in names}, dict.fromkeys(names, 0)
    for name, tensor in sorted(tensors.items(), key=lambda each: -each[1].size):
        lightest = min(sizes, key=sizes.get)
        shards[lightest][name] = tensor
        sizes[lightest] += tensor.size
    with ThreadPoolExecutor(SHARDS) as threads:
        list(threads.map(_write_shard, [folder / name for name in shards], shards.values()))
    places = {name: shard for shard, tensors in shards.items() for name in tensors}
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _make_tokenizer():
    """For rows that are already tokens. Unsloth would grow an embedding to fit a larger one."""
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    vocabulary = {text: id_ for id_, text in enumerate([*special.values(), *string.printable])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def make_model_folder(workload, tokenizer=None):
    """It stays in the cache. Workloads with equal configs share the files of the weights."""
    with torch.device("meta"):
        model = workload.make_model()
    model.config.architectures, model.config.dtype = [type(model).__name__], torch.bfloat16
    if workload.ships_mxfp4:
        model.config.quantization_config = MXFP4
    config, load = model.config.to_json_string(), transformers.AutoTokenizer.from_pretrained

    def assemble(folder):
        (load(tokenizer) if tokenizer else _make_tokenizer()).save_pretrained(folder)
        model.config.save_pretrained(folder)
        write = partial(_write_weights, workload, model)
        for file in cache.fill("bench/weights", config, write).iterdir():
            (folder / file.name).hardlink_to(file)

    lock = cache.find_root() / "bench/weights" / f"{zlib.crc32(config.encode()):08x}.lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    # Processes that start together would each write the same gigabytes.
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        return cache.fill("bench/models", (config, tokenizer), assemble)
