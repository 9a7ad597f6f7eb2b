"""A project of 0.1.0, wherever it is moved: a table run, a LoRA run, and two members' folders."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released.cases import DATA
from tests.support.harness import free_port, records, summary
from tests.support.tables import command, read_csv

pytestmark = pytest.mark.slow
OLD = DATA / "project"
MEMBERS = ("test-alpha", "test-beta")
# For each run, what `predict` takes after the export.
ROWS = {
    "table": ["new.csv"],
    "lora": ["reviews.csv"],
    "test-alpha": ["new.csv", "--model", "net.py:model"],
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(OLD, tmp_path / "moved"))
    return tmp_path / "moved"


def predicted(export, name):
    command("predict", export, *ROWS[name], "--to", "predicted.csv")
    return read_csv("predicted.csv")


def assert_predicts_as_released(export, name):
    released = read_csv(OLD / f"predictions/{name}.csv")
    for ours, theirs in zip(predicted(export, name), released, strict=True):
        assert (ours["row"], ours["prediction"]) == (theirs["row"], theirs["prediction"])
        assert float(ours["probability"]) == pytest.approx(float(theirs["probability"]), abs=2e-4)


def assert_extended(name, ranks):
    assert summary(f"runs/{name}")["status"] == "complete"
    for rank in ranks:
        *first, last = records(f"runs/{name}", rank)
        assert first == records(OLD / "runs" / name, rank)
        assert (last["round"], last["mixed"]) == (2, [1 - rank])
        assert last["loss"] < first[-1]["loss"]


@pytest.mark.parametrize("name", ROWS)
def test_a_run_reports_and_shows_its_status(project, name):
    command("report", f"runs/{name}")
    assert "sketchguard" in (project / f"runs/{name}/report.html").read_text()
    assert summary(f"runs/{name}").items() >= summary(OLD / "runs" / name).items()
    accuracy = records(OLD / "runs" / name, 0)[-1]["accuracy"]
    status = command("status", f"runs/{name}")
    assert all(fact in status for fact in ("finished", "2/2", f"{accuracy:.1%}"))


def test_the_members_folders_merge(project):
    command("report", *(f"runs/{name}" for name in MEMBERS), "--merge", "--to", "runs/all")
    assert summary("runs/all")["nodes_seen"] == [0, 1]
    assert "node-1 is unsigned" in (project / "runs/all/report.html").read_text()
    assert "2 records, unsigned" in command("audit", "runs/all")
    assert all(name in (project / "runs/all/report.html").read_text() for name in MEMBERS)


@pytest.mark.parametrize("name", ROWS)
def test_an_export_predicts_as_it_did(name):
    assert_predicts_as_released(f"exports/{name}", name)


@pytest.mark.parametrize("name", ROWS)
def test_a_run_exports_the_model_that_it_did(name):
    command("export", f"runs/{name}", "--to", "model")
    assert_predicts_as_released("model", name)
    card = Path("model/README.md").read_text()
    assert "the run is unsigned" in card and "`/" not in card and "hf:///" not in card


@pytest.mark.parametrize("name", ["table", "lora"])
def test_a_run_is_extended_and_exported(name):
    command("simulate", "--out", f"runs/{name}", "--resume", "--rounds", 3)
    assert_extended(name, [0, 1])
    command("export", f"runs/{name}", "--to", "model")
    assert predicted("model", name) != read_csv(OLD / f"predictions/{name}.csv")


def test_the_schema_and_the_config_start_a_new_run(project):
    command("simulate", "run.yaml", "--nodes", 2, "--out", "runs/new")
    stored = json.loads((project / "runs/new/schema.json").read_text())
    assert stored == json.loads((OLD / "schema.json").read_text())


def test_the_members_link_with_their_keys_and_extend_their_run(project, bench):
    members = project / "members.yaml"
    members.write_text(members.read_text().replace("29400", str(free_port())))
    bench.options = {"members": members, "resume": True, "rounds": 3}
    for rank, name in enumerate(MEMBERS):
        bench.start(rank, key=project / f"keys/{name}.key", out=project / "runs" / name)
    assert bench.finish() == {0: 0, 1: 0}, bench.log(0)
    for rank, name in enumerate(MEMBERS):
        assert_extended(name, [rank])
        said = command("audit", f"runs/{name}", "--members", members)
        assert "signed from round 2" in said
        assert all(f"{each} (node" in said.partition("signed by")[2] for each in MEMBERS)
    rounds = project / "runs/test-alpha/node-0/rounds.jsonl"
    rounds.write_text(rounds.read_text().replace('"diverged": false', '"diverged": true', 1))
    assert "before round 2 were edited" in command("audit", "runs/test-alpha", status=1)
