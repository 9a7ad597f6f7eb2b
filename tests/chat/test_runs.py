"""From conversations to an export that answers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import pipeline

import peerfl
from peerfl.learning.evaluation import evaluate
from tests.support import checkpoints
from tests.support.chats import OPPOSITES, chat_model, learner_on, pairs, talk, write_jsonl
from tests.support.harness import flags
from tests.support.tables import command

pytestmark = pytest.mark.slow
ALL = {"precision": "bf16", "gradient_accumulation": 2, "gradient_checkpointing": True}
ALL |= {"warmup": 0.3, "schedule": "cosine", "keep_optimizer": True, "lora": 2}


@pytest.fixture
def job(tmp_path):
    """Two sites, each with its own format."""
    write_jsonl(tmp_path / "site-0.jsonl", pairs(60))
    rows = ({"messages": talk(*each.values())} for each in pairs(60, seed=1))
    write_jsonl(tmp_path / "site-1.jsonl", rows)
    files = {"dataset": str(tmp_path / "site-{rank}.jsonl"), "out": tmp_path / "run"}
    return files | {"model": chat_model(tmp_path / "m"), "nodes": 2, "rounds": 2, "threads": 1}


@pytest.mark.parametrize("way", ["whole", "plain", "adapter", "merged", "t5"])
def test_the_export_gives_the_answers_and_stops(tmp_path, job, way):
    options = {"lr": 0.02, "rounds": 3, "local_steps": 25, "compare_alone": False}
    if way in ("adapter", "merged"):
        options |= {"lora": 8, "model": chat_model(tmp_path / "wide", initializer_range=0.3)}
    elif way != "whole":
        family = "t5" if way == "t5" else "llama"
        options["model"] = chat_model(tmp_path / way, family, None, decoder_start_token_id=1)
    out, folder = peerfl.simulate(**job | options).out, tmp_path / "export"
    for path in tmp_path.glob("site-*"):
        path.unlink()
    command("export", out, "--to", folder, *["--merge"] * (way == "merged"))

    assert command("generate", folder, "--prompt", "poor") == "fine\n"
    rows = [{"prompt": word} for word in OPPOSITES] + [{"messages": talk("poor", "wrong")}]
    asked, answers = write_jsonl(tmp_path / "asked.jsonl", rows), tmp_path / "answers.jsonl"
    command("generate", folder, asked, "--to", answers)
    assert list(map(json.loads, answers.read_text().splitlines())) == [
        {"row": row, "prompt": word, "completion": OPPOSITES[word]}
        for row, word in enumerate([*OPPOSITES, "poor"], 1)
    ]
    if way != "t5":  # transformers has no pipeline for it
        (reply,) = pipeline("text-generation", str(folder))(talk("great"), do_sample=False)
        assert reply["generated_text"][-1]["content"].strip() == "awful"


def test_generate_continues_plain_text_and_loses_no_file(tmp_path):
    model = chat_model(tmp_path / "m")
    options = {"target": None, "lora": 2, "lr": 0.05, "local_steps": 3}
    checkpoints.train(tmp_path, model, **options)
    folder, short = tmp_path / "model", ["--max-new-tokens", 3]
    expected = pipeline("text-generation", str(folder))(
        "poor", do_sample=False, max_new_tokens=3, return_full_text=False
    )[0]["generated_text"]
    assert command("generate", folder, "--prompt", "poor", *short).strip() == expected.strip()

    (prompts := tmp_path / "prompts.txt").write_text("poor\ngreat\n")
    kept = Path(write_jsonl(tmp_path / "kept.jsonl", pairs(2)))
    assert "would be lost" in command("generate", folder, prompts, "--to", kept, status=2)
    assert "overwrite" in command("generate", folder, prompts, "--to", prompts, status=2)
    for _ in range(2):
        assert "2 answers" in command("generate", folder, prompts, "--to", tmp_path / "a", *short)
    assert "40 tokens" in command("generate", folder, "--prompt", "poor " * 40, status=2)
    assert "either" in command("generate", folder, status=2)


def test_real_processes_and_a_resumed_simulation_agree(bench, tmp_path, job):
    job |= ALL | {"compress": True, "batch_size": 4, "local_steps": 4, "horizon": 3}
    job |= {"model": chat_model(tmp_path / "d", attention_dropout=0.2)}
    bench.peerfl("run", *flags(**job | {"rounds": 3, "out": tmp_path / "real"}))
    peerfl.simulate(**job)
    result = peerfl.simulate(out=job["out"], resume=True, rounds=3)
    assert any(record["mixed"] for record in result.records(0))
    for rank in range(2):
        theirs = load_file(tmp_path / f"real/node-{rank}/model.safetensors")
        torch.testing.assert_close(result.state_dict(rank), theirs, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, ALL, {"family": "t5"}], ids=["plain", "all", "t5"])
def test_private_adapters_learn(tmp_path, job, options):
    family = options.get("family", "llama")
    model = chat_model(tmp_path / "p", family, initializer_range=0.3, decoder_start_token_id=1)
    job |= {"model": model, "epsilon": 50, "lr": 0.03, "local_steps": 4, "batch_size": 8}
    job |= {"lora": 2, "nodes": 1} | (ALL if options is ALL else {})
    result = peerfl.simulate(**job)
    ledger = json.loads((result.out / "node-0/privacy.json").read_text())
    training, step = ledger["mechanisms"]["training"], 8 * job.get("gradient_accumulation", 1)
    assert training["steps"] == 8
    assert training["sample_rate"] == pytest.approx(step / ledger["noisy_count"])

    learner = learner_on(tmp_path / "site-0.jsonl", model, lora=2)
    before = evaluate(learner, 0)["loss"]
    learner.module.load_state_dict(result.state_dict(0))
    assert evaluate(learner, 0)["loss"] < before
