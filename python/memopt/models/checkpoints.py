"""Matches a checkpoint's tensors to a model's, by the rules of transformers, without loading it."""

import copy
import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import conversion_mapping, core_model_loading

from memopt.errors import attempt
from memopt.models import encodings, packed, shards
from memopt.models.encodings import Encoding, Method
from memopt.models.packed import Packed
from memopt.models.shards import Stored

_WHOLLY_HASHED, _ROWS_HASHED = 2**21, 16


def _spread(count: int) -> list[int]:
    return list(torch.linspace(0, count - 1, _ROWS_HASHED).long().clamp(max=count - 1).tolist())


@dataclass
class Fusion:
    """Stored tensors that transformers joins, splits or reorders into the model's."""

    converter: Any
    first_name: str
    sources: list[tuple[str, Stored | Packed]] = field(default_factory=list)

    def convert(self, model: Any, has_values: bool = True) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, each in self.sources:
            values = each.read() if has_values else each.describe()
            converter.add_tensor(self.first_name, each.name, pattern, values)
        with attempt(f"make '{self.first_name}' from {self.sources[0][1].path}"):
            made = converter.convert(self.first_name, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def list_pieces(self) -> list[Stored | Packed]:
        """The sources in the order of the result's rows, if it is no more than a join of them."""
        patterns = self.converter.source_patterns
        lists = [[each for own, each in self.sources if own == pattern] for pattern in patterns]
        steps = [(type(op), getattr(op, "dim", None)) for op in self.converter.operations]
        if len(self.converter.target_patterns) > 1 or len(set(map(len, lists))) > 1:
            return []
        if steps == [(core_model_loading.Transpose, None)]:
            op, first = self.converter.operations[0], self.sources[0][1]
            rank = first.describe().ndim
            return [first] if {op.dim0 % rank, op.dim1 % rank} == {rank - 2, rank - 1} else []
        stack, join = (core_model_loading.MergeModulelist, 0), core_model_loading.Concatenate
        if steps in ([stack], [stack, (join, 1)]) or (steps == [(join, 0)] and len(lists[0]) == 1):
            pieces = [each for expert in zip(*lists, strict=True) for each in expert]
            return pieces if pieces[0].describe().ndim == 2 else []
        return []


@dataclass
class Join:
    """A tensor that the runtime can read where it is stored, as runs of its rows."""

    pieces: list[Stored | Packed]
    # Whether its last two axes are then swapped.
    is_transposed: bool = False


class Checkpoint:
    def __init__(self, folder: Path, model: Any, method: Method | None = None) -> None:
        self.folder, self._model = folder, model
        # By the model's names.
        self.direct: dict[str, Stored | Packed] = {}
        self.fused: dict[str, Fusion] = {}
        # Those of the fused that need no copy.
        self.joins: dict[str, Join] = {}
        self.described: dict[str, torch.Tensor] = {}
        # Those that the model has no place for.
        self.spare: list[Stored | Packed] = []
        self._match(packed.gather(shards.open_folder(folder), method or {}))

    def _is_transposed(self, name: str) -> bool:
        return encodings.is_transposed(self._model.get_submodule(name.rpartition(".")[0]))

    def _note_join(self, name: str, fusion: Fusion, shape: torch.Size) -> None:
        if not (pieces := fusion.list_pieces()):
            return
        first, op = pieces[0], fusion.converter.operations[0]
        turns = isinstance(op, core_model_loading.Transpose)
        turns = turns and not (op.check_dims and first.describe().shape == shape)
        self.joins[name] = Join(pieces, turns)
        if isinstance(first, Packed) and len(pieces) == 1:
            first.is_transposed = self._is_transposed(name) != turns

    def _match(self, stored: dict[str, Stored | Packed]) -> None:
        model, state = self._model, self._model.state_dict()
        rules = conversion_mapping.get_model_conversion_mapping(model)
        converters = [r for r in rules if isinstance(r, core_model_loading.WeightConverter)]
        renamings = [rule for rule in rules if rule not in converters]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        rename, prefix = core_model_loading.rename_source_key, model.base_model_prefix
        fusions: dict[str, Fusion] = {}
        for key in sorted(stored, key=core_model_loading.dot_natural_key):
            name, pattern = rename(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name not in state:
                self.spare.append(stored[key])
            elif pattern is None:
                if isinstance(each := stored[key], Packed):
                    each.is_transposed = self._is_transposed(name)
                self.direct[name], self.described[name] = each, each.describe()
            else:
                fusion = fusions.setdefault(name, Fusion(by_pattern[pattern], name))
                fusion.sources.append((pattern, stored[key]))
        for fusion in fusions.values():
            made = fusion.convert(model, has_values=False)
            self.described |= made
            self.fused |= dict.fromkeys(made, fusion)
            for name in made.keys() & state.keys():
                self._note_join(name, fusion, state[name].shape)
        # Saving undoes the rules that loading has used.
        self.rules = [rule for rule in rules if rule.was_used()]

    def _list_sources(self, name: str) -> list[Stored | Packed]:
        if name in self.fused:
            return [each for _, each in self.fused[name].sources]
        return [self.direct[name]] if name in self.direct else []

    def is_packed(self, name: str) -> bool:
        return any(isinstance(each, Packed) for each in self._list_sources(name))

    def find_encodings(self) -> dict[str, Encoding]:
        """For the parameters whose codes a program can keep."""
        found = {}
        for name, weight in self._model.named_parameters():
            is_copied = name in self.fused and name not in self.joins
            if not self.is_packed(name) or is_copied or self.described[name].shape != weight.shape:
                continue
            sources = self._list_sources(name)
            # Codes are kept as [outputs, inputs], and only the module says which axis is which.
            module = self._model.get_submodule(name.rpartition(".")[0])
            is_known = weight.ndim == 2 or hasattr(module, "is_transposed")
            if not is_known or (len(sources) > 1 and self._is_transposed(name)):
                continue
            pieces = [
                (each.find_encoding() if isinstance(each, Packed) else None, len(each.describe()))
                for each in sources
            ]
            if encoding := encodings.join(pieces, weight.shape[-1]):
                found[name] = encoding
        return found

    def read(self, name: str) -> torch.Tensor:
        if name in self.direct:
            return self.direct[name].read()
        return self.fused[name].convert(self._model)[name]

    def _sample(self) -> Iterator[torch.Tensor]:
        # A tied weight may be stored under several of its names.
        own = dict(self._model.named_parameters())
        wholes = {name: [each] for name, each in self.direct.items() if name in own}
        wholes |= {each.first_name: self._list_sources(name) for name, each in self.fused.items()}
        for _, sources in sorted(wholes.items()):
            tensors = [each.codes if isinstance(each, Packed) else each for each in sources]
            if sum(math.prod(each.shape) for each in tensors) <= _WHOLLY_HASHED:
                yield from (each.read() for each in tensors)
            elif len(tensors) == 1:
                yield from tensors[0].read_rows(_spread(tensors[0].shape[0]))
            else:
                for index in _spread(len(tensors)):
                    yield from tensors[index].read_rows([0])

    def fingerprint(self) -> str:
        """Of values rounded to bf16, so that it holds for another type and other shards."""
        digest = hashlib.sha256()
        for values in self._sample():
            digest.update(values.bfloat16().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()
