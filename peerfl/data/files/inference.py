"""Makes a schema from one site's rows, or from a sample of them if they are many."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import ValidationError

from peerfl.data.files import cells, encoding, kinds
from peerfl.data.files.categories import rows_by_value
from peerfl.data.files.checks import check_header, check_not_nested
from peerfl.data.files.disclosure import Disclosure
from peerfl.data.files.numbers import USUAL_GAPS, numbers
from peerfl.data.files.people import MIN_PEOPLE, People
from peerfl.data.files.schema import ASKED, Category, Classes, Ignored, Number, Schema
from peerfl.data.files.table import Column, Table
from peerfl.errors import InputError
from peerfl.support.randomness import generator

log = logging.getLogger("peerfl")
MAX_CLASSES = 1000
SAMPLE = 10_000  # rows, whose mean is as exact as a schema shows one
SPARSE = 200  # cells in the sample, below which a column gets a sample of its own


def infer(
    table: Table,
    target: str | None,
    text: str | None = None,
    *,
    classes: Sequence[str] = (),
    regress: bool = False,
    categories: Collection[str] = (),
    measured: Collection[str] = (),
    others: Iterable[Table] = (),
) -> Schema:
    """`categories` and `measured` are columns to take as such. `others` add only their classes."""
    as_categories, as_numbers, ignored = (
        {table.column(name).name for name in names}
        for names in (categories, measured, table.source.reading.ignore)
    )
    named = [table.column(name).name for name in (target, text) if name]
    if both := ignored.intersection([*named, *as_categories, *as_numbers]):
        raise InputError(f"--ignore leaves out {both.pop()!r}, which another option names")
    check_header(table.slice(0, SAMPLE), named)
    if text:
        check_not_nested(table, text)
    if target:
        table = encoding.with_target(table, target, tuple(classes) or None)
    shown = Disclosure(table.take(_drawn(np.arange(len(table)), SAMPLE)))

    def describe(whole: Column) -> Number | Category | Ignored:
        if whole.name in ignored:
            return Ignored(name=whole.name, reason=ASKED)
        own = _covering(table, whole, shown)
        column = own.table.column(whole.name)
        if whole.name in as_numbers:
            return own.number(column, numbers(own.table, whole.name), "number")
        # Until the target is known, any column may turn out to hold the classes.
        if whole.name in as_categories or (not target and kinds.could_be_labels(column)):
            return kinds.category(column, own)
        return kinds.describe(column, whole, own, is_alone=len(inputs) == 1)

    try:
        # Sorted, so that the order of a site's columns doesn't matter.
        inputs = [each for _, each in sorted(table.columns.items()) if each.name not in named]
        columns = tuple(map(describe, inputs)) if text is None else ()
        goal: Classes | Number | None = None
        if target and classes:
            goal = Classes(name=named[0], classes=tuple(classes))
            encoding.targets(table, goal)
        elif target:
            is_quantity = regress or named[0] in as_numbers or _is_quantity(shown.table, target)
            is_quantity &= named[0] not in as_categories
            goal = _quantity(target, shown) if is_quantity else _classes(table, target, others)
        if text is not None:
            return Schema(target=goal, text=named[-1])
        schema = Schema(target=goal, columns=columns)
    except ValidationError as errors:
        reason = errors.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"{table.path}: {reason}") from None
    unscaled = (each for each in schema.features if isinstance(each, Number) and not each.is_scaled)
    if names := ", ".join(repr(each.name) for each in unscaled if each.name in shown.unscaled):
        log.warning(
            f"{table.path}: not scaling {names}: a mean would rest on too few rows or people; "
            "you may write a mean and std into a --schema"
        )
    return schema


def _drawn(rows: np.ndarray, most: int) -> np.ndarray:
    if len(rows) <= most:
        return rows
    return np.sort(generator(0, "schema").choice(rows, most, replace=False))


def _covering(table: Table, whole: Column, shown: Disclosure) -> Disclosure:
    """The sample, unless it has too few of the column's cells. Then another, of the filled rows."""
    if len(table) <= SAMPLE or _filled_rows(shown.table.column(whole.name)).size >= SPARSE:
        return shown
    if not (rows := _filled_rows(whole)).size:
        return shown
    own = Disclosure(table.only([*shown.identifying, whole.name]).take(_drawn(rows, SAMPLE)))
    own.unscaled = shown.unscaled
    return own


