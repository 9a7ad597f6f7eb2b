"""What the text in one cell means, however a person or a spreadsheet spelt it."""

import math
import re
import unicodedata
from collections.abc import Iterable
from itertools import filterfalse

GAPS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "-"})
# Among numbers and dates these can mean nothing else, though they could be categories.
NO_VALUE = GAPS | {"none", "missing", "unknown", "n.a.", "nat", "\\n", ".", "--", "–", "—"}
LARGEST = 1e30  # well within float32
LONGEST_CODE = 3  # characters

_TRUTH = dict.fromkeys(("yes", "y", "true", "t", "1", "ja", "wahr", "oui", "vrai"), True)
_TRUTH |= dict.fromkeys(("no", "n", "false", "f", "0", "nein", "falsch", "non", "faux"), False)
_WHOLE = re.compile(r"(-?\d+)\.0+")
_PLAIN = re.compile(r"-?[0-9]{1,20}(\.[0-9]+)?")  # nearly every cell, and quick to tell
_DATE = re.compile(
    r"([a-z]{3,9},? )?"  # a weekday
    r"(\d{4}([-/. ])(\d\d?|[a-z]{3,9})\3\d\d?|\d{4}-\d\d|\d\d?/\d{4}|\d\d[a-z]{3}\d{4}"
    r"|\d\d?(st|nd|rd|th|\.)?([-/. ])(\d\d?|[a-z]{3,9}\.?)\6(\d\d){1,2}"
    r"|[a-z]{3,9}\.? \d\d?(st|nd|rd|th)?,?( [\d:]{8}( [a-z]{1,4})?)? \d{4})"
    r"(,? .{1,30}|t\d.{1,30})?"
)
_ORNAMENTS = str.maketrans({"−": "-"} | dict.fromkeys("$€£¥"))
_POWERS = str.maketrans(dict.fromkeys("⁰¹²³⁴⁵⁶⁷⁸⁹", "^"))  # or 10² would become 102
_NUMERIC = re.compile(r"[-+]?[.,]?\d[\d.,' ’]*(e[-+]?\d+)?%?")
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


def identity(name: str) -> str:
    """As `key`, but a short code keeps its case: Aa is not aa, and mM is not mm."""
    exact = " ".join(unicodedata.normalize("NFC", name).split())
    return exact if len(exact) <= LONGEST_CODE and not looks_numeric(name) else key(name)


def is_gap(cell: str) -> bool:
    return cell.strip().lower() in GAPS


def has_no_value(cell: str) -> bool:
    return cell.strip().lower() in NO_VALUE


def truth(cell: str) -> bool | None:
    """Whether it says yes or no, if either."""
    return _TRUTH.get(key(cell))


def are_yes_or_no(values: Iterable[str]) -> bool:
    """Single characters must come in their pairs, since N, F and T may well be three classes."""
    keys = set()
    for value in filterfalse(is_gap, values):
        if truth(value) is None:
            return False
        keys.add(key(value))
    pairs = [keys & pair for pair in ({"y", "n"}, {"t", "f"}, {"1", "0"}) if keys & pair]
    return len(pairs) < 2 or all(len(pair) == 2 for pair in pairs)


def bare(cell: str) -> str:
    """Without a currency, and with a minus for an accountant's brackets."""
    if _PLAIN.fullmatch(cell):
        return cell
    text = (
        unicodedata.normalize("NFKC", cell.translate(_POWERS)).translate(_ORNAMENTS).strip().lower()
    )
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1].strip()}"
    return text.replace(" %", "%")


def looks_numeric(cell: str) -> bool:
    return bool(_PLAIN.fullmatch(cell) or _NUMERIC.fullmatch(bare(cell)))


def looks_like_a_date(cell: str) -> bool:
    """In any order of day, month and year."""
    return bool(_DATE.fullmatch(" ".join(cell.lower().split())))


def looks_measured(cell: str) -> bool:
    return looks_numeric(cell) or looks_like_a_date(cell)


def is_ambiguous(cell: str) -> bool:
    """Whether it is a thousand and more under one decimal mark, and far less under the other."""
    return bool(_AMBIGUOUS.fullmatch(bare(cell)))


def decimal_mark(cell: str) -> str | None:
    """The only mark under which the cell is a number, if there is just one."""
    if not ("." in cell or "," in cell):
        return None
    marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(bare(cell))]
    return marks[0] if len(marks) == 1 else None


def number(cell: str, mark: str) -> float:
    """A cell's value under that decimal mark, or NaN if it is missing."""
    if mark == "." and _PLAIN.fullmatch(cell):
        return float(cell)
    if (text := bare(cell)) in NO_VALUE:
        return math.nan
    if not (parts := _NUMBER[mark].fullmatch(text)):
        hint = f" with the column's decimal mark {mark!r}" * bool(decimal_mark(cell))
        raise ValueError(f"{cell[:60]!r} is not a number{hint}")
    whole, fraction, exponent, percent = parts.groups("")
    digits = re.sub(r"[^-\d]", "", whole)
    value = float(f"{digits}.{fraction}0{exponent}") / (100 if percent else 1)
    if abs(value) > LARGEST:
        raise ValueError(f"{cell[:60]!r} is beyond the limit of {LARGEST:g}")
    return value
