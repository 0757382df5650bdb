"""Runs transformers' own search on the host, with logits that come from a program."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from memopt.errors import MemoptError
from memopt.generating.scoring import CachedScorer, Entries, Row, WholeRowScorer
from memopt.log import hiding
from memopt.runtime.ranks import Ranks

_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.BEAM_SEARCH,
    GenerationMode.BEAM_SAMPLE,
)
_LACKED_SETTINGS = ("output_attentions", "output_hidden_states", "token_healing")
_ROWS = ("input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask")
# The arguments of `generate` that are neither a setting nor a tensor of the batch.
_HELPERS = {"logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer"}
_HELPERS |= {"tokenizer", "generation_config"}
# Ranks keep step by themselves.
_IGNORED = ("labels", "synced_gpus")


def find_generator(model: Any) -> Any:
    """The model of transformers, under any wrapper of PEFT's."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    name = type(inner).__name__
    if not isinstance(inner, GenerationMixin):
        raise MemoptError(f"{name} cannot generate; that takes a language model of transformers")
    if type(inner).generate is not GenerationMixin.generate:
        raise MemoptError(f"{name} has a generate method of its own, which memopt does not run")
    if inner.main_input_name != "input_ids":
        raise MemoptError(f"memopt generates from tokens, and {name} takes {inner.main_input_name}")
    return inner


def _refuse_lacking(config: GenerationConfig, others: Mapping[str, Any]) -> None:
    lacked = [name for name in _LACKED_SETTINGS if getattr(config, name)]
    lacked += [name for name in others if name not in (*_ROWS, *_HELPERS, "encoder_outputs")]
    if (mode := config.get_generation_mode()) not in _MODES:
        lacked.append(mode.value.replace("_", " "))
    if config.guidance_scale not in {None, 1}:
        lacked.append("guidance_scale")
    if config.cache_implementation == "quantized":
        lacked.append("cache_implementation='quantized'")
    if lacked:
        raise MemoptError(
            f"memopt's generation has no {lacked[0]}; it searches greedily, by sampling or with"
            " beams, from tokens alone"
        )


class _StandIn(torch.nn.Module, GenerationMixin):
    """What `generate` needs of a model. It gets whole rows, and keeps no cache on the host."""

    main_input_name, base_model_prefix = "input_ids", "model"
    device = torch.device("cpu")
    _optimize_model_for_decode = nullcontext

    def __init__(self, model: Any) -> None:
        super().__init__()
        inner = find_generator(model)
        self.config, self.generation_config = inner.config, inner.generation_config
        self.score: Callable[[list[Row], int], np.ndarray]
        self._max_length = 0

    def _prepare_generation_config(self, *given: Any, **settings: Any) -> Any:
        config, others = super()._prepare_generation_config(*given, **settings)
        _refuse_lacking(config, others)
        config.use_cache, config.cache_implementation, config.prefill_chunk_size = False, None, None
        return config, others

    def _prepare_generated_length(self, *given: Any, **settings: Any) -> Any:
        config = super()._prepare_generated_length(*given, **settings)
        self._max_length = config.max_length
        return config

    def prepare_inputs_for_generation(self, input_ids: Any, *_: Any, **kwargs: Any) -> Any:
        return {"input_ids": input_ids, **kwargs}

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        decoder_attention_mask: torch.Tensor | None = None,
        encoder_outputs: BaseModelOutput | None = None,
        **_: Any,
    ) -> CausalLMOutput:
        """In place of an encoder's result, each row has the number of its source."""
        mask = attention_mask if encoder_outputs is None else decoder_attention_mask
        kept = np.ones(input_ids.shape, bool) if mask is None else mask.numpy() != 0
        sources = [0] * len(kept) if encoder_outputs is None else encoder_outputs[0].tolist()
        rows = [Row(x[k], n) for x, k, n in zip(input_ids.numpy(), kept, sources, strict=True)]
        logits = self.score(rows, self._max_length - input_ids.shape[1])
        return CausalLMOutput(logits=torch.from_numpy(logits)[:, None])


def _clean(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in arguments.items() if x is not None and name not in _IGNORED}


def _resolve(stand_in: _StandIn, arguments: Mapping[str, Any]) -> Any:
    settings = {name: each for name, each in arguments.items() if name not in _HELPERS}
    return stand_in._prepare_generation_config(arguments.get("generation_config"), **settings)[0]


def check(model: torch.nn.Module, **arguments: Any) -> None:
    """Refuses a model or a setting that `generate` would."""
    _resolve(_StandIn(model), _clean(arguments))


def _check_tokens(tokens: np.ndarray, vocabulary: int) -> None:
    if vocabulary and len(wrong := tokens[(tokens < 0) | (tokens >= vocabulary)]):
        raise MemoptError(f"a row has the token {wrong[0]}, and the model has {vocabulary}")


def _check_rows(rows: list[Row], new_tokens: int, entries: Entries) -> None:
    lengths = [len(row.tokens) for row in rows]
    if min(lengths) == 0:
        raise MemoptError("a row's mask hides all of its tokens, so it has nothing to continue")
    # The last token is only written.
    if max(lengths) + new_tokens - 1 > entries.length:
        raise MemoptError(
            f"a row of {max(lengths)} tokens and {new_tokens} new ones does not fit the"
            f" {entries.length} that the program has room for; lower max_new_tokens, or compile"
            " it with a larger Generation"
        )
    _check_tokens(np.concatenate([row.tokens for row in rows]), entries.vocabulary)


