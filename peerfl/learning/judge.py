"""Tries other parameters on a node's own training data, for rules and attacks."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from peerfl.data.samples import Batch
from peerfl.learning.learner import Learner
from peerfl.learning.sources import seeded
from peerfl.randomness import generator

SAMPLE = 512


class DataJudge:
    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.begin(0)

    def begin(self, round: int) -> None:
        """Draws new samples, and lets go of the last round's."""
        self._round = round
        self._samples: dict[int, Batch] = {}

    def _sample(self, size: int) -> Batch:
        if size not in self._samples:
            learner = self.learner
            keys = ("judge", learner.rank, self._round)
            order = generator(learner.config.seed, *keys).permutation(len(learner.train_data))
            with seeded(learner.config, *keys):
                self._samples[size] = learner.batch(learner.train_data, np.sort(order[:size]))
        return self._samples[size]

    @property
    def classes(self) -> int:
        return self.learner.classes

    @torch.no_grad()
    def _predict(self, parameters: Tensor, size: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self._sample(size)
        with self.learner.flat.trying(parameters):
            return self.learner.module(inputs), targets

    def batch_loss(self, parameters: Tensor) -> float:
        predicted = self._predict(parameters, self.learner.config.batch_size)
        return float(self.learner.objective(*predicted))

    def balanced_loss(self, parameters: Tensor) -> float:
        outputs, targets = self._predict(parameters, SAMPLE)
        if targets.dim() > 1 or not self.learner.objective.classifies(outputs, targets):
            return float(self.learner.objective(outputs, targets))
        weights = 1 / torch.bincount(targets, minlength=outputs.shape[1]).clamp(min=1)
        return float(cross_entropy(outputs.float(), targets.long(), weight=weights))

    def gradient(self, parameters: Tensor) -> Tensor:
        learner, (inputs, targets) = self.learner, self._sample(SAMPLE)
        # cuDNN's recurrent layers have no backward pass in eval mode.
        plain = torch.backends.cudnn.flags(enabled=False)
        with learner.flat.trying(parameters), torch.enable_grad(), plain:
            loss = learner.objective(learner.module(inputs), targets)
            tensors = list(learner.flat.trainable.values())
            parts = torch.autograd.grad(loss, tensors, materialize_grads=True)
        return torch.cat([part.to_dense().flatten().float() for part in parts])
