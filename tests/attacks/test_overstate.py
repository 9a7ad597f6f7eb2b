"""What a neighbour wins by overstating its work, on a user's own model and the travel radius."""

import pytest

from tests.defense.test_travel import pretrained_like
from tests.support.harness import outcome
from tests.support.liars import Truthful
from tests.support.rig import simulate

pytestmark = pytest.mark.slow
THREAT = {"nodes": 4, "byzantine": 0.25, "omniscient": True}


def test_it_wins_a_radius_wide_enough_to_ruin_sketchguard(tmp_path):
    options = THREAT | {"rule": "sketchguard", "model": pretrained_like}
    truthful, lying = (
        simulate(tmp_path / name, attack=attack, **options).summary
        for name, attack in (("truthful", Truthful), ("lying", "overstate"))
    )
    assert truthful["byzantine_accepted_rate"] == 0 < lying["byzantine_accepted_rate"]
    assert lying["honest_accuracy"] < truthful["honest_accuracy"] - 0.2


@pytest.mark.parametrize(("weigh", "same"), [("equal", True), ("samples", False)])
def test_peerguard_believes_nothing_of_it_unless_told_to_weigh_samples(tmp_path, weigh, same):
    options = THREAT | {"rule": "peerguard", "weigh": weigh, "rounds": 2, "settle": 0}
    truthful, lying = (
        simulate(tmp_path / name, attack=attack, **options)
        for name, attack in (("truthful", Truthful), ("lying", "overstate"))
    )
    assert truthful.summary["byzantine_accepted_rate"] > 0
    assert (outcome(truthful.out, 4) == outcome(lying.out, 4)) == same
