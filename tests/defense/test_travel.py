"""The radius that is capped by travel, and nodes that count by their data."""

import numpy as np
import pytest
import torch
import yaml
from numpy.testing import assert_allclose

from peerfl import Config, InputError
from peerfl.config import settings
from peerfl.defense.base import TrainingStats
from peerfl.defense.vectors import distance, norm
from tests.support.rig import Network, cluster, plug, simulate

START = 100 * cluster(1, dim=100)[0]


def moved(lengths, efforts=None, rule="sketchguard", **options):
    """One round from a shared start, in which each node moves so far along an axis of its own."""
    count = len(lengths)
    network = Network([START] * count, rule=rule, radius="travel", **options)
    trained = START + np.eye(count, len(START), dtype=np.float32) * np.float32(lengths)[:, None]
    return network.play(
        0, trained, work=[TrainingStats(effort) for effort in efforts or [1] * count]
    )


@pytest.mark.parametrize(
    ("lengths", "efforts", "cap"),
    [
        ([1, 0.5, 0.5, 99], None, 10),  # our own travel
        ([1, 2, 3, 99], None, 30),  # the neighbours' median
        ([1, 2, 3, 4, 99], None, 30),  # the lower one
        ([1, 1, 1, 99], [1, 1, 1, 5], 50),  # the stated effort
        ([1, 1, 1, 99], [1, 1, 1, 1e9], 200),  # within its limit
        ([1, 1, 1, 99], [1, 1, 1, np.nan], 200),
        ([0, 2, 2, 99], None, 20),  # we have not moved
    ],
)
def test_the_cap_is_ten_times_the_longest_yardstick(lengths, efforts, cap):
    last = len(lengths) - 1
    network = moved(lengths, efforts)
    threshold = network.records[0]["neighbours"][str(last)]["threshold"]
    assert threshold == pytest.approx(cap, rel=1e-3)
    assert (last in network.pulled(0)) == (cap > 99)
    assert network.mixed(0)[: last - 1] == list(range(1, last))


@pytest.mark.parametrize("lengths", [[1, 1e6, 1e6], [0, 0, 5]])
def test_neither_liars_nor_stillness_take_it_beyond_the_papers_radius(lengths):
    threshold = moved(lengths).records[0]["neighbours"]["2"]["threshold"]
    assert threshold == pytest.approx(2 * np.linalg.norm(START), rel=0.01)


@pytest.mark.parametrize("effort", [1, 5, 1e9])
def test_peerguards_cap_takes_no_word_of_a_neighbours_effort(effort):
    network = moved([1, 1, 1, 999], [1, 1, 1, effort], rule="peerguard")
    assert network.records[0]["neighbours"]["3"]["threshold"] == pytest.approx(200, rel=1e-3)
    assert "work" not in {step for step, _, _ in network.sent}


def test_balance_is_capped_too():
    assert moved([1, 1, 99], rule="balance").mixed(0) == [1]


def test_rounding_on_the_wire_gets_nobody_refused():
    assert moved([1e-3] * 3, wire_dtype="float16").mixed(0) == [1, 2]


def pretrained_like():
    """Its norm is far above anything that training changes."""
    model = torch.nn.Linear(16, 4)
    model.unused = torch.nn.Parameter(torch.randn(3000))
    return model


@pytest.mark.parametrize("attack", ["zeros", "noise"])
def test_crude_attacks_are_downloaded_under_the_papers_radius_only(tmp_path, attack):
    options = {"model": pretrained_like, "attack": attack, "byzantine": 0.25, "nodes": 4}
    options |= {"rule": "sketchguard"}
    options |= {"attack_scale": 0.8} if attack == "noise" else {}
    paper = simulate(tmp_path / "norm", radius="norm", **options).summary
    capped = simulate(tmp_path / "auto", **options).summary
    assert paper["byzantine_accepted_rate"] > 0.5
    assert (capped["byzantine_accepted_rate"], capped["honest_accepted_rate"]) == (0, 1)
    assert capped["bytes_received"] == 3 * 3 * 4 * (3 * (2 + 1000 + 2) + 2 * 3068)


def test_float16_is_warned_of_where_it_rounds_the_update_away(tmp_path, caplog):
    simulate(tmp_path / "fine", wire_dtype="float16", rounds=1)
    assert "rounds away" not in caplog.text
    simulate(tmp_path / "coarse", wire_dtype="float16", rounds=1, model=pretrained_like, lr=1e-4)
    assert "rounds away" in caplog.text


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, "norm"),
        ({"model": "a:b"}, "travel"),
        ({"model": "a:b", "init": "independent"}, "norm"),
        ({"dataset": "rows.csv", "target": "y"}, "travel"),
    ],
)
def test_auto_caps_all_but_the_built_in_models(options, kind):
    assert Config(**options).radius_kind == kind


def test_a_run_stored_without_a_radius_resumes_with_the_papers(tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"format": 1, "model": plug("scalar")}))
    resumed = settings.gather(None, {"resume": True, "out": tmp_path, "radius": "auto"})
    assert resumed.radius_kind == "norm"


@pytest.mark.parametrize("option", [{"radius": "travel"}, {"weigh": "samples"}])
def test_a_rule_refuses_by_name_what_it_cannot_honour(tmp_path, option):
    with pytest.raises(InputError, match=f"--rule median cannot honour --{next(iter(option))}"):
        simulate(tmp_path, rule="median", **option)


@pytest.mark.parametrize(("rule", "own"), [("fedavg", 1), ("sketchguard", 3)])
def test_nodes_count_by_their_samples_up_to_twenty_times_our_own(rule, own):
    models, sizes = cluster(4), [10, 5, 30, 1e12]
    network = Network(models, rule=rule, weigh="samples").play(
        work=[TrainingStats(1, n) for n in sizes]
    )
    expected = np.average(models, axis=0, weights=[own * 10, 5, 30, 200])
    assert_allclose(network.models[0], expected, atol=1e-5)


@pytest.mark.slow
def test_lengths_of_long_vectors_keep_their_digits():
    vector = torch.rand(60_000_000, generator=torch.Generator().manual_seed(0))
    exact = np.sqrt(np.square(vector.numpy()).sum(dtype=np.float64))
    assert norm(vector) == pytest.approx(exact, rel=1e-4)
    assert distance(vector, torch.zeros_like(vector)) == pytest.approx(exact, rel=1e-4)
