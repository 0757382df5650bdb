"""What a model can learn."""

from enum import StrEnum
from typing import Any

import transformers

from memopt.errors import MemoptError


class Task(StrEnum):
    CLASSIFICATION = "sequence-classification"
    MULTI_LABEL = "multi-label"
    REGRESSION = "regression"
    TAGGING = "token-classification"
    MASKED_LM = "masked-lm"
    CAUSAL_LM = "causal-lm"
    CHAT = "chat"
    SEQ2SEQ = "seq2seq"

    @property
    def has_scores(self) -> bool:
        """Whether a row's label is a real number for each output."""
        return self in {Task.MULTI_LABEL, Task.REGRESSION}

    @property
    def labels_rows(self) -> bool:
        return self.has_scores or self == Task.CLASSIFICATION

    @property
    def has_classes(self) -> bool:
        """Whether the data decide the outputs of the head. A regression has one."""
        return self.labels_rows or self == Task.TAGGING

    @property
    def is_causal(self) -> bool:
        return self in {Task.CAUSAL_LM, Task.CHAT}


_OTHER_NAMES = {
    "classification": Task.CLASSIFICATION,
    "text-classification": Task.CLASSIFICATION,
    "multi-label-classification": Task.MULTI_LABEL,
    "ner": Task.TAGGING,
    "fill-mask": Task.MASKED_LM,
    "text-generation": Task.CAUSAL_LM,
    "sequence-to-sequence": Task.SEQ2SEQ,
}


def parse_task(name: str) -> Task:
    spelled = name.strip().lower().replace("_", "-")
    try:
        return _OTHER_NAMES.get(spelled) or Task(spelled)
    except ValueError:
        raise MemoptError(f"--task takes {', '.join(Task)}, not '{name}'") from None


def is_decoder(config: Any) -> bool:
    kind = type(config)
    return (
        kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
        and not config.is_encoder_decoder
    )


def choose_plain_task(config: Any) -> Task:
    """What a model most often learns."""
    if config.is_encoder_decoder:
        return Task.SEQ2SEQ
    return Task.CAUSAL_LM if is_decoder(config) else Task.CLASSIFICATION
