"""The options of finetune and plan. Those of planning and running are the tools' own flags."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

from memopt.errors import MemoptError


class InputOptions(TypedDict, total=False):
    task: str
    text_column: Sequence[str]
    label_column: str
    classes: Sequence[str]
    encoding: str
    chat_template: str
    language: str
    batch_size: int
    max_length: int
    image_column: str
    max_image_tokens: int


class PlanOptions(TypedDict, total=False):
    budget: str
    host_budget: str
    target: str
    precision: str
    optimizer: str
    no_clip: bool
    loss: str
    lora_rank: int
    lora_alpha: float
    use_rslora: bool
    lora_dropout: float
    lora_targets: Sequence[str]
    quantize: str
    no_double_quant: bool
    no_quantize: Sequence[str]
    train: Sequence[str]
    freeze: Sequence[str]
    gpus: int
    sharding: str
    report: str


class StepOptions(PlanOptions, total=False):
    device: str
    seed: int


class Hyperparameters(TypedDict, total=False):
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    max_grad_norm: float


class RunOptions(Hyperparameters, total=False):
    device: str
    steps: int
    epochs: float
    seed: int
    no_shuffle: bool
    lr: float
    schedule: str
    warmup: float
    weight_decay: float
    save_every: int
    resume: bool
    adapter: str
    rendezvous: str
    check: bool


class LossOptions(TypedDict, total=False):
    class_weights: Sequence[str]
    beta: float


class EvalOptions(TypedDict, total=False):
    eval_split: float
    eval_every: int
    eval_on_start: bool
    metric: str
    patience: int
    generate: bool
    max_new_tokens: int


class Options(InputOptions, PlanOptions, RunOptions, LossOptions, EvalOptions, total=False):
    tensorboard: bool
    allow_pickle: bool


# Those of the Hugging Face Trainer, where the tools have others or none.
DEFAULTS: Options = {"batch_size": 8, "epochs": 3, "seed": 42}
FULL_RATE = 5e-5
_LEAST = dict.fromkeys(
    ("batch_size", "steps", "save_every", "gpus", "max_image_tokens", "eval_every", "patience"), 1
)
_LEAST |= {"max_new_tokens": 1}
_LEAST |= dict.fromkeys(("seed", "lr", "warmup", "weight_decay", "max_grad_norm"), 0)
# These lie above 0, and below the number here.
_BELOW = {"epochs": math.inf, "eval_split": 1, "beta": math.inf}
_CHOICES = {"device": ("cuda", "cpu"), "schedule": ("linear", "cosine", "constant")}
PATHS = ("adapter", "chat_template")


def listed(value: str | Sequence[str]) -> list[str]:
    return value.split(",") if isinstance(value, str) else list(map(str, value))


def _clean(name: str, value: Any) -> Any:
    if name in PATHS or (name == "target" and Path(value).is_file()):
        return os.path.abspath(value)  # noqa: PTH100
    if Options.__annotations__[name] == Sequence[str]:
        pairs = value.items() if isinstance(value, Mapping) else ()
        values = value.tolist() if hasattr(value, "tolist") else value
        return listed([f"{key}={float(each)}" for key, each in pairs] or values)
    if name in {"epochs", "warmup"} and isinstance(value, float) and value.is_integer():
        return int(value)
    # A number may be NumPy's.
    return (
        os.fspath(value)
        if isinstance(value, os.PathLike)
        else getattr(value, "item", lambda: value)()
    )


def clean_options(options: Mapping[str, object], *kinds: type) -> Options:
    """In the form that a run records. An option that is None or False is as if left out."""
    for name in options.keys() - {name for kind in kinds for name in kind.__annotations__}:
        raise TypeError(f"there is no option '{name}'")
    given = {n: _clean(n, v) for n, v in options.items() if v is not None and v is not False}
    for name in given.keys() & _LEAST.keys():
        value, kind = given[name], Options.__annotations__[name]
        if not isinstance(value, int | kind) or not _LEAST[name] <= value < 2**64:
            number = "a whole number" if kind is int else "a number"
            raise MemoptError(
                f"{spell_flag(name)} is {value!r}, and must be {number} of at least {_LEAST[name]}"
            )
    for name in given.keys() & _BELOW.keys():
        if not isinstance(value := given[name], int | float) or not 0 < value < _BELOW[name]:
            upper = f" and below {_BELOW[name]}" * math.isfinite(_BELOW[name])
            raise MemoptError(
                f"{spell_flag(name)} is {value!r}, and must be a number above 0{upper}"
            )
    if (warmup := given.get("warmup", 0)) > 1 and warmup % 1:
        raise MemoptError(f"--warmup is {warmup}, and must be whole steps, or a share below 1")
    for name in given.keys() & _CHOICES.keys():
        if given[name] not in _CHOICES[name]:
            choices = ", ".join(_CHOICES[name])
            raise MemoptError(f"{spell_flag(name)} takes {choices}, not {given[name]!r}")
    return cast(Options, given)


def spell_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _stabilize_target(target: str) -> str:
    try:
        name, rank, alpha = target.split(":")
        return f"{name}:{rank}:{float(alpha) * math.sqrt(int(rank))}"
    except ValueError:
        # It has no size of its own, or one that the compiler will refuse.
        return target


def _stabilize(options: Mapping[str, Any]) -> dict[str, Any]:
    """The compiler divides alpha by the rank, and rsLoRA by the rank's root."""
    if (rank := options.get("lora_rank")) is None:
        raise MemoptError("--use-rslora scales the adapters of --lora-rank; give that too")
    return {
        **options,
        "use_rslora": None,
        "lora_alpha": options.get("lora_alpha", rank) * math.sqrt(max(rank, 1)),
        "lora_targets": list(map(_stabilize_target, options.get("lora_targets", []))),
    }


def spell_flags(options: Mapping[str, object], kind: type) -> list[str]:
    """The options that belong to `kind`, as a tool takes them."""
    flags, options = [], _stabilize(options) if options.get("use_rslora") else options
    for name in kind.__annotations__:
        value, flag = options.get(name), spell_flag(name)
        if value is True:
            flags.append(flag)
        elif isinstance(value, list):
            flags += [f"{flag}={item}" for item in value]
        elif value is not None:
            flags.append(f"{flag}={value}")
    return flags
