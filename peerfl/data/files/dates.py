"""A column's cells as days since 1970.

`03/04/2024` is read by `--date-order`, or else by the order that the schema or the column's other
cells show. If those two differ, or neither shows one, it is refused.
"""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from peerfl.data.files import cells
from peerfl.data.files.table import Column, Table

Order = Literal["dmy", "mdy"]
DAY = 86400  # seconds
EPOCH = datetime(1970, 1, 1)
_DAY_AND_MONTH = re.compile(r"\s*(?:[^\W\d]{3,9},? )?(\d\d?)([-/. ]) ?(\d\d?)\2 ?\d\d")
_TIME = re.compile(r"(.+?),?[ T]+(\d\d?:\d\d[\d:.]*(?: ?[ap]m)?)", re.IGNORECASE)


class _Calendar(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """As spreadsheets do. By default, a cell's meaning would change with today's date."""
        return year if century_specified or year > 99 else year + (2000 if year < 30 else 1900)


def dates(table: Table, name: str, known: Order | None = None) -> np.ndarray:
    """With NaN for a missing one. `known` is the order that the schema has, if any."""
    column = table.column(name)
    if column.holds_text or pa.types.is_temporal(column.data.type):
        with suppress(pa.ArrowException):  # typed values and ISO 8601, at Arrow's speed
            moments = pc.cast(column.data, pa.timestamp("us")).to_numpy()
            return np.asarray((moments - np.datetime64(EPOCH)) / np.timedelta64(1, "D"))
    return table.convert(column, partial(days, order=order_of(table, column, known)), np.float64)


def order_of(table: Table, column: Column, known: Order | None = None) -> Order | None:
    """None if no cell starts with the numbers of a day and a month."""
    source = table.source
    found = [parts for parts in map(_DAY_AND_MONTH.match, column.values) if parts]
    if not found or source.reading.date_order:
        return source.reading.date_order if found else None
    proven = {order for parts in found if (order := _only_order(parts))}
    if len(proven) == 1:
        source.notation.setdefault(column.name, *proven)
    orders = proven | {known, source.notation.get(column.name)} - {None}
    doubtful = [
        parts for parts in found if not _only_order(parts) and int(parts[1]) != int(parts[3])
    ]
    if not orders and all(parts[2] == "." for parts in found):
        return "dmy"  # nobody puts the month first between points
    if doubtful and len(orders) != 1:
        cell = doubtful[0].string
        message = f"{cell!r} may have the day or the month first; give --date-order dmy or mdy"
        raise table.refusal(column, cell, message)
    return None if len(orders) != 1 else "dmy" if "dmy" in orders else "mdy"


def _only_order(parts: re.Match[str]) -> Order | None:
    first, second = int(parts[1]), int(parts[3])
    return "dmy" if first > 12 >= second else "mdy" if second > 12 >= first else None


def days(cell: str, order: Order | None = None) -> float:
    if cells.has_no_value(cell):
        return math.nan
    text, parts = cell.strip(), _DAY_AND_MONTH.match(cell)
    if parts and order and _only_order(parts) not in (None, order):
        raise ValueError(f"{cell[:60]!r} is not a date in the order {order}")
    with suppress(ValueError):
        return _seconds_of(datetime.fromisoformat(text.replace("/", "-"))) / DAY
    with suppress(ValueError, OverflowError):
        if cells.looks_like_a_date(text):
            # Apart, since far fewer dates and times occur than pairs of them.
            pieces = timed.groups() if (timed := _TIME.fullmatch(text)) else (text,)
            return sum(_seconds(piece, bool(parts) and order == "dmy") for piece in pieces) / DAY
    raise ValueError(f"{cell[:60]!r} is not a date")


@lru_cache(maxsize=1 << 17)
def _seconds(text: str, day_first: bool) -> float:
    """A zone's name counts as UTC, since the same name stands for several."""
    moment = _PARSERS[day_first].parse(text, EPOCH, tzinfos=lambda name, offset: offset or 0)
    return _seconds_of(moment)


def _seconds_of(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


_PARSERS = {first: parser.parser(_Calendar(dayfirst=first)) for first in (False, True)}
