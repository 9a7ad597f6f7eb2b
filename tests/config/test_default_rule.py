"""Which job gets which rule, and what comes with it, by whichever way the job is started."""

import shutil

import pytest
import yaml
from torch import nn

import peerfl
from peerfl.config import settings
from peerfl.sweep.grid import read_grid
from scripts.federation import Federation
from tests.released.cases import DATA, INTERRUPTED
from tests.support.harness import flags, free_port, summary
from tests.support.rig import plug
from tests.support.sites import Members
from tests.support.tables import command, patients, write_csv
from tests.test_hf_options import _trainer

KEYS = ("rule", "settle", "outer_momentum", "logit_adjustment")
PAPERS, GUARDED = ("sketchguard", 0, 0, False), ("peerguard", "auto", 0, False)
WITH_MOMENTUM, ADJUSTED = ("peerguard", "auto", 0.5, False), ("peerguard", "auto", 0.5, True)
FOR_A_TABLE = ("peerguard", "auto", 0.3, False)
TABLE = {"dataset": "/data/t.csv", "target": "y"}
OWN = {"dataset": plug("blobs"), "model": plug("perceptron")}


def defence(config):
    return tuple(getattr(config, key) for key in KEYS)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, PAPERS),
        ({"model": OWN["model"]}, PAPERS),
        ({"rule": "peerguard"}, ADJUSTED),
        ({"members": "members.yaml"}, ADJUSTED),
        ({"rule": "peerguard", "dataset": "femnist"}, WITH_MOMENTUM),
        ({"rule": "peerguard", "loss": "cross-entropy"}, WITH_MOMENTUM),
        (TABLE, FOR_A_TABLE),
        (TABLE | {"lr": 0.1}, GUARDED),
        (TABLE | {"rounds": 31}, GUARDED),
        (TABLE | {"optimizer": "sgd"}, GUARDED),
        (TABLE | {"lr": 0.1, "outer_momentum": 0.5}, WITH_MOMENTUM),
        (TABLE | {"model": OWN["model"]}, GUARDED),
        (TABLE | {"model": "hf://maker/model"}, GUARDED),
        (OWN, GUARDED),
        (TABLE | {"rule": "sketchguard"}, PAPERS),
        (TABLE | {"settle": 0, "outer_momentum": 0}, ("peerguard", 0, 0, False)),
    ],
)
def test_a_job_gets_its_defaults_and_a_resume_keeps_them(tmp_path, options, expected):
    config = settings.gather(None, options)
    assert defence(config) == defence(config.resolved()) == expected
    settings.save(config, tmp_path)
    for again in (options, {}):
        assert defence(settings.gather(None, again | {"out": tmp_path, "resume": True})) == expected


@pytest.mark.parametrize(("name", "rule"), [("suspension", "sketchguard"), ("trust", "peerguard")])
def test_a_released_run_takes_no_new_default_from_its_old_command_or_file(tmp_path, name, rule):
    out = shutil.copytree(DATA / f"interrupted-{name}", tmp_path / "run")
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(INTERRUPTED[name]))
    starts = [(None, INTERRUPTED[name]), (tmp_path / "run.yaml", {}), (out / "config.yaml", {})]
    for file, options in starts:
        config = settings.gather(file, options | {"out": out, "resume": True})
        assert defence(config) == (rule, 0, 0, False)


def test_each_cell_of_a_sweep_gets_the_defaults_of_its_rule(tmp_path):
    grid = TABLE | {"grid": [{"seed": [0]}, {"rule": ["sketchguard"]}]}
    (tmp_path / "grid.yaml").write_text(yaml.safe_dump(grid))
    cells = read_grid(tmp_path / "grid.yaml").cells
    assert [defence(cell.config) for cell in cells] == [FOR_A_TABLE, PAPERS]


def test_a_released_sweep_keeps_its_rule_only_in_its_own_folder(tmp_path):
    for out, expected in [(DATA / "sweep", PAPERS), (tmp_path, GUARDED)]:
        assert defence(read_grid(DATA / "grid.yaml", out=out).cells[-1].config) == expected


