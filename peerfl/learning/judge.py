"""Tries other parameters on a node's own training data, for rules and attacks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from peerfl.data.samples import Batch, Samples, Subset
from peerfl.errors import InputError
from peerfl.learning import shifts
from peerfl.learning.evaluation import mean_loss
from peerfl.learning.learner import Learner
from peerfl.learning.outputs import Binary, Classes, NextToken
from peerfl.learning.replica import as_real
from peerfl.learning.seeding import seeded
from peerfl.support.randomness import generator

POOL = 512  # samples drawn in a round
SAMPLE = 256  # of these, how many a model is tried on
LARGE_MODEL = 5_000_000  # parameters, from which the sample shrinks with a round's training
TRAINED_PER_JUDGED = 14  # samples; then judging three neighbours costs a quarter of the training
FEWEST_EXAMPLES, FEWEST_TEXTS = 32, 8  # a language model has a term for each token
NEAR_CHANCE = 0.75  # as a share of the loss of a uniform guess

Sample = list[tuple[Batch, int]]  # micro-batches, each with its number of examples


class Trial(NamedTuple):
    """How parameters did on a sample that is the same throughout a round."""

    losses: Tensor  # one for each example or each batch, or just their mean
    outputs: Tensor | None = None  # given if the losses forgive a constant shift of them
    balanced: Tensor | None = None  # unshifted losses, weighted so that all classes count alike
    error: float = 0.0  # the deviation of noise in the mean loss; infinite if nothing was tried


class DataJudge:
    def __init__(self, learner: Learner, held_out: Subset | None = None) -> None:
        """A `trial` takes the `held_out` samples first, which the model has not memorised."""
        self.learner, self.task, self.config = learner, learner.task, learner.config
        size = sum(parameter.numel() for parameter in learner.module.parameters())
        self._is_large = size >= LARGE_MODEL
        self._held_out, output_type = held_out, self.task.output_type
        is_standardised = getattr(learner.test_data, "target_scaling", None) is not None
        self.unit = 1.0 if is_standardised or isinstance(output_type, Classes | Binary) else None
        self.begin(0)

    def begin(self, round: int) -> None:
        """Draws new samples, and lets go of the last round's."""
        self._keys = ("judge", self.learner.rank, round)
        self._samples: dict[int, Sample] = {}
        self._stratified: Sample | None = None
        self._tried: Sample | None = None
        self._beats_chance: bool | None = None

    @property
    def _size(self) -> int:
        trained = self.learner.last_steps * self.config.step_size
        fewest = FEWEST_TEXTS if isinstance(self.task.output_type, NextToken) else FEWEST_EXAMPLES
        affordable = max(fewest, trained // TRAINED_PER_JUDGED)
        return min(SAMPLE, affordable) if self._is_large else SAMPLE

    def _order(self) -> np.ndarray:
        return generator(self.config.seed, *self._keys).permutation(len(self.learner.train_data))

    def _load(self, indices: np.ndarray, data: Samples | None = None) -> Sample:
        learner, config, data = self.learner, self.config, data or self.learner.train_data
        parts = np.array_split(indices, math.ceil(len(indices) / config.eval_batch))
        with seeded(config, *self._keys):
            return [(learner.batch(data, part), len(part)) for part in parts]

    def _sample(self, size: int) -> Sample:
        if size not in self._samples:
            self._samples[size] = self._load(self._order()[:size])
        return self._samples[size]

    def _stratified_sample(self) -> Sample:
        """A class-stratified sample of the pool, so that rare classes are kept."""
        if self._stratified is None:
            pool = self._order()[:POOL]
            if len(pool) > self._size:
                labels = torch.cat([targets.flatten() for (_, targets), _ in self._load(pool)])
                pool = pool[_index_within_class(labels.cpu().numpy()).argsort(kind="stable")]
            self._stratified = self._load(pool[: self._size])
        return self._stratified

    @property
    def classes(self) -> int:
        if isinstance(output_type := self.task.output_type, Classes):
            return output_type.count
        batch, _ = self._sample(self.config.batch_size)[0]
        with self.learner.replica.trying(self.learner.replica.parameters), torch.no_grad():
            outputs = self.task.run(*batch)[0]
        if not isinstance(outputs, Tensor) or outputs.dim() < 2:
            raise InputError("the attack asks for the number of classes, and the model has none")
        return outputs.shape[1]

    def flipped(self, targets: Any) -> Tensor:
        return self.task.output_type.flipped(targets)

    @torch.no_grad()
    def _loss(self, parameters: Tensor, sample: Sample) -> float:
        losses = []
        with self.learner.replica.trying(parameters):
            for (inputs, targets), examples in sample:
                outputs, loss = self.task.run(inputs, targets)
                terms = self.task.output_type.terms(outputs, targets)
                losses.append((float(loss), examples if terms is None else terms))
                del outputs
        return mean_loss(losses)

    def batch_loss(self, parameters: Tensor) -> float:
        return self._loss(parameters, self._sample(self.config.batch_size))

    def balanced_loss(self, parameters: Tensor) -> float:
        """Classes count alike once our own model beats chance.

        A model first learns which classes are common, which raises its balanced loss. Judged by
        that loss, an attacker who undoes this learning would seem the best of neighbours.
        """
        classes, own = self.task.output_type, self.learner.replica.parameters
        if isinstance(classes, Classes) and classes.one_per_example:
            if self._beats_chance is None:
                loss = self._balanced_entropy(own, classes)
                self._beats_chance = loss < NEAR_CHANCE * math.log(classes.count)
                if self._beats_chance and parameters is own:
                    return loss
            if self._beats_chance:
                return self._balanced_entropy(parameters, classes)
        return self._loss(parameters, self._sample(self._size))

    @torch.no_grad()
    def _balanced_entropy(self, parameters: Tensor, classes: Classes) -> float:
        sample = self._stratified_sample()
        with self.learner.replica.trying(parameters):
            rows = [classes.rows(self.task.run(x, y)[0], y) for (x, y), _ in sample]
        scores, labels = map(torch.cat, zip(*rows, strict=True))
        weights = 1 / torch.bincount(labels, minlength=classes.count).clamp(min=1)
        return float(cross_entropy(scores.float(), labels, weight=weights))

    def _trial_sample(self) -> Sample:
        held_out, data = self._held_out, self.learner.train_data
        if not (held_out and isinstance(data, Subset)):
            return self._sample(self._size)
        if self._tried is None:
            first = generator(self.config.seed, *self._keys).permutation(held_out.indices)
            indices = np.concatenate([first, data.indices[self._order()[: self._size]]])
            self._tried = self._load(indices[: self._size], data.samples)
        return self._tried

    @torch.no_grad()
    def trial(self, parameters: Tensor) -> Trial:
        output_type, batches, losses = self.task.output_type, [], []
        sample = [batch for batch, _ in self._trial_sample()]
        if self.task.has_token_rows and shifts.are_answers(output_type, [y for _, y in sample]):
            return self._trial_of_answers(parameters, sample)
        with self.learner.replica.trying(parameters):
            for inputs, targets in sample:
                outputs, loss = self.task.run(inputs, targets)
                if shifts.can_shift(self.config, output_type, outputs, targets):
                    batches.append((outputs, targets))
                if output_type.terms(outputs, targets) != 0:
                    losses.append(float(loss))
                del outputs  # a language model's are large
        if len({each.shape[1:] for each, _ in batches}) == 1:  # sequences may differ in length
            rows = shifts.rows_of(output_type, *map(torch.cat, zip(*batches, strict=True)))
            trial = Trial(*shifts.losses_of(*rows))
            # Without the adjustment, an honest site's class shares would show in those as harm.
            return trial if self.config.logit_adjustment else trial._replace(balanced=None)
        return Trial(torch.tensor(losses or [0.0], dtype=torch.float64, device="cpu"))

    def _trial_of_answers(self, parameters: Tensor, sample: list[Batch]) -> Trial:
        """Sites differ in the words of their answers, as they do in their class shares."""
        tokens = shifts.commonest_tokens(targets for _, targets in sample)
        with self.learner.replica.trying(parameters):
            parts = [self.task.as_classes(inputs, targets, tokens) for inputs, targets in sample]
        rows, classes, rest = map(torch.cat, zip(*parts, strict=True))
        losses, outputs, _ = shifts.losses_of(rows, classes)
        return Trial(losses + rest, outputs)

    def gradient(self, parameters: Tensor) -> Tensor:
        replica, sample = self.learner.replica, self._sample(self._size)
        tensors, total = list(replica.trainable.values()), sum(examples for _, examples in sample)
        gradient = torch.zeros_like(parameters)
        views = gradient.split([as_real(tensor).numel() for tensor in tensors])
        with replica.trying(parameters), torch.enable_grad(), without_cudnn():
            for batch, examples in sample:
                loss = self.task.run(*batch)[1]
                parts = torch.autograd.grad(loss, tensors, materialize_grads=True)
                for view, part in zip(views, parts, strict=True):
                    view.add_(as_real(part.to_dense()).flatten(), alpha=examples / total)
        return gradient


@contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN's recurrent layers have no backward pass in eval mode.

    `torch.backends.cudnn.flags` would do, but it fails once the newer precision settings are used.
    """
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def _index_within_class(labels: np.ndarray) -> np.ndarray:
    """For each label, how many equal ones come before it."""
    return np.tril(labels[:, None] == labels, -1).sum(axis=1)
