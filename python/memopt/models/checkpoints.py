"""Matches a checkpoint's tensors to a model's, by the rules of transformers, without loading it."""

import copy
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import conversion_mapping, core_model_loading

from memopt.errors import attempt
from memopt.models import packed, shards
from memopt.models.shards import Stored

_WHOLLY_HASHED, _ROWS_HASHED = 2**21, 16


@dataclass
class Fusion:
    """Stored tensors that transformers joins, splits or reorders into the model's."""

    converter: Any
    first_name: str
    sources: list[tuple[str, Stored]] = field(default_factory=list)

    def convert(self, model: Any, has_values: bool = True) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, each in self.sources:
            values = each.read() if has_values else each.describe()
            converter.add_tensor(self.first_name, each.name, pattern, values)
        with attempt(f"make '{self.first_name}' from {self.sources[0][1].path}"):
            made = converter.convert(self.first_name, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


class Checkpoint:
    def __init__(self, folder: Path, model: Any) -> None:
        self.folder, self._model = folder, model
        stored = shards.open_folder(folder)
        # A quantized weight's other tensors, by its stored name.
        self.parts: dict[str, dict[str, Stored]] = {
            name: parts
            for name in [*stored]
            if name in stored and (parts := _take_parts(name, stored))
        }
        # By the model's names.
        self.direct: dict[str, Stored] = {}
        self.fused: dict[str, Fusion] = {}
        self.described: dict[str, torch.Tensor] = {}
        # Those that the model has no place for.
        self.spare: list[Stored] = []
        self._match(stored)

    def _match(self, stored: dict[str, Stored]) -> None:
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
                self.direct[name], self.described[name] = stored[key], stored[key].describe()
            else:
                fusion = fusions.setdefault(name, Fusion(by_pattern[pattern], name))
                fusion.sources.append((pattern, stored[key]))
        for fusion in fusions.values():
            made = fusion.convert(model, has_values=False)
            self.described |= made
            self.fused |= dict.fromkeys(made, fusion)
        # Saving undoes the rules that loading has used.
        self.rules = [rule for rule in rules if rule.was_used()]

    def is_packed(self, name: str) -> bool:
        return name in self.direct and self.direct[name].name in self.parts

    def decode(self, stored: Stored) -> torch.Tensor:
        parts = {name: each.read() for name, each in self.parts.get(stored.name, {}).items()}
        with attempt(f"read '{stored.name}' of {stored.path}"):
            return packed.decode(stored.read(), parts) if parts else stored.read()

    def read(self, name: str) -> torch.Tensor:
        if name in self.direct:
            return self.decode(self.direct[name])
        return self.fused[name].convert(self._model)[name]

    def _sample(self) -> Iterator[torch.Tensor]:
        fused = {each.name: each for fusion in self.fused.values() for _, each in fusion.sources}
        # A tied weight may be stored under several of its names.
        own = dict(self._model.named_parameters())
        direct = {name: each for name, each in self.direct.items() if name in own}
        for _, stored in sorted((direct | fused).items()):
            described = stored.describe()
            if described.numel() <= _WHOLLY_HASHED:
                yield stored.read()
            else:
                part, rows = stored.file.get_slice(stored.name), len(described)
                places = torch.linspace(0, rows - 1, _ROWS_HASHED).long().clamp(max=rows - 1)
                yield from (part[row : row + 1] for row in places.tolist())

    def fingerprint(self) -> str:
        """Of values rounded to bf16, so that it holds for another type and other shards."""
        digest = hashlib.sha256()
        for values in self._sample():
            digest.update(values.bfloat16().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _take_parts(name: str, stored: dict[str, Stored]) -> dict[str, Stored]:
    if not name.endswith("weight"):
        return {}
    stem = name.removesuffix("weight")
    return {part: stored.pop(stem + part) for part in packed.PARTS if stem + part in stored}
