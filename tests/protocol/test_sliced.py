"""Whole exchanges under --pull-budget and --wire-bits, among vectors that are known."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import peerfl
from peerfl.build import make_rule
from peerfl.defense import capabilities
from peerfl.defense.base import TrainingStats
from peerfl.defense.blocks import BlockRange, Layout
from tests.support.rig import Network, cluster, length, plug, quick, simulate

DIM = 40 * 256 - 17
COMPRESSED = {"compress": True, "sketch_size": 1000}


def asked(network, rank, neighbour, round=0):
    """The mask of what a node asked of its neighbour, read from the request itself."""
    first, count = network.sent["request", rank, neighbour][2:4].astype(int).tolist()
    layout = Layout(len(network.members[0].replica.parameters), network.config.seed, round)
    return layout.mask(BlockRange(first, count)).numpy()


def expected(network, models, senders, weights=None, own=0.5):
    """Node 0's model, with each number mixed with the mean of its suppliers'."""
    masks = np.stack([asked(network, 0, j) for j in senders]) * np.c_[weights or [1] * len(senders)]
    total = (masks * (models[senders] - models[0])).sum(axis=0)
    return models[0] + (1 - own) * total / np.maximum(masks.sum(axis=0), 1e-9)


@pytest.mark.parametrize("budget", [0.5, 1, 2.5, 9])
@pytest.mark.parametrize("rule", ["sketchguard", "balance", "oracle"])
def test_each_number_is_mixed_with_its_suppliers(rule, budget):
    models = cluster(5, DIM)
    network = Network(models, rule=rule, pull_budget=budget).play()
    assert np.allclose(network.models[0], expected(network, models, [1, 2, 3, 4]), atol=1e-6)
    received = sum(network.sent["model", j, 0].nbytes for j in range(1, 5))
    assert received == min(budget, 4) * 40 * 256 * 4
    shares = [each["share"] for each in network.records[0]["neighbours"].values()]
    assert shares == [min(budget, 4) / 4] * 4


def test_fedavg_counts_a_column_s_suppliers():
    models = cluster(5, DIM)
    network = Network(models, rule="fedavg", pull_budget=2, wire_dtype="float16").play()
    mean = expected(network, models, [1, 2, 3, 4], own=1 / 3)
    assert np.allclose(network.models[0], mean, atol=2e-3)
    assert network.sent["model", 1, 0].nbytes == 20 * 256 * 2


@pytest.mark.parametrize(("bits", "error"), [(2, 0.65), (3, 0.37), (8, 0.03)])
def test_coding_adds_only_its_rounding_error(bits, error):
    models = cluster(5, DIM)
    network = Network(models, **COMPRESSED, wire_bits=bits).play()
    exact = expected(network, models, [1, 2, 3, 4])
    assert 0.7 * error < length(network.models[0] - exact) / length(exact - models[0]) < error
    assert network.sent["model", 1, 0].nbytes == 10 * (32 * bits + 1)


@pytest.mark.parametrize("rule", ["sketchguard", "peerguard", "sketch-krum", "sketch-ubar"])
def test_a_rule_that_swaps_sketches_gets_whole_models_from_their_low_bits(rule):
    starts, models = cluster(6, DIM, spread=0), cluster(6, DIM, seed=0) * 0.9 + 0.1
    plain = Network(starts, rule=rule, sketch_size=1000).play(trained=models)
    coded = Network(starts, rule=rule, sketch_size=1000, wire_bits=8).play(trained=models)
    assert [coded.mixed(j) for j in range(6)] == [plain.mixed(j) for j in range(6)]
    assert 0 < length(coded.models - plain.models).sum() < 0.1 * length(plain.models - models).sum()


@pytest.mark.parametrize("dim", [1, 300])
@pytest.mark.parametrize("value", [0.0, 3.0])
def test_equal_models_stay_as_they_are(dim, value):
    models = np.full((2, dim), value, np.float32)
    network = Network(models, **COMPRESSED).play()
    assert np.array_equal(network.models, models)
    assert network.mixed(0) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("dim", [3, 1000])
def test_rounds_that_only_mix_end_at_one_model(dim):
    models = cluster(4, dim, spread=0.03)
    network = Network(models, **COMPRESSED, rounds=40)
    for round in range(40):
        network.play(round)
    assert network.models.std(axis=0).max() < 1e-4
    assert length(network.models[0] - models.mean(axis=0)) < 2 * length(models[0] - models[1])


@pytest.mark.parametrize(("step", "lost"), [("sketch", 0), ("request", 1), ("model", 1)])
def test_a_neighbour_that_vanishes_costs_its_share_and_no_more(step, lost):
    models = cluster(5, DIM)
    network = Network(models, pull_budget=1).play(silent={(step, 2)})
    assert np.allclose(network.models[0], expected(network, models, [1, 3, 4]), atol=1e-6)
    assert np.mean(network.models[0] == models[0]) == pytest.approx(lost / 4, abs=0.005)
    assert network.records[0]["neighbours"]["2"]["verdict"] == "absent"


def test_the_download_does_not_grow_with_the_degree():
    def download(degree):
        config = peerfl.Config(nodes=degree + 1, **COMPRESSED)
        network = Network(cluster(1, 600 * 256), **COMPRESSED)
        member = network.members[0]
        member.config, member.topology = config, peerfl.topology.Topology.of(config)
        for step in member.make_exchange(TrainingStats()).steps():
            if step.name == "model":
                return len(step.incoming), sum(map(step.size_from, step.incoming))
            for j in step.incoming:
                step.deliver(j, step.outgoing[j] + 1e-3)

    assert [download(4), download(299)] == [(4, 600 * 65), (299, 600 * 65)]


def against(network, claim, tamper):
    """Node 0's move, when node 1 claims a distance in radii, and no other share arrives."""
    exchanges = [member.make_exchange(TrainingStats()) for member in network.members]
    before, context = network.models[0].copy(), exchanges[0].context
    for steps in zip(*(exchange.steps() for exchange in exchanges), strict=True):
        for rank, step in enumerate(steps):
            for sender in step.incoming:
                message = steps[sender].outgoing[rank]
                if (step.name, sender, rank) == ("sketch", 1, 0):
                    message = context.s * (1 + claim * network.config.gamma)
                if (step.name, sender, rank) == ("model", 1, 0):
                    step.deliver(sender, tamper(message))
                elif step.name != "model":
                    step.deliver(sender, message)
    entry = exchanges[0].record()["neighbours"]["1"]
    return length(network.models[0] - before), entry


