"""Runs a classifier on a fixed sample of local inputs, with patterns added to them.

A pattern is added to the largest floating-point input. A model that reads only tokens has it added
to every token's embedding instead.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot
from torch.utils._pytree import tree_leaves

from peerfl.errors import InputError
from peerfl.learning.calling import caller, map_tensors
from peerfl.learning.judge import without_cudnn
from peerfl.learning.learner import Learner
from peerfl.learning.outputs import Binary, Classes, OutputType
from peerfl.learning.replica import Replica, as_real
from peerfl.learning.seeding import seeded
from peerfl.support.randomness import generator

SAMPLE = 256  # inputs, unless they hold more than `SAMPLE_NUMBERS`
SAMPLE_NUMBERS = 2**23
SMALLEST_SAMPLE = 16
NOT_A_CLASSIFIER = (
    "--anti-backdoor needs a classifier that gives each example one class; it has no defence "
    "for regression, language models, or several labels an example"
)
NOTHING_TO_SEARCH = (
    "--anti-backdoor needs floating-point inputs, or tokens for an nn.Embedding that is called "
    "with the batch as its first dimension"
)


class TriggeredModel:
    def __init__(
        self, replica: Replica, call: Callable[[Any], Any], inputs: Any, batch_size: int
    ) -> None:
        """`call` gives the scores for a batch such as `inputs`, of at most about `batch_size`."""
        self.replica, self._call, self._inputs, self.batch_size = replica, call, inputs, batch_size
        tensors = _tensors(inputs)
        continuous = [each for each in tensors if each.is_floating_point()]
        tables = [each for each in replica.module.modules() if isinstance(each, nn.Embedding)]
        self._input: Tensor | None = None
        self.embedding: nn.Embedding | None = None
        if continuous:
            self.features = self._input = max(continuous, key=Tensor.numel)
            self.size = len(self._input)
        elif tensors and tables:
            self.size = len(tensors[0])
            self.embedding = self._token_table(tables)
            self.features = self._embedded(self.embedding, tensors[0])
        else:
            raise InputError(NOTHING_TO_SEARCH)
        self.skips_inputs = len(continuous) > 1 or bool(continuous and tables and tensors[1:])
        self.classes = self._read_outputs()

    @classmethod
    def of(cls, learner: Learner) -> Self:
        """On a node's training data."""
        config, data, task = learner.config, learner.train_data, learner.task
        if not classifies(task.output_type):
            raise InputError(NOT_A_CLASSIFIER)
        order = generator(config.private_seed, "patterns", learner.rank).permutation(len(data))
        with seeded(config, "patterns", learner.rank):
            numbers = sum(map(Tensor.numel, _tensors(learner.batch(data, order[:1])[0])))
            size = min(SAMPLE, max(SMALLEST_SAMPLE, SAMPLE_NUMBERS // max(numbers, 1)))
            inputs = learner.batch(data, order[:size])[0]
            return cls(learner.replica, task.outputs, inputs, config.eval_batch)

    @classmethod
    def on(cls, replica: Replica, inputs: Any) -> Self:
        """On one batch of the user's, which is taken to fit in memory."""
        forward = caller(replica.module, inputs)

        def call(inputs: Any) -> Any:
            outputs = forward(inputs)
            return outputs.get("logits") if isinstance(outputs, Mapping) else outputs

        kept = map_tensors(lambda each: each.detach().to(replica.vector.device, copy=True), inputs)
        return cls(replica, call, kept, max(map(len, _tensors(kept)), default=1))

    @torch.no_grad()
    def _token_table(self, tables: list[nn.Embedding]) -> nn.Embedding:
        """The largest whose output has a row for each example, as one of positions has not."""
        unfit, called = set[nn.Module](), set[nn.Module]()

        def note(table: nn.Module, tokens: Any, embedded: Tensor) -> None:
            (called if len(embedded) == count else unfit).add(table)

        with ExitStack() as hooks, self.replica.trying(self.replica.parameters):
            for table in tables:
                hooks.enter_context(table.register_forward_hook(note))
            for count in (2, 3):  # a text's length can equal only one of them
                with self._adding(torch.zeros(1, dtype=torch.long), torch.empty(count)) as inputs:
                    self._call(inputs)
        if not (fit := [table for table in tables if table in called - unfit]):
            raise InputError(NOTHING_TO_SEARCH)
        return max(fit, key=lambda table: table.num_embeddings)

    @staticmethod
    def _embedded(table: nn.Embedding, tokens: Tensor) -> Tensor:
        known = tokens.flatten().long().clamp(0, table.num_embeddings - 1).unique()
        return table.weight.detach()[known[:: 1 + len(known) // SAMPLE]]

    def _read_outputs(self) -> int:
        """The number of classes. Also settles whether the scores are probabilities."""
        rows = torch.arange(min(self.size, self.batch_size))
        pattern = torch.zeros_like(self.features[:1], dtype=torch.float32).requires_grad_()
        trying = self.replica.trying(self.replica.parameters)
        with trying, without_cudnn(), torch.enable_grad(), self._adding(rows, pattern) as inputs:
            versions = [each._version for each in _tensors(inputs)]
            outputs = self._call(inputs)
            self._changes_inputs = versions != [each._version for each in _tensors(inputs)]
            if not isinstance(outputs, Tensor) or outputs.shape[:1] != rows.shape:
                raise InputError(NOT_A_CLASSIFIER)
            if sum(size > 1 for size in outputs.shape[1:]) > 1:
                raise InputError(NOT_A_CLASSIFIER)
            if not outputs.requires_grad or (
                torch.autograd.grad(outputs.sum(), pattern, allow_unused=True)[0] is None
            ):
                raise InputError("--anti-backdoor needs a model with a gradient for its inputs")
        outputs = outputs.detach().float().reshape(len(rows), -1)
        self._gives_probabilities = bool(
            outputs.shape[1] > 1 and outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < 0.01
        )
        return max(2, outputs.shape[1])

    @contextmanager
    def _adding(self, rows: Tensor, patterns: Tensor) -> Iterator[Any]:
        """Gives a batch of all the rows for each pattern in turn, to call the model with."""

        def added(values: Tensor) -> Tensor:
            """To values by pattern and row."""
            lacking = (1,) * (values.dim() - patterns.dim())
            shaped = patterns.view(len(patterns), *lacking, *patterns.shape[1:])
            return (values + shaped.to(values.dtype)).flatten(0, 1)

        def take(tensor: Tensor) -> Tensor:
            if tensor is self._input:
                return added(tensor[rows][None])
            return (
                tensor[rows.repeat(len(patterns))] if tensor.shape[:1] == (self.size,) else tensor
            )

        def hook(table: nn.Module, tokens: Any, embedded: Tensor) -> Tensor:
            return added(embedded.unflatten(0, (len(patterns), -1)))

        with (
            self.embedding.register_forward_hook(hook)
            if self.embedding is not None
            else nullcontext()
        ):
            yield map_tensors(take, self._inputs)

    def _log_odds(self, outputs: Tensor, *shape: int) -> Tensor:
        """Each class's score less the mean of the others'."""
        scores = outputs.float().reshape(*shape, -1)
        if scores.shape[-1] == 1:
            return torch.cat([-scores, scores], dim=-1)
        if self._gives_probabilities:
            scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        return (scores - scores.mean(dim=-1, keepdim=True)) * (self.classes / (self.classes - 1))

    def present_scores(self, rows: Tensor, patterns: Tensor) -> Tensor:
        """Log-odds by pattern, row and class, of the module as it stands, with gradients."""
        with self._adding(rows, patterns) as inputs:
            return self._log_odds(self._call(inputs), len(patterns), len(rows))

    def weight_gradient(self, value: Tensor) -> Tensor:
        """Of a function of `present_scores`, as a flat vector."""
        tensors = list(self.replica.trainable.values())
        parts = torch.autograd.grad(value, tensors, materialize_grads=True)
        return torch.cat([as_real(part.to_dense()).flatten().float() for part in parts])

    def _batches(self, rows: Tensor, patterns: Tensor) -> tuple[Tensor, ...]:
        """So that the search fits wherever training does."""
        return patterns.split(max(1, self.batch_size // len(rows)))

    @torch.no_grad()
    def scores(self, models: Sequence[Tensor], rows: Tensor, patterns: Tensor) -> Tensor:
        """Log-odds by model, pattern, row and class."""
        parts = []
        for part in self._batches(rows, patterns):
            outputs = []
            with self._adding(rows, part) as inputs:
                for parameters in models:
                    with self.replica.trying(parameters):
                        outputs.append(self._call(self._spare(inputs)))
            parts.append(self._log_odds(torch.stack(outputs), len(models), len(part), len(rows)))
        return torch.cat(parts, dim=1)

    def _spare(self, inputs: Any) -> Any:
        """A copy, if the model changes its inputs in place."""
        return map_tensors(Tensor.clone, inputs) if self._changes_inputs else inputs

    @torch.enable_grad()
    def gradients(
        self, models: Sequence[Tensor], rows: Tensor, patterns: Tensor, classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`scores`, and by model and pattern the gradient of the score of the pattern's class."""
        scores, gradients = [], []
        batches = zip(self._batches(rows, patterns), self._batches(rows, classes), strict=True)
        for part, wanted in batches:
            part = part.detach().requires_grad_()
            aim = one_hot(wanted, self.classes).float()[:, None].expand(-1, len(rows), -1)
            odds, slopes = [], []
            with self._adding(rows, part) as inputs, without_cudnn():
                for parameters in models:
                    with self.replica.trying(parameters):
                        each = self._log_odds(self._call(self._spare(inputs)), len(part), len(rows))
                        slopes.append(torch.autograd.grad(each, part, aim, retain_graph=True)[0])
                    odds.append(each.detach())
            scores.append(torch.stack(odds))
            gradients.append(torch.stack(slopes))
        return torch.cat(scores, dim=1), torch.cat(gradients, dim=1)


def classifies(output_type: OutputType) -> bool:
    return (
        output_type.one_per_example
        if isinstance(output_type, Classes)
        else isinstance(output_type, Binary)
    )


def _tensors(inputs: Any) -> list[Tensor]:
    leaves = tree_leaves(dict(inputs) if isinstance(inputs, Mapping) else inputs)
    return [each for each in leaves if isinstance(each, Tensor) and each.dim()]
