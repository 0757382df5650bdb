"""What is measured: models, shapes, budgets and peers."""

from dataclasses import dataclass, field, replace

import families
from experts import scale_embeddings

BUDGETS = ("tight", "no-offload", "roomy")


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
    family: families.Family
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
    # In place of all that the model has.
    layers: int | None = None
    # Whether its random routers are made to spread tokens over the experts.
    spreads_tokens: bool = False
    # Whether the model comes with its experts in MXFP4.
    ships_mxfp4: bool = False
    changes: dict = field(default_factory=dict)
    # Of memopt's products; peers keep bf16.
    precision: str | None = None

    @property
    def config(self):
        depth = {"num_hidden_layers": self.layers} if self.layers else {}
        return self.family.config | self.changes | depth

    @property
    def flags(self):
        flags = (self.lora.flags if self.lora else []) + ([] if self.trains else ["--predict"])
        return flags + ([f"--precision={self.precision}"] if self.precision else [])

    def make_model(self):
        model = self.family.make_model(**self.config)
        return scale_embeddings(model) if self.spreads_tokens else model

    def make_batch(self):
        batch = self.family.make_batch(self.config, self.rows, self.length)
        return {name: column for name, column in batch.items() if self.trains or name != "labels"}

    def make_shallow(self):
        changes = self.family.shallow | self.changes
        # Large embeddings would hide what the layers add to them.
        return replace(self, layers=None, spreads_tokens=False, changes=changes)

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
            layers=None,
            changes=self.family.small,
        )


ATTENTION_LORA = Lora(8, ("q_lin", "k_lin", "v_lin", "out_lin"), head="classifier")
QLORA = Lora(
    16,
    ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    quantize="nf4",
)
LORA = replace(QLORA, quantize=None)
FUSED_LORA = Lora(16, ("qkv_proj", "o_proj", "gate_up_proj", "down_proj"))
# transformers joins each expert's gate and up projections, which then share an adapter.
EXPERT_LORA = Lora(16, ("q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj"))
EXPERT_QLORA = replace(EXPERT_LORA, quantize="nf4")
_DELTA_RULE = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
HYBRID_QLORA = replace(QLORA, targets=QLORA.targets + _DELTA_RULE)
UNSLOTH = ("unsloth", "unsloth-no-checkpointing")


def _sizes(*sizes):
    return dict(zip(BUDGETS, sizes, strict=True))


def _distilbert(name, budgets, **rest):
    return Workload(name, families.DISTILBERT, 16, 512, budgets, steps=200, warm_up=20, **rest)


def _long(name, family, rows, budgets, peer_gib):
    return Workload(name, family, rows, 4096, budgets, peer_gib=peer_gib, warm_up=10)


def _qlora(name, length, budgets, peers, family=families.LLAMA, **rest):
    recipe = {"steps": 7, "warm_up": 2, "lora": QLORA, "bitsandbytes": True}
    return Workload(name, family, 1, length, budgets, peers, **recipe | rest)


def _lora(name, family, rows, budgets, peers, peer_gib, lora=LORA):
    return Workload(name, family, rows, 4096, budgets, peers, peer_gib, 10, 3, lora)


def _experts(name, family, budgets, peer_gib, lora, peers=("checkpointing", "unsloth"), **rest):
    workload = _lora(name, family, 1, budgets, peers, peer_gib, lora)
    return replace(workload, spreads_tokens=True, **rest)


