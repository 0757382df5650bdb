"""Weights in the encodings that checkpoints ship in, with the values that they stand for.

shipped.safetensors has a layer of [16, 64] for each case, with its `quantization_config` as
metadata. Its tensors `expected` were decoded by AutoAWQ 0.2.7, GPTQModel 7.3.4 and
compressed-tensors 0.21.0, which are too heavy to depend on.
"""

import json
from pathlib import Path

import bitsandbytes.functional as bnb
import safetensors
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from bases import change_config


def read_frozen():
    """For each case: its config, its tensors, and the weight that they encode."""
    with safetensors.safe_open(Path(__file__).with_name("shipped.safetensors"), "pt") as file:
        configs = file.metadata()
        tensors = {case: {} for case in sorted(configs)}
        for name in file.keys():  # noqa: SIM118
            case, part = name.split("/")
            tensors[case][part] = file.get_tensor(name)
    return {
        case: (json.loads(configs[case]), parts, parts.pop("expected").float())
        for case, parts in tensors.items()
    }


def ship_fp8(weight, block=(16, 32), scale_type=torch.float32):
    """Every code that is a number occurs."""
    codes = torch.randint(0, 127, weight.shape) + 128 * torch.randint(0, 2, weight.shape)
    codes = codes.byte().view(torch.float8_e4m3fn)
    grid = (*weight.shape[:-2], weight.shape[-2] // block[0], weight.shape[-1] // block[1])
    scales = ((torch.rand(grid) + 0.5) / 2000).to(scale_type)
    decoded = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {"@": codes, "@_scale_inv": scales}, decoded


def ship_mxfp4(weight):
    """Of experts as [experts, inputs, outputs]."""
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
    decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"@_blocks": blocks, "@_scales": scales}, decoded


def ship_nf4(weight):
    codes, state = bnb.quantize_4bit(
        weight, blocksize=64, quant_type="nf4", compress_statistics=True
    )
    parts = {f"@.{key}": each for key, each in state.as_dict(packed=True).items()}
    return {"@": codes, **parts}, bnb.dequantize_4bit(codes, state)


def _pack(fields):
    return (fields.unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def ship_gptq(weight):
    """With the columns of its groups scattered."""
    rows, columns = weight.shape
    codes, zeros = torch.randint(0, 16, weight.shape), torch.randint(7, 10, (columns // 32, rows))
    scales, groups = (torch.rand(zeros.shape) / 50).half(), torch.randperm(columns) // 32
    parts = {"qweight": _pack(codes).T, "qzeros": _pack(zeros - 1), "scales": scales}
    return parts | {"g_idx": groups.int()}, (codes - zeros[groups].T) * scales[groups].T


def ship_awq(weight):
    rows, columns = weight.shape
    codes, zeros = torch.randint(0, 16, weight.shape), torch.randint(7, 10, (columns // 32, rows))
    scales, groups = (torch.rand(zeros.shape) / 50).half(), torch.arange(columns) // 32
    order = torch.arange(rows).view(-1, 4, 2).mT.flatten()
    parts = {"qweight": _pack(codes.T[:, order]), "qzeros": _pack(zeros[:, order])}
    return parts | {"scales": scales}, (codes - zeros[groups].T) * scales[groups].T


METHODS = {
    "fp8": (ship_fp8, {"weight_block_size": [16, 32]}),
    "mxfp4": (ship_mxfp4, {}),
    "bitsandbytes": (ship_nf4, {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}),
    "gptq": (ship_gptq, {"bits": 4, "group_size": 32, "desc_act": True}),
    "awq": (ship_awq, {"bits": 4, "group_size": 32, "version": "GEMM"}),
}


def name_parts(name, parts):
    """In the names of `parts`, @ stands for the last word of the weight's."""
    module, _, leaf = name.rpartition(".")
    return {f"{module}.{key.replace('@', leaf)}": each.contiguous() for key, each in parts.items()}


def ship(plain, folder, method, is_encoded, **fields):
    """Encodes some weights of `folder`, and gives its copy `plain` the values of their codes."""
    torch.manual_seed(0)
    encode, config = METHODS[method]
    weights, stored = load_file(plain / "model.safetensors"), {}
    for name, weight in weights.items():
        if is_encoded(name):
            parts, decoded = encode(weight)
            stored |= name_parts(name, parts)
            weights[name] = decoded.float().contiguous()
        else:
            stored[name] = weight
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    change_config(folder, quantization_config={"quant_method": method, **config, **fields})
