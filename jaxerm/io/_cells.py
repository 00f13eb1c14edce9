"""What one cell of text means: a number, a missing value or a spelling of a category."""

import collections
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any

MISSING = {"", "?", "-", "--", "–", "—", "na", "n/a", "n.a", "#n/a", "<na>", "nan", "null"}
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\x7f-\x9f\u200b\u200e\u200f\ufeff]")
_NARROW = {ord("−"): "-"} | {ord("！") + k: chr(ord("!") + k) for k in range(94)}
"""Full-width forms and the minus sign, as ASCII. NFKC would also turn 10² into 102."""
_NUMBER = {
    mark: re.compile(
        rf"(?ai)[-+]?(((\d+|[1-9]\d{{0,2}}([{thousands} '’]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
        r"(e[-+]?\d+)?|inf(inity)?)"
    )
    for mark, thousands in (".,", ",.")
}
DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}(\D.*)?|\d\d?:\d\d.*")
AMOUNT = re.compile(r"[-(]?[$€£¥] ?-?[\d., ]+\)?|-?[\d., ]+[%$€£¥-]|\([\d., ]+\)|-?\d+[.,]\d+ ?\D+")
MEASURE = re.compile(r"-?\d+ ?\D+")
"""A whole number with a unit, or else a category such as "4WD"."""
_WORDS = {"yes", "no", "true", "false", "ok", "on", "up", "ja", "si", "sí", "да"}
"""These are words in any letter case, however short they are."""
_INITIALS = ({"y", "n"}, {"t", "f"}, {"m", "f"})
"""A column of just these letters abbreviates two words."""


def as_text(cell: Any) -> str:
    """Write a cell as a CSV file would hold it."""
    if isinstance(cell, float):
        return "" if math.isnan(cell) else repr(float(cell)).removesuffix(".0")
    return "" if cell is None else str(cell)


def clean(cell: str) -> str:
    """Remove stray spaces, quotes and invisible characters, and unify Unicode's variants."""
    if not (cell.isascii() and cell.isprintable()):
        cell = unicodedata.normalize("NFC", _INVISIBLE.sub("", cell)).translate(_NARROW)
    cell = " ".join(cell.split())
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] in "'\"" else cell


def key(cell: str) -> str:
    """Return what spellings that differ in letter case or a final full stop have in common."""
    return clean(cell).casefold().removesuffix(".")


def is_number(cell: str) -> bool:
    """Tell whether a cleaned cell is a number under either decimal mark."""
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell))


def to_number(cell: str, decimal: str = ".") -> float:
    """Read a cleaned cell as a number, or NaN if it is not one."""
    if not _NUMBER[decimal].fullmatch(cell):
        return math.nan
    return float(re.sub("[, '’]" if decimal == "." else "[. '’]", "", cell).replace(",", "."))


def decimal_mark(cells: Iterable[str], comma_likely: bool) -> str | None:
    """Return the mark that most cells need, or None if they cannot tell.

    Points alone, as in 1.234 or 12.345.678, are decimal unless a decimal comma is likely.
    """
    marked = [cell for cell in cells if ("." in cell or "," in cell) and is_number(cell)]
    if marked and not comma_likely and not any("," in cell for cell in marked):
        return "."
    for_comma, for_point = (sum(not _NUMBER[m].fullmatch(cell) for cell in marked) for m in ".,")
    return "," if for_comma > for_point else "." if for_point else None


def unify(counts: Mapping[str, int]) -> dict[str, str]:
    """Map cleaned cells to the commonest spelling of their category, given how often each occurs.

    "Yes" and "yes" are one category, and the codes "AA" and "Aa" are not.
    """
    cases: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for cell, count in counts.items():
        cases[key(cell)][cell.removesuffix(".")] += count
    codes = {name for name, found in cases.items() if len(found) > 1 and not _is_word(found)}
    is_one_slip = all(len(k) == 1 for k in cases) and [min(cases[k].values()) for k in codes] == [1]
    if len(cases) == 1 and not cases.keys() <= _WORDS:  # Merged, they would leave one value.
        codes = set(cases)
    elif is_one_slip or set(cases) in _INITIALS:
        codes = set()
    category = {
        cell: cell.removesuffix(".") if key(cell) in codes else key(cell) for cell in counts
    }
    rarest_first = sorted(counts, key=lambda cell: (-counts[cell], cell), reverse=True)
    spellings = {category[cell]: cell for cell in rarest_first}
    return {cell: spellings[category[cell]] for cell in counts}


def _is_word(spellings: Collection[str]) -> bool:
    """Tell whether spellings differ in the case of an ordinary word, like "Type A", "type a"."""
    for forms in map(set, zip(*(re.findall(r"[^\W_]+", s) for s in spellings), strict=False)):
        word = min(forms).casefold()
        is_long = word.isalpha() and len(word) > 2 and not re.fullmatch(r"((.)\2+)+", word)
        is_regular = all(form.isupper() or form[1:].islower() for form in forms)
        if len(forms) > 1 and (word in _WORDS or (is_long and is_regular)):
            return True
    return False


def match(cells: Collection[str], known: Collection[str], exact: bool = False) -> dict[str, Any]:
    """Map each cleaned cell to the known category that it spells, or to None.

    A whole number may be written in another way, as 2.0 for 2. Words may too, unless `exact`.
    """

    def form(cell: str) -> str:
        whole = re.fullmatch(r"\+?0*(-?\d+)(?:[.,]0{1,2})?", cell)
        return whole[1] if whole else cell if exact else cell.removesuffix(".")

    forms = collections.Counter(map(form, known))
    names = {form(name): name for name in known if forms[form(name)] == 1}
    words = {} if exact else unify(dict.fromkeys(cells, 1) | dict.fromkeys(known, 2))
    found = {s: names.get(form(s), names.get(form(words.get(s, s)))) for s in cells}
    return found | {cell: cell for cell in set(cells).intersection(known)}
