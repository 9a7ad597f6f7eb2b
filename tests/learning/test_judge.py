"""What a node's data says of a model: shifted losses, held-out rows and logit adjustment."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from peerfl import Config, InputError
from peerfl.data.samples import DatasetSamples
from peerfl.jobs import make_job
from peerfl.learning import shifts
from peerfl.learning.adjustment import LogitAdjustment
from peerfl.learning.judge import DataJudge
from peerfl.learning.learner import HELD_OUT, Learner
from peerfl.learning.outputs import Binary, Classes
from peerfl.learning.replica import Replica
from tests.support.rig import plug, simulate


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def test_the_shifted_loss_is_that_of_the_best_bias_for_each_class():
    labels = torch.tensor([0] * 150 + [1] * 70 + [2] * 36)
    logits = random(256, 3) + torch.eye(3)[labels] + torch.tensor([-2.0, 1, 2])
    bias = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.LBFGS([bias], max_iter=50, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := cross_entropy(logits + bias, labels)).backward()
        return loss

    optimizer.step(closure)
    best = cross_entropy(logits + bias.detach(), labels, reduction="none")
    shifted, _, balanced = shifts.losses_of(logits, labels)
    assert_allclose(shifted, best, atol=0.05)
    assert_allclose(shifted.mean(), best.mean(), atol=1e-3)
    assert cross_entropy(logits, labels) > 2 * best.mean()
    assert_allclose(balanced.mean(), cross_entropy(logits, labels, 1 / labels.bincount()), 1e-5)


def test_the_shifted_error_is_that_of_the_best_intercept_for_each_output():
    outputs, targets = random(2, 50, 3).double()
    residuals = np.linalg.lstsq(np.ones((50, 1)), outputs + 7 - targets, rcond=None)[1]
    assert shifts.losses_of(outputs + 7, targets)[0].mean() == pytest.approx(residuals.mean() / 50)


def test_logits_probabilities_and_one_output_give_the_same_losses():
    yes, labels = random(20), torch.arange(20) % 2
    two = torch.stack([0 * yes, yes], dim=1)
    forms = [(Classes(2), two.softmax(1)), (Binary(0.0), yes), (Binary(0.5), yes.sigmoid())]
    for output_type, outputs in forms:
        losses = shifts.losses_of(*shifts.rows_of(output_type, outputs, labels))[0]
        assert_allclose(losses, shifts.losses_of(two, labels)[0], atol=1e-5)


def judge_of(model, samples, **options):
    learner = Learner(Config(**options), 0, Replica(model), (samples, samples))
    return DataJudge(learner, learner.hold_out())


class Recorder(nn.Linear):
    """Notes each example's first input, by whether it was trained on."""

    def __init__(self):
        super().__init__(1, 2)
        self.seen = {True: set(), False: set()}

    def forward(self, inputs):
        self.seen[self.training].update(inputs[:, 0].tolist())
        return super().forward(inputs / 100)


@pytest.mark.parametrize("options", [{}, {"local_steps": 4}], ids=str)
def test_held_out_rows_are_judged_on_and_never_trained_on(options):
    rows = TensorDataset(torch.arange(100.0)[:, None], torch.arange(100) % 2)
    judge = judge_of(model := Recorder(), DatasetSamples(rows), **options)
    for round in range(3):
        judge.learner.train(round)
    judge.trial(judge.learner.replica.parameters)
    assert len(model.seen[False]) == 100
    assert len(model.seen[True]) == 100 - int(HELD_OUT * 100)


@pytest.mark.parametrize(("rule", "held"), [("peerguard", int(HELD_OUT * 40)), ("fedavg", 0)])
def test_only_peerguard_holds_rows_out_and_the_same_ones_after_a_resume(tmp_path, rule, held):
    trained = set()

    class Model(Recorder):
        def forward(self, inputs):
            trained.update(inputs[:, 0].tolist() if self.training else ())
            return super().forward(inputs)

    def data(rank, nodes):
        inputs = 100.0 * rank + torch.arange(40.0)[:, None]
        return (TensorDataset(inputs, torch.arange(40) % 2),) * 2

    options = {"model": Model, "dataset": data, "rule": rule, "nodes": 2, "settle": 0}
    simulate(tmp_path, **options, rounds=1, horizon=2)
    simulate(tmp_path, **options, rounds=2, horizon=2, resume=True)
    # Node 0's rows are also in the dry run, whose model is thrown away.
    assert sum(row >= 100 for row in trained) == 40 - held


