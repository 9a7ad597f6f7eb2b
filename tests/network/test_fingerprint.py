"""Weights that differ by rounding are the same model, and any others are not."""

import math

import pytest
import torch
from torch import nn

from peerfl import Config
from peerfl.build import make_parameters
from peerfl.learning.replica import Replica
from peerfl.network.parameters import FINGERPRINT, FINGERPRINT_SIZE, alike
from peerfl.protocol.handshake import fingerprint
from peerfl.topology import Topology
from tests.support.harness import PEERFL, flags, weights


def model(seed=0):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(600, 600), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1))
    module[0].requires_grad_(False)
    return module


def difference(ours, theirs, **options):
    config = Config(**options)
    a, b = (make_parameters(config, Replica(m), Topology.of(config)) for m in (ours, theirs))
    return a.difference(b.digests())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_last_bit_of_every_weight_may_differ(dtype):
    other = model()
    for tensor in other.parameters():
        tensor.data = tensor.data.nextafter(torch.randn_like(tensor))
    assert difference(model().to(dtype), other.to(dtype)) is None


def swap(module):
    module[1], module[2] = module[2], module[1]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda module: module[3].reset_parameters(), "initial weights"),
        (lambda module: module[3].bias.data.add_(1e-3), "initial weights"),
        (lambda module: module[1].weight.data.mul_(1.001), "initial weights"),
        (swap, "initial weights"),
        (lambda module: module[0].weight.data[599, 599].add_(0.01), "frozen weights"),
    ],
)
def test_any_real_difference_is_named(change, named):
    other = model()
    change(other)
    assert difference(model(), other).startswith(f"it differs in {named};")
    independent = difference(model(), other, init="independent")
    assert independent == (difference(model(), other) if named == "frozen weights" else None)


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e308])
def test_a_fingerprint_of_nonsense_matches_nothing(value):
    assert not alike(
        fingerprint(model().parameters()), FINGERPRINT.pack(*[value] * FINGERPRINT_SIZE)
    )


def test_hosts_with_different_instruction_sets_train_together(bench):
    bench.plan(2, rounds=1, dataset="demo", model="mlp", rule="sketchguard", max_samples=32)
    command = [*PEERFL, "node", *flags(**bench.options, rank=1, timeout=300)]
    bench.start(0, timeout=300, lr=1e-30, alpha=1)
    bench.run([*command, "--lr=1e-30", "--alpha=1"], {"ATEN_CPU_CAPABILITY": "default"})
    assert bench.finish() == {0: 0}
    assert [bench.records(rank)[0]["mixed"] for rank in (0, 1)] == [[1], [0]]
    if weights(bench.out, 0) == weights(bench.out, 1):  # nothing moved them from their start
        pytest.skip("this CPU's kernels give the same bits as the plain ones")
