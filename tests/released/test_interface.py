"""The names, arguments, flags and keys that the docs and examples of 0.1.0 use."""

import json

import click
import pytest
import torch
import yaml

import peerfl
from peerfl.cli import main
from tests.released import programs
from tests.released.cases import DATA, SMALL, recorded
from tests.support.harness import free_port

EXPORTS = {"Attack", "Config", "Context", "CountSketch", "HoldingRule", "InputError", "Peer"}
EXPORTS |= {"PeerflError", "Rule", "Shown", "Verdict", "View", "simulate", "Backdoor"}
CHOICES = {
    "init": ["shared", "independent"],
    "verify": ["full", "sketch"],
    "fallback": ["keep", "nearest"],
    "wire_dtype": ["float32", "float16"],
    "device": ["cpu", "cuda"],
    "partition": ["natural", "iid", "dirichlet:0.5"],
    "topology": ["full", "ring", "er:0.45", "regular:4"],
}


def test_every_export_is_still_exported():
    assert set(peerfl.__all__) >= EXPORTS
    assert {getattr(peerfl, name).__name__ for name in EXPORTS} == EXPORTS
    assert issubclass(peerfl.InputError, peerfl.PeerflError)


@pytest.mark.parametrize("verb", recorded("flags"))
def test_a_command_keeps_its_flags(verb):
    parameters = main.get_command(click.Context(main), verb).params
    flags = {flag for each in parameters for flag in each.opts + each.secondary_opts}
    assert flags >= set(recorded("flags")[verb])


def test_every_setting_keeps_its_name_and_takes_its_released_default():
    config = peerfl.Config(**recorded("defaults"))
    assert config.model_dump(mode="json").items() >= recorded("defaults").items()


@pytest.mark.parametrize(("key", "names"), (recorded("names") | CHOICES).items())
def test_a_setting_keeps_its_values(key, names):
    for name in names:
        attacked = {"byzantine": 0.25, "omniscient": True} if key == "attack" else {}
        config = peerfl.Config(**{key: name}, **attacked if name != "none" else {})
        assert getattr(config, key) == name


def test_simulate_takes_a_config_a_file_or_keywords(tmp_path):
    options = SMALL | {"rounds": 1}
    file = tmp_path / "run.yaml"
    file.write_text(yaml.safe_dump({"format": 1} | recorded("defaults") | options))
    results = [
        peerfl.simulate(out=tmp_path / "keywords", **options),
        peerfl.simulate(peerfl.Config(**options), out=tmp_path / "config"),
        peerfl.simulate(str(file), out=str(tmp_path / "file")),
    ]
    assert [result.out.name for result in results] == ["keywords", "config", "file"]
    for result in results:
        assert result.summary["honest_accuracy"] == results[0].summary["honest_accuracy"]
        assert result.records(0)[-1]["mixed"] == [1, 2, 3]
        programs.model().load_state_dict(result.state_dict(0))


def test_new_files_have_every_released_field(tmp_path):
    result = peerfl.simulate(out=tmp_path / "out", **SMALL | {"rounds": 1})
    old = DATA / "finished"
    assert result.summary.keys() >= json.loads((old / "summary.json").read_text()).keys()
    ours = result.records(0)[0]
    theirs = json.loads((old / "node-0/rounds.jsonl").read_text().splitlines()[0])
    assert ours.keys() >= theirs.keys()
    assert ours["neighbours"]["1"].keys() >= {"verdict", "reason", "distance", "threshold"}


def test_bad_input_is_an_input_error():
    with pytest.raises(peerfl.InputError, match="rounds"):
        peerfl.simulate(rounds=0)


def test_a_peer_takes_a_file_a_score_and_options(tmp_path):
    (tmp_path / "peers.txt").write_text(f"127.0.0.1:{free_port()}\n")
    (tmp_path / "run.yaml").write_text("rounds: 2\nrule: peerguard\n")
    options = {"peers": tmp_path / "peers.txt", "rank": 0, "score": lambda model: 1.0}
    with peerfl.Peer(programs.model(), tmp_path / "run.yaml", **options) as peer:
        records = [peer.mix(accuracy=round / 2, loss=0.25) for round in peer.rounds()]
    assert (peer.rank, peer.nodes) == (0, 1)
    found = [(each["round"], each["accuracy"], each["loss"], each["mixed"]) for each in records]
    assert found == [(0, 0.0, 0.25, []), (1, 0.5, 0.25, [])]


def test_the_sketch_keeps_its_tables_and_bounds():
    sketch = peerfl.CountSketch(6_603_710, size=1000)
    bounds = sketch.epsilon(), sketch.stretch(), sketch.stretch(rate=0.01)
    assert bounds == pytest.approx((0.305, 1.37, 1.19), abs=0.005)
    assert peerfl.CountSketch(20, size=4, seed=42)(torch.arange(20.0)).tolist() == [
        24.0,
        -18.0,
        -11.0,
        21.0,
    ]


def test_the_tuples_keep_their_fields():
    assert peerfl.Verdict(False, "far", 2.0, 1.0) == peerfl.Verdict(
        passed=False, reason="far", distance=2.0, threshold=1.0
    )
    assert peerfl.Shown("w", "s") == peerfl.Shown(model="w", sketch="s")


def test_load_shards_keeps_its_path_and_arguments():
    from peerfl.data.shards import load_shards

    options = {"partition": None, "nodes": 8, "ranks": range(2), "seed": 0, "max_samples": 5}
    assert [len(train) for train, _ in load_shards("demo", None, **options)] == [5, 5]


def test_a_grid_keeps_its_keys_and_the_names_of_its_runs():
    """A sweep finds its finished runs by name, so a new setting must not change one."""
    from peerfl.sweep import read_grid

    grid = read_grid(DATA / "grid.yaml", out=DATA / "sweep")
    assert [cell.name for cell in grid.cells] == list(recorded("sweep/sweep")["runs"])
