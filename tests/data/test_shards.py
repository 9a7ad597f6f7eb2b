"""Partitions, batches and triggers."""

import gzip

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from peerfl.config.datasets import DATASETS
from peerfl.data import partitions
from peerfl.data.shards import load_shards
from peerfl.data.sources import DEMO_FOLDER
from peerfl.data.triggers import make_trigger
from peerfl.errors import InputError
from tests.support.leaf_files import write_femnist

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PEERFL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def load(dataset="demo", data_dir=None, nodes=3, **options):
    defaults = {"partition": None, "ranks": range(nodes), "seed": 0, "max_samples": None}
    return load_shards(dataset, data_dir, nodes=nodes, **defaults | options)


def everything(samples):
    return samples.batch(np.arange(len(samples)))


def labels(samples):
    return everything(samples)[1].tolist()


def test_the_demo_is_balanced_small_and_needs_no_cache(cache):
    [(train, test)] = load(nodes=1)
    assert np.bincount(labels(train)).tolist() == [800] * 10
    assert np.bincount(labels(test)).tolist() == [100] * 10
    assert sum(path.stat().st_size for path in DEMO_FOLDER.iterdir()) < 5e6
    assert "Zalando" in (DEMO_FOLDER / "LICENSE").read_text()
    assert not cache.exists()


def test_a_batch_is_the_standardised_file():
    raw = gzip.decompress((DEMO_FOLDER / "test-images-idx3-ubyte.gz").read_bytes())
    pixels = np.frombuffer(raw, np.uint8, offset=16).reshape(-1, 1, 28, 28)
    test = load()[0][1]
    inputs, targets = test.batch(np.array([7, 0, 7]))
    assert (inputs.dtype, targets.dtype) == (torch.float32, torch.int64)
    np.testing.assert_allclose(inputs, (pixels[[7, 0, 7]] / 255 - 0.286) / 0.353, atol=1e-5)
    inputs, _ = everything(test)
    assert abs(inputs.mean()) < 0.05 and abs(inputs.std() - 1) < 0.05


def test_changing_a_batch_leaves_the_data_alone():
    train = load()[0][0]
    for tensor in train.batch(np.arange(4)):
        tensor.fill_(99)
    assert all((tensor != 99).all() for tensor in train.batch(np.arange(4)))


@pytest.mark.parametrize("partition", ["natural", "iid", "dirichlet:0.5"])
def test_a_shard_depends_on_the_seed_and_not_on_the_ranks_asked_for(tmp_path, partition):
    root = write_femnist(tmp_path / "femnist", range(20), range(20))
    options = {"partition": partition, "max_samples": 9}
    together = load("femnist", root, **options)
    [alone] = load("femnist", root, ranks=[2], **options)
    for ours, theirs in zip(alone, together[2], strict=True):
        assert all(map(torch.equal, everything(ours), everything(theirs)))
    assert labels(load("femnist", root, seed=1, **options)[2][0]) != labels(alone[0])


@seeded
@given(st.integers(1, 40), st.integers(0, 60), st.sampled_from([None, 1e-6, 0.1, 1e3]))
def test_each_sample_goes_to_one_node_and_no_node_is_empty(nodes, spare, beta):
    rng = np.random.default_rng(spare)
    targets = rng.integers(0, 3, nodes + spare)
    if beta is None:
        shards = partitions.iid(len(targets), nodes, rng)
        assert np.ptp([len(shard) for shard in shards]) <= 1
    else:
        shards = partitions.dirichlet(targets, beta, nodes, rng)
    assert len(shards) == nodes and all(map(len, shards))
    assert sorted(np.concatenate(shards)) == list(range(len(targets)))


@pytest.mark.parametrize("beta", [0.1, 1, 10])
def test_class_shares_have_the_variance_of_a_dirichlet(beta):
    classes, each, nodes = 200, 1000, 10
    targets = np.repeat(np.arange(classes), each)
    shards = partitions.dirichlet(targets, beta, nodes, np.random.default_rng(0))
    shares = np.array([np.bincount(targets[shard], minlength=classes) for shard in shards]) / each
    assert shares.var() == pytest.approx((nodes - 1) / nodes**2 / (nodes * beta + 1), rel=0.2)


user_lists = st.lists(st.integers(0, 15), min_size=1, max_size=40).map(np.array)


