"""Exports a transformers model to ONNX in a form that stays trainable."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import torch

_WRAPPED = "wrapped."


class _Wrapper(torch.nn.Module):
    """Takes tensors by position and returns a tuple, as the exporter needs."""

    def __init__(self, model: torch.nn.Module, inputs: Sequence[str], outputs: Sequence[str]):
        super().__init__()
        self.wrapped = model
        self.inputs = inputs
        self.outputs = outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.wrapped(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)


def _restore_names(graph: onnx.GraphProto) -> None:
    for value in (*graph.initializer, *graph.value_info):
        value.name = value.name.removeprefix(_WRAPPED)
    for node in graph.node:
        node.input[:] = [name.removeprefix(_WRAPPED) for name in node.input]
        for entry in node.metadata_props:
            if entry.key == "pkg.torch.onnx.name_scopes":
                entry.value = entry.value.replace(f"'{_WRAPPED}", "'")


def _enable_attention_dropout(graph: onnx.GraphProto) -> None:
    """PyTorch leaves out `training_mode` there, without which ONNX drops nothing."""
    inert = [node for node in graph.node if node.op_type == "Dropout" and len(node.input) == 2]
    if inert:
        flag = onnx.helper.make_tensor("memopt.training", onnx.TensorProto.BOOL, [], [True])
        graph.initializer.append(flag)
        for node in inert:
            node.input.append(flag.name)


def _embed_buffers(graph: onnx.GraphProto, model: torch.nn.Module, folder: Path) -> None:
    """Leaves only parameters in the data file, so that the model can start without it."""
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    for tensor in graph.initializer:
        if tensor.external_data and tensor.name not in parameters:
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")


def export(
    model: torch.nn.Module, batch: Mapping[str, torch.Tensor], path: str | os.PathLike[str]
) -> None:
    """Writes `model` to `path`, with its weights in a file beside it.

    `batch` holds the model's keyword arguments for one step, and fixes their shapes. The outputs
    are the loss, if the batch has `labels`, and the logits. Parameters keep their names.
    """
    outputs = ["loss", "logits"] if "labels" in batch else ["logits"]
    config = getattr(model, "config", None)
    used_cache = getattr(config, "use_cache", False)
    modes = {module: module.training for module in model.modules()}
    # It warns of every optional package that is absent.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    try:
        if used_cache:
            model.config.use_cache = False
        torch.onnx.export(
            _Wrapper(model, list(batch), outputs).train(),
            # The exporter would make one input of a tensor that is given twice.
            tuple(tensor.clone() for tensor in batch.values()),
            path,
            input_names=list(batch),
            output_names=outputs,
            dynamo=True,
            optimize=False,
            external_data=True,
            verbose=False,
        )
    finally:
        if used_cache:
            model.config.use_cache = used_cache
        for module, training in modes.items():
            module.training = training

    proto = onnx.load(path, load_external_data=False)
    _restore_names(proto.graph)
    _enable_attention_dropout(proto.graph)
    _embed_buffers(proto.graph, model, Path(path).parent)
    Path(path).write_bytes(proto.SerializeToString())
