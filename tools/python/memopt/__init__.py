"""The Python front of memopt. No training step goes through it."""

from memopt.errors import DoesNotFitError, MemoptError
from memopt.exporting import export
from memopt.finetuning import Result, finetune
from memopt.merging import merge
from memopt.planning import plan

__all__ = ["DoesNotFitError", "MemoptError", "Result", "export", "finetune", "merge", "plan"]