@seeded
@given(user_lists, user_lists, st.data())
def test_users_are_dealt_whole_and_every_node_can_test(train, test, data):
    nodes = data.draw(st.integers(1, len(set(train))))
    trains, tests = partitions.natural(train, test, nodes, np.random.default_rng(0))
    assert len(trains) == len(tests) == nodes and all(map(len, trains + tests))
    assert sorted(np.concatenate(trains)) == list(range(len(train)))
    assert sum(len(set(train[rows])) for rows in trains) == len(set(train))
    assert set(np.concatenate(tests)) == set(range(len(test)))
    for train_rows, test_rows in zip(trains, tests, strict=True):
        assert set(train[train_rows]) & set(test) <= set(test[test_rows])
    if len(set(test)) >= nodes:
        assert sum(map(len, tests)) == len(test)


def test_a_split_by_sample_tests_each_node_on_its_own_writers(tmp_path):
    for train, test in load("femnist", write_femnist(tmp_path / "femnist")):
        assert (len(train), len(test)) == (10, 4)
        assert set(labels(train)) == set(labels(test))


def test_a_split_by_user_deals_out_the_test_writers(tmp_path):
    shards = load("femnist", write_femnist(tmp_path / "femnist", test=range(6, 9)))
    assert sorted(labels(test) for _, test in shards) == [[6, 6], [7, 7], [8, 8]]


def test_the_cap_spares_a_test_set_that_nodes_share(tmp_path):
    root = write_femnist(tmp_path / "femnist")
    assert [tuple(map(len, shard)) for shard in load("femnist", root, max_samples=3)] == [
        (3, 3)
    ] * 3
    shards = load("femnist", root, partition="iid", max_samples=3)
    assert [tuple(map(len, shard)) for shard in shards] == [(3, 12)] * 3
    assert shards[0][1] is shards[1][1]


def test_the_cap_draws_without_repeats_from_the_nodes_own_samples():
    whole, capped = load()[1][0], load(max_samples=2000)[1][0]
    assert len(set(capped.rows)) == 2000 and set(capped.rows) < set(whole.rows)
    assert set(capped.rows) != set(whole.rows[:2000])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition": "natural"}, "demo has no users"),
        ({"nodes": 8001}, "8000 training samples, too few for 8001 nodes"),
        ({"nodes": 8001, "partition": "dirichlet:1"}, "too few for 8001 nodes"),
        ({"dataset": "femnits"}, "did you mean 'femnist'"),
    ],
)
def test_impossible_settings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        load(**options)


def test_more_nodes_than_users_are_refused(tmp_path):
    with pytest.raises(InputError, match="6 users with training samples, too few for 7 nodes"):
        load("femnist", write_femnist(tmp_path / "femnist"), nodes=7)


@pytest.mark.parametrize(
    ("dataset", "shape", "side", "white"),
    [
        ("demo", (1, 28, 28), 4, (1 - 0.286) / 0.353),
        ("femnist", (1, 28, 28), 4, (1 - 0.04) / 0.167),
        ("celeba", (3, 84, 84), 8, 1.0),
    ],
)
def test_an_image_trigger_is_a_white_corner(dataset, shape, side, white):
    clean = torch.zeros(2, *shape)
    marked = make_trigger(DATASETS[dataset])(clean)
    start = shape[1] - side
    np.testing.assert_allclose(marked[:, :, start:, start:], white, rtol=1e-6)
    assert marked.count_nonzero() == 2 * shape[0] * side**2
    assert not clean.any()


@pytest.mark.parametrize(("words", "kept"), [(1, 1), (22, 22), (23, 22), (25, 22)])
def test_the_text_trigger_follows_the_last_word_that_fits(words, kept):
    clean = torch.tensor([[5] * words + [0] * (25 - words), [6, 6] + [0] * 23])
    assert make_trigger(DATASETS["sent140"])(clean).tolist() == [
        [5] * kept + [9997, 9998, 9999] + [0] * (22 - kept),
        [6, 6, 9997, 9998, 9999] + [0] * 20,
    ]
    assert clean.max() == 6


@pytest.mark.parametrize(("dataset", "shape"), [("demo", (2, 1, 28, 28)), ("sent140", (2, 25))])
def test_a_trigger_stays_on_its_inputs_device(dataset, shape):
    assert make_trigger(DATASETS[dataset])(torch.zeros(shape, device="meta")).is_meta
