"""Finds a pretrained model's weights, in a form that the runtime reads."""

import functools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub
import safetensors.torch
import torch
import transformers

from memopt import cache
from memopt.compiling import say
from memopt.errors import MemoptError, attempt
from memopt.models.pretrained import Pretrained
from memopt.training.folders import WEIGHTS

_SAFE_FILES = "model*.safetensors"
_UNQUANTIZED = "give the unquantized model, with --quantize"


def _download(name: str, revision: str | None) -> Path:
    files = [_SAFE_FILES, f"{WEIGHTS}.index.json"]
    fetch = functools.partial(
        huggingface_hub.snapshot_download, name, revision=revision, allow_patterns=files
    )
    try:
        return Path(fetch())
    except (OSError, httpx.HTTPError) as error:
        # Given a commit, the library does not turn to its cache when the Hub is out of reach.
        with suppress(OSError):
            folder = Path(fetch(local_files_only=True))
            if any(folder.glob(_SAFE_FILES)) or any(folder.glob("pytorch_model*.bin")):
                return folder
        raise MemoptError(f"cannot download '{name}': {error}") from error


def _strip(name: str, model: Any) -> str:
    name = name.removeprefix(f"{model.base_model_prefix}.")
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _open_tensors(folder: Path, model: Any) -> dict[str, Any]:
    """By stripped name. A tensor is read only when it is sliced."""
    tensors: dict[str, Any] = {}
    for path in folder.glob(_SAFE_FILES):
        try:
            file: Any = safetensors.safe_open(path, "pt")
        except safetensors.SafetensorError as error:
            raise MemoptError(f"{path} is cut short or corrupt: {error}") from error
        tensors |= {_strip(key, model): file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    return tensors


def _list_new(source: Pretrained, model: Any) -> set[str]:
    """The parameters that a checkpoint of another task is bound to lack."""
    heads = source.list_new_modules(model)
    return {
        name
        for name, _ in model.named_parameters(remove_duplicate=False)
        if name.partition(".")[0] in heads or _strip(name, model).startswith("pooler.")
    }


def _find_misfits(folder: Path, source: Pretrained, model: Any) -> dict[str, str]:
    """Why the runtime could not take each of these parameters from the files as they are."""
    tensors, new = _open_tensors(folder, model), _list_new(source, model)
    reasons, found = {}, set()
    for name, weight in model.named_parameters(remove_duplicate=False):
        stored = tensors.get(_strip(name, model))
        if stored is not None or name in new:
            found.add(weight)
        # The runtime checks the shapes of quantized weights, which are packed.
        if stored is not None and not source.quantizer and stored.get_shape() != [*weight.shape]:
            reasons[name] = "has another shape"
    missing = (name for name, weight in model.named_parameters() if weight not in found)
    return reasons | dict.fromkeys(missing, "is missing")


def _refuse_made_up_body(source: Pretrained, model: Any, reasons: dict[str, str]) -> None:
    body = set(model.base_model.parameters())
    for name, reason in reasons.items():
        if model.get_parameter(name) in body:
            raise MemoptError(
                f"the weights of '{source.name}' do not match its config: '{name}' {reason}"
            )


def _is_usable(folder: Path, source: Pretrained) -> bool:
    """Whether the runtime can take the files as they are."""
    model = source.build_empty(untied=())
    misfits = _find_misfits(folder, source, model)
    if source.quantizer:
        _refuse_made_up_body(source, model, misfits)
        return True
    return not misfits


def _load(source: Pretrained, head: Any, config: Any, is_safe: bool) -> tuple[Any, dict[str, str]]:
    """The model, and why each parameter that transformers made up is not the checkpoint's."""
    with attempt(f"load the weights of '{source.name}'"):
        model, report = head.from_pretrained(
            source.name,
            config=config,
            revision=source.revision,
            use_safetensors=is_safe,
            trust_remote_code=False,
            # A head for other classes is replaced.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    reasons = dict.fromkeys(report["missing_keys"], "is missing")
    for name, stored, expected in report["mismatched_keys"]:
        reasons[name] = f"has shape {list(stored)}, not {list(expected)}"
    made_up = reasons.keys() - _list_new(source, model)
    return model, {name: reasons[name] for name, _ in model.named_parameters() if name in made_up}


def _convert(source: Pretrained, folder: Path, seed: int, is_safe: bool) -> None:
    head, config = source.head, source.config
    if source.is_joined:
        head, config = transformers.AutoModel, config.encoder
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model, made_up = _load(source, head, config, is_safe)
        _refuse_made_up_body(source, model, made_up)
        if source.is_joined:
            head, config = transformers.AutoModelForCausalLM, source.config.decoder
            decoder, _ = _load(source, head, config, is_safe)
            model = transformers.EncoderDecoderModel(source.config, model, decoder)
    # Under the names that the model has now, which transformers may have changed.
    state, own = model.state_dict(), (*model.named_parameters(), *model.named_buffers())
    weights = {name: state[name].contiguous() for name, _ in own if name in state}
    with attempt(f"write to {folder}"):
        safetensors.torch.save_file(weights, folder / WEIGHTS, {"random": ", ".join(made_up)})


def find_weights(source: Pretrained, seed: int, allows_pickle: bool) -> Path:
    """The checkpoint as it is, if the runtime can match its names; else a converted copy."""
    name = source.name
    if source.quantizer not in (None, "bitsandbytes"):
        raise MemoptError(f"'{name}' is quantized with {source.quantizer}; {_UNQUANTIZED}")
    folder = Path(name) if Path(name).is_dir() else _download(name, source.revision)
    is_safe = any(folder.glob(_SAFE_FILES))
    if not is_safe and not allows_pickle:
        raise MemoptError(
            f"'{name}' has no safetensors weights; if it has them as a pickle that you"
            " trust, add --allow-pickle"
        )
    if is_safe and not source.is_joined and _is_usable(folder, source):
        return folder.resolve()
    if source.quantizer:
        goal = "joined to a decoder" if is_safe else "read from a pickle"
        raise MemoptError(f"'{name}' is quantized, so it cannot be {goal}; {_UNQUANTIZED}")
    stamps = sorted((path.name, path.stat().st_mtime_ns) for path in folder.glob("*"))
    key = (os.fspath(folder.resolve()), stamps, source.config.to_json_string(), source.task, seed)
    converted = cache.fill("weights", key, lambda to: _convert(source, to, seed, is_safe))
    with safetensors.safe_open(converted / WEIGHTS, "pt") as file:
        if random := (file.metadata() or {}).get("random"):
            say(f"warning: '{name}' has no {source.task} head, so these are random: {random}")
    return converted


def list_untied(source: Pretrained, weights: Path) -> list[str]:
    """As in transformers, a parameter that is stored with values of its own is not tied."""
    model = source.build_empty(untied=())
    tensors = _open_tensors(weights, model)
    firsts: dict[torch.nn.Parameter, Any] = {}
    untied = []
    for name, weight in model.named_parameters(remove_duplicate=False):
        if (stored := tensors.get(_strip(name, model))) is not None:
            first = firsts.setdefault(weight, stored)
            if first is not stored and not torch.equal(first[:], stored[:]):
                untied.append(name)
    return untied
