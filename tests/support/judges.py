"""Stand-ins for a node's data, for a `Network` of bare vectors."""

import numpy as np
import torch

from peerfl.learning.judge import Trial
from tests.support.rig import Bowl


class Score(Bowl):
    """Only what `peerfl.Peer` can offer: a function from parameters to one loss, or to several."""

    def __init__(self, loss):
        self._loss = loss

    def trial(self, parameters):
        return Trial(torch.as_tensor(self._loss(parameters), dtype=torch.float64).flatten())


class LeastSquares(Bowl):
    """A linear model whose true weights are all ones. It shows losses and outputs."""

    def __init__(self, dim, unit):
        self.unit = unit
        self.inputs = np.random.default_rng(5).normal(size=(60, dim)) / dim**0.5

    def measure(self, parameters):
        outputs = self.inputs @ parameters
        return (outputs - self.inputs.sum(axis=1)) ** 2, outputs

    def trial(self, parameters):
        return Trial(*map(torch.from_numpy, self.measure(parameters.double().numpy())))


def judged_by(network, judge):
    for member in network.members:
        member.judge = judge
    return network


def restart(network, start):
    """Gives every node the same model."""
    for member in network.members:
        member.replica.vector.numpy()[:] = np.atleast_2d(start)[0]
        member.replica.write()
    return network
