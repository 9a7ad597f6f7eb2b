"""A new kind of data is one class and one entry in the list of forms."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import peerfl
from peerfl import jobs
from peerfl.config import settings
from peerfl.config.jobs import FORMS, DataForm
from peerfl.data.samples import DatasetSamples
from peerfl.export.folder import export


class LineJob(jobs.Job):
    """Points on a line through the origin, whose slope a folder holds."""

    def named_model(self):
        return nn.Linear(1, 1, bias=False)

    def shards(self, ranks):
        slope = json.loads(Path(self.config.dataset, "slope").read_text())
        samples = DatasetSamples([(x, slope * x) for x in torch.linspace(-1, 1, 64)[:, None]])
        return [(samples, samples) for _ in ranks]


@pytest.fixture(autouse=True)
def registered(tmp_path, monkeypatch):
    (tmp_path / "Steep").mkdir()
    (tmp_path / "Steep" / "slope").write_text("3")
    monkeypatch.chdir(tmp_path)
    form = DataForm(os.path.isdir, f"{__name__}:LineJob", model="mlp", defaults={"lr": 0.5})
    FORMS.insert(0, form)
    yield
    FORMS.remove(form)


def test_its_path_is_relative_to_the_file_and_its_defaults_apply(tmp_path, monkeypatch):
    (file := tmp_path / "run.yaml").write_text("dataset: Steep")
    monkeypatch.chdir(tmp_path / "Steep")
    config = settings.gather(file, {})
    assert (config.dataset, config.lr) == (str(tmp_path / "Steep"), 0.5)


@pytest.mark.parametrize("options", [{"target": "y"}, {"model": "hf://maker/model"}])
def test_options_that_it_does_not_take_are_refused(options):
    with pytest.raises(peerfl.InputError, match="needs a --dataset FILE"):
        settings.gather(None, {"dataset": "Steep"} | options)


@pytest.mark.slow
def test_it_trains_resumes_and_exports(tmp_path):
    training = {"momentum": 0, "local_epochs": 3}
    peerfl.simulate(dataset="Steep", nodes=2, rounds=2, out=tmp_path / "run", **training)
    peerfl.simulate(rounds=3, out=tmp_path / "run", resume=True)
    export(tmp_path / "run", tmp_path / "model")
    weights = load_file(tmp_path / "model" / "model.safetensors")
    assert weights["weight"].item() == pytest.approx(3, abs=0.05)
