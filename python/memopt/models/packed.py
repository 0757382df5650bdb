"""Finds a checkpoint's quantized weights, and decodes them where no program does."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

import torch
from transformers.integrations.mxfp4 import FP4_VALUES

from memopt.errors import MemoptError, attempt
from memopt.models import encodings
from memopt.models.encodings import Encoding, Method
from memopt.models.shards import Stored

# Where AWQ puts each of eight outputs in their word.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_STATES = tuple(f"@.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
# Activations are not quantized, so these are dropped.
_UNUSED = ("input_scale", "input_zero_point", "activation_scale", "@_activation_scale")


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Splits the last axis into fields, from the low bits up."""
    fields = words.contiguous().view(torch.uint8)
    return fields if bits == 8 else torch.stack([fields & 15, fields >> 4], -1).flatten(-2)


def _widen(scales: torch.Tensor) -> torch.Tensor:
    """A byte is an exponent."""
    is_exponent = scales.itemsize == 1
    return (scales.view(torch.uint8).float() - 127).exp2() if is_exponent else scales.float()


class Packed(ABC):
    """Stands for the weight `name`, which several stored tensors encode."""

    # Their names within the module, where @ is the weight's. The codes are the first that exists.
    PARTS: ClassVar[tuple[str, ...]]

    def __init__(self, name: str, parts: Mapping[str, Stored], method: Method) -> None:
        self.name, self.parts, self.method = name, parts, method
        self.codes = next(iter(parts.values()))
        self.path = self.codes.path
        # Whether the model has it as [inputs, outputs]; `Checkpoint` knows.
        self.is_transposed = False

    @abstractmethod
    def _measure(self) -> Sequence[int]:
        """The shape that `_decode` gives."""

    @abstractmethod
    def _decode(self) -> torch.Tensor: ...

    @abstractmethod
    def _find_encoding(self) -> Encoding | None: ...

    def _turns(self) -> bool:
        """Whether the model has the transpose of what `_decode` gives."""
        return self.is_transposed

    def _get(self, *names: str) -> Stored:
        for name in names:
            if name in self.parts:
                return self.parts[name]
        module, _, leaf = self.name.rpartition(".")
        raise ValueError(f"it lacks '{module}.{names[0].replace('@', leaf)}'")

    def _find_block(self, shape: Sequence[int], grid: Sequence[int]) -> tuple[int, int]:
        """Only the config tells the size of blocks whose last is cut short."""
        schemes = [each["weights"] for each in encodings.list_schemes(self.method)]
        for fields in (self.method, *schemes):
            group = 1, fields.get("group_size") or 0
            for block in (fields.get("weight_block_size"), fields.get("block_structure"), group):
                if not block or min(block) <= 0:
                    continue
                if [-(-n // m) for n, m in zip(shape, block, strict=True)] == [*grid]:
                    return min(block[0], shape[0]), min(block[1], shape[1])
        if shape[0] % grid[0] or shape[1] % grid[1]:
            raise ValueError(f"its {list(grid)} scales do not divide its {list(shape)} values")
        return shape[0] // grid[0], shape[1] // grid[1]

    def describe(self) -> torch.Tensor:
        with attempt(f"read '{self.name}' of {self.path}"):
            form = torch.empty(tuple(self._measure()), device="meta")
            return form.mT if self._turns() else form

    def read(self) -> torch.Tensor:
        with attempt(f"read '{self.name}' of {self.path}"):
            values = self._decode().float()
            return values.mT.contiguous() if self._turns() else values

    def find_encoding(self) -> Encoding | None:
        """The one in which a program can keep its codes."""
        with attempt(f"read '{self.name}' of {self.path}"):
            return self._find_encoding()


class _RowScaled(Packed):
    """The int8 of bitsandbytes."""

    PARTS = ("@", "SCB", "weight_format")

    def _measure(self) -> Sequence[int]:
        return self.codes.shape

    def _decode(self) -> torch.Tensor:
        return self.codes.read().float() * self._get("SCB").read()[:, None] / 127

    def _find_encoding(self) -> Encoding:
        return Encoding("int8")


class _FourBit(Packed):
    """The nf4 and fp4 of bitsandbytes."""

    PARTS = ("@", "@.absmax", "@.quant_map", "@.nested_absmax", "@.nested_quant_map", *_STATES)

    @cached_property
    def _state(self) -> Method:
        return dict(json.loads(self._get(*_STATES).read().numpy().tobytes()))

    def _measure(self) -> Sequence[int]:
        return list(self._state["shape"])

    def _turns(self) -> bool:
        # Experts that are one tensor are stored as the model has them.
        return self.is_transposed and len(self._measure()) == 2

    def _look_up(self, codes: torch.Tensor, scales: torch.Tensor, kind: str = "") -> torch.Tensor:
        book, block = self._get(f"@.{kind}quant_map").read(), self._state[f"{kind}blocksize"]
        return book.float()[codes.int()] * scales.repeat_interleave(block)[: len(codes)]

    def _decode(self) -> torch.Tensor:
        scales, shape = self._get("@.absmax").read(), self._measure()
        if "nested_offset" in self._state:
            outer = self._get("@.nested_absmax").read()
            scales = self._look_up(scales, outer, "nested_") + self._state["nested_offset"]
        pairs = self.codes.read().flatten().view(torch.uint8)
        nibbles = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: math.prod(shape)]
        return self._look_up(nibbles, scales).view(*shape)

    def _find_encoding(self) -> Encoding | None:
        if self.is_transposed and not self._turns():
            return None
        return Encoding("nf4" if "nested_offset" in self._state else "nf4_wide_scales")


class _Mxfp4(Packed):
    PARTS = ("@_blocks", "@_packed", "@", "@_scales", "@_scale_inv", "scale", "@_scale")

    def _measure(self) -> Sequence[int]:
        *rows, blocks = self._get(*self.PARTS[3:]).shape
        return [*rows, 32 * blocks]

    def _turns(self) -> bool:
        return "@_blocks" in self.parts or (self.is_transposed and "@" not in self.parts)

    def _decode(self) -> torch.Tensor:
        scales = _widen(self._get(*self.PARTS[3:]).read())
        values = torch.tensor(FP4_VALUES)[_unpack(self.codes.read(), 4).int()]
        return values.view(*scales.shape, 32).mul_(scales[..., None]).flatten(-2)

    def _find_encoding(self) -> Encoding | None:
        return Encoding("mxfp4") if self._turns() == self.is_transposed else None


class _Fp8(Packed):
    PARTS = ("@", "@_scale_inv", "scale", "@_scale", "@_zero_point")

    def _measure(self) -> Sequence[int]:
        return self.codes.shape

    def _turns(self) -> bool:
        return False

    def _describe_scales(self) -> tuple[Stored, list[int], torch.dtype]:
        """With their grid for each matrix, and the type in which they multiply."""
        scales, shape = self._get(*self.PARTS[1:4]), self.codes.shape
        if self.codes.dtype != torch.float8_e4m3fn:
            raise ValueError(f"it has the type {self.codes.dtype}, and of FP8 memopt reads e4m3")
        # Its scales for a down projection lie along the wrong axis.
        if len(shape) == 3 and encodings.name_method(self.method) == "fbgemm_fp8":
            raise ValueError("memopt does not read the fused experts of fbgemm_fp8")
        across = scales.shape[-1] if len(scales.shape) == len(shape) else 1
        grid = [math.prod(scales.shape) // math.prod(shape[:-2]) // across, across]
        # transformers multiplies in fp32, and compressed-tensors in its scales' type.
        rounds = scales.name.endswith("_scale") and scales.dtype in encodings.SCALE_TYPES
        return scales, grid, scales.dtype if rounds else torch.float32

    def _decode(self) -> torch.Tensor:
        (scales, grid, dtype), (*experts, rows, columns) = self._describe_scales(), self._measure()
        height, width = self._find_block((rows, columns), grid)
        each = _widen(scales.read()).view(*experts, *grid).repeat_interleave(height, -2)
        each = each[..., :rows, :].repeat_interleave(width, -1)[..., :columns]
        return self.codes.read().float().mul_(each).to(dtype)

    def _find_encoding(self) -> Encoding:
        (_, grid, dtype), shape = self._describe_scales(), self._measure()[-2:]
        step = -1 if self.is_transposed else 1
        return encodings.encode_blocks(self._find_block(shape, grid)[::step], shape[::step], dtype)


class _Integers(Packed):
    """A weight is its code less its group's zero, times that group's scale."""

    @abstractmethod
    def _count_bits(self) -> int: ...

    @abstractmethod
    def _read_fields(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Codes, zeros and scales, each with a row for each output."""

    def _count_groups(self) -> int:
        return self._get("scales").shape[0]

    def _list_groups(self) -> tuple[int, torch.Tensor | None]:
        """Their width, and each column's group unless they lie in order."""
        rows, columns = self._measure()
        _, width = self._find_block((rows, columns), (rows, self._count_groups()))
        order = self.parts.get("g_idx") or self.parts.get("@_g_idx")
        groups = order.read().long() if order else None
        is_plain = groups is None or torch.equal(groups, torch.arange(columns) // width)
        return width, None if is_plain else groups

    def _decode(self) -> torch.Tensor:
        (codes, zeros, scales), (width, order) = self._read_fields(), self._list_groups()
        groups = torch.arange(codes.shape[1]) // width if order is None else order
        return (codes.short() - zeros[:, groups]).float().mul_(scales[:, groups]).to(scales.dtype)

    def _find_encoding(self) -> Encoding:
        (width, order), dtype = self._list_groups(), self._get("scales", "@_scale").dtype
        if dtype not in encodings.SCALE_TYPES:
            raise ValueError(f"its scales have the type {dtype}")
        piece_rows = 0 if order is None else self._measure()[0]
        return Encoding(f"uint{self._count_bits()}", 1, width, dtype, piece_rows)

    @staticmethod
    def _find_bits(count: int, words: int) -> int:
        if 32 * words not in (4 * count, 8 * count):
            raise ValueError(f"it packs {count} values in {words} words; memopt reads 4 or 8 bits")
        return 32 * words // count


class _Awq(_Integers):
    PARTS = ("qweight", "qzeros", "scales")

    def _count_bits(self) -> int:
        return 4

    def _measure(self) -> Sequence[int]:
        return 8 * self.codes.shape[1], self.codes.shape[0]

    def _read_fields(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        codes, zeros = (
            _unpack(each.read(), 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
            for each in (self.codes, self._get("qzeros"))
        )
        return codes, zeros, self._get("scales").read().T


class _Gptq(_Integers):
    PARTS = ("qweight", "qzeros", "scales", "g_idx")

    def _count_bits(self) -> int:
        return self._find_bits(self.codes.shape[1], self._get("qzeros").shape[1])

    def _measure(self) -> Sequence[int]:
        return self.codes.shape[1], self.codes.shape[0] * 32 // self._count_bits()

    def _read_fields(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        bits, zeros = self._count_bits(), self._get("qzeros").read()
        if encodings.name_format(self.method) != "gptq_v2":
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        codes = _unpack(self.codes.read().T, bits)
        return codes, _unpack(zeros, bits).T, self._get("scales").read().T


class _Compressed(_Integers):
    """The integers of compressed-tensors, which are signed unless they are packed."""

    PARTS = ("@_packed", "@", "@_scale", "@_zero_point", "@_shape", "@_g_idx")

    def _measure(self) -> Sequence[int]:
        return self.codes.shape if "@" in self.parts else self._get("@_shape").read().tolist()

    def _count_bits(self) -> int:
        return 8 if "@" in self.parts else self._find_bits(self._measure()[1], self.codes.shape[1])

    def _count_groups(self) -> int:
        return (1, *self._get("@_scale").shape)[-1]

    def _read_fields(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        bits, grid = self._count_bits(), (self._measure()[0], self._count_groups())
        codes, zeros = self.codes.read(), torch.zeros(grid, dtype=torch.short)
        if codes.dtype == torch.int32:
            codes = _unpack(codes, bits).short() - 2 ** (bits - 1)
        if "@_zero_point" in self.parts:
            zeros = self._get("@_zero_point").read()
        if zeros.dtype == torch.int32:
            zeros = _unpack(zeros.T, bits).T[: grid[0]].short() - 2 ** (bits - 1)
        return codes, zeros.expand(grid), self._get("@_scale").read().expand(grid)


def _recognize(
    codes: Stored, stored: Mapping[str, Stored], method: Method
) -> tuple[str, type[Packed]] | None:
    """The weight whose codes a tensor holds, and their kind."""
    name, module = codes.name, codes.name.rpartition(".")[0]
    if name.endswith(".qweight"):
        kinds = {"awq": _Awq, "gptq": _Gptq}
        if kind := kinds.get(encodings.name_method(method)):
            return f"{module}.weight", kind
        raise MemoptError(f"'{name}' of {codes.path} is quantized, and its config does not say how")
    if name.endswith(("proj_blocks", ".weight_packed")):
        return name.rpartition("_")[0], _Mxfp4 if codes.dtype == torch.uint8 else _Compressed
    if any(each.replace("@", name) in stored for each in _STATES):
        return name, _FourBit
    if codes.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        return name, _Fp8
    if codes.dtype == torch.int8:
        marks = {f"{module}.SCB": _RowScaled, f"{name}_scale": _Compressed}
        marks |= dict.fromkeys((f"{name}_scale_inv", f"{module}.scale"), _Mxfp4)
        return next(((name, kind) for mark, kind in marks.items() if mark in stored), None)
    return None


def gather(stored: Mapping[str, Stored], method: Method) -> dict[str, Stored | Packed]:
    """The tensors, with each quantized weight in place of those that encode it."""
    rest, weights = dict(stored), dict[str, Stored | Packed]()
    for codes in stored.values():
        if codes.name not in rest or not (found := _recognize(codes, stored, method)):
            continue
        name, kind = found
        stem, leaf = name[: name.rfind(".") + 1], name.rpartition(".")[2]
        names = {part: stem + part.replace("@", leaf) for part in (*kind.PARTS, *_UNUSED)}
        parts = {part: rest.pop(own) for part, own in names.items() if own in rest}
        weights[name] = kind(
            name, {p: each for p, each in parts.items() if p in kind.PARTS}, method
        )
    if encodings.name_method(method) == "awq":
        for name in (name for name in rest if name.endswith(".scales")):
            raise MemoptError(
                f"AWQ has scaled an activation by '{name}' of {rest[name].path}, which the model"
                f" has no place for; {encodings.UNQUANTIZED}"
            )
    return {**rest, **weights}
