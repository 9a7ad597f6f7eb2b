"""One node's life, a round at a time. It knows neither how it trains nor how messages travel.

Every driver makes the same calls: `begin_round`, its own training, `exchange`, the steps of the
`Exchange` that this returns, and `commit`. The simulator does so for all nodes in step.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from peerfl import build
from peerfl.attacks.adversary import Adversary
from peerfl.attacks.base import OwnData
from peerfl.config import Config
from peerfl.defense import capabilities
from peerfl.defense.backdoor.guard import AntiBackdoor
from peerfl.defense.base import Context, Judge, TrainingStats
from peerfl.defense.sketch import shared_sketch
from peerfl.errors import InputError
from peerfl.jobs.weights import read_weights
from peerfl.learning.replica import Replica
from peerfl.learning.snapshot import Snapshot
from peerfl.learning.triggered import TriggeredModel
from peerfl.node.checks import TrainingChecks
from peerfl.protocol.agreement import FinalExchange
from peerfl.protocol.entries import finite_or_none
from peerfl.protocol.exchange import Exchange
from peerfl.protocol.sender import Sender
from peerfl.results.folder import extended_run
from peerfl.results.privacy import check_ledger
from peerfl.results.record import Record, make_record
from peerfl.results.store import NodeStore
from peerfl.support.stopwatch import Stopwatch
from peerfl.topology import Topology

COLUMNS = ("accuracy", "loss", "attack_success_rate")  # other numbers go under "metrics"


class Node:
    def __init__(
        self,
        config: Config,
        rank: int,
        replica: Replica,
        topology: Topology,
        judge: Judge,
        data: OwnData,
        triggered: TriggeredModel | None = None,
        store: NodeStore | None = None,
    ) -> None:
        """`replica` must still hold the initial weights. `triggered` is for `--anti-backdoor`."""
        self.config, self.rank, self.replica, self.topology = config, rank, replica, topology
        if store:
            check_ledger(config, store.folder)
        self.judge, self.triggered, self.store = judge, triggered, store
        self.round = 0  # the one under way, or the next
        self.rule, self.adversary = build.make_rule(config), None
        if rank in config.attackers:
            self.adversary = Adversary(build.make_attack(config), topology, data)
        # An attacker who ran the defence would refuse its accomplices.
        self.guard = AntiBackdoor(triggered) if triggered and not self.adversary else None
        self.sketch = shared_sketch(len(replica.parameters), config.sketch_size, config.hash_seed)
        caps_radius = capabilities.caps_radius(self.rule, config)
        self.origin = self.sketch(replica.parameters) if caps_radius else None
        self._initial = self._initial_sketch() if config.compares_models else None
        self.snapshot = Snapshot(replica)
        self._checks = TrainingChecks(config, rank, self.snapshot)
        self.watch, self.diverged, self._exported = Stopwatch(), False, False

    def _initial_sketch(self) -> Tensor:
        """The point from which travel is measured at the end. Without a shared start it is zero."""
        sketch = self.sketch(self.replica.parameters)
        return sketch if self.config.init == "shared" else sketch.zero_()

    def begin_round(self) -> None:
        """Call it before the round's training."""
        device = self.replica.vector.device
        synchronise = partial(torch.cuda.synchronize, device) if device.type == "cuda" else None
        self.watch = Stopwatch(synchronise)
        self.judge.begin(self.round)
        self.snapshot.take()
        self.watch.switch("train")

    def exchange(self, stats: TrainingStats) -> Exchange:
        """Ends the round's training. The steps of the result mix the model in place."""
        self.replica.read()
        self.diverged = self._checks.undo_if_diverged(self.round, self.judge)
        self._checks.warn_of_lost_changes(self.round)
        self.watch.switch(None)
        return self.make_exchange(stats)

    def make_exchange(self, stats: TrainingStats) -> Exchange:
        replica, round = self.replica, self.round
        neighbours, config = self.topology.neighbours(self.rank, round), self.config
        if self.topology.nodes > config.nodes:  # members have joined, and rules keep memory by rank
            config = config.model_copy(update={"nodes": self.topology.nodes})
        known = (replica.parameters, self.snapshot.parameters, self.sketch, self.judge, self.origin)
        context = Context(config, self.rank, round, *known, stats, degree=len(neighbours))
        codec, sender = build.make_codec(config, round, replica), self.adversary or Sender()
        defence = build.make_defence(self.rule, self.guard, self.watch)
        parts = (context, neighbours, codec, defence, sender, self.watch)
        if self._initial is not None and round == config.total_rounds - 1:
            return FinalExchange(*parts, origin=self._initial)
        return Exchange(*parts)

    def commit(
        self, exchange: Exchange, measured: Mapping[str, float | None], **facts: Any
    ) -> Record:
        """Ends the round with its record and its checkpoint."""
        numbers = {name: finite_or_none(value) for name, value in measured.items()}
        facts = exchange.record() | {name: numbers.pop(name, None) for name in COLUMNS} | facts
        if numbers:
            facts["metrics"] = numbers
        seconds = dict(self.watch.seconds)
        if self.store and self.guard and any(f.refuses for f in self.guard.findings.values()):
            self.store.keep_patterns(self.guard.found())
        record = make_record(self.round, diverged=self.diverged, seconds=seconds, **facts)
        return self._append(record, self.state)

    def skip(self) -> None:
        """Passes over a round that the neighbours have already left behind."""
        # A member that was stopped before it had caught up must find itself behind again.
        state = None if self.config.members else self.state
        self._append(make_record(self.round, skipped=True), state)

    def _append(self, record: Record, state: Callable[[], dict[str, Tensor]] | None) -> Record:
        if self.store:
            self.store.commit(record, state)
        self.round += 1
        return record

    def export(self) -> None:
        """Writes the final model."""
        if self.store and not self._exported:
            self.store.export(self.replica.state(), self.replica.personal)

    def retire(self) -> None:
        """Frees the copies of the model that only rounds need. None can follow."""
        del self.snapshot, self._checks, self.rule

    def resume(self, done: int) -> None:
        """Goes back to the state after `done` rounds, which the store's `progress` allows."""
        assert self.store
        saved, state, _ = self.store.latest(done)
        self.round, self._exported = done, saved < done
        if self._exported:  # it has finished, with no checkpoint of its last round
            self._load(read_weights(self.store.folder.model))
            return
        # Restored first, so that a checkpoint which is refused leaves the folder as it was.
        if state:
            self.restore(state)
        del state
        self.store.recover(done)

    def _stateful_parts(self) -> dict[str, Any]:
        """Each has a `memory`, which is a dict of tensors."""
        if not self.adversary:
            return {"rule": self.rule} | ({"anti-backdoor": self.guard} if self.guard else {})
        return {"rule": self.rule, "adversary": self.adversary, "attack": self.adversary.attack}

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint needs. It shares the live tensors, so write it at once."""
        state = {f"model/{name}": value for name, value in self.replica.changeable().items()}
        state |= {f"trained/{name}": torch.ones(1) for name in self.replica.trained_buffers}
        for owner, part in self._stateful_parts().items():
            for name, value in part.memory.items():
                state[f"{owner}/{name}"] = value.detach().to("cpu", copy=True).contiguous()
                if not value.is_cpu:
                    state[f"on device/{owner}/{name}"] = torch.ones(1)
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        replica = self.replica
        self._load(section(state, "model"))
        replica.trained_buffers = section(state, "trained").keys() & replica.buffer_sizes
        for name in section(state, "on device"):
            state[name] = state[name].to(replica.vector.device)
        for owner, part in self._stateful_parts().items():
            part.memory = section(state, owner)

    def _load(self, weights: dict[str, Tensor]) -> None:
        if not self.replica.load(weights):
            raise InputError(f"node {self.rank}'s checkpoint was made with another model")


def section(state: dict[str, Tensor], owner: str) -> dict[str, Tensor]:
    prefix = f"{owner}/"
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def resume_together(nodes: Sequence[Node], agree: Callable[[int], int] = lambda done: done) -> None:
    """A stop may have come between two nodes' checkpoints, so all go back to one that all have.

    `agree` takes the round that these nodes can start from, and gives the whole network's.
    """
    stores = [node.store for node in nodes if node.store]
    extended = extended_run(stores[0].config, stores[0].folder.path.parent)
    progress = {store: store.progress(extended) for store in stores}
    done = agree(min(progress.values()))
    # All have the start in common, but going back to it would throw a whole run away.
    far = not done and any(len(each.folder.checkpoints()) > 1 for each in stores if progress[each])
    if far or any(progress[each] != done and each.latest(done)[0] != done for each in stores):
        raise InputError(
            "the nodes have no checkpoint in common; resume with `peerfl run --backend gloo`"
        )
    for node in nodes:
        node.resume(done)
