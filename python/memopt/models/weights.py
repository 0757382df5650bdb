"""Finds a pretrained model's weights, and maps them to its names for the runtime."""

import copy
import functools
import json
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
from memopt.errors import MemoptError, attempt
from memopt.log import say
from memopt.models import encodings, heads, shards
from memopt.models.checkpoints import Checkpoint, Join
from memopt.models.encodings import UNQUANTIZED, Encoding
from memopt.models.packed import Packed
from memopt.models.pretrained import Pretrained
from memopt.models.shards import WEIGHTS, Stored

# What a model has beside its weights, its config and what its tokenizer saves.
COMPANIONS = (
    *("generation_config.json", "*processor_config.json", "normalizer.json"),
    *("spiece.model", "tokenizer.model", "sentencepiece*.model", "LICENSE*", "NOTICE*"),
)
_MAP = "weights.map"


def find_folder(source: Pretrained) -> Path:
    if Path(source.name).is_dir():
        return Path(source.name).resolve()
    fetch = functools.partial(
        huggingface_hub.snapshot_download,
        source.name,
        revision=source.revision,
        allow_patterns=["model*.safetensors", shards.INDEX, *COMPANIONS],
    )
    try:
        return Path(fetch())
    except (OSError, httpx.HTTPError) as error:
        # Given a commit, the library does not turn to its cache when the Hub is out of reach.
        with suppress(OSError):
            folder = Path(fetch(local_files_only=True))
            if shards.has_weights(folder) or any(folder.glob("pytorch_model*.bin")):
                return folder
        raise MemoptError(f"cannot download '{source.name}': {error}") from error


def _list_new(source: Pretrained, model: Any) -> set[str]:
    """The parameters that a checkpoint of another task is bound to lack."""
    modules, pooler = source.list_new_modules(model), f"{model.base_model_prefix}.pooler."
    return {
        name
        for name, _ in model.named_parameters(remove_duplicate=False)
        if name.partition(".")[0] in modules or name.startswith(("pooler.", pooler))
    }


def _describe_mismatch(stored: Any, expected: Any) -> str:
    return f"has shape {list(stored)}, not {list(expected)}"


def _explain_absence(checkpoint: Checkpoint, name: str) -> str:
    module = name.rpartition(".")[0] + "."
    other = next((each.name for each in checkpoint.spare if each.name.startswith(module)), None)
    return f"is missing, and transformers has no place for '{other}'" if other else "is missing"


def _find_misfits(checkpoint: Checkpoint, source: Pretrained, model: Any) -> dict[str, str]:
    """Why the checkpoint cannot give each of these parameters."""
    new, reasons, found = _list_new(source, model), {}, set()
    for name, weight in model.named_parameters(remove_duplicate=False):
        stored = checkpoint.described.get(name)
        if stored is not None or name in new:
            found.add(weight)
        if stored is not None and name not in new and stored.shape != weight.shape:
            reasons[name] = _describe_mismatch(stored.shape, weight.shape)
    missing = (name for name, weight in model.named_parameters() if weight not in found)
    return reasons | {name: _explain_absence(checkpoint, name) for name in missing}


def _refuse_made_up_body(source: Pretrained, model: Any, reasons: dict[str, str]) -> None:
    body = set(model.base_model.parameters())
    for name, reason in reasons.items():
        if model.get_parameter(name) in body:
            raise MemoptError(
                f"the weights of '{source.name}' do not match its config: '{name}' {reason}"
            )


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
        reasons[name] = _describe_mismatch(stored, expected)
    made_up = reasons.keys() - _list_new(source, model)
    return model, {name: reasons[name] for name, _ in model.named_parameters() if name in made_up}


