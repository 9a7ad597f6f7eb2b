"""How a batch becomes outputs and a loss. It is settled once, on a node's first batch.

Training, evaluation, the judge and the attacks on data all go through a `Task`, and read its
`output_type` instead of guessing from shapes.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn

from peerfl.config import Config
from peerfl.errors import InputError
from peerfl.learning import losses, shifts
from peerfl.learning.calling import caller, signature_of, takes_keywords
from peerfl.learning.economy import in_precision
from peerfl.learning.outputs import (
    Binary,
    NextToken,
    OutputType,
    Regression,
    class_axes,
    classes_on,
)
from peerfl.learning.probing import probed
from peerfl.learning.token_loss import TokenLoss
from peerfl.support import plugins

log = logging.getLogger("peerfl")
MULTI_LABEL = "multi_label_classification"


def blaming(config: Config) -> AbstractContextManager[None]:
    """For a call into the model, the data, the loss or the optimizer. They may be the user's."""
    theirs = config.own_code.keys() & {"model", "dataset", "loss", "optimizer", "collate"}
    return plugins.blame("passing one batch through the model") if theirs else nullcontext()


class Task:
    """Inputs go to the model, and its outputs and the targets to a loss."""

    output_type: OutputType
    reports_perplexity = has_token_rows = False

    def __init__(self, config: Config, module: nn.Module, inputs: Any, targets: Any) -> None:
        self.config, self._call = config, in_precision(config, caller(module, inputs))
        self._loss, self.output_type = self._choose_loss(module, inputs, targets)

    def _choose_loss(
        self, module: nn.Module, inputs: Any, targets: Any
    ) -> tuple[losses.Loss, OutputType]:
        name = self.config.loss
        # A user's loss may well expect the model's outputs whole.
        self._takes_logits = not plugins.is_reference(name) or takes_keywords(module, inputs)
        outputs = self.outputs(inputs)
        if not plugins.is_reference(name):
            return losses.built_in(name, outputs, targets, lambda axes: self._axis(axes, inputs))
        loss = plugins.load(name)
        with plugins.blame(f"--loss {name}"):
            loss = loss() if isinstance(loss, type) else loss  # such as torch.nn:HuberLoss
        if _predicts_next_token(module):
            return loss, NextToken(outputs.shape[-1], -1, one_per_example=False)
        return probed(loss, outputs, targets)

    def _axis(self, candidates: list[int], inputs: Any) -> int:
        """With as many positions as classes: the axis that does not shrink with the input."""
        whole = self.outputs(inputs).shape
        for axis in range(1, inputs.dim()) if isinstance(inputs, Tensor) else ():
            with suppress(Exception):
                shorter = self._call(inputs.narrow(axis, 0, inputs.shape[axis] - 1)).shape
                candidates = [each for each in candidates if shorter[each] == whole[each]]
        if len(candidates) == 1:
            return candidates[0]
        log.warning(
            f"taking axis 1 of the outputs {tuple(whole)} as the classes; if not, give a --loss"
        )
        return 1

    def outputs(self, inputs: Any) -> Any:
        with blaming(self.config):
            outputs = self._call(inputs)
        return _logits(outputs) if self._takes_logits else outputs

    def run(self, inputs: Any, targets: Any) -> tuple[Any, Tensor]:
        """The outputs and the loss."""
        outputs = self.outputs(inputs)
        with blaming(self.config):
            return outputs, self._loss(outputs, targets)

    def as_classes(self, inputs: Any, targets: Tensor, tokens: Tensor) -> list[Tensor]:
        """What `shifts.as_classes` gives for a language model's batch."""
        chunks = starmap(partial(shifts.as_classes, tokens=tokens), self._rows(inputs, targets))
        return [torch.cat(each) for each in zip(*chunks, strict=True)]

    def _rows(self, inputs: Any, targets: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """A language model's logits and labels, in chunks, for the tokens that count."""
        assert isinstance(self.output_type, NextToken)
        yield self.output_type.labelled(self.run(inputs, targets)[0], targets)


class KeywordTask(Task):
    """A model that takes keywords and returns its own loss, as those of Hugging Face do."""

    def __init__(self, config: Config, module: nn.Module, inputs: Any, targets: Any) -> None:
        self.config, self._call = config, in_precision(config, caller(module, inputs))
        self._takes_logits, self.reports_perplexity = True, _generates(module)
        logits = self.run(inputs, targets)[0]
        self.output_type = self._read(module, logits, targets)
        # Prompt tuning, for one, puts tokens of its own first.
        is_language = isinstance(self.output_type, NextToken)
        self.has_token_rows = is_language and logits.shape[:-1] == targets.shape

    def _read(self, module: nn.Module, logits: Any, targets: Any) -> OutputType:
        if not (isinstance(logits, Tensor) and isinstance(targets, Tensor)):
            return OutputType()
        if _predicts_next_token(module):
            return NextToken(logits.shape[-1], -1, one_per_example=False)
        if self.config.pretrained and _generates(module):
            return NextToken(logits.shape[-1], -1, one_per_example=False, offset=0)
        if getattr(getattr(module, "config", None), "problem_type", "") == MULTI_LABEL:
            return Binary(threshold=0.0)
        if targets.is_floating_point():
            return Regression()
        axes = class_axes(logits, targets)
        return classes_on(axes[-1], logits) if axes else OutputType()

    def run(self, inputs: Any, targets: Any) -> tuple[Any, Tensor]:
        with blaming(self.config):
            outputs = self._call(inputs if targets is None else {**inputs, "labels": targets})
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(
                'the model returned no loss; give the examples a target, under "labels" or the '
                'key that --target names, or have the model return {"loss": ...}'
            )
        return _logits(outputs), loss.reshape(())


class LanguageTask(KeywordTask):
    """A pretrained language model whose logits nobody reads, so that `run` need give none."""

    _token_loss: TokenLoss | None = None

    def __init__(self, config: Config, module: nn.Module, inputs: Any, targets: Any) -> None:
        super().__init__(config, module, inputs, targets)
        if self.has_token_rows and isinstance(self.output_type, NextToken):
            loss = TokenLoss(config, module, self._call, self.output_type)
            if loss.matches(inputs, targets, self.run(inputs, targets)[1]):
                self._token_loss = loss

    def run(self, inputs: Any, targets: Any) -> tuple[Any, Tensor]:
        if not self._token_loss:
            return super().run(inputs, targets)
        with blaming(self.config):
            return None, self._token_loss(inputs, targets)

    def _rows(self, inputs: Any, targets: Any) -> Iterator[tuple[Tensor, Tensor]]:
        return (self._token_loss.rows if self._token_loss else super()._rows)(inputs, targets)


def make_task(config: Config, module: nn.Module, inputs: Any, targets: Any) -> Task:
    wants_own_loss = config.loss == "auto" or (
        config.loss == "cross-entropy"
        and (_generates(module) if config.pretrained else _predicts_next_token(module))
    )
    takes_labels = takes_keywords(module, inputs) and "labels" in signature_of(module).parameters
    has_own_loss = targets is None or (takes_labels and wants_own_loss)
    if not has_own_loss:
        return Task(config, module, inputs, targets)
    is_language = (
        config.pretrained and _generates(module) and not (config.metrics or config.epsilon)
    )
    return (LanguageTask if is_language else KeywordTask)(config, module, inputs, targets)


def _logits(outputs: Any) -> Any:
    return outputs.get("logits", outputs) if isinstance(outputs, Mapping) else outputs


def _generates(module: Any) -> bool:
    return hasattr(module, "can_generate") and module.can_generate()


def _predicts_next_token(module: Any) -> bool:
    return _generates(module) and not module.config.is_encoder_decoder
