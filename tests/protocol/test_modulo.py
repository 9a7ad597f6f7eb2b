"""The modulo coder, against its definition in NumPy."""

import numpy as np
import pytest
import torch

from peerfl.protocol.modulo import SPANS, Modulo, pack, step_for, unpack
from peerfl.support.randomness import portable
from tests.support.rig import length

SIZE = 4096


@pytest.fixture
def noise_is_kept(monkeypatch):
    monkeypatch.setattr("peerfl.protocol.modulo.NOISE", np.inf)


def coder(bits, round=0, size=SIZE):
    return Modulo(bits, size, 7, round, torch.device("cpu"))


def encoded(modulo, values, step):
    message = torch.empty(modulo.nbytes(len(values)), dtype=torch.uint8)
    modulo.encode(torch.tensor(values, dtype=torch.float32), step, message)
    return message


def through(modulo, theirs, ours, step):
    message = encoded(modulo, theirs, step)
    offset, wrapped, noise = modulo.decode(message, torch.tensor(ours, dtype=torch.float32), step)
    assert not (noise and offset.any())
    return None if noise else offset.numpy(), int(wrapped)


def pair(deviation, size=SIZE, seed=0):
    rng = np.random.default_rng(seed)
    ours = rng.normal(size=size).astype(np.float32)
    return (ours + deviation * rng.normal(size=size)).astype(np.float32), ours


def reference(theirs, ours, step, bits):
    """The decoded offset, and the number of groups with a wrapped value."""
    draws = portable("modulo/7/0", SIZE, "u1")[: len(ours)].astype(int)
    signs, dither = 1 - 2 * (draws % 2), (draws // 2 - 63.5) / 128

    def transform(values, fft):
        return fft(values.view(complex).reshape(-1, 128), norm="ortho").ravel().view(float)

    sent, own = (transform(each * signs, np.fft.fft2) / step + dither for each in (theirs, ours))
    true = np.round(sent) - own
    nearest = (true + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
    wraps = np.round((true - nearest) / 2**bits).reshape(-1, 256).sum(axis=1)
    return transform(nearest * step, np.fft.ifft2) * signs, np.count_nonzero(wraps)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(("size", "claimed"), [(256, 1.0), (768, 1.0), (2048, 0.3)])
def test_the_coder_is_its_definition(bits, size, claimed, noise_is_kept):
    theirs, ours = pair(0.5, size)
    step = step_for(0.5 * claimed, 1.0, bits)
    offset, wrapped = through(coder(bits), theirs, ours, step)
    expected, groups = reference(theirs, ours, step, bits)
    assert np.allclose(offset, expected, atol=1e-5)
    assert wrapped == groups


@pytest.mark.parametrize("bits", range(2, 9))
def test_the_error_is_that_of_rounding_however_uneven_the_differences(bits):
    ours = pair(0)[1]
    spike = np.zeros(SIZE, np.float32)
    spike[5] = 0.01 * SIZE**0.5
    step = step_for(0.01, 1.0, bits)
    offset, wrapped = through(coder(bits), ours + spike, ours, step)
    assert np.std(offset - spike) == pytest.approx(step / 12**0.5, rel=0.05)
    assert wrapped == 0


def test_the_dither_keeps_differences_far_below_the_step():
    theirs, ours = pair(0.01, 256)
    offsets = [through(coder(2, round, 256), theirs, ours, 0.1)[0] for round in range(200)]
    assert length(offsets[0] - (theirs - ours)) > 2 * length(theirs - ours)
    assert length(np.mean(offsets, axis=0) - (theirs - ours)) < 0.25 * length(theirs - ours)


def test_a_distance_that_was_understated_shows_in_the_checks():
    theirs, ours = pair(0.1)
    true, low, false = (
        through(coder(2), theirs, ours, step_for(x, 1, 2)) for x in (0.1, 0.07, 0.03)
    )
    assert true[1] <= 5 and low[1] >= 12 and false[1] >= 14
    assert low[0] is not None and false[0] is None


def test_no_distance_gives_no_offset():
    theirs, ours = pair(1.0)
    assert not through(coder(2), theirs, ours, step_for(0.0, 1.0, 2))[0].any()


def test_a_distance_at_the_edge_of_float32_does_not_wrap():
    theirs, ours = pair(1e-7)
    offset, wrapped = through(coder(2), theirs, ours, step_for(1e-7, 1.0, 2))
    assert wrapped == 0
    assert np.abs(offset).max() < 2e-5


@pytest.mark.parametrize(("bits", "deviation"), [(2, 1e-4), (3, 1.0), (8, 1e4)])
@pytest.mark.parametrize("byte", [0, 85, 255, None])
def test_any_bytes_decode_to_within_half_the_span(bits, deviation, byte, noise_is_kept):
    modulo = coder(bits)
    noise = np.random.default_rng(bits).integers(256, size=modulo.nbytes(SIZE), dtype=np.uint8)
    message = torch.tensor(noise if byte is None else np.full_like(noise, byte))
    offset = modulo.decode(message, torch.tensor(pair(0)[1]), step_for(deviation, 1.0, bits)).offset
    assert length(offset) <= SPANS[bits] / 2 * deviation * SIZE**0.5


@pytest.mark.parametrize("bits", range(2, 9))
def test_packing_wastes_no_bit_and_loses_none(bits):
    values = torch.arange(512).mul(37).byte()
    packed = torch.empty(64 * bits, dtype=torch.uint8)
    pack(values.clone(), bits, packed)
    assert unpack(packed, bits).tolist() == [value % 2**bits for value in values.tolist()]
