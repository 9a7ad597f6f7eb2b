"""Hugging Face models. Only safetensors are read, and no remote code is run."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from peerfl.config.hub import Source
from peerfl.config.jobs import HUB
from peerfl.data.files.schema import Number
from peerfl.errors import InputError
from peerfl.learning import heads
from peerfl.learning.batching import Batching, harmless_side
from peerfl.learning.checkpoints import (
    SAMPLE,
    agree_on_padding,
    embedded_tokens,
    hugging_face,
    load,
    load_settings,
    load_tokenizer,
)

PROBE_LENGTH = 8  # tokens
# Their kernels read the weights of `out_proj` directly, so peft refuses an adapter there.
MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def load_classifier(
    name: str,
    labels: Sequence[str],
    lora: int | None = None,
    quantity: Number | None = None,
    needs_tokenizer: bool = True,
    stored: Collection[str] = (),
) -> Any:
    """A text's classifier, or a regression of the quantity. Call it through its `batching`."""
    settings = load_settings(name)
    with hugging_face(name) as transformers:
        kind = transformers.AutoModelForSequenceClassification
        if type(settings) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise InputError(f"transformers has no classifier for {settings.model_type} models")
        tokenizer = _tokenizer(name, needs_tokenizer)
        if tokenizer:
            agree_on_padding(settings, tokenizer, transformers)
        model, new = load_with_head(kind, name, settings, labels, quantity, stored)
        model.batching = _batching(model, tokenizer) if tokenizer else Batching.of(model)
        return with_adapters(model, name, lora, new, "SEQ_CLS") if lora else model


def load_with_head(
    kind: Any,
    name: str,
    settings: Any,
    labels: Sequence[str],
    quantity: Number | None = None,
    stored: Collection[str] = (),
) -> tuple[Any, set[str]]:
    """The model with an output for each label, and the names of the layers that must train whole.

    Of a head that the checkpoint has, each label keeps its row, and the other rows are new.
    `stored` are the names of the tensors that the run has saved, if it has begun.
    """
    rows = heads.known_rows(labels, settings.id2label)
    earlier = _stored_layer(kind, name, settings) if rows else None
    settings.id2label = dict(enumerate(labels))
    settings.label2id = {label: i for i, label in enumerate(labels)}
    settings.problem_type = "single_label_classification" if labels[1:] else "regression"
    model, new = load_model(kind, name, settings)
    head, layer = heads.output_layer(model)
    # A stored run whose adapters learnt to suit a frozen head needs that head as it is.
    copies = {each.partition(".modules_to_save.")[0] for each in stored}
    if not stored or any(each.endswith((f".{head}", ".classifier")) for each in copies):
        if head not in new:
            heads.reset(layer)
        if earlier:
            heads.copy_rows(layer, earlier, rows)
        if earlier and quantity:
            heads.to_standard_units(layer, quantity)
        new.add(head)
    return model, new


def load_exported(folder: str) -> tuple[Any, Any]:
    """The tokenizer and the classifier, with any adapters. Call it through its `batching`."""
    with hugging_face(folder) as transformers:
        tokenizer = load(transformers.AutoTokenizer, folder)
        model = load(transformers.AutoModelForSequenceClassification, folder, use_safetensors=True)
        tokenizer.embedded = embedded_tokens(model.config, tokenizer)
        model.batching = _batching(model.eval(), tokenizer)
    return tokenizer, model


def _tokenizer(name: str, needed: bool) -> Any:
    try:
        return load_tokenizer(name)
    except InputError:
        if needed:
            raise
        return None


def load_model(
    kind: Any, name: str, settings: Any, dtype: torch.dtype = torch.float32
) -> tuple[Any, set[str]]:
    """The model, and the names of its layers that the checkpoint lacks."""
    model, loading = load(
        kind,
        name,
        config=settings,
        dtype=dtype,
        use_safetensors=True,
        use_kernels=False,  # on a GPU, transformers would fetch code from the hub and run it
        ignore_mismatched_sizes=True,  # a head for another number of classes is replaced
        output_loading_info=True,
    )
    new = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
    body = f"{model.base_model_prefix}."
    if lost := sorted(key for key in new if key.startswith(body) and "pooler" not in key):
        raise InputError(f"{HUB}{name} lacks {len(lost)} of its weights, such as {lost[0]}")
    return model, {key.rpartition(".")[0] for key in new}


