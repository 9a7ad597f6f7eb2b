"""The hint to keep layers local comes where sites differ, and then once."""

import random

import pytest
from torch import nn

import peerfl
from tests.learning.test_training_options import own_units

pytestmark = pytest.mark.slow


def normalised():
    return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_sites_with_data_of_one_kind_get_no_hint(tmp_path, caplog, momentum):
    """The loss falls to nearly zero, where its ratios are noise."""
    draw, table = random.Random(0), tmp_path / "rows.csv"
    people = [(draw.randrange(20, 80), draw.choice(["yes", "no"])) for _ in range(400)]
    rows = (f"{age},{smoker},{int(age > 45 and smoker == 'yes')}\n" for age, smoker in people)
    table.write_text("age,smoker,ill\n" + "".join(rows))
    options = {"nodes": 4, "rounds": 20, "lr": 0.03, "checkpoint_every": 0, "threads": 1}
    options |= {"outer_momentum": momentum}
    result = peerfl.simulate(dataset=str(table), target="ill", out=tmp_path / "run", **options)
    assert result.summary["honest_accuracy"] > 0.9
    assert "--personal" not in caplog.text


def test_sites_with_units_of_their_own_get_one_hint_for_the_whole_run(tmp_path, caplog):
    options = {"model": normalised, "dataset": own_units, "nodes": 3, "threads": 1}
    peerfl.simulate(rounds=5, out=tmp_path, **options)
    assert caplog.text.count("--personal") == 1
    peerfl.simulate(rounds=10, out=tmp_path, resume=True, **options)
    assert caplog.text.count("--personal") == 1
