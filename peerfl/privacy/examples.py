"""Each example's own loss, which no other example of its batch may affect."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from peerfl.learning.outputs import IGNORED, Binary, Classes, NextToken, Regression
from peerfl.learning.task import KeywordTask, Task

ExampleLosses = Callable[[Any, Any], Tensor]


def losses_by_example(task: Task) -> ExampleLosses | None:
    """For the losses that are known to be ours. Any other takes one example at a time."""
    config, kind = task.config, task.output_type
    if "loss" in config.own_code or (isinstance(task, KeywordTask) and not config.pretrained):
        return None
    if isinstance(kind, NextToken):
        end = -kind.offset or None
        return lambda o, t: _entropies(o[:, :end].movedim(-1, 1), t[:, kind.offset :])
    if isinstance(kind, Classes):
        return lambda outputs, targets: _entropies(*kind.arranged(outputs, targets))
    if isinstance(kind, Binary) and config.reads_files:  # where no target is left out
        return lambda o, t: binary_cross_entropy_with_logits(
            o.float().view(-1), t.float(), reduction="none"
        )
    if isinstance(kind, Regression):
        power = 1 if config.loss == "l1" else 2
        return lambda o, t: (
            (o.float().reshape(t.shape) - t).abs().pow(power).view(len(t), -1).mean(1)
        )
    return None


def _entropies(scores: Tensor, labels: Tensor) -> Tensor:
    """A mean over the whole batch's tokens would make each text's weight depend on the others."""
    terms = cross_entropy(scores.float(), labels, reduction="none").view(len(labels), -1)
    return terms.sum(dim=1) / (labels != IGNORED).view(len(labels), -1).sum(dim=1).clamp(min=1)
