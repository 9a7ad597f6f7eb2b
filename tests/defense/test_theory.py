"""The claims of docs/algorithms.md."""

import math

import numpy as np
import pytest
import torch

from peerfl import CountSketch
from tests.support.rig import Network, length, plug


@pytest.mark.parametrize(
    ("size", "epsilon", "stretch"),
    [(180, 0.75, 2.64), (350, 0.51, 1.77), (1000, 0.30, 1.37), (10_000, 0.09, 1.09)],
)
def test_the_table_of_sizes(size, epsilon, stretch):
    sketch = CountSketch(6_603_710, size)
    assert (sketch.epsilon(), sketch.stretch()) == pytest.approx((epsilon, stretch), abs=0.005)


def test_a_sketch_too_small_promises_nothing():
    assert CountSketch(6_603_710, 100).stretch() == math.inf


@pytest.mark.parametrize(("dim", "size", "seeds"), [(2000, 200, 2000), (300_000, 1000, 100)])
def test_what_the_sketch_accepts_lies_within_gamma_eff(dim, size, seeds):
    w, offset = torch.randn(2, dim, generator=torch.Generator().manual_seed(0))
    sketches = (CountSketch(dim, size, seed) for seed in range(seeds))
    seen = np.array([length(sketch(offset)) / length(sketch(w)) for sketch in sketches])
    # By linearity, this is how many radii away a neighbour may lie and still pass.
    reach = length(offset) / length(w) / seen
    for rate in (0.3, 0.01, 1e-6):
        assert np.mean(reach > CountSketch(dim, size).stretch(rate)) <= rate
    # Nor is the bound idle: the sketch errs by a good part of it.
    assert reach.max() - 1 > (CountSketch(dim, size).stretch(0.01) - 1) / 4


def test_a_few_heavy_coordinates_fail_at_a_rate_near_one_over_k():
    pair = torch.zeros(1000)
    pair[:2] = 1
    sketches = [CountSketch(1000, 50, seed) for seed in range(3000)]
    errors = np.array([length(sketch(pair)) ** 2 / 2 - 1 for sketch in sketches])
    assert np.mean(np.abs(errors) > 0.99) == pytest.approx(1 / 50, rel=0.4)


def descend(rule, attack, **options):
    """Noisy descent on ½‖w − 1‖², so μ = L = 1. The worst honest gap, as a share of the first."""
    rng, rounds, dim = np.random.default_rng(0), 40, 300
    start = np.full((6, dim), 2.0)
    network = Network(start, rule=rule, attack=attack, byzantine=0.5, rounds=rounds, **options)
    for round in range(rounds):
        gradients = network.models - 1 + 0.1 * rng.normal(size=(6, dim))
        network.play(round, network.models - gradients / 4)
    return length(network.models[network.honest] - 1).max() ** 2 / dim


# With no attacker mixed in, Theorem 1 leaves (1 − μη)^T + 2Lηδ²/μ, over a first gap of d/2.
NOISE_FLOOR = 0.75**40 + 2 * 0.25 * 0.1**2 / 0.5


@pytest.mark.parametrize("attack", ["gaussian", "null-space", "bait", "nan"])
def test_a_strongly_convex_problem_converges_under_attack(attack):
    assert descend("sketchguard", attack) < NOISE_FLOOR


def test_without_a_defence_it_does_not():
    assert descend("fedavg", "gaussian") > 1


def test_an_attacker_inside_the_radius_leaves_an_error_that_grows_with_gamma():
    errors = [descend("sketchguard", "shrink", attack_scale=0.7, gamma=g) for g in (0.1, 0.5, 2)]
    assert errors == sorted(errors)
    assert errors[0] < NOISE_FLOOR < errors[-1] / 10


def test_mixing_moves_a_model_by_at_most_a_share_of_the_radius():
    """Inequality (8) of the proof, with γ itself, even against a sketch that lies."""
    moves = []
    for scale in np.linspace(1, 4, 13):
        w = np.ones((3, 300))
        network = Network(w, attack=plug("Stretches"), attack_scale=scale, byzantine=0.67).play()
        moves.append(length(network.models[network.honest[0]] - 1) / length(w[0]))
    assert 0.85 < max(moves) <= (1 - 0.5) * 2 + 1e-6
