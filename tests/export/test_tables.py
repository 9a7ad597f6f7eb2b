"""A table's whole way: train at several sites, export, predict."""

import json
import shutil

import numpy as np
import pytest

import peerfl
from peerfl.build import make_parameters
from peerfl.jobs import make_job
from peerfl.learning.replica import Replica
from peerfl.topology import Topology
from tests.support import harness
from tests.support.sites import Members
from tests.support.tables import command, patients, read_csv, write_csv

pytestmark = pytest.mark.slow
INPUTS = ["age", "weight", "city"]


def sites(folder, target):
    """They differ in size, column order and separator. The first lacks a class and two cities."""
    write_csv(folder / "site-0.csv", patients(150, 0, ["Lyon"]), [*INPUTS, target])
    write_csv(folder / "site-1.csv", patients(400, 1), [target, *INPUTS[::-1]], ";")
    write_csv(folder / "site-2.csv", patients(300, 2), [*INPUTS, target], "\t")
    files = str(folder / "site-{rank}.csv")
    return {"dataset": files, "target": target, "rounds": 12, "threads": 1}


def predictions(folder, *options):
    rows = list(patients(200, seed=9))
    write_csv(folder / "new.csv", rows, INPUTS[::-1], ";")
    command("predict", folder / "model", folder / "new.csv", "--to", folder / "out.csv", *options)
    return rows, [answer["prediction"] for answer in read_csv(folder / "out.csv")]


def test_a_site_learns_the_class_and_the_cities_that_it_lacks(tmp_path):
    result = peerfl.simulate(**sites(tmp_path, "risk"), nodes=3, out=tmp_path / "run")
    for path in tmp_path.glob("site-*"):
        path.unlink()  # an export needs the run folder alone
    assert "node 0" in command("export", result.out, "--to", tmp_path / "model")
    rows, answers = predictions(tmp_path)
    assert (
        np.mean([row["risk"] == answer for row, answer in zip(rows, answers, strict=True)]) > 0.85
    )


def test_a_regression_answers_and_errs_in_the_targets_own_units(tmp_path):
    test = write_csv(tmp_path / "test.csv", patients(200, seed=9))
    options = sites(tmp_path, "cost") | {"test_data": test}
    result = peerfl.simulate(**options, nodes=3, out=tmp_path / "run")
    command("export", result.out, "--to", tmp_path / "model", "--rank", 1)
    rows, answers = predictions(tmp_path)
    errors = np.array(answers, float) - [row["cost"] for row in rows]
    reported = result.records(1)[-1]["metrics"]
    assert reported["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert reported["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-3)
    assert reported["rmse"] < np.std([row["cost"] for row in rows]) / 5


def test_members_read_their_own_files_by_one_schema_and_match_the_simulation(bench):
    folder, schema, members = bench.folder, bench.folder / "schema.json", Members(bench)
    options = sites(folder, "risk") | {"rounds": 2, "model": "mlp", "rule": "sketchguard"}
    members.plan(2, **options)
    refusal = command("node", *harness.flags(**members.shared | members.options(0)), status=2)
    assert "peerfl schema" in refusal and not bench.out.exists()
    command("schema", folder / "site-1.csv", "--target", "risk", "--to", schema)
    for rank in range(2):
        own = {"dataset": folder / f"site-{rank}.csv", "out": folder / f"out-{rank}"}
        members.start(rank, schema=schema, **own)
    assert bench.finish() == {0: 0, 1: 0}
    simulated = peerfl.simulate(**options, nodes=2, schema=schema, out=folder / "simulated")
    assert harness.weights(folder / "out-1", 1) == harness.weights(simulated.out, 1)
    assert "node 1" in command("export", folder / "out-1", "--to", folder / "model")
    assert (folder / "model" / "schema.json").read_text() == schema.read_text()


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [('"mean": ', '"mean": 1', "differs in schema"), ('"mild"', '"fair"', "differs in --classes")],
)
def test_the_handshake_names_another_schema_or_other_classes(tmp_path, old, new, named):
    options, path = sites(tmp_path, "risk"), tmp_path / "schema.json"
    command("schema", tmp_path / "site-1.csv", "--target", "risk", "--to", path)
    config = peerfl.Config(**options, schema=path)
    replica, topology = Replica(make_job(config).model(0)), Topology.of(config)
    ours = make_parameters(config, replica, topology)
    assert ours.difference(make_parameters(config, replica, topology).digests()) is None
    path.write_text(path.read_text().replace(old, new))
    assert named in ours.difference(make_parameters(config, replica, topology).digests())


def test_a_resumed_run_keeps_the_schema_that_it_started_with(tmp_path):
    path, out = tmp_path / "schema.json", tmp_path / "run"
    options = sites(tmp_path, "risk") | {"rounds": 3, "nodes": 2, "schema": path}
    command("schema", tmp_path / "site-1.csv", "--target", "risk", "--to", path)
    peerfl.simulate(**options, out=out)
    whole = harness.outcome(out, 2)
    for node in out.glob("node-*"):
        (node / "checkpoint-3.safetensors").unlink()
        (node / "model.safetensors").unlink()
    path.write_text(path.read_text().replace('"mean": ', '"mean": 1'))
    with pytest.raises(peerfl.InputError, match="with which the run started"):
        peerfl.simulate(out=out, resume=True)
    path.unlink()
    peerfl.simulate(out=out, resume=True)
    assert harness.outcome(out, 2) == whole


def test_a_folder_never_chooses_the_code_that_predict_runs(tmp_path):
    code = tmp_path / "net.py"
    code.write_text("import torch\ndef model():\n    return torch.nn.Linear(22, 3)\n")
    options = sites(tmp_path, "risk") | {"rounds": 1, "model": f"{code}:model"}
    command(
        "export",
        peerfl.simulate(**options, nodes=2, out=tmp_path / "run").out,
        "--to",
        tmp_path / "model",
    )
    _, answers = predictions(tmp_path, "--model", f"{code}:model")
    assert len(answers) == 200 and set(answers) <= {"low", "mild", "high"}
    arguments = ("predict", tmp_path / "model", tmp_path / "new.csv", "--to", tmp_path / "o.csv")
    assert "--model net.py:model" in command(*arguments, status=2)


def test_export_takes_an_honest_finished_node_and_overwrites_nothing(tmp_path):
    options = {"model": "mlp", "nodes": 3, "rounds": 1, "max_samples": 8, "threads": 1}
    options |= {"attack": "gaussian", "byzantine": 0.34}
    seed = next(s for s in range(99) if peerfl.Config(**options, seed=s).attackers == {0})
    run, to = peerfl.simulate(**options, seed=seed, out=tmp_path / "run").out, tmp_path / "model"
    (run / "node-1" / "model.safetensors").unlink()
    assert "these have: 0, 2" in command("export", run, "--to", to, "--rank", 1, status=2)
    command("export", run, "--to", to)
    assert json.loads((to / "peerfl.json").read_text())["rank"] == 2
    assert (to / "model.safetensors").read_bytes() == (
        run / "node-2/model.safetensors"
    ).read_bytes()
    assert "not an empty folder" in command("export", run, "--to", to, status=2)
    assert "not trained on a table" in command("predict", to, "t.csv", "--to", "o.csv", status=2)
    shutil.rmtree(to)
    (run / "node-2" / "model.safetensors").write_bytes(b"cut short")
    assert "cannot read" in command("export", run, "--to", to, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
