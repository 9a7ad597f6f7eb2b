"""A run that went wrong says so, and its model is not shipped by accident."""

import json
import os
import signal

import numpy as np
import pytest

from peerfl.results.folder import NodeFolder
from tests.support.harness import fault, flags, outcome, summary, until
from tests.support.sites import Members
from tests.support.tables import command, patients, write_csv

pytestmark = pytest.mark.usefixtures("charts")  # which must stand the records of such runs
IMAGES = {"model": "mlp", "max_samples": 64, "nodes": 2, "threads": 1}


def manifest(folder):
    return json.loads((folder / "peerfl.json").read_text())


def assert_export_needs_force(run, to, flaw, *options):
    refusal = command("export", run, "--to", to, *options, status=2)
    assert flaw in refusal and "--force" in refusal and not to.exists()
    command("export", run, "--to", to, "--force", *options)
    assert manifest(to)["status"] == summary(run)["status"] and flaw in manifest(to)["flaw"]


@pytest.mark.parametrize("rounds", [1, 4])
@pytest.mark.parametrize("job", ["table", "images"])
@pytest.mark.slow
def test_a_run_that_diverged_is_no_success(tmp_path, job, rounds):
    table = write_csv(tmp_path / "t.csv", patients(200), ["age", "city", "risk"])
    options = IMAGES | ({"dataset": table, "target": "risk"} if job == "table" else {})
    options |= {"rounds": rounds, "optimizer": "sgd", "lr": 1e6, "out": tmp_path / "run"}
    printed = command("simulate", *flags(**options), status=1)
    assert "Run diverged" in printed and summary(tmp_path / "run")["status"] == "diverged"
    assert "finished" not in command("status", tmp_path / "run")
    assert_export_needs_force(tmp_path / "run", tmp_path / "model", "diverged")


@pytest.mark.slow
def test_a_collapse_under_a_simulated_attack_is_a_result(tmp_path):
    threat = {"nodes": 3, "rule": "fedavg", "attack": "gaussian", "byzantine": 0.34}
    command(
        "simulate",
        *flags(**IMAGES | threat | {"model": "tiny"}, attack_scale=1e3, rounds=4, out=tmp_path),
    )
    assert summary(tmp_path)["status"] == "complete" and summary(tmp_path)["diverged_nodes"]
    command("simulate", "--resume", "--out", tmp_path, "--rounds", 8)
    assert summary(tmp_path)["status"] == "complete" and not list(tmp_path.glob("*/set-aside*"))


def test_a_node_that_finishes_beside_a_stopped_one_does_not_claim_a_ctrl_c(bench):
    bench.plan(3, rounds=3, timeout=2)
    bench.schedule(fault(2, 1, "train", "never"))
    bench.start()
    until(bench.fired)
    os.kill(bench.nodes[2].pid, signal.SIGINT)
    statuses = bench.finish()
    assert statuses.pop(2) == 130 and max(statuses.values()) == 3
    assert summary(bench.out)["stopped_nodes"] == [2]


def test_a_run_whose_weights_were_discarded_is_trained_again(bench):
    bench.plan(2, rounds=2)
    bench.start()
    assert bench.finish() == {0: 0, 1: 0}
    before = outcome(bench.out, 2)
    for folder in NodeFolder.all_in(bench.out):
        folder.discard_weights()  # as a sweep does
    bench.start(resume=True)
    assert bench.finish() == {0: 0, 1: 0} and outcome(bench.out, 2) == before


def test_a_sound_export_records_the_status(tmp_path):
    command("simulate", *flags(**IMAGES, rounds=1, out=tmp_path / "run"))
    command("export", tmp_path / "run", "--to", tmp_path / "model")
    assert manifest(tmp_path / "model")["status"] == "complete"
    assert "flaw" not in manifest(tmp_path / "model")


def test_a_site_that_joins_in_the_last_round_and_meets_nobody_has_not_finished(bench):
    members = Members(bench)
    members.plan(2, rounds=3)
    bench.schedule(*({"rank": j, "round": 2, "phase": "mix", "action": "go"} for j in (0, 1)))
    members.start()
    until(bench.fired)
    late = bench.folder / "late"
    members.start(members.enrol(), out=late)
    until(lambda: not bench.nodes[2].is_alive())
    (bench.folder / "go").touch()
    assert bench.finish() == {0: 0, 1: 0, 2: 1} and summary(late)["status"] == "failed"
    assert "gamma (node 2) · isolated" in command("status", late)
    assert_export_needs_force(late, bench.folder / "model", "met none of its neighbours")


def write_idx(folder, seed):
    rng = np.random.default_rng(seed)
    folder.mkdir(exist_ok=True)
    for side in ("train", "t10k"):
        for name, shape in (("images-idx3", (40, 28, 28)), ("labels-idx1", (40,))):
            header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">i4").tobytes()
            content = rng.integers(10, size=shape, dtype=np.uint8).tobytes()
            (folder / f"{side}-{name}-ubyte").write_bytes(header + content)


@pytest.mark.parametrize("verb", ["simulate", "node"])
def test_a_resume_refuses_other_samples_under_the_data_dir(bench, monkeypatch, verb):
    monkeypatch.setenv("PEERFL_CACHE", str(bench.folder / "cache"))
    bench.environment["PEERFL_CACHE"] = str(bench.folder / "cache")
    data, job = bench.folder / "data", {"dataset": "mnist", "model": "mlp", "rule": "fedavg"}
    bench.plan(1, **job)

    def start(status=0, **options):
        if verb == "simulate":
            return command(verb, *flags(**job, nodes=1, out=bench.out, **options), status=status)
        bench.start(**options)
        assert bench.finish() == {0: status}
        return bench.log(0)

    write_idx(data, 0)
    start(rounds=1, data_dir=data)
    write_idx(data, 1)
    before = {path: path.read_bytes() for path in bench.out.rglob("*.*")}
    assert "samples under --data-dir" in start(2, rounds=2, resume=True)
    assert {path: path.read_bytes() for path in bench.out.rglob("*.*")} == before
    write_idx(moved := bench.folder / "moved", 0)
    (moved / "README").write_text("the same samples")
    start(rounds=2, resume=True, data_dir=moved)
    assert len(bench.records(0)) == 2
