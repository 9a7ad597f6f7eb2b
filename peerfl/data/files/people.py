"""Estimates how many different people are behind some rows of a table.

No table says whose rows it holds, so every column that could tell people apart is counted, and
the lowest count is taken.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Self

import numpy as np

from peerfl.data.files import cells
from peerfl.data.files.table import Column, Table

MIN_PEOPLE = 5  # behind anything that a schema shows
MANY = 20  # distinct values, above which a column could tell people apart under any name
SAMPLE = 200  # distinct values, which show what a column's cells look like
MOST_COLUMNS = 32  # by which people are counted: those of names, then those that repeat most

EMAIL = re.compile(r"[^\s@]@[\w-]+\.\w")
_HUMAN = "patient|person|participant|respondent|employee|student|donor"
_PARTY = "customer|client|user|member|author|owner|account|contact|doctor"  # or a site or firm
_KEY = " ?(id|name|no|nr|number|code|key)"
# A column of such a name holds people, however few they are.
_HUMAN_NAME = re.compile(rf"(.* )?(({_HUMAN}){_KEY}|(first|last|sur) ?name|subject ?id|ssn|mrn)")
_PERSONAL_NAME = re.compile(
    rf"{_HUMAN_NAME.pattern}|(.* )?({_HUMAN}|({_PARTY})({_KEY})?|(full|nick) ?name"
    r"|e ?mail|(tele)?phone( number)?|address|iban|login)|name|[pu]?id"
)
_IDENTIFIER_NAME = re.compile(r"(.* )?(id|uuid|name)")
_NAME_OR_CODE = re.compile(r"[^\W\d_a-z][^\W\dA-Z]+,? [^\W\d_a-z]\D+|[^\W\d]\S*\d\d\S*")


def words_of(name: str) -> str:
    """`PatientID` and `patient_id` are both `patient id`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _mostly(values: Iterable[str], test: Callable[[str], object]) -> bool:
    found = [bool(test(value.strip())) for value in values if not cells.is_gap(value)]
    return 2 * sum(found) >= len(found) > 0


def are_emails(values: Iterable[str]) -> bool:
    values = list(values)
    if "@" not in "".join(values):  # which is quick to tell
        return False
    return _mostly(values, lambda value: " " not in value and EMAIL.search(value))


def names_people(name: str, values: Iterable[str]) -> bool:
    """Whether a column's name or its values say that it identifies people."""
    values = list(values)[:SAMPLE]
    named = _PERSONAL_NAME.fullmatch(words_of(name)) and not cells.are_yes_or_no(values)
    return bool(named) or are_emails(values)


def holds_people(name: str, values: Collection[str]) -> bool:
    """As `names_people`, but a column `customer` with two or three values holds kinds."""
    if _HUMAN_NAME.fullmatch(words_of(name)):
        return True
    return (len(values) >= MIN_PEOPLE or are_emails(values)) and names_people(name, values)


def are_names_or_codes(values: Iterable[str]) -> bool:
    return _mostly(values, _NAME_OR_CODE.fullmatch)


def may_name_people(column: Column) -> bool:
    """As `names_people`, or it holds what looks like full names or codes."""
    return (
        names_people(column.name, column.values)
        or bool(_IDENTIFIER_NAME.fullmatch(words_of(column.name)))
        or are_names_or_codes(column.values[:SAMPLE])
    )


