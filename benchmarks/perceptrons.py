"""Two models that differ only in size, one ten times the other."""

from torch import nn


def _perceptron(width: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))


def narrow() -> nn.Module:
    return _perceptron(1000)


def wide() -> nn.Module:
    return _perceptron(10_000)
