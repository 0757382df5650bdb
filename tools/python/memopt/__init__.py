"""The Python front of memopt. No training step goes through it."""

from memopt.exporting import export

__all__ = ["export"]
