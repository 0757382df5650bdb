"""Recurrences over rows of different lengths."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from agreeing import Case


def embed(m, x):
    return torch.stack([m.a(x), x, m.b(x), -x, x.flip(1)], 1)


def sum_squares(states):
    states = states if isinstance(states, tuple) else (states,)
    return sum((each * torch.arange(1, 5)[:, None]).square().mean() for each in states)


def packed(m, x, y, **padding):
    lengths = y % 4 + 1
    rows = pack_padded_sequence(
        embed(m, x),
        lengths.tolist() if padding else lengths.cpu(),
        batch_first=True,
        enforce_sorted=False,
    )
    output, last = m.rnn(rows)
    steps, found = pad_packed_sequence(output, batch_first=True, **padding)
    pooled = steps.mean(1) if padding else steps.sum(1) / found[:, None]
    return (pooled * (y[:, None] + 1)).square().mean() + sum_squares(last)


def padded_to_total(m, x, y):
    return packed(m, x, y, total_length=7, padding_value=0.5)


def whole(m, x, y):
    output, last = m.rnn(embed(m, x) if m.rnn.batch_first else embed(m, x).transpose(0, 1))
    return output.square().mean() + sum_squares(last)


def make_cases():
    deep = {"num_layers": 2, "bidirectional": True}
    return {
        "packed_gru": Case(packed, rnn=nn.GRU(6, 3, batch_first=True)),
        "packed_lstm": Case(padded_to_total, rnn=nn.LSTM(6, 3, **deep)),
        "packed_rnn": Case(packed, rnn=nn.RNN(6, 3, bias=False, bidirectional=True)),
        "gru": Case(whole, rnn=nn.GRU(6, 3, **deep)),
        "lstm": Case(whole, rnn=nn.LSTM(6, 3, batch_first=True)),
        "relu": Case(whole, rnn=nn.RNN(6, 3, nonlinearity="relu", bidirectional=True)),
    }
