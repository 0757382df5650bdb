"""What an adapter's folder says: the options that it implies, and what PEFT needs to load it."""

import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from memopt.data.tasks import Task
from memopt.errors import MemoptError, attempt
from memopt.log import say
from memopt.models import heads, shards
from memopt.options import Options
from memopt.training import folders, records

_PREFIX, FACTOR = "base_model.model.", ".lora_A.weight"
# What the runtime knows better than PEFT's config, since `--train` may add modules.
_OF_THE_RUN = ("modules_to_save", "inference_mode")
# PEFT loads no adapter on their `out_proj`, which transformers' fused kernels would pass by.
_TYPES_WITH_FUSED_OUTPUT = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def _read_config(folder: Path) -> dict[str, Any]:
    with attempt(f"read the adapter in {folder}"):
        return dict(json.loads((folder / folders.ADAPTER_CONFIG).read_bytes()))


def _find_size(config: dict[str, Any], target: str) -> tuple[int, float]:
    """Its rank and alpha."""

    def find(key: str, usual: str) -> float:
        patterns = (config.get(key) or {}).items()
        own = (x for each, x in patterns if target and re.fullmatch(rf"(.*\.)?({each})", target))
        return float(next(own, config[usual]))

    return int(find("rank_pattern", "r")), find("alpha_pattern", "lora_alpha")


def _list_targets(config: dict[str, Any], tensors: dict[str, shards.Stored]) -> list[str]:
    """The tensors' names do not say which weights of a module of experts are adapted."""
    targets = []
    for name, factor in tensors.items():
        if not name.endswith(FACTOR):
            continue
        module = name.removeprefix(_PREFIX).removesuffix(FACTOR).replace(".base_layer", "")
        has_experts = len(factor.describe()) > _find_size(config, module)[0]
        named = [
            (x, f"{module}.{x.rpartition('.')[2]}") for x in config.get("target_parameters") or []
        ]
        weights = [
            weight
            for each, weight in named
            if f".{weight}".endswith(f".{each}") and (has_experts or weight.endswith(".weight"))
        ]
        targets += weights or [module]
    return targets


def infer_options(given: str) -> Options:
    folder = Path(given)
    if not (folder / folders.ADAPTER).exists() and (folder / folders.ADAPTER_FOLDER).is_dir():
        folder /= folders.ADAPTER_FOLDER
    config = _read_config(folder)
    if config.get("use_dora"):
        raise MemoptError(
            f"the adapter in {folder} has use_dora; load it with PEFT, and give that model to"
            " memopt.finetune with tensors"
        )
    with attempt(f"read the adapter in {folder}"):
        tensors = shards.open_file(folder / folders.ADAPTER)
        names = [name.removeprefix(_PREFIX) for name in tensors]
        usual = _find_size(config, "")
        sizes = {target: _find_size(config, target) for target in _list_targets(config, tensors)}
        options: Options = {
            "adapter": str(folder),
            "lora_rank": usual[0],
            "lora_alpha": usual[1],
            "lora_dropout": float(config.get("lora_dropout") or 0),
            "lora_targets": [
                target.removesuffix(".weight") + f":{rank}:{alpha}" * ((rank, alpha) != usual)
                for target, (rank, alpha) in sizes.items()
            ],
        }
        if config.get("use_rslora"):
            options["use_rslora"] = True
        whole = [
            name
            for name in names
            if any(
                f".{name}".rpartition(".")[0].endswith(f".{each}")
                for each in config.get("modules_to_save") or []
            )
        ]
    if maker := find_run(str(folder)):
        whole += maker.options.get("train", [])
    return options | ({"train": whole} if whole else {})


def drop_own_dropout(options: Options) -> Options:
    """That which the starting adapter has brought, but no other."""
    own = _read_config(Path(options["adapter"])).get("lora_dropout")
    return options | {"lora_dropout": 0.0} if options.get("lora_dropout") == own else options


def _choose_rate(config: Any) -> Options:
    """A step moves a layer's result in proportion to its width. See docs/lora.md."""
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    width = getattr(text, "hidden_size", None)
    return {"lr": min(1 / width, 3e-3) if isinstance(width, int) and width > 0 else 1e-3}


def choose_defaults(config: Any) -> Options:
    if getattr(config, "model_type", None) in _TYPES_WITH_FUSED_OUTPUT:
        return _choose_rate(config) | {"lora_targets": ["all-linear", "!out_proj"]}
    return _choose_rate(config)


def find_run(adapter: str) -> records.Record | None:
    """The record of the run that made an adapter, which has the order of its head's classes."""
    folder = Path(adapter)
    return records.read(folder.parent if folder.name == folders.ADAPTER_FOLDER else folder)


