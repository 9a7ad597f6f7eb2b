"""Every random draw derives from (seed, purpose, ...), never from shared state.

That is why a simulated, a real and a resumed run agree. Draws that a neighbour must not foresee
take `Config.private_seed`, which between sites is a secret.
"""

import hashlib

import numpy as np


def derive(seed: int, purpose: str, *keys: int) -> int:
    """A 63-bit seed for one purpose, and typically one rank and round."""
    label = "/".join(map(str, (seed, purpose, *keys)))
    return int.from_bytes(hashlib.sha256(label.encode()).digest()[:8], "little") >> 1


def generator(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    return np.random.default_rng(derive(seed, purpose, *keys))


def portable(label: str, count: int, dtype: str) -> np.ndarray:
    """Random integers on which all nodes agree: a standard fixes SHAKE, but no generator."""
    stream = hashlib.shake_128(label.encode()).digest(count * np.dtype(dtype).itemsize)
    return np.frombuffer(stream, dtype)
