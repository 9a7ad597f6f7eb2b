"""A node under `--epsilon`. Its rows reach what it sends and stores only through the ledger."""

from functools import cached_property

from peerfl import build
from peerfl.config import Config
from peerfl.config.jobs import BUILT_IN, RANK
from peerfl.data.samples import Shard
from peerfl.data.units import Units, places
from peerfl.errors import InputError
from peerfl.learning.learner import Learner
from peerfl.learning.replica import Replica
from peerfl.node.training import TrainingNode
from peerfl.privacy import judge
from peerfl.privacy.learner import PrivateLearner
from peerfl.privacy.ledger import Ledger, plan
from peerfl.protocol.exchange import Exchange
from peerfl.results.privacy import FILE, Spending, read_spending
from peerfl.topology import Topology


class PrivateNode(TrainingNode):
    learner: PrivateLearner
    judge: judge.PrivateJudge
    learner_kind = PrivateLearner

    def _make_learner(self, config: Config, rank: int, replica: Replica, shard: Shard) -> None:
        self.learner = PrivateLearner(config, rank, replica, shard)
        self._data = judge.PrivateJudge(self.learner)  # type: ignore[assignment]
        self._keys = self.learner.keys_of(shard[0])
        keys, is_ours = self.learner.keys_of(shard[1]), None
        is_common = config.form is BUILT_IN or (
            config.test_data and RANK not in str(config.test_data)
        )
        if is_common and config.rank is None:  # or one folder would hold a release from every node
            is_ours = (places(keys, config.seed, "partition") * config.nodes).astype(int) == rank
        self._test_units = Units(keys, is_ours)

    @cached_property
    def ledger(self) -> Ledger:
        """Opened in the first round, since a start that is refused must change nothing."""
        config, folder = self.config, self.store.folder
        if not (spending := read_spending(folder)):
            if folder.recorded_bytes and not all(each["skipped"] for each in folder.records()):
                raise InputError(
                    f"{folder.path / FILE} is gone, so the budget is unknown; restore it"
                )
            spending = planned(config, self.rank, self.topology, len(Units(self._keys)))
            spending.save(folder)
        judges = places(self._keys, config.seed, "judging") < spending.judging_share
        self.learner.units, self.judge.units = Units(self._keys, ~judges), Units(self._keys, judges)
        self.learner.ledger, self._samples = Ledger(spending, folder), spending.noisy_count
        return self.learner.ledger

    def train(self) -> Exchange:
        trials = _trials(self.config, self.rank, self.topology, self.round)
        self.judge.allowed = self.ledger.spend("judging", trials)
        return super().train()

    def _measure(self, done: int) -> dict[str, float | None]:
        measured: dict[str, float | None] = {}
        if self.config.evaluates_after(done):
            mechanism = "last test" if done == self.config.total_rounds else "test"
            measured = judge.evaluate(self.learner, self._test_units, mechanism)
        return measured | {"epsilon": self.ledger.spending.epsilon}


def planned(config: Config, rank: int, topology: Topology, units: int) -> Spending:
    rounds = range(config.total_rounds * (build.make_rule(config).holds_out_data and config.mixes))
    return plan(config, units, sum(_trials(config, rank, topology, each) for each in rounds))


def _trials(config: Config, rank: int, topology: Topology, round: int) -> int:
    """One for each model that may be pulled, and one for our own step."""
    degree = len(topology.neighbours(rank, round))
    return min(degree, config.max_pulls or degree) + (round < config.rounds)


def describe_plan(learner: Learner) -> str:
    """For `peerfl check`. It spends nothing, as it is shown at the site alone."""
    assert isinstance(learner, PrivateLearner)
    config, units = learner.config, len(Units(learner.keys_of(learner.train_data)))
    spending = planned(config, learner.rank, Topology.of(config), units)
    training = spending.mechanisms["training"]
    return (
        f"ε = {spending.budget:g} at δ = {spending.delta:.2g} needs a noise multiplier of about "
        f"{training.noise_multiplier:.2g}, for {training.planned_steps:,} steps that each sample "
        f"{training.sample_rate:.1%} of {units:,} {'units' if config.privacy_unit else 'rows'}"
    )
