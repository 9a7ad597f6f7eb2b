"""A `Peer` and a Trainer whose model is under DDP or FSDP2, on real processes."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import peerfl
from tests.support.harness import FORKS, both_have_ended, free_port, preload, summary
from tests.support.parallel import Net
from tests.support.user_code import blobs
from tests.test_hf import Classifier
from tests.test_peer import _report

preload("torch.distributed.fsdp", "torch.distributed.tensor", "transformers.trainer")


def _in_site(place, options):
    loop, (index, size, port) = options.pop("loop"), options.pop("seat")
    backend = options.pop("collectives", "gloo")
    if size > 1:
        ranks = dict.fromkeys(("RANK", "LOCAL_RANK"), index) | {"WORLD_SIZE": size}
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        os.environ.update({name: str(value) for name, value in (ranks | address).items()})
        dist.init_process_group(backend)
    return loop(place[0], index, size, options)


def start_sites(bench, loop, sizes, **options):
    bench.plan(len(sizes))
    results, ports = bench.queue(), [free_port() for _ in sizes]
    places = [(rank, index) for rank, size in enumerate(sizes) for index in range(size)]
    for rank, index in places:
        own = {"peers": bench.options["peers"], "rank": rank, "loop": loop}
        own |= {"seat": (index, sizes[rank], ports[rank])} | options
        process = FORKS.Process(target=_report, args=(results, _in_site, (rank, index), own))
        bench.nodes[rank, index] = process
        process.start()
    return results


def sites(bench, loop, sizes, **options):
    """For each site, what each of its processes returned or raised."""
    results = start_sites(bench, loop, sizes, **options)
    found = dict(results.get(timeout=120) for _ in range(sum(sizes)))
    assert set(bench.finish().values()) == {0}
    return [[found[rank, index] for index in range(size)] for rank, size in enumerate(sizes)]


def _wrapped(model, rank, size, device="cpu"):
    model.to(device)
    if size > 1 and rank == 0:
        for block in (model.blocks[1], model):
            fully_shard(block, mesh=init_device_mesh(device, (size,)))
    elif size > 1:
        return DistributedDataParallel(model, find_unused_parameters=True)
    return model


def _flat(model):
    model.reshard() if hasattr(model, "reshard") else None
    whole = (getattr(each, "full_tensor", each.detach)() for each in model.parameters())
    return torch.cat([each.flatten() for each in whole]).tolist()


def own_loop(rank, index, size, options, device="cpu"):
    torch.manual_seed(0)
    model = _wrapped(Net(), rank, size, device)
    train, test = ([t[index:36:size].to(device) for t in each.tensors] for each in blobs(rank, 3))
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9), []

    def score(model):
        return cross_entropy(model(test[0]), test[1], reduction="none")

    with peerfl.Peer(model, rounds=2, settle=1, score=score, **options) as peer:
        for round in peer.rounds():
            for _ in range(3):
                optimizer.zero_grad()
                cross_entropy(model(train[0]), train[1]).backward()
                optimizer.step()
            record = peer.mix()
            trust = [each["trust"] for each in record["neighbours"].values()]
            history.append((peer.rank, peer.nodes, round, record["mixed"], trust, _flat(model)))
    return history


def test_a_sharded_a_replicated_and_a_plain_site_match_three_plain_ones(bench):
    found = sites(bench, own_loop, [3, 2, 1], out=bench.out)
    assert summary(bench.out)["status"] == "complete"
    assert_as_plain(bench, found)


def assert_as_plain(bench, found):
    for rank, (processes, (plain,)) in enumerate(
        zip(found, sites(bench, own_loop, [1] * 3), strict=True)
    ):
        assert all(each == processes[0] for each in processes)
        assert plain[0][:4] == (rank, 3, 0, [j for j in range(3) if j != rank])
        torch.testing.assert_close(processes[0], plain, atol=1e-4, rtol=1e-3)


def _thaw(rank, index, size, options):
    model = Net()
    model.last.requires_grad_(False)
    with peerfl.Peer(_wrapped(model, 0, size), rounds=1, personal="last.*", **options) as peer:
        model.last.requires_grad_(True).bias.detach().fill_(7)
        peer.mix()


def test_a_personal_tensor_that_trains_late_is_kept(bench):
    assert sites(bench, _thaw, [2], out=bench.out) == [[None, None]]
    assert load_file(bench.out / "node-0/model.safetensors")["last.bias"].tolist() == [7] * 4


def _hang(rank, index, size, options):
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=dist.new_group())
    with peerfl.Peer(model, rounds=1, **options):
        time.sleep(600) if index else model(torch.ones(2)).sum().backward()


def test_a_process_that_hangs_ends_its_site_whichever_group_ddp_uses(bench):
    start_sites(bench, _hang, [2], max_wait=1, out=bench.out)
    assert set(bench.finish().values()) == {1}
    assert "kept the others waiting" in (bench.out / "node-0/error.json").read_text()


def _refused(rank, index, size, options):
    peerfl.Peer(_wrapped(Net(), rank, size), **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rank": None}, "they are one site"),
        ({"anti_backdoor": True}, "anti_backdoor=True runs in one process"),
    ],
)
def test_every_process_hears_of_a_mistake(bench, options, cause):
    for error in sites(bench, _refused, [2], **options)[0]:
        assert isinstance(error, peerfl.InputError) and cause in str(error)


def _trainer(rank, index, size, options):
    from transformers import Trainer, TrainingArguments

    from peerfl.hf import PeerCallback

    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(rank))
    data, folder = [{"x": row, "labels": int(row[0] > 0)} for row in x], options.pop("folder")
    steps = {"max_steps": 9, "save_steps": 3, "per_device_train_batch_size": 16 // size}
    results = []
    for checkpoint in (None, f"{folder}/{rank}/checkpoint-3"):
        torch.manual_seed(0)
        model, callback = Classifier(4, 2), PeerCallback(steps_per_round=3, settle=1, **options)
        arguments = TrainingArguments(f"{folder}/{rank}", learning_rate=0.1, use_cpu=True, **steps)
        Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train(checkpoint)
        results.append(([record["mixed"] for record in callback.records], _flat(model)))
        if index == 0:  # which has the site's links
            both_have_ended(folder, rank)
    return results


def test_a_distributed_trainer_is_one_site_and_resumes(bench):
    (first, second), _ = sites(bench, _trainer, [2, 1], folder=bench.folder / "site")
    (plain,), _ = sites(bench, _trainer, [1, 1], folder=bench.folder / "plain")
    assert first == second and [mixed for mixed, _ in first] == [[[1]] * 3, [[1]] * 2]
    torch.testing.assert_close([weights for _, weights in first], [plain[0][1]] * 2)
