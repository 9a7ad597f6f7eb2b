"""A round waits for the GPU equally often, however large the model."""

from functools import partial

import pytest
import torch
from torch import nn

from peerfl.defense.blocks import shared_layout
from peerfl.defense.sketch import shared_sketch
from peerfl.node.node import Node
from tests.cuda.device import gpu
from tests.cuda.waits import Waits
from tests.support.rig import simulate

pytestmark = pytest.mark.slow
CHUNK = 1 << 14
# Fewer bits would wrap, since all that these models learn lies in one chunk.
CODECS = {"whole": {}, "bits": {"wire_bits": 8}, "shares": {"compress": True, "wire_bits": 8}}


@pytest.fixture
def small_chunks(monkeypatch):
    """So that a small model has many chunks, and many passes of the sketch."""
    for module in ("vectors", "trials", "blocks"):
        monkeypatch.setattr(f"peerfl.defense.{module}.CHUNK", CHUNK)
    monkeypatch.setattr("peerfl.defense.sketch.WIDTH", 4)
    monkeypatch.setattr("peerfl.defense.sketch.STREAMS", 1)
    yield
    shared_layout.cache_clear()
    shared_sketch.cache_clear()


def padded(chunks):
    """It learns alike at any size, so that the rules take the same branches."""
    model = nn.Linear(16, 4)
    model.padding = nn.ModuleList(nn.BatchNorm1d(2) for _ in range(chunks))
    for layer in model.padding:
        layer.unused = nn.Parameter(torch.full((CHUNK,), 0.01))
        layer.bias.requires_grad_(False)
        layer.register_buffer("constant", torch.ones(2))
    return model


def waits_in_a_round(out, chunks, **options):
    """Of two nodes together, in their second round."""
    waits, before, begin = Waits(), {}, Node.begin_round

    def begin_round(node):
        before.setdefault(node.round, waits.counts.copy())
        return begin(node)

    options |= {"nodes": 2, "rounds": 3, "settle": 0, "batch_size": 33, "checkpoint_every": 0}
    with pytest.MonkeyPatch.context() as patch, gpu(), waits:
        patch.setattr(Node, "begin_round", begin_round)
        run = simulate(out, device="cuda", model=partial(padded, chunks), **options)
    assert [run.records(rank)[1]["mixed"] for rank in range(2)] == [[1], [0]]
    return before[2] - before[1]


@pytest.mark.parametrize("rule", ["sketchguard", "peerguard"])
@pytest.mark.parametrize("codec", CODECS)
def test_a_larger_model_waits_no_more_often(tmp_path, small_chunks, rule, codec):
    small, large = (
        waits_in_a_round(tmp_path / str(n), n, rule=rule, **CODECS[codec]) for n in (2, 8)
    )
    assert large == small


def test_waits_are_seen():
    with gpu():
        cuda, cpu = torch.ones(3, device="cuda"), torch.ones(3)
        with Waits() as waits:
            float(cuda[0]), cuda.tolist(), cuda[cuda > 0], cuda.nonzero(), cuda[cpu.long()]
            cuda.cpu(), cpu.to(cuda), cuda.copy_(cpu), cuda.new_tensor([1.0])
            assert waits.counts.total() == 9
            float(cpu[0]), cuda.double().sum(), cuda[cuda.long()], cuda.to("cuda")
            assert waits.counts.total() == 9
