"""The paper's models, a small MLP for quick grids, and the default model for tables."""

import math

import torch
from torch import Tensor, nn

from peerfl.config.datasets import DatasetSpec
from peerfl.data import PADDING, VOCABULARY
from peerfl.data.files.schema import Schema
from peerfl.errors import InputError

# Kernel size, the channels of each group of convolutions before a pool, hidden widths, dropout.
CONVOLUTIONAL = {
    "tiny": (5, [[8], [16]], [256], 0.0),
    "small": (5, [[16], [32]], [512], 0.0),
    "baseline": (5, [[32], [64]], [2048], 0.0),
    "large": (5, [[64], [128]], [4096], 0.0),
    "xlarge": (3, [[64, 128], [256]], [4096, 2048], 0.5),
    "celeba": (3, [[30], [50]], [100], 0.0),
}


def build(name: str, spec: DatasetSpec) -> nn.Module:
    if (name == "lstm") != spec.is_text:
        raise InputError(f"--model {name} cannot read {'text' if spec.is_text else 'images'}")
    if name == "lstm":
        return Lstm(spec.classes)
    if name == "mlp":
        return nn.Sequential(*_head(math.prod(spec.shape), [32], 0.0, spec.classes))
    kernel, groups, hidden, dropout = CONVOLUTIONAL[name]
    channels, height, width = spec.shape
    layers: list[nn.Module] = []
    for group in groups:
        for out in group:
            layers += [nn.Conv2d(channels, out, kernel, padding=kernel // 2), nn.ReLU(inplace=True)]
            channels = out
        # Pooling commutes with ReLU, and leaves it a quarter of the work.
        layers.insert(-1, nn.MaxPool2d(2))
        height, width = height // 2, width // 2
    head = _head(channels * height * width, hidden, dropout, spec.classes)
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _head(features: int, hidden: list[int], dropout: float, classes: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for width in hidden:
        layers += [nn.Linear(features, width), nn.ReLU(inplace=True)]
        layers += [nn.Dropout(dropout)] if dropout else []
        features = width
    return [*layers, nn.Linear(features, classes)]


class Lstm(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 100, padding_idx=PADDING)
        self.lstm = nn.LSTM(100, 100, num_layers=2, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.1), *_head(100, [128], 0.0, classes))

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(tokens))
        # The state after the last real token: padding would wash it out.
        last = (tokens != PADDING).sum(dim=1).sub(1).clamp(min=0)
        return self.head(states[torch.arange(len(tokens)), last])


class TableMlp(nn.Module):
    """A linear model plus an MLP. It has no batch statistics, which would differ by site."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        outputs = len(schema.outputs)
        self.linear = nn.Linear(schema.width, outputs)
        self.deep = nn.Sequential(*_head(schema.width, [128, 128], 0.1, outputs))
        # A category that no site has seen then adds nothing to the linear part.
        nn.init.zeros_(self.linear.weight)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features) + self.deep(features)
