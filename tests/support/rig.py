"""Two ways to run nodes in a test: a network of bare vectors, and a very small simulation."""

from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch
from hypothesis import settings
from torch import nn

import peerfl
from peerfl.defense.base import TrainingStats
from peerfl.learning.judge import Trial
from peerfl.learning.replica import Replica
from peerfl.node.node import Node
from peerfl.topology import Topology

quick = settings(max_examples=15, derandomize=True, deadline=None, database=None)


def plug(name):
    return f"{Path(__file__).with_name('user_code.py')}:{name}"


def simulate(out, **options):
    small = {"nodes": 3, "rounds": 3, "dataset": plug("blobs"), "model": plug("perceptron")}
    plain = {"rule": "sketchguard", "compare_alone": False}  # neither judging nor settling
    return peerfl.simulate(out=out, threads=1, **small | plain | options)


def cluster(count, dim=300, spread=0.1, seed=0):
    """Vectors around one centre, as honest models are."""
    rng = np.random.default_rng(seed)
    return (rng.normal(size=dim) + spread * rng.normal(size=(count, dim))).astype(np.float32)


def length(vector):
    return np.linalg.norm(np.asarray(vector, dtype=np.float64), axis=-1)


class Bowl:
    """Stands in for a node's data: the loss is half the squared distance from all ones."""

    classes, unit = 10, None

    def begin(self, round):
        pass

    def batch_loss(self, parameters):
        return float((parameters - 1).square().sum() / 2)

    balanced_loss = batch_loss

    def trial(self, parameters):
        return Trial((parameters - 1).square().sum()[None] / 2)

    def gradient(self, parameters):
        return parameters - 1


class Network:
    """Real members around the given modules or vectors, with every message kept for a look."""

    def __init__(self, models, **options):
        self.config = config = peerfl.Config(**{"nodes": len(models), "sketch_size": 200} | options)
        self.attackers = sorted(config.attackers)
        self.honest = [rank for rank in range(config.nodes) if rank not in config.attackers]
        topology = Topology.of(config)
        self.members = [
            Node(config, rank, Replica(_module(model)), topology, Bowl(), Bowl())
            for rank, model in enumerate(models)
        ]

    @property
    def models(self):
        return np.stack([member.replica.vector.numpy() for member in self.members])

    def play(self, round=0, trained=None, silent=(), work=None, order=list):
        """One round, from the `trained` vectors if given. `silent` has (step, sender) pairs.

        `order` rearranges the senders of each step.
        """
        exchanges = []
        for rank, member in enumerate(self.members):
            member.round = round
            member.begin_round()
            if trained is not None:
                member.replica.vector.copy_(torch.as_tensor(trained[rank]))
            member.snapshot.note_changes()
            exchanges.append(member.make_exchange(work[rank] if work else TrainingStats()))
        self.sent = {}
        for steps in zip_longest(*(exchange.steps() for exchange in exchanges)):
            for rank, step in enumerate(steps):
                for receiver, message in step.outgoing.items():
                    size = steps[receiver].size_from(rank)
                    if rank in steps[receiver].incoming:
                        assert (message.shape, message.dtype) == ((size,), step.dtype)
                    else:
                        assert silent, "a send with no receive"
                    self.sent[step.name, rank, receiver] = message.numpy().copy()
                for sender in order(step.incoming):
                    if (step.name, sender) not in silent and rank in steps[sender].outgoing:
                        message = steps[sender].outgoing[rank]
                        step.received[sender] = steps[sender].sent[rank] = message.nbytes
                        step.deliver(sender, message)
        self.records = [exchange.record() for exchange in exchanges]
        return self

    def pulled(self, rank):
        return sorted(j for step, j, receiver in self.sent if (step, receiver) == ("model", rank))

    def mixed(self, rank):
        return self.records[rank]["mixed"]

    def reason(self, rank, neighbour):
        return self.records[rank]["neighbours"][str(neighbour)]["reason"]


def _module(model):
    if isinstance(model, nn.Module):
        return model
    return nn.ParameterList([torch.tensor(model, dtype=torch.float32)])
