"""A table's cells as the numbers that a schema prescribes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from peerfl.data.files import cells, units
from peerfl.data.files.categories import Vocabulary, bucket
from peerfl.data.files.dates import dates
from peerfl.data.files.fit import LINEAR_RANGE, Fit, of_the_target
from peerfl.data.files.numbers import numbers
from peerfl.data.files.schema import Category, Classes, Number, Schema
from peerfl.data.files.table import Table
from peerfl.errors import InputError, unknown

NO_TARGET = "without a target"
MOST_MARKED = 0.05  # of the targets; more that say NA or - may well be a class


@dataclass(frozen=True)
class Features:
    """Rows of a table. Categories are spread into one-hot vectors a batch at a time."""

    numbers: np.ndarray  # scaled, with NaN for a gap
    places: np.ndarray  # of the ones in the row's vector
    width: int

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """The scaled numbers, their missing-value marks, then each category's one-hot vector."""
        numbers, count = self.numbers[rows], self.numbers.shape[1]
        vectors, gaps = np.zeros((len(rows), self.width), np.float32), np.isnan(numbers)
        numbers[gaps] = 0
        vectors[:, :count], vectors[:, count : 2 * count] = numbers, gaps
        vectors[np.arange(len(rows))[:, None], self.places[rows]] = 1
        return vectors


class EncodedFile:
    """A file whose every cell has been checked against the schema."""

    def __init__(self, table: Table, schema: Schema, unit: str | None = None) -> None:
        """`unit` is the column that tells whose a row is."""
        self.path, self.target, self.left_out = table.path, schema.target, table.source.left_out
        if self.target:
            table = with_target(table, self.target.name, schema.classes)
        self.rows, columns = np.arange(len(table)), Fit()
        self.targets = targets(table, self.target) if self.target else None
        self.classes = self.targets if schema.classes else None
        self.texts = table.column(schema.text).cells() if schema.text else []
        self.features = features(table, schema, columns)
        self._units = units.of_column(table.column(unit)) if unit else None
        self.disagreements = list(columns.disagreements())
        if self.targets is not None:
            inputs = self.features.numbers, self.features.places
            self.disagreements += of_the_target(schema, *inputs, self.targets)

    @cached_property
    def units(self) -> np.ndarray:
        """For each row, the key of its privacy unit."""
        if self._units is not None:
            return self._units
        arrays = self.features.numbers, self.features.places, self.targets
        return units.of_rows(len(self.rows), self.texts, *arrays)


def features(table: Table, schema: Schema, fit: Fit | None = None) -> Features:
    """`fit` is told of every column."""
    numeric = [column for column in schema.features if isinstance(column, Number)]
    categorical = [column for column in schema.features if isinstance(column, Category)]
    scaled, fit = np.empty((len(numeric), len(table)), np.float32), fit or Fit()
    for i, column in enumerate(numeric):
        is_date, name = column.kind == "date", column.name
        values = dates(table, name, column.order) if is_date else numbers(table, name, column)
        scaled[i] = standard = _soft_clip((values - column.mean) / column.std)
        fit.add_numbers(column, values, standard)
    places, start = np.empty((len(table), len(categorical)), np.int32), 2 * len(numeric)
    for i, each in enumerate(categorical):
        own = table.column(each.name)
        slots = _slots(each, own.values)
        fit.add_categories(each, own, slots)
        places[:, i] = (start + slots)[own.codes]
        start += each.width
    return Features(np.ascontiguousarray(scaled.T), places, schema.width)


def _soft_clip(scaled: np.ndarray) -> np.ndarray:
    """Logarithmic far out, since the scaling comes from one site and another's may be wider."""
    far = np.flatnonzero(np.abs(scaled) > LINEAR_RANGE)
    beyond = np.abs(scaled[far]) - LINEAR_RANGE
    scaled[far] = np.sign(scaled[far]) * (LINEAR_RANGE + np.log1p(beyond))
    return scaled


def _slots(column: Category, values: list[str]) -> np.ndarray:
    """0 for a gap, then the listed categories, then the buckets."""
    listed = Vocabulary(column.categories)

    def slot(cell: str) -> int:
        if (place := listed.find(cell)) is not None:
            return 1 + place
        hashed = 1 + len(column.categories) + bucket(cell, column.buckets)
        return 0 if cells.key(cell) in cells.GAPS else hashed

    return np.fromiter(map(slot, values), np.int32, len(values))


def with_target(table: Table, name: str, classes: tuple[str, ...] | None = None) -> Table:
    """Without the rows whose target is missing. `classes` is None while those are not known."""
    column = table.column(name)
    missing = pc.is_null(column.data, nan_is_null=True).to_numpy()
    if column.holds_text:
        text = pc.ascii_lower(pc.utf8_trim_whitespace(column.data))
        marks = pa.array(sorted(cells.GAPS - set(map(cells.key, classes or ())) - {""}))
        marked = pc.is_in(text, marks).to_numpy()
        missing = missing | marked | pc.equal(text, "").fill_null(False).to_numpy()
        is_common = marked.sum() > max(MOST_MARKED * len(table), 2)
        if classes is None and is_common and not all(map(cells.looks_numeric, column.filled())):
            cell = column.values[column.codes[marked.argmax()]]
            advice = "list the classes with --classes, with it if it is one"
            raise table.refusal(column, cell, f"{cell!r} may be a class or a gap; {advice}")
    if not (count := int(missing.sum())):
        return table
    if 2 * count > len(table):
        raise InputError(
            f"{table.path}: the target {column.name!r} is missing in {count:,} of {len(table):,} "
            "rows; fill it in, or remove those rows"
        )
    table.source.left_out[NO_TARGET] = count
    return table.take(np.flatnonzero(~missing))


def targets(table: Table, target: Classes | Number) -> np.ndarray:
    """Class ids, or standardised numbers."""
    if isinstance(target, Number):
        values = target_numbers(table, target.name, target)
        return ((values - target.mean) / target.std).astype(np.float32)
    classes = Vocabulary(target.classes)

    def class_id(cell: str) -> int:
        if (found := classes.find(cell)) is None:
            refusal = unknown("class", cell[:60], target.classes)
            raise ValueError(f"{refusal} (--classes or the schema lists the classes)")
        return found

    return table.convert(table.column(target.name), class_id, np.int64)


def target_numbers(table: Table, name: str, known: Number | None = None) -> np.ndarray:
    values, column = numbers(table, name, known), table.column(name)
    if (gaps := np.isnan(values)).any():
        cell = column.values[column.codes[gaps.argmax()]]
        raise table.refusal(column, cell, f"{cell!r} is not a number; leave a missing target empty")
    return values
