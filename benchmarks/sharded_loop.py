"""One process of `sharding.py`: `python -m benchmarks.sharded_loop WIDTH [PEERS RANK]`."""

import os
import sys
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import peerfl

LAYERS, ROUNDS = 16, 2


def make_model(width: int) -> nn.Module:
    """No process holds it whole while it is made, which would hide every later peak."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for block in (*model, model):
            fully_shard(block, mesh=mesh)
    for parameter in model.to_empty(device="cpu").parameters():
        nn.init.constant_(parameter, 1 / width)
    return model


def main(width: str, peers: str | None = None, rank: str | None = None) -> None:
    model, inputs = make_model(int(width)), torch.ones(4, int(width))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def loss_of(model: nn.Module) -> Tensor:
        return model(inputs).square().mean()

    with ExitStack() as stack:
        options: dict[str, Any] = {"peers": peers, "rank": rank, "timeout": 300}
        options |= {"rounds": ROUNDS, "settle": 0}
        peer = stack.enter_context(peerfl.Peer(model, score=loss_of, **options)) if peers else None
        for _ in peer.rounds() if peer else range(ROUNDS):
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()
            if peer:
                assert peer.mix()["bytes_received"] > 4 * LAYERS * int(width) ** 2  # and tried


if __name__ == "__main__":
    main(*sys.argv[1:])