def _stored_layer(kind: Any, name: str, settings: Any) -> nn.Linear | None:
    """The checkpoint's output layer. Settings may name labels where the weights have none."""
    model, new = load_model(kind, name, settings)
    head, layer = heads.output_layer(model)
    return None if head in new else layer


def _batching(model: Any, tokenizer: Any) -> Batching:
    ids = tokenizer(SAMPLE, truncation=True, max_length=PROBE_LENGTH)["input_ids"]
    batching = Batching.of(model)
    if (end := batching.end) is not None and end not in ids:
        raise ValueError(f"it answers at token {end}, with which its tokenizer does not end a text")
    # Unknown words may have become the token that pads.
    word = min(set(range(len(tokenizer.all_special_ids) + 1)) - set(tokenizer.all_special_ids))
    ids = [word if each == tokenizer.unk_token_id else each for each in ids] or [word]
    padding = tokenizer.pad_token_id if batching.padding is None else batching.padding
    return Batching(padding, end, harmless_side(model, ids, padding))


def probe_ids(model: Any) -> torch.Tensor:
    """A short text, which ends as an encoder-decoder needs it to."""
    count = getattr(model.config.get_text_config(), "vocab_size", PROBE_LENGTH)
    ids, end = [i % count for i in range(PROBE_LENGTH)], Batching.of(model).end
    return torch.tensor(ids if end is None else [*ids[1:], end], device=model.device)


def with_adapters(
    model: Any,
    name: str,
    rank: int,
    whole: set[str],
    task: str | None,
    pictures: dict[str, torch.Tensor] | None = None,
) -> Any:
    """Adapters on the body's linear layers. The layers that `whole` names train without.

    A vision model has no `task` in peft. It is tried on `pictures`, and its convolutions adapt too.
    """
    import peft
    from transformers.pytorch_utils import Conv1D

    body = set(model.base_model.modules()) - {model.get_output_embeddings()}
    linear = {
        path: module
        for path, module in model.named_modules()
        if (isinstance(module, nn.Linear | Conv1D) or (pictures and _is_plain_convolution(module)))
        and module in body
        and path not in whole
        and not (model.config.model_type in MAMBAS and path.endswith(".out_proj"))
    }
    settings = peft.LoraConfig(
        task_type=task,
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(linear),
        # Given a task, peft saves the classifier by itself.
        modules_to_save=sorted(p for p in whole if not (task and p.startswith("classifier."))),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
    )
    try:
        adapted = peft.get_peft_model(model, settings, revision=Source.of(name).revision)
        with torch.no_grad():
            adapted(**pictures or _probe_text(model, task))
    except (ValueError, TypeError, AttributeError) as error:
        reason = str(error).partition(". ")[0]
        raise InputError(f"peft cannot adapt {HUB}{name} ({reason}); leave out --lora") from None
    return adapted


def _is_plain_convolution(module: nn.Module) -> bool:
    """peft cannot merge an adapter into a grouped one, nor into one that rescales its weights."""
    return type(module) is nn.Conv2d and module.groups == 1


def _probe_text(model: Any, task: str | None) -> dict[str, torch.Tensor]:
    ids = probe_ids(model)[None]
    answers = {"labels": ids} if task == "SEQ_2_SEQ_LM" else {}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **answers}


def _was_loaded(model: nn.Module) -> bool:
    """`name_or_path` does not tell, since a model that is made from a loaded config has it too."""
    marks = (getattr(each, "_is_hf_initialized", False) for each in model.parameters())
    return hasattr(model, "_weight_conversions") or any(marks)  # a copy keeps only the first


def pretrained_parameters(module: Any) -> Iterator[nn.Parameter]:
    """Those in the bodies that `from_pretrained` has loaded, anywhere in a module.

    Adapters are left out, and so are poolers, which many checkpoints lack.
    """
    if hasattr(type(module), "base_model_prefix") and _was_loaded(module):
        adapted = hasattr(module, "peft_config")
        for name, parameter in module.base_model.named_parameters():
            if "pooler" not in name and not (adapted and parameter.requires_grad):
                yield parameter
    else:
        for child in module.children():
            yield from pretrained_parameters(child)
