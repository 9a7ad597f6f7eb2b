"""Each job's defaults, wherever the settings travel, and the pairs that are refused."""

import pytest

from peerfl import Config, InputError
from peerfl.config import settings
from peerfl.sweep.folder import SweepFolder
from peerfl.sweep.grid import read_grid

TABLE = {"dataset": "/data/t.csv", "target": "y"}
TEXT = TABLE | {"model": "hf://maker/model", "text": "say"}


def training(config):
    return config.optimizer, config.lr, config.weight_decay, config.batch_size


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("sgd", 0.03, 5e-4, 32)),
        (TABLE, ("adamw", 3e-3, 0.01, 32)),
        (TABLE | {"optimizer": "sgd"}, ("sgd", 0.01, 5e-4, 32)),
        (TEXT, ("adamw", 1e-4, 0.01, 16)),
        (TEXT | {"lora": 8}, ("adamw", 5e-4, 0.01, 16)),
        (TEXT | {"optimizer": "SGD"}, ("sgd", 1e-3, 0.01, 16)),
        (TEXT | {"optimizer": "sgd", "lr": 0.03, "batch_size": 32}, ("sgd", 0.03, 0.01, 32)),
    ],
)
def test_defaults_and_explicit_values_survive_a_resume(tmp_path, options, expected):
    config = settings.gather(None, options)
    assert training(config) == training(Config(**options)) == expected
    settings.save(config, tmp_path)
    for again in (options, {}):
        resumed = settings.gather(None, again | {"out": tmp_path, "resume": True})
        assert training(resumed) == expected


def test_a_default_follows_the_job_when_a_config_is_extended():
    assert Config(**Config(**TEXT).model_dump(exclude_unset=True), lora=4).lr == 5e-4


def test_a_sweep_remembers_a_value_that_is_another_jobs_default(tmp_path):
    file = tmp_path / "grid.yaml"
    file.write_text("dataset: t.csv\ntarget: y\ngrid:\n  - lr: [0.03]\n  - seed: [0]\n")
    folder = SweepFolder(tmp_path / "out")
    with folder.claim(read_grid(file).cells):
        assert [cell.config.lr for cell in folder.cells()] == [0.03, 3e-3]


def test_paths_are_relative_to_the_file_and_classes_may_be_a_list(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "run.yaml").write_text(
        "model: hf://base\ndataset: Site-{rank}.CSV\ntarget: y\nclasses: [no, 'yes, often', 1]\n"
    )
    config = settings.gather(tmp_path / "run.yaml", {})
    assert config.pretrained == str(tmp_path / "base")
    assert config.dataset == str(tmp_path / "Site-{rank}.CSV") and config.file_per_node
    assert config.class_names == ("no", "yes, often", "1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "y"}, "--target needs a --dataset FILE"),
        ({"model": "hf://x"}, "needs a --dataset FILE"),
        ({"model": "maker/model"}, "write hf://maker/model"),
        ({"dataset": "t.xls"}, "not a .csv"),
        ({"dataset": "t.csv"}, "a table needs --target"),
        ({"dataset": "t.txt"}, "is for a language model"),
        (TABLE | {"lora": 4}, "--lora needs --model hf://"),
        (TABLE | {"model": "lstm"}, "cannot read a table"),
        (TABLE | {"classes": "one"}, "two or more"),
        (TABLE | {"attack": "backdoor", "byzantine": 0.3}, "built-in datasets only"),
        (TABLE | {"dataset": "t{rank}.csv", "partition": "iid"}, "--partition does not apply"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(InputError, match=message):
        settings.gather(None, options)
