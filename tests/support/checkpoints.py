"""Tiny Hugging Face checkpoints with random weights, and texts whose last word gives the label."""

import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import peerfl
from tests.support.tables import command, read_csv, write_csv

CUES = {"bad": ["awful", "poor"], "fair": ["plain", "usual"], "good": ["great", "fine"]}
WORDS = ["<unk>", "<pad>", "</s>", "<s>", *(word for each in CUES.values() for word in each)]
SPECIAL = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "</s>"}
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER = SMALL | {"intermediate_size": 32, "max_position_embeddings": 32}
SIZES = {
    "llama": ENCODER,
    "roberta": ENCODER,
    "bert": ENCODER,
    "convbert": ENCODER | {"embedding_size": 16},
    "gpt2": SMALL,
    "gemma2": ENCODER | {"num_key_value_heads": 2, "head_dim": 8},
    "t5": {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
        "dropout_rate": 0,
    },
    "xlnet": SMALL | {"d_head": 8, "d_inner": 32, "use_mems_eval": False},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1},
    "bart": {
        "d_model": 16,
        **{f"{half}_layers": 1 for half in ("encoder", "decoder")},
        **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
        **{f"{half}_ffn_dim": 32 for half in ("encoder", "decoder")},
    },
}


def save_tokenizer(folder, words=WORDS, template=None, **options):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if template:
        marks = [(mark, words.index(mark)) for mark in ("<s>", "</s>")]
        core.post_processor = processors.TemplateProcessing(single=template, special_tokens=marks)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL | options)
    tokenizer.save_pretrained(folder)


def checkpoint(folder, family="llama", head="", seed=0, tokenizer=None, **settings):
    """`head` ends the name of an `AutoModel` class. Returns the value for `--model`."""
    ids = {"vocab_size": len(WORDS), "pad_token_id": 1, "eos_token_id": 2, "bos_token_id": 3}
    config = transformers.AutoConfig.for_model(
        family, **SIZES[family] | ids | {"initializer_range": 0.1} | settings
    )
    torch.manual_seed(seed)
    getattr(transformers, f"AutoModel{head}").from_config(config).save_pretrained(folder)
    save_tokenizer(folder, **tokenizer or {})
    return f"hf://{folder}"


def texts(count, seed=0, labels=tuple(CUES)):
    rng = random.Random(seed)
    for _ in range(count):
        moods = rng.choices(labels, k=rng.randint(1, 5))
        stars = 500 + 100 * list(CUES).index(moods[-1]) + rng.random()
        text = " ".join(rng.choice(CUES[each]) for each in moods)
        yield {"text": text, "label": moods[-1], "stars": stars}


TESTED = list(texts(12, seed=1))


def job(folder, model, rows=None, tested=TESTED, **options):
    """The options of a brief run of one node in `folder`."""
    folder.mkdir(exist_ok=True)
    return {
        "model": model,
        "dataset": str(write_csv(folder / "train.csv", rows or texts(16))),
        "test_data": write_csv(folder / "test.csv", tested),
        "target": "label",
        "out": folder / "run",
        **{"nodes": 1, "rounds": 1, "threads": 1},
    } | options


def train(folder, model, *export_flags, **options):
    """Returns the last record. The export is `folder / "model"`."""
    result = peerfl.simulate(**job(folder, model, **options))
    command("export", result.out, "--to", folder / "model", *export_flags)
    return result.records(0)[-1]


def predictions(folder):
    command("predict", folder / "model", folder / "test.csv", "--to", folder / "out.csv")
    return read_csv(folder / "out.csv")


def chances(folder, tested=TESTED, **options):
    """Each label's, for each text, as transformers finds them from the export."""
    classify = transformers.pipeline("text-classification", str(folder / "model"), top_k=None)
    answers = classify([row["text"] for row in tested], **options)
    return [{each["label"]: each["score"] for each in answer} for answer in answers]
