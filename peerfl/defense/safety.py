"""Refuses settings under which a defence would give no protection. No torch is imported.

These are no part of `Config`'s validation, since a stored run that has them must still open.
"""

import numpy as np

from peerfl.config import Config, share_of
from peerfl.errors import InputError
from peerfl.topology import Topology

ROUNDS_SAMPLED = 50  # of a graph that is drawn anew in every round


def check(config: Config, assumes_attackers: bool) -> None:
    if assumes_attackers or config.nnm:
        name = config.rule_option if assumes_attackers else "--nnm"
        require_share(config, name)
        _require_an_attacker(config, name)
    if config.anti_backdoor:
        _require_whole_models_to_compare(config)


def require_share(config: Config, name: str) -> None:
    """A site has no true share of attackers to fall back on, as an experiment has."""
    if config.is_deployed and config.assumed_byzantine is None and not config.byzantine:
        raise InputError(
            f"{name} is no defence unless it is told the share of neighbours that may attack; "
            "give --assumed-byzantine, as in 0.34, or 0 if you trust them all"
        )


def _require_an_attacker(config: Config, name: str) -> None:
    for degree in degrees(config) if config.expects_real_attackers else ():
        if not share_of(config.assumed_share, degree):
            least = f"at least {-(-100 // degree) / 100:g}, or " if degree > 1 else ""
            raise InputError(
                f"--assumed-byzantine {config.assumed_share:g} of {degree} neighbour(s) rounds "
                f"down to no attacker, so {name} would be no defence; give {least}0 if you trust "
                "them all"
            )


def _require_whole_models_to_compare(config: Config) -> None:
    if config.budget:
        option = "--pull-budget" if config.pull_budget else "--compress"
        raise InputError(
            f"--anti-backdoor gives no protection with {option}, as a share shows only part of a "
            "backdoor; --wire-bits alone keeps models whole"
        )
    if config.max_pulls == 1 and max(degrees(config), default=0) > 1:
        raise InputError(
            "--anti-backdoor gives no reliable protection with --max-pulls 1, as it then has no "
            "second model to compare with; pull more"
        )


def degrees(config: Config, topology: Topology | None = None) -> list[int]:
    """The most neighbours in a round: of our node, or else of each node that has any."""
    topology = topology or Topology.of(config)
    rounds = min(config.rounds, ROUNDS_SAMPLED) if topology.probability < 1 else 1
    most = np.max([topology.adjacency(round).sum(axis=1) for round in range(rounds)], axis=0)
    return sorted(set((most if config.rank is None else most[[config.rank]]).tolist()) - {0})
