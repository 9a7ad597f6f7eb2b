"""Frozen weights may be stored in one byte each."""

import pytest
import torch
from torch import nn

import peerfl
from tests.network.test_fingerprint import difference


class Stored(nn.Module):
    def __init__(self, noise=0.0, trains=False):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        weight, other = torch.randn(2, 784, 16, generator=generator) / 28
        self.weight = nn.Parameter((weight + noise * other).to(torch.float8_e4m3fn), trains)
        self.register_buffer("scale", torch.ones(16).to(torch.float8_e4m3fn))
        self.head = nn.Linear(16, 10)
        nn.init.zeros_(self.head.weight), nn.init.zeros_(self.head.bias)

    def forward(self, images):
        return self.head(images.flatten(1) @ self.weight.float() * self.scale.float())


@pytest.mark.slow
def test_a_head_trains_on_frozen_float8_weights(tmp_path):
    options = {"model": Stored, "dataset": "demo", "nodes": 2, "max_samples": 256}
    peerfl.simulate(**options, rounds=1, out=tmp_path)
    result = peerfl.simulate(**options, rounds=2, out=tmp_path, resume=True)
    first, second = (record["loss"] for record in result.records(0))
    assert second < first
    assert result.state_dict(0)["weight"].float().equal(Stored().weight.float())


def test_float8_weights_cannot_be_trained(tmp_path):
    with pytest.raises(peerfl.InputError, match=r"weight is float8.*freeze"):
        peerfl.simulate(model=lambda: Stored(trains=True), dataset="demo", out=tmp_path)


def test_the_handshake_tells_float8_weights_apart():
    assert difference(Stored(), Stored()) is None
    assert "frozen weights" in difference(Stored(), Stored(noise=0.05))
