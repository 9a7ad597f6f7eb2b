"""Local training of one node's model on its own data."""

import time
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from peerfl.config import Config
from peerfl.data.samples import Batch, Fields, Samples, Shard, StreamSamples, Subset
from peerfl.errors import InputError
from peerfl.learning import optimizers
from peerfl.learning.adjustment import LogitAdjustment
from peerfl.learning.descent import Descent
from peerfl.learning.loader import make_loader
from peerfl.learning.outputs import Classes, NextToken
from peerfl.learning.replica import Replica
from peerfl.learning.seeding import seeded
from peerfl.learning.steps import by_tokens, cuts, epoch, lengths_of
from peerfl.learning.task import Task, blaming, make_task
from peerfl.support import heartbeat
from peerfl.support.randomness import generator

FIRST_BATCH = 3  # examples, on which the task is settled
HELD_OUT, MOST_HELD_OUT = 0.15, 32  # the share and the number of samples kept for the judge
MAX_LOGITS = 500_000_000  # bytes
VOCABULARY = 1000  # so many classes for each position make any model a language model

Step = list[tuple[Batch, int]]  # its batches, each with its number of examples


def _input_dtype(module: nn.Module) -> torch.dtype:
    """That of the first weights that are computed with. Those of one byte are only stored."""
    types = (each.dtype for each in module.parameters() if each.element_size() > 1)
    return next(each for each in types if each.is_floating_point or each.is_complex).to_real()


