"""`--processes` and `--shard`, on real processes."""

import pytest
import torch
from safetensors.torch import load_file

import peerfl
from tests.support.chats import chat_model, pairs, write_jsonl
from tests.support.harness import ROOT, TORCHRUN, flags, free_port, preload, summary
from tests.support.rig import plug
from tests.support.sites import Members
from tests.support.tables import command

preload("torch.distributed.fsdp", "torch.distributed.tensor")
CODE = "tests.support.parallel"
JOB = {"model": f"{CODE}:Net", "dataset": plug("blobs"), "rule": "peerguard"}
JOB |= {"rounds": 2, "horizon": 3, "settle": 1, "threads": 1, "batch_size": 7}
SHARDED, REPLICATED = {"processes": 2, "shard": True}, {"processes": 2}


def model_of(out, rank):
    return load_file(out / f"node-{rank}/model.safetensors")


def assert_as_simulated(bench, nodes, tolerance=1e-5, **options):
    plain = peerfl.simulate(**options, nodes=nodes, out=bench.folder / "plain", compare_alone=False)
    for rank in range(nodes):
        theirs = plain.state_dict(rank)
        torch.testing.assert_close(model_of(bench.out, rank), theirs, atol=tolerance, rtol=0)
        for ours, record in zip(bench.records(rank), plain.records(rank), strict=True):
            # Two settled models differ by rounding alone, which then decides the verdict.
            assert ours["mixed"] == record["mixed"] or record["round"] >= options["rounds"]
            assert ours["loss"] == pytest.approx(record["loss"], abs=10 * tolerance)
    assert nodes == 1 or plain.records(0)[0]["mixed"]


def test_mixed_sites_match_plain_nodes_and_resume_with_other_processes(bench):
    job = JOB | {"optimizer": "adamw", "lr": 0.01, "keep_optimizer": True, "clip_grad": 0.5}
    job |= {"gradient_accumulation": 3, "logit_adjustment": True, "schedule": "cosine"}
    bench.plan(3, **job)
    for rank, kind in enumerate([SHARDED, REPLICATED, {}]):
        bench.start(rank, **kind)
    assert bench.finish() == {0: 0, 1: 0, 2: 0}, bench.log(0)
    for rank, kind in enumerate([{"processes": 1}, SHARDED | {"processes": 3}, REPLICATED]):
        bench.start(rank, resume=True, rounds=3, **kind)
    assert bench.finish() == {0: 0, 1: 0, 2: 0}, bench.log(1)
    assert "unused" not in bench.log(1)
    assert_as_simulated(bench, 3, **job | {"rounds": 3})


@pytest.mark.parametrize(
    "options", [{}, {"lora": 2, "precision": "bf16", "gradient_checkpointing": True}]
)
def test_a_sharded_chat_model_trains_and_judges_as_a_plain_one(bench, tmp_path, options):
    model = chat_model(tmp_path / "m", num_hidden_layers=2, tie_word_embeddings=True)
    job = JOB | {"model": model, "dataset": write_jsonl(tmp_path / "t.jsonl", pairs(80))}
    job |= {"optimizer": "sgd", "lr": 0.05, "batch_size": 16} | options
    bench.plan(2, **job)
    bench.start(0, **SHARDED)
    bench.start(1, **REPLICATED)
    assert bench.finish() == {0: 0, 1: 0}, bench.log(0) + bench.log(1)
    assert_as_simulated(bench, 2, 2e-3 if options else 1e-5, **job)


def test_a_summed_loss_and_layers_that_work_in_place(bench):
    job = JOB | {"model": f"{CODE}:in_place", "loss": f"{CODE}:summed", "lr": 0.003}
    bench.plan(1, **job)
    bench.start(**SHARDED)
    assert bench.finish() == {0: 0}, bench.log(0)
    assert_as_simulated(bench, 1, **job)


def test_processes_that_run_different_layers_are_refused(bench):
    bench.plan(1, **JOB | {"model": f"{CODE}:Skipping"})
    bench.start(**SHARDED)
    assert bench.finish()[0] and "the model skips layers" in bench.log(0)


def test_run_starts_them(bench):
    job = JOB | {"attack": "ascent", "byzantine": 0.5, "attack_scale": 0.01}
    arguments = flags(**job | SHARDED, nodes=2, out=bench.out)
    bench.peerfl("run", *arguments, environment={"PYTHONPATH": str(ROOT)})
    plain = peerfl.simulate(**job, nodes=2, out=bench.folder / "plain")
    for rank in range(2):
        torch.testing.assert_close(model_of(bench.out, rank), plain.state_dict(rank))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("kill", "died or froze"), ("freeze", "died or froze"), ("never", "kept the others waiting")],
)
def test_a_site_that_loses_a_process_ends_whole_and_comes_back(bench, fault, cause):
    members, job = Members(bench), JOB | {"timeout": 3, "rule": "sketchguard", "batch_size": 22}
    members.plan(2, **job)
    members.start(0, environment={"SECOND": fault}, max_wait=3, restarts=1, **SHARDED)
    members.start(1)
    assert bench.finish() == {0: 0, 1: 0}, bench.log(0)
    assert cause in bench.log(0) and "restarting from its last checkpoint" in bench.log(0)
    assert "Traceback" not in bench.log(0) + bench.log(1)
    assert summary(bench.out)["status"] == "complete" and len(bench.records(0)) == 3
    assert not bench.survivors()


def test_a_torchrun_can_be_one_site_that_restarts(bench):
    job = JOB | {"batch_size": 22}
    bench.plan(1, **job)
    options = bench.options | SHARDED | {"rank": 0, "restarts": 1}
    torchrun = [*TORCHRUN, "--nproc_per_node=2", f"--master-port={free_port()}", "-m", "--"]
    environment = {"SECOND": "kill", "PYTHONPATH": str(ROOT)}
    said = bench.run([*torchrun, "peerfl", "node", *flags(**options)], environment)
    assert "restarting from its last checkpoint" in said
    assert_as_simulated(bench, 1, **job)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "--processes=2", "--epsilon=1"], "--epsilon runs in one process"),
        (["run", "--processes=2", "--anti-backdoor"], "--anti-backdoor runs in one process"),
        (["run", "--shard"], "give 2 or more"),
        (["simulate", "--processes=2"], "a simulation is one process"),
    ],
)
def test_what_cannot_work_is_refused(arguments, cause, tmp_path):
    assert cause in command(*arguments, "--out", tmp_path / "run", status=2)
