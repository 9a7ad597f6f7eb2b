"""A new kind of job is one class and one entry in the list of kinds."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import peerfl
from peerfl import jobs
from peerfl.data.samples import DatasetSamples
from peerfl.export.folder import export


class LineJob(jobs.Job):
    """Points on a line through the origin, whose slope a file states."""

    @staticmethod
    def accepts(config):
        return config.dataset.endswith(".line.jsonl")

    def named_model(self):
        return nn.Linear(1, 1, bias=False)

    def shards(self, ranks):
        slope = json.loads(Path(self.config.dataset).read_text())
        samples = DatasetSamples([(x, slope * x) for x in torch.linspace(-1, 1, 64)[:, None]])
        return [(samples, samples) for _ in ranks]


@pytest.mark.slow
def test_a_registered_kind_trains_and_exports(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "KINDS", (LineJob, *jobs.KINDS))
    (file := tmp_path / "steep.line.jsonl").write_text("3")
    training = {"optimizer": "sgd", "lr": 0.5, "momentum": 0, "local_epochs": 3}
    peerfl.simulate(dataset=file, target="y", nodes=2, rounds=3, out=tmp_path / "run", **training)
    export(tmp_path / "run", tmp_path / "model")
    weights = load_file(tmp_path / "model" / "model.safetensors")
    assert weights["weight"].item() == pytest.approx(3, abs=0.05)
