"""Traces each layer of an RNN, GRU or LSTM as one op, and keeps packed sequences padded."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from memopt.exporting.calls import Call, Mode, find_tensors
from memopt.exporting.refusals import Frames, RefusalError, list_callers

# The op, PyTorch's gates in ONNX's order, and attributes.
_CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}
_BY_ROW = {"dropout", "embedding", "linear", "layer_norm", "relu", "tanh", "to", "contiguous"}
# Saturates a gate, also in f16.
_SHUT = 1e4


def _run_layer(
    cell: str, input: Tensor, states: Sequence[Tensor], sides: Sequence[Sequence[Tensor]]
) -> Sequence[Tensor]:
    """The outputs, as [step, batch, feature], and the last states."""
    op, order, attributes = _CELLS[cell]

    def stack(place: int) -> Tensor:
        gates = [side[place].chunk(len(order)) for side in sides]
        return torch.stack([torch.cat([each[gate] for gate in order]) for each in gates])

    # With an absent input, the results would not require a gradient.
    units, lengths = states[0].shape[2], torch.full(input.shape[1:2], input.shape[0]).int()
    biases = input.new_zeros(len(sides), 2 * len(order) * units)
    if len(sides[0]) == 4:
        biases = torch.cat([stack(2), stack(3)], 1)
    if len(sides) == 2:
        attributes = {name: x * 2 if isinstance(x, list) else x for name, x in attributes.items()}
        attributes["direction"] = "bidirectional"
    output, *last = torch.onnx.ops.symbolic_multi_out(
        op,
        (input, stack(0), stack(1), biases, lengths, *states),
        {"hidden_size": units, **attributes},
        dtypes=[input.dtype] * (1 + len(states)),
        shapes=[(input.shape[0], len(sides), input.shape[1], units), *(x.shape for x in states)],
    )
    return output.transpose(1, 2).flatten(2), *last


def _run_short_rows(
    cell: str, input: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], lengths: Tensor
) -> Sequence[Tensor]:
    """Forwards only. Past a row's end, one more input feature makes an LSTM hold its cell."""
    is_real = (torch.arange(input.shape[0])[:, None] < lengths)[..., None]
    input = torch.where(is_real, input, 0.0)
    if cell == "lstm":
        units = states[0].shape[2]
        holds = torch.tensor([-_SHUT, _SHUT, 0, 0], dtype=input.dtype)[:, None].expand(4, units)
        input = torch.cat([input, (~is_real).to(input.dtype)], 2)
        weights = [torch.cat([weights[0], holds.reshape(-1, 1)], 1), *weights[1:]]
    output, _, *cells = _run_layer(cell, input, states, [weights])
    last = output.gather(0, (lengths - 1)[None, :, None].expand(1, -1, output.shape[2]))
    return torch.where(is_real, output, 0.0), last, *cells


def _reverse_rows(rows: Tensor, lengths: Tensor) -> Tensor:
    steps = torch.arange(rows.shape[0])[:, None]
    mirrored = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return rows.gather(0, mirrored[..., None].expand_as(rows))


def _run_packed_layer(
    cell: str,
    input: Tensor,
    states: Sequence[Tensor],
    sides: Sequence[Sequence[Tensor]],
    lengths: Tensor,
) -> Sequence[Tensor]:
    ahead = _run_short_rows(cell, input, [each[:1] for each in states], sides[0], lengths)
    if len(sides) == 1:
        return ahead
    turned, firsts = _reverse_rows(input, lengths), [each[1:] for each in states]
    output, *last = _run_short_rows(cell, turned, firsts, sides[1], lengths)
    joined = torch.cat([ahead[0], _reverse_rows(output, lengths)], 2)
    return joined, *(torch.cat(pair) for pair in zip(ahead[1:], last, strict=True))


def _run_layers(
    cell: str, input: Tensor, lengths: Tensor | None, arguments: Sequence[Any]
) -> tuple[Tensor, ...]:
    first, weights, has_biases, layers, dropout, training, bidirectional = arguments
    count, directions = 4 if has_biases else 2, 2 if bidirectional else 1
    sides = [weights[start : start + count] for start in range(0, len(weights), count)]
    lasts = []
    for layer in range(layers):
        own = slice(layer * directions, (layer + 1) * directions)
        states = [each[own] for each in find_tensors(first)]
        if layer and dropout:
            input = functional.dropout(input, dropout, training)
        if lengths is None:
            input, *last = _run_layer(cell, input, states, sides[own])
        else:
            input, *last = _run_packed_layer(cell, input, states, sides[own], lengths)
        lasts.append(last)
    return input, *map(torch.cat, zip(*lasts, strict=True))


