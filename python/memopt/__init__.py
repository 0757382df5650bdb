"""The Python front of memopt. No training step goes through it."""

from memopt.errors import DoesNotFitError, MemoptError
from memopt.exporting import export
from memopt.planning import plan
from memopt.training.finetuning import Result, finetune
from memopt.training.merging import merge

__all__ = ["DoesNotFitError", "MemoptError", "Result", "export", "finetune", "merge", "plan"]
