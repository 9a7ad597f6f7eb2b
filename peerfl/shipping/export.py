"""Writes one node's final model as a folder that stands on its own."""

import json
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor, nn

from peerfl.config import Config, script, settings
from peerfl.config.hub import pinned
from peerfl.config.inputs import Inputs
from peerfl.config.jobs import SCHEMA_FILE
from peerfl.data.files.agreement import schema_of
from peerfl.data.files.schema import Number, Schema
from peerfl.errors import InputError, PeerflError
from peerfl.learning import heads
from peerfl.learning.checkpoints import load_tokenizer
from peerfl.learning.sources import make_model
from peerfl.results.folder import NodeFolder, make_directory
from peerfl.shipping.vetting import choose, vet

log = logging.getLogger("peerfl")
FORMAT = 1
MANIFEST, WEIGHTS = "peerfl.json", "model.safetensors"


def export(
    run: Path, to: Path, rank: int | None = None, merge: bool = False, force: bool = False
) -> int:
    """Returns the rank that it took. The folder appears whole, or not at all."""
    # The run's own copy of the schema, wherever the original is by now.
    config = settings.load(run).model_copy(update={"out": run, "schema": None})
    script.check_exportable(config, run)
    if merge and not config.lora:
        raise InputError(f"--merge folds in LoRA adapters, and the run in {run} has none")
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InputError(f"{to} exists and is not an empty folder; choose another --to")
    node = choose(config, run, rank)
    verdict = vet(config, run, node, force)
    if config.pretrained:
        config = _with_same_base(config, run)
    make_directory(to.parent)
    try:
        with tempfile.TemporaryDirectory(prefix=".peerfl-", dir=to.parent) as scratch:
            folder = Path(scratch, "export")
            folder.mkdir()
            _write(config, node, folder, merge, verdict)
            folder.replace(to.resolve())
    except OSError as error:
        raise PeerflError(f"cannot write {to}: {error.strerror}") from None
    return node.rank


def _with_same_base(config: Config, run: Path) -> Config:
    """The run's weights mean nothing on another base, or with another tokenizer."""
    inputs = Inputs(run, config.nodes)
    model = inputs.follow(config.model)
    if inputs.difference("model", config.model, model):
        raise InputError(
            f"{config.model} is gone, or has changed since the run in {run} began; "
            "put it back as it was"
        )
    return pinned(config.replace(model=model, resume=True))


def _write(
    config: Config, node: NodeFolder, folder: Path, merge: bool, verdict: dict[str, str]
) -> None:
    schema = schema_of(config) if config.reads_files else None
    weights = read_weights(node.model)
    if config.pretrained:
        model = make_model(config, node.rank)
        load_weights(model, weights, node.model)
        schema = schema and _in_own_units(model, schema)
        _save_tokenizer(load_tokenizer(config.pretrained, config.max_length), model, folder)
        _save_pretrained(model, folder, bool(config.lora), merge)
    else:
        shutil.copyfile(node.model, folder / WEIGHTS)
    if schema:
        schema.save(folder / SCHEMA_FILE)
    # Of the user's own code, only the name: its path means nothing elsewhere.
    name = config.model_name if config.pretrained else Path(config.model_name).name
    manifest = {"format": FORMAT, "model": name, "rank": node.rank, "rounds": node.model_rounds}
    (folder / MANIFEST).write_text(json.dumps(manifest | verdict, indent=2) + "\n")


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def load_weights(model: nn.Module, weights: dict[str, Tensor], path: Path) -> None:
    """Frozen weights may be missing, since the model brings them along."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    misfits = [name for name, tensor in weights.items() if shapes.get(name) != tensor.shape]
    misfits += [n for n, p in model.named_parameters() if p.requires_grad and n not in weights]
    if misfits:
        raise InputError(f"{path} does not fit the model and its schema, as in {misfits[0]}")
    model.load_state_dict(weights, strict=False)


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


def _save_tokenizer(tokenizer: Any, model: Any, folder: Path) -> None:
    """A classifier's pads on the side that the model ignores, for a `pipeline` with batches.

    A language model stops at the token with which the tokenizer ended the texts in training.
    """
    if not hasattr(model, "batching"):
        ends = model.generation_config.eos_token_id
        ends = [ends] if isinstance(ends, int) else ends or []
        if tokenizer.eos_token_id not in (None, *ends):
            model.generation_config.eos_token_id = [tokenizer.eos_token_id, *ends]
    elif model.batching.side:
        # Only what is among `init_kwargs` is saved.
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = model.batching.side
    tokenizer.save_pretrained(folder)


def _save_pretrained(model: Any, folder: Path, lora: bool, merge: bool) -> None:
    if merge or not lora:
        (model.merge_and_unload() if merge else model).save_pretrained(folder)
        return
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty form
    # transformers reads label names only from a folder that holds the base model too.
    if model.active_peft_config.task_type == "SEQ_CLS":
        model.unload().save_pretrained(folder)
