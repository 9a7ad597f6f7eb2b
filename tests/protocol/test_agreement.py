"""Under `--settle auto` sites end with one file. A liar can spoil that, but not choose it."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

import peerfl
from peerfl import Attack, Config, InputError, Shown
from peerfl.config import settings
from peerfl.jobs import make_job
from peerfl.results.summary import summarise
from tests.support.harness import fault, flags, outcome, records, summary
from tests.support.rig import Network, cluster, length, plug, simulate
from tests.support.sites import Members
from tests.support.tables import command
from tests.support.user_code import blobs

AUTO = {"rule": "sketchguard", "settle": "auto", "rounds": 2}
SMALL = {"nodes": 3, "dataset": plug("blobs"), "model": plug("perceptron"), "threads": 1}
APART = {"rule": "sketchguard", "settle": 1, "rounds": 2, "alpha": 1, "init": "independent"}


def files(out, nodes=3):
    return [(out / f"node-{rank}" / "model.safetensors").read_bytes() for rank in range(nodes)]


def contents(out):
    return {path: path.read_bytes() for path in out.rglob("*.*")}


@pytest.mark.parametrize(
    ("options", "rounds"),
    [
        ({}, 0),
        ({"rule": "peerguard"}, 6),
        ({"rule": "peerguard", "settle": "2"}, 2),
        ({"rule": "peerguard", "nodes": 1}, 0),
        ({"rule": "peerguard", "compress": True}, 12),
        ({"members": "members.yaml", "nodes": 1}, 6),
        ({"settle": "auto", "rule": "local"}, 0),
        ({"settle": "auto"}, 12),
        ({"rule": "peerguard", "topology": "er:0.5"}, 8),
        ({"rule": "peerguard", "topology": "ring", "nodes": 9}, 27),
        ({"settle": "auto", "topology": "ring", "nodes": 100}, 64),
    ],
)
def test_the_rounds_follow_from_the_settings(options, rounds):
    assert Config(**options).total_rounds == 10 + rounds


@pytest.mark.parametrize("value", [-1, 1.5, "often", 10**7])
def test_settle_is_a_number_or_auto(value):
    with pytest.raises(InputError, match="--settle: expected auto or a number"):
        settings.gather(None, {"settle": value})


@pytest.mark.parametrize(
    "options",
    [
        {"model": plug("batch_norm"), "wire_dtype": "float16"},
        {"model": plug("bfloat16")},
        {"model": plug("tied"), "compress": True},
    ],
    ids=["buffers", "masters", "compressed"],
)
def test_on_a_full_graph_all_end_with_the_same_file(tmp_path, options):
    result = simulate(tmp_path, **AUTO | options)
    assert len(set(files(tmp_path))) == 1
    assert [model["nodes"] for model in result.summary["models"]] == [[0, 1, 2]]
    assert (result.summary["status"], result.summary["apart"]) == ("complete", 0)


def uneven(rank, nodes):
    train, test = blobs(rank, nodes)
    return torch.utils.data.Subset(train, range(20 * (rank + 1))), test


def test_personal_tensors_alone_differ_though_sites_took_other_numbers_of_steps(tmp_path):
    options = {"model": plug("batch_norm"), "dataset": uneven, "personal": "3.bias"}
    result = simulate(tmp_path, **AUTO | options)
    first, last = result.state_dict(0), result.state_dict(2)
    assert [name for name in first if not first[name].equal(last[name])] == ["3.bias"]
    assert len(result.summary["models"]) == 1


def test_a_number_only_compares_and_the_distance_is_the_true_one(tmp_path):
    result = simulate(tmp_path, **AUTO | {"settle": 1})
    start = parameters_to_vector(make_job(Config(**SMALL)).model(0).state_dict().values())
    names = make_job(Config(**SMALL)).model(0).state_dict()
    ends = [parameters_to_vector(result.state_dict(j)[name] for name in names) for j in range(3)]
    apart = max(float((a - b).norm() / (a - start).norm()) for a in ends for b in ends)
    assert len(result.summary["models"]) == 3
    assert result.summary["apart"] == pytest.approx(apart, rel=0.2)


@pytest.mark.parametrize("options", [{}, {"rule": "local", "settle": 2}])
def test_the_papers_runs_and_training_alone_compare_nothing(tmp_path, options):
    result = simulate(tmp_path, **{"rounds": 1, "rule": "sketchguard"} | options)
    assert "agreement" not in result.records(0)[-1]
    assert (result.summary["models"], result.summary["apart"]) == ([], None)


class Liar(Attack):
    """Is honest until the nodes choose. Then it shows the sketch of their mean, and is chosen."""

    calls = 0

    def craft(self, view):
        self.calls += 1
        if self.calls <= self.config.total_rounds:
            return view.own.w
        return self.aim(view, 0)

    def aim(self, view, victim):
        if self.calls <= self.config.total_rounds:
            return None
        mean = torch.stack(list(view.honest.models.values())).mean(dim=0)
        return Shown(self.serve(view, victim, mean), view.own.sketch(mean))

    def serve(self, view, victim, mean):
        return mean


class HidesPoison(Liar):
    def serve(self, view, victim, mean):
        return mean + 1e-3 * view.noise()


class ServesNan(Liar):
    def serve(self, view, victim, mean):
        return mean * torch.nan


class TwoFaced(Liar):
    def serve(self, view, victim, mean):
        return -mean if victim else mean


class PoisonsBuffers(Liar):
    def craft_buffers(self, buffers):
        return buffers * (1 if self.calls <= self.config.total_rounds else 1.5)


@pytest.mark.parametrize(
    ("liar", "refusals"),
    [
        (HidesPoison, ["farther than its sketch"] * 3),
        (ServesNan, ["non-finite model"] * 3),
        (TwoFaced, [None, *["farther than its sketch"] * 2]),
        (PoisonsBuffers, ["other buffers"] * 3),
    ],
)
def test_a_liar_who_is_chosen_spoils_the_agreement_and_no_model(tmp_path, liar, refusals):
    threat = {"nodes": 4, "attack": liar, "byzantine": 0.25, "omniscient": True}
    seed = next(
        s
        for s in range(99)
        if Config(nodes=4, attack="nan", byzantine=0.25, seed=s).attackers == {3}
    )
    options = AUTO | threat | {"alpha": 0.7, "model": plug("batch_norm"), "seed": seed}
    result = simulate(tmp_path / "auto", **options)
    settled = simulate(tmp_path / "settled", **options | {"settle": 12})
    found = [result.records(rank)[-1]["agreement"] for rank in range(3)]
    assert [(each["candidate"], each.get("refused")) for each in found] == [
        (3, r) for r in refusals
    ]
    for rank, refused in enumerate(refusals):
        ours, theirs = result.state_dict(rank), settled.state_dict(rank)
        del ours["1.num_batches_tracked"], theirs["1.num_batches_tracked"]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0 if refused else 1e-2)
    assert len(result.summary["models"]) == 3 and result.summary["status"] == "complete"


def choose(ends, silent=()):
    """The last round of nodes that do not mix, and have come to `ends` from zero."""
    network = Network(np.zeros_like(ends), settle="auto", alpha=1)
    network.play(network.config.total_rounds - 1, ends, silent)
    return network.models, [record["agreement"] for record in network.records]


@pytest.mark.parametrize(
    ("factor", "refused"), [(1.004, None), (0.97, None), (1.03, "higher loss"), (0.92, "too far")]
)
def test_a_majority_moves_a_node_only_a_little_and_not_for_the_worse(factor, refused):
    ends = np.full((3, 300), 1.2, np.float32)  # the judge likes ones best
    ends[1:] *= factor
    models, found = choose(ends)
    assert (found[0]["candidate"], found[0].get("refused")) == (1, refused)
    assert np.array_equal(models[0], ends[0 if refused else 1])


def test_a_distant_majority_does_not_keep_the_others_from_agreeing():
    ends = cluster(5, spread=1e-3)
    ends[:3] *= -1
    models, _ = choose(ends)
    assert np.array_equal(models[3], ends[3]) and np.array_equal(models[4], ends[3])


@pytest.mark.parametrize("step", ["settled sketch", "choice", "candidate", "digest"])
def test_a_candidate_that_falls_silent_leaves_everyone_a_sound_model(step):
    ends = cluster(4, spread=1e-3)
    ends[0] = ends[1:].mean(axis=0)
    models, found = choose(ends, silent={(step, 0)})
    assert length(models - ends[0]).max() < 0.005 * length(ends[0])
    held = {each["digest"] for each in found[1:]}
    assert len(held) == (3 if step in ("choice", "candidate") else 1)
    assert (0 in [each["rank"] for each in found[1]["neighbours"]]) == (step != "digest")


@pytest.mark.slow
def test_the_last_lines_the_report_and_the_export_name_the_model(tmp_path):
    printed = command("simulate", *flags(**SMALL | AUTO, out=(run := tmp_path / "run")))
    digest = summary(run)["models"][0]["digest"]
    assert f"One model: {digest[:12]} at node 0, 1, 2." in printed
    assert "round 2/2" in printed and "settling 12/12" in printed and "round 3" not in printed
    assert f"One model: {digest[:12]}" in (run / "report.html").read_text()
    for rank in (0, 2):
        command("export", run, "--to", tmp_path / str(rank), "--rank", rank)
        manifest = json.loads((tmp_path / str(rank) / "peerfl.json").read_text())
        assert (manifest["digest"], manifest["models"]) == (digest, summary(run)["models"])
        assert (tmp_path / str(rank) / "model.safetensors").read_bytes() == files(run)[1]


@pytest.mark.slow
def test_nodes_that_ended_far_apart_are_no_plain_success(tmp_path):
    printed = command("simulate", *flags(**SMALL | APART, out=(run := tmp_path / "run")), status=3)
    assert "Run degraded" in printed and "ended far apart" in printed
    assert "ended far apart" in (run / "report.html").read_text()
    command("export", run, "--to", tmp_path / "model")
    manifest = json.loads((tmp_path / "model" / "peerfl.json").read_text())
    assert manifest["status"] == "degraded" and manifest["far_apart"]
    for rank in (1, 2):  # a site sees only its own folder
        shutil.rmtree(run / f"node-{rank}")
    assert summarise(run)["status"] == "degraded" and len(summarise(run)["models"]) == 3


@pytest.mark.slow
def test_a_site_that_nobody_met_in_the_last_round_says_so(tmp_path):
    simulate(tmp_path, **AUTO)
    for rank in (1, 2):
        shutil.rmtree(tmp_path / f"node-{rank}")
    *earlier, last = records(tmp_path, 0)
    last["agreement"]["neighbours"] = []
    lines = "".join(json.dumps(each) + "\n" for each in (*earlier, last))
    (tmp_path / "node-0" / "rounds.jsonl").write_text(lines)
    command("report", tmp_path)
    assert "model was there to compare with" in (tmp_path / "report.html").read_text()


def test_groups_that_each_agree_are_still_apart(tmp_path):
    (graph := tmp_path / "graph.txt").write_text("0 1\n2 3\n")
    options = {"nodes": 4, "topology": str(graph), "init": "independent"}
    result = simulate(tmp_path / "run", **AUTO | options)
    assert [model["nodes"] for model in result.summary["models"]] == [[0, 1], [2, 3]]
    assert result.summary["status"] == "degraded"


@pytest.mark.slow
def test_a_sweep_takes_ending_apart_for_a_result(tmp_path):
    (grid := tmp_path / "grid.yaml").write_text(json.dumps(SMALL | APART))
    assert "in 1 more the nodes ended far apart" in command("sweep", grid, "--out", tmp_path / "s")
    assert "1 already complete" in command("sweep", grid, "--out", tmp_path / "s")


@pytest.mark.slow
def test_a_settled_run_that_is_extended_is_the_longer_run(tmp_path):
    options = AUTO | {"model": plug("batch_norm"), "checkpoint_every": 5}
    whole = simulate(tmp_path / "whole", **options | {"rounds": 4, "horizon": 2})
    for rounds in (2, 3, 4):
        parts = simulate(tmp_path / "parts", **options | {"rounds": rounds, "resume": rounds > 2})
    assert outcome(parts.out, 3) == outcome(whole.out, 3) and parts.summary == whole.summary


class Interrupted(peerfl.Rule):
    def begin(self, context):
        if context.round == 2 and context.config.rounds == 3:
            raise KeyboardInterrupt
        super().begin(context)


def test_until_an_extension_ends_the_agreed_model_is_exported_as_it_was(tmp_path):
    first = simulate(run := tmp_path / "run", **AUTO | {"rule": Interrupted})
    before = files(run)
    with pytest.raises(KeyboardInterrupt):
        simulate(run, **AUTO | {"rule": Interrupted, "rounds": 3, "resume": True})
    command("export", run, "--to", tmp_path / "model")
    manifest = json.loads((tmp_path / "model" / "peerfl.json").read_text())
    assert files(run) == before and manifest["models"] == first.summary["models"]


def test_a_run_that_kept_no_checkpoint_from_before_settling_goes_on_from_its_last(tmp_path):
    simulate(tmp_path, rounds=2, settle=2)
    for path in tmp_path.glob("*/checkpoint-2.safetensors"):
        path.unlink()
    before, kept = contents(tmp_path), records(tmp_path, 0)
    with pytest.raises(InputError, match="--rounds above 4"):
        simulate(tmp_path, rounds=4, resume=True)
    assert contents(tmp_path) == before
    longer = simulate(tmp_path, rounds=5, resume=True).records(0)
    assert longer[:4] == kept and len(longer) == 7


@pytest.mark.parametrize("channel", ["peers", "members"])
def test_real_sites_agree_and_extend(bench, channel):
    network, job = Members(bench) if channel == "members" else bench, SMALL | AUTO | {"nodes": 2}
    network.plan(2, **{key: job[key] for key in job.keys() - {"nodes"}}, alpha=0.7)
    network.start()
    assert bench.finish() == {0: 0, 1: 0} and len(set(files(bench.out, 2))) == 1
    before = contents(bench.out)
    network.start(0, resume=True, rounds=3, timeout=1, max_wait=1)
    assert bench.finish()[0] == 1 and contents(bench.out) == before
    network.start(resume=True, rounds=3)
    assert bench.finish() == {0: 0, 1: 0}
    whole = peerfl.simulate(out=bench.folder / "whole", **job | {"rounds": 3}, horizon=2, alpha=0.7)
    assert files(bench.out, 2) == files(whole.out, 2)
    assert summary(bench.out)["models"] == whole.summary["models"]


@pytest.mark.parametrize(("restarts", "round"), [(0, 3), (1, 13)])
def test_a_node_that_dies_while_they_settle_leaves_the_others_one_model(bench, restarts, round):
    bench.schedule(fault(2, round, "pull", "kill"))
    bench.plan(3, rounds=2, settle="auto", timeout=5, restarts=restarts)
    bench.start()
    bench.finish()
    result = summarise(bench.out)
    assert len(set(files(bench.out, 2))) == 1 and not result["far_apart"]
    assert (result["status"], result["lost_nodes"]) == (
        ("complete", []) if restarts else ("degraded", [2])
    )
    assert result["models"][0]["nodes"][:2] == [0, 1]


def test_run_extends_a_settled_run_and_shows_its_new_rounds(bench):
    job = SMALL | AUTO | {"nodes": 2, "alpha": 0.7}
    peerfl.simulate(out=bench.out, **job)
    printed = bench.peerfl("run", *flags(out=bench.out, resume=True, rounds=3))
    assert "round 3/3" in printed and "One model" in printed
    whole = peerfl.simulate(out=bench.folder / "whole", **job | {"rounds": 3}, horizon=2)
    assert outcome(bench.out, 2) == outcome(whole.out, 2)


@pytest.mark.parametrize("options", [{}, {"model": plug("batch_norm")}, {"compress": True}])
def test_peerguard_ends_with_one_file_by_default(tmp_path, options):
    result = simulate(tmp_path, rule="peerguard", **options)
    assert len(set(files(tmp_path))) == 1 and result.summary["status"] == "complete"
