"""A ratio means something only if the baseline does the same job as peerfl. Nothing is timed."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from benchmarks import baselines
from benchmarks.defence import plain_defence
from benchmarks.neighbours import Neighbours, defend, make_node, paper_model
from benchmarks.training import make_learner, plain_model
from peerfl.config import Config
from peerfl.defense.sketch import CountSketch

DEGREE = 6


@pytest.mark.parametrize("dim", [5_000, 600_037])
def test_full_tables_give_the_same_sketch(dim):
    vector = torch.randn(dim, generator=torch.Generator().manual_seed(0))
    sketch = CountSketch(dim)
    plain = torch.from_numpy(baselines.TableSketch(sketch)(vector)).float()
    assert_close(sketch(vector), plain, rtol=0, atol=1e-3)


@pytest.mark.parametrize("rule", ["sketchguard", "balance"])
def test_the_plain_round_mixes_the_same_model(rule):
    replica = paper_model("tiny")
    member, neighbours = make_node(replica, DEGREE, rule), Neighbours(replica.vector, DEGREE)
    before = replica.vector.clone()
    state, kept = plain_defence(member, neighbours)()
    defend(member, neighbours.send_and_receive)
    assert kept == [2, 4, 6]
    assert not torch.allclose(replica.vector, before)
    assert_close(replica.vector, parameters_to_vector(state.values()), rtol=0, atol=1e-7)


def test_the_plain_round_verifies_what_it_pulls():
    replica = paper_model("tiny")
    neighbours = Neighbours(replica.vector, DEGREE)
    neighbours.message("model", 4).mul_(1.1)  # still near, but no longer what its sketch says
    _, kept = plain_defence(make_node(replica, DEGREE, "sketchguard"), neighbours)()
    assert kept == [2, 6]


def test_the_plain_loop_trains_the_same_weights():
    config = Config(nodes=1, model="tiny", max_samples=96)
    learner = make_learner(config)
    model = plain_model(learner)
    before = parameters_to_vector(model.parameters()).detach()
    baselines.train(config, model, learner.batches(0))
    learner.train(0)
    learner.replica.read()
    assert not torch.allclose(learner.replica.vector, before, atol=1e-3)
    assert_close(
        learner.replica.vector, parameters_to_vector(model.parameters()), rtol=0, atol=1e-5
    )


@pytest.mark.slow
def test_those_that_measure_memory_import_no_torch():
    """A child's peak memory starts at its parent's."""
    modules = ", ".join(
        f"benchmarks.{name}" for name in ("memory", "copies", "simulation", "growth")
    )
    code = f"import sys, benchmarks.isolated, {modules}; sys.exit('torch' in sys.modules)"
    root = Path(__file__).parent.parent
    subprocess.run([sys.executable, "-c", code], check=True, cwd=root)
