"""Times rivals in turns, so that a change in the machine's speed touches them all alike."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch

Action = Callable[[], object]


def median_seconds(
    rivals: Mapping[str, Action], turns: int, warm_up: bool = True
) -> dict[str, float]:
    """With `warm_up`, an untimed call precedes each timed one: no rival evicts another's cache."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(turns):
        for name, action in rivals.items():
            if warm_up:
                action()
            start = _now()
            action()
            samples[name].append(_now() - start)
    return {name: median(seconds) for name, seconds in samples.items()}


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