_USUAL = [
    _distilbert("distilbert", _sizes("1088MiB", "1664MiB", "3GiB")),
    _distilbert("distilbert-lora", _sizes("672MiB", "768MiB", "2GiB"), lora=ATTENTION_LORA),
    _distilbert(
        "distilbert-predict", {"tight": "min", "roomy": None}, peers=("eager",), trains=False
    ),
    Workload("roberta-1", families.ROBERTA, 1, 512, _sizes("3.5GiB", "6GiB", "6.5GiB"), peer_gib=8),
    Workload(
        "roberta-16", families.ROBERTA, 16, 512, _sizes("4.5GiB", "6GiB", "12GiB"), peer_gib=14
    ),
    _long("longformer", families.LONGFORMER, 2, _sizes("2GiB", "3GiB", "8GiB"), peer_gib=13),
    _long("bigbird", families.BIGBIRD, 1, _sizes("1.75GiB", "2.5GiB", "8GiB"), peer_gib=12),
    _long(
        "bigbird-seq2seq",
        families.BIGBIRD_SEQ2SEQ,
        1,
        _sizes("3.25GiB", "5GiB", "12GiB"),
        peer_gib=17,
    ),
    Workload(
        *("conv-lstm", families.CONV_LSTM, 64, 1000, _sizes("2.5GiB", "2.5GiB", "4.5GiB")),
        # torch.compile leaves a module that calls an LSTM as it is.
        peers=("eager", "checkpointing"),
        peer_gib=6,
    ),
    Workload(
        *("resnet50", families.RESNET, 128, 224, _sizes("2.5GiB", "2.5GiB", "6GiB")),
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
    _lora("qwen-4k", families.QWEN3_1_7B, 2, {"tight": "5GiB", "roomy": "16GiB"}, UNSLOTH, 32),
    _lora("gemma", families.GEMMA3_1B, 2, {"tight": "4GiB", "roomy": "12GiB"}, UNSLOTH, 26),
    _qlora(
        *("mistral", 16384, {"tight": "10GiB", "roomy": "16GiB"}, ("unsloth",)),
        family=families.MISTRAL_7B,
        peer_gib=24,
    ),
    _qlora(
        "mistral-unwindowed", 16384, {"roomy": "16GiB"}, (), families.UNWINDOWED_7B, peer_gib=24
    ),
    Workload(
        "modernbert", families.MODERNBERT, 2, 8192, {"tight": "8GiB"}, ("compile",), peer_gib=14
    ),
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
] + [_qlora("llama-fp8", 4096, {"roomy": "16GiB"}, (), precision="fp8")]
# These keep most of their memory on the host, and must be named too.
_STREAMED = [
    _qlora("llama-64k", 65536, {"tight": "8GiB", "roomy": "12GiB"}, (), steps=3, warm_up=1),
    _qlora("llama-128k", 131072, {"tight": "8GiB"}, (), steps=2, warm_up=1, host_budget="96GiB"),
    _qlora("llama-70b", 4096, {"tight": "12GiB", "roomy": "48GiB"}, (), families.LLAMA_70B),
    _qlora("llama-3gib", 4096, {"tight": "3GiB"}, ("unsloth",), peer_gib=12),
    Workload(
        *("llama-unquantized", families.LLAMA, 1, 8192, {"tight": "6GiB", "roomy": "24GiB"}),
        peers=("unsloth-offload",),
        peer_gib=8,
        steps=7,
        warm_up=2,
        lora=LORA,
    ),
    Workload(
        *("qwen-full", families.QWEN3_4B, 16, 2048, {"tight": "8GiB", "roomy": None}),
        peers=(),
        steps=5,
        warm_up=2,
    ),
]
# No kernel or price is tuned on these, so they show what a new model gets. They too must be named.
_HELD_OUT = [
    _lora(
        "gemma2", families.GEMMA2_2B, 1, {"tight": "8GiB", "roomy": None}, ("compile", *UNSLOTH), 44
    ),
    _lora(
        *("phi3", families.PHI3_MINI, 1, {"tight": "10GiB", "roomy": None}),
        *(("compile", *UNSLOTH), 32, FUSED_LORA),
    ),
    _lora("olmo2", families.OLMO2_1B, 2, {"roomy": None}, ("compile", *UNSLOTH), 26),
    Workload(
        "electra", families.ELECTRA_LARGE, 16, 512, {"roomy": None}, ("compile", "graphs"), 14
    ),
]
# These must be named because of their size: Unsloth's folders of them take 42 GB.
_LARGE = [
    _experts(
        *("experts", families.QWEN3_30B, {"tight": "6GiB", "roomy": "28GiB"}, 24, EXPERT_QLORA),
        peers=(),
    ),
    _experts(
        *("experts-8", families.QWEN3_30B, {"tight": "8GiB", "roomy": "28GiB"}, 26, EXPERT_QLORA),
        layers=8,
    ),
    _experts(
        "gpt-oss", families.GPT_OSS_20B, {"roomy": "16GiB"}, 66, EXPERT_LORA, ships_mxfp4=True
    ),
    _qlora(
        *("qwen3.5", 8192, {"roomy": "12GiB"}, ("checkpointing", "unsloth"), families.QWEN3_5_9B),
        lora=HYBRID_QLORA,
        peer_gib=42,
    ),
]
_ALL = _USUAL + _OTHERS + _STREAMED + _HELD_OUT + _LARGE
WORKLOADS = {workload.name: workload for workload in _ALL}
USUAL = [workload.name for workload in _USUAL]
