import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

import peerfl
from peerfl.cli import main
from peerfl.config import Config
from peerfl.errors import InputError
from peerfl.results.outcome import Outcome
from peerfl.sweep import read_grid, run_sweep, runner
from peerfl.sweep.grid import MAX_CELLS
from peerfl.sweep.table import write_table

QUICK = "nodes: 4\nrounds: 2\nmodel: mlp\nmax_samples: 64\nthreads: 1\n"
RULES = """
import os, signal, time
from pathlib import Path
from peerfl import Rule

HERE = Path(__file__).parent

class Raises(Rule):
    def mix(self):
        print("noise on stdout")
        raise RuntimeError("no luck")

class Dies(Rule):
    def mix(self):
        os.kill(os.getpid(), signal.SIGKILL)

class Stalls(Rule):
    def mix(self):
        if self.context.round == 1 and not (HERE / "stalled").exists():
            (HERE / "stalled").touch()
            time.sleep(600)
        return super().mix()
"""


@pytest.fixture
def grid(tmp_path):
    (tmp_path / "rules.py").write_text(RULES)

    def write(text):
        (tmp_path / "grid.yaml").write_text(text)
        return tmp_path / "grid.yaml"

    return write


def configs(file, **options):
    return [cell.config for cell in read_grid(file, **options).cells]


def sweep(*arguments):
    return CliRunner().invoke(main, ["sweep", *map(str, arguments)], catch_exceptions=False)


