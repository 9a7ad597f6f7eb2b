"""A node's measures on its held-out data."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map, tree_map_only

from peerfl.config.jobs import SCHEMA_FILE
from peerfl.data.files.schema import Schema
from peerfl.errors import InputError
from peerfl.learning.learner import Learner
from peerfl.learning.outputs import IGNORED
from peerfl.learning.scoring import Scorer, make_scorer, targets_of
from peerfl.learning.seeding import seeded
from peerfl.results import evaluation
from peerfl.results.folder import NodeFolder
from peerfl.support import plugins

LARGEST_EXPONENT = 709  # of a float


class Triggering(Protocol):
    """An attack whose success can be measured."""

    @property
    def target(self) -> Any: ...

    def triggered(self, inputs: Any) -> Any: ...


def _batches(learner: Learner) -> Iterator[np.ndarray]:
    size, count = learner.config.eval_batch, len(learner.test_data)
    return iter(np.split(np.arange(count), range(size, count, size)))


def mean_loss(losses: list[tuple[float, int]]) -> float:
    """Of batches' losses, each with its number of terms. A batch without any has no loss."""
    total = sum(terms for _, terms in losses)
    return sum(loss * terms / total for loss, terms in losses if terms) if total else math.nan


@torch.no_grad()
def evaluate(
    learner: Learner,
    round: int,
    backdoor: Triggering | None = None,
    folder: NodeFolder | None = None,
) -> dict[str, float | None]:
    """Loss and accuracy, the backdoor's success if there is one, and further metrics.

    Given a `folder`, a job on a file keeps the details there.
    """
    config, task, scorer = learner.config, learner.task, make_scorer(learner)
    scaling = getattr(learner.test_data, "target_scaling", None)
    losses: list[tuple[float, int]] = []
    correct: list[Tensor] = []
    fooled: list[Tensor] = []
    kept: list[Any] = []
    learner.module.eval()
    with seeded(config, "evaluate", learner.rank, round):
        for indices in _batches(learner):
            inputs, targets = learner.batch(learner.test_data, indices)
            outputs, loss = task.run(inputs, targets)
            terms = task.output_type.terms(outputs, targets)
            losses.append((float(loss), len(indices) if terms is None else terms))
            if (right := task.output_type.correct(outputs, targets)) is not None:
                correct.append(right)
            if backdoor:
                fooled.append(_fooled(learner, backdoor, inputs, targets))
            if scorer:
                scorer.add(outputs, targets)
            if config.metrics:
                kept.append(tree_map_only(Tensor, Tensor.cpu, (outputs, targets)))
            del outputs  # a language model's are large
        mean = mean_loss(losses)
        measured = {
            "accuracy": _share(correct),
            "loss": mean,
            "attack_success_rate": _share(fooled),
        }
        if task.reports_perplexity:
            measured["perplexity"] = math.inf if mean > LARGEST_EXPONENT else math.exp(mean)
        if scorer:
            measured |= scorer.figures()
            if folder:
                _keep_details(scorer, learner, round, folder)
        return measured | _metrics(config.metrics, scaling, kept) if config.metrics else measured


def _keep_details(scorer: Scorer, learner: Learner, round: int, folder: NodeFolder) -> None:
    if all(value is None for value in scorer.figures().values()):
        (folder.path / evaluation.FILE).unlink(missing_ok=True)
        return
    schema = folder.path.parent / SCHEMA_FILE
    names = Schema.load(schema).classes if schema.exists() else ()
    scorer.evaluation(round, targets_of(learner.train_data), names).keep(folder)


def _metrics(
    reference: str, scaling: tuple[float, float] | None, batches: list[Any]
) -> dict[str, float | None]:
    outputs = tree_map(lambda *parts: _joined(parts, 0), *(batch[0] for batch in batches))
    targets = tree_map(lambda *parts: _joined(parts, IGNORED), *(batch[1] for batch in batches))
    if scaling:
        mean, deviation = scaling
        outputs, targets = (each.double() * deviation + mean for each in (outputs, targets))
    with plugins.blame(f"--metrics {reference}"):
        numbers = plugins.load(reference)(outputs, targets)
    return as_numbers(numbers, f"--metrics {reference}")


def as_numbers(metrics: object, source: str) -> dict[str, float | None]:
    if not isinstance(metrics, Mapping):
        raise InputError(f"{source} must return a dict of numbers, not {type(metrics).__name__}")
    numbers: dict[str, float | None] = {}
    for name, value in metrics.items():
        try:
            numbers[str(name)] = None if value is None else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"{source}: {name} must be one number, not {value!r:.60}") from None
    return numbers


def _joined(parts: tuple[Any, ...], filler: int) -> Any:
    """Batches of sequences differ in length, and are padded to the longest."""
    if not isinstance(parts[0], Tensor):
        return None if parts[0] is None else list(parts)
    tensors = [torch.atleast_1d(part) for part in parts]
    longest = np.max([tensor.shape[1:] for tensor in tensors], axis=0)

    def padded(tensor: Tensor) -> Tensor:
        lacking = (longest - tensor.shape[1:])[::-1]
        return pad(tensor, [n for size in lacking for n in (0, int(size))], value=filler)

    return torch.cat(
        [each if each.shape[1:] == tuple(longest) else padded(each) for each in tensors]
    )


def _fooled(learner: Learner, backdoor: Triggering, inputs: Any, targets: Tensor) -> Tensor:
    outputs = learner.task.outputs(backdoor.triggered(inputs))
    right = learner.task.output_type.correct(outputs, torch.full_like(targets, backdoor.target))
    assert right is not None
    # Inputs that belong to the target anyway say nothing about the trigger, nor do unlabelled ones.
    labels = targets.flatten()
    return right[(labels != backdoor.target) & (labels >= 0)]


def _share(parts: list[Tensor]) -> float | None:
    total = sum(len(part) for part in parts)
    return sum(int(part.sum()) for part in parts) / total if total else None
