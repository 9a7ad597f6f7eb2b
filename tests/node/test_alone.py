"""--compare-alone. The reference is what --rule local records at the same site."""

import json
import os
import signal

import pytest

import peerfl
from peerfl.node import alone
from peerfl.report.merge import merge
from tests.support.harness import blank_charts, outcome, until
from tests.support.tables import command, patients, write_csv

pytestmark = pytest.mark.slow
CODE = """
import os, pathlib, time, torch
from torch.utils.data import IterableDataset, TensorDataset

def rows(count):
    x = torch.randn(count, 4)
    return TensorDataset(x, (x[:, 0] + x[:, 1] > 0).long())

class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows(700))

def stream(rank, nodes):
    return Stream(), rows(300)

def model():
    layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2)
    return torch.nn.Sequential(*layers, torch.nn.Linear(8, 2))

shared = model()

def held(rank, nodes):
    folder = pathlib.Path(os.environ.get("MARKERS", ""))
    while (folder / "hold").exists() and (folder / f"out/node-{rank}/alone.json").exists():
        time.sleep(0.1)
    return stream(rank, nodes)
"""


@pytest.fixture
def job(tmp_path):
    table = write_csv(tmp_path / "rows.csv", patients(200))
    with blank_charts():
        yield {"dataset": table, "target": "risk", "nodes": 2, "rounds": 2, "settle": 1}


def stored(out, rank=0):
    path = out / f"node-{rank}" / "alone.json"
    return json.loads(path.read_text()) if path.exists() else None


def assert_figures(out, side, run, names):
    for rank in (0, 1):
        last, measures = run.records(rank)[-1], stored(out, rank)["measures"]
        assert list(measures) == names
        for name in set(names) - {"auc"}:
            expected = (last | last.get("metrics", {}))[name]
            assert measures[name][side] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["classes", "regression", "stream"])
def test_the_figures_are_those_of_the_run_and_of_rule_local(job, tmp_path, kind):
    names = ["accuracy", "loss"]
    if kind == "regression":
        job, names = job | {"target": "cost", "schedule": "cosine"}, ["rmse", "mae", "loss"]
    if kind == "stream":
        (code := tmp_path / "code.py").write_text(CODE)
        job |= {"dataset": f"{code}:stream", "model": f"{code}:shared", "target": None}
        job |= {"local_steps": 10, "personal": "1.*", "keep_optimizer": True}
        names = ["accuracy", "auc", "loss"]
    joined = peerfl.simulate(**job, out=tmp_path / "joined")
    local = peerfl.simulate(**job, rule="local", out=tmp_path / "local")
    assert_figures(joined.out, "joined", joined, names)
    assert_figures(joined.out, "alone", local, names)
    assert stored(local.out) is None


def test_a_costly_one_is_offered_added_later_and_never_stale(job, tmp_path, monkeypatch):
    monkeypatch.setattr(alone, "AFFORDABLE", 0.0)
    out = tmp_path / "out"
    said = command("simulate", *(f"--{key}={value}" for key, value in job.items()), "--out", out)
    assert f"--resume --compare-alone --out {out}" in said
    assert "--resume --compare-alone" in (out / "report.html").read_text()

    rounds = [line for line in said.splitlines() if line.startswith("round")]
    assert rounds and all("auc" in line and "brier" not in line for line in rounds)
    assert "Brier score" in said

    files = {path: path.read_bytes() for path in out.glob("node-*/*") if path.name != "alone.json"}
    said = command("simulate", "--resume", "--compare-alone", "--out", out)
    assert "Joining, against training alone" in said and "--resume" not in said
    assert {path: path.read_bytes() for path in files} == files
    merge([out], tmp_path / "merged")
    figure = f"{stored(out)['measures']['loss']['alone']:.4g}"
    assert f"<td>{figure}</td>" in (tmp_path / "merged" / "report.html").read_text()

    (out / "node-1" / "alone.json").write_text('{"verdict": 3}')
    command("report", out)
    peerfl.simulate(out=out, resume=True, rounds=3, compare_alone=False)
    assert stored(out) is None


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_stop_or_a_failure_costs_only_the_comparison(job, tmp_path, monkeypatch, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(alone, "_train", fail)
    cut = peerfl.simulate(**job, out=tmp_path / "cut")
    plain = peerfl.simulate(**job, out=tmp_path / "plain", compare_alone=False)
    assert cut.summary["status"] == plain.summary["status"]
    assert outcome(cut.out, 2) == outcome(plain.out, 2)
    assert stored(cut.out)["verdict"] == "unfinished"


def test_a_solo_run_that_diverges_gives_no_verdict(job, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(alone, "_with_counted_steps", lambda node: node.config.replace(lr=1e30))
    run = peerfl.simulate(**job, out=tmp_path / "out")
    assert stored(run.out)["verdict"] == "diverged"
    assert not run.summary["diverged_nodes"] and "diverged" not in caplog.text


def test_attackers_do_not_compare(job, tmp_path):
    run = peerfl.simulate(**job | {"nodes": 3}, attack="ascent", byzantine=0.34, out=tmp_path / "o")
    assert [rank for rank in range(3) if not stored(run.out, rank)] == run.summary[
        "byzantine_nodes"
    ]


def test_a_node_survives_ctrl_c_and_compares_later_by_itself(bench):
    (code := bench.folder / "code.py").write_text(CODE)
    job = {"dataset": f"{code}:held", "model": f"{code}:shared", "local_steps": 5, "rounds": 2}
    (hold := bench.folder / "hold").touch()
    bench.plan(2, **job, rule="fedavg")
    bench.start()
    for rank in (0, 1):
        until(lambda rank=rank: stored(bench.out, rank))
        os.kill(bench.nodes[rank].pid, signal.SIGINT)
        bench.nodes[rank].join()
    assert bench.finish() == {0: 0, 1: 0}
    assert "Run complete" in bench.log(1) and "--resume --compare-alone" in bench.log(1)

    hold.unlink()
    bench.start(0, resume=True, compare_alone=True)
    assert bench.finish()[0] == 0
    simulated = peerfl.simulate(**job, nodes=2, rule="fedavg", threads=1, out=bench.folder / "sim")
    assert stored(bench.out)["measures"] == stored(simulated.out)["measures"] != {}
