"""Exports a PyTorch module to ONNX, with all that decides how it trains."""

from memopt.exporting.refusals import ExportError
from memopt.exporting.sparse import is_sparse
from memopt.exporting.writing import export

__all__ = ["ExportError", "export", "is_sparse"]
