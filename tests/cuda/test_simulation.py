"""Every rule, attack and option gives on a GPU what it gives on the CPU, up to rounding."""

from pathlib import Path

import pytest
import torch

from peerfl.config.names import ATTACKS, RULES
from peerfl.learning import pretrained
from tests.support import trigger_code
from tests.support.rig import plug, simulate
from tests.support.tables import DISTILGPT2, command, patients, read_csv, reviews, write_csv

IMAGES = {"dataset": "demo", "model": "mlp", "max_samples": 96}
THREAT = {"nodes": 5, "byzantine": 0.2, "attack": "reverse", "attack_scale": 0.1}
OWN = {name: f"{Path(trigger_code.__file__)}:{name}" for name in ("model", "data", "Spike")}


def compare(folder, tolerance=1e-3, **options):
    """Checks the verdicts, the bytes and the loss, and returns the run on the GPU."""
    cpu, gpu = (simulate(folder / name, device=name, **options) for name in ("cpu", "cuda"))
    for rank in set(cpu.summary["nodes_seen"]) - set(cpu.summary["byzantine_nodes"]):
        for ours, theirs in zip(gpu.records(rank), cpu.records(rank), strict=True):
            assert ours["mixed"] == theirs["mixed"]
            assert ours["bytes_received"] == pytest.approx(theirs["bytes_received"], rel=tolerance)
            assert ours["loss"] == pytest.approx(theirs["loss"], rel=tolerance)
    return gpu


def describe(options):
    return ",".join(f"{key}={value}" for key, value in options.items())


@pytest.mark.parametrize("rule", RULES)
def test_a_rule(tmp_path, rule):
    compare(tmp_path, **IMAGES, **THREAT, rule=rule)


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("omniscient", [False, True])
def test_an_attack(tmp_path, attack, omniscient):
    compare(tmp_path, **IMAGES, nodes=5, byzantine=0.4, attack=attack, omniscient=omniscient)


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
        {"model": "tiny"},
        {"anti_backdoor": True, "attack": "backdoor", "trigger": "blend", "attack_scale": 1},
        {"anti_backdoor": True, "attack": "backdoor", "trigger": "split", "attack_scale": 1},
        {"anti_backdoor": True, "attack": "adaptive-backdoor", "rule": "peerguard"},
        {"anti_backdoor": True, "attack": "backdoor", "model": "tiny", "wire_bits": 4},
    ],
    ids=describe,
)
def test_an_option(tmp_path, options):
    compare(tmp_path, 0.01, **IMAGES | THREAT | options)


def test_compression(tmp_path):
    """One rounding that falls the other way changes a value by a whole step."""
    compare(tmp_path, 0.05, **IMAGES, compress=True)


@pytest.mark.parametrize("model", ["batch_norm", "bfloat16", "channels_last", "frozen", "tied"])
@pytest.mark.parametrize("options", [{}, {"pull_budget": 1}], ids=describe)
def test_a_users_model(tmp_path, model, options):
    compare(tmp_path, 0.05 if model == "bfloat16" else 1e-3, model=plug(model), **options)


def test_a_users_backdoor_is_caught(tmp_path):
    options = {"model": OWN["model"], "dataset": OWN["data"], "attack": OWN["Spike"]}
    run = compare(tmp_path, 0.01, **options, nodes=5, byzantine=0.2, rounds=6, anti_backdoor=True)
    assert run.summary["byzantine_accepted_rate"] < 0.5
    command("report", run.out)


def test_a_recurrent_model_is_judged_and_searched(tmp_path):
    rows = (f'{4 * (i % 2)},{i},d,q,u{i % 9},"{["bad", "good"][i % 2]} day"\n' for i in range(300))
    (tmp_path / "tweets.csv").write_text("".join(rows))
    options = {"dataset": "sent140", "data_dir": tmp_path, "model": "lstm", "partition": "iid"}
    options |= {"rule": "peerguard", "anti_backdoor": True, "optimizer": "adam", "lr": 0.005}
    run = simulate(tmp_path / "run", **options, attack="ascent", byzantine=0.34, device="cuda")
    assert run.summary["honest_accuracy"] > 0.9


@pytest.mark.parametrize("then", ["cuda", "cpu"])
@pytest.mark.parametrize(
    "options",
    [
        {"rule": "peerguard", "anti_backdoor": True, "radius": "travel"},
        {"rule": "peerguard", "pull_budget": 2, "keep_optimizer": True},
        {"attack": "stale", "attack_scale": None, "optimizer": "adam", "lr": 1e-4},
    ],
    ids=describe,
)
def test_a_run_goes_on_from_its_checkpoints_on_either_device(tmp_path, options, then):
    options = IMAGES | THREAT | options | {"horizon": 4}
    whole = simulate(tmp_path / "whole", **options, rounds=4, device="cuda")
    simulate(tmp_path / "parts", **options, rounds=2, device="cuda")
    parts = simulate(tmp_path / "parts", **options, rounds=4, device=then, resume=True)
    assert parts.summary["honest_loss"] == pytest.approx(whole.summary["honest_loss"], rel=0.01)


@pytest.mark.parametrize("target", ["risk", "cost"])
def test_a_table_ships_to_a_cpu(tmp_path, target):
    table = write_csv(tmp_path / "t.csv", patients(600), ["age", "city", target])
    run = compare(tmp_path, 0.01, dataset=str(table), target=target, model=None)
    command("export", run.out, "--to", tmp_path / "model")
    command("predict", tmp_path / "model", table, "--to", tmp_path / "out.csv")
    assert len(read_csv(tmp_path / "out.csv")) == 600


@pytest.mark.parametrize(
    "options",
    [
        {"rule": "peerguard"},
        {"target": "Mood", "lora": 2, "pull_budget": 1},
        {"target": "Mood", "anti_backdoor": True},
        {"target": "Stars", "wire_bits": 8},
    ],
    ids=describe,
)
def test_a_hugging_face_model(tmp_path, options):
    from transformers import GPT2Config, GPT2Model

    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    GPT2Model(GPT2Config(n_layer=1, n_embd=12, **no_dropout)).save_pretrained(tmp_path / "base")
    pretrained.load_tokenizer(DISTILGPT2).save_pretrained(tmp_path / "base")
    files = {"dataset": str(write_csv(tmp_path / "t.csv", reviews(60))), "text": "Review"}
    run = compare(tmp_path, 0.01, model=f"hf://{tmp_path}/base", **files, **options)
    command("export", run.out, "--to", tmp_path / "model")
