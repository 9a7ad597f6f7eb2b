"""Three sites that each hold three of nine classes of pictures: alone, together, and pooled.

The pictures are the demo's, from Fashion-MNIST. Every model is tested on all nine classes.
"""

import logging
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import numpy as np
from PIL import Image

import peerfl
from peerfl.config import Config
from peerfl.config.jobs import HUB, IMAGE_MODEL
from peerfl.data.corpus import Split
from peerfl.data.sources import load_corpus
from peerfl.learning.checkpoints import hugging_face, load
from peerfl.learning.vision import load_processor

CLASSES = ("top", "trousers", "pullover", "dress", "coat", "sandals", "shirt", "sneakers", "bag")
SITES, TESTED = 3, 40  # the test pictures of a class
# The two ends of the gap take the better of these, so that neither is a weak baseline.
RECIPES: list[dict[str, Any]] = [{}, {"optimizer": "sgd", "logit_adjustment": True}]


def write(folder: Path, split: Split, labels: range, count: int, skip: int = 0) -> None:
    for label in labels:
        (folder / CLASSES[label]).mkdir(parents=True)
        for row in np.flatnonzero(split.targets == label)[skip : skip + count]:
            Image.fromarray(split.inputs[row, 0]).save(folder / CLASSES[label] / f"{row}.png")


def scaled_model(folder: Path, side: int) -> str:
    """A copy of the default model, whose processor gives smaller pictures."""
    name = IMAGE_MODEL.removeprefix(HUB)
    with hugging_face(name) as transformers:
        load(transformers.AutoModelForImageClassification, name).save_pretrained(folder)
    processor = load_processor(name)
    processor.size = {"shortest_edge": side}
    processor.save_pretrained(folder)
    return f"{HUB}{folder}"


def accuracy(out: Path, **options: Any) -> float:
    """The honest nodes' mean, after the last round."""
    brief: dict[str, Any] = {"eval_every": 1000, "checkpoint_every": 0, "compare_alone": False}
    result = peerfl.simulate(out=out, **brief | options)
    honest = set(range(options["nodes"])) - set(result.summary["byzantine_nodes"])
    return fmean(result.records(rank)[-1]["accuracy"] or 0 for rank in honest)


@click.command(help=__doc__)
@click.option("--pictures", default=40, help="Training pictures of a class.")
@click.option("--side", default=64, help="Pixels that the model sees; its own are 224.")
@click.option("--rounds", default=10)
@click.option("--attack", default="ascent")
@click.option("--seed", default=1)
def main(pictures: int, side: int, rounds: int, attack: str, seed: int) -> None:
    logging.getLogger("peerfl").setLevel(logging.ERROR)
    corpus, everything = load_corpus("demo", None), range(len(CLASSES))
    lying: dict[str, Any] = {"nodes": SITES + 1, "attack": attack, "byzantine": 0.25}
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        write(root / "test", corpus.test, everything, TESTED)
        write(root / "pooled", corpus.train, everything, pictures)
        # The liar has pictures of its own, of every class, and the others keep their thirds.
        (liar,) = Config(**lying, seed=seed).attackers
        write(root / f"four-{liar}", corpus.train, everything, pictures // SITES, skip=pictures)
        for site in range(SITES):
            write(root / f"three-{site}", corpus.train, everything[site::SITES], pictures)
            (root / f"four-{site + (site >= liar)}").symlink_to(root / f"three-{site}")
        shared = {"model": scaled_model(root / "model", side), "test_data": root / "test"}
        shared |= {"rounds": rounds, "seed": seed, "threads": 1}

        def run(dataset: str, **options: Any) -> float:
            out = Path(tempfile.mkdtemp(dir=root))
            return accuracy(out, dataset=str(root / dataset), **shared, **options)

        alone = max(run("three-{rank}", nodes=SITES, rule="local", **each) for each in RECIPES)
        pooled = max(run("pooled", nodes=1, rule="local", **each) for each in RECIPES)
        click.echo(f"alone: {alone:.1%}\npooled: {pooled:.1%}")
        for case, dataset, options in (
            ("together", "three-{rank}", {"nodes": SITES}),
            ("with a liar", "four-{rank}", lying),
        ):
            found = run(dataset, **options)
            click.echo(f"{case}: {found:.1%}, {(found - alone) / (pooled - alone):.0%} of the gap")


if __name__ == "__main__":
    main()
