"""Whatever head, tokenizer or architecture a checkpoint has. `pipeline` is the reference."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import peerfl
from tests.support.checkpoints import (
    TESTED,
    WORDS,
    chances,
    checkpoint,
    job,
    predictions,
    save_tokenizer,
    texts,
    train,
)
from tests.support.tables import command

pytestmark = pytest.mark.slow
CLASSIFIER, STILL = "ForSequenceClassification", 1e-12  # a learning rate that changes nothing
MARKED = {"template": "<s> $A </s>"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    options = {"classes": "good,bad,fair", "rows": texts(320), "lr": 0.01, "rounds": 2}
    assert train(folder, checkpoint(folder / "base"), max_length=8, **options)["accuracy"] == 1
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora": 2},
        {"classes": "new,fair,GOOD,bad"},
        {"max_length": 16},  # more than the export was trained with
    ],
)
def test_labels_keep_their_meaning_when_training_on(trained, tmp_path, options):
    assert train(tmp_path, f"hf://{trained}/model", lr=STILL, **options)["accuracy"] == 1
    assert [row["prediction"].lower() for row in predictions(tmp_path)] == [
        row["label"] for row in TESTED
    ]


def test_a_head_for_other_labels_is_not_kept(trained, tmp_path):
    rows = [row | {"label": row["label"][::-1]} for row in TESTED]
    classes = sorted({row["label"] for row in rows})
    record = train(
        tmp_path, f"hf://{trained}/model", rows=rows, tested=rows, lr=STILL, classes=classes
    )
    assert record["loss"] == pytest.approx(np.log(3), abs=0.2)


@pytest.mark.parametrize("family", ["bart", "roberta", "xlnet"])
def test_a_head_that_the_checkpoint_has_is_trained_beside_adapters(tmp_path, family):
    labels = dict(enumerate(["bad", "fair", "good"]))
    base = checkpoint(tmp_path / "base", family, CLASSIFIER, tokenizer=MARKED, id2label=labels)
    train(tmp_path, base, "--merge", lora=2)
    before, after = (load_file(tmp_path / each / "model.safetensors") for each in ("base", "model"))
    (head,) = (name for name, tensor in before.items() if tensor.shape == (3, 16))
    assert 0 < (after[head] - before[head]).abs().max() < 0.001  # one step from where it was


def test_a_stored_run_whose_head_was_frozen_is_exported_with_that_head(tmp_path):
    base = checkpoint(tmp_path / "base", "bart", CLASSIFIER, tokenizer=MARKED, num_labels=3)
    path = peerfl.simulate(**job(tmp_path, base, lora=2)).out / "node-0/model.safetensors"
    weights = {k: v for k, v in load_file(path).items() if "modules_to_save" not in k}
    save_file({k.replace(".original_module", ""): v for k, v in weights.items()}, path)
    command("export", tmp_path / "run", "--to", tmp_path / "model", "--merge")
    head = "classification_head.out_proj.weight"
    stored = weights[f"base_model.model.{head}".replace(".weight", ".original_module.weight")]
    assert load_file(tmp_path / "model/model.safetensors")[head].equal(stored)


@pytest.mark.parametrize("family", ["llama", "bert"])  # whose heads lack and have a bias
def test_a_regression_goes_on_in_its_own_units(tmp_path, family):
    first, second = tmp_path / "first", tmp_path / "second"
    train(first, checkpoint(tmp_path / "base", family), target="stars", lr=0.01)
    rows = texts(20, seed=2) if family == "bert" else None  # which scale otherwise
    train(second, f"hf://{first}/model", target="stars", rows=rows, lr=STILL)
    before, after = ([float(r["prediction"]) for r in predictions(f)] for f in (first, second))
    assert after == pytest.approx(before, abs=0.01)


@pytest.mark.parametrize(("sign", "lora"), [(1, None), (-1, 2)])
def test_the_label_of_a_head_without_a_bias_says_what_it_predicts(tmp_path, sign, lora):
    rows = [row | {"stars": sign * row["stars"]} for row in texts(16)]
    train(tmp_path, checkpoint(tmp_path / "base"), target="stars", rows=rows, lora=lora)
    for answer, row in zip(chances(tmp_path), predictions(tmp_path), strict=True):
        ((label, score),) = answer.items()
        name, offset = label.split(maxsplit=1)
        assert name == "stars"
        stated = float(row["prediction"]) + float(offset.replace(" ", ""))
        assert score == pytest.approx(stated, abs=1e-3)


def test_training_on_from_adapters_asks_for_a_merge(tmp_path):
    base = checkpoint(tmp_path / "base", head="ForCausalLM")
    for target in ("label", None):
        first = tmp_path / str(target)
        train(first, base, lora=2, target=target)
        with pytest.raises(peerfl.InputError, match=r"adapters.*--merge"):
            train(tmp_path / "second", f"hf://{first}/model", target=target)
        assert not (tmp_path / "second/run").exists()


SEGMENTS = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
ODD = {
    "another pad": {"pad_token_id": 0, "tokenizer": {"pad_token": None}},
    "a word for a pad": {"pad_token_id": 5},
    "a pad without an embedding": {"tokenizer": {"pad_token": "<new>"}},
    "no pad, no end": {"pad_token_id": None, "tokenizer": {"pad_token": None, "eos_token": None}},
    "pads on the left": {"family": "gpt2", "tokenizer": {"padding_side": "left"}},
    "positions after the pad": {"family": "roberta", "tokenizer": MARKED | {"pad_token": "<unk>"}},
    "answers last": {"family": "xlnet", "tokenizer": SEGMENTS | {"template": "$A </s> <s>:2"}},
    "counts ends": {"family": "bart", "tokenizer": MARKED},
    "reads padding": {"family": "convbert", "tokenizer": MARKED},
}


@pytest.mark.parametrize("name", ODD)
def test_no_answer_depends_on_its_batch(tmp_path, name):
    tested = [*TESTED, {"text": "awful </s> great", "label": "good", "stars": 0}]
    record = train(tmp_path, checkpoint(tmp_path / "base", **ODD[name]), tested=tested, lr=0.01)
    alone = chances(tmp_path, tested)
    right = [each[row["label"]] for each, row in zip(alone, tested, strict=True)]
    assert record["loss"] == pytest.approx(-np.log(right).mean(), abs=2e-6)
    for each, row in zip(alone, predictions(tmp_path), strict=True):
        assert float(row["probability"]) == pytest.approx(max(each.values()), abs=6e-5)
    if name != "reads padding":
        together = chances(tmp_path, batch_size=len(TESTED))
        assert together == [pytest.approx(each, abs=1e-5) for each in alone[:-1]]


def test_the_pad_of_a_model_of_text_and_images_is_in_its_text_settings(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text = {"vocab_size": len(WORDS), "pad_token_id": 0, "head_dim": 8, "num_key_value_heads": 1}
    config = transformers.Gemma3Config(
        text_config=sizes | text, vision_config=sizes | {"num_attention_heads": 2}
    )
    torch.manual_seed(0)
    transformers.Gemma3ForSequenceClassification(config).save_pretrained(tmp_path / "base")
    save_tokenizer(tmp_path / "base")
    train(tmp_path, f"hf://{tmp_path}/base", lora=2)
    together = chances(tmp_path, batch_size=len(TESTED))
    assert together == [pytest.approx(each, abs=1e-5) for each in chances(tmp_path)]


def test_roberta_reads_two_tokens_fewer_than_it_has_positions(tmp_path):
    base, long = checkpoint(tmp_path / "base", "roberta"), {"text": "fine " * 50, "label": "good"}
    train(tmp_path, base, tested=[long])
    assert len(predictions(tmp_path)) == 1
    with pytest.raises(peerfl.InputError, match="reads 30 tokens"):
        train(tmp_path / "longer", base, max_length=31)


def test_an_exported_language_model_stops_where_its_texts_did(tmp_path):
    train(tmp_path, checkpoint(tmp_path / "base", head="ForCausalLM", eos_token_id=3), target=None)
    settings = transformers.GenerationConfig.from_pretrained(tmp_path / "model")
    assert WORDS.index("</s>") in settings.eos_token_id


def test_mamba_takes_adapters(tmp_path):
    base = checkpoint(tmp_path / "base", "mamba", "ForCausalLM")
    options = {"target": None, "lora": 2}
    before = train(tmp_path / "before", base, lr=STILL, **options)
    after = train(tmp_path / "after", base, "--merge", lr=0.01, **options)
    merged = train(tmp_path / "merged", f"hf://{tmp_path}/after/model", lr=STILL, target=None)
    assert merged["loss"] == pytest.approx(after["loss"], rel=1e-5)
    assert after["loss"] < before["loss"]


NO_SPECIALS = dict.fromkeys(["unk_token", "pad_token", "eos_token"])


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"vocab_size": 8}, {}, "has 10 tokens, but the model has 8"),
        ({"tokenizer": NO_SPECIALS}, {}, "no special token to pad with"),
        (
            {"tokenizer": {"pad_token": "<new>"}},
            {"tested": [{"text": "<new>", "label": "bad"}]},
            "'<new>', a token that the tokenizer has but the model lacks",
        ),
        ({"family": "bart"}, {}, "its tokenizer does not end a text"),
        ({"family": "bert", "tokenizer": MARKED}, {"max_length": 2}, "leaves no text"),
        ({"family": "mamba"}, {}, "no classifier for mamba"),
        ({"family": "xlnet", "head": "ForCausalLM"}, {"target": None}, "not a causal"),
    ],
)
def test_what_cannot_be_reconciled_is_refused(tmp_path, settings, options, message):
    with pytest.raises(peerfl.InputError, match=message):
        train(tmp_path, checkpoint(tmp_path / "base", **settings), **options)
    assert not (tmp_path / "run").exists()


def test_a_checkpoint_in_float8_trains(tmp_path):
    checkpoint(tmp_path / "base")
    model = transformers.AutoModel.from_pretrained(tmp_path / "base")
    model.to(torch.float8_e4m3fn).save_pretrained(tmp_path / "base")
    assert "float8" in json.loads((tmp_path / "base/config.json").read_text())["dtype"]
    assert np.isfinite(train(tmp_path, f"hf://{tmp_path}/base", lora=2)["loss"])


def test_metrics_get_the_logits_of_a_language_model_only_if_they_are_few(tmp_path):
    base = checkpoint(tmp_path / "base", head="ForCausalLM", vocab_size=20_000)
    options = {"target": None, "metrics": lambda logits, _: {"texts": len(logits)}}
    many = job(tmp_path, base, tested=texts(2000), **options)
    with pytest.raises(peerfl.InputError, match=r"--metrics would get 1\.0 GB"):
        peerfl.simulate(**many)
    assert not (tmp_path / "run").exists()
    result = peerfl.simulate(**job(tmp_path, base, **options))
    assert result.records(0)[0]["metrics"]["texts"] == len(TESTED)
