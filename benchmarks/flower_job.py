"""The job that peerfl and Flower both run: a text's team follows from arbitrary words in it."""

import random
from pathlib import Path
from typing import Any

from benchmarks.results import Setup

SITES = 4
MINILM = "hf://sentence-transformers/all-MiniLM-L6-v2"
TEAMS = tuple(f"team-{number}" for number in range(16))
VOCABULARY = (
    "apple arrow badge barn basket beach bell bench bird blade boat bone book bottle box bread "
    "brick bridge brush button cable cake candle castle chain chair cheese clock cloud coat coin "
    "crown cup desk door drum eagle engine farm feather fence flag forest fork garden gate glass "
    "glove hammer harbor hat hill horse island jacket key knife ladder lake lamp leaf lemon letter "
    "lion"
)
WORDS = VOCABULARY.split()
LENGTH, TELLING = 10, 0.5  # a text's words, and the share of them that come from its team's


def write_job(folder: Path, setup: Setup) -> dict[str, Any]:
    """Writes the data, and returns the options of the training."""
    rng = random.Random(0)
    # Pretraining cannot know this deal, so the model has to learn it word by word.
    deal = rng.sample(WORDS, len(WORDS))
    # Flower's rounds do not use up a site's rows, so those that the judge keeps cost it nothing.
    sizes = {f"site-{rank}": setup.pick(1600, 64) for rank in range(SITES)}
    for name, size in (sizes | {"test": setup.pick(400, 32)}).items():
        rows = [_row(rng, deal, index % len(TEAMS)) for index in range(size)]
        (folder / f"{name}.csv").write_text("\n".join(["note,team", *rows]))
    return {
        "model": _tiny_model(folder / "model") if setup.quick else _minilm(),
        "dataset": str(folder / "site-{rank}.csv"),
        "test_data": str(folder / "test.csv"),
        "text": "note",
        "target": "team",
        "classes": ",".join(TEAMS),
        "optimizer": "adamw",
        "lr": 3e-5,  # at the default rate, most is learnt in the first round
        "weight_decay": 0.01,
        "batch_size": 16,
        "eval_batch_size": 100,
        "local_steps": setup.pick(20, 2),
        "device": setup.device,
    }


def _row(rng: random.Random, deal: list[str], team: int) -> str:
    own = deal[team :: len(TEAMS)]
    words = (rng.choice(own if rng.random() < TELLING else deal) for _ in range(LENGTH))
    return f"{' '.join(words)},{TEAMS[team]}"


def _minilm() -> str:
    """Fetched now, since the sites' own network leads nowhere."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.safetensors"]
    snapshot_download(MINILM.removeprefix("hf://"), allow_patterns=patterns)
    return MINILM


def _tiny_model(folder: Path) -> str:
    from transformers import BertConfig, BertModel, BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}).save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(tokens), num_hidden_layers=1, **shape)).save_pretrained(
        folder
    )
    return f"hf://{folder}"
