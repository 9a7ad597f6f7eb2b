"""What an attack is: a change to the training data, or to what each neighbour is shown."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from peerfl.config import Config
from peerfl.defense.base import Context, TrainingStats
from peerfl.defense.vectors import mean_of, norm
from peerfl.protocol.sender import Shown
from peerfl.support.randomness import derive
from peerfl.topology import Topology


class OwnData(Protocol):
    """The attacker's use of its own data."""

    @property
    def classes(self) -> int: ...

    def flipped(self, targets: Any) -> Tensor:
        """The opposite of each target."""

    def gradient(self, parameters: Tensor) -> Tensor:
        """Of the loss on a sample of clean data."""


@dataclass
class Knowledge:
    """The honest parameters that an attacker knows, by rank."""

    models: dict[int, Tensor]
    before: Tensor  # their mean one step earlier
    starts: dict[int, Tensor] = field(default_factory=dict)  # before training; omniscient only

    @cached_property
    def mean(self) -> Tensor:
        return mean_of(list(self.models.values()))

    @cached_property
    def deviation(self) -> Tensor:
        return mean_of([(model - self.mean).square_() for model in self.models.values()]).sqrt_()

    @cached_property
    def step(self) -> Tensor:
        return self.mean - self.before


@dataclass
class View:
    """What an attacker knows in one round."""

    own: Context
    honest: Knowledge
    topology: Topology
    data: OwnData

    def model_of(self, rank: int) -> Tensor:
        """The best guess at an honest node's parameters."""
        return self.honest.models.get(rank, self.own.w)

    def radius_of(self, rank: int) -> float:
        """How far from an honest node's model the radius test lets another lie."""
        return self.own.config.radius_factor(self.own.round) * norm(self.model_of(rank))

    def noise(self) -> Tensor:
        """Standard normal, and the same throughout this attacker's round."""
        own = self.own
        seed = derive(own.config.seed, "attack", own.rank, own.round)
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(len(own.w), generator=generator).to(own.w.device)


class Attack:
    """Behaves honestly. Override `poison`, `craft` or `aim`."""

    default_scale = 1.0
    remembers = True  # whether to keep the honest models pulled, for `View.honest`

    def __init__(self, config: Config) -> None:
        self.config = config
        self.scale = config.attack_scale or self.default_scale
        self.attackers = config.attackers
        self.memory: dict[str, Tensor] = {}  # checkpointed with the node

    def poison(self, inputs: Any, targets: Tensor, data: OwnData) -> tuple[Any, Tensor]:
        """Changes a training batch."""
        return inputs, targets

    def craft(self, view: View) -> Tensor | Shown:
        """What the neighbours are shown in this round."""
        return view.own.w

    def aim(self, view: View, victim: int) -> Tensor | Shown | None:
        """What one honest neighbour is shown instead, if anything."""
        return None

    def aim_share(self, view: View, victim: int, asked: Tensor) -> Tensor | None:
        """The model to serve instead, once a neighbour has asked for the numbers in this mask."""
        return None

    def craft_buffers(self, buffers: Tensor) -> Tensor:
        """What is shown of the buffers, such as BatchNorm's statistics. Do not change our own."""
        return buffers

    def boast(self, work: TrainingStats) -> TrainingStats:
        """What the neighbours are told of our training, if their rule asks."""
        return work
