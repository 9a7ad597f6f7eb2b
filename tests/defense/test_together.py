"""Sites under peerguard's defaults, on generated data: they learn together and keep liars out."""

from itertools import count

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import peerfl
from tests.support.harness import weights
from tests.support.rig import plug, simulate
from tests.support.user_code import CENTRES, blobs
from tests.test_peer import together


def sites(labels_of):
    """Blobs with each site's own training labels. All are tested on equal classes."""

    def data(rank, nodes):
        generator = torch.Generator().manual_seed(rank)
        return tuple(
            TensorDataset(CENTRES[y] + torch.randn(len(y), 16, generator=generator), y)
            for y in (labels_of(rank), torch.arange(100) % 4)
        )

    return data


def linear():
    return nn.Linear(16, 4)


def run(out, rule="peerguard", **options):
    options = {"model": linear, "nodes": 4, "topology": "full", "rounds": 8} | options
    return simulate(out / rule, rule=rule, checkpoint_every=0, **options)


def accuracy(result, rank):
    return result.records(rank)[-1]["accuracy"]


def test_sites_of_almost_one_class_learn_together_and_end_with_one_model(tmp_path):
    data = sites(lambda rank: torch.tensor([rank] * 60 + [0, 1, 2, 3]))
    alone, joint = (run(tmp_path, rule, dataset=data) for rule in ("local", "peerguard"))
    assert alone.summary["honest_accuracy"] < 0.6 and joint.summary["honest_accuracy"] > 0.75
    assert all(weights(joint.out, rank) == weights(joint.out, 0) for rank in range(4))
    assert joint.summary["status"] == "complete"


def test_a_label_flipper_is_kept_out(tmp_path):
    options = {"dataset": sites(lambda rank: torch.arange(96) % 4), "byzantine": 0.25}
    options |= {"attack": "label-flip", "attack_scale": 3, "rounds": 5, "settle": 0}
    guarded, exposed = (run(tmp_path, rule, **options).summary for rule in ("peerguard", "fedavg"))
    assert guarded["byzantine_accepted_rate"] < 0.1 and guarded["honest_accepted_rate"] > 0.9
    assert guarded["honest_accuracy"] > exposed["honest_accuracy"] + 0.2


def test_a_small_site_follows_a_large_one(tmp_path):
    options = {"dataset": sites(lambda rank: torch.arange(400 if rank else 12) % 4), "nodes": 2}
    alone, joint = (run(tmp_path, rule, **options) for rule in ("local", "peerguard"))
    assert accuracy(alone, 0) < 0.7
    assert accuracy(joint, 0) > accuracy(alone, 1) - 0.05


@pytest.mark.parametrize("sizes", [(1200, 48, 48, 48), (400, 100, 100, 100)])
@pytest.mark.slow
def test_several_small_sites_keep_up_with_one_large_one(tmp_path, sizes):
    data = sites(lambda rank: torch.arange(sizes[rank]) % 4)
    summary = run(tmp_path, dataset=data, model=plug("perceptron"), rounds=10).summary
    assert summary["status"] == "complete" and len(summary["models"]) == 1
    assert summary["worst_honest_accuracy"] > 0.88


def test_sites_of_one_to_seven_rows_follow_too(tmp_path):
    data = sites(lambda rank: torch.arange([1, 3, 7, 200, 200][rank]) % 4)
    result = run(tmp_path, dataset=data, nodes=5, rounds=5)
    assert not result.summary["diverged_nodes"]
    assert min(accuracy(result, rank) for rank in range(3)) > 0.8


@pytest.mark.slow
def test_regression_learns_under_an_attack_that_stops_the_papers_rule(tmp_path):
    options = {"dataset": plug("line"), "model": plug("scalar"), "nodes": 6, "settle": 0}
    options |= {"attack": "reverse", "byzantine": 0.5, "omniscient": True}
    guarded, alone, screened = (
        run(tmp_path, rule, **options).summary for rule in ("peerguard", "local", "sketchguard")
    )
    assert guarded["honest_accepted_rate"] > 0.5
    assert guarded["honest_loss"] < alone["honest_loss"]
    assert screened["honest_loss"] > 2 * alone["honest_loss"]


@pytest.mark.parametrize("options", [{}, {"personal": "bias"}], ids=str)
def test_a_model_that_starts_at_zero_learns(tmp_path, options):
    summary = run(tmp_path, model=plug("zeros"), nodes=3, rounds=3, settle=0, **options).summary
    assert summary["honest_accuracy"] > 0.95 and summary["honest_accepted_rate"] > 0.5


def test_a_stream_is_judged_on_its_latest_block(tmp_path):
    class Stream(IterableDataset):
        def __init__(self, examples):
            self.examples = examples

        def __iter__(self):
            return iter(self.examples)

    def data(rank, nodes):
        train, test = blobs(rank, nodes)
        return Stream(train), test

    options = {"attack": "label-flip", "attack_scale": 3, "byzantine": 0.25, "local_steps": 4}
    summary = run(tmp_path, dataset=data, rounds=3, settle=0, **options).summary
    assert summary["byzantine_accepted_rate"] < 0.2 and summary["honest_accepted_rate"] > 0.9


def _with_a_loss_for_each_example(rank, options):
    model, calls = nn.Linear(16, 1, bias=False), count()
    nn.init.zeros_(model.weight)
    inputs = torch.randn(64, 16, generator=torch.Generator().manual_seed(rank))

    def score(module):
        rows = inputs[next(calls) % 2 if rank else 0 :]  # of one length at node 0 only
        return (module(rows)[:, 0] - rows.sum(dim=1)).square()

    with peerfl.Peer(model, rounds=30, score=score, **options) as peer:
        for _ in peer.rounds():
            model.weight.data -= 0.1 * torch.autograd.grad(score(model).mean(), model.weight)[0]
            peer.mix()
    return peer.config.rule, float((model.weight.data - 1).abs().max())


@pytest.mark.slow
def test_a_peer_with_a_loss_for_each_example_is_defended_by_default(bench):
    threat = {"attack": "shrink", "byzantine": 0.25, "attack_scale": 0.5}
    results = together(bench, _with_a_loss_for_each_example, 4, **threat)
    for rank in set(range(4)) - peerfl.Config(nodes=4, **threat).attackers:
        rule, error = results[rank]
        assert rule == "peerguard" and error < 0.1