@pytest.mark.slow
@settings(quick, max_examples=60)
@given(
    st.sampled_from([None, 2, 3, 8]),
    st.sampled_from([0, 1e-30, 0.01, 0.3, 0.6, 0.999, 1.01, 1e30]),
    st.sampled_from([0, 0.02, 0.3, 1]),
    st.sampled_from([1e-3, 0.6, 1.8, 100]),
    st.sampled_from([2, 4, 9]),
)
def test_no_bits_and_no_claim_move_us_beyond_a_share_of_the_radius(bits, claim, rate, far, nodes):
    def tamper(message):
        generator = torch.Generator().manual_seed(nodes)
        noise = torch.randint(256, message.shape, generator=generator, dtype=torch.uint8)
        return torch.where(torch.rand(message.shape, generator=generator) < rate, noise, message)

    models = cluster(nodes, 8 * 256, spread=0.01)
    models[1] = models[0] + far * np.sign(models[1])
    moved, entry = against(Network(models, pull_budget=1, wire_bits=bits), claim, tamper)
    share = entry.get("share", 0)
    # With an honest majority, no further than its whole model could have moved us.
    part = share if nodes > 2 else math.sqrt(share)
    assert moved <= 0.5 * part * 2 * length(models[0]) * 1.0001


@pytest.mark.parametrize("bits", [None, 2])
def test_a_share_within_the_radius_is_clipped_to_a_whole_model_s_leverage(bits):
    models = cluster(9, 8 * 256, spread=0.01)
    models[1] = models[0] + 1.5 * np.sign(models[1])
    moved, entry = against(
        Network(models, pull_budget=1, wire_bits=bits), 0.75, lambda message: message
    )
    assert entry["verdict"] == "accepted"
    assert moved == pytest.approx(0.5 / 8 * 2 * length(models[0]), rel=1e-4)