def test_a_regression_on_sequences_of_any_length_is_judged_by_its_batches():
    def padded(examples):
        return [pad_sequence(each, batch_first=True) for each in zip(*examples, strict=True)]

    examples = [(random(size, 2), random(size)) for size in range(2, 14)]
    model = nn.Sequential(nn.Linear(2, 1), nn.Flatten())
    judge = judge_of(model, DatasetSamples(examples, padded), batch_size=2, eval_batch_size=4)
    trial = judge.trial(judge.learner.replica.parameters)
    assert trial.losses.shape == (3,) and trial.outputs is None


def test_a_model_with_its_own_loss_of_a_mean_and_a_variance_is_judged_by_that():
    class Gaussian(nn.Linear):
        def forward(self, x, labels):
            logits = super().forward(x)
            loss = nn.functional.gaussian_nll_loss(logits[:, 0], labels, logits[:, 1].exp())
            return {"logits": logits, "loss": loss}

    examples = [{"x": row[1:], "labels": row[0]} for row in random(6, 3)]
    judge = judge_of(Gaussian(2, 2), DatasetSamples(examples))
    parameters = judge.learner.replica.parameters
    assert judge.trial(parameters).losses.mean() == pytest.approx(judge.batch_loss(parameters))


def test_logit_adjustment_follows_a_worked_example():
    """Six, two and none of eight samples, each with one more, make shares of 7, 3 and 1 in 11."""
    adjustment = LogitAdjustment(Config(), Classes(3), samples=8)
    adjustment.count(labels := torch.tensor([0, 0, 0, 1]))
    loss = adjustment.loss(torch.zeros(4, 3), labels)
    assert loss == pytest.approx(-(3 * math.log(7 / 11) + math.log(3 / 11)) / 4)
    adjustment.count(labels := torch.tensor([2] * 4))
    loss = adjustment.loss(torch.zeros(4, 3), labels)
    assert loss == pytest.approx(-math.log(5 / 11))


@pytest.mark.parametrize(("adjusted", "share"), [(False, 0.9), (True, 0.5)])
def test_with_it_a_model_learns_equal_classes_from_unequal_ones(adjusted, share):
    rows = DatasetSamples(TensorDataset(torch.zeros(200, 1), (torch.arange(200) < 20).long()))
    config = Config(logit_adjustment=adjusted, batch_size=200, local_steps=60, lr=0.5)
    Learner(config, 0, Replica(model := nn.Linear(1, 2)), (rows, rows)).train(0)
    assert model.bias.softmax(0)[0].item() == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize(
    "options",
    [
        {"dataset": plug("line"), "model": plug("scalar")},
        {"dataset": plug("two_blobs"), "model": plug("scalar")},
        {"loss": "torch.nn:CrossEntropyLoss"},
    ],
    ids=["numbers", "one output", "own loss"],
)
def test_logit_adjustment_is_refused_without_our_cross_entropy(tmp_path, options):
    with pytest.raises(InputError, match="--logit-adjustment needs one class for each example"):
        simulate(tmp_path / "out", logit_adjustment=True, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("skill", "rare_share"), [(5.0, 1 / 2), (0.0, 2 / 500)])
def test_classes_count_alike_once_our_model_beats_chance(skill, rare_share):
    config = Config(dataset=plug("blobs"), model=plug("zeros"))
    shard = make_job(config).shards([0])[0]
    labels = (torch.arange(500) < 2).long()
    shard[0].dataset = torch.utils.data.TensorDataset(torch.eye(16)[labels], labels)
    replica = Replica(make_job(config).model(0), own_storage=True)
    replica.parameters[:64] = skill * torch.eye(4, 16).flatten()
    judge = DataJudge(Learner(config, 0, replica, shard))
    logits = torch.tensor([3.0, 0, 0, 0])
    common, rare = (-logits.log_softmax(0)[:2]).tolist()
    for round in range(8):
        judge.begin(round)
        loss = judge.balanced_loss(torch.cat([torch.zeros(64), logits]))
        assert loss == pytest.approx(common + rare_share * (rare - common), abs=0.02)
