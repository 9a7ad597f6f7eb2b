"""The Trainer's options for evaluating, saving and resuming, together with the callback."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import peerfl
from tests.support.harness import Bench, both_have_ended, free_port, records, summary
from tests.test_hf import Classifier
from tests.test_peer import together
from tests.test_peer_folder import contents


class Hungry(Classifier):
    """Runs out of memory on a batch of more than seven, after some steps."""

    patience = 5

    def forward(self, x, labels):
        self.patience -= torch.is_grad_enabled()
        if len(x) > 7 and self.patience < 0:
            raise RuntimeError("CUDA out of memory.")
        return super().forward(x, labels)


class Half(Classifier):
    def __init__(self, *sizes):
        super().__init__(*sizes, dtype=torch.bfloat16)

    def forward(self, x, labels):
        return super().forward(x.bfloat16(), labels)


def _data(rank):
    x = torch.randn(32, 4, generator=torch.Generator().manual_seed(rank))
    return x, (x[:, 0] + rank * x[:, 1] > 0).long()


def _loss(weights, rank, flipped=False):
    x, labels = _data(rank)
    logits = x @ weights["weight"].T + weights["bias"]
    return pytest.approx(float(nn.functional.cross_entropy(logits, labels ^ flipped)), abs=1e-5)


def _trainer(rank, options, folder, kind=Classifier, flipped=False, **arguments):
    from transformers import Trainer, TrainingArguments

    from peerfl.hf import PeerCallback

    x, labels = _data(rank)
    train, test = (
        [{"x": row, "labels": int(label)} for row, label in zip(x, labels ^ flip, strict=True)]
        for flip in (False, flipped)
    )
    torch.manual_seed(0)
    callback = PeerCallback(steps_per_round=4, **options)
    arguments = TrainingArguments(
        f"{folder}/{rank}", learning_rate=0.1, disable_tqdm=True, **arguments
    )
    data = {"train_dataset": train, "eval_dataset": test}
    return Trainer(kind(4, 2), arguments, **data, callbacks=[callback]), callback


def _weights(folder, rank, step):
    return load_file(folder / str(rank) / f"checkpoint-{step}" / "model.safetensors")


def _scenarios(rank, options):
    root = options.pop("folder")

    def make(name, more=(), **arguments):
        ours = options | {"out": root / name / "out", "run_id": name, "rule": "sketchguard"}
        return _trainer(rank, ours | dict(more), root / name, **arguments)

    by_steps = {"max_steps": 12, "save_steps": 4, "eval_strategy": "steps", "eval_steps": 4}
    best, _ = make("best", {"settle": 1}, flipped=True, load_best_model_at_end=True, **by_steps)
    best.train()
    assert best.state.best_global_step == 4
    assert best.state.best_metric == _loss(best.model.state_dict(), rank, flipped=True)

    make("epoch", num_train_epochs=2, eval_strategy="epoch", save_steps=4)[0].train()

    guarded = {"rule": "peerguard", "settle": 0}
    for start in (None, f"{root}/resume/{rank}/checkpoint-4"):
        trainer, callback = make("resume", guarded, kind=Half, **by_steps)
        trainer.train(resume_from_checkpoint=start)
        entries = [record["neighbours"] for record in callback.records]
        (root / f"resume-{rank}-{bool(start)}").write_text(json.dumps(entries))
        both_have_ended(root, rank)
    trainer, _ = make("resume", guarded, kind=Half, **by_steps | {"max_steps": 16})
    trainer.train(resume_from_checkpoint=True)

    for steps, start in ((8, None), (12, True)):
        agreeing = {"rule": "peerguard"}
        trainer, callback = make("agreed", agreeing, **by_steps | {"max_steps": steps})
        trainer.train(resume_from_checkpoint=start)
    (last,) = callback.records
    assert (last["round"], last["loss"]) == (2, _loss(trainer.model.state_dict(), rank))

    trainer, callback = make("again", kind=Hungry, max_steps=16, save_steps=4)
    trainer.model.patience = 13
    with pytest.raises(RuntimeError, match="out of memory"):
        trainer.train()
    trainer.model.patience = 100
    trainer.train(resume_from_checkpoint=f"{root}/again/{rank}/checkpoint-4")
    (root / f"again-{rank}").write_text(json.dumps([trainer.state.global_step, callback.records]))

    kind = Hungry if rank else Classifier
    trainer, _ = make("auto", kind=kind, num_train_epochs=4, auto_find_batch_size=True)
    trainer.train()
    return trainer.state.train_batch_size, trainer.state.global_step


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("trainers"))
    try:
        results = together(bench, _scenarios, 2, folder=bench.folder)
    finally:
        bench.clean_up()
    for result in results:
        if isinstance(result, Exception):
            raise result
    return bench.folder, results


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_every_score_belongs_to_the_weights_that_are_saved_with_it(trained, rank):
    folder = trained[0] / "best"
    losses = [_loss(_weights(folder, rank, step), rank, flipped=True) for step in (4, 8, 12)]
    found = [record["loss"] for record in records(folder / "out", rank)]
    assert found == [*losses[:2], None, losses[2]]
    final = load_file(folder / "out" / f"node-{rank}" / "model.safetensors")
    assert found[-1] == _loss(final, rank, flipped=True)
    assert summary(folder / "out")["honest_loss"] is not None
    assert not summary(folder / "out")["measured_before_mixing"]


@pytest.mark.slow
def test_a_checkpoint_at_the_end_of_an_epoch_has_its_mix(trained):
    folder = trained[0] / "epoch"
    for round, step in enumerate((4, 8)):
        torch.testing.assert_close(_weights(folder, 0, step), _weights(folder, 1, step))
        assert records(folder / "out", 1)[round]["loss"] == _loss(_weights(folder, 1, step), 1)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_resume_goes_on_exactly_in_the_same_folder(trained, rank):
    """With peerguard's trust and the master weights, on which the distances depend."""
    root = trained[0]
    whole, resumed = (json.loads((root / f"resume-{rank}-{x}").read_text()) for x in (False, True))
    assert resumed == whole[1:] and whole[0][str(1 - rank)]["trust"]
    found = records(root / "resume" / "out", rank)
    assert [record["round"] for record in found] == [0, 1, 2, 3]
    assert [record["neighbours"] for record in found[:3]] == whole
    assert summary(root / "resume" / "out")["status"] == "complete"


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_trainer_that_failed_resumes_and_takes_all_its_steps(trained, rank):
    """From a checkpoint that lies two rounds back."""
    steps, found = json.loads((trained[0] / f"again-{rank}").read_text())
    assert steps == 16 and found == records(trained[0] / "again" / "out", rank)
    assert [record["mixed"] for record in found] == [[1 - rank]] * 4


