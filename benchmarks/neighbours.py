"""One real node, and generated neighbours to stand in for a network too large to run."""

from collections.abc import Callable

import torch
from torch import Tensor

from peerfl.attacks.noise import DEVIATION
from peerfl.config import Config
from peerfl.config.datasets import DATASETS
from peerfl.defense.base import TrainingStats
from peerfl.defense.sketch import shared_sketch
from peerfl.jobs import make_job
from peerfl.learning import models
from peerfl.learning.judge import DataJudge
from peerfl.learning.learner import Learner
from peerfl.learning.replica import Replica
from peerfl.learning.seeding import seeded
from peerfl.network.step import Step
from peerfl.node.node import Node
from peerfl.topology import Topology

DEFAULTS = Config()
DISTINCT_BYTES = 400 << 20  # far more than a cache holds
MOST_DISTINCT_PAIRS = 150
HONEST_DRIFT = 0.1  # in norms of the model


def paper_model(name: str, device: str = "cpu") -> Replica:
    """With FEMNIST's 62 classes, which gives the sizes of the paper's Table VII."""
    with seeded(DEFAULTS, "init"):
        return Replica(models.build(name, DATASETS["femnist"]).to(device), own_storage=True)


def make_node(replica: Replica, degree: int, rule: str) -> Node:
    """Rank 0, with neighbours 1 to `degree`."""
    config = Config(nodes=degree + 1, rule=rule)
    judge = DataJudge(Learner(config, 0, replica, make_job(config).shards([0])[0]))
    return Node(config, 0, replica, Topology.of(config), judge, judge)


def defend(node: Node, send_and_receive: Callable[[Step], None]) -> None:
    """Steps 2 to 8 of round 0, which must mix in the honest neighbours and no others."""
    exchange = node.make_exchange(TrainingStats())
    for step in exchange.steps():
        send_and_receive(step)
    assert exchange.mixed == honest(exchange.neighbours), exchange.verdicts


def honest(ranks: list[int]) -> list[int]:
    return [rank for rank in ranks if rank % 2 == 0]


class Neighbours:
    """Even ranks are near `centre`, and odd ranks send Gaussian noise. Large models repeat."""

    def __init__(self, centre: Tensor, pairs: int = MOST_DISTINCT_PAIRS) -> None:
        sketch = shared_sketch(len(centre), DEFAULTS.sketch_size, DEFAULTS.hash_seed)
        drift = HONEST_DRIFT * float(centre.std())
        self._models: list[Tensor] = []
        with seeded(DEFAULTS, "neighbours"):
            for _ in range(min(pairs, max(1, DISTINCT_BYTES // (2 * centre.nbytes)))):
                self._models.append(torch.randn_like(centre).mul_(drift).add_(centre))
                self._models.append(torch.randn_like(centre).mul_(DEVIATION))
        self._sketches = [sketch(model) for model in self._models]
        self._wants_and_offers = torch.ones(2)

    def message(self, step: str, rank: int) -> Tensor:
        if step == "request":
            return self._wants_and_offers
        messages = {"sketch": self._sketches, "model": self._models}[step]
        return messages[rank % len(messages)]

    def send_and_receive(self, step: Step) -> None:
        """Delivers from memory."""
        for rank in step.incoming:
            step.deliver(rank, self.message(step.name, rank))
