"""The options of finetune and plan. Those of planning and running are the tools' own flags."""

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
    lora_dropout: float
    lora_targets: Sequence[str]
    quantize: str
    no_double_quant: bool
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
    epochs: int
    seed: int
    no_shuffle: bool
    lr: float
    schedule: str
    warmup: int
    weight_decay: float
    save_every: int
    resume: bool
    adapter: str
    rendezvous: str
    check: bool


class Options(InputOptions, PlanOptions, RunOptions, total=False):
    tensorboard: bool
    allow_pickle: bool


# Those of the Hugging Face Trainer, where the tools have others or none.
DEFAULTS: Options = {"batch_size": 8, "epochs": 3, "seed": 42}
FULL_RATE = 5e-5
_LEAST = dict.fromkeys(
    ("batch_size", "steps", "epochs", "save_every", "gpus", "max_image_tokens"), 1
)
_LEAST |= dict.fromkeys(("seed", "lr", "warmup", "weight_decay"), 0)
_CHOICES = {"device": ("cuda", "cpu"), "schedule": ("linear", "cosine", "constant")}
PATHS = ("adapter", "chat_template")


def listed(value: str | Sequence[str]) -> list[str]:
    return value.split(",") if isinstance(value, str) else list(map(str, value))


def _clean(name: str, value: Any) -> Any:
    if name in PATHS or (name == "target" and Path(value).is_file()):
        return os.path.abspath(value)  # noqa: PTH100
    if Options.__annotations__[name] == Sequence[str]:
        return listed(value)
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
    for name in given.keys() & _CHOICES.keys():
        if given[name] not in _CHOICES[name]:
            choices = ", ".join(_CHOICES[name])
            raise MemoptError(f"{spell_flag(name)} takes {choices}, not {given[name]!r}")
    return cast(Options, given)


def spell_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spell_flags(options: Mapping[str, object], kind: type) -> list[str]:
    """The options that belong to `kind`, as a tool takes them."""
    flags = []
    for name in kind.__annotations__:
        value, flag = options.get(name), spell_flag(name)
        if value is True:
            flags.append(flag)
        elif isinstance(value, list):
            flags += [f"{flag}={item}" for item in value]
        elif value is not None:
            flags.append(f"{flag}={value}")
    return flags
