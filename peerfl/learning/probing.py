"""Learns what a user's loss makes of outputs and targets, by calling it on made-up ones.

Shapes cannot tell which axis holds the classes, whether an output is a logit, or which labels are
ignored. A wrong guess would be a wrong accuracy, so the loss itself is asked.
"""

import logging
import math
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from peerfl.learning.losses import Loss
from peerfl.learning.outputs import Binary, OutputType, Regression, class_axes, classes_on

log = logging.getLogger("peerfl")
Pair = tuple[Tensor, Tensor]
# The ways to pair outputs with as many targets, the user's own first.
SHAPES: tuple[Callable[[Tensor, Tensor], Pair], ...] = (
    lambda outputs, targets: (outputs, targets),
    lambda outputs, targets: (outputs.reshape(targets.shape), targets),
    lambda outputs, targets: (outputs, targets.reshape(outputs.shape)),
    lambda outputs, targets: (outputs.reshape(-1, 1), targets.reshape(-1)),
    lambda outputs, targets: (outputs.reshape(-1), targets.reshape(-1, 1)),
)


def probed(loss: Loss, outputs: Any, targets: Any) -> tuple[Loss, OutputType]:
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return loss, OutputType()
    outputs = outputs.detach().to(torch.promote_types(outputs.dtype, torch.float32))
    if outputs.numel() == targets.numel():
        loss = _without_broadcasting(loss, outputs, targets)
        threshold = _threshold(loss, outputs, targets)
        return loss, Regression() if threshold is None else Binary(
            threshold, partial(_counted, loss)
        )
    margins = {axis: _margin(loss, axis, outputs, targets) for axis in class_axes(outputs, targets)}
    if rewarded := [axis for axis in margins if margins[axis] > 0]:
        axis = max(rewarded, key=margins.__getitem__)
        return loss, classes_on(axis, outputs, partial(_counted, loss))
    return loss, Regression() if targets.is_floating_point() else OutputType()


def _value(loss: Loss, outputs: Tensor, targets: Tensor) -> float:
    """NaN if the loss does not take these."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            return float(loss(outputs, targets))
    except Exception:
        return math.nan


def _without_broadcasting(loss: Loss, outputs: Tensor, targets: Tensor) -> Loss:
    """A loss that compares every output with every target does not notice their order."""

    def paired(
        shape: Callable[..., Pair], as_float: bool, outputs: Tensor, targets: Tensor
    ) -> Tensor:
        return loss(*shape(outputs, targets.to(outputs.dtype) if as_float else targets))

    ramp = torch.linspace(0.1, 0.9, outputs.numel()).to(outputs)
    rising, labels = ramp.view(outputs.shape), (ramp > 0.5).to(targets).view(targets.shape)
    for as_float, shape in product((False, True), SHAPES):
        candidate = partial(paired, shape, as_float)
        near, far = _value(candidate, rising, labels), _value(candidate, rising.flip(0), labels)
        if abs(near - far) > 1e-4 * abs(far):
            return candidate
    if abs(_value(loss, rising, labels) - _value(loss, rising, torch.zeros_like(labels))) > 0:
        log.warning("your --loss compares every output with every target; does it broadcast?")
    return loss


def _threshold(loss: Loss, outputs: Tensor, targets: Tensor) -> float | None:
    """Above which an output says yes: 0 for a logit, 0.5 for a probability, None for a number."""

    def at(output: float, target: int) -> float:
        return _value(loss, torch.full_like(outputs, output), torch.full_like(targets, target))

    # Only values from 0 to 1 at first: on a GPU, a loss of probabilities aborts at any other.
    if at(0.999, 1) < 0.05 * at(0.001, 1):
        return 0.5 if at(1e-6, 1) > 1.5 * at(0.001, 1) else None
    is_logit = at(8, 1) < at(1, 1) < at(-1, 1) and at(-8, 0) < at(-1, 0) < at(1, 0)
    return 0.0 if is_logit else None


def _margin(loss: Loss, axis: int, outputs: Tensor, targets: Tensor) -> float:
    """How much the loss prefers right answers to wrong ones, if `axis` holds the classes."""
    count, rest = outputs.shape[axis], outputs.select(axis, 0).shape
    labels = torch.randint(count, rest, generator=torch.Generator().manual_seed(0), device="cpu")
    labels.view(-1)[0] = 1  # in case class 0 is padding

    def value(answers: Tensor) -> float:
        scores = (4.0 * one_hot(answers, count)).softmax(dim=-1).movedim(-1, axis).contiguous()
        return _value(loss, scores.to(outputs), labels.to(targets).view(targets.shape))

    return value((labels + 1) % count) - value(labels)


def _counted(loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
    """The outputs that the loss depends on, given these targets."""
    with torch.enable_grad():
        undecided = torch.full_like(outputs, 0.3, requires_grad=True)
        (gradient,) = torch.autograd.grad(loss(undecided, targets), undecided)
    return gradient.nan_to_num() != 0
