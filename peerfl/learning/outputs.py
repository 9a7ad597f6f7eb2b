"""The types of a model's outputs: classes, binary, regression, the next token, or unknown."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from peerfl.errors import InputError

IGNORED = -100  # the label that torch and transformers leave out of a loss
Counted = Callable[[Tensor, Tensor], Tensor]  # which targets enter a user's loss


class OutputType:
    """Outputs that only the loss understands."""

    has_accuracy = False

    def terms(self, outputs: Any, targets: Any) -> int | None:
        """How many terms a batch's loss is the mean of, if that is not one for each example."""
        return None

    def correct(self, outputs: Any, targets: Any) -> Tensor | None:
        """Which of those terms are predicted rightly, if there is such a thing."""
        return None

    def flipped(self, targets: Any) -> Tensor:
        raise InputError("label-flip needs classes or numbers as targets")


class Regression(OutputType):
    def flipped(self, targets: Tensor) -> Tensor:
        return -targets


@dataclass
class Binary(OutputType):
    """One output for each target, which says yes above a threshold."""

    has_accuracy = True
    threshold: float
    counted: Counted | None = None

    def kept(self, outputs: Tensor, targets: Tensor) -> Tensor:
        kept = (targets >= 0) & (targets <= 1)
        return kept & self.counted(outputs, targets).reshape(kept.shape) if self.counted else kept

    def terms(self, outputs: Tensor, targets: Tensor) -> int:
        return int(self.kept(outputs, targets).sum())

    def correct(self, outputs: Tensor, targets: Tensor) -> Tensor:
        right = (outputs.reshape(targets.shape) > self.threshold) == (targets > 0.5)
        return right[self.kept(outputs, targets)]

    def flipped(self, targets: Tensor) -> Tensor:
        return (
            ~targets if targets.dtype == torch.bool else (1 - targets).where(targets >= 0, targets)
        )


@dataclass
class Classes(OutputType):
    """A score for each of `count` classes, along one axis."""

    has_accuracy = True
    count: int
    axis: int = 1
    one_per_example: bool = True
    counted: Counted | None = None

    def arranged(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """As cross-entropy takes them: the classes on axis 1, and integer labels."""
        scores = outputs.movedim(self.axis, 1)
        return scores, targets.reshape(scores.shape[:1] + scores.shape[2:]).long()

    def rows(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """A row of scores and a label, for each target that counts."""
        scores, labels = self.arranged(outputs, targets)
        kept = (labels >= 0) & (labels < self.count)
        if self.counted:
            kept &= self.counted(outputs, targets).any(dim=self.axis)
        return scores.movedim(1, -1)[kept], labels[kept]

    def terms(self, outputs: Tensor, targets: Tensor) -> int:
        return len(self.rows(outputs, targets)[1])

    def correct(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        scores, labels = self.rows(outputs, targets)
        return scores.argmax(dim=1) == labels

    def flipped(self, targets: Tensor) -> Tensor:
        is_class = (targets >= 0) & (targets < self.count)
        return (self.count - 1 - targets).where(is_class, targets)


@dataclass
class NextToken(Classes):
    """Each position predicts a token. The measure is perplexity, not accuracy."""

    has_accuracy = False
    offset: int = 1  # from a position to its label; an encoder-decoder shifts its inputs instead

    def terms(self, outputs: Tensor, targets: Tensor) -> int:
        return int((targets[..., self.offset :] != IGNORED).sum())

    def labelled(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """A row of the outputs and a label, for each token that counts."""
        labels = targets[:, self.offset :]
        return outputs[:, : labels.shape[1]][labels != IGNORED], labels[labels != IGNORED]

    def correct(self, outputs: Tensor, targets: Tensor) -> None:
        return None


def class_axes(outputs: Tensor, targets: Tensor) -> list[int]:
    """The axes that may hold the classes, going by the shapes alone."""

    def squeezed(shape: tuple[int, ...]) -> list[int]:
        return [size for size in shape if size != 1]

    shape = outputs.shape
    return [
        axis
        for axis in range(1, len(shape))
        if shape[axis] > 1 and squeezed(shape[:axis] + shape[axis + 1 :]) == squeezed(targets.shape)
    ]


def classes_on(axis: int, outputs: Tensor, counted: Counted | None = None) -> Classes:
    count = outputs.shape[axis]
    return Classes(count, axis, outputs.numel() == len(outputs) * count, counted)
