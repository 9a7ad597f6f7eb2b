"""A model for sites of several processes, in one of which a fault can be planted."""

import os
from pathlib import Path

import torch.distributed as dist
from torch import nn

from tests.support.scripted import act


class Net(nn.Module):
    """It has blocks, tied and frozen weights, an unused layer, and an odd number of rows."""

    steps = 0

    def __init__(self):
        super().__init__()
        self.first, self.last, self.unused = nn.Linear(16, 15), nn.Linear(15, 4), nn.Linear(2, 2)
        self.blocks = nn.ModuleList(nn.Linear(15, 15) for _ in range(4))
        self.blocks[0].requires_grad_(False)
        self.blocks[3].weight = self.blocks[2].weight

    def forward(self, x):
        self.steps += self.training
        is_due = self.steps == 5 and "SECOND" in os.environ and dist.get_rank()
        if is_due and not (marker := Path(os.environ["MARKERS"], "struck")).exists():
            marker.touch()
            act(os.environ["SECOND"])
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x).tanh()
        return self.last(x)


class Skipping(Net):
    def forward(self, x):
        return self.last(self.blocks[1 + dist.get_rank()](self.first(x)))


class Paired(nn.Linear):
    def forward(self, x):
        return super().forward(x), None


class First(nn.Module):
    def forward(self, pair):
        return pair[0].relu_()


def in_place():
    layers = nn.Unflatten(1, (2, 8)), nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, Paired(8, 8), First(), nn.Flatten(), nn.Linear(16, 4))


def summed(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, reduction="sum")
