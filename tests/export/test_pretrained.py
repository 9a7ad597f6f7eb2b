"""The real MiniLM and distilgpt2, briefly. transformers and peft are the reference."""

import json
import math

import numpy as np
import pytest
import torch

import peerfl
from peerfl.jobs import make_job
from peerfl.learning import pretrained
from tests.support import harness
from tests.support.checkpoints import save_tokenizer
from tests.support.tables import DISTILGPT2, MINILM, command, read_csv, reviews, write_csv

pytestmark = pytest.mark.slow
harness.preload("transformers.models.bert.modeling_bert", "peft")
TESTED = list(reviews(6))
TEXTS = [row["Review"] for row in TESTED]


def train(folder, model, rows=48, **options):
    """Returns node 0's last record, and its export."""
    files = {
        "dataset": str(write_csv(folder / "train.csv", reviews(rows))),
        "test_data": write_csv(folder / "test.csv", TESTED),
    }
    brief = {"nodes": 2, "rounds": 1, "checkpoint_every": 0, "threads": 1, "out": folder / "run"}
    brief |= {"rule": "sketchguard"}
    result = peerfl.simulate(model=f"hf://{model}", text="Review", **files | brief | options)
    command("export", result.out, "--to", folder / "model")
    return result.records(0)[-1], str(folder / "model")


def predicted(folder):
    command("predict", folder / "model", folder / "test.csv", "--to", folder / "out.csv")
    return [row["prediction"] for row in read_csv(folder / "out.csv")]


def loss_of(answers):
    pairs = zip(TESTED, answers, strict=True)
    chances = [a["score"] for row, each in pairs for a in each if a["label"] == row["Mood"]]
    return -np.log(chances).mean()


@torch.no_grad()
def perplexity(model, tokenizer):
    texts = [tokenizer(text + tokenizer.eos_token, return_tensors="pt").input_ids for text in TEXTS]
    losses = [float(model(input_ids=ids, labels=ids).loss) for ids in texts]
    return math.exp(np.average(losses, weights=[ids.shape[1] - 1 for ids in texts]))


def test_a_classifier_learns_and_opens_under_the_users_labels(tmp_path):
    from transformers import pipeline

    record, folder = train(tmp_path, MINILM, target="Mood", rounds=2, batch_size=6)
    answers = pipeline("text-classification", folder, top_k=None)(TEXTS)
    assert loss_of(answers) == pytest.approx(record["loss"], rel=1e-4)
    moods = [row["Mood"] for row in TESTED]
    assert [each[0]["label"] for each in answers] == predicted(tmp_path) == moods


def test_a_lora_classifier_opens_with_peft_with_pipeline_and_merged(tmp_path):
    from peft import AutoPeftModelForSequenceClassification
    from transformers import AutoTokenizer, pipeline

    record, folder = train(tmp_path, MINILM, 24, target="Mood", lora=4, lr=0.01)
    assert record["bytes_received"] < 1e6  # the whole model has 91 MB
    command("export", tmp_path / "run", "--to", tmp_path / "merged", "--merge")
    for each in (folder, str(tmp_path / "merged")):
        answers = pipeline("text-classification", each, top_k=None)(TEXTS)
        assert loss_of(answers) == pytest.approx(record["loss"], rel=1e-4)
    assert predicted(tmp_path) == [each[0]["label"] for each in answers]
    model = AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    inputs = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    loss = model(**inputs, labels=torch.tensor([2, 0, 1] * 2)).loss
    assert loss.item() == pytest.approx(record["loss"], rel=1e-4)


def test_a_regression_on_text_opens_in_the_targets_own_units(tmp_path):
    from transformers import pipeline

    record, folder = train(tmp_path, MINILM, 12, target="Stars", lora=2)
    scores = np.array(
        [answer["score"] for answer in pipeline("text-classification", folder)(TEXTS)]
    )
    np.testing.assert_allclose(np.array(predicted(tmp_path), float), scores, rtol=1e-5)
    errors = scores - [row["Stars"] for row in TESTED]
    assert record["metrics"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)


