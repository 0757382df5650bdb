"""Shrinks any transformers config, so that its model keeps its code and loses its size.

Fields are told by their names. Head counts shrink by one factor, the sizes of heads by another and
widths by both, so that rules such as `hidden_size == heads * head_dim` still hold. A field that is
not recognized stays as it is.
"""

import copy
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import Any

import transformers

VOCABULARY, LENGTH = 128, 48
_HEADS, _HEAD_SIZE, _MOST_KINDS_OF_LAYER = 4, 16, 4

_DEPTH = re.compile(r"^(?!.*(every|window|shared|dense|sparse)).*(^|_)(layers?|depth|num_blocks)$")
_LAYER_NUMBERS = re.compile(r"layers?_(ids|indices)$|_(layers|idxs|indexes)$")
_HEAD_COUNT = re.compile(r"(^|_)(n_head|heads|heads_per_layer)$")
_SHARED_HEADS = re.compile(r"key_value|kv")
_HEAD_WIDTH = re.compile(r"head_?(dim|size)$|(d|dim)_(head|kv)$|kv_channels|rotary_dim")
_WIDTH = re.compile(
    r"^(?!.*(kernel|vocab|position|embeddings|input_dim|multiple|layers))"
    r".*(hidden|intermediate|ffn|ff$|inner|emb|d_model|d_ssm|d_latents|dim$|rank$|width$"
    r"|(state|proj|bottleneck|forward)(_size)?$)"
)
_TOKEN = re.compile(r"token_(ids?|index)$|^(pad|bos|eos|unk|mask)_index$")
# The most that a field may keep. The first pattern that matches decides.
_CAPS = {
    r"vocab(_size)?($|_)": VOCABULARY,
    r"experts_per_tok|moe_(top_?)?k$|^n_group$|_groups$": 2,
    r"experts$|expert_num$": 4,
    r"topk_group$": 1,
    r"layer_(period|interval|freq)$|attention_interval$|every_n_layers$|sparse_step$": 2,
    r"window_pattern$|^depths$|^block_sizes$|layers_per_stack$|attends_per_block$": 2,
    r"block_repeats$|res_blocks$": 1,
    r"base_channels$|codebook_size$": 32,
    r"layer_(offset|start_index)$|first_k_dense|(dense|window|shared|sparse.*)_layers$": 1,
}
# These count positions. The twin's rows pass such a count if the real rows do.
_SPANS = {
    r"original_max_position_embeddings$": 32,
    r"position_buckets$|index_topk$": 16,
    r"window(_size)?$|local_(attention|radius)$|chunk_(size|length)$": 8,
    r"block_size$": 4,
}
_POSITIONS = re.compile(r"^(max_(.*_)?position_embeddings|n_positions|n_ctx|max_seq_len)$")
_MOST_POSITIONS = 1024
# While a config shrinks, this field holds what `per_layer_config` is made from.
_OVERRIDES = "_overrides"


class Kept(IntEnum):
    """What does not shrink. Each step suits more configs than the one before, and costs more."""

    NOTHING = 0
    HEAD_SIZES = 1
    WIDTHS = 2


def list_parts(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from list_parts(value)


def _list_integers(value: Any) -> list[int]:
    items = value if isinstance(value, list | tuple) else [value]
    return list(items) if all(type(item) is int for item in items) else []


def _find_size(config: Any, usual_name: str, pattern: re.Pattern[str]) -> int:
    """The field that transformers knows by `usual_name`, or else the largest of its kind, or 0."""
    fields = vars(config)
    usual = _list_integers(fields.get(config.attribute_map.get(usual_name, usual_name)))
    others = [n for name in fields if pattern.search(name) for n in _list_integers(fields[name])]
    return max(usual or others, default=0)


def list_special_tokens(config: Any) -> set[int]:
    fields = (field for part in list_parts(config) for field in vars(part).items())
    return {n for name, value in fields if _TOKEN.search(name) for n in _list_integers(value)}


def _renumber_tokens(config: Any) -> dict[int, int]:
    """Special tokens past the small vocabulary take its last free places."""
    special = list_special_tokens(config)
    free = (token for token in reversed(range(VOCABULARY)) if token not in special)
    return dict(zip(sorted(token for token in special if token >= VOCABULARY), free, strict=False))


def _list_overrides(config: Any) -> dict[int, dict[str, Any]]:
    """By layer, the fields in which it differs from the config."""
    layers = config.to_dict().get("per_layer_config", {}) if config.is_heterogeneous else {}
    return {int(layer): fields for layer, fields in layers.items()}


def _cut_layers(config: Any, repeats: int, fewest: int) -> None:
    """Keeps one layer of each kind that the config's lists tell apart, and at least `fewest`."""
    fields, depth = vars(config), _find_size(config, "num_hidden_layers", _DEPTH)
    overrides = fields.get(_OVERRIDES, {})
    lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple)}
    numbers = {
        name: value
        for name, value in lists.items()
        if _LAYER_NUMBERS.search(name) and len({*_list_integers(value)}) == len(value)
    }
    columns = {n: value for n, value in lists.items() if len(value) == depth and n not in numbers}
    firsts: dict[str, int] = {}
    for layer in range(depth):
        kind = [each[layer] for each in columns.values()] + [layer in n for n in numbers.values()]
        firsts.setdefault(repr((kind, overrides.get(layer))), layer)
    chosen = list(firsts.values())[:_MOST_KINDS_OF_LAYER]
    chosen = (chosen if len(chosen) > 1 else [*range(fewest)]) * repeats
    if len(chosen) < depth:
        fields |= {name: [column[layer] for layer in chosen] for name, column in columns.items()}
        for name, named in numbers.items():
            fields[name] = [place for place, layer in enumerate(chosen) if layer in named]
        if overrides:
            fields[_OVERRIDES] = {at: {**overrides.get(x, {})} for at, x in enumerate(chosen)}
        # A backbone's stages are then named anew.
        fields |= dict.fromkeys(fields.keys() & {"_out_features", "_out_indices"})
    for name, value in fields.items():
        if type(value) is int and _DEPTH.search(name):
            fields[name] = min(value, len(chosen) if value == depth else fewest * repeats)


