"""The encodings that weights ship in: which are known, and which a config leads one to expect."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from memopt.errors import MemoptError

# A config's `quantization_config`.
Method = Mapping[str, Any]

UNQUANTIZED = "give the unquantized model, with --quantize"
# In the order of the program file's types.
SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_NF4_BLOCK = 64
_METHODS = ("bitsandbytes", "mxfp4", "fp8", "fbgemm_fp8", "awq", "gptq", "compressed-tensors")
_COMPRESSIONS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision", "dense"),
)


@dataclass(frozen=True)
class Encoding:
    """Of a matrix of [outputs, inputs]; the numbers are the `Grouping` of Quantization.h."""

    name: str
    rows: int = 0
    columns: int = 0
    scale_type: torch.dtype = torch.float32
    piece_rows: int = 0

    def __str__(self) -> str:
        numbers = (self.rows, self.columns, SCALE_TYPES.index(self.scale_type), self.piece_rows)
        return ",".join([self.name, *map(str, numbers if any(numbers) else ())])


def encode_blocks(block: Sequence[int], shape: Sequence[int], scale_type: torch.dtype) -> Encoding:
    """Where the last block of rows is cut short, scales are repeated for smaller ones."""
    return Encoding("fp8", math.gcd(block[0], shape[-2]), min(block[1], shape[-1]), scale_type)


def join(pieces: Sequence[tuple[Encoding | None, int]], columns: int) -> Encoding | None:
    """One that holds the codes of all pieces, each of which comes with its number of rows."""
    encodings, heights = [each for each, _ in pieces if each], {rows for _, rows in pieces}
    if len(pieces) == 1 or len(encodings) < len(pieces):
        return pieces[0][0] if len(pieces) == 1 else None
    if len({(each.name, each.columns, each.scale_type) for each in encodings}) > 1:
        return None
    first = encodings[0]
    if not first.name.startswith("nf4"):
        is_ordered = any(each.piece_rows for each in encodings)
        rows = math.gcd(*(each.rows for each in encodings))
        return replace(first, rows=rows, piece_rows=math.gcd(*heights) * is_ordered)
    if any(rows * columns % _NF4_BLOCK for rows in heights):
        return None
    is_nested = first.name == "nf4" and len(heights) == 1
    return replace(first, piece_rows=heights.pop()) if is_nested else Encoding("nf4_wide_scales")


def name_method(method: Method) -> str:
    # Early checkpoints of bitsandbytes name none.
    return str(method.get("quant_method", "bitsandbytes")).lower()


def name_format(method: Method) -> str:
    names = (method.get(key) for key in ("checkpoint_format", "format", "version"))
    return next((each.lower() for each in names if each and isinstance(each, str)), "")


def list_schemes(method: Method) -> list[Method]:
    """Those of compressed-tensors that quantize weights."""
    groups = (method.get("config_groups") or {}).values()
    return [group for group in groups if isinstance(group, Mapping) and group.get("weights")]


def _list_obstacles(method: Method) -> Iterator[str]:
    """Words that follow the method's name, for each thing in it that cannot be read."""
    name, layout = name_method(method), name_format(method)
    layouts = {"awq": ("gemm",), "gptq": ("gptq", "gptq_v2"), "compressed-tensors": _COMPRESSIONS}
    if layout and name in layouts and layout not in layouts[name]:
        yield f"in the format {layout}"
    widths = {"awq": (4,), "gptq": (4, 8)}
    if name in widths and method.get("bits", 4) not in widths[name]:
        yield f"to {method['bits']} bits"
    if name == "awq" and str(method.get("backend")).lower() == "llm-awq":
        yield "by llm-awq"
    if name == "fp8" and method.get("fmt", "e4m3") != "e4m3":
        yield f"in the format {method['fmt']}"
    # These change a layer's arithmetic, and not only its weight.
    for key in ("transform_config", "rotation", "adapter"):
        if method.get(key):
            yield f"and a {key}"
    if (sparsity := (method.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield f"in the format {sparsity}"
    for scheme in list_schemes(method):
        weights = scheme["weights"]
        kind = (weights.get("type", "int"), weights.get("num_bits", 8))
        is_mx = kind == ("float", 4) and weights.get("group_size") == 32
        if not is_mx and kind not in (("int", 4), ("int", 8), ("float", 8)):
            yield f"to {kind[0]}s of {kind[1]} bits"
        if kind[0] == "float" and weights.get("symmetric") is False:
            yield "to floats with zero points"


def refuse_unknown(model: str, method: Method) -> None:
    name = name_method(method)
    if name not in _METHODS:
        known = ", ".join(_METHODS)
        raise MemoptError(
            f"'{model}' is quantized with {name}, and memopt reads {known}; {UNQUANTIZED}"
        )
    for obstacle in _list_obstacles(method):
        raise MemoptError(
            f"'{model}' is quantized with {name} {obstacle}, which memopt does not read;"
            f" {UNQUANTIZED}"
        )


def is_transposed(module: torch.nn.Module) -> bool:
    """Whether it has its weights as [inputs, outputs]."""
    return isinstance(module, Conv1D) or bool(getattr(module, "is_transposed", False))


def _is_targeted(path: str, targets: Sequence[str]) -> bool:
    """As compressed-tensors names modules: by class, by path or by a pattern."""
    return any(
        re.match(each[3:], path) if each.startswith("re:") else each in ("Linear", path)
        for each in targets
    )


def _guess_integers(
    bits: int, group: int | None, is_ordered: bool, shape: Sequence[int], dtype: torch.dtype
) -> Encoding:
    width = min(group, shape[1]) if group and group > 0 else shape[1]
    return Encoding(f"uint{bits}", 1, width, dtype, shape[0] * (is_ordered and width < shape[1]))


def _guess_compressed(
    method: Method, path: str, shape: Sequence[int], dtype: torch.dtype
) -> Encoding | None:
    schemes = [each for each in list_schemes(method) if _is_targeted(path, each["targets"])]
    if not schemes or name_format(method) == "dense":
        return None
    if _is_targeted(path, method.get("ignore") or ()):
        return None
    weights = schemes[0]["weights"]
    bits, group = weights.get("num_bits", 8), weights.get("group_size")
    if weights.get("type") != "float":
        return _guess_integers(bits, group, weights.get("actorder") == "group", shape, dtype)
    if bits == 4:
        return Encoding("mxfp4")
    block = weights.get("block_structure") or (1, group or shape[1])
    return encode_blocks(block, shape, dtype)


def _guess_layer(
    method: Method, path: str, shape: Sequence[int], dtype: torch.dtype
) -> Encoding | None:
    """For one stored matrix of [outputs, inputs]."""
    name = name_method(method)
    if name == "compressed-tensors":
        return _guess_compressed(method, path, shape, dtype)
    if name == "mxfp4":
        return Encoding("mxfp4") if ".experts." in path and shape[1] % 32 == 0 else None
    if name in ("fp8", "fbgemm_fp8"):
        default = (128, 128) if name == "fp8" else None
        block = method.get("weight_block_size", default) or (1, shape[1])
        return encode_blocks(block, shape, torch.float32)
    if name == "bitsandbytes":
        if not method.get("load_in_4bit"):
            return Encoding("int8")
        return Encoding("nf4" if method.get("bnb_4bit_use_double_quant") else "nf4_wide_scales")
    skipped = [each[2:] for each in method.get("dynamic") or () if each.startswith("-:")]
    # Both quantize only the layers of numbered blocks.
    if shape[1] % 8 or not re.search(r"\.\d+\.", path) or any(re.match(x, path) for x in skipped):
        return None
    bits, group = method.get("bits", 4), method.get("group_size", 128)
    return _guess_integers(bits, group, bool(method.get("desc_act")), shape, torch.float16)


def _list_layers(model: Any) -> Iterator[tuple[str, str, int, tuple[int, int]]]:
    """Each weight's name, with the path, number and shape of the layers that it is stored as."""
    head = model.get_output_embeddings()
    for path, module in model.named_modules():
        is_layer = isinstance(module, torch.nn.Linear | Conv1D) and module is not head
        for leaf, weight in module.named_parameters(recurse=False):
            shape = weight.mT.shape if weight.ndim > 1 and is_transposed(module) else weight.shape
            if is_layer and leaf == "weight":
                yield f"{path}.{leaf}", path, 1, (shape[0], shape[1])
            elif weight.ndim == 3 and hasattr(module, "is_transposed"):
                halves = 2 if leaf.startswith("gate_up") else 1
                layer = f"{path}.0.{leaf.removeprefix('gate_')}"
                yield f"{path}.{leaf}", layer, halves * shape[0], (shape[1] // halves, shape[2])


def guess(model: Any, method: Method, dtype: torch.dtype | None) -> dict[str, Encoding]:
    """From the config alone, by the names of parameters. `dtype` is that of the other weights."""
    keys = ("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers")
    skipped = [each for key in keys for each in method.get(key) or ()]
    dtype = dtype if dtype in SCALE_TYPES else torch.bfloat16
    found = {}
    for name, path, count, shape in _list_layers(model):
        if should_convert_module(path, skipped):
            piece = _guess_layer(method, path, shape, dtype), shape[0]
            if encoding := join([piece] * count, shape[1]):
                found[name] = encoding
    return found
