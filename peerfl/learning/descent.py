"""One step of the optimizer. Its batches give the gradient of one that held them all."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from peerfl.config import Config
from peerfl.learning.adjustment import LogitAdjustment
from peerfl.learning.task import Task, blaming


@dataclass
class Descent:
    config: Config
    task: Task
    parameters: list[nn.Parameter]
    adjustment: LogitAdjustment | None

    def loss(self, inputs: Any, targets: Any, examples: int | None) -> tuple[Tensor, int]:
        """A batch's mean loss, and its weight: the number of its terms, or 1 without `examples`."""
        outputs, loss = self.task.run(inputs, targets)
        if self.adjustment:
            loss = self.adjustment.loss(outputs, targets)
        if not examples:
            return loss, int(examples is None)
        terms = self.task.output_type.terms(outputs, targets)
        return loss, examples if terms is None else terms

    def backward(self, loss: Tensor, weight: int) -> None:
        with blaming(self.config):
            (loss if weight == 1 else loss * weight).backward()

    def step(self, optimizer: Any, weight: float) -> None:
        """`weight` is that of all the batches."""
        with blaming(self.config):
            for parameter in self.parameters if weight not in (0, 1) else ():
                if parameter.grad is not None:
                    parameter.grad /= weight
            if self.config.clip_grad:
                torch.nn.utils.clip_grad_norm_(self.parameters, self.config.clip_grad)
            optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None
