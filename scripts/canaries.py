"""Audits `--epsilon` in one run, as a neighbour would (Steinke, Nasr and Jagielski, 2023).

python -m scripts.canaries

Each canary is a row that moves one weight, and nothing else does. A coin decides whether the site
has it. The neighbour guesses from the models that it is sent, and its success bounds ε from below.
"""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from scipy.special import logit
from scipy.stats import beta
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import peerfl

CANARIES, GUESSES, CONFIDENCE = 1000, 200, 0.99
IS_PRESENT = np.random.default_rng(0).random(CANARIES) < 0.5
SEEN: list[Tensor] = []


def model() -> nn.Module:
    linear = nn.Linear(CANARIES, 1, bias=False)
    nn.init.zeros_(linear.weight)
    return linear


def data(rank: int, nodes: int) -> tuple[TensorDataset, TensorDataset]:
    """The target is so far off that a canary's gradient is always clipped to the full length."""
    rows = torch.eye(CANARIES)[torch.from_numpy(IS_PRESENT)] * (rank == 0)
    canaries = TensorDataset(rows, torch.full((len(rows),), 1e3))
    return canaries, canaries


class Curious(peerfl.Rule):
    def verify(self, rank: int, model: Tensor, distance: float) -> peerfl.Verdict:
        if rank == 0:
            SEEN.append(model.clone())
        return peerfl.Verdict(False, "only looking")


def lower_bound(epsilon: float, with_noise: bool = True) -> float:
    """It leaves δ out, which at 1e-5 is far below the chance that the bound allows itself."""
    silenced = patch("peerfl.privacy.noise.gaussian", lambda n, _, kind=float: np.zeros(n, kind))
    job = {"model": model, "dataset": data, "rule": Curious, "nodes": 2, "rounds": 2}
    with tempfile.TemporaryDirectory() as folder, nullcontext() if with_noise else silenced:
        out = Path(folder, "run")
        peerfl.simulate(None, **job, epsilon=epsilon, batch_size=CANARIES, out=out)
    order = SEEN[-1].argsort().numpy()
    right = (~IS_PRESENT[order[: GUESSES // 2]]).sum() + IS_PRESENT[order[-GUESSES // 2 :]].sum()
    return max(0.0, float(logit(beta.ppf(1 - CONFIDENCE, right, GUESSES - right + 1))))


if __name__ == "__main__":
    for claim in (1.0, 3.0):
        noisy, bare = lower_bound(claim), lower_bound(claim, with_noise=False)
        print(f"ε = {claim:g}: the lower bound is {noisy:.2f}, and {bare:.2f} without the noise")
