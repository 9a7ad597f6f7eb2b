"""`--outer-momentum`, against worked examples."""

import numpy as np
import pytest

from peerfl import Config, InputError
from tests.support.harness import outcome
from tests.support.rig import Network, simulate


def test_it_follows_a_worked_example_and_ends_with_the_training():
    """Over three rounds, 0.8 decays to 0.8, 0.6 and 0.2. Each round's move is 1."""
    options = {"rule": "fedavg", "alpha": 0.5, "outer_momentum": 0.8, "rounds": 3, "settle": 2}
    network, path = Network(np.zeros((2, 1)), **options), []
    for round in range(3):
        path.append(network.play(round, network.models + np.array([[0], [2]])).models[0, 0])
    velocities = np.array([1, 0.6 * 1 + 1, 0.2 * 1.6 + 1])
    assert path == pytest.approx(np.cumsum(1 + velocities * [0.8, 0.6, 0.2]))
    assert network.play(3).models[0, 0] == path[-1]
    assert "velocity" not in network.members[0].rule.memory


def test_a_run_with_momentum_and_adjusted_logits_resumes_exactly(tmp_path):
    options = {"rule": "peerguard", "outer_momentum": 0.5, "logit_adjustment": True}
    options |= {"horizon": 4, "settle": 1, "batch_size": 8, "local_steps": 3}
    simulate(tmp_path / "whole", **options)
    simulate(tmp_path / "parts", **options, rounds=1)
    simulate(tmp_path / "parts", **options, resume=True)
    assert outcome(tmp_path / "parts", 3) == outcome(tmp_path / "whole", 3)


@pytest.mark.parametrize("momentum", [-0.1, 1])
def test_a_momentum_that_would_not_decay_is_refused(tmp_path, momentum):
    with pytest.raises(InputError, match=r"outer.momentum"):
        simulate(tmp_path, outer_momentum=momentum)


@pytest.mark.parametrize(
    "options", [{"rule": "sketchguard"}, {"rule": "peerguard", "model": "own.py:model"}], ids=str
)
def test_neither_is_on_by_default_where_it_was_not_measured(options):
    config = Config(**options)
    assert not (config.outer_momentum or config.logit_adjustment)