def _complete(source: Pretrained, folder: Path, seed: int, is_safe: bool) -> None:
    """Has transformers read a pickle, or make what the checkpoint lacks."""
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
    state, own = model.state_dict(), (*model.named_parameters(), *model.named_buffers())
    weights = {name: state[name].contiguous() for name, _ in own if name in state}
    weights = transformers.core_model_loading.revert_weight_conversion(model, weights)
    with attempt(f"write to {folder}"):
        weights = {name: each.contiguous() for name, each in weights.items()}
        safetensors.torch.save_file(weights, folder / WEIGHTS, {"random": ", ".join(made_up)})


def _stamp(folder: Path) -> tuple[str, list[tuple[str, int, int]]]:
    files = [path for path in folder.glob("*") if path.suffix in {".safetensors", ".bin"}]
    return os.fspath(folder), sorted(
        (p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in files
    )


def _open_checkpoint(
    source: Pretrained, folder: Path, seed: int, allows_pickle: bool
) -> Checkpoint:
    """The checkpoint as it is, if it has all that the model needs; else a completed copy."""
    name, is_safe, model = source.name, shards.has_weights(folder), source.build_empty(untied=())
    if not is_safe and not allows_pickle:
        raise MemoptError(
            f"'{name}' has no safetensors weights; if it has them as a pickle that you"
            " trust, add --allow-pickle"
        )
    if is_safe and not source.is_joined:
        checkpoint = Checkpoint(folder, model, source.quantization)
        misfits = _find_misfits(checkpoint, source, model)
        if source.quantization:
            _refuse_made_up_body(source, model, misfits)
        if source.quantization or not misfits:
            return checkpoint
    if source.quantization:
        goal = "joined to a decoder" if is_safe else "read from a pickle"
        raise MemoptError(f"'{name}' is quantized, so it cannot be {goal}; {UNQUANTIZED}")
    key = (_stamp(folder), source.config.to_json_string(), source.task, seed, "as saved")
    completed = cache.fill("weights", key, lambda to: _complete(source, to, seed, is_safe))
    with safetensors.safe_open(completed / WEIGHTS, "pt") as file:
        if random := (file.metadata() or {}).get("random"):
            say(f"warning: '{name}' has no {source.task} head, so these are random: {random}")
    return Checkpoint(completed, model)


def _grow(stored: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """New tokens start at the mean of the others, so that they take no probability from them."""
    axis = next(axis for axis, size in enumerate(shape) if size != stored.shape[axis])
    total = sum(rows.sum(axis, True, dtype=torch.float32) for rows in stored.split(4096, axis))
    mean = torch.as_tensor(total / stored.shape[axis]).to(stored.dtype)
    added = mean.repeat_interleave(shape[axis] - stored.shape[axis], axis)
    return torch.cat([stored, added], axis)


def _refuse_unknown_method(source: Pretrained) -> None:
    if source.quantization:
        with attempt(f"read the quantization_config of '{source.name}'"):
            encodings.refuse_unknown(source.name, source.quantization)


def expect_encodings(source: Pretrained, model: Any) -> dict[str, Encoding]:
    """Without a download: as a folder's weights have them, or else as its config suggests."""
    _refuse_unknown_method(source)
    if not source.quantization or source.is_joined:
        return {}
    if shards.has_weights(folder := Path(source.name)):
        return Checkpoint(folder, model, source.quantization).find_encodings()
    with attempt(f"read the quantization_config of '{source.name}'"):
        return encodings.guess(model, source.quantization, source.stored_dtype)


def _list_tensors(name: str, weight: Stored | Packed) -> dict[str, Stored]:
    """Those of a weight, by the names that go with `name`, which ends as its own does."""
    if isinstance(weight, Stored):
        return {name: weight}
    stem, start = name[: name.rfind(".") + 1], weight.name.rfind(".") + 1
    return {stem + each.name[start:]: each for each in weight.parts.values()}


class Weights:
    """What a model starts from. None of it is copied, but for tensors that change their form."""

    def __init__(self, source: Pretrained, seed: int, allows_pickle: bool = False) -> None:
        _refuse_unknown_method(source)
        self.source, self.folder = source, find_folder(source)
        stored = copy.deepcopy(source)
        stored.resize(source.stored_vocabulary or source.vocabulary)
        for config in stored.list_text_configs():
            if (getattr(config, "pad_token_id", None) or 0) >= stored.vocabulary > 0:
                config.pad_token_id = None
        self.checkpoint = _open_checkpoint(stored, self.folder, seed, allows_pickle)
        self.model = source.build_empty(self._list_untied())
        self._state = self.model.state_dict()
        replaced = heads.list_class_parameters(self.model) if source.replaces_head else []
        new = _list_new(source, self.model)
        # The model's names for what it takes from the checkpoint.
        self.names = [
            name
            for name in self.checkpoint.described
            if name not in replaced
            if name not in new or not self._changes_shape(name)
        ]
        # Those that a program can keep as they are stored.
        taken, found = set(self.names), self.checkpoint.find_encodings()
        self.encodings = {
            name: each for name, each in found.items() if name in taken and not self._is_grown(name)
        }

    def _changes_shape(self, name: str) -> bool:
        return bool(self.checkpoint.described[name].shape != self._state[name].shape)

    def _is_grown(self, name: str) -> bool:
        return bool(self.source.stored_vocabulary) and self._changes_shape(name)

    def _list_untied(self) -> list[str]:
        """As in transformers, a parameter that is stored with values of its own is not tied."""
        firsts: dict[torch.nn.Parameter, str] = {}
        untied, read = [], self.checkpoint.read
        for name, weight in self.source.build_empty(()).named_parameters(remove_duplicate=False):
            if name in self.checkpoint.described:
                first = firsts.setdefault(weight, name)
                if first != name and not torch.equal(read(first), read(name)):
                    untied.append(name)
        return untied

    def read(self, name: str) -> torch.Tensor:
        values = self.checkpoint.read(name)
        return _grow(values, self._state[name].shape) if self._is_grown(name) else values

    def _find_join(self, name: str) -> Join | None:
        stored = self.checkpoint.direct.get(name)
        # The runtime finds a quantized weight's tensors by how their names end.
        if isinstance(stored, Packed) and stored.name.split(".")[-1] != name.rsplit(".", 1)[-1]:
            return Join([stored])
        return self.checkpoint.joins.get(name)

    def _write_map(self, folder: Path) -> None:
        checkpoint = self.checkpoint
        files: dict[str, dict[str, str]] = {}
        joins: dict[str, dict[str, object]] = {}
        copied = checkpoint.fused.keys() - checkpoint.joins.keys()
        made = [name for name in self.names if name in copied or self._is_grown(name)]
        # Tied weights have been compared, so the runtime gets one name of each.
        tensors = self.model.state_dict(keep_vars=True)
        for name in {tensors[name]: name for name in reversed(self.names)}.values():
            if name in made:
                continue
            if join := self._find_join(name):
                weights = {f"{name}/{each.name}": each for each in join.pieces}
                joins[name] = {"pieces": list(weights), "transposed": join.is_transposed}
            else:
                weights = {name: checkpoint.direct[name]}
            for own, weight in weights.items():
                for part, each in _list_tensors(own, weight).items():
                    files.setdefault(os.fspath(each.path), {})[part] = each.name
        if made:
            files[WEIGHTS] = {name: name for name in made}
            forms = {name: self._state[name].to(checkpoint.described[name].dtype) for name in made}
            with attempt(f"write to {folder}"), shards.write(folder, forms) as put:
                for name in made:
                    put(name, self.read(name))
        fields = {"name": self.source.name, "files": files, "joins": joins}
        method = {"quantization_config": self.source.quantization or {}}
        (folder / _MAP).write_text(json.dumps(fields | method))

    def find_map(self) -> Path:
        """The file that memopt-run takes as --weights."""
        shapes = [(name, self._state[name].shape) for name in self.names]
        source, stamp = self.source, _stamp(self.checkpoint.folder)
        key = (source.name, source.quantization, stamp, shapes, transformers.__version__)
        return cache.fill("maps", key, self._write_map) / _MAP
