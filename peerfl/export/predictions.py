"""The columns of a file of predictions."""

import csv
import io
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from pyarrow.csv import WriteOptions, write_csv
from torch import Tensor

from peerfl.data.files.cells import key, looks_numeric
from peerfl.data.files.kinds import names_an_identifier
from peerfl.data.files.schema import ASKED, IDENTIFIER, Ignored, Number, Schema
from peerfl.data.files.table import Table
from peerfl.errors import InputError

OURS, OF_CLASS = ("row", "prediction", "probability"), "probability_"
STARTS = ("row,prediction", "file,prediction")  # of the header, for a table and for pictures
Columns = dict[str, Any]  # of what Arrow takes for an array


def columns_for(table: Table, schema: Schema, outputs: Tensor) -> Columns:
    columns: Columns = {"row": table.rows, **_predictions(schema, outputs.double())}
    for name in _carried(table, schema):
        heading = f"{name} (input)" if _is_ours(name) else _as_text(name)
        columns[heading] = list(map(_as_text, table.column(name).cells()))
    return columns


def columns_for_pictures(names: Sequence[str], schema: Schema, outputs: Tensor) -> Columns:
    files = [_as_text(os.fsencode(name).decode(errors="backslashreplace")) for name in names]
    return {"file": files, **_predictions(schema, outputs.double())}


def _predictions(schema: Schema, outputs: Tensor) -> Columns:
    if not outputs.isfinite().all():
        raise InputError("the model's outputs are not finite; it diverged in training")
    if isinstance(schema.target, Number):
        values = outputs[:, 0] * schema.target.std + schema.target.mean
        return {"prediction": [f"{value:.9g}" for value in values.tolist()]}
    if outputs.shape[1] == 1:  # the logit of the second class
        outputs = torch.cat([torch.zeros_like(outputs), outputs], dim=1)
    if outputs.shape[1] != len(schema.classes):
        raise InputError(f"the model's outputs are not one for each of {', '.join(schema.classes)}")
    shares, labels = outputs.softmax(dim=1).numpy(), list(map(_as_text, schema.classes))
    # A rare class needs more decimals, or most rows would tie.
    each = zip(schema.classes, shares.T.round(6), strict=True)
    return {
        "prediction": pa.array(labels).take(shares.argmax(axis=1)),
        "probability": pa.array(shares.max(axis=1)).cast(pa.decimal128(5, 4)),
        **{OF_CLASS + name: column for name, column in each},
    }


def _carried(table: Table, schema: Schema) -> list[str]:
    """The identifiers, by which the predictions can be joined to other tables."""
    ignored = (column for column in schema.columns if isinstance(column, Ignored))
    wanted = {key(each.name) for each in ignored if each.reason in (IDENTIFIER, ASKED, None)}
    wanted |= {key(table.column(name).name) for name in table.source.reading.ignore}
    used = set(map(key, [*schema.inputs, schema.target.name if schema.target else ""]))
    return [
        column.name
        for name, column in table.columns.items()
        if name not in used and (name in wanted or names_an_identifier(column.name))
    ]


def _is_ours(name: str) -> bool:
    return name in OURS or name.startswith(OF_CLASS)


def header_line(names: Collection[str]) -> bytes:
    csv.writer(line := io.StringIO(), lineterminator="\n").writerow(names)
    return line.getvalue().encode()


def lines_of(columns: Columns, names: Collection[str]) -> bytes:
    """Arrow quotes all text or none, so it is told to only where some of it needs quotes."""

    def written(quoting: str) -> bytes:
        sink, options = (
            pa.BufferOutputStream(),
            WriteOptions(include_header=False, quoting_style=quoting),
        )
        write_csv(pa.table({name: columns[name] for name in names}), sink, options)
        return bytes(sink.getvalue())

    try:
        return written("none")
    except pa.ArrowInvalid:
        return written("needed")


def holds_predictions(path: Path, columns: Collection[str]) -> bool:
    """Whether the file has predictions, and nothing else but these columns."""
    with path.open(encoding="utf-8", errors="replace") as file:
        if not (line := file.readline(csv.field_size_limit())).startswith(STARTS):
            return False
    return all(_is_ours(name) or name in columns for name in next(csv.reader([line])))


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that looks like a formula."""
    is_formula = cell[1:] and cell[0] in "=+-@\t\r" and not looks_numeric(cell)
    return f"'{cell}" if is_formula else cell