def test_wrapped_values_are_recorded_and_noise_is_not_mixed():
    def entry(stated):
        models = cluster(2, DIM)
        claim = stated * length(models[0] - models[1]) / (2 * length(models[0]))
        return against(Network(models, **COMPRESSED), claim, lambda message: message)

    (_, true), (_, low), (moved, false) = entry(1), entry(0.7), entry(0.1)
    assert true["wrapped"] < 0.3 and low["wrapped"] > 0.5
    assert (low["verdict"], false["reason"], moved) == ("accepted", "values wrapped", 0)


@pytest.mark.parametrize(
    "details", [(40, 1, 1), (-1, 1, 1), (0, 41, 1), (0, math.nan, 1), (0, 1, -1), (0, 1, math.inf)]
)
def test_a_request_that_makes_no_sense_is_not_served(details):
    member = Network(cluster(2, DIM), **COMPRESSED).members[0]
    for step in member.make_exchange(TrainingStats()).steps():
        if step.name == "model":
            assert (step.incoming, step.outgoing) == ([1], {})
        else:
            forged = step.name == "request"
            step.deliver(1, torch.tensor([1.0, 1, *details]) if forged else step.outgoing[1])


def test_buffers_are_dealt_too_and_travel_uncoded():
    modules = [nn.BatchNorm1d(1024) for _ in range(5)]
    network = Network(modules, **COMPRESSED)
    trained = network.models.copy()
    trained[:, 2048:] += np.arange(1, 6)[:, None] / 8
    network.play(trained=trained)
    moves = network.models[0, 2048:] - trained[0, 2048:]
    values, counts = np.unique(moves, return_counts=True)
    assert (values.tolist(), counts.tolist()) == ([1 / 16, 2 / 16, 3 / 16, 4 / 16], [512] * 4)


def test_shares_are_as_large_as_the_data_behind_them():
    work = [peerfl.defense.base.TrainingStats(1, samples) for samples in (10, 10, 30)]
    models = cluster(3, DIM)
    network = Network(models, pull_budget=1, weigh="samples").play(work=work)
    assert [asked(network, 0, j).mean().round(2) for j in (1, 2)] == [0.25, 0.75]
    assert np.allclose(network.models[0], expected(network, models, [1, 2], own=1 / 3), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "median", "pull_budget": 1}, "median needs whole models.*--pull-budget$"),
        ({"rule": "sketch-krum", "compress": True}, "whole models.*--compress.*--wire-bits alone"),
        ({"rule": "krum", "wire_bits": 4}, "krum swaps no sketches, which --wire-bits needs"),
        ({"rule": "fedavg", "compress": True}, "swaps no sketches.*--compress"),
        ({"rule": "tests.support.scripted:Rule", "pull_budget": 1}, "needs whole models"),
        ({"compress": True, "wire_dtype": "float16"}, "--compress and --wire-dtype"),
        ({"pull_budget": 1, "verify": "sketch"}, "--verify sketch.*--pull-budget"),
        ({"wire_bits": 2, "fallback": "nearest"}, "--fallback nearest.*--wire-bits"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(peerfl.InputError, match=message):
        simulate(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_user_s_rule_that_only_screens_takes_shares():
    models = cluster(5, DIM)
    network = Network(models, rule=plug("EvenRanks"), pull_budget=1).play()
    capabilities.check(make_rule(network.config), network.config)
    assert np.allclose(network.models[0], expected(network, models, [2, 4]), atol=1e-6)
