"""Quickly writes a workload's model as the Hub would have it, with random bf16 weights."""

import fcntl
import json
import string
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import tokenizers
import torch
import transformers
from memopt import cache

SHARDS = 8
# All matrices repeat this many values. It is a prime, so no two rows of one are equal.
PERIOD = 4_194_319


def _view_bytes(tensor):
    return memoryview(tensor.detach().bfloat16().view(torch.uint8).numpy())


def _initialize_vectors(model):
    """Their values depend on the model: Gemma adds 1 to a norm's weight."""
    for module in model.modules():
        if {each.dim() for each in module.parameters(recurse=False)} == {1}:
            model._init_weights(module.to_empty(device="cpu"))


def _describe_shard(tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, tensor in tensors.items():
        start, end = end, end + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_shard(noise, path, tensors):
    with path.open("wb") as file:
        file.write(_describe_shard(tensors))
        for name, tensor in tensors.items():
            if not tensor.is_meta:
                file.write(_view_bytes(tensor))
                continue
            # Each matrix starts elsewhere, so that layers differ.
            start, left = 2 * (zlib.crc32(name.encode()) % PERIOD), 2 * tensor.numel()
            while left:
                left -= file.write(noise[start : start + left])
                start = 0


def _write_weights(model, folder):
    _initialize_vectors(model)
    names = [f"model-{index + 1:05}-of-{SHARDS:05}.safetensors" for index in range(SHARDS)]
    shards, sizes = {name: {} for name in names}, dict.fromkeys(names, 0)
    for name, tensor in sorted(model.named_parameters(), key=lambda each: -each[1].numel()):
        lightest = min(sizes, key=sizes.get)
        shards[lightest][name] = tensor
        sizes[lightest] += 2 * tensor.numel()
    noise = _view_bytes(0.02 * torch.randn(PERIOD, generator=torch.Generator().manual_seed(0)))
    with ThreadPoolExecutor(SHARDS) as threads:
        paths = [folder / name for name in shards]
        list(threads.map(partial(_write_shard, noise), paths, shards.values()))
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
    config, load = model.config.to_json_string(), transformers.AutoTokenizer.from_pretrained

    def assemble(folder):
        (load(tokenizer) if tokenizer else _make_tokenizer()).save_pretrained(folder)
        model.config.save_pretrained(folder)
        for file in cache.fill("bench/weights", config, partial(_write_weights, model)).iterdir():
            (folder / file.name).hardlink_to(file)

    lock = cache.find_root() / "bench/weights" / f"{zlib.crc32(config.encode()):08x}.lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    # Processes that start together would each write the same gigabytes.
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        return cache.fill("bench/models", (config, tokenizer), assemble)
