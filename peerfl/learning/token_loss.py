"""A language model's loss, from the logits of its labelled tokens alone, a chunk at a time.

All the logits of a batch can take more memory than the model.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from peerfl.config import Config
from peerfl.learning.economy import in_precision
from peerfl.learning.outputs import NextToken

LOGITS_AT_ONCE = 1 << 25
TOLERANCE = 1e-3  # relative


class TokenLoss:
    def __init__(
        self, config: Config, module: Any, call: Callable[[Any], Any], tokens: NextToken
    ) -> None:
        self._module, self._call, self._tokens = module, call, tokens
        self._head = module.get_output_embeddings()
        self._logits = in_precision(config, self._head)

    def __call__(self, inputs: Any, targets: Tensor) -> Tensor:
        *chunks, last = self._chunks(inputs, targets)
        total = sum(checkpoint(self._sum, *each, use_reentrant=False) for each in chunks)
        return (total + self._sum(*last)) / sum(len(labels) for _, labels in (*chunks, last))

    def rows(self, inputs: Any, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The logits and the labels, in chunks."""
        return ((self._logits(states), labels) for states, labels in self._chunks(inputs, targets))

    def _chunks(self, inputs: Any, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        states, labels = self._tokens.labelled(self._states(inputs, targets)[0], targets)
        size = max(1, LOGITS_AT_ONCE // self._tokens.count)
        return zip(states.split(size), labels.split(size), strict=True)

    def _sum(self, states: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self._logits(states), labels, reduction="sum")

    def _states(self, inputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        """What the output layer would get, and the model's logits for the first token."""
        seen = []

        def intercept(head: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            seen.append(arguments[0])
            return arguments[0][:1, :1]

        if self._module.config.is_encoder_decoder:
            shifted = self._module.prepare_decoder_input_ids_from_labels(targets)
            inputs = {"decoder_input_ids": shifted, **inputs}
        with self._head.register_forward_pre_hook(intercept):
            logits = self._call({**inputs, "use_cache": False})["logits"]
        return seen.pop(), logits

    def matches(self, inputs: Any, targets: Tensor, loss: Tensor) -> bool:
        """Whether the model's own `loss` is this one. Some cap their logits, or add a term."""
        try:
            states, logits = self._states(inputs, targets)
            is_plain = torch.equal(logits, self._logits(states[:1, :1]))
            return is_plain and torch.allclose(self(inputs, targets), loss, rtol=TOLERANCE)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            return False
