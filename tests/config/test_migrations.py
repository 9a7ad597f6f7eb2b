"""Stored runs and sweeps keep their meaning when a default changes."""

import shutil
from pathlib import Path

import pytest

import peerfl
from peerfl.config import Config, migrations, settings
from peerfl.sweep import read_grid
from peerfl.sweep.folder import SweepFolder

DATA = Path(__file__).parents[1] / "released" / "data"
# 0.1.0 stored no key for the first three, and its sweeps none for the others.
IMPROVED = {"settle": 3, "schedule": "cosine", "clip_grad": 1.0, "lr": 0.5, "rule": "median"}


@pytest.fixture
def improve_defaults():
    """A function that changes the defaults, as a later release might, until the test ends."""
    with pytest.MonkeyPatch.context() as patch:

        def improve():
            for key, value in IMPROVED.items():
                patch.setattr(Config.model_fields[key], "default", value)
            Config.model_rebuild(force=True)
            assert Config().model_dump(include=set(IMPROVED)) == IMPROVED

        yield improve
    Config.model_rebuild(force=True)


def test_every_setting_has_a_value_for_the_files_that_lack_it():
    assert settings.validate(migrations.fill_in({})).model_fields_set == Config.model_fields.keys()


def test_stored_runs_mean_the_same(improve_defaults):
    runs = [path.parent for path in DATA.glob("**/config.yaml")]
    before = [settings.load(run).model_dump() for run in runs]
    improve_defaults()
    assert runs and [settings.load(run).model_dump() for run in runs] == before
    old = settings.load(DATA / "finished")
    assert (old.settle, old.schedule, old.clip_grad, old.radius) == (0, "constant", None, "norm")


@pytest.mark.slow
def test_an_interrupted_run_resumes_as_it_would_have(improve_defaults, tmp_path):
    def resumed(name):
        out = shutil.copytree(DATA / "interrupted-trust", tmp_path / name)
        return peerfl.simulate(out=out, resume=True).state_dict(0)

    before = resumed("before")
    improve_defaults()
    assert all(tensor.equal(before[name]) for name, tensor in resumed("after").items())


def test_a_stored_sweep_means_the_same(improve_defaults):
    improve_defaults()
    configs = [cell.config for cell in SweepFolder(DATA / "sweep").cells()]
    assert [config.rule for config in configs] == ["sketchguard", "fedavg", "sketchguard"]
    assert {(config.lr, config.settle, config.clip_grad) for config in configs} == {(0.03, 0, None)}


def test_a_cells_name_follows_its_values_and_not_the_defaults(improve_defaults):
    def names(**options):
        return {cell.name for cell in read_grid(DATA / "grid.yaml", **options).cells}

    before, explicit = names(), names(settle=3, schedule="cosine", clip_grad=1.0, lr=0.5)
    improve_defaults()
    assert names().isdisjoint(before)
    assert not names().isdisjoint(explicit)
