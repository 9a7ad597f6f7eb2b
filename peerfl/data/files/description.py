"""Says what was understood of a job's files: each column's kind, and what was left out and why."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np

from peerfl.data.files.encoding import NO_TARGET, EncodedFile
from peerfl.data.files.fit import Disagreement
from peerfl.data.files.inference import SAMPLE
from peerfl.data.files.schema import Ignored, Schema
from peerfl.data.files.table import Table
from peerfl.results.tables import ColumnNote, FileNotes, TableNotes, Warned

MOST_NAMES = 40  # in a line
MOST_WARNINGS = 10  # for a file, in a run; `peerfl check` gives all
HEADINGS = {"number": "Numbers", "date": "Dates", "category": "Categories"}


def columns_of(schema: Schema) -> Iterator[str]:
    if target := schema.target:
        kind = f"one of {_listed(schema.classes)}" if schema.classes else "a number"
        yield _line("Target", f"{_plain(target.name)}, {kind}")
    if schema.text:
        yield _line("Text", _plain(schema.text))
    for kind, heading in HEADINGS.items():
        if names := [column.name for column in schema.features if column.kind == kind]:
            yield _line(heading, _listed(names))
    by_reason = defaultdict(list)
    for column in schema.columns:
        if isinstance(column, Ignored):
            by_reason[column.reason or "by the schema"].append(column.name)
    yield from (_line("Ignored", f"{_listed(by_reason[why])} ({_plain(why)})") for why in by_reason)


def summary(table: Table, schema: Schema) -> Iterator[str]:
    """Of a schema that was just made from this table."""
    left_out, step = table.source.left_out, math.ceil(len(table) / SAMPLE)
    yield rows_of(table.path, len(table) - left_out[NO_TARGET], left_out)
    yield from columns_of(schema)
    if schema.target and not schema.text:
        yield f"A model reads {schema.width} numbers a row."
    sample = replace(table.take(np.arange(0, len(table), step)), source=deepcopy(table.source))
    found = EncodedFile(sample, schema).disagreements
    yield from warnings_of(table.path, (d for d in found if d.kind in ("copy", "merged")), None)


def rows_of(path: Path, rows: int, left_out: dict[str, int]) -> str:
    counts = ", ".join(f"{_rows(count)} {reason}" for reason, count in left_out.items())
    return f"{path.name}: {_rows(rows)}{f'; left out {counts}' * bool(counts)}"


def warnings_of(path: Path, found: Iterable[Disagreement], most: int | None) -> Iterator[str]:
    lines = [f"Warning: in {path.name}, {each}" for each in found]
    yield from lines[:most]
    if most and lines[most:]:
        yield f"Warning: {path.name} has {len(lines) - most:,} more; `peerfl check` lists them"


def notes_on(schema: Schema, files: Sequence[EncodedFile]) -> TableNotes:
    named = {"target": schema.target and schema.target.name, "text": schema.text}
    columns = [ColumnNote(name=name, kind=kind) for kind, name in named.items() if name]
    columns += (ColumnNote.model_validate(column.model_dump()) for column in schema.columns)
    training, *test = map(_notes_on, files)
    return TableNotes(columns=columns, training=training, test=next(iter(test), None))


def _notes_on(file: EncodedFile) -> FileNotes:
    found = [Warned(column=d.column, kind=d.kind, text=d.meaning) for d in file.disagreements]
    return FileNotes(rows=len(file.rows), left_out=file.left_out, disagreements=found)


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _line(heading: str, text: str) -> str:
    return f"{heading + ':':<12}{text}"


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMES:,} more" if names[MOST_NAMES:] else ""
    return ", ".join(map(_plain, names[:MOST_NAMES])) + more


def _plain(name: str) -> str:
    """A schema comes from another site, and must not send a terminal commands."""
    return name if name.isprintable() else repr(name)
