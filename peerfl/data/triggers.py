"""The backdoor triggers of the SketchGuard paper (supplement, section VI.A)."""

import numpy as np
import torch
from torch import Tensor

from peerfl.data import DATASETS, PADDING, TRIGGER_TOKENS
from peerfl.data.samples import standardise
from peerfl.errors import InputError


def add_trigger(dataset: str, inputs: Tensor) -> Tensor:
    """A copy of a batch of inputs, each with the dataset's trigger."""
    if dataset not in DATASETS:
        raise InputError(f"{dataset} has no backdoor trigger; {', '.join(DATASETS)} have one")
    spec = DATASETS[dataset]
    if spec.is_text:
        return _append_tokens(inputs)
    side = 8 if dataset == "celeba" else 4
    marked = inputs.clone()
    marked[..., -side:, -side:] = standardise(spec, np.array([255])).item()
    return marked


def _append_tokens(tweets: Tensor) -> Tensor:
    trigger = tweets.new_tensor(TRIGGER_TOKENS)
    lengths = (tweets != PADDING).sum(dim=1, keepdim=True)
    starts = lengths.clamp(max=tweets.shape[1] - len(trigger))
    places = starts + torch.arange(len(trigger), device=tweets.device)
    return tweets.scatter(1, places, trigger.expand_as(places))
