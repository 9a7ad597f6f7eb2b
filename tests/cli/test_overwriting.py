"""A command replaces only what it would write again."""

import pytest

import peerfl
from tests.support.tables import command, patients, read_csv, write_csv

BRIEF = {"target": "risk", "nodes": 2, "rounds": 1, "threads": 1}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    table = write_csv(folder / "t.csv", patients(60))
    peerfl.simulate(dataset=str(table), out=folder / "run", **BRIEF)
    command("export", folder / "run", "--to", folder / "model")
    return folder


def assert_kept(path, *arguments):
    before = path.read_bytes(), sorted(path.parent.iterdir())
    assert str(path) in command(*arguments, status=2)
    assert (path.read_bytes(), sorted(path.parent.iterdir())) == before


def test_predict_replaces_predictions_and_nothing_else(trained, tmp_path):
    to = write_csv(tmp_path / "data.csv", patients(5))
    arguments = ("predict", trained / "model", trained / "t.csv", "--to", to)
    assert_kept(to, *arguments)
    command(*arguments, "--force")
    command(*arguments)
    assert len(read_csv(to)) == 60
    write_csv(to, [row | {"checked": "yes"} for row in read_csv(to)])
    assert_kept(to, *arguments)
    assert_kept(trained / "t.csv", *arguments[:-1], trained / "t.csv", "--force")


def test_schema_leaves_an_edited_schema_and_other_files_alone(trained, tmp_path):
    to = tmp_path / "schema.json"
    to.touch()
    arguments = ("schema", trained / "t.csv", "--target", "risk", "--to", to)
    command(*arguments)
    command(*arguments)
    made = to.read_bytes()
    for content in (made.replace(b"Oslo", b"Bonn"), b"a,b\n1,2\n", b"\xff\xfe"):
        to.write_bytes(content)
        assert_kept(to, *arguments)
    command(*arguments, "--force")
    assert to.read_bytes() == made


@pytest.mark.parametrize("name", ["graph.png", "graph.svg", "graph.pdf"])
def test_topology_replaces_only_its_own_drawings(tmp_path, name):
    to = tmp_path / name
    command("topology", "ring", "--draw", to)
    ring = to.read_bytes()
    command("topology", "full", "--draw", to)
    assert to.read_bytes() != ring
    to.write_text("a figure of the user's")
    assert_kept(to, "topology", "ring", "--draw", to)


@pytest.mark.slow
def test_a_comparison_replaces_only_a_report(trained, tmp_path):
    to = tmp_path / "page.html"
    command("report", trained / "run", "--out", to)
    command("report", trained / "run", "--out", to)
    to.write_text("<title>Mine</title>")
    assert_kept(to, "report", trained / "run", "--out", to)


@pytest.mark.parametrize("name", ["results.csv", "report.html", "sweep.json"])
def test_a_sweep_does_not_start_over_the_users_files(tmp_path, name):
    (tmp_path / "grid.yaml").write_text("rounds: 1\n")
    (tmp_path / name).write_text("{}")
    assert_kept(tmp_path / name, "sweep", tmp_path / "grid.yaml", "--out", tmp_path)


@pytest.mark.parametrize("name", ["schema.json", "summary.json", "report.html", "inputs.json"])
def test_a_run_does_not_start_over_the_users_files(trained, tmp_path, name):
    (tmp_path / name).write_text("{}")
    flags = ("--dataset", trained / "t.csv", "--target", "risk", "--out", tmp_path)
    assert_kept(tmp_path / name, "simulate", *flags)
