"""Chooses the keys of sparse attention for all queries at once, where transformers loops."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _take_tokens(values: Tensor, places: Tensor) -> Tensor:
    return values.gather(1, places[..., None].expand(-1, -1, values.shape[-1]))


def _choose_blocks(layer: Any, hidden: Tensor, rotary: tuple[Tensor, ...], sees: Tensor) -> Tensor:
    """Each query keeps its best blocks of keys, and the keys after its last whole block.

    Blocks are counted over a row's tokens, so without its padding.
    """
    size, length = layer.compress_ratio, hidden.shape[1]
    count, is_token = length // size, sees.any(1)
    order = (torch.arange(length) + length * ~is_token).argsort(1)[:, : count * size]
    rotate = sys.modules[type(layer).__module__].apply_rotary_pos_emb

    heads = layer.index_qk_proj(hidden).unflatten(-1, (-1, layer.index_head_dim))
    queries = rotate(
        layer.q_layernorm(heads[:, :, :-1]), cos=rotary[0], sin=rotary[1], unsqueeze_dim=2
    )
    pooled = _take_tokens(heads[:, :, -1], order).unflatten(1, (count, size)).mean(2, keepdim=True)
    cos, sin = (_take_tokens(each, order[:, ::size]) for each in rotary)
    keys = rotate(layer.k_layernorm(pooled), cos=cos, sin=sin, unsqueeze_dim=2)
    scores = (queries.transpose(1, 2) @ keys.permute(0, 2, 3, 1)).relu().sum(1)

    whole = sees.sum(-1, keepdim=True) // size
    scores = scores.masked_fill(torch.arange(count) >= whole, -1)
    best = scores.topk(min(layer.block_topk, count)).indices
    is_best = torch.zeros_like(scores).scatter_add(
        -1, best, torch.ones_like(best, dtype=scores.dtype)
    )
    blocks = ((is_token.cumsum(1) - 1).clamp(min=0) // size)[:, None].expand_as(sees)
    return sees & ((blocks >= whole) | (is_best.gather(-1, blocks.clamp(max=count - 1)) > 0))


def _run_qwen4(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, ...],
    attention_mask: Tensor,
    past_key_values: None = None,
) -> Tensor:
    mask, (rows, length, _) = attention_mask, hidden_states.shape
    # Within its budget, a query keeps every key.
    if length <= layer.token_budget:
        return mask
    sees = (mask == 0 if mask.is_floating_point() else mask)[:, 0].expand(rows, -1, -1)
    with torch.no_grad():
        keeps = _choose_blocks(layer, hidden_states, position_embeddings, sees)[:, None]
    return mask.where(keeps, torch.finfo(mask.dtype).min) if mask.is_floating_point() else keeps


FORWARDS: dict[str, Callable[..., Any]] = {"Qwen4ExpTextQSAIndexer": _run_qwen4}
