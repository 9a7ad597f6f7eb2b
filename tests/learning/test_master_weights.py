"""Mixes that are too small for a half-precision model's own type."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import peerfl
from peerfl.learning.replica import Replica
from tests.test_peer import together

ALPHA, ROUNDS = 0.9995, 20
MIXING = {"rule": "balance", "gamma": 100, "kappa": 0, "init": "independent"}


def _drift(rank, options):
    """Each mix moves a weight by less than half a rounding step. Training takes whole ones."""
    model = nn.Linear(2, 1, bias=False).to(options.pop("dtype"))
    nn.init.constant_(model.weight, 1.25 + rank / 2)
    with peerfl.Peer(model, **options) as peer:
        for round in peer.rounds():
            model.weight.data[0, 1] += (-1) ** round / 16
            peer.mix()
    return model.weight.flatten().tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_mixes_add_up_under_peer(bench, dtype):
    options = MIXING | {"rounds": ROUNDS, "alpha": ALPHA}
    gap = (2 * ALPHA - 1) ** ROUNDS / 4
    rounded = [torch.tensor([w, w]).to(dtype).tolist() for w in (1.5 - gap, 1.5 + gap)]
    assert rounded[0][0] > 1.25
    assert together(bench, _drift, 2, dtype=dtype, **options) == rounded


def single():
    model = nn.Linear(64, 2)
    for each in model.parameters():
        each.data = each.data.bfloat16().float()
    return model


def half():
    return single().bfloat16()


def zeros(rank, nodes):
    """They give the weights no gradient, so only mixing moves them."""
    data = TensorDataset(torch.zeros(4, 64), torch.tensor([0, 1, 0, 1]))
    return data, data


def simulate(out, model, **options):
    mixing = MIXING | {"alpha": 0.999, "weight_decay": 0}
    return peerfl.simulate(model=model, dataset=zeros, nodes=2, out=out, **mixing, **options)


@pytest.mark.slow
def test_a_resumed_simulation_mixes_as_float32_does(tmp_path):
    reference = simulate(tmp_path / "single", single, rounds=8).state_dict(0)["weight"]
    simulate(tmp_path / "half", half, rounds=3)
    weight = simulate(tmp_path / "half", half, rounds=8, resume=True).state_dict(0)["weight"]
    assert weight.dtype == torch.bfloat16 and torch.equal(weight, reference.bfloat16())
    checkpoint = load_file(tmp_path / "half" / "node-0" / "checkpoint-8.safetensors")
    assert torch.equal(checkpoint["model/weight"], reference)


def test_a_checkpoint_without_master_weights_loads():
    replica, state = Replica(half()), half().state_dict()
    replica.vector.mul_(1.001)
    assert replica.load(state)
    assert torch.equal(
        replica.vector, torch.cat([each.flatten() for each in state.values()]).float()
    )


@pytest.mark.parametrize("value", [0, 1e-6, torch.inf])
def test_a_weight_that_the_script_sets_gets_no_stale_remainder(value):
    replica = Replica(model := half())
    replica.vector.fill_(1.001)
    replica.write()
    expected = model.weight.data.fill_(value).clone()
    replica.read()
    replica.write()
    assert torch.equal(model.weight, expected)
