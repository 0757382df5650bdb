"""Networks of convolutions and recurrences, for tests and benchmarks."""

import torch
import transformers
from torch import nn


class ConvLstm(nn.Module):
    """Two convolutions with batch norm, then a bidirectional LSTM that classifies each frame."""

    def __init__(self, features=80, width=512, classes=64, cell=nn.LSTM):
        super().__init__()
        self.front = nn.Sequential()
        for inputs in (features, width):
            # Batch norm would remove a bias.
            convolution = nn.Conv1d(inputs, width, 5, padding=2, bias=False)
            self.front.extend([convolution, nn.BatchNorm1d(width), nn.ReLU()])
        self.recurrent = cell(width, width, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, classes)

    def forward(self, frames, labels):
        states, _ = self.recurrent(self.front(frames.transpose(1, 2)).transpose(1, 2))
        logits = self.head(states)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return transformers.modeling_outputs.TokenClassifierOutput(loss=loss, logits=logits)


class Perceptron(nn.Module):
    """Starts in milliseconds, and has every kind of state: dropout and a norm."""

    def __init__(self, width=16):
        super().__init__()
        self.first, self.norm = nn.Linear(8, width, bias=False), nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 3)

    def forward(self, x, labels):
        hidden = torch.dropout(self.norm(self.first(x)).relu(), 0.25, self.training)
        return nn.functional.cross_entropy(self.head(hidden), labels)


def point_rows(rows):
    generator = torch.Generator().manual_seed(0)
    return {
        "x": torch.randn(rows, 8, generator=generator),
        "labels": torch.randint(3, (rows,), generator=generator),
    }


def frame_rows(rows, length, features=80, classes=64):
    generator = torch.Generator().manual_seed(0)
    return {
        "frames": torch.randn(rows, length, features, generator=generator),
        "labels": torch.randint(classes, (rows, length), generator=generator),
    }


def resnet(**options):
    """ResNet-50 by default."""
    config = transformers.ResNetConfig(**{"num_labels": 1000} | options)
    return transformers.ResNetForImageClassification(config)


def image_rows(rows, size, classes):
    generator = torch.Generator().manual_seed(0)
    return {
        "pixel_values": torch.randn(rows, 3, size, size, generator=generator),
        "labels": torch.randint(classes, (rows,), generator=generator),
    }


class Projection(nn.Module):
    """On the rows of an identity matrix, its second output is the inner weight."""

    def __init__(self, rows, columns):
        super().__init__()
        self.inner = nn.Linear(columns, rows, bias=False)
        self.head = nn.Linear(rows, 1)

    def forward(self, x):
        hidden = self.inner(x)
        return self.head(hidden).sum(), hidden
