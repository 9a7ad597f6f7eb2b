"""DP-SGD (Abadi et al., 2016): Poisson batches, each example's gradient clipped, and noise."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from opacus.grad_sample import GradSampleHooks
from torch import Tensor
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_leaves

from peerfl.config import Config
from peerfl.data import units
from peerfl.data.samples import Batch, Samples, Shard, StreamSamples
from peerfl.errors import InputError
from peerfl.learning import optimizers
from peerfl.learning.learner import FIRST_BATCH, Learner
from peerfl.learning.replica import Replica
from peerfl.learning.seeding import seeded
from peerfl.learning.steps import by_tokens, lengths_of
from peerfl.learning.task import blaming
from peerfl.privacy import layers, noise
from peerfl.privacy.examples import losses_by_example
from peerfl.privacy.ledger import Ledger, steps_in_a_round

log = logging.getLogger("peerfl")
GRADIENT_BYTES = 256 << 20  # of the examples that pass through the model at once
TOLERANCE = 1e-3  # relative, between a gradient from a batch and the same one taken alone


class PrivateLearner(Learner):
    ledger: Ledger
    units: units.Units  # for training

    def __init__(self, config: Config, rank: int, replica: Replica, shard: Shard) -> None:
        layers.check_layers(replica.module)
        if isinstance(shard[0], StreamSamples):
            raise InputError("--epsilon samples from all the data, so the dataset needs a length")
        with layers.constant_buffers(replica.module):
            super().__init__(config, rank, replica, shard)
        for layer in self.module.modules():  # Opacus's hooks forbid it
            if getattr(layer, "inplace", False):
                layer.inplace = False  # type: ignore[assignment]
        # Opacus's hooks would see a checkpointed layer run twice.
        self._by_example = None if config.gradient_checkpointing else losses_by_example(self.task)
        with layers.constant_buffers(self.module):
            if self._by_example and not self._batches_well():
                self._by_example = None
        self._is_spent = False

    def keys_of(self, data: Samples) -> np.ndarray:
        """Files have their own. Other samples are read once, under a fixed seed."""
        if (keys := getattr(data, "units", None)) is not None:
            return np.asarray(keys)

        def content(index: int) -> bytes:
            with seeded(self.config, "unit"):
                leaves = tree_leaves(
                    [
                        dict(each) if isinstance(each, dict) else each
                        for each in self.batch(data, np.array([index]))
                    ]
                )
            return b"".join(map(_bytes_of, leaves))

        return units.each_its_own(units.hashed(map(content, range(len(data)))))

    def unseeded(self) -> AbstractContextManager[None]:
        """For dropout and augmentation, whose known draws would tie examples to their places."""
        return seeded(self.config, "private", int(noise.fresh_generator().integers(2**63)))

    def parts_of(self, data: Samples, indices: np.ndarray) -> list[np.ndarray]:
        """Those that may pass through the model together."""
        fitting = GRADIENT_BYTES // sum(each.nbytes for each in self._parameters)
        size = max(1, min(self.config.eval_batch, fitting)) if self._by_example else 1
        if (lengths := lengths_of(data)) is not None:
            return by_tokens(indices, size, lengths, self.config.device)
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def run(self, inputs: Any, targets: Any) -> tuple[Any, Tensor]:
        """The outputs of one of those parts, and a loss for each of its examples."""
        outputs, loss = self.task.run(inputs, targets)
        return outputs, self._by_example(outputs, targets) if self._by_example else loss.view(1)

    def train(
        self, round: int, poison: Callable[[Any, Any], Batch] | None = None, spent: float = 0.0
    ) -> float:
        config, rates, mechanism = (
            self.config,
            optimizers.LearningRateSum(),
            self.ledger["training"],
        )
        wanted = steps_in_a_round(config, mechanism.sample_rate)
        if (steps := self.ledger.spend("training", wanted)) < wanted and not self._is_spent:
            self._is_spent = True
            log.warning(f"node {self.rank}: its privacy budget is spent, so it goes on to mix only")
        self.module.train()
        with (
            self.unseeded(),
            torch.enable_grad(),
            self._hooks(),
            layers.constant_buffers(self.module),
        ):
            optimizer = self._optimizer or self._new_optimizer()
            for step in range(steps):
                optimizers.follow_schedule(optimizer, config, round + step / wanted)
                self._noisy_step(optimizer)
                rates.count(optimizer)
        self.steps, self.last_steps = self.steps + steps, steps
        self._optimizer = optimizer if config.keep_optimizer and steps else None
        return rates.total

    def _noisy_step(self, optimizer: Any) -> None:
        mechanism, clip = self.ledger["training"], self.config.clip_grad
        assert clip
        sizes, spending = [each.numel() for each in self._parameters], self.ledger.spending
        drawn = noise.gaussian(sum(sizes), mechanism.noise_multiplier * clip, np.float32)
        sums = torch.from_numpy(drawn).to(self.replica.vector.device).split(sizes)
        drawn = self.units.draw(noise.fresh_generator(), mechanism.sample_rate)
        for part in self.parts_of(self.train_data, drawn):
            gradients = self._gradients(part)
            norms = torch.stack([each.norm(dim=1) for each in gradients]).norm(dim=0)
            if not (is_finite := norms.isfinite()).all():  # a NaN would show through any noise
                norms, gradients = norms[is_finite], [each[is_finite] for each in gradients]
            factors = (clip / (norms + 1e-6)).clamp(max=1)
            for total, each in zip(sums, gradients, strict=True):
                total.addmv_(each.T, factors)
        expected = mechanism.sample_rate * spending.noisy_count * (1 - spending.judging_share)
        for parameter, total in zip(self._parameters, sums, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(
                total.view(parameter.shape) / expected
            )
        with blaming(self.config):
            optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None

    def _gradients(self, indices: np.ndarray) -> list[Tensor]:
        """For each parameter, a row for each example."""
        losses, found = self.run(*self.batch(self.train_data, indices))[1], []
        with blaming(self.config):
            losses.sum().backward()
        for each in self._parameters:
            gradient = each.grad_sample if self._by_example else each.grad  # type: ignore[attr-defined]
            if gradient is None:
                gradient = each.new_zeros(len(indices), each.numel())
            found.append(
                gradient.to_dense().reshape(len(indices), -1).to(each.device, torch.float32)
            )
            each.grad = None
            if self._by_example:
                each.grad_sample = None  # type: ignore[attr-defined]
        return found

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        if not self._by_example:
            yield
            return
        hooks = GradSampleHooks(self.module, loss_reduction="sum")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Full backward hook")
                yield
        finally:
            hooks.cleanup()

    def _batches_well(self) -> bool:
        """Whether a batch gives each example the gradient that it has alone.

        It does not where a layer mixes examples, or has them on another axis.
        """
        indices, by_example = np.arange(FIRST_BATCH) % len(self.train_data), self._by_example
        if not layers.has_per_sample_gradients(self.module):
            return False
        with self._without_dropout(), torch.enable_grad():
            self._by_example = None
            alone = torch.cat([self._flat_gradients(each) for each in indices[:, None]])
            self._by_example = by_example
            with suppress(Exception), self._hooks():
                together = self._flat_gradients(indices)
                return bool((together - alone).norm() <= TOLERANCE * alone.norm())
        return False

    def _flat_gradients(self, indices: np.ndarray) -> Tensor:
        with seeded(self.config, "task"):
            return torch.cat(self._gradients(indices), dim=1)

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        """transformers also drops out by functions, so there only layers with weights train."""
        for layer in self.module.modules():
            has_weights = any(each.requires_grad for each in layer.parameters(recurse=False))
            is_dropout = isinstance(layer, _DropoutNd)
            layer.training = has_weights if self.config.pretrained else not is_dropout
        try:
            yield
        finally:
            self.module.train()
            self.module.zero_grad()

    def dry_run(self) -> None:
        self.module.train()
        with seeded(self.config, "preflight"), self._hooks(), layers.constant_buffers(self.module):
            first = np.arange(FIRST_BATCH) % len(self.train_data)
            self._gradients(self.parts_of(self.train_data, first)[0])
        self._new_optimizer()


def _bytes_of(leaf: Any) -> bytes:
    if isinstance(leaf, Tensor):
        return leaf.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(leaf, np.ndarray | np.generic):
        return repr(leaf.tolist()).encode()
    if leaf is None or isinstance(leaf, str | bytes | int | float):
        return repr(leaf).encode()
    raise InputError(
        f"--epsilon needs examples of tensors, numbers or text, not {type(leaf).__name__}"
    )
