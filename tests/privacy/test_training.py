"""One unit changes a step by the clip at most, and the noise is as large as the ledger says."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import peerfl
from peerfl.data.samples import DatasetSamples
from peerfl.data.units import Units
from peerfl.jobs import make_job
from peerfl.learning.replica import Replica
from peerfl.privacy import noise
from peerfl.privacy.learner import PrivateLearner
from peerfl.results.privacy import Mechanism
from tests.support import checkpoints
from tests.support.rig import plug, simulate
from tests.support.tables import command, patients, write_csv

pytestmark = pytest.mark.slow
CLIP = 0.1
PLAIN = {"epsilon": 1, "optimizer": "sgd", "lr": 1, "momentum": 0, "weight_decay": 0}
PLAIN |= {"clip_grad": CLIP, "local_steps": 1}


class Unlimited(dict):
    spending = SimpleNamespace(noisy_count=1, judging_share=0)

    def spend(self, name, wanted):
        return wanted


def step_of(config, model, samples, multiplier=1e-9):
    """The sum by which one step over all the samples moves the weights, and the learner."""
    learner = PrivateLearner(config, 0, replica := Replica(model), (samples, samples))
    mechanism = Mechanism(rows=["training"], noise_multiplier=multiplier, planned_steps=1)
    learner.ledger, learner.units = Unlimited(training=mechanism), Units(learner.keys_of(samples))
    before = replica.vector.clone()
    learner.train(0)
    replica.read()
    return before - replica.vector, learner


def clipped_one_by_one(model, losses):
    total = 0
    for loss in losses:
        parts = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
        gradient = torch.cat([part.flatten() for part in parts])
        total = total + gradient * min(1, CLIP / gradient.norm())
    return total


class Centred(nn.Module):
    """It mixes the examples of a batch, in training only."""

    def forward(self, inputs):
        return inputs - 0.5 * self.training * inputs.mean(dim=0)


class Recurrent(nn.LSTM):
    def forward(self, inputs):
        return super().forward(inputs.view(-1, 2, 3).transpose(0, 1))[0][-1]


@pytest.mark.parametrize(
    ("make", "is_batched"),
    [
        (lambda: nn.Sequential(nn.Linear(6, 5), nn.ReLU(True), nn.Linear(5, 3)), True),
        (lambda: nn.Sequential(Centred(), nn.Linear(6, 3)), False),
        (lambda: nn.Sequential(Recurrent(3, 3)), True),
    ],
)
def test_a_step_is_the_sum_of_gradients_clipped_one_by_one(make, is_batched):
    torch.manual_seed(0)
    model, inputs, labels = make(), torch.randn(9, 6), torch.arange(9) % 3
    pairs = zip(inputs.split(1), labels.split(1), strict=True)
    expected = clipped_one_by_one(
        model, (nn.functional.cross_entropy(model(x), y) for x, y in pairs)
    )
    inputs = torch.cat([inputs, torch.full((1, 6), torch.nan)])  # which must leave no trace
    samples = DatasetSamples(TensorDataset(inputs, torch.arange(10) % 3))
    step, learner = step_of(peerfl.Config(**PLAIN), model, samples)
    torch.testing.assert_close(step, expected, atol=1e-5, rtol=0)
    assert (len(learner.parts_of(learner.train_data, np.arange(9))) == 1) == is_batched


@pytest.mark.parametrize("labelled", [True, False])
def test_lora_clips_each_text_as_if_it_were_alone(tmp_path, labelled):
    base = checkpoints.checkpoint(tmp_path / "base", head="ForCausalLM")
    path = write_csv(tmp_path / "t.csv", checkpoints.texts(12))
    files = {"model": base, "lora": 2, "dataset": str(path), "test_data": path, "nodes": 1}
    target = {"target": "label", "classes": "bad,fair,good"} if labelled else {}
    job = make_job(config := peerfl.Config(**PLAIN | files | target))
    model, ((samples, _),) = job.model(0), job.shards([0])
    for layer in model.modules():
        layer.__dict__.update({"p": 0.0} if isinstance(layer, nn.Dropout) else {})
    batches = (samples.batch(np.array([i])) for i in range(12))
    expected = clipped_one_by_one(model, (model(**x, labels=y).loss for x, y in batches))
    step, learner = step_of(config, model, samples)
    assert float(step.norm()) == pytest.approx(float(expected.norm()), rel=1e-3)
    assert len(learner.parts_of(learner.train_data, np.arange(12))) == 1


def test_the_noise_has_its_stated_size_and_follows_no_seed():
    samples = DatasetSamples(TensorDataset(torch.zeros(4, 200), torch.arange(4)))
    first, second = (
        step_of(peerfl.Config(**PLAIN), nn.Linear(200, 200, bias=False), samples, 2)[0]
        for _ in range(2)
    )
    assert float(first.std()) == pytest.approx(2 * CLIP, rel=0.05)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05


def test_a_batch_is_a_poisson_sample_of_units_with_one_row_each(repeatable):
    keys = np.repeat(np.arange(50, dtype=np.uint64), [30] + [1] * 49)
    draws = [Units(keys).draw(noise.fresh_generator(), 0.2) for _ in range(2000)]
    sizes, rows = np.array(list(map(len, draws))), np.concatenate(draws)
    assert all(len(set(keys[each])) == len(each) for each in draws)
    assert (sizes.mean(), sizes.var()) == pytest.approx((10, 8), rel=0.1)
    assert (rows < 30).sum() == pytest.approx(400, rel=0.15) and len(set(rows)) == len(keys)


@pytest.mark.parametrize("unit", [None, "who"])
def test_removing_a_unit_moves_no_other_row_across_a_split(job, unit):
    rows = [row | {"who": i // 3} for i, row in enumerate(patients(300))]

    def parts(rows):
        write_csv(job["dataset"], rows)
        shards = make_job(peerfl.Config(**job, privacy_unit=unit)).shards([0, 1])
        return [sorted(part.units) for shard in shards for part in shard]

    gone = 3 if unit else 1
    whole, less = parts(rows), parts(rows[: gone - 1 : -1])
    assert sum(map(len, whole)) - sum(map(len, less)) == gone
    assert sum(ours != theirs for ours, theirs in zip(whole, less, strict=True)) == 1
    assert sum(len(set(each)) for each in whole) == 300 // gone


def test_no_row_bears_on_how_another_is_read(job):
    def keys(extra):
        rows = "".join(f"{20 + i}, Oslo,low\n" for i in range(60))
        Path(job["dataset"]).write_text(f"age,city,risk\n{rows}{extra}")
        files = make_job(peerfl.Config(**job)).files
        return files.encoded(Path(job["dataset"])).units[:60].tolist()

    assert keys("") == keys('9,"two\nlines",low\n')
    for extra, message in [("Total,,\n", "totals or notes"), ('"1,200",Oslo,low\n', "--decimal")]:
        with pytest.raises(peerfl.InputError, match=message):
            keys(extra)


class Squeezed(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).squeeze()


def test_a_model_that_squeezes_its_one_output_is_tested_too(tmp_path):
    job = {"model": lambda: Squeezed(16, 1), "dataset": plug("two_blobs"), "nodes": 1, "rounds": 1}
    assert simulate(tmp_path, **job, epsilon=20).records(0)[0]["accuracy"] is not None


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(16, 4)
        self.register_buffer("seen", torch.zeros(16))

    def forward(self, inputs):
        self.seen += self.training * inputs.detach().sum(dim=0)
        return super().forward(inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": plug("batch_norm")}, r"1 \(BatchNorm1d\) private; use nn.GroupNorm"),
        ({"model": Counting}, "buffer seen private"),
        ({"rule": "ubar"}, "scores models on the training rows"),
        ({"round_seconds": 1}, "--round-seconds"),
        ({"anti_backdoor": True}, "--anti-backdoor"),
        ({"logit_adjustment": True}, "--logit-adjustment"),
        ({"compare_alone": True}, "--compare-alone"),
        ({"max_samples": 9}, "--max-samples"),
        ({"dataset": "t.csv", "model": "mlp", "target": "y"}, "needs a --schema that is public"),
        ({"dataset": "t.csv", "model": "hf://a", "lora": 2, "target": "y"}, "needs --classes"),
        ({"epsilon": None, "delta": 1e-6}, "need --epsilon"),
    ],
)
def test_what_cannot_be_made_private_is_named(tmp_path, options, message):
    with pytest.raises(peerfl.InputError, match=message):
        simulate(tmp_path / "run", **{"epsilon": 3} | options)
    assert not (tmp_path / "run").exists()


def test_a_peer_does_not_pretend_to_be_private(tmp_path):
    (tmp_path / "peers").write_text("127.0.0.1:7700\n127.0.0.1:7701\n")
    with pytest.raises(peerfl.InputError, match="Opacus"):
        peerfl.Peer(nn.Linear(2, 2), epsilon=3, peers=tmp_path / "peers", rank=0, insecure=True)


def test_check_shows_the_noise(job):
    assert "needs a noise multiplier of" in command(
        "check", *(f"--{k}={v}" for k, v in job.items())
    )
