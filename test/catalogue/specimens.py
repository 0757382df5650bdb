"""Saves a small model of a type with random weights, and opens it as `memopt finetune` does."""

import copy
import shutil
from dataclasses import dataclass
from types import SimpleNamespace

import configs
import torch
import transformers
from memopt.compiling import Shapes
from memopt.data.tasks import Task
from memopt.models import heads, shrinking, twins
from memopt.models.pretrained import Pretrained
from memopt.training.programs import has_batch_norm
from reference import Reference

CLASSES = ["a", "b", "c"]
_LABEL_LENGTH, _IMAGE_SIZE, _NORMED_ROWS, _MASKED_SHARE = 16, 64, 8, 0.3


class UntestedError(Exception):
    """PyTorch does not train the type, at least not as it is shrunk."""


def _make_images(model):
    """The statistics of a batch norm over few rows would magnify every rounding error."""
    vision = getattr(model.config, "vision_config", model.config)
    size = getattr(vision, "image_size", None) or _IMAGE_SIZE
    sides = [size] * 2 if isinstance(size, int) else size[-2:]
    rows = _NORMED_ROWS if has_batch_norm(model) else twins.ROWS
    pixels = torch.randn(rows, getattr(vision, "num_channels", 3), *sides)
    return {"pixel_values": pixels, "labels": torch.randperm(rows) % len(CLASSES)}


def make_batch(model, task):
    """Rows of three lengths, as transformers' Trainer would be given them."""
    if task == Task.IMAGES:
        return _make_images(model)
    config, classes = model.config, torch.randperm(len(CLASSES))
    ones = torch.ones(1, shrinking.LENGTH, dtype=torch.long)
    batch = twins.make_batch(config, {"input_ids": ones, "attention_mask": ones})
    if task == Task.CLASSIFICATION:
        return batch | {"labels": classes}
    text = batch
    if task == Task.SEQ2SEQ:
        text = twins.make_batch(config, dict.fromkeys(batch, ones[:, :_LABEL_LENGTH]))
    counts = text["attention_mask"].bool()
    if task == Task.MASKED_LM:
        counts &= torch.rand(counts.shape) < _MASKED_SHARE
    return batch | {"labels": text["input_ids"].masked_fill(~counts, -100)}


def _unsettle(model):
    """Biases at zero and scales at one would hide mistakes."""
    saved = model.state_dict().keys()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.min() == weight.max():
                weight += 0.1 * torch.randn_like(weight)
        # Only the checkpoint has the values of these, such as a router's table of tokens.
        for name, buffer in model.named_buffers():
            if name in saved and buffer.dim() and buffer.min() == buffer.max():
                spread = 0.1 if buffer.is_floating_point() else 2
                buffer += (spread * torch.rand(buffer.shape)).to(buffer.dtype)


@dataclass
class Specimen:
    source: Pretrained
    reference: Reference
    batches: list

    def select_inputs(self, batch):
        """finetune gives a causal model no mask, since the padding comes last."""
        is_causal = self.source.task.is_causal
        return {n: x for n, x in batch.items() if not (is_causal and n == "attention_mask")}

    @property
    def shapes(self):
        inputs = self.select_inputs(self.batches[0])
        real = [name for name, column in inputs.items() if column.is_floating_point()]
        return Shapes({n: tuple(x.shape) for n, x in inputs.items()}, [shrinking.LENGTH], (), real)


def _save(original, config, task, folder):
    """Gives the model as transformers loads it again, with its batches."""
    torch.manual_seed(0)
    shutil.rmtree(folder, ignore_errors=True)
    # A config derives some of its fields anew as it is read.
    config.save_pretrained(folder)
    model = twins.build(original, type(config).from_pretrained(folder))
    _unsettle(model)
    model.save_pretrained(folder)
    model = type(model).from_pretrained(folder, dtype=torch.float32).train()
    return model, [make_batch(model, task) for _ in range(3)]


def _describe(error):
    text = " ".join(str(error).split())[:200]
    return text if isinstance(error, twins.NoTwinError) else f"{type(error).__name__}: {text}"


def _choose_tokens(config):
    """As a tokenizer would."""
    for part in (config, config.get_text_config()):
        if getattr(part, "pad_token_id", None) is None:
            part.pad_token_id = 0
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id


def _build_original(config, task):
    """A multimodal checkpoint holds the whole model, even if the task's class takes only a part."""
    with torch.device("meta"):
        model = heads.find_auto_class(task).from_config(copy.deepcopy(config))
        if type(model.config) is not type(config):
            model = transformers.AutoModelForImageTextToText.from_config(copy.deepcopy(config))
    return model.train()


def make(entry, folder):
    """The smallest model on which PyTorch takes a step."""
    try:
        config = configs.make_default(entry)
        if entry.task.has_classes:
            heads.set_classes(config, entry.task, CLASSES)
        if entry.task != Task.IMAGES:
            _choose_tokens(config)
        original = _build_original(config, entry.task)
    except Exception as error:
        raise UntestedError(f"its default config gives no model: {_describe(error)}") from error
    errors = []
    for small in shrinking.propose(config, fewest_layers=1):
        try:
            model, batches = _save(original, small, entry.task, folder)
            reference = Reference(model, batches[0])
        # A model answers sizes that do not suit it with any kind of exception.
        except Exception as error:
            errors.append(error)
        else:
            break
    else:
        raise UntestedError(_describe(errors[0])) from errors[0]
    return reference, batches


def open_as_user(entry, folder, reference, batches):
    text = reference.model.config.get_text_config()
    tokenizer = SimpleNamespace(pad_token_id=getattr(text, "pad_token_id", None))
    tokenizer.cls_token_id = tokenizer.sep_token_id = tokenizer.pad_token_id
    classes = CLASSES * entry.task.has_classes
    source = Pretrained.configure(str(folder), entry.task, shrinking.LENGTH, classes, tokenizer)
    return Specimen(source, reference, batches)
