"""Opens a Hugging Face checkpoint's settings and tokenizer, and makes the two agree."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from peerfl.config.hub import MERGE_ADVICE, Source, require_model
from peerfl.config.jobs import HUB
from peerfl.errors import InputError, PeerflError

MAX_LENGTH = 256  # tokens, unless --max-length or the model says otherwise
SAMPLE = "Don't  PANIC:\tnaïve Café-goers paid $1,234.50!\n你好 🙂"


@contextmanager
def hugging_face(name: str) -> Iterator[Any]:
    """The transformers library, without its progress bars and notices, which every node repeats.

    Whatever fails within is refused as a fault of the checkpoint.
    """
    require_model(name)
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Or it would send the name of a repository without safetensors to a conversion service.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    try:
        yield transformers
    except PeerflError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if "file named model.safetensors" in reason:
            reason = "it has no safetensors weights, and others are not read, as they can hold code"
        raise InputError(f"cannot load {HUB}{name}: {reason}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def load(kind: Any, name: str, **options: Any) -> Any:
    """`kind.from_pretrained`, at the name's revision and without remote code."""
    source, revision = Source.of(name)
    return kind.from_pretrained(source, revision=revision, trust_remote_code=False, **options)


def load_settings(name: str) -> Any:
    with hugging_face(name) as transformers:
        source, revision = Source.of(name)
        if transformers.utils.find_adapter_config_file(source, revision=revision):
            raise InputError(f"{HUB}{name} holds LoRA adapters; {MERGE_ADVICE}")
        return load(transformers.AutoConfig, name)


def load_tokenizer(name: str, max_length: int | None = None, usual: int = MAX_LENGTH) -> Any:
    """With a padding token that the model has, and an example's length as `model_max_length`.

    Its `embedded` is the number of tokens that the model has.
    """
    settings = load_settings(name)
    with hugging_face(name) as transformers:
        tokenizer = load(transformers.AutoTokenizer, name)
        # Without its files, transformers makes a tokenizer that knows only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{HUB}{name} has no tokenizer; save one there with save_pretrained")
        tokenizer.embedded = embedded_tokens(settings, tokenizer)
        # Added tokens may well lie beyond, as long as no text holds one.
        beyond = set(range(tokenizer.embedded, len(tokenizer)))
        if beyond - tokenizer.added_tokens_decoder.keys():
            raise InputError(
                f"the tokenizer of {HUB}{name} has {len(tokenizer):,} tokens, but the model has "
                f"{tokenizer.embedded:,}; save the model's own tokenizer there"
            )
        positions = _offset_positions(settings, transformers)
        longest = _length(name, tokenizer, settings, positions, max_length)
        tokenizer.model_max_length = max_length or min(longest, usual)
        tokenizer.pad_token = _padding(name, tokenizer, settings, positions)
    return tokenizer


def embedded_tokens(settings: Any, tokenizer: Any) -> int:
    return getattr(settings.get_text_config(), "vocab_size", len(tokenizer))


def agree_on_padding(settings: Any, tokenizer: Any, transformers: Any) -> None:
    """A classifier finds the end of a text by its padding token."""
    if _offset_positions(settings, transformers) is None:
        settings.pad_token_id = settings.get_text_config().pad_token_id = tokenizer.pad_token_id


def _offset_positions(settings: Any, transformers: Any) -> Any:
    """The position embeddings of RoBERTa and its like, which count on from the padding's id."""
    if type(settings) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return None
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(settings, trust_remote_code=False)
    positions = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    return None if getattr(positions, "padding_idx", None) is None else positions


def _length(name: str, tokenizer: Any, settings: Any, positions: Any, wanted: int | None) -> int:
    """The most tokens that the model reads, which must allow the `wanted` ones."""
    limit = getattr(settings.get_text_config(), "max_position_embeddings", None) or 0
    if positions is not None:
        limit = len(positions.weight) - positions.padding_idx - 1
    if limit <= 0:  # XLNet's is -1
        limit = tokenizer.model_max_length
    if wanted and wanted > limit:
        raise InputError(f"--max-length is {wanted}, but {HUB}{name} reads {limit} tokens")
    if wanted and wanted <= (added := tokenizer.num_special_tokens_to_add()):
        raise InputError(f"--max-length {wanted} leaves no text beside {added} special tokens")
    return min(limit, tokenizer.model_max_length)


def _padding(name: str, tokenizer: Any, settings: Any, positions: Any) -> str:
    special = tokenizer.all_special_ids
    candidates = (
        None if positions is None else positions.padding_idx,  # which the model cannot change
        tokenizer.pad_token_id,
        None if settings.is_encoder_decoder else tokenizer.eos_token_id,  # they count that one
        getattr(settings.get_text_config(), "pad_token_id", None),
        tokenizer.unk_token_id,
        *special,
    )
    for token in candidates:
        if token in special and token < tokenizer.embedded:
            return tokenizer.convert_ids_to_tokens(token)
    raise InputError(
        f"the tokenizer of {HUB}{name} has no special token to pad with; "
        "set its pad_token, and save it with save_pretrained"
    )


def tokenizer_digest(name: str) -> str:
    """Of the vocabulary and of how text is cut up, since the files differ by library version."""
    tokenizer = load_tokenizer(name)
    vocabulary = sorted(tokenizer.get_vocab().items())
    words = tokenizer.decode([token for _, token in vocabulary[:: 1 + len(vocabulary) // 1000]])
    ids = tokenizer([SAMPLE, words, words.upper()], verbose=False)["input_ids"]
    content = [vocabulary, ids, tokenizer.eos_token_id, tokenizer.truncation_side]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
