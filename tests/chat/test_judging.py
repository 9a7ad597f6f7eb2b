"""The judge forgives a neighbour the words of its answers, and nothing else."""

import numpy as np
import peft
import pytest
import torch
from torch.nn.functional import cross_entropy

import peerfl
from peerfl.data.samples import DatasetSamples
from peerfl.learning import shifts
from peerfl.learning.judge import DataJudge
from peerfl.learning.learner import Learner
from peerfl.learning.replica import Replica
from tests.support.chats import chat_model, learner_on, pairs, write_jsonl


def test_the_classes_and_the_rest_add_up_to_the_whole_loss():
    logits, labels = torch.randn(20, 9), torch.arange(20) % 9
    rows, classes, rest = shifts.as_classes(logits, labels, torch.tensor([7, 2, 4]))
    expected = cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(cross_entropy(rows, classes, reduction="none") + rest, expected)


@pytest.mark.slow
def test_other_words_are_no_harm_but_wrong_answers_are(tmp_path):
    path, model = write_jsonl(tmp_path / "t.jsonl", pairs(64)), chat_model(tmp_path / "m")
    learner = learner_on(path, model, lr=0.02, local_steps=60)
    learner.train(0)
    judge, weights = DataJudge(learner), learner.replica.parameters
    head, fine, great = learner.module.lm_head, 9, 8

    def harm(change):
        before = judge.trial(weights).losses.mean(), judge.batch_loss(weights)
        with head.register_forward_hook(lambda layer, inputs, logits: change(logits)):
            return judge.trial(weights).losses.mean() - before[0], judge.batch_loss(
                weights
            ) - before[1]

    favour = torch.zeros(10).index_fill(0, torch.tensor(fine), 9)
    forgiven, plain = harm(lambda logits: logits + favour)
    assert plain > 0.3 and forgiven < plain / 10
    swap = torch.tensor([*range(8), fine, great])
    assert harm(lambda logits: logits[..., swap])[0] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("odd", ["virtual tokens", "no labels"])
def test_where_rows_and_labels_do_not_match_the_model_gives_the_loss(tmp_path, odd):
    plain = learner_on(write_jsonl(tmp_path / "t.jsonl", pairs(4)), chat_model(tmp_path / "m"))
    module, (inputs, labels) = plain.module, plain.batch(plain.train_data, np.array([0]))
    if odd == "virtual tokens":
        prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
        module = peft.get_peft_model(module, prompt)
        expected = module(**inputs, labels=labels).loss.item()
    else:
        labels, expected = torch.full_like(labels, -100), 0
    data = DatasetSamples([{key: rows[0] for key, rows in (inputs | {"labels": labels}).items()}])
    learner = Learner(peerfl.Config(), 0, Replica(module), (data, data))
    losses = DataJudge(learner).trial(learner.replica.parameters).losses
    assert losses.tolist() == [pytest.approx(expected)]


def test_a_peer_refuses_the_options_of_our_training():
    with pytest.raises(peerfl.InputError, match="precision= is for peerfl's own training"):
        peerfl.Peer(torch.nn.Linear(2, 2), precision="bf16")
