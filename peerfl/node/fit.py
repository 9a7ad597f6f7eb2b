"""How well a model fits a small, fixed sample of its node's training data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from peerfl.learning import shifts
from peerfl.learning.evaluation import mean_loss
from peerfl.learning.learner import Learner
from peerfl.learning.seeding import seeded
from peerfl.support.randomness import generator

BATCHES, MOST_SAMPLES = 4, 128  # so measuring twice costs about three steps of training


class Fit(NamedTuple):
    """The last two are for outputs of one row an example, with targets that are not all alike."""

    loss: float
    batch_losses: np.ndarray
    spread: float | None = None  # the outputs' deviation over the examples, against the targets'
    skill: float | None = None  # the share of the constant guess's loss that the model saves


@torch.no_grad()
def measure_fit(learner: Learner) -> Fit:
    """Changes neither the model nor a random stream."""
    config, task = learner.config, learner.task
    losses, batches = [], []
    with seeded(config, "fit", learner.rank), _without_noise(learner.module):
        for part in _sample(learner):
            inputs, targets = learner.batch(learner.train_data, part)
            outputs, loss = task.run(inputs, targets)
            terms = task.output_type.terms(outputs, targets)
            if terms != 0:
                losses.append((float(loss), terms or len(part)))
            if shifts.can_shift(config, task.output_type, outputs, targets):
                batches.append((outputs, targets))
            del outputs  # a language model's are large
    fit = Fit(mean_loss(losses), np.array([loss for loss, _ in losses]))
    if len({outputs.shape[1:] for outputs, _ in batches}) != 1:
        return fit
    rows, targets = shifts.rows_of(task.output_type, *map(torch.cat, zip(*batches, strict=True)))
    return fit if len(targets.unique(dim=0)) < 2 else _with_skill(fit, rows, targets)


def _sample(learner: Learner) -> np.ndarray:
    """A row of indices for each batch. A lone example comes twice, for BatchNorm's sake."""
    config, count = learner.config, len(learner.train_data)
    total = min(MOST_SAMPLES, max(2, count))
    size = min(config.batch_size, total)
    order = generator(config.seed, "fit", learner.rank).permutation(count)
    return np.resize(order, (min(BATCHES, total // size), size))


def _with_skill(fit: Fit, rows: Tensor, targets: Tensor) -> Fit:
    """After the best constant shift, so that learning the class shares counts for nothing."""
    losses, centred, _ = shifts.losses_of(rows, targets)
    constant = shifts.losses_of(torch.zeros_like(rows), targets)[0].mean()
    spread = (centred.var(dim=0).mean() / constant).sqrt()
    return fit._replace(spread=float(spread), skill=1 - float(losses.mean() / constant))


@contextmanager
def _without_noise(module: nn.Module) -> Iterator[None]:
    """Eval mode, but BatchNorm takes the batch's statistics: its running ones lag at first."""
    modes = {part: part.training for part in module.modules()}
    norms = [part for part in modes if isinstance(part, _BatchNorm) and part.track_running_stats]
    module.eval()
    for norm in norms:
        norm.training, norm.track_running_stats = True, False
    try:
        yield
    finally:
        for norm in norms:
            norm.track_running_stats = True
        for part, mode in modes.items():
            part.training = mode