def test_a_head_without_a_bias_leaves_the_mean_to_predict(tmp_path, caplog):
    from transformers import GPT2Config, GPT2Model

    GPT2Model(GPT2Config(n_layer=1, n_embd=12)).save_pretrained(tmp_path / "base")
    save_tokenizer(tmp_path / "base", ["<unk>", "<pad>", "</s>", "wonderful", "horrible"])
    record, _ = train(tmp_path, tmp_path / "base", 12, target="Stars")
    errors = np.array(predicted(tmp_path), float) - [row["Stars"] for row in TESTED]
    assert record["metrics"]["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)
    assert "add 500 to its output" in caplog.text


@pytest.mark.parametrize("lora", [None, 4])
def test_a_language_model_reports_the_perplexity_of_its_export(tmp_path, lora):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer

    record, folder = train(tmp_path, DISTILGPT2, 8, lora=lora, nodes=1, batch_size=4)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    kind = AutoPeftModelForCausalLM if lora else AutoModelForCausalLM
    after = perplexity(kind.from_pretrained(folder), tokenizer)
    assert record["metrics"]["perplexity"] == pytest.approx(after, rel=1e-3)
    assert after < 0.95 * perplexity(AutoModelForCausalLM.from_pretrained(DISTILGPT2), tokenizer)
    assert (tmp_path / "model" / "model.safetensors").exists() == (lora is None)


def test_real_nodes_fine_tune_as_simulated_ones_do(bench):
    options = {"model": f"hf://{MINILM}", "text": "Review", "target": "Mood", "lora": 2}
    options |= {"dataset": str(write_csv(bench.folder / "t.csv", reviews(20))), "rounds": 1}
    options |= {"rule": "sketchguard"}
    bench.plan(2, **options, max_length=16)
    bench.start()
    assert bench.finish() == {0: 0, 1: 0}
    assert bench.records(0)[0]["mixed"] == [1]
    simulated = peerfl.simulate(**options, nodes=2, threads=1, out=bench.folder / "simulated")
    assert harness.weights(bench.out, 0) == harness.weights(simulated.out, 0)


@pytest.mark.parametrize("name", ["t.txt", "t.jsonl"])
def test_a_language_model_predicts_each_token_of_a_long_text_once(tmp_path, name):
    text = "one two three four five six seven eight nine"
    (tmp_path / name).write_text(json.dumps({"text": text}) if name == "t.jsonl" else text)
    files = {"dataset": str(tmp_path / name), "test_data": tmp_path / name}
    config = peerfl.Config(model=f"hf://{DISTILGPT2}", nodes=1, max_length=5, **files)
    inputs, labels = make_job(config).shards([0])[0][0].batch(np.arange(3))
    assert inputs["attention_mask"].sum(dim=1).tolist() == [5, 5, 2]
    following = labels[:, 1:][labels[:, 1:] != -100]
    decoded = pretrained.load_tokenizer(DISTILGPT2).decode([labels[0, 0], *following])
    assert decoded == text + "<|endoftext|>"


def test_what_cannot_be_loaded_safely_or_sensibly_is_refused(tmp_path):
    from transformers import AutoModel

    def load(name, **options):
        config = peerfl.Config(model=f"hf://{name}", dataset="t.txt", **options)
        return make_job(config).model(0)

    with pytest.raises(peerfl.InputError, match="not a causal language model"):
        load(MINILM)
    with pytest.raises(peerfl.InputError, match="reads 512 tokens"):
        pretrained.load_tokenizer(MINILM, 513)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1, "n_embd": 12}')
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(peerfl.InputError, match=r"cannot load .*safetensors"):
        load(tmp_path)
    with pytest.raises(peerfl.InputError, match="tokenizer"):
        pretrained.load_tokenizer(str(tmp_path))
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass C: ...")
    remote = {
        "model_type": "novel",
        "auto_map": {"AutoConfig": "net.C", AutoModel.__name__: "net.C"},
    }
    (tmp_path / "config.json").write_text(json.dumps(remote))
    with pytest.raises(peerfl.InputError, match="custom code"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()