def _amend(out: Path, fields: dict[str, Any]) -> None:
    text, path = json.dumps(_read_config(out) | fields, indent=2), out / folders.ADAPTER_CONFIG
    with attempt(f"write {path}"):
        (new := path.with_suffix(".partial")).write_text(text + "\n")
        new.replace(path)


def mark_stabilized(out: Path) -> None:
    """The runtime writes the alphas that give the adapters' scales without rsLoRA."""
    config = _read_config(out)

    def convert(target: str) -> float:
        rank, alpha = _find_size(config, target)
        # A scale has only the digits of fp32.
        return float(f"{alpha / math.sqrt(rank):.7g}")

    alphas = {each: convert(each) for each in config["rank_pattern"] | config["alpha_pattern"]}
    own = {target: alpha for target, alpha in alphas.items() if alpha != convert("")}
    _amend(out, {"use_rslora": True, "lora_alpha": convert(""), "alpha_pattern": own})


def _name_task(task: Task) -> str | None:
    if task.has_classes and not task.reads_media:
        return "SEQ_CLS" if task.labels_rows else "TOKEN_CLS"
    return "CAUSAL_LM" if task.is_causal else {Task.SEQ2SEQ: "SEQ_2_SEQ_LM"}.get(task)


def _list_modules(out: Path, record: records.Record, model: Any) -> dict[str, Any]:
    """The runtime knows only the modules that a step runs, and not how their loaders differ."""
    config, saved = _read_config(out), shards.open_file(out / folders.ADAPTER)
    whole = config.get("modules_to_save") or []
    if Task(str(record.task)).has_classes:
        # PEFT copies a task's head as one module.
        new = heads.list_new_modules(model)
        whole = sorted({top if (top := n.partition(".")[0]) in new else n for n in whole})
    elif not record.vocabulary:
        # transformers would not load these, and both load what is not listed.
        whole = []
    unused = [
        name
        for name, _ in model.named_modules()
        if any(f".{name}".endswith(f".{target}") for target in config["target_modules"])
        if f"{_PREFIX}{name}{FACTOR}" not in saved
    ]
    return {"modules_to_save": whole or None, "exclude_modules": unused or None}


def _name_routers(config: dict[str, Any], model: Any) -> dict[str, Any]:
    """PEFT adapts a module that is no linear layer to it, such as a router, by its weight."""
    modules = dict(model.named_modules())
    plain = (torch.nn.Linear.forward, transformers.Conv1D.forward)
    others = [
        name
        for name in config["target_modules"]
        if name in modules and type(modules[name]).forward not in plain
    ]
    if not others:
        return {}
    return {
        "target_modules": [name for name in config["target_modules"] if name not in others],
        "target_parameters": [
            *(config["target_parameters"] or []),
            *(f"{x}.weight" for x in others),
        ],
        "lora_dropout": 0.0,
    }


def describe_base(out: Path, record: records.Record, model: Any) -> None:
    task = _name_task(Task(str(record.task)))
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    # By that task, PEFT would build another class than the adapter's.
    task = None if record.has_tower and causal is not type(model) else task
    kind = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    fields = {"base_model_name_or_path": record.model, "revision": record.revision}
    fields |= {"task_type": task} | _list_modules(out, record, model)
    config = _read_config(out)
    fields |= _name_routers(config, model)
    if model.config.model_type in _TYPES_WITH_FUSED_OUTPUT and any(
        name.endswith("out_proj") for name in config["target_modules"]
    ):
        say("warning: PEFT loads no adapter on the out_proj of such a model; use memopt merge")
    _amend(out, {**fields, "auto_mapping": None if task else kind})


def list_active(model: Any) -> list[str]:
    """A property of PEFT's models, and a method of those that transformers has given adapters."""
    active = getattr(model, "active_adapters", model.peft_config)
    return list(active() if callable(active) else active)


def check_wrapped(model: Any) -> None:
    if len(names := list_active(model)) > 1:
        raise MemoptError(
            f"the adapters {', '.join(names)} are all active, and a run saves one; choose it with"
            " set_adapter"
        )


def describe_as_wrapped(out: Path, model: Any) -> None:
    """A graph does not show all of PEFT's options: rsLoRA, or that PiSSA changed the base."""
    own = model.peft_config[list_active(model)[0]]
    with tempfile.TemporaryDirectory() as folder:
        own.save_pretrained(folder)
        fields = _read_config(Path(folder))
    _amend(out, {key: x for key, x in fields.items() if key not in _OF_THE_RUN and x is not None})
