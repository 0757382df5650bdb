"""Compares one step of a model's export with PyTorch's, before the model trains."""

from memopt.checking.checks import check_module, check_pretrained

__all__ = ["check_module", "check_pretrained"]