@dataclass(frozen=True)
class _Scale:
    """How the numbers of one config shrink."""

    heads: int
    width: int
    kept: Kept
    # Of all parts of a composite config, since one part's fields may repeat another's width.
    widths: set[int]
    tokens: dict[int, int]
    length: float

    @property
    def head_size(self) -> float:
        return self.width / self.heads if self.heads else _HEAD_SIZE

    @property
    def new_width(self) -> int:
        head_size = self.head_size if self.kept else min(self.head_size, _HEAD_SIZE)
        return min(self.width, round(head_size) * min(self.heads or _HEADS, _HEADS))

    def _shrink_heads(self, name: str, count: int) -> int:
        if self.kept == Kept.WIDTHS or self.heads <= _HEADS or count <= 1:
            return count
        if _SHARED_HEADS.search(name) and count < self.heads:
            return _HEADS // 2
        return 1 << max(round(math.log2(count * _HEADS / self.heads)), 0)

    def _shrink_head_size(self, size: int) -> int:
        if self.kept or size <= _HEAD_SIZE or self.head_size <= _HEAD_SIZE:
            return size
        ratio = _HEAD_SIZE / self.head_size
        if size % self.head_size and self.head_size % size:
            # A size that the width does not decide may be a sum of others, which this keeps.
            ratio = 2.0 ** round(math.log2(ratio))
        return max(round(size * ratio / 2) * 2, 4)

    def _shrink_sections(self, sections: list[int]) -> list[int]:
        """They divide the pairs of a head's rotated features among the axes of a position."""
        ratio = self._shrink_head_size(2 * sum(sections)) / (2 * sum(sections))
        ends = [round(end * ratio) for end in accumulate(sections, initial=0)]
        return [end - start for start, end in pairwise(ends)]

    def _shrink_width(self, width: int) -> int:
        # Smaller numbers are factors and kernels.
        if self.kept == Kept.WIDTHS or width <= _HEAD_SIZE:
            return width
        if width == self.width or (width in self.widths and not self.kept):
            return min(width, self.new_width)
        scaled = round(width * self.new_width / self.width / 8) * 8
        return min(max(scaled, _HEAD_SIZE), 2 * self.new_width, width)

    def shrink(self, name: str, number: int) -> int:
        if _TOKEN.search(name):
            return self.tokens.get(number, number)
        if _HEAD_COUNT.search(name):
            return self._shrink_heads(name, number)
        if _HEAD_WIDTH.search(name):
            return self._shrink_head_size(number)
        for pattern, most in _CAPS.items():
            if re.search(pattern, name):
                return min(number, most)
        for pattern, most in _SPANS.items():
            if re.search(pattern, name):
                return min(number, most) if max(number, LENGTH + 1) <= self.length else number
        return self._shrink_width(number) if self.width and _WIDTH.search(name) else number

    def apply(self, fields: dict[Any, Any]) -> None:
        for name, value in fields.items():
            if isinstance(value, dict) and name != "label2id":
                self.apply(value)
            elif name == "mrope_section" and _list_integers(value):
                fields[name] = self._shrink_sections(value)
            elif isinstance(name, str) and (numbers := _list_integers(value)):
                shrunk = [self.shrink(name, number) for number in numbers]
                fields[name] = shrunk[0] if type(value) is int else type(value)(shrunk)


def _cut_positions(config: Any) -> None:
    """Tables and masks grow with this limit. Rotary frequencies do not, and depend on it."""
    fields = vars(config)
    for name, value in fields.items():
        if type(value) is int and _POSITIONS.search(name) and not fields.get("rope_parameters"):
            fields[name] = min(value, _MOST_POSITIONS)


def shrink(
    config: Any,
    length: float = math.inf,
    repeats: int = 1,
    kept: Kept = Kept.NOTHING,
    fewest_layers: int = 2,
) -> Any:
    """A small copy of `config`, for rows of `LENGTH` tokens that stand for rows of `length`."""
    small, tokens = copy.deepcopy(config), _renumber_tokens(config)
    # By identity, since one config may be both the encoder's and the decoder's.
    parts = list({id(part): part for part in list_parts(small)}.values())
    widths = [_find_size(part, "hidden_size", _WIDTH) for part in parts]
    for part, width in zip(parts, widths, strict=True):
        heads = _find_size(part, "num_attention_heads", _HEAD_COUNT)
        vars(part)[_OVERRIDES] = _list_overrides(part)
        _cut_layers(part, repeats, fewest_layers)
        _cut_positions(part)
        scale = _Scale(heads, width or max(widths), kept, set(widths), tokens, length)
        scale.apply(vars(part))
        part.per_layer_config = vars(part).pop(_OVERRIDES) or None
        # Training needs no cache, and some models size theirs by fields that others derive from.
        if getattr(part, "use_cache", False):
            part.use_cache = False
    return small


def propose(config: Any, length: float = math.inf, fewest_layers: int = 2) -> Iterator[Any]:
    """Small copies of `config`, the smallest first. Only running its model shows if one works."""
    if fewest_layers < 2:
        yield shrink(config, length, fewest_layers=fewest_layers)
    for kept in Kept:
        for repeats in (1, 2):
            yield shrink(config, length, repeats, kept)
