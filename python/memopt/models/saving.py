"""Writes a tuned model whole: all that its base held, as `save_pretrained` lays it out."""

import copy
import json
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from memopt.errors import MemoptError
from memopt.models import shards
from memopt.models.packed import Packed
from memopt.models.weights import COMPANIONS, Weights

_GENERATION = "generation_config.json"
_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}

# Gives the tensors that training has, by the model's names, in the type that it is told for each.
Tuned = Callable[[Callable[[str], torch.dtype]], Iterator[tuple[str, torch.Tensor]]]


def parse_dtype(name: str | torch.dtype | None) -> torch.dtype | None:
    spelled = str(name or "auto").lower().removeprefix("torch.")
    if spelled != "auto" and spelled not in _DTYPES:
        raise MemoptError(f"--dtype takes float32, bfloat16 or float16, not '{name}'")
    return _DTYPES.get(spelled)


def copy_companions(base: Path, out: Path) -> None:
    for path in {path for pattern in COMPANIONS for path in base.glob(pattern)}:
        if path.is_file() and not (out / path.name).exists():
            shutil.copyfile(path, out / path.name)


def amend_generation(
    config: Any, out: Path, end_token: int | None, settings: Mapping[str, Any]
) -> None:
    """Generation must start and stop as the labels did, which a base model may not know."""
    if end_token is None and not settings:
        return
    path = out / _GENERATION
    made = transformers.GenerationConfig.from_model_config(config).to_json_string()
    fields, changes = json.loads(path.read_bytes() if path.exists() else made), dict(settings)
    ends = fields.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends] * (ends is not None)
    if end_token is not None and end_token not in ends:
        changes["eos_token_id"] = [*ends, end_token]
    if changes:
        fields.pop("_from_model_config", None)
        path.write_text(json.dumps(fields | changes, indent=2) + "\n")


class Layout:
    """Where each tensor goes, and in which type. Without a `dtype`, that is the base's."""

    def __init__(self, weights: Weights, tuned: Collection[str], dtype: torch.dtype | None) -> None:
        self._weights, self._tuned, self._model = weights, tuned, weights.model
        checkpoint, model, source = weights.checkpoint, weights.model, weights.source
        model._weight_conversions = checkpoint.rules
        is_copy = checkpoint.folder != weights.folder
        self._forced = dtype or (source.stored_dtype if is_copy else None)
        sizes: Counter[torch.dtype] = Counter()
        for name, each in checkpoint.described.items():
            if each.is_floating_point() and not checkpoint.is_packed(name):
                sizes[each.dtype] += each.numel()
        self.dtype = self._forced or sizes.most_common(1)[0][0]

        self._state = model.state_dict()
        # A tied weight is saved under its first name, whichever the base has it under.
        firsts: dict[Any, str] = {}
        self._stored_as: dict[str, str] = {}
        for name, each in model.state_dict(keep_vars=True).items():
            first = firsts.setdefault(each, name)
            if name in weights.names or name in tuned:
                self._stored_as.setdefault(first, name)
        self.unties = any(name in self._state and name not in self._stored_as for name in tuned)
        names = [name for name in self._state if name in self._stored_as or name in tuned]
        # Those that are saved as one tensor are converted together.
        groups: dict[int | str, list[str]] = {}
        for name in names:
            groups.setdefault(
                id(checkpoint.fused[name]) if name in checkpoint.fused else name, []
            ).append(name)
        self._groups = {name: group for group in groups.values() for name in group}
        forms = {name: self._state[name].to(self.choose_dtype(name)) for name in names}
        self.tensors = revert_weight_conversion(model, forms)

        # A classifier is another model, with no use for the base's head.
        self._spare = (
            {} if source.task.has_classes else {each.name: each for each in checkpoint.spare}
        )
        self._spare = {name: each for name, each in self._spare.items() if name not in self.tensors}
        for name, each in self._spare.items():
            form = each.describe().to(self.dtype) if isinstance(each, Packed) else each.describe()
            self.tensors[name] = (
                form.to(self._forced) if self._forced and form.is_floating_point() else form
            )

    def choose_dtype(self, name: str) -> torch.dtype:
        checkpoint, own = self._weights.checkpoint, self._state.get(name)
        if own is not None and not own.is_floating_point():
            return own.dtype
        if self._forced or name not in checkpoint.described or checkpoint.is_packed(name):
            return self.dtype
        return checkpoint.described[name].dtype

    def write_weights(self, out: Path, tuned: Tuned, **options: Any) -> None:
        waiting: dict[str, torch.Tensor] = {}
        with shards.write(out, self.tensors, **options) as put:

            def take(name: str, values: torch.Tensor) -> None:
                waiting[name] = values
                if waiting.keys() >= set(self._groups[name]):
                    group = {each: waiting.pop(each) for each in self._groups[name]}
                    for saved, converted in revert_weight_conversion(self._model, group).items():
                        put(saved, converted)

            for name, values in tuned(self.choose_dtype):
                if name in self._groups:
                    take(name, values)
                del values
            for name in self._groups:
                if name not in self._tuned:
                    take(name, self._weights.read(self._stored_as[name]))
            for name, stored in self._spare.items():
                put(name, stored.read())

    def write_config(self, out: Path) -> None:
        source = self._weights.source
        config = copy.deepcopy(source.config)
        for each in (config, *(getattr(config, name, None) for name in config.sub_configs)):
            if each is not None:
                each.dtype = self.dtype
                if self.unties:
                    each.tie_word_embeddings = False
        # The base's class also holds the towers that a language model's class leaves out.
        if self._spare and config.sub_configs and source.stored_architectures:
            config.architectures = source.stored_architectures
        config.save_pretrained(out)