def table(out):
    with (out / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_block_is_a_product_and_blocks_are_a_union(grid):
    file = grid("lr: 0.5\ngrid:\n- {seed: [1, 2], nodes: [3, 4]}\n- {seed: [2, 7], nodes: 4}")
    cells = configs(file)
    assert [(c.seed, c.nodes) for c in cells] == [(1, 3), (1, 4), (2, 3), (2, 4), (7, 4)]
    assert {c.lr for c in cells} == {0.5}


def test_mappings_on_an_axis_set_options_together(grid):
    threats = "[{attack: alie, attack-scale: [1, 2]}, {attack: gaussian}]"
    cells = configs(grid(f"byzantine: 0.25\ngrid:\n  threat: {threats}"))
    found = [(c.attack, c.attack_scale) for c in cells]
    assert found == [("alie", 1), ("alie", 2), ("gaussian", None)]


def test_flags_win_over_axes_and_axes_over_the_base(grid):
    file = grid("max_pulls: 3\ngrid: {max_pulls: [null, 2], seed: [1, 2]}")
    assert [(c.max_pulls, c.seed) for c in configs(file, seed="9")] == [(None, 9), (2, 9)]


def test_paths_are_relative_to_the_grid(grid, tmp_path):
    (config,) = configs(grid("grid: {rule: [rules.py:Dies]}"))
    assert config.rule == f"{tmp_path}/rules.py:Dies"


def test_cells_without_attackers_are_one_run(grid):
    axes = "attack: [none, gaussian, alie], attack_scale: [1, 2], byzantine: [0, 0.1, 0.25]"
    cells = configs(grid(f"nodes: 8\ngrid: {{{axes}}}"))
    assert [c for c in cells if not c.attackers] == [Config(nodes=8)]
    assert len(cells) == 1 + 2 * 2


def test_a_name_follows_the_experiment_and_not_the_grid(grid):
    def names(text, **options):
        return {cell.name for cell in read_grid(grid(text), **options).cells}

    before = names("lr: 0.1\ngrid: {seed: [1, 2]}")
    assert before < names("grid: {gamma: [1, 2], seed: [3, 2, 1], lr: 0.10}", threads=1)
    assert not before & names("lr: 0.2\ngrid: {seed: [1, 2]}")
    assert not before & names("lr: 0.1\nmode: run\ngrid: {seed: [1, 2]}")
    assert len(names("grid: {threads: [1, 2]}")) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid:\n  sead: [1]", r"grid.yaml:2: unknown setting 'sead'; did you mean 'seed'"),
        ("lr: 0.1\ngrid:\n  lr: [0.1, -1]", r"grid.yaml:3: lr: must be greater"),
        ("grid: {topology: [ring, 'regular:9']}", "does not fit"),
        ("grid: {seed: []}", "seed has no values"),
        ("grid: {seed: [[1, 2]]}", "must be a valid integer"),
        ("grid: [1, 2]", "must be a mapping"),
        ("seed: [1, 2]", "put it under `grid:`"),
        ("mode: simulated", "did you mean 'simulate'"),
        ("format: 2", "has format 2"),
        ("grid: {out: [a, b]}", "no axis"),
        ("resume: true", "does not apply"),
        ("grid: {byzantine: [0, 0.25]}", "needs an --attack"),
        ("grid: {attack: [gaussian]}", "needs attackers"),
        ("attack: nan\ngrid: {byzantine: [-0.01]}", "greater than or equal to 0"),
        ("attack: nan\ngrid: {byzantine: [nan]}", "finite"),
        ("{mode: run, attack: alie, byzantine: 0.5, omniscient: true}", "mode: simulate"),
        ("grid:" + "".join(f"\n  a{i}: [1, 2, 3]" for i in range(40)), f"limit is {MAX_CELLS:,}"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_grid_is_refused(grid, text, message):
    with pytest.raises(InputError, match=message):
        read_grid(grid(text))


def test_missing_data_is_reported_once(grid, tmp_path):
    result = sweep(grid("dataset: femnist\ngrid: {seed: [1, 2]}"), "--out", tmp_path / "out")
    assert result.exit_code == 2
    assert result.output.count("femnist needs --data-dir") == 1


def test_text_in_the_table_is_no_formula(tmp_path):
    outcome = Outcome("a", Config(run_id="=1+1"), {"honest_loss": -2.5}, error='@x,"y"\nz')
    write_table(tmp_path / "results.csv", [outcome])
    (row,) = table(tmp_path)
    assert (row["run_id"], row["error"]) == ("'=1+1", '\'@x,"y"\nz')
    assert (row["honest_loss"], row["honest_accuracy"]) == ("-2.5", "")


@pytest.mark.parametrize(("jobs", "threads"), [(1, [None, None]), (2, [4, 4])])
def test_only_runs_side_by_side_are_dealt_cores(grid, tmp_path, monkeypatch, jobs, threads):
    asked = []

    def work_through(requests, jobs):
        for cell, job in requests:
            asked.append(job["options"]["threads"])
            yield cell, "not run"

    monkeypatch.setattr(runner, "cores", lambda: 8)
    monkeypatch.setattr(runner, "work_through", work_through)
    run_sweep(read_grid(grid("grid: {seed: [1, 2]}"), out=tmp_path / "out"), jobs)
    assert asked == threads


@pytest.mark.slow
def test_a_sweep_outlives_failures_and_keeps_finished_runs(grid, tmp_path):
    out = tmp_path / "out"
    file = grid(QUICK + "grid: {rule: [rules.py:Dies, rules.py:Raises, fedavg, sketchguard]}")
    result = sweep(file, "--out", out, "--jobs", 2, "--no-keep-models")
    assert result.exit_code == 3
    assert "[4/4]" in result.output
    dies, raises, *good = table(out)
    assert (dies["status"], raises["status"]) == ("failed", "failed")
    assert "died" in dies["error"]
    assert "no luck" in raises["error"]
    assert "noise on stdout" in (out / "runs" / raises["run"] / "log.txt").read_text()
    assert "no luck" in (out / "report.html").read_text()
    for row, config in zip(good, configs(file)[2:], strict=True):
        alone = peerfl.simulate(config, out=tmp_path / config.rule).summary
        assert float(row["honest_accuracy"]) == alone["honest_accuracy"]
        assert float(row["test_error_rate"]) == 1 - alone["honest_accuracy"]
        assert int(row["bytes_received"]) == alone["bytes_received"]
        assert not list((out / "runs" / row["run"]).rglob("*.safetensors"))

    records = {path: path.stat().st_mtime_ns for path in out.rglob("rounds.jsonl")}
    result = sweep(grid(QUICK + "grid: {rule: [fedavg, sketchguard]}"), "--out", out)
    assert (result.exit_code, table(out)) == (0, good)
    assert "2 already complete" in result.output
    assert records == {path: path.stat().st_mtime_ns for path in records}

    (out / "results.csv").unlink()
    assert CliRunner().invoke(main, ["report", str(out)]).exit_code == 0
    assert table(out) == good


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_sweep_leaves_no_process_and_continues(grid, tmp_path, stop):
    out, file = tmp_path / "out", grid(QUICK + "rule: rules.py:Stalls")
    process = subprocess.Popen(
        [sys.executable, "-m", "peerfl", "sweep", file, "--out", out],
        start_new_session=True,
        # A shell's background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_until(lambda: (tmp_path / "stalled").exists() or process.poll() is not None)
        workers = psutil.Process(process.pid).children(recursive=True)
        assert workers
        with pytest.raises(InputError, match="still going"):
            run_sweep(read_grid(file, out=out))
        os.killpg(process.pid, stop)
        assert process.wait() == (130 if stop == signal.SIGINT else -stop)
    finally:
        process.kill()
    wait_until(lambda: all(map(is_gone, workers)))
    if stop == signal.SIGKILL:
        return

    (row,) = table(out)
    assert row["status"] == "pending"
    records = out / "runs" / row["run"] / "node-0" / "rounds.jsonl"
    first = records.read_text()
    assert sweep(file, "--out", out).exit_code == 0
    # The first round's record has its old timings, so it was not played again.
    assert first and records.read_text().startswith(first)
    alone = peerfl.simulate(configs(file)[0], out=tmp_path / "alone").summary
    assert float(table(out)[0]["honest_accuracy"]) == alone["honest_accuracy"]


@pytest.mark.slow
def test_real_processes_agree_with_the_simulator(grid, tmp_path):
    file = grid(QUICK + "mode: run\ngrid: {nodes: 2, reciprocal: true}")
    (outcome,) = run_sweep(read_grid(file, out=tmp_path / "out"))
    assert (outcome.status, outcome.error) == ("complete", None)
    alone = peerfl.simulate(outcome.config, out=tmp_path / "alone").summary
    assert outcome.summary["honest_accuracy"] == pytest.approx(alone["honest_accuracy"])
    assert Path(tmp_path, "out", "runs", outcome.name, "report.html").exists()


def test_a_manifest_cannot_point_outside_its_sweep(tmp_path):
    (tmp_path / "sweep.json").write_text(json.dumps({"runs": {"../elsewhere": {}}}))
    result = CliRunner().invoke(main, ["report", str(tmp_path)])
    assert result.exit_code == 2
    assert "damaged" in result.output