@pytest.mark.slow
def test_trainers_agree_on_one_model_also_after_an_extension(trained):
    folder = trained[0] / "agreed"
    torch.testing.assert_close(_weights(folder, 0, 12), _weights(folder, 1, 12), atol=0, rtol=0)
    assert ["agreement" in each for each in records(folder / "out", 0)] == [False] * 8 + [True]
    assert [each["nodes"] for each in summary(folder / "out")["models"]] == [[0, 1]]


@pytest.mark.slow
def test_a_node_that_finds_a_smaller_batch_stays_in_step(trained):
    """Node 1 has mixed once when it starts again, and then needs five steps for each epoch."""
    root, results = trained
    assert results == [(8, 16), (7, 15)]
    for rank in (0, 1):
        assert [each["mixed"] for each in records(root / "auto" / "out", rank)] == [[1 - rank]] * 4


def _network(folder, nodes):
    (folder / "peers.txt").write_text("".join(f"127.0.0.1:{free_port()}\n" for _ in range(nodes)))
    return {"peers": folder / "peers.txt", "rank": 0, "out": folder / "out"}


@pytest.mark.slow
def test_a_new_trainer_resumes_after_an_exception_in_the_same_process(tmp_path):
    """From a checkpoint as release 0.1.0 wrote them, and then from the very last."""
    options, steps = _network(tmp_path, 1), {"max_steps": 14, "save_steps": 6}
    broken, _ = _trainer(0, options, tmp_path, kind=Hungry, **steps)
    broken.model.patience = 9
    with pytest.raises(RuntimeError, match="out of memory"):
        broken.train()
    assert len(records(options["out"], 0)) == 2
    (tmp_path / "0" / "checkpoint-6" / "peerfl.safetensors").unlink()
    for rounds in ([1, 2, 3], []):
        trainer, callback = _trainer(0, options, tmp_path, **steps)
        trainer.train(resume_from_checkpoint=True)
        assert [record["round"] for record in callback.records] == rounds
        assert [record["round"] for record in records(options["out"], 0)] == [0, 1, 2, 3]
        final = load_file(options["out"] / "node-0" / "model.safetensors")
        torch.testing.assert_close(final, _weights(tmp_path, 0, 14), atol=0, rtol=0)


