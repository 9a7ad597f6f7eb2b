"""Makes a schema from one site's rows."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice

from pydantic import ValidationError

from peerfl.data.files import cells, encoding
from peerfl.data.files.checks import check_header, check_not_nested
from peerfl.data.files.disclosure import Disclosure, rows_by_value
from peerfl.data.files.people import MIN_PEOPLE, People, are_emails
from peerfl.data.files.schema import Category, Classes, Ignored, Number, Schema
from peerfl.data.files.table import Column, Table
from peerfl.errors import InputError

log = logging.getLogger("peerfl")
FEW = 20  # distinct values, up to which whole numbers may be labels
MAX_CLASSES = 1000
MAX_CATEGORIES = 100  # the commonest are listed, and the rest are hashed
# For the values that are not listed. Primes, since the CRCs of like names differ in few bits.
BUCKETS = (16, 61, 251, 1021, 2039)
BUCKETS_PER_VALUE = 20  # so that one value in 20 shares its bucket, at most
_IDENTIFIER = re.compile(r"(.*[ _.-])?id|index|unnamed: \d+|__index_level_\d+__")
_YEAR_FIRST = re.compile(r"\s*\d{4}[-/]\d\d[-/]\d\d")


def infer(
    table: Table,
    target: str | None,
    text: str | None = None,
    *,
    classes: Sequence[str] = (),
    regress: bool = False,
    categories: Collection[str] = (),
    others: Iterable[Table] = (),
) -> Schema:
    """`categories` are columns to take as such. `others` add their classes, and nothing else."""
    wanted = table.column(target) if target else None
    forced = [table.column(name).name for name in categories]
    check_header(table, [table.column(name) for name in (target, text) if name])
    if text:
        check_not_nested(table, table.column(text))
    shown = Disclosure(table)

    def describe(column: Column) -> Number | Category | Ignored:
        # Until the target is known, any column may turn out to hold the classes.
        if column.name in forced or (not wanted and _could_be_labels(table, column)):
            return _category(column, shown)
        return _feature(table, column, shown)

    try:
        # Sorted, so that the order of a site's columns doesn't matter.
        inputs = sorted(table.columns.items()) if text is None else []
        columns = [describe(column) for _, column in inputs if column is not wanted]
        goal: Classes | Number | None = None
        if wanted and classes:
            goal = Classes(name=wanted.name, classes=tuple(classes))
        elif wanted and wanted.name not in forced and (regress or _is_quantity(table, wanted)):
            goal = _quantity(table, wanted, shown)
        elif wanted:
            goal = _classes(table, wanted, others)
        if goal:
            encoding.targets(table, goal)
        if text is not None:
            return Schema(target=goal, text=table.column(text).name)
        schema = Schema(target=goal, columns=tuple(columns))
    except ValidationError as errors:
        reason = errors.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"{table.path}: {reason}") from None
    if ignored := [repr(column.name) for column in columns if isinstance(column, Ignored)]:
        log.warning(
            f"{table.path}: ignoring {', '.join(ignored)}: empty, an identifier, free text, "
            "or dates not written as YYYY-MM-DD"
        )
    if shown.unscaled:
        log.warning(
            f"{table.path}: not scaling {', '.join(map(repr, shown.unscaled))}: a mean would rest "
            "on too few rows or people; you may write a mean and std into a --schema"
        )
    return schema


def _filled(column: Column) -> Counter[str]:
    return Counter({cell: n for cell, n in column.counts().items() if not cells.is_gap(cell)})


def _is_numeric(filled: Counter[str]) -> bool:
    """A stray word among numbers is a bad cell. A common one, like `4+` after 1, 2, 3, is not."""
    words = [n for cell, n in filled.items() if not cells.looks_numeric(cell)]
    padded = any(cell[0] == "0" and cell[1:].isdecimal() for cell in filled)
    if padded and len(set(map(len, filled))) == 1:  # as postcodes are
        return False
    if len(filled) <= FEW and sum(words) > max(2, filled.total() / 20):
        return False
    return 2 * len(words) < len(filled)


def _could_be_labels(table: Table, column: Column) -> bool:
    """Whether the column holds a few whole numbers that repeat."""
    distinct = set(map(cells.key, _filled(column)))
    few = 0 < len(distinct) <= min(FEW, max(2, len(table) / 2))
    return few and all(name.removeprefix("-").isdecimal() for name in distinct)


def _is_quantity(table: Table, column: Column) -> bool:
    return _is_numeric(_filled(column)) and not _could_be_labels(table, column)


def _quantity(table: Table, column: Column, shown: Disclosure) -> Number:
    target = shown.number(column, encoding.numbers(table, column.name, gaps=False), "number")
    if column.name in shown.unscaled:
        raise InputError(
            f"{table.path}: the target {column.name!r} has too few rows or people for a mean that "
            "hides them; write its mean and std into a --schema"
        )
    return target


def _spellings(filled: Counter[str]) -> list[str]:
    """Each distinct value in its commonest spelling, the commonest first."""
    spelling: dict[str, str] = {}
    totals: Counter[str] = Counter()
    for cell in sorted(filled, key=lambda cell: (-filled[cell], cell)):
        spelling.setdefault(cells.key(cell), cell.strip())
        totals[cells.key(cell)] += filled[cell]
    return [spelling[name] for name in sorted(totals, key=lambda name: (-totals[name], name))]


def _classes(table: Table, column: Column, others: Iterable[Table]) -> Classes:
    """The classes of all the tables. They name the model's outputs, so none can be withheld."""
    check_not_nested(table, column)
    filled: Counter[str] = Counter()
    support: Counter[str] = Counter()
    places: dict[str, str] = {}
    for each in chain([table], others):
        own = each.column(column.name)
        filled += _filled(own)
        people = People.of_classes(each, own)
        for name, rows in rows_by_value(own).items():
            support[name] += people.count(rows)
            places.setdefault(name, each.where(own, rows[0]))
    names = _spellings(filled)
    if len(names) > FEW and 2 * len(names) > filled.total():
        raise InputError(
            f"{table.path}: the target {column.name!r} is free text, with {len(names):,} distinct "
            f"values in {filled.total():,} rows; instruction data is not supported"
        )
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(
            f"{table.path}: the target {column.name!r} has {len(names):,} distinct "
            f"value{'s' * (len(names) != 1)}, and 2 to {MAX_CLASSES:,} are expected; "
            "if that is right, list all sites' classes with --classes"
        )
    rare = [name for name in names if support[cells.key(name)] < MIN_PEOPLE]
    if rare and not (len(names) == 2 and cells.are_yes_or_no(names)):
        more = f", like {len(rare) - 1} more," if rare[1:] else ""
        raise InputError(
            f"{places[cells.key(rare[-1])]}: the class {rare[-1][:60]!r}{more} rests on fewer than "
            f"{MIN_PEOPLE} rows or people, and the schema would show it; correct it if it is "
            "misspelt, or else list every class with --classes"
        )
    return Classes(name=column.name, classes=_in_order(names))


