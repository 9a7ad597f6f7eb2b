"""Folders that 0.1.0 wrote still report and resume."""

import csv
import shutil

import pytest
from click.testing import CliRunner

import peerfl
import peerfl.sweep
from peerfl.cli import main
from tests.released.cases import DATA, INTERRUPTED, honest
from tests.support.harness import ROOT, outcome, records, summary


@pytest.fixture
def old(tmp_path):
    return lambda name: shutil.copytree(DATA / name, tmp_path / name)


def report(*arguments):
    result = CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def assert_holds(new, released):
    """Later versions may add fields."""
    for key, value in released.items():
        assert new[key] == pytest.approx(value), key


def contents(folder, pattern):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob(pattern)}


def table(sweep):
    with (sweep / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", INTERRUPTED)
def test_an_interrupted_run_resumes_and_finishes(old, name):
    result = peerfl.simulate(out=old(f"interrupted-{name}"), resume=True)
    assert result.summary["status"] == "complete"
    for rank in range(4):
        ours = result.records(rank)
        assert [record["round"] for record in ours] == list(range(INTERRUPTED[name]["rounds"]))
        assert ours[:2] == records(DATA / f"interrupted-{name}", rank)[:2]
    for rank in honest(result):
        losses = [record["loss"] for record in result.records(rank)]
        assert losses[2] < losses[1]  # it goes on from its checkpoint, and not from the start


def test_a_suspension_outlasts_the_resume(old):
    result = peerfl.simulate(out=old("interrupted-suspension"), resume=True)
    for rank in honest(result):
        reasons = [each["neighbours"]["0"]["reason"] for each in result.records(rank)]
        # The second offence costs two rounds, if the first is remembered.
        assert [each == "suspended" for each in reasons] == [False, True, False, True, True]


def test_the_original_command_resumes_it_too(old, tmp_path):
    plain = peerfl.simulate(out=old("interrupted-trust").rename(tmp_path / "plain"), resume=True)
    result = peerfl.simulate(out=old("interrupted-trust"), resume=True, **INTERRUPTED["trust"])
    assert outcome(result.out, 4) == outcome(plain.out, 4)


def test_real_processes_resume_it(old, bench):
    out = old("interrupted-trust")
    bench.plan(out=out, resume=True, **INTERRUPTED["trust"])
    bench.start()
    assert set(bench.finish().values()) == {0}
    assert summary(out)["status"] == "complete"
    for rank in range(4):
        assert [record["round"] for record in records(out, rank)] == [0, 1, 2, 3]
        assert records(out, rank)[:2] == records(DATA / "interrupted-trust", rank)[:2]


def test_a_finished_run_is_not_trained_again(old):
    result = peerfl.simulate(out=old("finished"), resume=True)
    assert_holds(result.summary, summary(DATA / "finished"))
    assert contents(result.out, "node-*/rounds.jsonl") == contents(
        DATA / "finished", "node-*/rounds.jsonl"
    )


@pytest.mark.slow
def test_runs_and_a_sweep_report_as_they_did(old, tmp_path):
    finished, interrupted, sweep = map(old, ("finished", "interrupted-suspension", "sweep"))
    (finished / "summary.json").unlink()
    (sweep / "results.csv").unlink()
    report(finished, interrupted, sweep, "--out", tmp_path / "all.html")
    assert_holds(summary(finished), summary(DATA / "finished"))
    assert summary(interrupted)["lost_nodes"] == [0, 1, 2, 3]
    for new, released in zip(table(sweep), table(DATA / "sweep"), strict=True):
        assert_holds(new, released)
    for folder, rule in [(finished, "peerguard"), (interrupted, "sketchguard"), (sweep, "fedavg")]:
        assert rule in (folder / "report.html").read_text()
        assert rule in (tmp_path / "all.html").read_text()


@pytest.mark.slow
def test_a_sweep_runs_only_the_cell_that_it_lacks(old, monkeypatch):
    monkeypatch.chdir(ROOT)
    sweep, started = old("sweep"), []
    assert [row["status"] for row in table(sweep)] == ["complete", "complete", "pending"]
    grid = peerfl.sweep.read_grid(DATA / "grid.yaml", out=sweep)
    peerfl.sweep.run_sweep(grid, on_start=started.extend)
    assert started == grid.cells[2:]
    assert [row["status"] for row in table(sweep)] == ["complete"] * 3
    for new, released in zip(table(sweep)[:2], table(DATA / "sweep"), strict=False):
        assert_holds(new, released)
