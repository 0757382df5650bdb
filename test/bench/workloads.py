"""What is measured: models, batches, budgets and peers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import transformers

from long_models import join_bigbirds
from networks import ConvLstm, frame_rows, image_rows, resnet

BUDGETS = ("tight", "no-offload", "roomy")


@dataclass(frozen=True)
class Family:
    """An architecture. `shallow` and `small` are changes to its `config`."""

    make_model: Callable
    make_batch: Callable
    config: dict
    # For the check: two layers of the real width, and no dropout.
    shallow: dict
    small: dict
    small_length: int = 64
    # Matches the modules to recompute, where transformers has no switch for that.
    segments: str | None = None
    is_recurrent: bool = False
    note: str = ""


@dataclass(frozen=True)
class Lora:
    rank: int
    targets: tuple
    # Modules whose names end so are trained whole.
    head: str | None = None
    quantize: str | None = None

    @property
    def flags(self):
        flags = [f"--lora-rank={self.rank}", f"--lora-targets={','.join(self.targets)}"]
        flags += [f"--train=*{self.head}.*"] if self.head else []
        return flags + ([f"--quantize={self.quantize}"] if self.quantize else [])


@dataclass(frozen=True)
class Workload:
    name: str
    family: Family
    rows: int
    length: int
    # A size, or None for no limit, under names from BUDGETS.
    budgets: dict
    peers: tuple = ("eager", "checkpointing", "compile", "graphs")
    # About the most that a peer takes, which decides how many share the card while preparing.
    peer_gib: int = 4
    steps: int = 30
    warm_up: int = 5
    lora: Lora | None = None
    # Whether the peers keep quantized weights, in bitsandbytes.
    bitsandbytes: bool = False
    trains: bool = True
    host_budget: str | None = None
    changes: dict = field(default_factory=dict)

    @property
    def config(self):
        return self.family.config | self.changes

    @property
    def flags(self):
        return (self.lora.flags if self.lora else []) + ([] if self.trains else ["--predict"])

    def make_model(self):
        return self.family.make_model(**self.config)

    def make_batch(self):
        batch = self.family.make_batch(self.config, self.rows, self.length)
        return {name: column for name, column in batch.items() if self.trains or name != "labels"}

    def make_shallow(self):
        return replace(self, changes=self.family.shallow | self.changes)

    def make_small(self):
        """It takes the same paths through the benchmark, in seconds on a CPU."""
        return replace(
            self,
            rows=min(self.rows, 4),
            length=self.family.small_length,
            budgets={name: None if name == "roomy" else "min" for name in self.budgets},
            peer_gib=1,
            steps=5,
            warm_up=3,
            changes=self.family.small,
        )


def _from_config(head, **config):
    return head(head.config_class(**config))


def _draw_tokens(most, labels, config, rows, length):
    """Every row has padding, so that neither side can drop the mask."""
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(0))
    end = min(most, config.get("vocab_size", most))
    mask = torch.arange(length) < draw(length - 32, length, (rows, 1))
    ids, classes = draw(2, end, (rows, length)), draw(0, 2, (rows,))
    kinds = {"classes": classes, "tokens": ids, "targets": draw(2, end, (rows, length // 8))}
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": kinds[labels]}


def _draw_frames(_, rows, length):
    return frame_rows(rows, length)


def _draw_images(_, rows, size):
    return image_rows(rows, size, 1000)


def _draw_text(config, rows, length):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(0, config["vocab_size"], (rows, length), generator=generator)
    return {"input_ids": ids, "labels": ids}


def _join_bigbirds(**config):
    return join_bigbirds(
        lambda **role: transformers.BigBirdConfig(use_cache=False, **config, **role)
    )


_SHALLOW = {"num_hidden_layers": 2, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_SMALL = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}

DISTILBERT = Family(
    partial(_from_config, transformers.DistilBertForSequenceClassification),
    partial(_draw_tokens, 30522, "classes"),
    config={},
    shallow={"n_layers": 2, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    small={"vocab_size": 256, "dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 2},
)
ROBERTA = Family(
    partial(_from_config, transformers.RobertaForSequenceClassification, type_vocab_size=1),
    partial(_draw_tokens, 30522, "classes"),
    config={
        "vocab_size": 50265,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "max_position_embeddings": 514,
    },
    shallow=_SHALLOW,
    small=_SMALL,
)
LONGFORMER = Family(
    partial(_from_config, transformers.LongformerForSequenceClassification, type_vocab_size=1),
    partial(_draw_tokens, 50000, "classes"),
    config={"vocab_size": 50265, "max_position_embeddings": 4098, "attention_window": 512},
    shallow=_SHALLOW,
    small=_SMALL | {"attention_window": 16},
)
BIGBIRD = Family(
    partial(_from_config, transformers.BigBirdForMaskedLM, use_cache=False),
    partial(_draw_tokens, 50000, "tokens"),
    config={},
    shallow=_SHALLOW,
    small=_SMALL | {"block_size": 8},
    # Any shorter, and transformers would switch to full attention.
    small_length=96,
    note="The BigBird of transformers also fills a dense tensor of probabilities that training "
    "does not need, which inflates the peers' figures.",
)
BIGBIRD_SEQ2SEQ = replace(
    BIGBIRD, make_model=_join_bigbirds, make_batch=partial(_draw_tokens, 50000, "targets")
)
CONV_LSTM = Family(
    ConvLstm,
    _draw_frames,
    config={},
    shallow={},
    small={"width": 16},
    small_length=16,
    segments="front|recurrent",
    is_recurrent=True,
)
RESNET = Family(
    resnet,
    _draw_images,
    config={},
    shallow={"depths": [1, 1, 1, 1]},
    small={"depths": [1, 1], "hidden_sizes": [32, 64], "embedding_size": 16},
    small_length=32,
    segments=r".*\.layers\.\d+",
)
LLAMA = Family(
    partial(_from_config, transformers.LlamaForCausalLM, use_cache=False),
    _draw_text,
    config={
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rope_theta": 500000.0,
        "rms_norm_eps": 1e-5,
    },
    # With an eighth of the vocabulary, the weights take 0.5 GB, and the peer's logits fit.
    shallow={"num_hidden_layers": 2, "vocab_size": 16032},
    small=_SMALL | {"num_key_value_heads": 1},
)


def _decoder(head, config, changes=None):
    """`changes` suit the model to two layers and a small vocabulary."""
    changes = changes or {}
    return Family(
        partial(_from_config, head, use_cache=False),
        _draw_text,
        config,
        shallow=LLAMA.shallow | changes,
        small=LLAMA.small | {"head_dim": 32} | changes | _narrow_window(config),
    )


def _narrow_window(config):
    return {"sliding_window": 16} if config.get("sliding_window") else {}


def _shape(vocabulary, width, inner, layers, heads, key_heads, positions, **rest):
    return rest | {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": positions,
    }


_BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}
_LOW_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

QWEN3_1_7B = _decoder(
    transformers.Qwen3ForCausalLM,
    _shape(151936, 2048, 6144, 28, 16, 8, 40960, rope_theta=1e6, tie_word_embeddings=True),
)
GEMMA3_1B = _decoder(
    transformers.Gemma3ForCausalLM,
    _shape(262144, 1152, 6912, 26, 4, 1, 32768, head_dim=256, sliding_window=512),
    _BOTH_KINDS,
)
_MISTRAL = _shape(32000, 4096, 14336, 32, 32, 8, 32768, rms_norm_eps=1e-5)
MISTRAL_7B = _decoder(transformers.MistralForCausalLM, _MISTRAL | {"sliding_window": 4096})
UNWINDOWED_7B = _decoder(transformers.MistralForCausalLM, _MISTRAL | {"sliding_window": None})
GEMMA2_2B = _decoder(
    transformers.Gemma2ForCausalLM,
    _shape(256000, 2304, 9216, 26, 8, 4, 8192, head_dim=256, sliding_window=4096)
    # The default attention leaves out the soft cap.
    | {"attn_implementation": "eager"},
)
PHI3_MINI = _decoder(
    transformers.Phi3ForCausalLM,
    _shape(32064, 3072, 8192, 32, 32, 32, 4096, sliding_window=2047),
    _LOW_TOKENS,
)
OLMO2_1B = _decoder(
    transformers.Olmo2ForCausalLM,
    _shape(100352, 2048, 8192, 16, 16, 16, 4096, rope_theta=500000.0, rms_norm_eps=1e-6),
    _LOW_TOKENS,
)
MODERNBERT = Family(
    partial(_from_config, transformers.ModernBertForSequenceClassification),
    partial(_draw_tokens, 50000, "classes"),
    config={"classifier_pooling": "mean"},
    # Its first layer sees all, and its second has a window.
    shallow={"num_hidden_layers": 2},
    small=_SMALL | _LOW_TOKENS | {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 16},
)
ELECTRA_LARGE = Family(
    partial(_from_config, transformers.ElectraForSequenceClassification),
    partial(_draw_tokens, 30522, "classes"),
    config={
        "embedding_size": 1024,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
    },
    shallow=_SHALLOW,
    small=_SMALL | {"embedding_size": 64},
)

ATTENTION_LORA = Lora(8, ("q_lin", "k_lin", "v_lin", "out_lin"), head="classifier")
QLORA = Lora(
    16,
    ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    quantize="nf4",
)
LORA = replace(QLORA, quantize=None)
FUSED_LORA = Lora(16, ("qkv_proj", "o_proj", "gate_up_proj", "down_proj"))
UNSLOTH = ("unsloth", "unsloth-no-checkpointing")


def _sizes(*sizes):
    return dict(zip(BUDGETS, sizes, strict=True))


def _distilbert(name, budgets, **rest):
    return Workload(name, DISTILBERT, 16, 512, budgets, steps=200, warm_up=20, **rest)


def _long(name, family, rows, budgets, peer_gib):
    return Workload(name, family, rows, 4096, budgets, peer_gib=peer_gib, warm_up=10)


def _qlora(name, length, budgets, peers, family=LLAMA, **rest):
    recipe = {"steps": 7, "warm_up": 2, "lora": QLORA, "bitsandbytes": True}
    return Workload(name, family, 1, length, budgets, peers, **recipe | rest)


def _lora(name, family, rows, budgets, peers, peer_gib, lora=LORA):
    return Workload(name, family, rows, 4096, budgets, peers, peer_gib, 10, 3, lora)


_USUAL = [
    _distilbert("distilbert", _sizes("1088MiB", "1664MiB", "3GiB")),
    _distilbert("distilbert-lora", _sizes("672MiB", "768MiB", "2GiB"), lora=ATTENTION_LORA),
    _distilbert(
        "distilbert-predict", {"tight": "min", "roomy": None}, peers=("eager",), trains=False
    ),
    Workload("roberta-1", ROBERTA, 1, 512, _sizes("3.5GiB", "6GiB", "6.5GiB"), peer_gib=8),
    Workload("roberta-16", ROBERTA, 16, 512, _sizes("4.5GiB", "6GiB", "12GiB"), peer_gib=14),
    _long("longformer", LONGFORMER, 2, _sizes("2GiB", "3GiB", "8GiB"), peer_gib=13),
    _long("bigbird", BIGBIRD, 1, _sizes("1.75GiB", "2.5GiB", "8GiB"), peer_gib=12),
    _long("bigbird-seq2seq", BIGBIRD_SEQ2SEQ, 1, _sizes("3.25GiB", "5GiB", "12GiB"), peer_gib=17),
    Workload(
        *("conv-lstm", CONV_LSTM, 64, 1000, _sizes("2.5GiB", "2.5GiB", "4.5GiB")),
        # torch.compile leaves a module that calls an LSTM as it is.
        peers=("eager", "checkpointing"),
        peer_gib=6,
    ),
    Workload(
        *("resnet50", RESNET, 128, 224, _sizes("2.5GiB", "2.5GiB", "6GiB")),
        peers=(*Workload.peers, "compile-0.3"),
        peer_gib=7,
    ),
    _qlora(
        *("llama-4k", 4096, _sizes("6.5GiB", "8GiB", "16GiB")),
        peers=("eager", "checkpointing", "liger", *UNSLOTH),
        peer_gib=38,
    ),
    _qlora(
        *("llama-16k", 16384, _sizes("8GiB", "12GiB", "16GiB")),
        peers=("checkpointing", "liger", "unsloth"),
        peer_gib=41,
    ),
    _lora("qwen-4k", QWEN3_1_7B, 2, {"roomy": "16GiB"}, UNSLOTH, 32),
    _lora("gemma", GEMMA3_1B, 2, {"tight": "4GiB", "roomy": "12GiB"}, UNSLOTH, 26),
    _qlora("mistral", 16384, {"roomy": "16GiB"}, ("unsloth",), MISTRAL_7B, peer_gib=24),
    _qlora("mistral-unwindowed", 16384, {"roomy": "16GiB"}, (), UNWINDOWED_7B, peer_gib=24),
    Workload("modernbert", MODERNBERT, 2, 8192, {"tight": "8GiB"}, ("compile",), peer_gib=14),
]
# These have no peer, and run only when they are named.
_OTHERS = [
    _distilbert(
        f"distilbert-{encoding}",
        {"tight": "min"},
        peers=(),
        lora=replace(ATTENTION_LORA, quantize=encoding),
    )
    for encoding in ("int8", "nf4")
] + [
    _qlora(
        "llama-64k",
        65536,
        {"tight": "12GiB"},
        (),
        steps=3,
        warm_up=1,
        peer_gib=64,
        host_budget="20GiB",
    )
]
# No kernel or price is tuned on these, so they show what a new model gets. They too must be named.
_HELD_OUT = [
    _lora("gemma2", GEMMA2_2B, 1, {"roomy": None}, ("compile", *UNSLOTH), 38),
    _lora("phi3", PHI3_MINI, 1, {"roomy": None}, ("compile", *UNSLOTH), 32, FUSED_LORA),
    _lora("olmo2", OLMO2_1B, 2, {"roomy": None}, ("compile", *UNSLOTH), 26),
    Workload("electra", ELECTRA_LARGE, 16, 512, {"roomy": None}, ("compile", "graphs"), 14),
]
WORKLOADS = {workload.name: workload for workload in _USUAL + _OTHERS + _HELD_OUT}
USUAL = [workload.name for workload in _USUAL]
