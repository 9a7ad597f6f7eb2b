"""A node's peak memory on a folder of pictures, and on one with ten times as many."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.commands import scratch, simulate
from benchmarks.results import MB, Result, Row, Setup

CLASSES, SIZE = 4, (640, 480)
# So small that the model does not hide the pictures' memory. Another process imports torch for it.
SAVE_MODEL = """
import sys, transformers as t
settings = t.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
t.ResNetModel(settings).save_pretrained(sys.argv[1])
t.ConvNextImageProcessorPil(size={"shortest_edge": 224}).save_pretrained(sys.argv[1])
"""


def measure(setup: Setup) -> Result:
    few = setup.pick(400, 8)
    with scratch() as folder:
        model = folder / "model"
        subprocess.run([sys.executable, "-c", SAVE_MODEL, model], check=True, capture_output=True)
        options = {"model": f"hf://{model}", "nodes": 1, "rounds": 1, "threads": 1}
        peaks = {}
        for count in (few, 10 * few):
            dataset = _write(folder / str(count), count)
            run = simulate(options | {"dataset": dataset, "device": setup.device})
            peaks[str(count)] = max(run.peak_bytes)
    small, large = peaks.values()
    row = Row(
        f"peak memory over an epoch of {10 * few:,} JPEGs of {SIZE[0]}×{SIZE[1]}, against {few:,}",
        f"{large / MB:.0f} MB against {small / MB:.0f} ({large / small - 1:+.1%})",
    )
    return Result([row], {"peak_bytes": peaks})


def _write(folder: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    for number in range(count):
        (subfolder := folder / f"class-{number % CLASSES}").mkdir(parents=True, exist_ok=True)
        patches = Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8))
        patches.resize(SIZE).save(subfolder / f"{number}.jpg")
    return folder
