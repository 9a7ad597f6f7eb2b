"""Each example's loss after the best constant shift of a model's outputs.

Sites differ in their class shares, or in their targets' mean. An honest neighbour's model is
therefore shifted against our data, which says nothing of what it has learnt.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from peerfl.config import Config
from peerfl.learning.outputs import IGNORED, Binary, Classes, NextToken, OutputType, Regression

ITERATIONS = 6  # of iterative scaling
LEAST = 1e-30  # probability, above zero
MOST_TOKENS = 255  # of a language model, that get a shift of their own


def can_shift(config: Config, output_type: OutputType, outputs: Any, targets: Any) -> bool:
    """Whether the outputs are known to be one row of logits, or of numbers, for each example."""
    if isinstance(output_type, Classes):
        return output_type.one_per_example
    if not (isinstance(outputs, Tensor) and outputs.dim()):
        return False
    if isinstance(output_type, Binary):
        return outputs.numel() == len(outputs)
    # Further axes may differ in length from batch to batch.
    is_regression = isinstance(output_type, Regression) and config.loss in ("auto", "mse", "l1")
    return is_regression and outputs.dim() <= 2 and outputs.numel() == targets.numel()


def are_answers(output_type: OutputType, targets: list[Tensor]) -> bool:
    """Whether a language model's labels leave out a prompt, so that they are like classes."""
    if not isinstance(output_type, NextToken) or all(each.eq(IGNORED).all() for each in targets):
        return False
    return not output_type.offset or all(each[:, 1:2].eq(IGNORED).all() for each in targets)


def commonest_tokens(targets: Iterable[Tensor]) -> Tensor:
    tokens, counts = torch.cat([each[each != IGNORED] for each in targets]).unique(
        return_counts=True
    )
    return tokens[counts.argsort(descending=True, stable=True)[:MOST_TOKENS]]


def as_classes(logits: Tensor, labels: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With a class for each of these tokens, and one for all others.

    Returns the classes' logits, the labels' classes, and the loss that remains within a class.
    """
    logits, matches = logits.float(), labels[:, None] == tokens
    others = logits.index_fill(1, tokens, torch.finfo(torch.half).min).logsumexp(1, keepdim=True)
    rows = torch.cat([logits[:, tokens], others], dim=1)
    classes = matches.int().argmax(dim=1).where(matches.any(dim=1), len(tokens))
    return (
        rows,
        classes,
        (rows.gather(1, classes[:, None]) - logits.gather(1, labels[:, None]))[:, 0],
    )


def rows_of(output_type: OutputType, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A row of logits and a label for each example that counts, or of numbers and their targets."""
    outputs = outputs.float()
    if isinstance(output_type, Classes):
        scores, labels = output_type.rows(outputs, targets)
        are_probabilities = scores.ge(0).all() and scores.sum(dim=1).sub(1).abs().le(1e-2).all()
        return scores.clamp(min=LEAST).log() if are_probabilities else scores, labels
    if isinstance(output_type, Binary):
        kept = output_type.kept(outputs, targets).flatten()
        yes = outputs.flatten().logit(1e-6) if output_type.threshold else outputs.flatten()
        return torch.stack([0 * yes, yes], dim=1)[kept], (targets.flatten()[kept] > 0.5).long()
    return outputs.reshape(len(targets), -1), targets.float().reshape(len(targets), -1)


def losses_of(rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The shifted losses; the outputs, with logits centred; and a classifier's balanced losses.

    Those show what a neighbour knows of the classes of which we have few.
    """
    if targets.is_floating_point():
        errors = rows - targets
        return (errors - errors.mean(dim=0)).square().mean(dim=1), rows, None
    counts = torch.bincount(targets, minlength=rows.shape[1]).double()
    odds, factors = rows.double().softmax(dim=1).clamp(min=LEAST), torch.ones_like(counts)
    for _ in range(ITERATIONS):
        factors = (counts + 1) / ((odds @ factors).reciprocal() @ odds)
    chosen, weights = odds.gather(1, targets[:, None])[:, 0], counts[targets].reciprocal()
    shifted = -(chosen * factors[targets] / (odds @ factors)).log()
    return shifted, rows - rows.mean(dim=1, keepdim=True), -chosen.log() * weights / weights.mean()
