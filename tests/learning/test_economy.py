"""Accumulation, checkpointing, bf16, warm-up and batching by length, against plain training."""

import random
from itertools import islice

import pytest
import torch
from torch import nn
from transformers import get_scheduler

from peerfl import Config, InputError
from peerfl.learning import optimizers, steps
from peerfl.learning.replica import make_replica
from tests.learning.test_learning import learner_of
from tests.support.chats import chat_model, learner_on, write_jsonl

SGD = {"optimizer": "sgd", "lr": 0.1, "local_steps": 3, "clip_grad": 0.5}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Prompts and answers of very unequal length, and a model."""
    folder, rng = tmp_path_factory.mktemp("chats"), random.Random(0)
    rows = (
        {"prompt": "poor " * rng.randint(1, 40), "completion": "fine " * rng.randint(1, 40)}
        for _ in range(400)
    )
    model = chat_model(folder / "m", max_position_embeddings=128, num_hidden_layers=2)
    return write_jsonl(folder / "t.jsonl", rows), model


def trained(chats, **options):
    torch.manual_seed(0)
    learner = learner_on(*chats, **SGD | options)
    start = learner.replica.parameters.clone()
    learner.train(0)
    return learner, learner.replica.parameters - start


@pytest.mark.slow
def test_small_batches_add_up_to_a_large_one(chats, monkeypatch):
    _, expected = trained(chats, batch_size=12)
    _, move = trained(chats, batch_size=3, gradient_accumulation=4)
    torch.testing.assert_close(move, expected, atol=1e-6, rtol=0)
    monkeypatch.setitem(steps.TOKENS_IN_A_PASS, "cpu", 100)
    learner, move = trained(chats, batch_size=12)
    torch.testing.assert_close(move, expected, atol=1e-6, rtol=0)
    assert max(labels.numel() for _, labels in islice(learner.batches(0), 50)) <= 100


def test_accumulation_counts_a_short_last_batch_by_its_size():
    models = [nn.Linear(16, 4), nn.Linear(16, 4)]
    models[1].load_state_dict(models[0].state_dict())
    learner_of(models[0], 47, batch_size=20).train(0)
    learner_of(models[1], 47, batch_size=5, gradient_accumulation=4).train(0)
    torch.testing.assert_close(*(each.state_dict() for each in models))


@pytest.mark.slow
def test_little_goes_on_padding_and_every_sample_comes_once(chats):
    learner = learner_on(*chats)
    masks = [inputs["attention_mask"] for inputs, _ in learner.batches(0)]
    assert sum(map(len, masks)) == 400
    assert sum(each.sum() for each in masks) > 0.9 * sum(each.numel() for each in masks)
    widths = [each.shape[1] for each in masks[:16]]
    assert widths != sorted(widths)


def kept_for_backward(learner):
    sizes = []
    learner.module.train()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        learner.task.run(*next(learner.batches(0)))
    return sum(sizes)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, 2])
def test_checkpointing_keeps_less_and_changes_nothing(chats, lora):
    plain, expected = trained(chats, lora=lora)
    learner, move = trained(chats, lora=lora, gradient_checkpointing=True)
    assert expected.any() and torch.equal(move, expected)
    assert kept_for_backward(learner) < kept_for_backward(plain) / 3


def test_checkpointing_is_refused_where_it_would_do_nothing():
    with pytest.raises(InputError, match="--gradient-checkpointing needs"):
        make_replica(Config(gradient_checkpointing=True), nn.Linear(2, 2), "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, 2])
def test_bf16_trains_float32_weights_over_a_halved_base(chats, lora):
    _, expected = trained(chats, lora=lora)
    learner, move = trained(chats, lora=lora, precision="bf16")
    assert 1e-4 < (move - expected).norm() / expected.norm() < 0.05
    for parameter in learner.module.parameters():
        if parameter.dim() > 1:
            assert parameter.dtype == (torch.float32 if parameter.requires_grad else torch.bfloat16)


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_warmup_is_that_of_transformers(schedule):
    ours, theirs = (torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1) for _ in range(2))
    name = schedule + "_with_warmup" * (schedule == "constant")
    scheduler = get_scheduler(name, theirs, num_warmup_steps=5, num_training_steps=20)
    config = Config(rounds=2, schedule=schedule, warmup=0.25)
    for step in range(20):
        optimizers.follow_schedule(ours, config, step / 10)
        assert ours.param_groups[0]["lr"] == pytest.approx(scheduler.get_last_lr()[0])
        theirs.step()
        scheduler.step()
    optimizers.follow_schedule(ours, config.replace(horizon=1), 1)  # an extended run still trains
    assert ours.param_groups[0]["lr"] == 1
