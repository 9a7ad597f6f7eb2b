"""`peerfl run` and `peerfl node` as users start them, through torchrun."""

import os
import signal
import sys

import psutil
import pytest

import peerfl
from tests.support.entropy import draw_as_a_simulation
from tests.support.harness import (
    PEERFL,
    TASK,
    TORCHRUN,
    fault,
    flags,
    free_port,
    outcome,
    summary,
    until,
)

QUICK = TASK | {"nodes": 3, "threads": 1}


def test_real_and_simulated_runs_are_identical(bench):
    options = {"nodes": 4, "rounds": 3, "topology": "er:0.6", "threads": 1, "max_samples": 200}
    options |= {"attack": "reverse", "byzantine": 0.25, "rule": "peerguard", "max_pulls": 1}
    output = bench.run([*PEERFL, "run", *flags(**options, out=bench.out)])
    simulated = peerfl.simulate(**options, out=bench.folder / "simulated")
    assert outcome(bench.out, 4) == outcome(simulated.out, 4)
    assert summary(bench.out) == simulated.summary
    assert simulated.summary["bytes_received"] > 0
    assert "round 3/3" in output and "model.safetensors" in output and "\x1b" not in output
    assert (bench.out / "report.html").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"attack": "directed", "rule": "sketchguard"},
        {"attack": "bait", "wire_dtype": "float16", "max_pulls": 2, "reciprocal": True},
        {"attack": "krum", "rule": "krum", "init": "independent"},
    ],
)
def test_independent_nodes_match_the_simulation(bench, options, monkeypatch):
    if "max_pulls" in options:
        draw_as_a_simulation(monkeypatch)
    shared = {"rounds": 4, "topology": "er:0.5", "byzantine": 0.34, "threads": 1}
    options = shared | {"dataset": "demo", "model": "mlp", "rule": "sketchguard"} | options
    bench.plan(6, **options, max_samples=100)
    bench.start()
    assert set(bench.finish().values()) == {0}
    simulated = peerfl.simulate(**options, nodes=6, max_samples=100, out=bench.folder / "simulated")
    assert outcome(bench.out, 6) == outcome(simulated.out, 6)


def test_a_local_run_keeps_to_loopback_and_resumes_exactly_after_ctrl_c(bench):
    options = QUICK | {"rounds": 12, "topology": "er:0.7"}
    bench.schedule(fault(1, 3, "train", "go"))
    run = bench.popen([*PEERFL, "run", *flags(**options, out=bench.out)])
    until(bench.fired)
    processes = bench.survivors()
    sockets = [each for process in processes for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    secret = bench.process(1).environ()["PEERFL_SECRET"]
    assert not any(secret in " ".join(process.cmdline()) for process in processes)

    run.send_signal(signal.SIGINT)
    assert any("Stopping after" in line for line in run.stdout)
    run.stdout.close()  # as when Ctrl-C ends a `tee` too
    (bench.folder / "go").touch()
    assert run.wait() == 130
    assert not bench.survivors()
    (done,) = {len(bench.records(rank)) for rank in range(3)}
    assert done < 12

    bench.fork("run", ["run", *flags(resume=True, out=bench.out)])
    assert bench.finish() == {"run": 0}
    simulated = peerfl.simulate(**options, out=bench.folder / "simulated")
    assert outcome(bench.out, 3) == outcome(simulated.out, 3)


def test_a_second_ctrl_c_stops_at_once_even_with_a_frozen_node(bench):
    bench.schedule(fault(1, 2, "sketch", "freeze"))
    bench.fork("run", ["run", *flags(**QUICK | {"nodes": 2}, timeout=1000, out=bench.out)])
    until(bench.fired)
    os.kill(bench.nodes["run"].pid, signal.SIGINT)
    until(lambda: "Stopping after" in bench.log("run"))
    os.kill(bench.nodes["run"].pid, signal.SIGINT)
    bench.nodes["run"].join(60)
    assert bench.nodes["run"].exitcode == 130
    assert "--resume" in bench.log("run").partition("Stopping after")[2]
    assert not bench.survivors()


def test_a_run_resumes_after_everything_was_killed(bench):
    bench.plan(3, rounds=6)
    bench.schedule(fault(0, 3, "mix", "never"))
    bench.start()
    until(lambda: [len(bench.records(rank)) for rank in range(3)] == [3, 4, 4])
    before = [bench.records(rank) for rank in range(3)]
    victims = bench.survivors()
    bench.clean_up()
    bench.finish()
    until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in victims))
    bench.start(resume=True)
    assert set(bench.finish().values()) == {0}
    for rank in range(3):
        records = bench.records(rank)
        assert records[: len(before[rank])] == before[rank]
        assert [record["round"] for record in records] == list(range(6))
        assert len(records[-1]["mixed"]) == 2


def test_lost_nodes_show_everywhere_and_leave_no_process(bench, charts):
    bench.schedule(fault(0, 1, "pull", "kill"), fault(2, 2, "train", "freeze"))
    options = flags(**QUICK | {"nodes": 4}, rounds=5, timeout=3, out=bench.out)
    bench.fork("run", ["run", *options])
    until(bench.fired)
    bench.process(2).parent().suspend()  # its supervisor too
    assert bench.finish() == {"run": 3} and not bench.survivors()
    output = bench.log("run")
    assert summary(bench.out)["lost_nodes"] == [0, 2]
    assert any("round 4/5" in line and "lost nodes: 0, 2" in line for line in output.splitlines())


def test_a_mistake_in_the_users_code_is_shown_once(bench):
    bench.schedule(fault(0, 1, "sketch", "raise"), fault(1, 1, "sketch", "raise"))
    bench.fork("run", ["run", *flags(**QUICK | {"nodes": 2}, out=bench.out)])
    assert bench.finish() == {"run": 2}
    output = bench.log("run")
    assert output.count("ZeroDivisionError: a mistake") == 1
    assert 'scripted.py", line' in output and "protocol.py" not in output


def torchrun(nodes):
    """A static rendezvous on a port of our own, so that tests can run side by side."""
    return [*TORCHRUN, f"--nproc_per_node={nodes}", f"--master-port={free_port()}"]


def test_under_a_users_torchrun_the_nodes_share_a_folder_and_report_a_loss(bench):
    bench.schedule(fault(0, 1, "train", "kill"))
    command = [*torchrun(3), "-m", "peerfl", "node", *flags(**TASK, rounds=4, timeout=3)]
    output = bench.run(command, status=1)  # torchrun reports its worker's 3 as 1
    (out,) = (bench.folder / "runs").iterdir()
    assert bench.fired() and summary(out)["lost_nodes"] == [0]
    assert output.count("Run degraded") == 1


def test_the_local_script_runs_beside_another_run(bench):
    options = flags(**TASK, rounds=2)
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    script = os.path.join(os.path.dirname(__file__), "../../launch/local.sh")
    other = bench.popen([*PEERFL, "run", "--nodes=2", *options])
    bench.run([script, 2, *options], path | {"PEERFL_PORT": str(free_port())})
    assert other.wait() == 0, other.stdout.read()
    runs = [summary(out) for out in (bench.folder / "runs").iterdir()]
    assert [run["honest_accepted_rate"] for run in runs] == [1, 1]
