"""Safetensors files, indexes and adapters that are damaged, mismatched or too curious."""

import json
import struct

import pytest
import torch
from safetensors.torch import save

from tools import Run, call, compile_model

INDEX = "model.safetensors.index.json"


@pytest.fixture
def weights(perceptron):
    return {name: 2 * each.detach() for name, each in perceptron.model.named_parameters()}


def refusal(perceptron, path, tmp_path):
    line = (perceptron.program, "--data", perceptron.data, "--out", tmp_path / "run")
    return call("run", *line, "--weights", path, status=1)


def pack(header, size):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(text)) + text + bytes(size)


def tensor(shape, begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


DAMAGED = {
    "is not a safetensors file": b"",
    "looks like a pickle": b"PK\3\4" + bytes(60),
    "pointer of Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "the header needs -1 bytes": b"\xff" * 8 + b"{}",
    "parse error": pack('{"a": ', 0),
    "nests deeper than 64": pack('{"a":' + "[" * 200_000 + "]" * 200_000 + "}", 0),
    "unsupported type C64": pack({"a": tensor([1], 0, 8, "C64")}, 8),
    "[-1] is not a list of sizes": pack({"a": tensor([-1], 0, 4)}, 4),
    "[1e+300] is not a list of sizes": pack({"a": tensor([1e300], 0, 4)}, 4),
    "does not fit in 64 bits": pack({"a": tensor([2**40, 2**40], 0, 4)}, 4),
    "do not match its shape": pack({"a": tensor([2], 0, 4)}, 4),
    "'b' does not start where": pack({"a": tensor([2], 0, 8), "b": tensor([1], 4, 8)}, 8),
    "'a' needs 8 bytes": pack({"a": tensor([2], 0, 8)}, 7),
    "last 4 bytes belong to no tensor": pack({"a": tensor([1], 0, 4)}, 8),
    "has shape [2], and the model needs [3]": pack({"head.bias": tensor([2], 0, 8)}, 8),
    "has type I32": pack({"head.bias": tensor([3], 0, 12, "I32")}, 12),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_is_named_with_its_cause(cause, perceptron, tmp_path):
    (tmp_path / "bad.safetensors").write_bytes(DAMAGED[cause])
    message = refusal(perceptron, tmp_path / "bad.safetensors", tmp_path)
    assert "bad.safetensors" in message and cause in message


def write_index(path, weights, shard):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"weight_map": dict.fromkeys(weights, str(shard))}))


@pytest.mark.parametrize("shard", ["../outside", "a/../../outside", "ABSOLUTE", "link", "", "a\0b"])
def test_a_shard_cannot_be_outside_its_folder(shard, perceptron, weights, tmp_path):
    (tmp_path / "outside").write_bytes(save(weights))
    folder = tmp_path / "model"
    write_index(folder / INDEX, weights, tmp_path / "outside" if shard == "ABSOLUTE" else shard)
    (folder / "link").symlink_to("../outside")
    message = refusal(perceptron, folder, tmp_path)
    assert INDEX in message and "is outside its folder" in message


def test_the_links_of_a_hub_cache_are_followed(perceptron, weights, tmp_path):
    write_index(tmp_path / "blobs/1f", weights, "shard.safetensors")
    (tmp_path / "blobs/2e").write_bytes(save(weights))
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    (snapshot / INDEX).symlink_to("../../blobs/1f")
    (snapshot / "shard.safetensors").symlink_to("../../blobs/2e")
    run = Run(
        perceptron.program, perceptron.data, tmp_path / "run", "--weights", snapshot, "--lr=0"
    )
    assert torch.equal(run.weights["head.bias"], weights["head.bias"])


def test_an_index_must_match_its_shards(perceptron, weights, tmp_path):
    write_index(tmp_path / INDEX, weights, "shard")
    (tmp_path / "shard").write_bytes(save({"head.bias": weights["head.bias"]}))
    assert "which lacks it" in refusal(perceptron, tmp_path, tmp_path)
    (tmp_path / INDEX).write_text('{"weight_map": [1]}')
    assert "is not an index" in refusal(perceptron, tmp_path, tmp_path)
    # transformers too prefers the whole file to an index that was left behind.
    (tmp_path / "model.safetensors").write_bytes(save(weights))
    run = Run(
        perceptron.program, perceptron.data, tmp_path / "run", "--weights", tmp_path, "--lr=0"
    )
    assert torch.equal(run.weights["head.bias"], weights["head.bias"])


def test_a_folder_with_only_a_pickle(perceptron, weights, tmp_path):
    torch.save(weights, tmp_path / "pytorch_model.bin")
    assert "only as a pickle" in refusal(perceptron, tmp_path, tmp_path)


def test_an_adapters_config_cannot_crash_or_hang(decoder, tmp_path):
    program = tmp_path / "model.mopt"
    compile_model(decoder.onnx, program, "--target=cpu", "--lora-rank=2", "--lora-alpha=2")
    adapter = Run(program, decoder.data, tmp_path / "adapter", "--steps=1").out
    line = (program, "--data", decoder.data, "--out", tmp_path / "run", "--adapter", adapter)
    for patterns, cause in (
        (json.dumps({"(" * 50_000: 1}), "a pattern is longer"),
        ("[" * 200_000 + "]" * 200_000, "nests deeper"),
        (json.dumps({"((.*)*)*!": 1}), "compile with --lora-alpha=4"),
    ):
        config = f'{{"alpha_pattern": {patterns}, "lora_alpha": 4}}'
        (adapter / "adapter_config.json").write_text(config)
        message = call("run", *line, status=1, timeout=60)
        assert "adapter_config.json" in message and cause in message
