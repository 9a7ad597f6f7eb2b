"""Whatever befalls a run folder, its summary agrees with its records and no work is lost."""

import multiprocessing
import os
import random
import shutil
import signal
import sys
from statistics import fmean

import pytest

from peerfl import InputError
from peerfl.results.summary import write_summary
from tests.support.harness import outcome, records, summary, weights
from tests.support.rig import simulate

NODES, ROUNDS = 3, 5
OPTIONS = {"nodes": NODES, "rounds": ROUNDS, "attack": "gaussian", "byzantine": 0.34}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("undisturbed") / "out", **OPTIONS)


def _run_until(out, change, number, options):
    """Sends itself a signal just before it changes a file in `out` for the given time."""
    changes = iter(range(10**6))

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changing = writes or event in ("os.rename", "os.remove", "os.mkdir")
        if changing and str(arguments[0]).startswith(str(out)) and next(changes) == change:
            os.kill(os.getpid(), number)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(audit)
    try:
        simulate(out, resume=(out / "config.yaml").exists(), **options)
    except KeyboardInterrupt:
        os._exit(130)
    os._exit(0)


def start(out, change, number, **options):
    """Returns the process once it has ended or stands still, and whether it stands still."""
    arguments = (out, change, number, OPTIONS | options)
    process = multiprocessing.get_context("fork").Process(target=_run_until, args=arguments)
    process.start()
    event = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    return process, event.si_code == os.CLD_STOPPED


def everything(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def refuse(out, rng, live=False):
    wrong = [{}, {"resume": True, "seed": 1}, {"resume": True, "rounds": ROUNDS - 1}]
    before = everything(out)
    with pytest.raises(InputError):
        simulate(out, **OPTIONS | rng.choice(wrong + [{"resume": True}] * 3 * live))
    assert everything(out) == before


def assert_summary_agrees(out, undisturbed):
    finished = [r for r in range(NODES) if (out / f"node-{r}/model.safetensors").exists()]
    honest = set(range(NODES)) - set(undisturbed.summary["byzantine_nodes"])
    finals = [records(out, rank)[ROUNDS - 1]["accuracy"] for rank in honest & set(finished)]
    received = [record["bytes_received"] for rank in honest for record in records(out, rank)]
    stored = summary(out)
    stopped = [rank for rank in range(NODES) if (out / f"node-{rank}/stopped").exists()]
    ended = {0: "failed", NODES: "complete"}.get(len(finished), "degraded")
    assert stored["status"] == ("stopped" if stopped else ended)
    assert stored["lost_nodes"] == sorted(set(range(NODES)) - {*finished, *stopped})
    assert stored["honest_accuracy"] == (pytest.approx(fmean(finals)) if finals else None)
    assert stored["bytes_received"] == (sum(received) if received else None)


def kept(out):
    """The records, timings and all, of the rounds that every node has a checkpoint of."""
    names = [out.glob(f"node-{rank}/checkpoint-*.safetensors") for rank in range(NODES)]
    done = min(max((int(p.stem.partition("-")[2]) for p in each), default=0) for each in names)
    return [records(out, rank)[:done] for rank in range(NODES)]


@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_of_stops_kills_refusals_resumes_and_reports(tmp_path, undisturbed, seed):
    rng, out, safe = random.Random(seed), tmp_path / "out", [[]] * NODES
    options = {"checkpoint_every": rng.choice([1, 1, 2])}
    for _ in range(8):
        number = rng.choice([signal.SIGINT, signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
        process, standing = start(out, rng.randrange(rng.choice([12, 45])), number, **options)
        begun = (out / "config.yaml").exists()
        if standing:
            if begun and any(out.glob("node-*/.checkpoint-*")):  # surely in the middle of its work
                refuse(out, rng, live=True)
                assert write_summary(out)["status"] == "running"
            process.kill()
        process.join()
        assert process.exitcode in (0, 130, -signal.SIGKILL)
        if begun and rng.random() < 0.4:
            refuse(out, rng)
        if begun and rng.random() < 0.5:
            write_summary(out)
        # What was written while the run went on is a snapshot, and says so.
        if (out / "summary.json").exists() and summary(out)["status"] != "running":
            assert_summary_agrees(out, undisturbed)
        assert all(records(out, rank)[: len(safe[rank])] == safe[rank] for rank in range(NODES))
        safe = kept(out)
    simulate(out, resume=(out / "config.yaml").exists(), **OPTIONS, **options)
    assert outcome(out, NODES) == outcome(undisturbed.out, NODES)
    assert summary(out) == undisturbed.summary


@pytest.mark.parametrize("seed", range(4))
def test_an_extension_replaces_a_finished_model_only_by_a_finished_one(tmp_path, undisturbed, seed):
    rng, out, longer = random.Random(seed), tmp_path / "out", {"rounds": ROUNDS + 3}
    for folder in (out, tmp_path / "extended"):
        shutil.copytree(undisturbed.out, folder)
    extended = simulate(tmp_path / "extended", resume=True, **OPTIONS | longer)
    for _ in range(8):
        number = rng.choice([signal.SIGINT, signal.SIGKILL])
        process, _ = start(out, rng.randrange(rng.choice([15, 60])), number, **longer)
        process.join()
        models = [weights(out, rank) for rank in range(NODES)]
        for rank, model in enumerate(models):
            assert model in (weights(undisturbed.out, rank), weights(extended.out, rank))
        if (result := write_summary(out))["status"] == "complete":
            source = extended if result["rounds"] > ROUNDS else undisturbed
            assert outcome(out, NODES) == outcome(source.out, NODES)
    simulate(out, resume=True, **OPTIONS | longer)
    assert outcome(out, NODES) == outcome(extended.out, NODES)
    assert summary(out) == extended.summary