class People:
    """Counts people by some columns: rows that agree in any one may be the same person's."""

    def __init__(self, table: Table, columns: Iterable[Column]) -> None:
        ids = {column: _person_ids(column) for column in columns}
        named = set(filter(_holds_names, ids))
        ranked = sorted(ids, key=lambda each: (each not in named, -np.bincount(ids[each]).max()))
        self.columns = ranked[:MOST_COLUMNS]
        # For each column and row, a number that one person's rows share.
        self._ids = np.stack([*map(ids.__getitem__, self.columns), _row_ids(table)])
        self._named = [i for i, column in enumerate(self.columns) if column in named] + [-1]

    @classmethod
    def of(cls, table: Table) -> Self:
        """By every column that names people or has many values, numbers and dates included."""
        columns = table.columns.values()
        return cls(table, (c for c in columns if _holds_names(c) or len(c.values) > MANY))

    @classmethod
    def of_classes(cls, table: Table, target: Column) -> Self:
        """By fewer columns, since a class may well follow from a few ages or products."""

        def counts(column: Column) -> bool:
            many = len(column.values) > max(MANY, 2 * MIN_PEOPLE * len(target.values))
            measured = _mostly(column.values[:SAMPLE], cells.looks_measured)
            personal = holds_people(column.name, column.values)
            return personal or (many and (may_name_people(column) or not measured))

        return cls(table, filter(counts, table.columns.values()))

    @classmethod
    def of_traits(cls, table: Table) -> Self:
        """By numbers and dates with fewer values, such as the ages of a dozen patients."""
        few = (c for c in table.columns.values() if MIN_PEOPLE < len(c.values) <= MANY)
        return cls(table, (c for c in few if _mostly(c.values, cells.looks_measured)))

    def count(self, rows: np.ndarray, limit: int = MIN_PEOPLE, but: Column | None = None) -> int:
        """The people behind these rows, up to the limit, by every column `but` one."""
        used = [column is not but for column in self.columns] + [True]
        size = 8 * limit  # the first rows nearly always reach it
        while True:
            ids = np.sort(self._ids[:, rows[:size]][used])
            found = int((np.diff(ids) != 0).sum(axis=1).min()) + bool(len(rows))
            if found >= limit or size >= len(rows):
                return min(found, limit)
            size *= 8

    def weights(self, rows: np.ndarray) -> np.ndarray:
        """A weight for each row, such that the rows of a named person add up to 1 at most."""
        repeats = np.ones(len(rows))
        for place in self._named:
            ids = self._ids[place, rows]
            repeats = np.maximum(repeats, np.bincount(ids)[ids])
        return 1 / repeats


def _holds_names(column: Column) -> bool:
    return holds_people(column.name, column.values) or (
        len(column.values) >= 2 * MIN_PEOPLE and may_name_people(column)
    )


def _row_ids(table: Table) -> np.ndarray:
    """Each row's own number, unless one person has most of the rows.

    A word that most rows share is usually a default. With the same number beside it every time,
    such as an age, it is taken for a name.
    """
    ids, usual = np.arange(len(table), dtype=np.int32), list(_usual_values(table))
    numbers = [rows for value, rows in usual if cells.looks_measured(value)]
    for value, rows in usual:
        if not cells.looks_measured(value) and any(same[rows].all() for same in numbers):
            ids[rows] = rows.argmax()
    return ids


def _usual_values(table: Table) -> Iterator[tuple[str, np.ndarray]]:
    """Each value that most rows have in a column with several others, and a mask of its rows."""
    for column in table.columns.values():
        counts = np.bincount(column.codes)
        value = column.values[counts.argmax()]
        blank = cells.is_gap(value) or cells.key(value) == "0"
        if len(counts) > MIN_PEOPLE and 2 * counts.max() > len(table) and not blank:
            yield value, column.codes == counts.argmax()


def _person_ids(column: Column) -> np.ndarray:
    """Equal for equal cells, unless these stand for nobody: missing, zero, or a usual value."""
    counts, rows = np.bincount(column.codes), len(column.codes)
    named = _holds_names(column)
    places = np.arange(len(counts), dtype=np.int32)
    first: dict[str, int] = {}
    # A column of numbers can have millions of values, so only its repeats are looked at.
    for code in np.flatnonzero(counts >= (1 if named else MIN_PEOPLE)):
        name = cells.key(column.values[code])
        usual = not named and (name == "0" or 2 * counts[code] > rows)
        places[code] = -1 if usual or cells.is_gap(name) else first.setdefault(name, int(code))
    ids = places[column.codes]
    return np.where(ids < 0, len(counts) + np.arange(rows, dtype=np.int32), ids)
