"""A model's membership of the network: its rule, its attack, and one exchange a round."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from peerfl.attacks.adversary import Adversary
from peerfl.attacks.backdoors import Backdoor
from peerfl.attacks.base import Attack, OwnData
from peerfl.config import Config
from peerfl.config.names import ATTACKS, RULES
from peerfl.defense import capabilities
from peerfl.defense.backdoor.filter import BackdoorFilter
from peerfl.defense.backdoor.guard import AntiBackdoor
from peerfl.defense.base import Context, Judge, Rule, TrainingStats
from peerfl.defense.nearest import NearestMixing
from peerfl.defense.sketch import shared_sketch
from peerfl.defense.wrapper import Wrapper
from peerfl.errors import InputError
from peerfl.learning.perturbed import PerturbedModel
from peerfl.learning.replica import Replica
from peerfl.learning.snapshot import Snapshot
from peerfl.protocol.codec import Codec
from peerfl.protocol.exchange import Exchange
from peerfl.protocol.sender import Sender
from peerfl.protocol.sliced import Sliced
from peerfl.support import plugins
from peerfl.support.stopwatch import Stopwatch
from peerfl.topology import Topology

Kind = TypeVar("Kind", Rule, Attack)


def _make(reference: str, base: type[Kind], config: Config) -> Kind:
    kind = plugins.load(reference)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"{reference} must be a subclass of peerfl.{base.__name__}")
    with plugins.blame_users_frames(reference):
        return kind(config)


def make_rule(config: Config) -> Rule:
    return _make(RULES.get(config.rule, config.rule), Rule, config)


def make_attack(config: Config) -> Attack:
    return _make(ATTACKS.get(config.attack, config.attack), Attack, config)


def make_backdoor(config: Config) -> Backdoor | None:
    """The run's attack, if it has a trigger."""
    attack = make_attack(config) if config.attackers else None
    return attack if isinstance(attack, Backdoor) else None


def make_codec(config: Config, round: int, replica: Replica) -> Codec:
    kind = Sliced if config.budget or config.bits else Codec
    return kind(config, round, replica)


class NodeState:
    def __init__(
        self,
        config: Config,
        rank: int,
        replica: Replica,
        topology: Topology,
        judge: Judge,
        data: OwnData,
        perturbed: PerturbedModel | None = None,
    ) -> None:
        """`replica` must still hold the initial weights. `perturbed` is for `--anti-backdoor`."""
        self.config, self.rank, self.replica, self.topology = config, rank, replica, topology
        self.judge = judge
        self.rule = make_rule(config)
        self.adversary = None
        if rank in config.attackers:
            self.adversary = Adversary(make_attack(config), topology, data)
        # An attacker who ran the defence would refuse its accomplices.
        self.guard = AntiBackdoor(perturbed) if perturbed and not self.adversary else None
        self.sketch = shared_sketch(len(replica.parameters), config.sketch_size, config.hash_seed)
        self.origin = (
            self.sketch(replica.parameters) if capabilities.caps_radius(self.rule, config) else None
        )
        self.snapshot = Snapshot(replica)
        self.start = self.snapshot.vector[: len(replica.parameters)]
        self.warned: set[str] = set()

    def exchange(self, round: int, watch: Stopwatch, work: TrainingStats | None = None) -> Exchange:
        config, w = self.config, self.replica.parameters
        known = (w, self.start, self.sketch, self.judge, self.origin, work or TrainingStats())
        neighbours = self.topology.neighbours(self.rank, round)
        context = Context(config, self.rank, round, *known, degree=len(neighbours))
        codec, sender = make_codec(config, round, self.replica), self.adversary or Sender()
        return Exchange(context, neighbours, codec, self._defence(watch), sender, watch)

    def _defence(self, watch: Stopwatch) -> Rule | Wrapper:
        """The rule in one round's wrappers, the innermost first."""
        defence: Rule | Wrapper = self.rule
        if self.config.nnm:
            defence = NearestMixing(defence)
        if self.guard:
            defence = BackdoorFilter(defence, self.guard, watch)
        return defence

    def _stateful_parts(self) -> dict[str, Any]:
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
        if not self.replica.load(section(state, "model")):
            raise InputError(f"node {self.rank}'s checkpoint was made with another model")
        self.replica.trained_buffers = section(state, "trained").keys() & self.replica.buffer_sizes
        for name in section(state, "on device"):
            state[name] = state[name].to(self.replica.vector.device)
        for owner, part in self._stateful_parts().items():
            part.memory = section(state, owner)


def section(state: dict[str, Tensor], owner: str) -> dict[str, Tensor]:
    prefix = f"{owner}/"
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