@pytest.mark.parametrize(("job", "warned"), [(OWN, True), ({"max_samples": 8}, False)])
def test_check_says_where_the_default_rule_ignores_alpha(job, warned):
    printed = command("check", *flags(**job, nodes=2, alpha=0.7))
    assert ("--alpha 0.7 has no effect on --rule peerguard" in printed) == warned


def test_a_simulation_says_that_the_default_rule_ignores_alpha(tmp_path, caplog):
    peerfl.simulate(**OWN, nodes=2, rounds=1, settle=0, alpha=0.7, threads=1, out=tmp_path)
    assert "--alpha 0.7 has no effect on --rule peerguard" in caplog.text


@pytest.fixture
def alone(tmp_path):
    (tmp_path / "peers.txt").write_text(f"127.0.0.1:{free_port()}\n")
    return {"peers": tmp_path / "peers.txt", "rank": 0}


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, PAPERS), ({"score": float}, GUARDED), ({"score": float, "rule": "sketchguard"}, PAPERS)],
)
def test_a_peer_is_guarded_if_it_has_a_score(alone, options, expected):
    with peerfl.Peer(nn.Linear(2, 2), **alone, **options) as peer:
        assert defence(peer.config)[:3] == expected[:3]


@pytest.mark.slow
def test_a_members_script_with_a_score_goes_on_under_the_rule_that_it_began_with(tmp_path):
    federation = Federation(tmp_path)
    federation.add(f"127.0.0.1:{free_port()}")
    options = federation.options(0) | {"rounds": 2, "out": tmp_path / "out", "score": float}
    with peerfl.Peer(nn.Linear(2, 2), rule="sketchguard", **options) as peer:
        peer.mix()
    with peerfl.Peer(nn.Linear(2, 2), **options) as peer:
        assert (peer.round, *defence(peer.config)[:3]) == (1, *PAPERS[:3])


@pytest.mark.slow
def test_a_trainer_is_guarded_unless_its_run_began_otherwise(tmp_path, alone):
    def train(name, steps, start=None, **options):
        options |= alone | {"out": tmp_path / name / "out"}
        trainer, callback = _trainer(0, options, tmp_path / name, max_steps=steps)
        trainer.train(resume_from_checkpoint=start)
        return defence(callback.peer.config)[:3]

    assert train("new", 4) == GUARDED[:3]
    assert train("old", 4, rule="sketchguard") == train("old", 8, start=True) == PAPERS[:3]


def test_a_tables_sites_end_with_one_file_however_they_are_started(bench):
    folder, members = bench.folder, Members(bench)
    for rank, cities in enumerate((["Lyon", "Oslo"], ["Oslo", "Köln"], ["Köln", "Lyon"])):
        write_csv(folder / f"site-{rank}.csv", patients(150 * (1 + rank), rank, cities))
    command("schema", folder / "site-2.csv", "--target", "risk", "--to", folder / "schema.json")
    job = {"dataset": str(folder / "site-{rank}.csv"), "schema": folder / "schema.json"}
    job |= {"rounds": 3, "threads": 1}
    outs = [folder / name for name in ("simulate", "run", "node")]
    peerfl.simulate(**job, nodes=3, out=outs[0])
    bench.fork("run", ["run", *flags(**job, nodes=3, out=outs[1])])
    assert bench.finish() == {"run": 0}, bench.log("run")
    members.plan(3)
    members.shared = job | {"out": outs[2]}
    members.start()
    assert set(bench.finish().values()) == {0}
    files = [path.read_bytes() for out in outs for path in out.glob("node-*/model.safetensors")]
    assert len(files) == 9 and len(set(files)) == 1
    for out in outs:
        assert defence(settings.load(out)) == FOR_A_TABLE
        assert [each["nodes"] for each in summary(out)["models"]] == [[0, 1, 2]]
        assert summary(out)["honest_accuracy"] > 0.7
