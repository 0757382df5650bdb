"""Exports a transformers model to ONNX in a form that stays trainable."""

import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
import torch

from memopt import sparse, tracing, weightless

_WRAPPED = "wrapped."


class _Wrapper(torch.nn.Module):
    """Takes tensors by position and returns a tuple, as the exporter needs."""

    def __init__(self, model: torch.nn.Module, inputs: Sequence[str], outputs: Sequence[str]):
        super().__init__()
        self.wrapped = model
        self.inputs = inputs
        self.outputs = outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with tracing.Detours():
            result = self.wrapped(**dict(zip(self.inputs, tensors, strict=True)))
        if isinstance(result, torch.Tensor):
            return (result,)
        return tuple(result[name] for name in self.outputs)


def _rename(graph: onnx.GraphProto, new_name: Callable[[str], str]) -> None:
    for value in (*graph.initializer, *graph.value_info):
        value.name = new_name(value.name)
    for node in graph.node:
        node.input[:] = [new_name(name) for name in node.input]


def _restore_names(graph: onnx.GraphProto) -> None:
    _rename(graph, lambda name: name.removeprefix(_WRAPPED))
    for node in graph.node:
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


def _mark_saved_buffers(graph: onnx.GraphProto, model: torch.nn.Module) -> None:
    buffers = dict(model.named_buffers(remove_duplicate=False))
    saved = {name for name in model.state_dict() if name in buffers}
    for tensor in graph.initializer:
        if tensor.name in saved and buffers[tensor.name].is_floating_point():
            tensor.metadata_props.add(key="memopt.saved", value="1")


def _describe_parameters(graph: onnx.GraphProto, model: torch.nn.Module) -> None:
    """Marks frozen weights, and gives a tied one the name that checkpoints have."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    names: dict[torch.nn.Parameter, list[str]] = {}
    for name, parameter in parameters.items():
        names.setdefault(parameter, []).append(name)
    renamed = {}
    for tensor in graph.initializer:
        if tensor.name not in parameters:
            continue
        parameter = parameters[tensor.name]
        renamed[tensor.name], *aliases = names[parameter]
        if aliases:
            tensor.metadata_props.add(key="memopt.aliases", value=",".join(aliases))
        if not parameter.requires_grad:
            tensor.metadata_props.add(key="memopt.frozen", value="1")
    _rename(graph, lambda name: renamed.get(name, name))


def _describe_model(proto: onnx.ModelProto, model: torch.nn.Module) -> None:
    proto.metadata_props.add(key="memopt.prefix", value="")
    config = getattr(model, "config", None)
    if config is not None and hasattr(config, "to_json_string"):
        proto.metadata_props.add(key="memopt.model_name", value=config.name_or_path)
        proto.metadata_props.add(key="memopt.model_config", value=config.to_json_string())


def _trace(
    model: torch.nn.Module, batch: Mapping[str, torch.Tensor], varying: Collection[str]
) -> torch.onnx.ONNXProgram:
    axes = tuple({1: "length"} if name in varying else None for name in batch)
    outputs = ["loss", "logits"] if "labels" in batch else ["logits"]
    # It warns of every optional package that is absent.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    with tracing.traceable(model, batch), weightless.stand_ins(model):
        program = torch.onnx.export(
            _Wrapper(model, list(batch), outputs).train(),
            # The exporter would make one input of a tensor that is given twice.
            tuple(tensor.clone() for tensor in batch.values()),
            input_names=list(batch),
            output_names=outputs,
            dynamic_shapes=(axes,) if varying else None,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    return program


def export(
    model: torch.nn.Module,
    batch: Mapping[str, torch.Tensor],
    path: str | os.PathLike[str],
    *,
    global_tokens: int | None = None,
    varying: Collection[str] = (),
) -> None:
    """Writes `model` to `path`, with its weights in a file beside it.

    `batch` holds the model's keyword arguments for one step, and fixes their shapes. The outputs
    are the loss, if the batch has `labels`, and the logits. Parameters keep their names, and those
    that need no gradient stay frozen. A model on the meta device is written without weights.

    `global_tokens` is the most that a row of a Longformer may have; by default, the batch's most.
    The second axis of the inputs in `varying` stays symbolic, for the compiler's `--dim length=N`.
    """
    path = Path(path)
    with sparse.one_op_attention(model, batch, global_tokens):
        program = _trace(model, batch, varying)
    if weightless.has_weights(model):
        program.save(path, external_data=True)
        proto = onnx.load(path, load_external_data=False)
    else:
        for name, _ in model.named_parameters(prefix=_WRAPPED[:-1], remove_duplicate=False):
            if name in program.model.graph.initializers:
                weightless.leave_out(program.model.graph.initializers[name], f"{path.name}.absent")
        proto = ir.to_proto(program.model)
    _restore_names(proto.graph)
    _describe_parameters(proto.graph, model)
    _mark_saved_buffers(proto.graph, model)
    _describe_model(proto, model)
    _enable_attention_dropout(proto.graph)
    _embed_buffers(proto.graph, model, path.parent)
    path.write_bytes(proto.SerializeToString())
