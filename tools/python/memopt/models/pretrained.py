"""A model from the Hugging Face Hub or a folder: its config, tokenizer and modules."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from memopt.data.tasks import Task
from memopt.errors import MemoptError, attempt

_HEADS = {
    Task.CLASSIFICATION: "AutoModelForSequenceClassification",
    Task.TAGGING: "AutoModelForTokenClassification",
    Task.MASKED_LM: "AutoModelForMaskedLM",
    Task.CAUSAL_LM: "AutoModelForCausalLM",
    Task.CHAT: "AutoModelForCausalLM",
    Task.SEQ2SEQ: "AutoModelForSeq2SeqLM",
}


def load_config(name: str, revision: str | None = None) -> Any:
    with attempt(f"load the config of '{name}'"):
        return transformers.AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )


def load_tokenizer(name: str, task: Task | None = None, revision: str | None = None) -> Any:
    # Byte-level tokenizers need this to take a text that is split into words.
    options = {"add_prefix_space": True} if task == Task.TAGGING else {}
    with attempt(f"load the tokenizer of '{name}'"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False, **options
        )
    # Without its files, transformers makes one of special tokens and at most a space.
    if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) < 2:
        raise MemoptError(f"'{name}' has no tokenizer; save one beside its config.json")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if tokenizer.pad_token is None:
        raise MemoptError(f"the tokenizer of '{name}' has neither a padding nor an end token")
    return tokenizer


def find_length_limit(config: Any, tokenizer: Any = None) -> int:
    limits = [getattr(tokenizer, "model_max_length", None), 2**31 - 1]
    limits.append(getattr(config, "max_position_embeddings", None))
    # Some configs write -1 for none.
    return min(limit for limit in limits if limit and limit > 0)


def find_length_multiple(config: Any) -> int:
    """Sparse attention would pad to this anyway."""
    if getattr(config, "attention_type", None) == "block_sparse":
        return int(config.block_size)
    window = getattr(config, "attention_window", 8)
    return int(max(window) if isinstance(window, list) else window)


def _take_quantizer(config: Any) -> str | None:
    """The config is saved beside plain weights, so it must not go on calling them quantized."""
    described = vars(config).pop("quantization_config", None)
    # Early checkpoints of bitsandbytes name no method.
    return str(described.get("quant_method", "bitsandbytes")) if described else None


@dataclass
class Pretrained:
    name: str
    task: Task
    config: Any
    # The Hub's commit, which a folder lacks.
    revision: str | None
    # The method that the checkpoint is quantized with.
    quantizer: str | None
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
        with attempt(f"load the config of '{name}'"):
            quantizer = _take_quantizer(config)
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
            return cls(name, task, config, revision, quantizer)
        decoder = copy.deepcopy(config)
        if is_sparse:
            decoder.attention_type = "original_full"
        joined = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(config, decoder)
        joined.pad_token_id = config.pad_token_id
        joined.decoder_start_token_id = tokenizer.cls_token_id if tokenizer else 0
        joined.eos_token_id = tokenizer.sep_token_id if tokenizer else 0
        return cls(name, task, joined, revision, quantizer, is_joined=True)

    @property
    def head(self) -> Any:
        return getattr(transformers, _HEADS[self.task])

    def build_empty(self, untied: Collection[str] | None = None) -> Any:
        """`untied` names parameters that have values of their own, though the config ties them."""
        with (
            attempt(f"build a {self.task} model from the config of '{self.name}'"),
            torch.device("meta"),
        ):
            model = self.head.from_config(self.config, dtype=torch.float32, trust_remote_code=False)
            for name in self._guess_untied(model) if untied is None else untied:
                owner, _, leaf = name.rpartition(".")
                own = torch.nn.Parameter(torch.empty_like(model.get_parameter(name)))
                setattr(model.get_submodule(owner), leaf, own)
        self.config.architectures = [type(model).__name__]
        return model

    def _guess_untied(self, model: Any) -> list[str]:
        """Some config classes tie the output head whatever their file says."""
        head = model.get_output_embeddings()
        if head is None or head.weight is not model.get_input_embeddings().weight:
            return []
        written, _ = self.config.get_config_dict(self.name, revision=self.revision)
        if written.get("tie_word_embeddings") is not False:
            return []
        return [f"{name}.weight" for name, module in model.named_modules() if module is head]

    def list_new_modules(self, model: Any) -> list[str]:
        """The modules that the task puts on top of the checkpoint's model."""
        owners = {name.partition(".")[0] for name, _ in model.named_parameters()}
        return sorted(owners - {model.base_model_prefix}) if self.task.has_classes else []
