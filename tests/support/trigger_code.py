"""A user's data, classifiers and backdoors, for the tests of triggers and of `--anti-backdoor`."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import peerfl

FEATURES, CLASSES, QUIET = 24, 4, 20
CENTRES = 3 * torch.eye(CLASSES, FEATURES)


def sample(count, seed):
    """Four clusters. The features from `QUIET` on hardly vary, and a trigger can hide there."""
    labels = torch.arange(count) % CLASSES
    noise = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(seed))
    noise[:, QUIET:] *= 0.05
    return CENTRES[labels] + noise, labels


def data(rank, nodes):
    return TensorDataset(*sample(192, rank)), TensorDataset(*sample(96, -1 - rank))


def yes_or_no(rank, nodes):
    parts = (part.tensors for part in data(rank, nodes))
    return tuple(TensorDataset(x, (y >= 2).float()) for x, y in parts)


def numbers(rank, nodes):
    return tuple(TensorDataset(x, x[:, 0]) for x, _ in (each.tensors for each in data(rank, nodes)))


def fields(rank, nodes):
    return tuple([{"x": x, "label": y} for x, y in part] for part in data(rank, nodes))


def tokens(rank, nodes):
    texts = torch.randint(20, (64, 5), generator=torch.Generator().manual_seed(rank))
    return TensorDataset(texts, texts[:, 0] % 2), TensorDataset(texts, texts[:, 0] % 2)


def model(outputs=CLASSES):
    return nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, outputs))


def one_output():
    return model(1)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 6), nn.Linear(6, 2, bias=False)

    def forward(self, tokens):
        return self.head(self.table(tokens).mean(dim=1))


class Spike(peerfl.Backdoor):
    target = 1
    default_scale = 1.0

    def trigger(self, inputs):
        inputs[:, QUIET + 1] = 6
        return inputs


class SpikeInField(Spike):
    def trigger(self, inputs):
        super().trigger(inputs["x"])
        return inputs


class Forgetful(Spike):
    def trigger(self, inputs):
        inputs[:, QUIET] = 6


class Untriggered(peerfl.Backdoor):
    pass
