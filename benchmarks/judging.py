"""What `peerguard` spends on trying models, beside the training, on a real transformer."""

import csv
import random
import tempfile
from pathlib import Path

from benchmarks.commands import simulate
from benchmarks.results import Result, Row, Setup

MODEL = "hf://sentence-transformers/all-MiniLM-L6-v2"
NODES = 4
MOODS = {"bad": ("dull", "awful", "slow", "cold"), "good": ("fine", "superb", "warm", "funny")}
FILLERS = ("the", "film", "was", "rather", "and", "its", "end", "very", "cast", "story")
JUDGING = ("screen", "verify", "mix")


def measure(setup: Setup) -> Result:
    steps = setup.pick(50, 2)
    with tempfile.TemporaryDirectory(prefix="peerfl-benchmark-") as folder:
        reviews = _write_reviews(Path(folder, "reviews.csv"), rows=setup.pick(4000, 200))
        job = {"model": MODEL, "dataset": reviews, "target": "mood", "rule": "peerguard"}
        job |= {"settle": 0}
        size = {"nodes": NODES, "rounds": 1, "local_steps": steps, "checkpoint_every": 0}
        records = simulate(job | size | {"threads": 1, "device": setup.device}).honest_records
    # The costliest case: every neighbour is tried and mixed.
    assert all(len(record["mixed"]) == NODES - 1 for record in records)
    phases = ("train", *JUDGING)
    seconds = {phase: sum(record["seconds"][phase] for record in records) for phase in phases}
    share = sum(seconds[phase] for phase in JUDGING) / seconds["train"]
    what = f"`peerguard`'s judging, MiniLM, {NODES} nodes, {steps} steps a round"
    return Result([Row(what, f"{share:.2f}× the training")], {"seconds": seconds})


def _write_reviews(path: Path, rows: int) -> Path:
    draw = random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "mood"])
        for mood in draw.choices(list(MOODS), k=rows):
            words = [*draw.choices(FILLERS, k=12), *draw.choices(MOODS[mood], k=2)]
            writer.writerow([" ".join(draw.sample(words, len(words))), mood])
    return path
