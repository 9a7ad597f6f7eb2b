"""Sites of several GPUs, over NCCL. The stand-in has no collectives, so it runs none of these."""

import pytest
import torch

from tests.cuda.device import needs_gpus
from tests.parallel.test_flags import JOB, REPLICATED, SHARDED, assert_as_simulated
from tests.parallel.test_scripts import assert_as_plain, own_loop, sites
from tests.support.chats import chat_model, pairs, write_jsonl

pytestmark = needs_gpus(2)


@needs_gpus(6)  # each site expects the others on its host to be as large
def test_mixed_sites_match_plain_nodes_and_resume_with_other_processes(bench):
    job = JOB | {"gradient_accumulation": 3, "clip_grad": 0.5, "keep_optimizer": True}
    bench.plan(3, **job, device="cuda")
    for rank, kind in enumerate([SHARDED, REPLICATED, {}]):
        bench.start(rank, **kind)
    assert bench.finish() == {0: 0, 1: 0, 2: 0}, bench.log(0) + bench.log(1)
    for rank, kind in enumerate([{"processes": 1}, SHARDED, REPLICATED]):
        bench.start(rank, resume=True, rounds=3, **kind)
    assert bench.finish() == {0: 0, 1: 0, 2: 0}, bench.log(1) + bench.log(2)
    assert_as_simulated(bench, 3, 1e-3, **job | {"rounds": 3})


@needs_gpus(4)
def test_a_sharded_chat_model_trains_and_judges_as_a_plain_one(bench, tmp_path):
    model = chat_model(tmp_path / "m", num_hidden_layers=2, tie_word_embeddings=True)
    job = JOB | {"model": model, "dataset": write_jsonl(tmp_path / "t.jsonl", pairs(80))}
    job |= {"optimizer": "sgd", "lr": 0.05, "batch_size": 16}
    job |= {"lora": 2, "precision": "bf16", "gradient_checkpointing": True}
    bench.plan(2, **job, device="cuda")
    bench.start(0, **SHARDED)
    bench.start(1, **REPLICATED)
    assert bench.finish() == {0: 0, 1: 0}, bench.log(0) + bench.log(1)
    assert_as_simulated(bench, 2, 1e-2, **job)


@pytest.mark.parametrize("kind", [SHARDED, REPLICATED], ids=["sharded", "replicated"])
def test_a_site_that_loses_a_process_ends_whole_and_comes_back(bench, kind):
    job = JOB | {"batch_size": 22}
    bench.plan(1, **job, device="cuda")
    bench.start(0, environment={"SECOND": "kill"}, restarts=1, **kind)
    assert bench.finish() == {0: 0}, bench.log(0)
    assert "restarting from its last checkpoint" in bench.log(0) and not bench.survivors()
    assert_as_simulated(bench, 1, 1e-3, **job)


def _train_on_gpus(rank, index, size, options):
    torch.cuda.set_device(index)
    return own_loop(rank, index, size, options, "cuda")


def test_a_sharded_a_replicated_and_a_plain_script_match_three_plain_ones(bench):
    assert_as_plain(bench, sites(bench, _train_on_gpus, [2, 2, 1], collectives="nccl"))
