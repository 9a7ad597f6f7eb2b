"""A folder of pictures, from the first round to the predictions."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sklearn.metrics import accuracy_score

import peerfl
from peerfl.build import make_parameters
from peerfl.config import settings
from peerfl.jobs import make_job
from peerfl.learning.replica import make_replica
from peerfl.topology import Topology
from tests.support.checkpoints import checkpoint
from tests.support.pictures import COLOURS, vision_checkpoint, write_pictures
from tests.support.tables import command, read_csv

pytestmark = pytest.mark.slow


def job(folder, family="vit", **options):
    return {
        "model": vision_checkpoint(folder / "base", family),
        "dataset": str(write_pictures(folder / "photos", 12)),
        "out": folder / "run",
        **{"nodes": 2, "rounds": 2, "settle": 0, "lr": 0.01, "threads": 1, "compare_alone": False},
    } | options


def stored_bytes(*folders):
    return b"".join(p.read_bytes() for each in folders for p in each.rglob("*") if p.is_file())


@pytest.mark.parametrize(
    ("family", "options", "flags"),
    [
        ("vit", {"compress": True}, []),
        ("vit", {"lora": 2}, []),
        ("resnet", {}, []),
        ("resnet", {"lora": 2}, []),
        ("resnet", {"lora": 2}, ["--merge"]),
    ],
)
def test_the_run_predict_and_the_pipeline_agree(family, options, flags, tmp_path):
    tested, model = write_pictures(tmp_path / "test", 3, seed=1), tmp_path / "model"
    result = peerfl.simulate(**job(tmp_path, family, test_data=tested, batch_size=4, **options))
    shutil.rmtree(tmp_path / "photos")
    command("report", result.out)
    command("export", result.out, "--to", model, "--rank", 0, *flags)
    command("predict", model, tested, "--to", tmp_path / "out.csv")
    rows = read_csv(tmp_path / "out.csv")
    actual = [row["file"].partition("/")[0] for row in rows]
    shares = [[float(row[f"probability_{name}"]) for name in COLOURS] for row in rows]
    last = result.records(0)[-1]
    assert last["accuracy"] == accuracy_score(actual, [row["prediction"] for row in rows]) > 0.6
    chances = [float(row[f"probability_{name}"]) for row, name in zip(rows, actual, strict=True)]
    assert last["loss"] == pytest.approx(-np.log(chances).mean(), abs=1e-4)

    classify = transformers.pipeline("image-classification", str(model))
    for row, expected in zip(rows, shares, strict=True):
        found = {each["label"]: each["score"] for each in classify(str(tested / row["file"]))}
        assert [found[name] for name in COLOURS] == pytest.approx(expected, abs=1e-5)
    figures = json.loads((result.out / "node-0" / "evaluation.json").read_text())
    assert [(each["name"], each["test_rows"]) for each in figures["classes"]] == [
        (name, 3) for name in COLOURS
    ]
    assert b"patient-" not in stored_bytes(result.out, model)


def test_predict_takes_any_names_and_leaves_nothing_if_a_picture_is_broken(tmp_path):
    command("export", peerfl.simulate(**job(tmp_path, nodes=1)).out, "--to", tmp_path / "model")
    (new := tmp_path / "new").mkdir()
    for name in ("007.PNG", "=1+1.png", 'a,"b".png'):
        shutil.copy(tmp_path / "photos/red/patient-0.png", new / name)
    arguments = ("predict", tmp_path / "model", new, "--to", out := tmp_path / "out.csv")
    for _ in range(2):  # the second replaces the first
        command(*arguments)
    assert [row["file"] for row in read_csv(out)] == ["007.PNG", "'=1+1.png", 'a,"b".png']
    out.unlink()
    (new / "z.jpg").touch()
    assert "z.jpg" in command(*arguments, status=2)
    assert not out.exists()


def test_a_resume_is_exact_and_notices_other_pictures(tmp_path):
    options = job(tmp_path, "resnet", lora=2, horizon=2)
    whole = peerfl.simulate(**options | {"out": tmp_path / "whole"})
    peerfl.simulate(**options | {"rounds": 1})
    picture, moved = tmp_path / "photos/red/patient-9.png", tmp_path / "photos/red/0.png"
    picture.rename(moved)
    with pytest.raises(peerfl.InputError, match="whose contents were not"):
        peerfl.simulate(out=options["out"], resume=True, rounds=2)
    moved.rename(picture)
    (tmp_path / "photos/red/notes.txt").touch()
    resumed = peerfl.simulate(out=options["out"], resume=True, rounds=2)
    torch.testing.assert_close(resumed.state_dict(0), whole.state_dict(0), rtol=0, atol=0)


def test_a_private_run_keeps_nothing_of_the_pictures(tmp_path):
    classes = {"classes": "red,green,blue,pink"}
    result = peerfl.simulate(**job(tmp_path, "resnet", lora=2, epsilon=8, rounds=1, **classes))
    assert json.loads((result.out / "inputs.json").read_text())["sha256"].keys() == {"model"}
    assert not list(result.out.rglob("evaluation.json"))
    assert b"patient-" not in stored_bytes(result.out)
    base, trained = load_file(tmp_path / "base/model.safetensors"), result.state_dict(0)
    assert (statistics := [name for name in base if ".running_" in name])
    assert all(trained[f"base_model.model.{name}"].equal(base[name]) for name in statistics)


def test_the_handshake_names_other_classes_and_another_processor(tmp_path):
    def parameters(name, held, processing=None, **options):
        model = vision_checkpoint(tmp_path / f"{name}-base", **processing or {})
        dataset = str(write_pictures(tmp_path / name, 1, held))
        config = settings.gather(None, {"model": model, "dataset": dataset} | options)
        replica = make_replica(config, make_job(config).model(0), "cpu")
        return make_parameters(config, replica, Topology.of(config))

    def difference(*arguments, **options):
        return ours.difference(parameters(*arguments, **options).digests())

    ours = parameters("ours", ["blue", "red"])
    assert difference("capitals", ["Blue", "RED"]) is None
    assert difference("lacking", ["red"], classes="blue,red") is None
    assert "classes is blue,red here); give every site" in difference("other", ["green", "red"])
    assert "image processor" in difference("darker", ["blue", "red"], {"image_mean": [0.4] * 3})


def test_a_model_for_text_is_refused_with_one_to_use(tmp_path):
    with pytest.raises(peerfl.InputError, match=r"does not classify pictures; use .*resnet-18"):
        peerfl.simulate(**job(tmp_path, model=checkpoint(tmp_path / "text", "bert")))