class Recurrences(Mode):
    """The `data` of a packed sequence has a row for each step of each sequence, real or not."""

    def __init__(self) -> None:
        super().__init__()
        # The lengths, by the `data` and the `batch_sizes` of each packed sequence.
        self._lengths = WeakIdKeyDictionary()
        # Where a sequence was padded to its batch's longest row, which has no fixed length.
        self.loose_padding: Frames | None = None

    def handle(self, call: Call) -> Any:
        name = call.name
        if name == "_pack_padded_sequence":
            return self._pack(*call.args)
        if name == "_pad_packed_sequence":
            return self._pad(*call.args)
        if name in _CELLS:
            return self._recur(call)
        packed = (
            [each for each in call.list_tensors() if each in self._lengths] if self._lengths else []
        )
        if not packed:
            return call.run()
        lengths = self._lengths[packed[0]]
        if (
            name == "__getitem__"
            and packed[0].dim() == 1
            and type(call.args[1]) is int
            and not call.args[1]
        ):
            return lengths.shape[0]
        result = call.run()
        if name in _BY_ROW:
            self._lengths[result] = lengths
        elif any(True for _ in find_tensors(result)):
            raise RefusalError(
                "it reads the rows of a packed sequence, whose number depends on the data",
                "unpack it first, with pad_packed_sequence",
            )
        return result

    def _pack(self, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        steps = input.transpose(0, 1) if batch_first else input
        data, sizes = steps.flatten(0, 1), torch.zeros(steps.shape[0], dtype=torch.long)
        self._lengths[data] = self._lengths[sizes] = lengths
        return data, sizes

    def _pad(
        self, data: Tensor, sizes: Tensor, batch_first: bool, fill: float, total: int
    ) -> tuple[Tensor, Tensor]:
        lengths, callers = self._lengths[sizes], list_callers()
        if any(frame.f_locals.get("total_length", 0) is None for frame, _ in callers):
            self.loose_padding = callers
        steps = data.unflatten(0, (sizes.shape[0], -1))
        steps = functional.pad(steps, (0, 0) * data.dim() + (0, total - sizes.shape[0]))
        is_real = torch.arange(total)[:, None] < lengths
        steps = torch.where(is_real.view(total, -1, *[1] * (data.dim() - 1)), steps, fill)
        return steps.transpose(0, 1) if batch_first else steps, lengths

    def _recur(self, call: Call) -> tuple[Tensor, ...]:
        input, second, *rest = call.args
        is_packed = isinstance(second, Tensor) and second in self._lengths
        states = list(find_tensors(rest[0] if is_packed else second))
        if states[0].shape != states[-1].shape:
            raise RefusalError(
                "ONNX has no LSTM with proj_size", "put a Linear after an LSTM without it"
            )
        if is_packed:
            lengths = self._lengths[second]
            steps = input.unflatten(0, (second.shape[0], -1))
            output, *last = _run_layers(call.name, steps, lengths, rest)
            data = output.flatten(0, 1)
            self._lengths[data] = lengths
            return data, *last
        batch_first = rest.pop()
        steps = input.transpose(0, 1) if batch_first else input
        output, *last = _run_layers(call.name, steps, None, [second, *rest])
        return output.transpose(0, 1) if batch_first else output, *last


class _LongerPadding(Mode):
    def handle(self, call: Call) -> Any:
        if call.name != "_pad_packed_sequence" or call.args[4] > len(call.args[1]):
            return call.run()
        return call.function(*call.args[:4], call.args[4] + 1)


def check_padding(model: torch.nn.Module, batch: Mapping[str, Tensor], place: Frames) -> None:
    """We pad to the input's length, and PyTorch to the longest row. The loss must not care."""

    def find_loss() -> Tensor:
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        with torch.random.fork_rng([]), torch.no_grad():
            result = torch.func.functional_call(model, buffers, (), dict(batch))
        return next(find_tensors(result))

    usual = find_loss()
    try:
        with _LongerPadding():
            longer = find_loss()
    except RuntimeError:
        # The model needs the input's length there, so PyTorch only takes batches that have it.
        return
    if usual.shape == longer.shape and not torch.allclose(usual, longer, 1e-5, 1e-7):
        raise RefusalError(
            "its result depends on the length of a batch's longest row",
            "give pad_packed_sequence a total_length, or mask the padding",
            place,
        )
