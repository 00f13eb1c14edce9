"""What one cell of text means: a number, a missing value or a category."""

import math
import re
import unicodedata
from collections.abc import Iterable

_MISSING = frozenset(
    {"", "?", "-", "--", "–", "—", "na", "n/a", "n.a", "#n/a", "<na>", "nan", "null"}
)
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\x7f-\x9f\u200b\u200e\u200f\ufeff]")


_NARROW = {ord("−"): "-"} | {ord("！") + k: chr(ord("!") + k) for k in range(94)}
"""Full-width forms and the minus sign, as ASCII. NFKC would also turn 10² into 102."""
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}(\D.*)?|\d\d?:\d\d.*")
_AMOUNT = re.compile(
    r"[-(]?[$€£¥] ?-?[\d., ]+\)?|-?[\d., ]+[%$€£¥-]|\([\d., ]+\)|-?\d+[.,]\d+ ?\D+"
)
MEASURE = re.compile(r"-?\d+ ?\D+")


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands} '’]\d{{3}})+)"
    plain = rf"{whole}([{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[-+]?(({plain})(e[-+]?\d+)?|inf(inity)?)", re.IGNORECASE | re.ASCII)


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def clean(cell: str) -> str:
    """Remove stray spaces, quotes and invisible characters, and unify Unicode's variants."""
    if not (cell.isascii() and cell.isprintable()):
        cell = unicodedata.normalize("NFC", _INVISIBLE.sub("", cell)).translate(_NARROW)
    cell = " ".join(cell.split())
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] in "'\"" else cell


def key(cell: str) -> str:
    """Return what spellings that differ in letter case or a final full stop have in common."""
    return clean(cell).casefold().removesuffix(".")


def is_missing(cell: str) -> bool:
    """Tell whether a cell is one of the usual marks for a missing value."""
    return key(cell) in _MISSING


def missing_among(cells: Iterable[str]) -> set[str]:
    """Return the cells of a column that mark a missing value. Beside "+", "-" is a category."""
    keys = {cell: key(cell) for cell in set(cells)}
    marks = _MISSING - {"-"} if "+" in keys.values() else _MISSING
    return {cell for cell, word in keys.items() if word in marks}


def is_number(cell: str) -> bool:
    """Tell whether a cleaned cell is a number under either decimal mark."""
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def is_quantity(cell: str, dates: bool = True) -> bool:
    """Tell whether a cleaned cell is a number, with or without a currency or a unit, or a date."""
    return is_number(cell) or bool(_AMOUNT.fullmatch(cell) or (dates and _DATE.fullmatch(cell)))


def to_number(cell: str, decimal: str = ".") -> float:
    """Read a cleaned cell as a number, or NaN if it is not one."""
    if not _NUMBER[decimal].fullmatch(cell):
        return math.nan
    digits = re.sub("[, '’]" if decimal == "." else "[. '’]", "", cell)
    return float(digits.replace(",", "."))
