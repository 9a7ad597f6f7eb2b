"""Every rule, attack and option gives on a GPU what it gives on the CPU, up to rounding."""

from contextlib import nullcontext
from pathlib import Path

import pytest
from torch.utils.data import TensorDataset

from peerfl.config.names import ATTACKS, RULES
from tests.cuda.device import REAL, gpu, real_only
from tests.support import checkpoints, rig, trigger_code
from tests.support.chats import chat_model, pairs, write_jsonl
from tests.support.pictures import vision_checkpoint, write_pictures
from tests.support.rig import plug
from tests.support.tables import command, patients, read_csv, write_csv

pytestmark = pytest.mark.slow

# Placement shows in the smallest runs, but rounding needs some size.
IMAGES = {"dataset": "demo", "model": "mlp"}
IMAGES |= {"max_samples": 96} if REAL else {"max_samples": 16, "rounds": 2}
TINY = {"model": plug("batch_norm"), "sketch_size": 32, "rounds": 2, "batch_size": 65}
JOB = IMAGES if REAL else TINY
THREAT = {"nodes": 5, "byzantine": 0.2, "attack": "reverse", "attack_scale": 0.1}
OWN = {name: f"{Path(trigger_code.__file__)}:{name}" for name in ("model", "data", "Spike")}


def simulate(out, device, **options):
    with gpu() if device == "cuda" else nullcontext():
        return rig.simulate(out, device=device, **{"rule": "sketchguard"} | options)


def compare(folder, tolerance=1e-3, **options):
    """Checks the verdicts, the bytes and the loss, and returns the run on the GPU."""
    cpu, cuda = (simulate(folder / name, device=name, **options) for name in ("cpu", "cuda"))
    for rank in set(cpu.summary["nodes_seen"]) - set(cpu.summary["byzantine_nodes"]):
        for ours, theirs in zip(cuda.records(rank), cpu.records(rank), strict=True):
            assert ours["mixed"] == theirs["mixed"]
            assert ours["bytes_received"] == pytest.approx(theirs["bytes_received"], rel=tolerance)
            assert ours["loss"] == pytest.approx(theirs["loss"], rel=tolerance)
    return cuda


def describe(options):
    return ",".join(f"{key}={str(value).rpartition(':')[2]}" for key, value in options.items())


@pytest.mark.parametrize("rule", RULES)
def test_a_rule(tmp_path, rule):
    compare(tmp_path, **JOB, **THREAT, rule=rule)


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("omniscient", [False, pytest.param(True, marks=real_only)])
def test_an_attack(tmp_path, attack, omniscient):
    job = IMAGES if attack in ("backdoor", "neurotoxin", "adaptive-backdoor") else JOB
    omniscient |= attack == "echo"  # which is refused otherwise
    compare(tmp_path, **job, nodes=4, byzantine=0.5, attack=attack, omniscient=omniscient)


@pytest.mark.parametrize(
    "options",
    [
        {"pull_budget": 1},
        {"pull_budget": 2, "rule": "peerguard", "attack": "splinter", "attack_scale": 1},
        {"wire_bits": 8},
        {"wire_dtype": "float16", "max_pulls": 2, "reciprocal": True},
        {"radius": "travel", "weigh": "samples", "rule": "peerguard", "settle": 1},
        {"rule": "trimmed-mean", "nnm": True},
        {"verify": "sketch", "fallback": "nearest", "init": "independent"},
        {"optimizer": "adamw", "lr": 1e-4, "keep_optimizer": True, "schedule": "cosine"},
        {"personal": "*bias", "clip_grad": 1},
        {"gradient_accumulation": 2, "batch_size": 22},
        {"attack": "alie", "omniscient": True},
        {"attack": "search", "omniscient": True, "rule": "peerguard"},
        {"rule": "peerguard", "outer_momentum": 0.5, "logit_adjustment": True, "settle": 0},
    ],
    ids=describe,
)
def test_an_option(tmp_path, options):
    compare(tmp_path, 0.01, **JOB | THREAT | options)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"model": "tiny"}, marks=real_only),
        {"anti_backdoor": True, "attack": "backdoor", "trigger": "blend", "attack_scale": 1},
        {"attack": "backdoor", "trigger": "split", "attack_scale": 1},
        {"anti_backdoor": True, "attack": "adaptive-backdoor", "rule": "peerguard"},
        pytest.param(
            {"anti_backdoor": True, "attack": "backdoor", "model": "tiny", "wire_bits": 4},
            marks=real_only,
        ),
    ],
    ids=describe,
)
def test_an_option_for_images(tmp_path, options):
    compare(tmp_path, 0.01, **IMAGES | THREAT | options)


def test_compression(tmp_path):
    """One rounding that falls the other way changes a value by a whole step."""
    compare(tmp_path, 0.05, **IMAGES, compress=True)


@pytest.mark.parametrize("model", ["batch_norm", "bfloat16", "channels_last", "frozen", "tied"])
@pytest.mark.parametrize("options", [{}, {"pull_budget": 1}], ids=describe)
def test_a_users_model(tmp_path, model, options):
    compare(
        tmp_path, 0.05 if model == "bfloat16" else 1e-3, **TINY | {"model": plug(model)}, **options
    )


def test_the_hint_at_personal_layers(tmp_path, caplog):
    def opposed(rank, nodes):
        parts = (part.tensors for part in trigger_code.data(rank, nodes))
        return tuple(TensorDataset(x, (y + rank) % 4) for x, y in parts)

    simulate(tmp_path, "cuda", model=OWN["model"], dataset=opposed, rule="fedavg", rounds=5, lr=0.1)
    assert "--personal" in caplog.text


