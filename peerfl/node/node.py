"""One node's life, a round at a time: train, exchange, evaluate, record.

A driver calls `train`, carries out the steps of the `Exchange` that it returns, and calls
`finish`. The simulator does so for all nodes in step, and the real runtime for one.
"""

import time
from collections.abc import Callable
from functools import partial

from torch import Tensor

from peerfl.attacks.backdoors import Backdoor
from peerfl.config import Config
from peerfl.data.samples import Shard
from peerfl.defense.base import TrainingStats
from peerfl.errors import InputError
from peerfl.learning.evaluation import evaluate
from peerfl.learning.judge import DataJudge
from peerfl.learning.learner import Learner
from peerfl.learning.perturbed import PerturbedModel
from peerfl.learning.replica import Replica
from peerfl.node.harm import MixingHarm
from peerfl.node.member import NodeState, make_backdoor, section
from peerfl.node.round import Round
from peerfl.protocol.exchange import Exchange
from peerfl.results.folder import extended_nodes, make_directory, make_record
from peerfl.results.store import NodeStore
from peerfl.topology import Topology


class Node:
    def __init__(
        self,
        config: Config,
        rank: int,
        replica: Replica,
        shard: Shard,
        topology: Topology,
        store: NodeStore,
    ) -> None:
        self.config, self.rank, self.store = config, rank, store
        self.learner = Learner(config, rank, replica, shard)
        self.judge = DataJudge(self.learner)
        self.perturbed = PerturbedModel.of(self.learner) if config.anti_backdoor else None
        self.member = NodeState(
            config, rank, replica, topology, self.judge, self.judge, self.perturbed
        )
        self.backdoor = make_backdoor(config)  # to measure its success
        if (adversary := self.member.adversary) and isinstance(adversary.attack, Backdoor):
            adversary.attack.prepare(self.learner)
        self._harm = MixingHarm(self.learner)
        self._exported = False
        self._spent = 0.0  # seconds between the last exchange and the training after it

    def progress(self, extended: bool = False) -> int:
        """The rounds that need not be done again. A finished node may have no checkpoint."""
        saved, rounds = self.store.latest()[0], self.config.total_rounds
        folder = self.store.folder
        self._exported = saved < rounds and folder.finished and folder.model.exists()
        self._exported &= not extended
        return rounds if self._exported else saved

    def resume(self, done: int) -> None:
        """Goes back to the state after `done` rounds, which `progress` must have allowed."""
        self._exported &= done == self.config.total_rounds
        if not self._exported:
            # Restored first, so that a checkpoint which is refused leaves the folder as it was.
            if state := self.store.latest(done)[1]:
                self.member.restore(state)
                self.learner.restore(section(state, "learner"))
            del state
            make_directory(self.store.folder.path)
            self.store.recover(done)
            self.judge.begin(done)

    def train(self, number: int) -> Exchange:
        learner, adversary = self.learner, self.member.adversary
        poison = partial(adversary.attack.poison, data=self.judge) if adversary else None
        self._round = round = Round(self.member, number)
        with round.watch("train"):
            effort = (
                0.0 if number >= self.config.rounds else learner.train(number, poison, self._spent)
            )
        exchange = round.exchange(TrainingStats(effort, len(learner.train_data)))
        if round.diverged:
            learner.forget_optimizer()
        with round.watch("evaluate"):
            self._harm.before_mixing(number)
        return exchange

    def finish(self, exchange: Exchange) -> None:
        config, round, begun = self.config, self._round, time.monotonic()
        self.member.replica.write()
        done, measured = round.number + 1, {}
        self.judge.begin(done)
        with round.watch("evaluate"):
            self._harm.after_mixing(round.number)
            if done % config.eval_every == 0 or done in (config.rounds, config.total_rounds):
                measured = evaluate(self.learner, round.number, self.backdoor)
        if round.found:
            self.store.keep_patterns(round.found)
        self.store.commit(round.record(measured), self._state)
        self._spent = time.monotonic() - begun
        del self._round

    def skip(self, round: int) -> None:
        """Passes over a round that the neighbours have already left behind."""
        self.judge.begin(round + 1)
        # A member that was stopped before it had caught up must find itself behind again.
        state = None if self.config.members else self._state
        self.store.commit(make_record(round, skipped=True), state)

    def _state(self) -> dict[str, Tensor]:
        learnt = {f"learner/{name}": value for name, value in self.learner.state().items()}
        return self.member.state() | learnt

    def export(self) -> None:
        if not self._exported:
            self.store.export(self.member.replica.state())


def resume_together(nodes: list[Node], agree: Callable[[int], int] = lambda done: done) -> int:
    """A stop may have come between two nodes' checkpoints, so all go back to one that all have.

    `agree` takes the round that these nodes can start from, and gives the whole network's.
    """
    extended = bool(extended_nodes(nodes[0].config, nodes[0].store.folder.path.parent))
    progress = {node: node.progress(extended) for node in nodes}
    done = agree(min(progress.values()))
    # All have the start in common, but going back to it would throw a whole run away.
    far = not done and any(
        len(node.store.folder.checkpoints()) > 1 for node in nodes if progress[node]
    )
    if far or any(progress[node] != done and node.store.latest(done)[0] != done for node in nodes):
        raise InputError(
            "the nodes have no checkpoint in common; resume with `peerfl run --backend gloo`"
        )
    for node in nodes:
        node.resume(done)
    return done
