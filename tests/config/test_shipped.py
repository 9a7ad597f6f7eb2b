from functools import cache
from pathlib import Path

import pytest

from peerfl.config import settings
from peerfl.config.names import ATTACKS
from peerfl.sweep import read_grid
from peerfl.topology import Topology

LAUNCH = Path(__file__).parents[2] / "launch"
FILES = [
    path for folder in ("paper", "results") for path in sorted(LAUNCH.glob(f"{folder}/*.yaml"))
]
# The learning rate, the most samples a node holds, and k.
TABLE_V = {
    "femnist": (0.01, 10_000, 1000),
    "celeba": (0.001, 4500, 350),
    "sent140": (0.01, 4500, 180),
}


@cache
def cells(name):
    return [cell.config for cell in read_grid(LAUNCH / name).cells]


@pytest.mark.parametrize("name", [str(path.relative_to(LAUNCH)) for path in FILES])
def test_a_shipped_file_expands_and_gives_its_own_command(name):
    assert cells(name)
    assert f" launch/{name} --data-dir " in (LAUNCH / name).read_text()


@pytest.mark.parametrize(
    "path",
    sorted([*LAUNCH.glob("robustness/*"), *LAUNCH.glob("compression*")]),
    ids=lambda path: path.stem,
)
def test_a_grid_behind_the_results_expands(path):
    assert len(cells(path)) > 1


def test_compression_meets_every_attack():
    assert {c.attack for c in cells("robustness/compressed.yaml") if c.compress} == set(ATTACKS)


@pytest.mark.parametrize("dataset", TABLE_V)
def test_the_papers_grid_is_whole_and_follows_table_v(dataset):
    grid = cells(f"paper/robustness-{dataset}.yaml")
    rules, attacks, topologies, shares, seeds = 5, 4, 5, 8, 3
    assert len(grid) == rules * topologies * seeds * (attacks * shares + 1)
    assert {len(c.attackers) for c in grid} == set(range(0, 17, 2))
    assert {c.seed for c in grid} == {987654321, 39573295, 32599368}
    for c in [*grid, settings.gather(LAUNCH / "paper" / f"{dataset}.yaml", {})]:
        assert (c.dataset, c.lr, c.max_samples, c.sketch_size) == (dataset, *TABLE_V[dataset])
        assert (c.nodes, c.rounds, c.local_epochs, c.batch_size) == (20, 50, 3, 64)
        assert (c.gamma, c.kappa, c.alpha, c.hash_seed) == (2, 1, 0.5, 42)


def test_the_ablation_spans_the_papers_sketch_sizes():
    sizes = {c.sketch_size for c in cells("paper/sketch-size-femnist.yaml")}
    assert (min(sizes), max(sizes)) == (100, 100_000)


def test_the_scaling_runs_follow_tables_vi_and_vii():
    networks, models = cells("paper/scaling-network.yaml"), cells("paper/scaling-model.yaml")
    shapes = {(len(Topology.of(c).neighbours(0, 0)), c.nodes) for c in networks}
    assert shapes == {(16, 20), (32, 35), (96, 100), (154, 155), (299, 300)}
    assert {c.model for c in models} == {"tiny", "small", "baseline", "large", "xlarge"}
    assert {(c.nodes, c.topology) for c in models} == {(155, "regular:154")}
    assert {(c.rounds, c.local_epochs, c.byzantine) for c in networks + models} == {(3, 1, 0.5)}
