"""Whatever a neighbour's history, misbehaving never improves its standing under peerguard."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.rig import Network, cluster, quick

DIM = 8 * 256
BEHAVIOURS = ("helps", "harms")
FAULTS = ("no sketch", "no request", "no model", "nan", "nan sketch", "far", "far in part")
SETTINGS = {
    "whole": {},
    "compress": {"compress": True},
    "shares": {"pull_budget": 1},
    "bits": {"wire_bits": 4},
}


def standing(network, victim, liar):
    memory = network.members[victim].rule.memory
    names = ("trust", "standing", "failures", "offences", "suspicion")
    trust, slope_rank, *debts = (float(memory[name][liar]) for name in names)
    return np.array([trust, slope_rank, *(-each for each in debts)])


@pytest.mark.parametrize("setting", SETTINGS)
@quick
@given(st.lists(st.sampled_from(BEHAVIOURS * 2 + FAULTS), min_size=1, max_size=8))
@example(["harms", *FAULTS])
@example(["helps", *FAULTS])
@example(["harms", "far in part"])
def test_misbehaving_gains_nothing(setting, acts):
    start, rng = cluster(1, DIM), np.random.default_rng(0)
    options = {"attack": "tests.support.liars:Scripted", "byzantine": 0.34, "rounds": 100}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("peerfl.defense.blocks.CHUNK", 256)  # a chunk for each block
        # A seed of its own, since the layouts are cached by seed.
        network = Network(
            start.repeat(3, 0), rule="peerguard", seed=77, **options | SETTINGS[setting]
        )
        (liar,), victim = network.attackers, network.honest[0]
        for round, act in enumerate(["helps", *acts]):
            for member in network.members:
                member.replica.vector.numpy()[:] = start
                member.replica.write()
            trained = start + 0.05 * (1 - start) + 0.02 * rng.normal(size=(3, DIM))
            trained[liar] -= 0.2 * (act == "harms") * (1 - start[0])
            network.members[liar].adversary.attack.act = act
            before = standing(network, victim, liar) if round else None
            network.play(round, trained, silent={(act.removeprefix("no "), liar)})
            if act in FAULTS:
                assert (standing(network, victim, liar) <= before).all(), act
