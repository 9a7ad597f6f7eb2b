"""A classifier's output layer: which label each row stands for, and a regression's units."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from peerfl.data.files.cells import key
from peerfl.data.files.schema import Number

_OFFSET = re.compile(r" [-+] [\d.e+-]+$")  # as `centred_label` writes it


def output_layer(model: Any) -> tuple[str, nn.Linear]:
    """The last layer that has an output for each label, and its name."""
    *_, last = (
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer.out_features == model.config.num_labels
    )
    return last


def known_rows(labels: Sequence[str], stored: Mapping[int, str]) -> dict[int, int]:
    """For each of our labels that a checkpoint has too, its row there."""
    if (len(labels) == 1) != (len(stored) == 1):  # a class is no quantity
        return {}
    # A checkpoint that was trained on the classes 0, 1, ... calls them LABEL_0, LABEL_1, ...
    rows = {key(str(name).removeprefix("LABEL_")): row for row, name in stored.items()}
    if len(stored) == 1:
        rows[key(_OFFSET.sub("", str(stored[0])))] = 0
    rows |= {key(str(name)): row for row, name in stored.items()}
    return {i: rows[key(label)] for i, label in enumerate(labels) if key(label) in rows}


def centred_label(target: Number) -> str:
    """What a head without a bias predicts, such as "stars - 500"."""
    return f"{target.name} {'-' if target.mean > 0 else '+'} {abs(target.mean):.15g}"


@torch.no_grad()
def reset(layer: nn.Linear) -> None:
    """As transformers makes a new head."""
    nn.init.normal_(layer.weight, std=0.02)
    if layer.bias is not None:
        layer.bias.zero_()


@torch.no_grad()
def copy_rows(layer: nn.Linear, stored: nn.Linear, rows: Mapping[int, int]) -> None:
    for ours, theirs in zip(layer.parameters(), stored.parameters(), strict=True):
        ours[list(rows)] = theirs[list(rows.values())]


@torch.no_grad()
def to_own_units(layer: nn.Linear, target: Number) -> None:
    """From the standardised target, on which a regression trains. The mean needs a bias."""
    layer.weight *= target.std
    if layer.bias is not None:
        layer.bias.mul_(target.std).add_(target.mean)


@torch.no_grad()
def to_standard_units(layer: nn.Linear, target: Number) -> None:
    """The inverse of `to_own_units`."""
    layer.weight /= target.std
    if layer.bias is not None:
        layer.bias.sub_(target.mean).div_(target.std)
