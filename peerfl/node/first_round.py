"""Warns once if a run's first round, or its warm-up, learns nothing or wrecks the model."""

import math

from peerfl.learning.learner import Learner
from peerfl.node.diagnosis import advise, diagnose
from peerfl.node.fit import Fit, measure_fit
from peerfl.node.warnings import announce_training
from peerfl.results.folder import NodeFolder


class FirstRound:
    """One honest node watches for a whole `run` or `simulate`, and each site for itself."""

    def __init__(self, learner: Learner, folder: NodeFolder) -> None:
        self.learner, self.folder, config = learner, folder, learner.config
        honest = [rank for rank in range(config.nodes) if rank not in config.attackers]
        self._watches = learner.rank in (honest[:1] if config.rank is None else honest)
        self._watches &= not config.epsilon  # the warning would tell of the rows
        self._warm = math.ceil(config.warmup * config.decay_rounds)  # the first at the full rate
        # After a mix, the harm could be an attacker's.
        self._last = 0 if config.attackers else min(self._warm, config.rounds - 1)
        self._before: Fit | None = None

    def before_training(self, round: int) -> None:
        if self._watches and round == 0:
            self._before = measure_fit(self.learner)

    def after_training(self, round: int, diverged: bool) -> None:
        if not self._before:
            return
        learner = self.learner
        warning: str | None
        if diverged:  # and was undone, so there is nothing to measure
            warning = f"training wrecks the model; try {advise(learner, lower=True)}"
        else:
            run_steps = learner.last_steps * learner.config.rounds
            fits = self._before, measure_fit(learner)
            warning = diagnose(learner, *fits, run_steps, warming_up=round < self._warm)
        if warning:
            announce_training(f"node {learner.rank}: {warning}", self.folder)
        if warning or round >= self._last:
            self._before = None