def _pad_sources(rows: Mapping[str, Any], entries: Entries, pad: int) -> dict[str, np.ndarray]:
    port = entries.list_inputs("encode" if entries.has_cache else "reread")["input_ids"]
    tokens, length = rows["input_ids"].numpy(), port["shape"][1]
    mask = rows["attention_mask"].numpy() if "attention_mask" in rows else np.ones_like(tokens)
    if mask[:, length:].any():
        raise MemoptError(
            f"an input has {np.flatnonzero(mask.any(0))[-1] + 1} tokens, and the program has room"
            f" for {length}; cut it, or compile with a larger prompt_length"
        )
    _check_tokens(tokens, port.get("limit", 0))
    padding = ((0, 0), (0, max(length - tokens.shape[1], 0)))
    return {
        "input_ids": np.pad(tokens[:, :length], padding, constant_values=pad),
        "attention_mask": np.pad(mask[:, :length].astype(np.int64), padding),
    }


def _take_rows(arguments: dict[str, Any]) -> dict[str, torch.Tensor]:
    rows = {name: torch.as_tensor(arguments.pop(name)).cpu() for name in _ROWS if name in arguments}
    tokens = rows.get("input_ids", torch.empty(0))
    if tokens.dim() != 2 or tokens.numel() == 0 or tokens.is_floating_point():
        raise MemoptError("generate needs input_ids, as integers of [row, position]")
    for name, each in rows.items():
        like = rows.get(name.replace("attention_mask", "input_ids"), each)
        if each.shape != like.shape or len(each) != len(tokens):
            raise MemoptError(
                f"{name} has shape {list(each.shape)}, which does not suit its tokens"
            )
    return rows


def _search(
    stand_in: _StandIn, entries: Entries, rows: dict[str, Any], pad: int, arguments: dict[str, Any]
) -> Any:
    sources: dict[str, np.ndarray] = {}
    if stand_in.config.is_encoder_decoder:
        sources = _pad_sources(rows, entries, pad)
        numbers: Any = torch.arange(len(rows["input_ids"]))
        rows = {**rows, "encoder_outputs": BaseModelOutput(numbers)}
    scorer = (CachedScorer if entries.has_cache else WholeRowScorer)(entries, sources)

    def score(wanted: list[Row], new_tokens: int) -> np.ndarray:
        _check_rows(wanted, new_tokens, entries)
        return scorer.score(wanted)

    stand_in.score = score
    # The stand-in drops masked tokens, on either side.
    with hiding("transformers.generation.utils", "right-padding was detected"):
        return stand_in.generate(**rows, **arguments)


def _search_in_turns(
    stand_in: _StandIn,
    entries: Entries,
    rows: dict[str, Any],
    config: Any,
    arguments: dict[str, Any],
) -> Any:
    fills = (config.pad_token_id, config.eos_token_id, 0)
    pad = int(np.ravel(next(each for each in fills if each is not None))[0])
    count, copies = len(rows["input_ids"]), max(config.num_beams, config.num_return_sequences)
    size = min(max(entries.rows // copies, 1), entries.sources)
    if count <= size:
        return _search(stand_in, entries, rows, pad, arguments)
    if config.return_dict_in_generate or "streamer" in arguments:
        raise MemoptError(
            f"return_dict_in_generate and a streamer take the {size} rows that generate at once,"
            f" and not {count}"
        )
    results = []
    for start in range(0, count, size):
        own = dict(arguments)
        if allow := own.get("prefix_allowed_tokens_fn"):
            own["prefix_allowed_tokens_fn"] = lambda i, x, s=start, f=allow: f(s + i, x)
        part = {name: each[start : start + size] for name, each in rows.items()}
        results += _search(stand_in, entries, part, pad, own).unbind()
    return torch.nn.utils.rnn.pad_sequence(results, batch_first=True, padding_value=pad)


@contextmanager
def _keeping_step(ranks: Ranks, rows: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """With equal rows and equal draws, all processes take the same steps."""
    own = [zlib.crc32(each.numpy().tobytes()) for each in rows.values()]
    first, seed = ranks.share((own, int(torch.randint(2**62, ()))))
    if first != own:
        raise MemoptError(
            "the parameters are sharded, so every process must generate from the same rows"
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def generate(
    ranks: Ranks, model: torch.nn.Module, input_ids: torch.Tensor | None = None, **arguments: Any
) -> Any:
    """As `model.generate`, with the weights that the ranks' program has now.

    Rows for which the cache has no room wait for their turn.
    """
    stand_in, entries = _StandIn(model), Entries(ranks)
    arguments = _clean({"input_ids": input_ids, **arguments})
    config, rows = _resolve(stand_in, arguments), _take_rows(arguments)
    with _keeping_step(ranks, rows) if entries.keeps_step else nullcontext():
        return _search_in_turns(stand_in, entries, rows, config, arguments)
