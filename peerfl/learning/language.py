"""Pretrained language models."""

from typing import Any

import torch
from torch.nn.functional import cross_entropy

from peerfl.config.jobs import HUB
from peerfl.errors import InputError
from peerfl.learning.batching import differs
from peerfl.learning.checkpoints import hugging_face, load_settings
from peerfl.learning.pretrained import load_model, probe_ids, with_adapters


def load_language_model(name: str, lora: int | None = None) -> Any:
    settings = load_settings(name)
    with hugging_face(name) as transformers:
        masked = type(settings) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        refusal = InputError(f"{HUB}{name} is not a causal language model; give it a --target")
        if (masked and not getattr(settings, "is_decoder", False)) or settings.is_encoder_decoder:
            raise refusal
        model, new = load_model(transformers.AutoModelForCausalLM, name, settings)
        if not _learns_next_token(model):
            raise refusal
        return with_adapters(model, name, lora, new, "CAUSAL_LM") if lora else model


@torch.no_grad()
def _learns_next_token(model: Any) -> bool:
    """transformers also loads models that look ahead, or that leave it to us to shift labels."""
    ids = probe_ids(model)
    other = torch.cat([ids[:-1], ids[-2:-1]])
    ours, theirs = (model(input_ids=each[None], labels=each[None]) for each in (ids, other))
    logits = ours.logits[0]
    shifted, unshifted = cross_entropy(logits[:-1], ids[1:]), cross_entropy(logits, ids)
    copies = torch.isclose(ours.loss, unshifted) and not torch.isclose(ours.loss, shifted)
    return not copies and not differs(logits[:-1], theirs.logits[0, :-1])
