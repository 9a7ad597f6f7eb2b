"""Notices when mixing keeps making a node worse, as it does where layers belong to one site."""

import logging
import math
from contextlib import suppress

import numpy as np
import torch

from peerfl.learning.learner import Learner
from peerfl.learning.seeding import seeded

log = logging.getLogger("peerfl")
FACTOR = 1.5  # by which mixing must raise the loss
# A loss near zero changes many times over by chance. So the rise must also be this share of the
# node's greatest loss so far, or for a classifier at least of a coin toss's.
LEAST_RISE = 0.25
ROUNDS = 3  # in a row
MARKER = ".personal-hint"  # in the run folder, once one of its nodes has given the hint


class MixingHarm:
    def __init__(self, learner: Learner) -> None:
        self.learner, config = learner, learner.config
        self._watching = not (config.has_built_in_model or config.attackers or config.personal)
        self._watching &= not config.outer_momentum  # whose overshoot would pass for the mix's harm
        self._watching &= not config.epsilon  # the hint leaves a mark in the run folder
        self._before, self._scale, self._streak = 0.0, 0.0, 0

    def before_mixing(self, round: int) -> None:
        if self._watching:
            self._before = self._loss(round)
            self._scale = max(self._scale, self._before)

    def after_mixing(self, round: int) -> None:
        if not self._watching:
            return
        bar = max(FACTOR * self._before, self._before + LEAST_RISE * self._scale)
        self._streak = self._streak + 1 if self._loss(round) > bar and self._before > 0 else 0
        if self._streak == ROUNDS:
            self._watching = False
            self._hint_once()

    @torch.no_grad()
    def _loss(self, round: int) -> float:
        """On another held-out batch each round, so that one hard example makes no streak."""
        learner, count = self.learner, len(self.learner.test_data)
        size = min(learner.config.batch_size, count)
        indices = (round * size + np.arange(size)) % count
        learner.module.eval()
        with seeded(learner.config, "evaluate", learner.rank, round):
            inputs, targets = learner.batch(learner.test_data, indices)
            outputs, loss = learner.task.run(inputs, targets)
        if not self._scale and learner.task.output_type.correct(outputs, targets) is not None:
            self._scale = math.log(2)
        return float(loss)

    def _hint_once(self) -> None:
        with suppress(OSError):  # another node, or an earlier start, has made the file
            if out := self.learner.config.out:
                (out / MARKER).touch(exist_ok=False)
            log.warning(
                f"node {self.learner.rank}: mixing has made its held-out loss worse {ROUNDS} "
                "rounds in a row. If some layers belong to one site, such as the scaling of its "
                "inputs, keep them local with --personal PATTERN"
            )
