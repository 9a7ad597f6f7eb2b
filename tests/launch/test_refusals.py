"""Starts that are refused, and stops from outside, with real processes."""

import json
import os
import signal

import pytest
from click.testing import CliRunner

from peerfl.cli import main
from tests.support.harness import PATIENCE, PEERFL, SCRIPTED, TASK, fault, flags, summary, until


def everything(out):
    return {path: path.is_file() and path.read_bytes() for path in out.rglob("*")}


def assert_reported_as_stopped(out):
    assert CliRunner().invoke(main, ["report", str(out)]).exit_code == 0
    assert (summary(out)["status"], summary(out)["lost_nodes"]) == ("stopped", [])


def hold(bench, nodes, **options):
    """A live run that stands still in its first round, until the file "go" is made."""
    bench.plan(nodes, rounds=2, timeout=2, **options)
    bench.schedule(fault(0, 0, "train", "go"))
    bench.start(0)
    until(bench.fired)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rounds": 7}, "has --rounds 2, not 7"),
        ({"rounds": 7, "resume": True}, "has --rounds 2, not 7"),
        ({"attack": "nan", "byzantine": 0.5}, "has --attack none, not nan"),
        ({"model": f"{SCRIPTED}:wider"}, "model shapes"),
    ],
)
def test_a_refused_node_changes_nothing_in_a_live_run(bench, change, named):
    hold(bench, 2)
    before = everything(bench.out)
    bench.start(1, **change)
    until(lambda: not bench.nodes[1].is_alive())
    assert bench.nodes[1].exitcode == 2 and named in bench.log(1)
    assert everything(bench.out) == before


def test_a_run_in_progress_is_reported_as_running_and_cannot_be_started_again(bench):
    hold(bench, 1)
    for verb in ("run", "simulate"):
        again = CliRunner().invoke(main, [verb, "--resume", "--out", str(bench.out)])
        assert again.exit_code == 2 and "is still going" in again.output
    assert CliRunner().invoke(main, ["report", str(bench.out)]).exit_code == 0
    assert (summary(bench.out)["status"], summary(bench.out)["lost_nodes"]) == ("running", [])
    (bench.folder / "go").touch()
    assert bench.finish() == {0: 0} and summary(bench.out)["status"] == "complete"


def test_a_node_lost_early_does_not_make_its_run_complete_by_resuming(bench):
    bench.plan(3, rounds=6, timeout=1.5)
    bench.schedule(fault(1, 1, "train", "kill"))
    bench.start()
    assert 3 in bench.finish().values()
    bench.start(resume=True)
    assert 3 in bench.finish().values()
    result = summary(bench.out)
    assert result["status"] == "degraded" and result["lost_nodes"] + result["isolated_nodes"] == [1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stopped_node_says_how_to_go_on_and_leaves_no_pid(bench, number):
    bench.plan(1, rounds=4)
    bench.schedule(fault(0, 2, "train", "never"))
    bench.start()
    until(bench.fired)
    for _ in range(2):
        os.kill(bench.nodes[0].pid, number)
    assert bench.finish() == {0: 130} and "To continue after round 2" in bench.log(0)
    assert not list(bench.out.glob("node-0/[pe]*"))
    assert_reported_as_stopped(bench.out)


@pytest.mark.parametrize("verb", ["simulate", "run"])
def test_sigterm_is_ctrl_c_and_promises_no_resume_without_checkpoints(bench, verb):
    bench.schedule(fault(0, 2, "train", "never"))
    bench.fork(0, [verb, *flags(**TASK, nodes=1, checkpoint_every=0, out=bench.out)])
    until(bench.fired)
    bench.nodes[0].terminate()
    assert bench.finish() == {0: 130}
    assert "no checkpoint" in bench.log(0) and "resume" not in bench.log(0)
    assert not bench.survivors() and not list(bench.out.glob("*/pid"))
    assert_reported_as_stopped(bench.out)


def test_a_killed_supervisor_is_one_message(bench):
    bench.schedule(fault(1, 2, "train", "never"))
    (temporary := bench.folder / "my temp #1").mkdir()
    command = [*PEERFL, "run", *flags(**TASK, nodes=2, out=bench.out)]
    run = bench.popen(command, {"TMPDIR": str(temporary)})
    until(bench.fired)
    bench.process(1).parent().kill()
    output = run.communicate(timeout=PATIENCE)[0]
    assert run.returncode == 1 and "Traceback" not in output
    assert output.count("node 1's supervisor was killed by signal 9") == 1
    assert json.loads((bench.out / "node-0/error.json").read_text())["exit_status"] == 1


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("simulate --threads 1000000", "--threads: must be less than or equal to 1024"),
        (f"simulate --batch-size {10**30}", "--batch-size: must be less"),
        ("run --nodes 4096", "4096 processes do not fit in memory"),
    ],
)
def test_a_number_past_its_limit_is_one_message(arguments, named, monkeypatch):
    monkeypatch.setattr("peerfl.launch.launcher.NODE_BYTES", 1 << 40)  # on any machine
    result = CliRunner().invoke(main, arguments.split())
    assert result.exit_code == 2 and named in result.output


def test_a_real_node_warns_at_the_start_and_in_its_report(bench):
    bench.plan(2, rounds=1, rule="balance", verify="sketch")
    bench.start()
    assert bench.finish() == {0: 0, 1: 0}
    for text in (bench.log(0), bench.log(1), (bench.out / "report.html").read_text()):
        assert text.count("--verify sketch has no effect") == 1
