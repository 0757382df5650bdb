"""Reads an export for a check."""

from contextlib import suppress
from pathlib import Path

import onnx
import onnx_ir as ir

from memopt.errors import MemoptError


def read_graph(path: Path) -> ir.Model:
    """Without its weights, and with the shapes that the exporter leaves out inside its ops."""
    proto = onnx.load(path, load_external_data=False)
    with suppress(onnx.shape_inference.InferenceError):
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    try:
        return ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        reason = str(error.__cause__).partition(". ")[0]
        raise MemoptError(f"the model's export is not valid ONNX: {reason}") from error
