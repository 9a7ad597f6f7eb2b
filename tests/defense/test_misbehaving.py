"""Whatever a neighbour's history, misbehaving never improves its standing under peerguard."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.judges import restart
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
    names = ("trust", "merit", "failures", "offences", "suspicion", "multiplicity")
    trust, merit, *debts = (float(memory[name][liar]) for name in names)
    return np.array([trust, merit, *(-each for each in debts)])


@pytest.mark.parametrize("setting", SETTINGS)
@quick
@given(st.lists(st.sampled_from(BEHAVIOURS * 2 + FAULTS), min_size=1, max_size=8))
@example(["harms", *FAULTS])
@example(["helps", *FAULTS])
@example(["harms", "far in part"])
@pytest.mark.slow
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
            restart(network, start)
            trained = start + 0.05 * (1 - start) + 0.02 * rng.normal(size=(3, DIM))
            trained[liar] -= 0.2 * (act == "harms") * (1 - start[0])
            network.members[liar].adversary.attack.act = act
            before = standing(network, victim, liar) if round else None
            network.play(round, trained, silent={(act.removeprefix("no "), liar)})
            if act in FAULTS:
                assert (standing(network, victim, liar) <= before).all(), act


def in_part(monkeypatch):
    """Nodes in few bits, of which half lie, and a function that plays a round with their acts."""
    monkeypatch.setattr("peerfl.defense.blocks.CHUNK", 256)
    start = cluster(1, DIM).repeat(4, 0)
    threat = {"attack": "tests.support.liars:Scripted", "byzantine": 0.5, "rounds": 100}
    network = Network(start, rule="peerguard", seed=77, wire_bits=4, **threat)
    models = alike(start, network.attackers)

    def play(round, *acts):
        for liar, act in zip(network.attackers, acts, strict=True):
            network.members[liar].adversary.attack.act = act
        restart(network, start).play(round, models)
        return network.members[network.honest[0]].rule.memory

    return network.attackers, play


def alike(start, liars):
    models = start + 0.05 * (1 - start) + 0.05 * np.random.default_rng(0).normal(size=start.shape)
    models[liars[1]] = models[liars[0]]
    return models


def test_a_colluder_hides_no_accomplice_by_sending_its_model_in_part(monkeypatch):
    liars, play = in_part(monkeypatch)
    assert play(0, "helps", "far in part")["multiplicity"][liars].min() > 1.5


def test_models_sent_in_part_do_not_dull_the_first_score(monkeypatch):
    (liar, _), play = in_part(monkeypatch)
    for round in range(3):
        memory = play(round, "far in part", "helps")
    assert (memory["trust"][liar], memory["met"][liar]) == (0, 0)
