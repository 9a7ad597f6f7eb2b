"""`--logit-adjustment` (Menon et al., arXiv 2007.07314), so that sites' models don't differ by
their class shares. The shares never leave the node, and the model is one for equal classes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from peerfl.config import Config
from peerfl.errors import InputError
from peerfl.learning.outputs import Classes, OutputType


class LogitAdjustment:
    """Cross-entropy on the logits plus the log of the class shares that training has seen."""

    def __init__(self, config: Config, output_type: OutputType, samples: int) -> None:
        is_classifier = isinstance(output_type, Classes) and output_type.one_per_example
        if not (is_classifier and config.loss in ("auto", "cross-entropy")):
            raise InputError(
                "--logit-adjustment needs one class for each example, and our own cross-entropy"
            )
        assert isinstance(output_type, Classes)
        self._classes, self._samples = output_type, samples
        self.counts = torch.zeros(output_type.count, dtype=torch.int64, device="cpu")

    def count(self, targets: Tensor) -> Tensor:
        """Notes a batch before its loss is taken, and returns the counts so far."""
        labels = targets[(targets >= 0) & (targets < len(self.counts))].long()
        self.counts += torch.bincount(labels, minlength=len(self.counts)).cpu()
        return self.counts

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        logits, labels = self._classes.rows(outputs, targets)
        # One more sample of each class, so that the model still learns not to say those we lack.
        shares = self.counts * (self._samples / max(1, int(self.counts.sum()))) + 1
        return cross_entropy(logits.float() + shares.log().to(logits.device), labels)