def _filled_rows(column: Column) -> np.ndarray:
    missing = pc.is_null(column.data, nan_is_null=True)
    if column.data.type == pa.string():
        missing = pc.or_(missing, pc.is_in(column.data, USUAL_GAPS))
    return np.flatnonzero(~missing.to_numpy())


def _is_quantity(table: Table, target: str) -> bool:
    column = table.column(target)
    is_numeric = column.holds_numbers or kinds.is_numeric(column.filled())
    return is_numeric and not kinds.could_be_labels(column)


def _quantity(target: str, shown: Disclosure) -> Number:
    table, column = shown.table, shown.table.column(target)
    goal = shown.number(column, encoding.target_numbers(table, target), "number")
    if column.name in shown.unscaled:
        raise InputError(
            f"{table.path}: the target {column.name!r} has too few rows or people for a mean that "
            "hides them; write its mean and std into a --schema"
        )
    return goal


def _classes(table: Table, target: str, others: Iterable[Table]) -> Classes:
    """The classes of all the tables. They name the model's outputs, so none can be withheld."""
    check_not_nested(table, target)
    tables = [table, *(encoding.with_target(each, target) for each in others)]
    joined = Table.joined([each.only([target]) for each in tables]).column(target)
    rows, name = rows_by_value(joined), table.column(target).name
    _check_count(table, name, rows, len(joined.codes))
    if same := [each for each, count in Counter(map(cells.key, rows)).items() if count > 1]:
        first = next(each for each in rows if cells.key(each) == same[0])
        message = f"{first!r} and another class differ only in letter case; spell them alike, "
        raise _refusal(tables, target, rows[first][0], f"{message}or else further apart")
    support, start = Counter[str](), 0
    for each in tables:
        own = {label: at[(at >= start) & (at < start + len(each))] for label, at in rows.items()}
        support.update(_people(each, target, {label: at - start for label, at in own.items()}))
        start += len(each)
    rare = [label for label in rows if support[label] < MIN_PEOPLE]
    if rare and not (len(rows) == 2 and cells.are_yes_or_no(rows)):
        more = f", like {len(rare) - 1} more," if rare[1:] else ""
        message = (
            f"the class {rare[-1][:60]!r}{more} rests on fewer than {MIN_PEOPLE} rows or people, "
            "and the schema would show it; correct it if it is misspelt, or else list every class "
            "with --classes"
        )
        raise _refusal(tables, target, rows[rare[-1]][0], message)
    return Classes(name=name, classes=kinds.in_order(rows))


def _check_count(table: Table, target: str, classes: Collection[str], rows: int) -> None:
    count = len(classes)
    if count > kinds.FEW and 2 * count > rows:
        raise InputError(
            f"{table.path}: the target {target!r} is free text, with {count:,} distinct "
            f"values in {rows:,} rows; for instruction data, leave out --text and --target"
        )
    if not 2 <= count <= MAX_CLASSES:
        raise InputError(
            f"{table.path}: the target {target!r} has {count:,} distinct "
            f"value{'s' * (count != 1)}, and 2 to {MAX_CLASSES:,} are expected; "
            "if that is right, list all sites' classes with --classes"
        )


def _people(table: Table, target: str, rows: dict[str, np.ndarray]) -> dict[str, int]:
    """How many are behind each class, in a sample that has some rows of every one."""
    most = max(SAMPLE // len(rows), SAMPLE * (len(table) <= SAMPLE), 20 * MIN_PEOPLE)
    drawn = {label: _drawn(each, most) for label, each in rows.items()}
    taken = np.sort(np.concatenate(list(drawn.values())))
    sample = table.take(taken)
    people = People.of_classes(sample, sample.column(target))
    return {label: people.count(taken.searchsorted(each)) for label, each in drawn.items()}


def _refusal(tables: list[Table], target: str, index: int, message: str) -> InputError:
    """For the row at this index of all the tables, end to end."""
    for table in tables:
        if index < len(table):
            break
        index -= len(table)
    column = table.column(target)
    return table.refusal(column, column.values[column.codes[index]], message)
