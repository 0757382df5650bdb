"""What the catalogue holds: each of transformers' model types under each of five heads."""

from dataclasses import dataclass

from memopt.data.tasks import Task
from transformers.models.auto import modeling_auto

MAPPINGS = {
    Task.CAUSAL_LM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    Task.CLASSIFICATION: modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    Task.MASKED_LM: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    Task.SEQ2SEQ: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    Task.IMAGES: modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}


@dataclass(frozen=True)
class Entry:
    kind: str
    task: Task

    def __str__(self):
        return f"{self.kind}:{self.task}"


ENTRIES = [Entry(kind, task) for task, kinds in MAPPINGS.items() for kind in kinds]