@pytest.mark.slow
def test_a_resume_that_nobody_joins_leaves_the_finished_run(trained, tmp_path):
    folder = shutil.copytree(trained[0] / "epoch", tmp_path / "epoch")
    options = _network(folder, 2) | {"run_id": "epoch", "timeout": 0.2, "max_wait": 0.2}
    before = contents(options["out"])
    trainer, _ = _trainer(0, options, folder, num_train_epochs=4)
    with pytest.raises(peerfl.PeerflError, match="neighbour"):
        trainer.train(resume_from_checkpoint=f"{folder}/0/checkpoint-4")
    assert contents(options["out"]) == before


@pytest.mark.slow
def test_a_resume_into_a_new_folder_waits_for_a_neighbour_before_it_trains(trained, tmp_path):
    options = _network(tmp_path, 2) | {"run_id": "epoch", "timeout": 0.2, "max_wait": 0.2}
    trainer, _ = _trainer(0, options, tmp_path, num_train_epochs=4)
    with pytest.raises(peerfl.PeerflError, match="neighbour"):
        trainer.train(resume_from_checkpoint=f"{trained[0]}/epoch/0/checkpoint-4")
    assert trainer.state.global_step == 4
    assert not records(options["out"], 0)


@pytest.mark.slow
def test_an_extension_that_is_refused_leaves_the_finished_run(tmp_path):
    options = _network(tmp_path, 1) | {"checkpoint_every": 0}
    _trainer(0, options, tmp_path, max_steps=8)[0].train()
    before = contents(options["out"])
    with pytest.raises(peerfl.InputError, match="no checkpoint of its last round"):
        _trainer(0, options, tmp_path, max_steps=16)[0].train(resume_from_checkpoint=True)
    assert contents(options["out"]) == before


class Lossless(Classifier):
    def forward(self, x, labels):
        return {"logits": super().forward(x, labels)["logits"]}


@pytest.mark.slow
def test_a_model_that_peerguard_cannot_try_is_told_to_bring_a_score(tmp_path):
    options = _network(tmp_path, 1)
    with pytest.raises(peerfl.InputError, match="give the PeerCallback a score="):
        _trainer(0, options, tmp_path, kind=Lossless)[0].train()


@pytest.mark.slow
@pytest.mark.parametrize(("local_rank", "index"), [(0, 0), (1, 1), (4, 1)])
def test_own_process_gives_each_node_one_gpu(monkeypatch, tmp_path, local_rank, index):
    """Of three made-up GPUs."""
    from accelerate import PartialState
    from transformers import TrainingArguments

    from peerfl.hf import own_process

    chosen, gpu = [], torch.device("cuda", index)
    monkeypatch.setattr(PartialState, "_shared_state", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    with monkeypatch.context() as torchrun:
        for name, value in {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": 5}.items():
            torchrun.setenv(name, str(value))
        with own_process():
            arguments = TrainingArguments(tmp_path)
        assert os.environ["LOCAL_RANK"] == str(local_rank)
    assert (arguments.device, PartialState().device, chosen[-1]) == (gpu, gpu, gpu)
    assert (arguments.n_gpu, arguments.world_size) == (1, 1)
    assert TrainingArguments(tmp_path).n_gpu == 3
