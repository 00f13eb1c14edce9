"""Which spellings are one category: "Yes" and "yes" are, and the codes "AA" and "Aa" are not."""

import collections
import re
from collections.abc import Collection, Mapping

from jaxerm.io._cells import clean, key

_WORDS = frozenset({"yes", "no", "true", "false", "ok", "on", "up", "ja", "si", "sí", "да"})
"""These are words in any letter case, however short they are."""
_INITIALS = ({"y", "n"}, {"t", "f"}, {"m", "f"})
"""A column of just these letters abbreviates two words."""
_DOUBLED_LETTERS = re.compile(r"((.)\2+)+")


def unify(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each cell to the commonest spelling of its category, given how often each occurs."""
    cases: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for cell, count in counts.items():
        cases[key(cell)][_bare(cell)] += count
    codes = _codes(cases)
    category = {cell: _bare(cell) if key(cell) in codes else key(cell) for cell in counts}
    spellings: dict[str, str] = {}
    for cell in sorted(counts, key=lambda cell: (-counts[cell], cell)):
        spellings.setdefault(category[cell], clean(cell))
    return {cell: spellings[category[cell]] for cell in counts}


def match(counts: Mapping[str, int], known: Collection[str]) -> dict[str, str | None]:
    """Map each cell to the known category that it spells, or to None."""
    exact = {_bare(name): name for name in known}
    unified = unify({**counts, **dict.fromkeys(known, sum(counts.values()) + 1)})
    return {cell: exact.get(_bare(cell), exact.get(_bare(unified[cell]))) for cell in counts}


def case_notes(column: str, counts: Mapping[str, int]) -> list[str]:
    """Say what became of the first few sets of spellings that differ only in letter case."""
    unified = unify(counts)
    cases: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for cell in sorted(counts):
        cases[key(cell)][_bare(cell)] = unified[cell]
    return [
        f"In column {column!r}, {', '.join(map(repr, found))} were read as "
        + ("one word." if len(set(found.values())) == 1 else "different codes.")
        for found in cases.values()
        if len(found) > 1
    ][:3]


def _bare(cell: str) -> str:
    return clean(cell).removesuffix(".")


def _codes(cases: Mapping[str, Mapping[str, int]]) -> set[str]:
    """Return the keys whose letter case matters, given the count of each one's spellings."""
    if len(cases) == 1 and not cases.keys() <= _WORDS:  # Merged, they would leave one value.
        return set(cases)
    codes = {name for name, found in cases.items() if len(found) > 1 and not _is_word(found)}
    are_letters = len(cases) > 1 and all(len(name) == 1 for name in cases)
    is_one_slip = are_letters and [min(cases[name].values()) for name in codes] == [1]
    return set() if is_one_slip or set(cases) in _INITIALS else codes


def _is_word(spellings: Collection[str]) -> bool:
    """Tell whether spellings differ in the case of an ordinary word, like "Type A", "type a"."""
    for forms in map(set, zip(*(re.findall(r"[^\W_]+", s) for s in spellings), strict=False)):
        word = min(forms).casefold()
        is_long = word.isalpha() and len(word) > 2 and not _DOUBLED_LETTERS.fullmatch(word)
        is_regular = all(form.isupper() or form[1:].islower() for form in forms)
        if len(forms) > 1 and (word in _WORDS or (is_long and is_regular)):
            return True
    return False
