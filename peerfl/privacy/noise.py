"""Randomness that nobody else can know. None of it derives from `--seed`."""

import numpy as np

SUMMED = 4  # draws, since a single one's last bits can give away what it was added to


def fresh_generator() -> np.random.Generator:
    """With 128 new bits of the system's entropy. torch's generator takes only 32."""
    return np.random.default_rng()


def gaussian(count: int, deviation: float, dtype: type = np.float64) -> np.ndarray:
    """As Opacus's secure mode makes it (Holohan and Braghin, arXiv 2107.10138)."""
    draws: np.ndarray = fresh_generator().standard_normal((SUMMED, count), dtype=dtype)
    return np.asarray(draws.sum(axis=0) * (deviation / SUMMED**0.5))
