"""What the text in a cell means, however a person or a spreadsheet spelt it."""

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import UTC, datetime

GAPS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "-"})
LARGEST = 1e30  # well within float32

_YES_OR_NO = frozenset({"yes", "no", "y", "n", "true", "false", "0", "1"})
_WHOLE = re.compile(r"(-?\d+)\.0+")
_PLAIN = re.compile(r"-?\d{1,20}(\.\d+)?")  # nearly every cell, and quick to tell
_DATE = re.compile(r"\d{1,4}([-/. ])(\d\d?|[a-z]{3,9})\1\d{1,4}([ t].*)?|[a-z]{3,9} \d\d?, \d{4}")
_ORNAMENTS = str.maketrans({"−": "-"} | dict.fromkeys("$€£¥"))
_NUMERIC = re.compile(r"[-+]?[.,]?\d[\d.,' ’]*(e[-+]?\d+)?%?")
# One thousand and more, or a little over one: the cell alone cannot tell.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}%?")
_NUMBER = {
    mark: re.compile(
        rf"([-+]?(?:[1-9]\d{{0,2}}(?:[{group}' ’]\d{{3}})+|\d+|(?=[{mark}]\d)))"
        rf"(?:[{mark}](\d*))?(e[-+]?\d+)?(%?)"
    )
    for mark, group in (".,", ",.")
}


def key(cell: str) -> str:
    """Equal for two spellings of a name: case, spacing and a whole number's `.0` don't count."""
    text = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def is_gap(cell: str) -> bool:
    return cell.strip().lower() in GAPS


def are_yes_or_no(values: Iterable[str]) -> bool:
    return all(key(value) in _YES_OR_NO or is_gap(value) for value in values)


def _bare(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).translate(_ORNAMENTS)
    return text.strip().lower().replace(" %", "%")


def looks_numeric(cell: str) -> bool:
    return bool(_PLAIN.fullmatch(cell) or _NUMERIC.fullmatch(_bare(cell)))


def looks_like_a_date(cell: str) -> bool:
    """In any order of day, month and year. `1.234.567` is a number."""
    text = _bare(cell)
    return bool(_DATE.fullmatch(text)) and not _NUMBER[","].fullmatch(text)


def looks_measured(cell: str) -> bool:
    return looks_numeric(cell) or looks_like_a_date(cell)


def days(cell: str) -> float:
    """Since 1970, or NaN if it is missing. Only the year-first order cannot be misread."""
    if is_gap(cell):
        return math.nan
    try:
        moment = datetime.fromisoformat(cell.strip().replace("/", "-"))
    except ValueError:
        raise ValueError(f"{cell[:60]!r} is not a date written as YYYY-MM-DD") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86400


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that can be read in one way only, if there is one."""
    for cell in cells:
        if ("." in cell or "," in cell) and not _AMBIGUOUS.fullmatch(text := _bare(cell)):
            marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]
            if len(marks) == 1:
                return marks[0]
    return None


def number(cell: str, mark: str | None) -> float:
    """A cell's value under that decimal mark, or NaN if it is missing."""
    if mark != "," and _PLAIN.fullmatch(cell):
        return float(cell)
    text = _bare(cell)
    if text in GAPS or text == "none":
        return math.nan
    if mark is None and "," in text and _AMBIGUOUS.fullmatch(text):
        raise ValueError(
            f"the comma in {cell!r} may mark thousands or decimals; "
            "save the file with decimal points and no thousands separators"
        )
    if not (parts := _NUMBER[mark or "."].fullmatch(text)):
        hint = f" with the decimal mark {mark!r}, as others here are" * looks_numeric(cell)
        raise ValueError(f"{cell[:60]!r} is not a number{hint if mark else ''}")
    whole, fraction, exponent, percent = parts.groups("")
    digits = re.sub(r"[^-\d]", "", whole)
    value = float(f"{digits}.{fraction}0{exponent}") / (100 if percent else 1)
    if abs(value) > LARGEST:
        raise ValueError(f"{cell[:60]!r} is beyond the limit of {LARGEST:g}")
    return value
