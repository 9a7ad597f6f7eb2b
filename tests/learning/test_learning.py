import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad
from torch.utils.data import TensorDataset

from peerfl import Config, InputError
from peerfl.config.datasets import DATASETS
from peerfl.data.samples import DatasetSamples
from peerfl.jobs import make_job
from peerfl.learning import models
from peerfl.learning.evaluation import evaluate
from peerfl.learning.judge import DataJudge
from peerfl.learning.learner import Learner
from peerfl.learning.losses import built_in
from peerfl.learning.optimizers import make_optimizer
from peerfl.learning.replica import Replica
from tests.support.rig import plug


@pytest.mark.parametrize(
    ("name", "dataset", "count"),
    [
        ("mlp", "demo", 25_450),
        ("tiny", "femnist", 220_318),
        ("small", "femnist", 848_382),
        ("baseline", "femnist", 6_603_710),
        ("large", "femnist", 26_154_814),
        ("xlarge", "femnist", 60_271_678),
        ("celeba", "celeba", 2_219_692),
        ("lstm", "sent140", 1_174_786),
    ],
)
def test_parameter_counts(name, dataset, count):
    with torch.device("meta"):
        model = models.build(name, DATASETS[dataset])
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize(("name", "dataset"), [("tiny", "femnist"), ("celeba", "celeba")])
def test_a_model_scores_each_class_of_its_dataset(name, dataset):
    spec = DATASETS[dataset]
    assert models.build(name, spec)(torch.zeros(3, *spec.shape)).shape == (3, spec.classes)


@pytest.mark.parametrize(("name", "dataset"), [("lstm", "demo"), ("tiny", "sent140")])
def test_a_model_for_other_data_is_refused(name, dataset):
    with pytest.raises(InputError, match=f"--model {name} cannot read"):
        models.build(name, DATASETS[dataset])


def test_padding_does_not_wash_out_the_lstm():
    model = make_job(Config(dataset="sent140")).model(0).eval()
    tweets = [torch.tensor([5, 9]), torch.tensor([5, 8]), torch.arange(1, 26)]
    padded = model(torch.stack([pad(tweet, (0, 25 - len(tweet))) for tweet in tweets]))
    torch.testing.assert_close(padded, torch.cat([model(tweet[None]) for tweet in tweets]))
    assert (padded[0] - padded[1]).abs().max() > 1e-4
    assert model(torch.zeros(1, 25, dtype=torch.long)).isfinite().all()


