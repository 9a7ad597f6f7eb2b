"""The memory that a node will need, from one batch and some arithmetic."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from peerfl.build import make_rule
from peerfl.check.traffic import mean_degree, model_bytes, models_pulled
from peerfl.config import Config
from peerfl.learning.learner import Learner
from peerfl.network.buffers import pool_size

# The weights, their gradient and momentum, and the round's start.
MODEL_COPIES = 4


class Needs(NamedTuple):
    degree: float
    message: int
    memory: int


def estimate(config: Config, learner: Learner) -> Needs:
    rule, replica = make_rule(config), learner.replica
    degree, pulls, message = (
        mean_degree(config),
        models_pulled(config),
        model_bytes(config, replica),
    )
    held = 2 * math.ceil(pulls) if rule.holds_all_models else 0
    if config.budget:
        held = math.ceil(pulls)  # the decoded shares
    if config.anti_backdoor:  # each pulled model or share as a whole one, and the probe
        held += math.ceil(min(degree, config.max_pulls or degree)) + 1
    if config.outer_momentum:  # the velocity
        held += 1
    frozen = sum(p.nbytes for p in replica.module.parameters() if not p.requires_grad)
    memory = (
        (MODEL_COPIES + ("adam" in config.optimizer) + rule.needs_judge + held)
        * replica.vector.nbytes
        + min(math.ceil(pulls), pool_size(message)) * message
        + frozen
        + _activation_bytes(learner)
    )
    return Needs(degree, message, memory)


def _activation_bytes(learner: Learner) -> int:
    """What autograd keeps of one batch, apart from the weights."""
    weights = {p.untyped_storage().data_ptr() for p in learner.module.parameters()}
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    inputs, targets = next(learner.batches(0))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        learner.task.run(inputs, targets)
    return sum(size for address, size in kept.items() if address not in weights)
