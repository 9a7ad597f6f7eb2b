"""The ledger adds up, survives everything, and covers all that a run sends and stores."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from scipy.signal import fftconvolve
from scipy.stats import norm

import peerfl
from peerfl.jobs import make_job
from peerfl.node import private
from peerfl.privacy import judge, noise
from peerfl.privacy.learner import PrivateLearner
from peerfl.status import metrics
from peerfl.status.state import RunState
from scripts import canaries
from tests.support import harness
from tests.support.sites import Members
from tests.support.tables import command, patients, write_csv

pytestmark = pytest.mark.slow
GRID, REACH = 1e-3, 12


def ledger(out, rank=0):
    return json.loads((out / f"node-{rank}/privacy.json").read_text())


def second_opinion(mechanisms, delta):
    """ε from the distribution of the privacy loss, on a grid, with none of peerfl's or Opacus's."""
    losses = np.arange(-REACH, REACH + GRID / 2, GRID)
    total = (abs(losses) < GRID / 2).astype(float)
    for each in mechanisms:
        sigma, q = each["noise_multiplier"], each["sample_rate"]
        x = np.linspace(-9 * sigma, 1 + 9 * sigma, 200_001)
        without, sampled = norm.pdf(x, 0, sigma), norm.pdf(x, 1, sigma)
        mixture = (1 - q) * without + q * sampled
        places = np.rint((np.log(mixture / without).clip(-REACH, REACH) + REACH) / GRID)
        step = np.bincount(places.astype(int), mixture / mixture.sum(), len(losses))
        for _ in range(each["steps"]):
            total = fftconvolve(total, step, "same")
    tried = np.arange(0, 8, 0.005)
    return next(e for e in tried if total @ (1 - np.exp(e - losses)).clip(min=0) <= delta)


def confirmed(spent):
    return [
        second_opinion(
            [m for m in spent["mechanisms"].values() if part in m["rows"]], spent["delta"]
        )
        for part in ("training", "judging", "test")
    ]


def test_a_second_accountant_confirms_each_part_and_epsilon_is_shown(job, tmp_path, repeatable):
    out = tmp_path / "run"
    said = command("simulate", *harness.flags(**job | {"rounds": 8}), "--out", out)
    spent = ledger(out)
    assert all(2.85 < each <= spent["epsilon"] + 0.005 for each in confirmed(spent))
    assert spent["epsilon"] <= 3 and spent["delta"] == 1e-5
    command("export", out, "--to", tmp_path / "model")
    assert json.loads((tmp_path / "model/peerfl.json").read_text())["epsilon"] == spent["epsilon"]
    assert (
        "epsilon 2.9" in said
        and "Privacy: ε = 2.9" in said
        and "epsilon 2.9" in command("status", out)
    )
    assert "ε = 2.9" in (out / "report.html").read_text()
    assert json.loads((out / "summary.json").read_text())["honest_accuracy"] > 0.65
    assert "ε = 2.9" in (tmp_path / "model/README.md").read_text()
    state = RunState(out)
    assert f'peerfl_epsilon{{node="node 0",rank="0"}} {spent["epsilon"]}' in metrics.render(state)


def test_repeated_and_added_rounds_get_no_new_budget(job, tmp_path, caplog):
    out = peerfl.simulate(**job, out=tmp_path / "run").out
    first = ledger(out)
    for path in list(out.rglob("*.safetensors")):  # so that every round is run again
        path.unlink()
    again = peerfl.simulate(out=out, resume=True)
    assert ledger(out) == first and "its privacy budget is spent" in caplog.text
    fresh = make_job(peerfl.Config(**job)).model(0).state_dict()
    assert all(torch.allclose(again.state_dict(0)[name], fresh[name], atol=1e-6) for name in fresh)
    longer = peerfl.simulate(out=out, resume=True, rounds=4)
    assert ledger(out) == first and longer.records(0)[3]["mixed"] == [1]
    with pytest.raises(peerfl.InputError, match="--epsilon 3"):
        peerfl.simulate(out=out, resume=True, rounds=5, epsilon=4)
    (out / "node-1/privacy.json").unlink()
    with pytest.raises(peerfl.InputError, match=r"privacy\.json is gone"):
        peerfl.simulate(out=out, resume=True, rounds=5)


def test_the_ledger_is_on_the_disk_before_the_rows_are_read(job, tmp_path, monkeypatch):
    def crash(self, optimizer):
        raise KeyboardInterrupt

    monkeypatch.setattr(PrivateLearner, "_noisy_step", crash)
    with pytest.raises(KeyboardInterrupt):
        peerfl.simulate(**job, out=tmp_path / "run")
    training = ledger(tmp_path / "run")["mechanisms"]["training"]
    assert 3 * training["steps"] == training["planned_steps"] > 0
    for other in ({"epsilon": None}, {"epsilon": 1}, {"seed": 1}, {}):
        with pytest.raises(peerfl.InputError, match=r"has spent of --epsilon 3|--resume"):
            peerfl.simulate(**job | other, out=tmp_path / "run")


def contents(out):
    """Every file of a run, but for how long things took."""
    found = {}
    for path in filter(lambda each: each.is_file(), out.rglob("*")):
        if path.suffix == ".safetensors":
            found[path] = {name: each.tobytes() for name, each in load_file(path).items()}
        elif path.suffix == ".jsonl":
            found[path] = [
                json.loads(line) | {"seconds": 0} for line in path.read_text().splitlines()
            ]
        else:
            found[path] = path.read_bytes()
    return found


@pytest.mark.parametrize(
    "options", [{"settle": "auto"}, {"rule": "sketchguard", "weigh": "samples"}]
)
def test_a_row_changes_nothing_but_the_sums_that_get_noise(job, tmp_path, monkeypatch, options):
    """With the three noisy sums cut off from the rows, two neighbouring runs must be the same.

    What a node sent is in its neighbour's checkpoints and records.
    """
    plan, gradients = private.plan, PrivateLearner._gradients
    monkeypatch.setattr(private, "plan", lambda config, _, trials: plan(config, 300, trials))
    monkeypatch.setattr(PrivateLearner, "_gradients", lambda *a: [0 * g for g in gradients(*a)])
    monkeypatch.setattr(judge, "_measure", lambda *_: torch.zeros(99, 2, dtype=torch.float64))
    monkeypatch.setattr(noise, "fresh_generator", lambda: np.random.default_rng(0))
    rows, runs = list(patients(300)), []
    for table in (rows, [{**rows[0], "age": 1e6, "city": "Atlantis"}, *rows]):
        write_csv(job["dataset"], table)
        runs.append(contents(peerfl.simulate(**job | options, out=tmp_path / "run").out))
        shutil.rmtree(tmp_path / "run")
    assert runs[0] == runs[1] and len(runs[0]) > 10


def test_canaries_stay_below_the_claim_only_with_the_noise(repeatable):
    assert canaries.lower_bound(1.0) < 1.0 < canaries.lower_bound(1.0, with_noise=False)


def test_members_choose_their_own_budgets(bench, job):
    members = Members(bench)
    members.plan(
        2, **{k: job[k] for k in ("dataset", "schema", "rounds")}, model="mlp", rule="peerguard"
    )
    members.start(0, epsilon=2, out=bench.folder / "private")
    members.start(1, out=bench.folder / "plain")
    assert set(bench.finish().values()) <= {0, 3}
    assert 1.9 < ledger(bench.folder / "private")["epsilon"] <= 2
    command("audit", bench.folder / "private", "--members", members.path)
    assert not (bench.folder / "plain/node-1/privacy.json").exists()
    records = (bench.folder / "private/node-0/rounds.jsonl").read_text().splitlines()
    assert [1] in [json.loads(line)["mixed"] for line in records]
