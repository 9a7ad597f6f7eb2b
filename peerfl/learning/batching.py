"""Runs a text classifier so that no row's output depends on the other rows of its batch.

Most models ignore padding on the right. XLNet answers from the last position, and FNet or ConvBERT
mix padding into the text. BART and T5 fail on rows with unequal numbers of end-of-text tokens.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

TOLERANCE = 1e-4  # relative to the largest value
PROBE_PADDING = 4  # tokens
Side = Literal["right", "left"]


@dataclass(frozen=True)
class Batching:
    """Splits a batch into the parts that a model can take together."""

    padding: int | None  # the token that the model takes for padding
    end: int | None  # the token that rows must have equally often
    side: Side | None  # on which the model ignores padding

    @staticmethod
    def of(model: Any) -> "Batching":
        """One that pads no row, which suits any model."""
        settings = model.config.get_text_config()
        end = getattr(settings, "eos_token_id", None) if model.config.is_encoder_decoder else None
        return Batching(getattr(settings, "pad_token_id", None), end, side=None)

    def __call__(self, call: Callable[[Any], Any], inputs: Mapping[str, Any]) -> Any:
        if not {"input_ids", "attention_mask"} <= inputs.keys():
            return call(inputs)
        real = inputs["attention_mask"].bool()
        ids = inputs["input_ids"]
        if self.padding is not None:
            inputs = {**inputs, "input_ids": ids.where(real, self.padding)}
        if self.side == "right" and self.end is None:
            return call(inputs)
        groups = defaultdict(list)
        for row, (tokens, mask) in enumerate(zip(ids.cpu(), real.cpu(), strict=True)):
            ends = 0 if self.end is None else int((tokens[mask] == self.end).sum())
            groups[ends, self.side == "right" or tuple(mask.tolist())].append(row)
        parts = [(rows, call(_part(inputs, rows, real))) for rows in groups.values()]
        order = torch.tensor([row for rows, _ in parts for row in rows]).argsort()
        logits = torch.cat([part["logits"] for _, part in parts])
        outputs: dict[str, Any] = {"logits": logits[order]}
        if "labels" in inputs:
            outputs["loss"] = sum(len(rows) * part["loss"] for rows, part in parts) / len(ids)
        return outputs


def _part(inputs: Mapping[str, Any], rows: list[int], real: Tensor) -> dict[str, Any]:
    """These rows, without the positions that are padding in all of them."""
    used = real[rows].any(dim=0)

    def cut(key: str, value: Tensor) -> Tensor:
        by_position = key != "labels" and value.shape == real.shape
        return value[rows][:, used] if by_position else value[rows]

    return {k: cut(k, v) if isinstance(v, Tensor) else v for k, v in inputs.items()}


def differs(ours: Tensor, theirs: Tensor) -> bool:
    """By more than rounding."""
    return bool((ours - theirs).abs().max() > TOLERANCE * ours.abs().max())


@torch.no_grad()
def harmless_side(model: Any, ids: list[int], padding: int) -> Side | None:
    """The side on which padding changes nothing, found by trying it on one text."""

    def outputs(before: int, after: int) -> list[Tensor]:
        tokens = torch.tensor([ids], device=model.device)
        result = model(
            input_ids=pad(tokens, (before, after), value=padding),
            attention_mask=pad(torch.ones_like(tokens), (before, after)),
            output_hidden_states=True,
        )
        # The states show what the logits of an untrained head may hide.
        states = [each for each in result.get("hidden_states") or () if isinstance(each, Tensor)]
        return [result.logits, *(each[:, before : before + len(ids)] for each in states[-1:])]

    alone = outputs(0, 0)
    sides: dict[Side, tuple[int, int]] = {"right": (0, PROBE_PADDING), "left": (PROBE_PADDING, 0)}
    for side, widths in sides.items():
        pairs = zip(alone, outputs(*widths), strict=True)
        if all(a.shape == b.shape and not differs(a, b) for a, b in pairs):
            return side
    return None