@pytest.mark.parametrize("momentum", [0.9, 0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_our_sgd_is_torchs(dtype, momentum):
    """On tensors long enough for the vector instructions, where the fused kernel fails halves."""
    generator, options = torch.Generator().manual_seed(0), {"lr": 0.1, "weight_decay": 0.05}
    start, *gradients = torch.randn(4, 8, 4, 5, 5, generator=generator).to(dtype)
    layouts = (torch.contiguous_format, torch.channels_last, torch.contiguous_format)
    ours, theirs = ([nn.Parameter(start.clone(memory_format=f)) for f in layouts] for _ in range(2))
    steps = (
        make_optimizer(Config(momentum=momentum, **options), ours).step,
        torch.optim.SGD(theirs, momentum=momentum, **options).step,
    )
    for gradient in gradients:
        for (plain, last, _unused), step in zip((ours, theirs), steps, strict=True):
            plain.grad = last.grad = None
            ((plain + last) * gradient).sum().backward()
            step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("keep_optimizer", [False, True])
def test_sgd_takes_sparse_gradients_and_a_parameter_that_is_used_late(keep_optimizer):
    config, tokens = Config(keep_optimizer=keep_optimizer), torch.tensor([1, 3])
    options = {"lr": config.lr, "momentum": config.momentum, "weight_decay": config.weight_decay}

    def trained(sparse, make):
        tables = [nn.Embedding.from_pretrained(torch.eye(4), False, sparse=sparse) for _ in "ab"]
        optimizer = make([table.weight for table in tables])
        for used in (tables[:1], tables, tables):
            optimizer.zero_grad()
            sum(table(tokens).square().sum() for table in used).backward()
            optimizer.step()
        return [table.weight for table in tables]

    ours = trained(True, lambda parameters: make_optimizer(config, parameters))
    torch.testing.assert_close(ours, trained(False, lambda p: torch.optim.SGD(p, **options)))


@pytest.mark.slow
def test_training_with_sgd_does_not_import_the_compiler(tmp_path):
    program = (
        "import sys, peerfl; "
        "peerfl.simulate(nodes=1, rounds=1, model='mlp', max_samples=8, out=sys.argv[1]); "
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "run"], check=True)


def learner_of(module, count, **options):
    inputs = torch.randn(count, 16, generator=torch.Generator().manual_seed(0))
    data = DatasetSamples(TensorDataset(inputs, torch.arange(count) % 4))
    return Learner(Config(**options), 0, Replica(module, own_storage=True), (data, data))


@pytest.mark.parametrize(
    ("optimizer", "reference"),
    [
        ("sgd", lambda p: torch.optim.SGD(p, lr=0.03, momentum=0.9, weight_decay=0.1)),
        ("adam", lambda p: torch.optim.Adam(p, lr=0.03, weight_decay=0.1)),
        ("adamw", lambda p: torch.optim.AdamW(p, lr=0.03, weight_decay=0.1)),
        ("torch.optim:RMSprop", lambda p: torch.optim.RMSprop(p, lr=0.03)),
    ],
)
def test_training_is_a_plain_loop_with_a_new_optimizer_each_round(optimizer, reference):
    ours, theirs = (make_job(Config(model=plug("tied"))).model(0) for _ in range(2))
    learner = learner_of(ours, 70, optimizer=optimizer, weight_decay=0.1, local_epochs=2)
    for round in range(2):
        learner.train(round)
        plain = reference(theirs.parameters())
        for inputs, targets in learner.batches(round):
            plain.zero_grad()
            cross_entropy(theirs(inputs), targets).backward()
            plain.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("count", "sizes"), [(64, [32, 32]), (65, [32, 33]), (66, [32, 32, 2]), (5, [5]), (1, [2])]
)
def test_an_epoch_has_every_sample_and_no_batch_of_one(count, sizes):
    batches = [inputs for inputs, _ in learner_of(nn.Linear(16, 4), count).batches(0)]
    assert [len(inputs) for inputs in batches] == sizes
    assert len(torch.cat(batches).unique(dim=0)) == count


def test_reading_batches_draws_nothing_from_the_generator_that_dropout_uses():
    learner = learner_of(nn.Linear(16, 4), 70)
    before = torch.get_rng_state()
    assert len(list(learner.batches(0))) == 3
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["tiny", "baseline"])
def test_a_model_is_judged_alike_whether_or_not_it_is_built_in(name):
    job = make_job(Config(model=name, max_samples=64))
    replica, shard = Replica(job.model(0)), job.shards([0])[0]
    configs = [Config(model=each, eval_batch_size=16) for each in (name, "mine:model")]
    judges = [DataJudge(Learner(config, 0, replica, shard)) for config in configs]
    ours, theirs = (judge.balanced_loss(replica.parameters) for judge in judges)
    assert ours == theirs


def test_evaluation_weighs_every_sample_alike_and_changes_nothing():
    module = make_job(Config(model=plug("batch_norm"))).model(0)
    learner = learner_of(module, 131)
    before, metrics = learner.replica.vector.clone(), evaluate(learner, 0)
    assert torch.equal(learner.replica.vector, before)
    inputs, targets = learner.test_data.batch(np.arange(131))
    outputs = module.eval()(inputs).detach()
    assert metrics == {
        "accuracy": int((outputs.argmax(dim=1) == targets).sum()) / 131,
        "loss": pytest.approx(float(cross_entropy(outputs, targets))),
        "attack_success_rate": None,
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [("auto", 5), ("mse", 5), ("l1", 2), ("bce", (np.log1p(np.e) + np.log1p(np.e**2)) / 2)],
)
def test_a_column_of_outputs_is_not_broadcast_against_a_row_of_targets(name, expected):
    pair = torch.tensor([[1.0], [-2.0]]), torch.tensor([0.0, 1.0])
    loss, _ = built_in(name, *pair, choose_axis=None)
    assert float(loss(*pair)) == pytest.approx(expected)


def test_max_samples_caps_your_own_data():
    config = Config(dataset=plug("blobs"), model="mlp", max_samples=10)
    assert [len(part) for part in make_job(config).shards([0])[0]] == [10, 40]


def test_training_leaves_the_callers_random_state_alone():
    learner = learner_of(make_job(Config(model=plug("perceptron"))).model(0), 10)
    before = torch.get_rng_state()
    learner.train(0)
    assert torch.equal(torch.get_rng_state(), before)
