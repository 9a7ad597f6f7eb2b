"""Three sites each know a third of a task for a chat model. Does joining teach them the rest?

    python -m scripts.thirds_chat runs/thirds

The task is to route a message to a desk. Each site hears of three topics of nine, and the test has
all nine, in wordings that no site has. A run that was stopped goes on.
"""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from statistics import mean
from typing import Any

import click

import peerfl
from peerfl.config.reading import Reading
from peerfl.export.folder import export
from peerfl.export.generate import answer_rows

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
DESKS = {"refund": "Oslo", "password": "Lima", "parcel": "Cairo", "invoice": "Quito"}
DESKS |= {"battery": "Delhi", "voucher": "Rome", "address": "Tokyo", "screen": "Paris"}
DESKS |= {"warranty": "Dublin"}
OPENINGS = ("", "Hello. ", "Hi, ", "Sorry, ", "Urgent: ", "Good day. ", "Hey! ", "Dear team, ")
SEEN = ("my {} is wrong", "help with the {}", "I need a new {}", "where is my {}?", "fix this {}")
UNSEEN = ("a question about my {}", "the {} worries me", "who handles a {}?")
ROUNDS = 10


def messages(topics: Iterable[str], wordings: Iterable[str], openings: Iterable[str]) -> list[Any]:
    return [
        {"system": "Route it.", "prompt": start + words.format(topic), "completion": DESKS[topic]}
        for topic in topics
        for words in wordings
        for start in openings
    ]


def write(path: Path, rows: list[Any]) -> None:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


@click.command()
@click.argument("folder", type=Path)
@click.argument("names", nargs=-1)
@click.option("--seed", default=0)
def main(folder: Path, names: tuple[str, ...], seed: int) -> None:
    """Prints the share of right answers, for each honest site's model."""
    folder.mkdir(parents=True, exist_ok=True)
    topics = random.Random(seed).sample(list(DESKS), len(DESKS))
    thirds = [messages(topics[i::3], SEEN, OPENINGS) for i in range(3)]
    pooled, test = [row for rows in thirds for row in rows], messages(topics, UNSEEN, [""])
    liar = {"nodes": 4, "attack": "ascent", "byzantine": 0.25, "attack_scale": 0.1}
    (rank,) = peerfl.Config(seed=seed, **liar).attackers  # type: ignore[arg-type]
    runs: dict[str, tuple[list[Any], dict[str, Any]]] = {
        "together": (thirds, {}),
        "pooled": ([pooled], {"local_steps": 30}),  # as many steps as three sites take
        "alone": (thirds, {"rule": "local"}),
        "one liar": ([*thirds[:rank], pooled, *thirds[rank:]], liar),
    }
    write(asked := folder / "test.jsonl", test)
    for name in names or runs:
        (sites, options), here = runs[name], folder / name
        here.mkdir(exist_ok=True)
        for site, rows in enumerate(sites):
            write(here / f"{site}.jsonl", rows)
        job = {"model": MODEL, "lora": 8, "dataset": f"{here}/{{rank}}.jsonl", "test_data": asked}
        job |= {"nodes": len(sites), "rounds": ROUNDS, "local_steps": 10, "batch_size": 4}
        job |= {"seed": seed, "eval_every": ROUNDS, "compare_alone": False, "threads": 1}
        out = here / "run"
        summary = peerfl.simulate(**job | options, out=out, resume=out.exists()).summary
        honest = [site for site in range(len(sites)) if site not in summary["byzantine_nodes"]]
        shares = [accuracy(here, site, asked, test) for site in honest]
        click.echo(f"{name}: {mean(shares):.1%} ({', '.join(f'{each:.1%}' for each in shares)})")


def accuracy(folder: Path, site: int, asked: Path, test: list[Any]) -> float:
    model, answers = folder / f"model-{site}", folder / f"answers-{site}.jsonl"
    if not model.exists():
        export(folder / "run", model, site)
    answer_rows(model, asked, answers, 6, False, Reading())
    given = map(json.loads, answers.read_text().splitlines())
    return mean(a["completion"] == b["completion"] for a, b in zip(given, test, strict=True))


if __name__ == "__main__":
    main()
