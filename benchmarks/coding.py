"""Encoding and decoding a model's worth of shares, against reading the vector once."""

import torch
from torch import nn

from benchmarks.results import Result, Row, Setup
from benchmarks.timing import median_seconds
from peerfl.config import Config
from peerfl.defense.blocks import assign_blocks
from peerfl.learning.replica import Replica
from peerfl.protocol.modulo import step_for
from peerfl.protocol.sliced import Sliced
from peerfl.support.randomness import generator

NEIGHBOURS = 3
DEVIATION = 0.01


def measure(setup: Setup) -> Result:
    torch.set_num_threads(1)
    dim, turns = setup.pick((60_271_678, 5), (848_382, 1))
    replica = Replica(nn.ParameterList([torch.randn(dim, device=setup.device)]), own_storage=True)
    theirs = torch.randn_like(replica.vector).mul_(DEVIATION).add_(replica.vector)
    codec = Sliced(Config(compress=True), 0, replica)
    sizes = dict.fromkeys(range(NEIGHBOURS), 1.0)
    ranges = assign_blocks(sizes, 1, codec.layout.blocks, generator(0, "shares"))
    requests = [(*each, step_for(DEVIATION, 1.0, 2)) for each in ranges.values()]

    def encode() -> list[torch.Tensor]:
        return [codec.encode(request, theirs, replica.buffers) for request in requests]

    def decode() -> None:
        for request, message in zip(requests, messages, strict=True):
            assert codec.decode(request, message).complete

    messages = encode()
    seconds = median_seconds(
        {"encode": encode, "decode": decode, "read": replica.vector.sum}, turns, warm_up=False
    )
    measured = "; ".join(
        f"{name} {seconds[name] * 1e3:.0f} ms, {seconds[name] / seconds['read']:.0f} reads"
        for name in ("encode", "decode")
    )
    row = Row(f"modulo coding at 2 bits, d = {dim / 1e6:.1f}M in {NEIGHBOURS} shares", measured)
    return Result([row], {"seconds": seconds})
