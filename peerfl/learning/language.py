"""Pretrained language models: causal ones, and encoder-decoders for instruction data."""

from typing import Any

import torch
from torch.nn.functional import cross_entropy

from peerfl.config.jobs import HUB
from peerfl.errors import InputError
from peerfl.learning.batching import differs
from peerfl.learning.checkpoints import hugging_face, load, load_settings
from peerfl.learning.pretrained import load_model, probe_ids, with_adapters


def load_language_model(
    name: str, lora: int | None = None, precision: str = "fp32", answers: bool = False
) -> Any:
    """`answers` is whether examples have a prompt and an answer, as an encoder-decoder needs."""
    settings = load_settings(name)
    # A base that stays frozen is never held in float32, which might not fit.
    dtype = torch.bfloat16 if lora and precision == "bf16" else torch.float32
    with hugging_face(name) as transformers:
        masked = type(settings) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        advice = "choose one that is" if answers else "give it a --target"
        refusal = InputError(f"{HUB}{name} is not a causal language model; {advice}")
        if settings.is_encoder_decoder and answers:
            model, new = load_model(transformers.AutoModelForSeq2SeqLM, name, settings, dtype)
            return with_adapters(model, name, lora, new, "SEQ_2_SEQ_LM") if lora else model
        if (masked and not getattr(settings, "is_decoder", False)) or settings.is_encoder_decoder:
            raise refusal
        model, new = load_model(transformers.AutoModelForCausalLM, name, settings, dtype)
        if not _learns_next_token(model):
            raise refusal
        return with_adapters(model, name, lora, new, "CAUSAL_LM") if lora else model


def load_exported_generator(folder: str) -> tuple[Any, Any]:
    """The tokenizer and the model, with any adapters."""
    with hugging_face(folder) as transformers:
        import peft

        tokenizer = load(transformers.AutoTokenizer, folder)
        if not transformers.utils.has_file(folder, transformers.CONFIG_NAME):
            # Unlike transformers, peft takes the base at the commit that the adapters name.
            kind = peft.AutoPeftModelForCausalLM
        elif load(transformers.AutoConfig, folder).is_encoder_decoder:
            kind = transformers.AutoModelForSeq2SeqLM
        else:
            kind = transformers.AutoModelForCausalLM
        return tokenizer, load(kind, folder, use_safetensors=True, dtype=torch.float32).eval()


@torch.no_grad()
def _learns_next_token(model: Any) -> bool:
    """transformers also loads models that look ahead, or that leave it to us to shift labels."""
    ids = probe_ids(model)
    other = torch.cat([ids[:-1], ids[-2:-1]])
    ours, theirs = (model(input_ids=each[None], labels=each[None]) for each in (ids, other))
    logits, loss = ours.logits[0].float(), ours.loss.float()
    shifted, unshifted = cross_entropy(logits[:-1], ids[1:]), cross_entropy(logits, ids)
    copies = torch.isclose(loss, unshifted) and not torch.isclose(loss, shifted)
    return not copies and not differs(logits[:-1], theirs.logits[0, :-1])
