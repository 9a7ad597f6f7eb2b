"""Training that learns nothing, or wrecks the model, is named once, with what to change."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import peerfl
from peerfl.node.first_round import FirstRound
from peerfl.results.warnings import warnings_in
from tests.support.harness import blank_charts, flags, outcome
from tests.support.tables import command


def mlp():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))


def regressor():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))


def converged():
    model = nn.Linear(4, 2)
    model.weight.data = torch.tensor([[-30.0, 0, 0, 0], [30, 0, 0, 0]])
    return model


def with_batch_norm():
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 2))


def data_with(target, count=256):
    def data(rank, nodes):
        x = torch.randn(count, 4, generator=torch.Generator().manual_seed(rank))
        return (TensorDataset(x, target(x)),) * 2

    return data


signs = data_with(lambda x: (x[:, 0] > 0).long())
numbers = data_with(lambda x: x[:, 0] + x[:, 1])


def warned(out, **options):
    job = {"model": mlp, "dataset": signs, "nodes": 2, "rounds": 2, "rule": "fedavg"}
    peerfl.simulate(**job | {"out": out, "threads": 1, "compare_alone": False} | options)
    return "\n".join(warnings_in(out))


@pytest.mark.parametrize(
    "options, fault, advice",
    [
        ({"lr": 1e-7}, "hardly changes", "--lr 0.01"),
        ({"lr": 1e-8, "optimizer": "adamw"}, "hardly changes", "--lr 0.001"),
        ({"lr": 1e-7, "model": regressor, "dataset": numbers}, "hardly changes", "--lr 0.01"),
        ({"lr": 3, "optimizer": "adam", "model": regressor, "dataset": numbers}, "wrecks", "0.001"),
        ({"lr": 0.1, "weight_decay": 5, "local_steps": 100}, "all inputs alike", "--lr 0.01"),
    ],
)
def test_a_fault_is_named_once_and_kept(tmp_path, caplog, options, fault, advice):
    kept = warned(tmp_path, **options)
    assert fault in kept and advice in kept and caplog.text.count(": training ") == 1


def test_labels_that_the_inputs_do_not_predict_are_suspected(tmp_path):
    unrelated = data_with(lambda x: torch.arange(len(x)) % 2, count=2048)
    kept = warned(tmp_path, dataset=unrelated, model=lambda: nn.Linear(4, 2), lr=0.5)
    assert "If the inputs do predict the target" in kept


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"local_steps": 1, "rounds": 1},
        {"model": converged},
        {"model": regressor, "dataset": numbers},
        {"model": with_batch_norm, "dataset": data_with(lambda x: (x[:, 0] > 0).long(), count=1)},
        {"dataset": data_with(lambda x: torch.zeros(len(x), dtype=torch.long))},
        {"dataset": data_with(lambda x: (x[:, 0] > 2 * x[:, 1].roll(1)).long(), count=1024)},
        {"warmup": 0.9, "rounds": 3},
        {"attack": "gaussian", "byzantine": 0.5, "warmup": 0.5},
    ],
)
def test_sound_training_gets_no_warning(tmp_path, options):
    assert "training" not in warned(tmp_path, **options)


def test_the_warning_outlasts_a_resume_and_is_in_the_report(tmp_path, caplog):
    warned(tmp_path, lr=1e-7)
    assert "hardly changes" in warned(tmp_path, lr=1e-7, rounds=3, resume=True)
    assert caplog.text.count("hardly changes") == 1
    with blank_charts():
        command("report", tmp_path)
    assert "hardly changes" in (tmp_path / "report.html").read_text()


def test_watching_changes_no_bit_of_the_run(tmp_path, monkeypatch):
    warned(tmp_path / "watched", model=with_batch_norm)
    monkeypatch.setattr(FirstRound, "before_training", lambda *_: None)
    warned(tmp_path / "unwatched", model=with_batch_norm)
    assert outcome(tmp_path / "watched", 2) == outcome(tmp_path / "unwatched", 2)


@pytest.mark.slow
def test_a_private_run_keeps_no_warning_about_its_rows(tmp_path):
    assert "training" not in warned(tmp_path, lr=1e-7, epsilon=3, rounds=1)


@pytest.mark.parametrize("lr, fault", [(0.03, None), (1e-7, "hardly changes"), (1e30, "wrecks")])
def test_check_tries_training_and_writes_nothing(tmp_path, monkeypatch, lr, fault):
    monkeypatch.chdir(tmp_path)
    said = command("check", *flags(model=f"{__name__}:mlp", dataset=f"{__name__}:signs", lr=lr))
    assert "by step 40" in said and not list(tmp_path.iterdir())
    assert fault in said if fault else "Warning: training" not in said


def test_the_trial_of_check_ends_when_its_time_is_up(monkeypatch):
    monkeypatch.setattr("peerfl.check.training.SECONDS", 0)
    said = command("check", *flags(model=f"{__name__}:mlp", dataset=f"{__name__}:signs"))
    assert "by step 1\n" in said and "Warning: training" not in said
