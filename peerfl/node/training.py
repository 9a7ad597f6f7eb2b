"""A node that trains and evaluates by itself, as under `run`, `node` and `simulate`."""

import time
from functools import partial

from torch import Tensor

from peerfl import build
from peerfl.attacks.backdoors import Backdoor
from peerfl.config import Config
from peerfl.data.samples import Shard
from peerfl.defense.base import TrainingStats
from peerfl.learning.evaluation import evaluate
from peerfl.learning.judge import DataJudge
from peerfl.learning.learner import Learner
from peerfl.learning.replica import Replica
from peerfl.learning.triggered import TriggeredModel
from peerfl.node.first_round import FirstRound
from peerfl.node.harm import MixingHarm
from peerfl.node.node import Node, section
from peerfl.protocol.exchange import Exchange
from peerfl.results.store import NodeStore
from peerfl.topology import Topology


class TrainingNode(Node):
    store: NodeStore
    learner_kind = Learner

    def __init__(
        self,
        config: Config,
        rank: int,
        replica: Replica,
        shard: Shard,
        topology: Topology,
        store: NodeStore,
    ) -> None:
        self.shard = shard  # whole, whatever the judge holds out
        self._make_learner(config, rank, replica, shard)
        judge = self._data
        triggered = TriggeredModel.of(self.learner) if config.anti_backdoor else None
        super().__init__(config, rank, replica, topology, judge, judge, triggered, store)
        self.backdoor = build.make_backdoor(config)  # to measure its success
        if self.adversary and isinstance(self.adversary.attack, Backdoor):
            self.adversary.attack.prepare(self.learner)
        self._harm = MixingHarm(self.learner)
        self._first_round = FirstRound(self.learner, store.folder)
        self._spent = 0.0  # seconds between the last exchange and the training after it

    def _make_learner(self, config: Config, rank: int, replica: Replica, shard: Shard) -> None:
        self.learner = self.learner_kind(config, rank, replica, shard)
        self._samples = len(self.learner.train_data)
        holds_out = build.make_rule(config).holds_out_data and config.mixes
        self._data = DataJudge(self.learner, self.learner.hold_out() if holds_out else None)

    def train(self) -> Exchange:
        """The round up to its exchange."""
        learner, adversary, effort = self.learner, self.adversary, 0.0
        self._first_round.before_training(self.round)
        self.begin_round()
        if self.round < self.config.rounds:
            poison = partial(adversary.attack.poison, data=self._data) if adversary else None
            effort = learner.train(self.round, poison, self._spent)
        exchange = self.exchange(TrainingStats(effort, self._samples))
        if self.diverged:
            learner.forget_optimizer()
        self._first_round.after_training(self.round, self.diverged)
        with self.watch("evaluate"):
            self._harm.before_mixing(self.round)
        return exchange

    def finish(self, exchange: Exchange) -> None:
        """The round after its exchange."""
        done, begun = self.round + 1, time.monotonic()
        self.judge.begin(done)  # which lets go of this round's samples
        with self.watch("evaluate"):
            self._harm.after_mixing(self.round)
            measured = self._measure(done)
        self.commit(exchange, measured)
        self._spent = time.monotonic() - begun

    def _measure(self, done: int) -> dict[str, float | None]:
        # Under --epsilon this is an attacker, whose test rows the private nodes may share.
        if self.config.epsilon or not self.config.evaluates_after(done):
            return {}
        final = self.store.folder if done == self.config.total_rounds else None
        return evaluate(self.learner, self.round, self.backdoor, final)

    def state(self) -> dict[str, Tensor]:
        learnt = {f"learner/{name}": value for name, value in self.learner.state().items()}
        return super().state() | learnt

    def restore(self, state: dict[str, Tensor]) -> None:
        super().restore(state)
        self.learner.restore(section(state, "learner"))
