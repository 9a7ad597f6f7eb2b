from torch import nn


def model():
    return nn.Linear(43, 3)
