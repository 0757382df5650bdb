"""Loads the processor of a vision-language model, and runs it on one row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from PIL import Image

from memopt.errors import MemoptError, attempt

Tensors = dict[str, torch.Tensor]

_OFFSETS = "text_replacement_offsets"


def read_chat_template(name: str, revision: str | None) -> Any:
    """It may be the only one, and may differ from the tokenizer's."""
    with attempt(f"load the processor of '{name}'"):
        fields, _ = transformers.ProcessorMixin.get_processor_dict(name, revision=revision)
    return fields.get("chat_template")


@dataclass(frozen=True)
class Processor:
    name: str
    own: Any

    @classmethod
    def load(cls, name: str, revision: str | None = None) -> "Processor":
        with attempt(f"load the processor of '{name}'"):
            own = transformers.AutoProcessor.from_pretrained(
                name, revision=revision, trust_remote_code=False
            )
        if not hasattr(own, "image_processor") or not getattr(own, "image_token", None):
            raise MemoptError(f"'{name}' has no processor that puts images into a text")
        return cls(name, own)

    @property
    def placeholder(self) -> str:
        """What a chat template prints for an image."""
        return str(self.own.image_token)

    def run(self, text: str, images: Sequence[Image.Image]) -> tuple[Tensors, list[str]]:
        """The model's arguments for that row alone, and the text that each placeholder became."""
        start = self.own.tokenizer.bos_token
        made = self.own(
            text=[text],
            images=[list(images)],
            # As its apply_chat_template has it.
            add_special_tokens=not (start and text.startswith(start)),
            return_text_replacement_offsets=True,
            return_tensors="pt",
        )
        if _OFFSETS not in made:
            raise MemoptError(
                f"the processor of '{self.name}' does not say where it puts an image's tokens, so"
                " the model can train only on text"
            )
        texts = [each["replacement"] for each in made.pop(_OFFSETS)[0]]
        made.pop("attention_mask", None)
        return {name: torch.as_tensor(each) for name, each in made.items()}, texts

    def classify_size(self, size: tuple[int, int]) -> object:
        """Equal for two sizes that take the same tokens. It needs no pixels, and so is quick."""
        try:
            counts = self.own._get_num_multimodal_tokens(image_sizes=[size[::-1]])
            return "counts", int(counts.num_image_tokens[0]), int(counts.num_image_patches[0])
        # Not every processor can tell, and `run` reports a size that it refuses.
        except Exception:
            return size
