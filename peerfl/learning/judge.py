"""Tries other parameters on a node's own training data, for rules and attacks."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from peerfl.data.samples import Batch
from peerfl.learning.learner import Learner
from peerfl.learning.sources import seeded
from peerfl.randomness import generator

POOL = 512  # samples drawn in a round
SAMPLE = 256  # of these, how many a model is tried on


class DataJudge:
    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.begin(0)

    def begin(self, round: int) -> None:
        """Draws new samples, and lets go of the last round's."""
        self._keys = ("judge", self.learner.rank, round)
        self._samples: dict[int, Batch] = {}
        self._balanced: Batch | None = None

    def _order(self) -> np.ndarray:
        learner = self.learner
        return generator(learner.config.seed, *self._keys).permutation(len(learner.train_data))

    def _load(self, indices: np.ndarray) -> Batch:
        with seeded(self.learner.config, *self._keys):
            return self.learner.batch(self.learner.train_data, indices)

    def _sample(self, size: int) -> Batch:
        if size not in self._samples:
            self._samples[size] = self._load(self._order()[:size])
        return self._samples[size]

    def _balanced_sample(self) -> Batch:
        """Takes the pool's classes in turn, so that the rare ones keep all their samples."""
        if self._balanced is None:
            pool = self._order()[:POOL]
            if len(pool) > SAMPLE:
                targets = self._load(pool)[1]
                if targets.dim() == 1 and not targets.is_floating_point():
                    pool = pool[_turns(targets.cpu().numpy()).argsort(kind="stable")]
            self._balanced = self._load(pool[:SAMPLE])
        return self._balanced

    @property
    def classes(self) -> int:
        return self.learner.classes

    @torch.no_grad()
    def _predict(self, parameters: Tensor, sample: Batch) -> tuple[Tensor, Tensor]:
        inputs, targets = sample
        with self.learner.flat.trying(parameters):
            return self.learner.module(inputs), targets

    def batch_loss(self, parameters: Tensor) -> float:
        predicted = self._predict(parameters, self._sample(self.learner.config.batch_size))
        return float(self.learner.objective(*predicted))

    def balanced_loss(self, parameters: Tensor) -> float:
        outputs, targets = self._predict(parameters, self._balanced_sample())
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


def _turns(labels: np.ndarray) -> np.ndarray:
    """For each label, how many equal ones come before it."""
    return np.tril(labels[:, None] == labels, -1).sum(axis=1)
