"""Blocks, and how they are assigned and averaged, against a padded matrix in NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from peerfl.defense.blocks import CHUNK, BlockRange, Layout, assign_blocks
from peerfl.defense.update import Sparse, add_mean
from tests.support.rig import quick

WEIGHTS = st.dictionaries(st.integers(0, 400), st.floats(1e-6, 100), min_size=1, max_size=30)


def matrix(vector, layout):
    padded = np.pad(vector, (0, layout.blocks * layout.block_size - len(vector)))
    return padded.reshape(256, layout.blocks, layout.width)


@pytest.mark.parametrize("size", [1, 255, 256, 257, 1000, 25_450, 2**20, 2**20 + 77])
def test_taking_and_adding_are_indexing_a_padded_matrix(size):
    layout = Layout(size, seed=1, round=2)
    vector = np.arange(1, size + 1, dtype=np.float32)
    chunks = layout.chunks(BlockRange(layout.blocks - 1, layout.blocks // 2 + 1))
    taken = list(layout.take(torch.tensor(vector), chunks))
    expected = np.zeros_like(matrix(vector, layout))
    for chunk, values in zip(chunks, taken, strict=True):
        expected[:, chunk.numpy()] = part = matrix(vector, layout)[:, chunk.numpy()]
        assert np.array_equal(values, part.ravel())
        assert len(values) <= CHUNK
    total = torch.ones(size)
    layout.add(total, zip(chunks, taken, strict=True))
    assert np.array_equal(total, 1 + expected.ravel()[:size])


@quick
@given(WEIGHTS, st.sampled_from([0.25, 1, 2, 2.5, 100]), st.integers(1, 200))
def test_a_deal_spends_the_budget_evenly_over_the_strips(weights, budget, blocks):
    layout = Layout(256 * blocks)
    ranges = assign_blocks(weights, budget, blocks, np.random.default_rng(blocks))
    dealt = [torch.cat(layout.chunks(span)).tolist() for span in ranges.values()]
    assert all(len(set(each)) == len(each) for each in dealt)
    suppliers = np.bincount([block for each in dealt for block in each], minlength=blocks)
    assert np.abs(suppliers - min(budget, len(weights))).max() < 1
    assert abs(suppliers.sum() - min(budget, len(weights)) * blocks) < 1


def test_each_strip_goes_to_each_neighbour_in_proportion_to_its_weight():
    counts = np.zeros((3, 5))
    for round in range(600):
        layout = Layout(5 * 256, round=round)
        for rank, span in assign_blocks(
            {0: 1, 1: 2, 2: 7}, 1, 5, np.random.default_rng(round)
        ).items():
            counts[rank, layout.chunks(span)[0].numpy()] += 1
    assert np.abs(counts / 600 - [[0.1], [0.2], [0.7]]).max() < 0.06


def test_what_one_neighbour_cannot_supply_goes_to_the_others():
    ranges = assign_blocks({0: 100, 1: 3, 2: 1}, 2, 100, np.random.default_rng(0))
    assert [span.length for span in ranges.values()] == [100, 75, 25]


@pytest.mark.parametrize(("least", "expected"), [(0, [1, 7, 9, 0]), (2, [0.5, 7, 9, 0])])
def test_each_column_gets_the_weighted_mean_of_its_suppliers(least, expected):
    layout, vector = Layout(1024), torch.zeros(1024)
    first = Sparse(vector, layout, [(torch.tensor([0, 1]), torch.full((512,), 1.0))])
    second = Sparse(vector, layout, [(torch.tensor([1, 2]), torch.full((512,), 9.0))])
    add_mean(vector, [(first, 1), (second, 3)], 0.5, least)
    assert (2 * vector).view(256, 4).tolist() == [expected] * 256
