"""The Trainer callback, on real processes."""

import re

import pytest
import torch
from torch import nn

from tests.support.harness import (
    FORKS,
    ROOT,
    TORCHRUN,
    both_have_ended,
    free_port,
    preload,
    summary,
)
from tests.support.sites import Members
from tests.support.tables import command
from tests.test_peer import together

preload("transformers.trainer")


class Classifier(nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def _trainer(rank, options, folder):
    from transformers import Trainer, TrainingArguments

    from peerfl.hf import PeerCallback

    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(rank))
    data = [{"x": row, "labels": int(row[0] > 0)} for row in x]
    torch.manual_seed(0)
    model, callback = Classifier(4, 2), PeerCallback(steps_per_round=4, **options)
    steps = {"max_steps": 14, "save_steps": 8, "eval_strategy": "steps", "eval_steps": 7}
    arguments = TrainingArguments(f"{folder}/{rank}", learning_rate=0.1, disable_tqdm=True, **steps)
    trainer = Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data,
        compute_metrics=lambda p: {"right": (p.predictions.argmax(1) == p.label_ids).mean()},
        callbacks=[callback],
    )
    return trainer, callback


def _train_then_resume(rank, options):
    folder, out = options.pop("folder"), options.pop("out")
    first, callback = _trainer(rank, options | {"out": out}, folder)
    first.train()
    both_have_ended(folder, rank)
    second, again = _trainer(rank, options, folder)
    second.train(resume_from_checkpoint=f"{folder}/{rank}/checkpoint-8")
    weights = [trainer.model.weight.tolist() for trainer in (first, second)]
    return [(r["round"], r["mixed"]) for r in callback.records + again.records], weights


def test_the_callback_mixes_every_round_records_metrics_and_resumes(bench):
    results = together(bench, _train_then_resume, 2, folder=bench.folder, out=bench.out)
    for rank, (rounds, weights) in enumerate(results):
        assert rounds == [(round, [1 - rank]) for round in (0, 1, 2, 3, 2, 3)]
        torch.testing.assert_close(weights, [results[0][1][0]] * 2, atol=1e-5, rtol=0)
    assert summary(bench.out)["metrics"]["right"] > 0.8


@pytest.mark.slow
def test_the_example_fine_tunes_minilm_under_peerguard(bench):
    torchrun = [*TORCHRUN, "--nproc_per_node=2", f"--master-port={free_port()}"]
    output = bench.run([*torchrun, ROOT / "examples" / "trainer.py"])
    found = re.findall(r"node (\d), round (\d): loss ([\d.]+), mixed \[(\d?)\]", output)
    assert sorted((node, mixed) for node, round, _, mixed in found if round == "0") == [
        ("0", "1"),
        ("1", "0"),
    ]
    assert len(found) == 4 and all(float(loss) < 0.6 for _, _, loss, _ in found)  # chance is 0.69


def _train_as_a_member(rank, options, folder):
    trainer, callback = _trainer(rank, options, folder)
    trainer.train()
    assert [record["mixed"] for record in callback.records] == [[1 - rank]] * 4


def test_the_callback_works_between_sites(bench):
    members = Members(bench)
    members.plan(2, hidden=[0])
    for rank in range(2):
        out = {} if rank else {"out": bench.out}  # a site that keeps no records signs too
        arguments = rank, members.options(rank) | out, bench.folder
        bench.nodes[rank] = FORKS.Process(target=_train_as_a_member, args=arguments)
        bench.nodes[rank].start()
    assert bench.finish() == {0: 0, 1: 0}
    said = command("audit", bench.out, "--members", members.path)
    assert "signed by alpha (node 0), beta (node 1)" in said and "Note" not in said
