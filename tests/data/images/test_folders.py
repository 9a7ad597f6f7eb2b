"""What is made of real folders: their classes, their clutter, and each node's pictures."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from peerfl import InputError
from peerfl.config import settings
from peerfl.data.images.site import SiteFolders
from peerfl.results.failures import read_failure, record_failure
from peerfl.results.folder import NodeFolder
from tests.support.pictures import write_pictures

PRIVATE = {"epsilon": 3, "lora": 2, "classes": "blue,green,red"}


@pytest.fixture
def photos(tmp_path):
    return write_pictures(tmp_path / "photos", 10)


def folders(dataset, **options):
    return SiteFolders(settings.gather(None, {"dataset": str(dataset), "nodes": 1} | options))


def corner(picture, return_tensors):
    """A processor whose output tells the pictures apart."""
    return {"pixel_values": torch.tensor(np.asarray(picture)[:2, :2].reshape(1, -1))}


def contents(samples):
    inputs, targets = samples.batch(np.arange(len(samples)))
    return set(zip(map(tuple, inputs["pixel_values"].tolist()), targets.tolist(), strict=True))


def shards(dataset, **options):
    site = folders(dataset, **options)
    return [[*map(contents, each)] for each in site.shards(range(site.config.nodes), corner)]


def test_clutter_is_left_out_and_counted(photos):
    picture = photos / "red" / "patient-0.png"
    for name in ("red/2024/may/A.PNG", "loose.png", ".cache/a.png", "__MACOSX/red/a.png"):
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(picture, photos / name)
    for name in (".DS_Store", "red/._a.jpg", "red/Thumbs.db", "red/notes.txt", "blue/a.HEIC"):
        (photos / name).write_text("no picture")
    (photos / "pink").mkdir()
    (photos / "red" / "up").symlink_to(photos)
    site = folders(photos)
    assert site.schema.classes == ("blue", "green", "red")
    assert list(site.describe([0])) == [
        "photos: 31 pictures (blue 10, green 10, red 11); left out 1 picture in no subfolder, "
        "2 other files (.heic, .txt), 1 subfolder without pictures (pink)"
    ]
    assert sum(map(len, site.shards([0], corner)[0])) == 31


def test_nodes_divide_a_folder_and_hold_out_each_class_alike(photos):
    ((train, test),) = shards(photos)
    assert Counter(label for _, label in test) == {0: 2, 1: 2, 2: 2}
    parts = [part for shard in shards(photos, nodes=3, partition="dirichlet:1") for part in shard]
    assert sum(map(len, parts)) == 30
    assert set().union(*parts) == train | test
    assert [*map(len, shards(photos, max_samples=4)[0])] == [4, 4]


def test_sites_may_lack_a_class_and_spell_one_differently(tmp_path):
    write_pictures(tmp_path / "site-0", classes=["red", "green"])
    write_pictures(tmp_path / "site-1", classes=["RED", "Blue"])
    options = {"nodes": 2, "test_data": write_pictures(tmp_path / "test", 1)}
    assert folders(tmp_path / "site-{rank}", **options).schema.classes == ("Blue", "green", "red")
    found = shards(tmp_path / "site-{rank}", **options)
    assert [Counter(label for _, label in train) for train, _ in found] == [
        {1: 8, 2: 8},
        {0: 8, 2: 8},
    ]
    assert [len(test) for _, test in found] == [3, 3]


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["train/a", "train/b", "test/a"], {}, r"--dataset \S+/train --test-data \S+/test"),
        (["Testing", "Training"], {}, r"--dataset \S+/Training --test-data \S+/Testing"),
        (["seg_train/a", "unlabelled"], {}, "divided into seg_train, not"),
        (["a"], {}, "only the class 'a'"),
        (["."], {}, "needs a subfolder for each class.* 1 picture in no subfolder"),
        (["cat", "Cat"], {}, "'Cat' and 'cat'"),
        (["cat", "dogs"], {"classes": "cat,dog"}, "unknown class 'dogs'; did you mean 'dog'"),
        (["cat", "dog"], {"classes": "cat,Cat"}, "names a class twice"),
        ([], {}, "there is no folder"),
    ],
)
def test_a_layout_that_would_mislead_is_refused(names, options, message, photos, tmp_path):
    for name in names:
        (tmp_path / "odd" / name).mkdir(parents=True)
        shutil.copy(photos / "red" / "patient-0.png", tmp_path / "odd" / name)
    with pytest.raises(InputError, match=message):
        shards(tmp_path / "odd", **options)


def test_trains_may_be_a_class(photos):
    (photos / "red").rename(photos / "freight train")
    (photos / "green").rename(photos / "test strip")
    assert len(folders(photos).schema.classes) == 3
    (photos / "test strip").rename(photos / "green")
    (photos / "freight train").rename(photos / "train")
    assert folders(photos).schema.classes == ("blue", "green", "train")
    (photos / "blue").rename(photos / "test")
    assert shards(photos, classes="train,test,green")


def test_broken_pictures_at_any_site_are_named_but_not_stored(tmp_path, caplog):
    for rank in range(2):
        write_pictures(tmp_path / f"site-{rank}", 2)
    (tmp_path / "site-1/red/Ada's.jpg").write_text("no picture")
    (tmp_path / "site-1/red/Bob.jpg").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"red/Ada's.jpg.*\n.*red/Bob.jpg") as refusal:
        folders(tmp_path / "site-{rank}", nodes=2).shards([0], corner)
    (node := NodeFolder(tmp_path, 0)).path.mkdir()
    record_failure(node, refusal.value)
    assert ".jpg" not in read_failure(node).message
    assert "Bob.jpg" in caplog.text


def test_under_epsilon_no_picture_moves_another(photos):
    before = shards(photos, nodes=2, **PRIVATE)
    (photos / "blue" / "patient-0.png").unlink()
    (photos / "red" / "patient-9.png").rename(photos / "red" / "first.png")
    after = shards(photos, nodes=2, **PRIVATE)
    pairs = [pair for each in zip(before, after, strict=True) for pair in zip(*each, strict=True)]
    assert sum(len(old ^ new) for old, new in pairs) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": "fotos"}, "unknown dataset 'fotos'"),
        ({"dataset": "rows.xls"}, "save it as one"),
        ({"dataset": "data/rows.cvs", "target": "y"}, "save it as one"),
        ({"dataset": ""}, "unknown dataset"),
        ({"model": "mlp"}, "a folder of pictures needs --model hf://"),
        ({"target": "y"}, "--target needs a --dataset FILE"),
        ({"dataset": "site-{rank}", "partition": "iid"}, "a whole folder of its own"),
        ({"attack": "backdoor", "byzantine": 0.25}, "subclass peerfl.Backdoor"),
        (PRIVATE | {"classes": None}, "so it needs --classes"),
        (PRIVATE | {"lora": None}, "needs --lora"),
        (PRIVATE | {"partition": "dirichlet:1"}, "cannot account for --partition"),
    ],
)
def test_settings_that_do_not_apply_are_refused(options, message, photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    with pytest.raises(InputError, match=message):
        settings.gather(None, {"dataset": "photos"} | options)


def test_a_folder_alone_gets_a_pretrained_model_and_its_defaults(photos, tmp_path):
    (file := tmp_path / "run.yaml").write_text("dataset: photos")
    config = settings.gather(file, {})
    assert (config.dataset, config.model) == (str(photos), "hf://microsoft/resnet-18")
    assert (config.rule, config.optimizer, config.lr) == ("peerguard", "adamw", 1e-4)
