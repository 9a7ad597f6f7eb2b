"""An exported model's predictions for a table's raw rows."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from peerfl.config.jobs import HUB, SCHEMA_FILE
from peerfl.config.migrations import check_format
from peerfl.data.files.cells import looks_numeric
from peerfl.data.files.schema import Number, Schema
from peerfl.data.files.table import read_table
from peerfl.errors import InputError
from peerfl.export.folder import MANIFEST
from peerfl.jobs import exported_kind
from peerfl.results.folder import make_directory
from peerfl.support import plugins
from peerfl.support.files import read_text, refuse_to_replace, write_atomically

BATCH = 32


@torch.no_grad()
def predict(
    folder: Path, file: Path, to: Path, own_model: str | None = None, force: bool = False
) -> int:
    """Writes a line for each of the file's rows, in its order, and returns their count."""
    if to.resolve() == file.resolve():
        raise InputError(f"--to would overwrite the table {file}")
    if not force:
        refuse_to_replace(to, _holds_predictions, "choose another --to, or add --force")
    name, schema = _model_name(folder), _schema(folder)
    if own_model and (name.startswith(HUB) or not plugins.is_reference(own_model)):
        raise InputError("--model is the FILE.py:NAME of your own model for a table")
    if not own_model and name != "mlp" and not name.startswith(HUB):
        raise InputError(f"{folder} was trained with your own code; name it with --model {name}")
    table = read_table(file, schema.inputs)
    forward = exported_kind(schema).predictor(folder, schema, table, own_model)
    batches = np.split(np.arange(len(table)), range(BATCH, len(table), BATCH))
    outputs = torch.cat([forward(rows).reshape(len(rows), -1) for rows in batches]).double()
    columns = {"row": table.rows.tolist()} | _predictions(schema, outputs)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *zip(*columns.values(), strict=True)])
    make_directory(to.parent)
    write_atomically(to, text.getvalue())
    return len(table)


def _holds_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(64) in (b"row,prediction\n", b"row,prediction,probability\n")


def _model_name(folder: Path) -> str:
    if not (path := folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not an exported model; make one with `peerfl export`")
    try:
        manifest = json.loads(read_text(path))
        version, name = manifest["format"], str(manifest["model"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged; export the run again") from None
    check_format(path, {"format": version})
    return name


def _schema(folder: Path) -> Schema:
    if not (folder / SCHEMA_FILE).is_file():
        raise InputError(f"{folder} was not trained on a table, so it cannot read one")
    schema = Schema.load(folder / SCHEMA_FILE)
    if schema.target is None:
        raise InputError(f'{folder} is a language model; open it with pipeline("text-generation")')
    return schema


def _predictions(schema: Schema, outputs: Tensor) -> dict[str, list]:
    if not outputs.isfinite().all():
        raise InputError("the model's outputs are not finite; it diverged in training")
    if isinstance(schema.target, Number):
        values = outputs[:, 0] * schema.target.std + schema.target.mean
        return {"prediction": [f"{value:.9g}" for value in values.tolist()]}
    if outputs.shape[1] == 1:  # the logit of the second class
        outputs = torch.cat([torch.zeros_like(outputs), outputs], dim=1)
    if outputs.shape[1] != len(schema.classes):
        raise InputError(f"the model's outputs are not one for each of {', '.join(schema.classes)}")
    best = outputs.softmax(dim=1).max(dim=1)
    labels = [_as_text(label) for label in schema.classes]
    return {
        "prediction": [labels[i] for i in best.indices.tolist()],
        "probability": [f"{p:.4f}" for p in best.values.tolist()],
    }


def _as_text(label: str) -> str:
    """A spreadsheet would run a label that looks like a formula."""
    formula = label[1:] and label[0] in "=+-@" and not looks_numeric(label)
    return f"'{label}" if formula else label