class Learner:
    def __init__(self, config: Config, rank: int, replica: Replica, shard: Shard) -> None:
        self.config, self.rank, self.replica, self.module = config, rank, replica, replica.module
        self.train_data, self.test_data = shard
        self.steps = self.last_steps = 0  # in all rounds, and in the last that trained
        self._parameters = [each for each in self.module.parameters() if each.requires_grad]
        self._dtype = torch.float32 if config.precision == "bf16" else _input_dtype(self.module)
        self._optimizer: Any = None
        with seeded(config, "task"), replica.trying(replica.parameters), torch.no_grad():
            first = self.batch(self.train_data, np.arange(FIRST_BATCH) % len(self.train_data))
            self.task = self._make_task(first)
            if config.metrics:
                self._check_logits_fit()
        self._adjustment = None
        if config.logit_adjustment:
            self._adjustment = LogitAdjustment(config, self.task.output_type, len(self.train_data))

    def _make_task(self, first: Batch) -> Task:
        return make_task(self.config, self.module, *first)

    def hold_out(self) -> Subset | None:
        """Takes some samples out of the training for good. A stream has none to set aside."""
        data = self.train_data
        count = min(MOST_HELD_OUT, int(HELD_OUT * len(data)))
        if not count or isinstance(data, StreamSamples):
            return None
        order = generator(self.config.seed, "judge's rows", self.rank).permutation(len(data))
        self.train_data = Subset(data, np.sort(order[count:]))
        return Subset(data, order[:count])

    def _check_logits_fit(self) -> None:
        """`--metrics` gets all the outputs at once, and a language model's are huge."""
        output_type, count = self.task.output_type, len(self.test_data)
        if not isinstance(output_type, Classes) or output_type.one_per_example:
            return
        if not isinstance(output_type, NextToken) and output_type.count < VOCABULARY:
            return
        size = self.config.batch_size
        batches = np.split(np.arange(count), range(size, count, size))
        longest = max(self.batch(self.test_data, each)[1].numel() // len(each) for each in batches)
        if (needed := 4 * count * longest * output_type.count) > MAX_LOGITS:
            raise InputError(
                f"--metrics would get {needed / 1e9:.1f} GB of logits for the {count:,} test texts "
                f"of node {self.rank}, and the limit is {MAX_LOGITS / 1e9:g} GB; "
                "leave it out, or give a smaller --test-data"
            )

    def batch(self, data: Samples, indices: np.ndarray) -> Batch:
        heartbeat.beat()
        with blaming(self.config):
            inputs, targets = data.batch(indices)
        device = self.replica.vector.device

        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, self._dtype if tensor.is_floating_point() else None)

        if isinstance(inputs, Fields):
            inputs = Fields(tree_map_only(Tensor, move, dict(inputs)))
        else:
            inputs = tree_map_only(Tensor, move, inputs)
        return inputs, tree_map_only(Tensor, lambda tensor: tensor.to(device), targets)

    def _epoch(self, shuffler: np.random.Generator) -> list[np.ndarray]:
        data = self.train_data
        return epoch(len(data), self.config.step_size, shuffler, lengths_of(data))

    def _steps_in_an_epoch(self) -> int:
        return 1 + len(cuts(len(self.train_data), self.config.step_size))

    def batches(self, round: int) -> Iterator[Batch]:
        """The round's training batches, on the model's device."""
        return (batch for step in self._steps(round) for batch, _ in step)

    def _steps(self, round: int) -> Iterator[Step]:
        config, lengths = self.config, lengths_of(self.train_data)

        def fetch(data: Samples, indices: np.ndarray) -> Step:
            if lengths is None or "loss" in config.own_code:  # which need not be a mean
                parts = np.split(indices, cuts(len(indices), config.batch_size))
            else:
                parts = by_tokens(indices, config.batch_size, lengths, config.device)
            return [(self.batch(data, part), len(part)) for part in parts]

        return iter(make_loader(self.train_data, fetch, self._batch_sampler(round)))

    def _batch_sampler(self, round: int) -> Iterator[np.ndarray]:
        """The round's epochs; or without end, from where the last round stopped."""
        config = self.config
        if config.counts_epochs:
            shuffler = generator(config.seed, "shuffle", self.rank, round)
            for _ in range(config.local_epochs):
                yield from self._epoch(shuffler)
            return
        first, done = divmod(self.steps, self._steps_in_an_epoch())
        for number in count(first):
            self._advance_stream(number)
            yield from self._epoch(generator(config.seed, "epoch", self.rank, number))[done:]
            done = 0

    def _advance_stream(self, epoch: int) -> None:
        if isinstance(self.train_data, StreamSamples):
            with blaming(self.config):
                self.train_data.advance_to(epoch)

    def train(
        self, round: int, poison: Callable[[Any, Any], Batch] | None = None, spent: float = 0.0
    ) -> float:
        """Returns the sum of learning rates. `spent` is what other work took of the seconds."""
        config, rates, begun = self.config, optimizers.LearningRateSum(), time.monotonic()
        steps = config.local_steps or config.local_epochs * self._steps_in_an_epoch()
        limit, progress = None if config.round_seconds else steps, 0.0
        self.module.train()
        with seeded(config, "train", self.rank, round), torch.enable_grad():
            optimizer = self._optimizer or self._new_optimizer()
            for step, batches in enumerate(islice(self._steps(round), limit), 1):
                optimizers.follow_schedule(optimizer, config, round + progress)
                self._step(optimizer, [(poison(*b), n) for b, n in batches] if poison else batches)
                rates.count(optimizer)
                self.steps, self.last_steps, progress = self.steps + 1, step, step / steps
                if config.round_seconds:
                    trained = time.monotonic() - begun
                    progress = (spent + trained) / config.round_seconds
                    # To the nearest whole step.
                    if spent + trained + trained / step / 2 >= config.round_seconds:
                        break
        self._optimizer = optimizer if config.keep_optimizer else None
        return rates.total

    def dry_run(self) -> None:
        """One step, and the state that a checkpoint would take, to show a mistake early."""
        with seeded(self.config, "preflight"):
            optimizer = self._new_optimizer()
            self._step(optimizer, next(self._steps(0)))
        if self.config.keep_optimizer:
            optimizers.optimizer_state(optimizer)

    def _new_optimizer(self) -> Any:
        with blaming(self.config):
            return optimizers.make_optimizer(self.config, self._parameters)

    def _step(self, optimizer: Any, batches: Step) -> None:
        descent, total = Descent(self.config, self.task, self._parameters, self._adjustment), 0
        for (inputs, targets), examples in batches:
            if self._adjustment:
                self._adjustment.count(targets)
            loss, weight = descent.loss(inputs, targets, examples if batches[1:] else None)
            if weight:
                descent.backward(loss, weight)
            total += weight
        descent.step(optimizer, total)

    def forget_optimizer(self) -> None:
        self._optimizer = None

    def state(self) -> dict[str, Tensor]:
        state = optimizers.optimizer_state(self._optimizer) if self._optimizer else {}
        state |= {"class counts": self._adjustment.counts} if self._adjustment else {}
        return state | {"steps": torch.tensor([self.steps, self.last_steps], device="cpu")}

    def restore(self, state: dict[str, Tensor]) -> None:
        if "steps" in state:
            self.steps, self.last_steps = state["steps"].tolist()
            self._advance_stream((self.steps - 1) // self._steps_in_an_epoch())
        if self._adjustment and "class counts" in state:
            self._adjustment.counts = state["class counts"]
        if "layout" in state:
            self._optimizer = self._new_optimizer()
            optimizers.load_optimizer_state(self._optimizer, state)
