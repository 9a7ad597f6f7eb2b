"""An exported model's predictions for a table's raw rows, or for pictures."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from peerfl.config.jobs import HUB, SCHEMA_FILE
from peerfl.config.migrations import check_format
from peerfl.config.reading import Reading
from peerfl.data.files.cells import key
from peerfl.data.files.description import MOST_WARNINGS, rows_of, warnings_of
from peerfl.data.files.fit import Disagreement, Fit
from peerfl.data.files.formats import read_batches, within_memory
from peerfl.data.files.schema import Schema
from peerfl.data.images.folder import model_inputs
from peerfl.errors import InputError
from peerfl.export.folder import MANIFEST
from peerfl.export.predictions import (
    Columns,
    columns_for,
    columns_for_pictures,
    header_line,
    holds_predictions,
    lines_of,
)
from peerfl.jobs.files import exported_kind
from peerfl.learning import vision
from peerfl.results.folder import make_directory
from peerfl.support import plugins
from peerfl.support.files import read_text, refuse_to_replace, replacing
from peerfl.support.pictures import SUFFIXES, is_picture, pictures_in

log = logging.getLogger("peerfl")
PICTURES_AT_ONCE = 16


@torch.no_grad()
def predict(
    folder: Path,
    file: Path,
    to: Path,
    own_model: str | None = None,
    force: bool = False,
    reading: Reading | None = None,
) -> int:
    """Writes a line for each of a file's rows or a folder's pictures, and returns their count."""
    if to.resolve() == file.resolve():
        raise InputError(f"--to would overwrite the table {file}")
    (name, usual), schema, reading = read_manifest(folder), _schema(folder), reading or Reading()
    _check_model(folder, name, own_model)
    if schema.images:
        if reading != Reading():
            raise InputError(f"{folder} reads pictures, so the flags for a table do not apply")
        with _writing(to, _of_pictures(folder, schema, file), force) as count:
            return count
    if file.is_dir():
        raise InputError(f"{file} is a folder, and {folder} was not trained on pictures")
    if read := set(map(key, reading.ignore)).intersection(map(key, schema.inputs)):
        raise InputError(f"--ignore leaves out {read.pop()!r}, which the model reads")
    with within_memory(file):
        batches, fit = read_batches(file, schema.inputs, reading), Fit()
        first, forward = next(batches), exported_kind(schema).predictor(folder, schema, own_model)
        parts = (
            columns_for(batch, schema, torch.cat(list(forward(batch, fit))))
            for batch in chain([first], batches)
        )
        with _writing(to, parts, force) as rows:
            _judge(file, fit.disagreements(), usual, force)
    if left_out := first.source.left_out:
        log.warning(rows_of(file, rows, left_out))
    return rows


def _of_pictures(folder: Path, schema: Schema, path: Path) -> Iterator[Columns]:
    """For one picture, or for all those in a folder, at any depth."""
    if path.is_dir():
        root, names = path, list(pictures_in(path))
    elif path.exists():
        root, names = path.parent, list(filter(is_picture, [path.name]))
    else:
        raise InputError(f"there is no folder or picture {path}")
    if not names:
        raise InputError(f"{folder} reads pictures ({', '.join(SUFFIXES)}), and {path} holds none")
    processor, model = vision.load_exported(str(folder))
    for start in range(0, len(names), PICTURES_AT_ONCE):
        some = names[start : start + PICTURES_AT_ONCE]
        outputs = model(**model_inputs(processor, (root / name for name in some)))
        yield columns_for_pictures(some, schema, outputs["logits"])


@contextmanager
def _writing(to: Path, parts: Iterator[Columns], force: bool) -> Iterator[int]:
    """Gives the number of lines written. They replace `to` unless the block then fails."""
    head, count = next(parts), 0
    if not force:
        is_ours = partial(holds_predictions, columns=head)
        refuse_to_replace(to, is_ours, "choose another --to, or add --force")
    make_directory(to.parent)
    with replacing(to) as path, path.open("wb") as output:
        output.write(header_line(head))
        for part in chain([head], parts):
            output.write(lines_of(part, head))
            count += len(part["prediction"])
        yield count


def _judge(file: Path, found: Iterable[Disagreement], usual: list[Any], force: bool) -> None:
    """What the training rows had too is no surprise to the model."""
    found = [each for each in found if {"column": each.column, "kind": each.kind} not in usual]
    if (spoilt := [str(each) for each in found if each.spoils]) and not force:
        causes = "; ".join(spoilt[:MOST_WARNINGS])
        raise InputError(f"{file}: {causes}. To predict all the same, add --force")
    for line in warnings_of(file, found, MOST_WARNINGS):
        log.warning(line)


def _check_model(folder: Path, name: str, own_model: str | None) -> None:
    if own_model and (name.startswith(HUB) or not plugins.is_reference(own_model)):
        raise InputError("--model is the FILE.py:NAME of your own model for a table")
    if not own_model and name != "mlp" and not name.startswith(HUB):
        raise InputError(f"{folder} was trained with your own code; name it with --model {name}")


def read_manifest(folder: Path) -> tuple[str, list[Any]]:
    """The model's name, and where its training files disagreed with the schema."""
    if not (path := folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not an exported model; make one with `peerfl export`")
    try:
        manifest = json.loads(read_text(path))
        version, name = manifest["format"], str(manifest["model"])
        usual = list(manifest.get("trained_despite", ()))
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged; export the run again") from None
    check_format(path, {"format": version})
    return name, usual


def _schema(folder: Path) -> Schema:
    if not (folder / SCHEMA_FILE).is_file():
        raise InputError(f"{folder} was not trained on a table; for chat, use `peerfl generate`")
    schema = Schema.load(folder / SCHEMA_FILE)
    if schema.target is None:
        raise InputError(f"{folder} is a language model; use `peerfl generate`")
    return schema