@real_only
def test_a_users_backdoor_is_caught(tmp_path):
    options = {"model": OWN["model"], "dataset": OWN["data"], "attack": OWN["Spike"]}
    run = compare(tmp_path, 0.01, **options, nodes=5, byzantine=0.2, rounds=6, anti_backdoor=True)
    assert run.summary["byzantine_accepted_rate"] < 0.5
    command("report", run.out)


@real_only
def test_a_recurrent_model_is_judged_and_searched(tmp_path):
    rows = (f'{4 * (i % 2)},{i},d,q,u{i % 9},"{["bad", "good"][i % 2]} day"\n' for i in range(300))
    (tmp_path / "tweets.csv").write_text("".join(rows))
    options = {"dataset": "sent140", "data_dir": tmp_path, "model": "lstm", "partition": "iid"}
    options |= {"rule": "peerguard", "anti_backdoor": True, "optimizer": "adam", "lr": 0.005}
    run = simulate(tmp_path / "run", "cuda", **options, attack="ascent", byzantine=0.34)
    assert run.summary["honest_accuracy"] > 0.9


@pytest.mark.parametrize(
    "options",
    [
        {"rule": "peerguard", "anti_backdoor": True, "radius": "travel"},
        {"rule": "peerguard", "pull_budget": 2, "keep_optimizer": True, "outer_momentum": 0.5},
        {"model": plug("bfloat16"), "dataset": plug("blobs")},
        {"attack": "stale", "attack_scale": None, "optimizer": "adam", "lr": 1e-4},
    ],
    ids=describe,
)
def test_a_run_goes_on_from_its_checkpoints_on_either_device(tmp_path, options):
    options = JOB | THREAT | {"nodes": 3, "byzantine": 0.34, "horizon": 3} | options
    whole = simulate(tmp_path / "whole", "cpu", **options | {"rounds": 3})
    for rounds, device in enumerate(["cuda", "cuda", "cpu"], start=1):
        parts = simulate(
            tmp_path / "parts", device, **options | {"rounds": rounds}, resume=rounds > 1
        )
    assert parts.summary["honest_loss"] == pytest.approx(whole.summary["honest_loss"], rel=0.01)


@pytest.mark.parametrize("target", ["risk", "cost"])
def test_a_table_ships_to_a_cpu(tmp_path, target):
    table = write_csv(tmp_path / "t.csv", patients(600), ["age", "city", target])
    options = {"dataset": str(table), "target": target, "rule": "peerguard", "rounds": 2}
    run = compare(tmp_path, 0.01, **options, model=None, settle=1)
    command("export", run.out, "--to", tmp_path / "model")
    command("predict", tmp_path / "model", table, "--to", tmp_path / "out.csv")
    assert len(read_csv(tmp_path / "out.csv")) == 600


def compare_texts(folder, model, **options):
    table = write_csv(folder / "t.csv", checkpoints.texts(30))
    files = {"dataset": str(table), "text": "text", "nodes": 2, "rounds": 2}
    run = compare(folder, 0.01, model=model, **files, **options)
    command("export", run.out, "--to", folder / "model")  # with no stand-in, as on a laptop


GPT2 = {"family": "gpt2", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


@pytest.mark.parametrize(
    "options",
    [
        {"rule": "peerguard"},
        {"target": "label", "lora": 2, "pull_budget": 1},
        {"target": "label", "anti_backdoor": True},
        {"target": "stars", "wire_bits": 8},
    ],
    ids=describe,
)
def test_a_hugging_face_model(tmp_path, options):
    compare_texts(tmp_path, checkpoints.checkpoint(tmp_path / "base", **GPT2), **options)


@pytest.mark.parametrize("family", ["xlnet", "bart"])
def test_a_model_whose_batches_are_split_for_padding(tmp_path, family):
    base = {"dropout": 0.0, "tokenizer": {"template": "<s> $A </s>"}}
    base |= {"summary_last_dropout": 0.0} if family == "xlnet" else {}
    compare_texts(
        tmp_path, checkpoints.checkpoint(tmp_path / "base", family, **base), target="label"
    )


@pytest.mark.parametrize(("target", "labels"), [("label", ["good", "bad"]), ("stars", ["stars"])])
def test_a_trained_head_is_kept(tmp_path, target, labels):
    head = {"head": "ForSequenceClassification", "id2label": dict(enumerate(labels))}
    compare_texts(tmp_path, checkpoints.checkpoint(tmp_path / "base", **head), target=target)


SHORT = {"nodes": 2, "rounds": 1, "settle": 0, "rule": "peerguard"}
THRIFTY = {"precision": "bf16", "gradient_accumulation": 2, "batch_size": 4}


@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=real_only), THRIFTY | {"lora": 2}], ids=describe
)
def test_instructions(tmp_path, options):
    talks = write_jsonl(tmp_path / "t.jsonl", pairs(40))
    compare(tmp_path, 0.02, model=chat_model(tmp_path / "base"), dataset=talks, **SHORT, **options)


@pytest.mark.parametrize(("family", "options"), [("vit", THRIFTY), ("resnet", {})])
def test_pictures(tmp_path, family, options):
    model, photos = vision_checkpoint(tmp_path / "base", family), write_pictures(tmp_path / "p")
    compare(tmp_path, 0.02, model=model, dataset=str(photos), **SHORT, **options)


def test_private_training_and_judging(tmp_path):
    run = simulate(tmp_path, "cuda", epsilon=20, nodes=2, rounds=1, settle=0, rule="peerguard")
    assert 0 < run.records(0)[0]["metrics"]["epsilon"] <= 20 and run.records(0)[0]["loss"] > 0
