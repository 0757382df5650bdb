"""A model from the Hugging Face Hub or a folder: its config, tokenizer, graph and weights."""

import copy
import functools
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub
import safetensors.torch
import torch
import transformers

from memopt import cache
from memopt.errors import MemoptError
from memopt.tasks import Task

_HEADS = {
    Task.CLASSIFICATION: "AutoModelForSequenceClassification",
    Task.TAGGING: "AutoModelForTokenClassification",
    Task.MASKED_LM: "AutoModelForMaskedLM",
    Task.CAUSAL_LM: "AutoModelForCausalLM",
    Task.CHAT: "AutoModelForCausalLM",
    Task.SEQ2SEQ: "AutoModelForSeq2SeqLM",
}


def _load(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise MemoptError(f"cannot load '{name}': {error}") from error


def _download(name: str, revision: str | None) -> Path:
    files = ["model*.safetensors", "model.safetensors.index.json"]
    fetch = functools.partial(
        huggingface_hub.snapshot_download, name, revision=revision, allow_patterns=files
    )
    try:
        return Path(fetch())
    except (OSError, httpx.HTTPError) as error:
        # Given a commit, the library does not turn to its cache when the Hub is out of reach.
        with suppress(OSError):
            folder = Path(fetch(local_files_only=True))
            if any(folder.glob(files[0])) or any(folder.glob("pytorch_model*.bin")):
                return folder
        raise MemoptError(f"cannot download '{name}': {error}") from error


def _read_shapes(path: Path) -> dict[str, list[int]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise MemoptError(f"{path} is cut short or corrupt: {error}") from error


def load_config(name: str, revision: str | None = None) -> Any:
    return _load(transformers.AutoConfig, name, revision=revision)


def load_tokenizer(name: str, task: Task | None = None, revision: str | None = None) -> Any:
    # Byte-level tokenizers need this to take a text that is split into words.
    options = {"add_prefix_space": True} if task == Task.TAGGING else {}
    tokenizer = _load(transformers.AutoTokenizer, name, revision=revision, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if tokenizer.pad_token is None:
        raise MemoptError(f"the tokenizer of '{name}' has neither a padding nor an end token")
    return tokenizer


def find_length_limit(config: Any, tokenizer: Any = None) -> int:
    limits = [getattr(tokenizer, "model_max_length", None), 2**31 - 1]
    limits.append(getattr(config, "max_position_embeddings", None))
    return min(limit for limit in limits if limit)


def find_length_multiple(config: Any) -> int:
    """Sparse attention would pad to this anyway."""
    if getattr(config, "attention_type", None) == "block_sparse":
        return int(config.block_size)
    window = getattr(config, "attention_window", 8)
    return int(max(window) if isinstance(window, list) else window)


@dataclass
class Pretrained:
    name: str
    task: Task
    config: Any
    # The Hub's commit, which a folder lacks.
    revision: str | None
    # A sequence-to-sequence model that is two copies of an encoder.
    is_joined: bool = False

    @classmethod
    def configure(
        cls,
        name: str,
        task: Task,
        length: int,
        classes: list[str],
        tokenizer: Any = None,
        revision: str | None = None,
    ) -> "Pretrained":
        config = load_config(name, revision)
        revision = None if Path(name).is_dir() else config._commit_hash
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_token_id if tokenizer else 0
        if task.has_classes:
            config.id2label = dict(enumerate(classes))
            config.label2id = {label: index for index, label in enumerate(classes)}
            config.problem_type = "single_label_classification"
        # transformers would make this switch itself, in the middle of the export.
        is_sparse = getattr(config, "attention_type", None) == "block_sparse"
        if is_sparse and length <= (5 + 2 * config.num_random_blocks) * config.block_size:
            config.attention_type = "original_full"
        if task != Task.SEQ2SEQ or config.is_encoder_decoder:
            return cls(name, task, config, revision)
        decoder = copy.deepcopy(config)
        if is_sparse:
            decoder.attention_type = "original_full"
        joined = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(config, decoder)
        joined.pad_token_id = config.pad_token_id
        joined.decoder_start_token_id = tokenizer.cls_token_id if tokenizer else 0
        joined.eos_token_id = tokenizer.sep_token_id if tokenizer else 0
        return cls(name, task, joined, revision, is_joined=True)

    def build_empty(self) -> Any:
        head = getattr(transformers, _HEADS[self.task])
        try:
            with torch.device("meta"):
                model = head.from_config(self.config, dtype=torch.float32, trust_remote_code=False)
        except ValueError as error:
            raise MemoptError(f"transformers has no {self.task} model for '{self.name}'") from error
        self.config.architectures = [type(model).__name__]
        return model

    def list_new_modules(self, model: Any) -> list[str]:
        """The modules that the task puts on top of the checkpoint's model."""
        owners = {name.partition(".")[0] for name, _ in model.named_parameters()}
        return sorted(owners - {model.base_model_prefix}) if self.task.has_classes else []

    def find_weights(self, model: Any, seed: int, allows_pickle: bool) -> Path:
        """The checkpoint as it is, if the runtime can match its names; else a converted copy."""
        folder = (
            Path(self.name) if Path(self.name).is_dir() else _download(self.name, self.revision)
        )
        is_safe = any(folder.glob("model*.safetensors"))
        if not is_safe and not allows_pickle:
            raise MemoptError(
                f"'{self.name}' has no safetensors weights; if it has them as a pickle that you"
                " trust, add --allow-pickle"
            )
        if not self.is_joined and self._has_all_weights(folder, model):
            return folder.resolve()
        stamps = sorted((path.name, path.stat().st_mtime_ns) for path in folder.glob("*"))
        key = (os.fspath(folder.resolve()), stamps, self.config.to_json_string(), self.task, seed)
        return cache.fill("weights", key, lambda to: self._convert(to, seed, is_safe))

    def _has_all_weights(self, folder: Path, model: Any) -> bool:
        def strip(name: str) -> str:
            name = name.removeprefix(f"{model.base_model_prefix}.")
            return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

        shapes: dict[str, list[int]] = {}
        for path in folder.glob("model*.safetensors"):
            shapes |= {strip(key): shape for key, shape in _read_shapes(path).items()}
        if shapes and hasattr(self.config, "quantization_config"):
            return True
        new = self.list_new_modules(model)
        found: dict[torch.nn.Parameter, bool] = {}
        for name, weight in model.named_parameters(remove_duplicate=False):
            shape = shapes.get(strip(name))
            if shape not in (None, list(weight.shape)):
                return False
            is_new = name.partition(".")[0] in new or strip(name).startswith("pooler.")
            found[weight] = found.get(weight, False) or shape is not None or is_new
        return bool(shapes) and all(found.values())

    def _convert(self, folder: Path, seed: int, is_safe: bool) -> None:
        load = functools.partial(
            _load, name=self.name, revision=self.revision, use_safetensors=is_safe
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            if self.is_joined:
                model = transformers.EncoderDecoderModel(
                    self.config,
                    load(transformers.AutoModel, config=self.config.encoder),
                    load(transformers.AutoModelForCausalLM, config=self.config.decoder),
                )
            else:
                head = getattr(transformers, _HEADS[self.task])
                model = load(head, config=self.config, ignore_mismatched_sizes=True)
        # Under the names that the model has now, which transformers may have changed.
        weights = {name: each.detach().contiguous() for name, each in model.named_parameters()}
        safetensors.torch.save_file(weights, folder / "model.safetensors")
