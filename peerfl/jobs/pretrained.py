"""What the jobs on a Hugging Face model have in common: loading it, and exporting it."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from torch import nn

from peerfl.config.hub import FOLDER, Source, pinned
from peerfl.config.inputs import Inputs
from peerfl.config.jobs import SCHEMA_FILE
from peerfl.data.files.schema import Number, Schema
from peerfl.errors import InputError
from peerfl.jobs.base import Digest, Job
from peerfl.jobs.weights import load_weights, read_weights
from peerfl.learning import heads
from peerfl.learning.checkpoints import load_tokenizer
from peerfl.learning.language import load_language_model
from peerfl.learning.pretrained import load_classifier
from peerfl.results.folder import NodeFolder

log = logging.getLogger("peerfl")


class PretrainedJob(Job):
    @property
    def base(self) -> str:
        """The name or folder of the model."""
        return str(self.config.pretrained)

    def named_model(self) -> nn.Module:
        schema, lora = self.schema, self.config.lora
        if not (labels := schema.outputs if schema else self.config.class_names):
            return load_language_model(self.base, lora, self.config.precision)
        quantity = schema.target if schema and isinstance(schema.target, Number) else None
        return load_classifier(self.base, labels, lora, quantity, bool(schema), self._trained())

    def _trained(self) -> list[str]:
        """The names of the tensors that a resumed run with adapters has trained."""
        config = self.config
        if not (config.lora and config.resume and config.out):
            return []
        for node in NodeFolder.all_in(config.out):
            for path in (node.model, *node.checkpoints().values()):
                with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
                    return file.keys()
        return []

    def digest(self) -> Digest:
        return super().digest()._replace(revision=Source.of(self.base).commit or FOLDER)

    def reopened(self, run: Path) -> Self:
        """The run's weights mean nothing on another base, or with another tokenizer."""
        config, inputs = self.config, Inputs(run, self.config.nodes)
        model = inputs.follow(config.model)
        if inputs.difference("model", config.model, model):
            raise InputError(
                f"{config.model} is gone, or has changed since the run in {run} began; "
                "put it back as it was"
            )
        # Adapters that were merged into 16 bits would be rounded away.
        return type(self)(pinned(config.replace(model=model, resume=True, precision="fp32")))

    def export(self, node: NodeFolder, folder: Path, merge: bool) -> str:
        model: Any = self.model(node.rank)
        load_weights(model, read_weights(node.model), node.model)
        self.export_preprocessing(model, folder)
        if merge or not self.config.lora:
            (model.merge_and_unload() if merge else model).save_pretrained(folder)
        else:
            has_base = self.exports_base(model)
            model.save_pretrained(folder, save_embedding_layers=False)
            if has_base:
                model.unload().save_pretrained(folder)
        return self.config.model_name

    def export_preprocessing(self, model: Any, folder: Path) -> None:
        """Writes what turns raw inputs into the model's, and makes the model agree with it."""
        if self.schema:
            _in_own_units(model, self.schema).save(folder / SCHEMA_FILE)
        _save_tokenizer(load_tokenizer(self.base, self.config.max_length), model, folder)

    def exports_base(self, model: Any) -> bool:
        """transformers reads an adapter's labels only from a folder that holds the base too."""
        return not model.can_generate()


def _in_own_units(model: Any, schema: Schema) -> Schema:
    """Folds a regression's scaling into its last layer, since `pipeline` reads no schema.

    transformers has no place for the mean in a head without a bias, so there the label names it.
    """
    if not isinstance(target := schema.target, Number):
        return schema
    _, last = heads.output_layer(model)
    heads.to_own_units(last, target)
    if last.bias is None and target.mean:
        label = heads.centred_label(target)
        model.config.id2label, model.config.label2id = {0: label}, {label: 0}
        log.warning(
            f"this model's head has no bias, so its output is labelled {label!r}: "
            f"add {target.mean:.15g} to its output, as `peerfl predict` does"
        )
    rest = Number(name=target.name, mean=target.mean if last.bias is None else 0, std=1)
    return schema.model_copy(update={"target": rest})


def stop_at(model: Any, token: int | None) -> None:
    """Adds a token to those that end the model's generation."""
    ends = model.generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else ends or []
    if token not in (None, *ends):
        model.generation_config.eos_token_id = [token, *ends]


def _save_tokenizer(tokenizer: Any, model: Any, folder: Path) -> None:
    """A classifier's pads on the side that the model ignores, for a `pipeline` with batches.

    A language model stops at the token with which the tokenizer ended the texts in training.
    """
    if not hasattr(model, "batching"):
        stop_at(model, tokenizer.eos_token_id)
    elif model.batching.side:
        # Only what is among `init_kwargs` is saved.
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = model.batching.side
    tokenizer.save_pretrained(folder)