def _in_order(names: list[str]) -> tuple[str, ...]:
    """Alphabetical, or by value for whole numbers."""
    keys = {name: cells.key(name) for name in names}
    numeric = all(key.isdecimal() for key in keys.values())
    return tuple(sorted(names, key=lambda name: (numeric * len(keys[name]), keys[name])))


def _category(column: Column, shown: Disclosure) -> Category:
    filled = _filled(column)
    listed = shown.common_values(column, _spellings(filled)[:MAX_CATEGORIES])
    repeated = {cells.key(cell) for cell, count in filled.items() if count > 1}
    buckets = _buckets(repeated - set(map(cells.key, listed)))
    return Category(name=column.name, categories=_in_order(listed), buckets=buckets)


def _buckets(withheld: set[str]) -> int:
    """A few values never share one, since the model would lose much of their column."""

    def suffices(count: int) -> bool:
        apart = len({encoding.bucket(name, count) for name in withheld}) == len(withheld)
        roomy = count >= BUCKETS_PER_VALUE * (len(withheld) - 1)
        return roomy and (apart or len(withheld) >= 2 * MIN_PEOPLE)

    return next(filter(suffices, BUCKETS), BUCKETS[-1])


def _feature(table: Table, column: Column, shown: Disclosure) -> Number | Category | Ignored:
    filled = _filled(column)
    varied = 2 * len(filled) > filled.total()
    if not filled or (varied and _IDENTIFIER.fullmatch(cells.key(column.name))):
        return Ignored(name=column.name)
    if len(filled) > FEW and are_emails(filled):
        return Ignored(name=column.name)
    sample = list(islice(filled, FEW))
    if 2 * sum(map(cells.looks_like_a_date, sample)) > len(sample):
        if not any(map(_YEAR_FIRST.match, sample)):
            return Ignored(name=column.name)
        return shown.number(column, encoding.dates(table, column.name), "date")
    if _is_numeric(filled):
        try:
            return shown.number(column, encoding.numbers(table, column.name), "number")
        except InputError as error:
            advice = "if the column holds categories, name it in `peerfl schema --categories`"
            raise InputError(f"{error}; {advice}") from None
    return Ignored(name=column.name) if varied and len(filled) > FEW else _category(column, shown)
