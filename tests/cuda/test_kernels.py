"""What a node on a GPU computes must suit a neighbour that has none."""

import pytest
import torch

import peerfl
from peerfl.protocol.modulo import Modulo, step_for
from tests.cuda.device import gpu

pytestmark = pytest.mark.slow
SIZE = 1 << 17


@pytest.mark.parametrize("dim", [500, 70_001, 5_000_003])
@gpu()
def test_the_sketch_is_the_same(dim):
    sketch, vector = peerfl.CountSketch(dim), torch.randn(dim)
    assert sketch(vector.cuda()).is_cuda
    torch.testing.assert_close(sketch(vector.cuda()).cpu(), sketch(vector), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(("sender", "receiver"), [("cuda", "cpu"), ("cpu", "cuda")])
@gpu()
def test_one_device_decodes_what_the_other_encoded(bits, sender, receiver):
    ours, noise = torch.randn(2, SIZE, generator=torch.Generator().manual_seed(0))
    offset, step = 0.01 * noise, step_for(0.015, 1.0, bits)
    coders = {name: Modulo(bits, SIZE, 0, 0, torch.device(name)) for name in (sender, receiver)}
    message = torch.empty(coders[sender].nbytes(SIZE), dtype=torch.uint8, device=sender)
    coders[sender].encode((ours + offset).to(sender), step, message)
    decoded = coders[receiver].decode(message.to(receiver), ours.to(receiver), step)
    assert decoded.wrapped == 0
    assert float((decoded.offset.cpu() - offset).std()) == pytest.approx(step / 12**0.5, rel=0.02)
