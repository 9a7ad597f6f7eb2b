"""What a node on a GPU computes must suit a neighbour that has none."""

import pytest
import torch

import peerfl
from peerfl.defense import vectors
from peerfl.network.buffers import LARGE_BYTES, Buffers, on_host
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


@gpu()
def test_noise_decodes_to_no_offset():
    coder = Modulo(2, SIZE, 0, 0, torch.device("cuda"))
    message = torch.randint(256, (coder.nbytes(SIZE),), dtype=torch.uint8).cuda()
    decoded = coder.decode(message, torch.randn(SIZE).cuda(), 0.01)
    assert decoded.is_noise and not decoded.offset.any()


@gpu()
def test_distances_are_the_same():
    a, b = torch.randn(2, 2 * vectors.CHUNK + 5)
    assert vectors.distance(a.cuda(), b.cuda()) == pytest.approx(vectors.distance(a, b), rel=1e-4)
    for factor, chosen in [(1.3, a), (1.5, b)]:  # they are √2 norms apart
        assert vectors.if_near(a.cuda(), b.cuda(), factor).cpu().equal(chosen)


@gpu()
def test_only_what_comes_from_a_gpu_or_goes_to_one_is_pinned():
    message = torch.randn(5).half()
    staged = on_host(message.cuda())
    assert staged.is_pinned() and staged.equal(message) and on_host(message) is message
    for pinned in (False, True):
        assert Buffers().lend("model", 8, 1, pinned)[0].is_pinned() == pinned
    assert not Buffers().lend("model", LARGE_BYTES + 1, 1, True)[0].is_pinned()
