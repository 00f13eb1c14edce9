"""Where a table is among the first rows of a text file or a sheet: below its titles and header."""

import collections
import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jaxerm.io._cells import MISSING, is_number, key, to_number
from jaxerm.io._open import File
from jaxerm.io._options import Guess

SAMPLE_ROWS = 300
_ENOUGH_ROWS = 8
_SURE_COUNT = 6
"""A first row that counts up through this many columns is no coincidence."""


class Row(NamedTuple):
    """The cleaned cells of a record, and the line on which it starts."""

    line: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return bool(self.cells and re.match(r"%|```|#(?!N/A|[A-Z/0]+[!?])", self.cells[0]))


def usual_width(sample: Sequence[Row]) -> int:
    rows = [row for row in sample if not row.is_comment] or sample
    counts = collections.Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width] * min(width, 2), width), default=0)


def find_header(
    file: File, sample: list[Row], notes: list[str], known: Collection[str]
) -> tuple[list[str] | None, list[Row]]:
    """Return the columns' names, if any, and the rows from the first that holds data.

    The header is the row with most names that are `known`, or else with most names at all.
    """
    width, header, wanted = usual_width(sample), file.options.header, set(map(key, known))
    body = [row.cells for row in sample if len(row.cells) == width]
    columns = list(zip(*(body[1:] or body), strict=True))
    words = [[key(cell) for cell in column if not is_number(cell)] for column in columns]
    numeric = [
        len(c) - len(w) > sum(s not in MISSING for s in w)
        for c, w in zip(columns, words, strict=True)
    ]
    seen = [
        collections.Counter(() if numeric[j] else (key(cells[j]) for cells in body))
        for j in range(width)
    ]

    def fits(row: Row) -> list[bool]:
        """Mark the filled cells that are of their column's kind: a number or a known category."""
        return [
            is_number(cell) if is_numeric else counts[key(cell)] > (len(row.cells) == width)
            for cell, is_numeric, counts in zip(row.cells, numeric, seen, strict=False)
            if key(cell) not in MISSING
        ]

    def is_data(row: Row) -> bool:
        """Tell a row of data, even a broken one, from a title, a header or a row of units."""
        filled, is_full = [cell for cell in row.cells if cell], len(row.cells) == width
        if row.is_comment and not (is_full and re.match(r"#\S", row.cells[0])):  # As "#1001" is.
            return is_full and all(fits(row))
        if is_full and 2 * len(filled) > width:
            return any(fits(row)) or not fits(row)
        return all(fits(row) or [False]) or 2 * sum(map(is_number, filled)) > len(filled)

    def score(row: Row) -> tuple[int, int]:
        """A row of groups repeats itself, and one of units has brackets."""
        names = {key(name) for name in _as_names(row, width, body) if name[:1] not in "([-"}
        return len(names & wanted), len(names)

    start = next((k for k, row in enumerate(sample) if is_data(row)), 1)
    if header is False:
        return None, sample[min(start, [len(row.cells) for row in sample].index(width)) :]
    top: Any = max(sample[: start + 1], key=score)
    if not score(top)[0]:
        top = max(reversed(sample[:start]), key=score, default=sample[0])
    if not (score(top)[0] or (start and score(top)[1])):  # No row above the data can be a header.
        above, below = sample[start - 1], sample[start:] or sample
        if start and above.line + 1 == below[0].line and _is_misfit_header(above, width):
            return None, sample[start - 1 :]  # It is refused as a ragged row.
        is_header = header or _is_header(file, sample[start:], numeric, notes)
        top = below[0] if is_header and _as_names(below[0], width, body) else None

    def has_units(row: Row) -> bool:
        """New rows for a run are few, so there a cell with a digit is broken data."""
        has_digit = known and re.search(r"\d", "".join(row.cells))
        return not is_data(row) and (row.is_comment or not (any(fits(row)) or has_digit))

    first = start if top is None else sample.index(top) + 1
    while top and any(numeric) and first < len(sample) and has_units(sample[first]):
        first += 1
    if titles := [row for row in sample[:first] if row is not top]:
        kind = str if all(row.is_comment for row in titles) else Guess
        lines = ", ".join(str(row.line) for row in titles)
        notes.append(kind(f"Passed over text above the data, on line {lines}."))
    return _as_names(top, width, body) if top else None, sample[first:]


def _is_misfit_header(row: Row, width: int) -> bool:
    """Names that do not match the rows may mean that numbers were split at a decimal comma."""
    return sum(map(bool, row.cells)) > 1 and len(row.cells) != width and not row.is_comment


def _as_names(row: Row, width: int, body: Sequence[list[str]]) -> list[str]:
    """Fit a row to the table as its header. The result is empty if it cannot be one."""
    names = row.cells[len(row.cells) == width + 1 and bool(re.fullmatch("#|.*:", row.cells[0])) :]
    names = names if any(names[width:]) else names[:width]
    if len(names) == width - 1:
        firsts = [cells[0] for cells in body]
        rise = all(map(str.isdecimal, firsts)) and firsts == sorted(set(firsts), key=int)
        differ = len(set(firsts)) == len(firsts) and not any(map(is_number, firsts))
        if not any(cells[-1] for cells in body):
            names = [*names, ""]
        elif width > 2 and (rise or differ):
            names = ["", *names]  # R gives no heading to its row names.
    used = sum(map(any, zip(names, *body, strict=False)))
    is_header = len(names) == width and (2 * sum(map(bool, names)) > used or all(names[1:]))
    return [names[0].removeprefix("# "), *names[1:]] if is_header else []


def _is_header(file: File, rows: Sequence[Row], numeric: list[bool], notes: list[str]) -> bool:
    """Decide on a first row that could be data, and ask if it is unlike the rows below it."""
    if not rows or len(rows[0].cells) != len(numeric):
        return False
    (line, cells), (yes, no) = rows[0], (file.options.spell("header", a) for a in (True, False))
    values = [to_number(cell) for cell in cells if cell]
    counts = values in (list(range(len(values))), list(range(1, len(values) + 1)))
    if counts and (len(values) >= _SURE_COUNT or not cells[0]):
        notes.append(Guess(f"Line {line} numbers the columns: taken as a header (see {no})."))
        return True
    steps = [{round(b - a, 9) for a, b in itertools.pairwise(_numbers(r.cells))} for r in rows]
    rises = [len(found) == 1 and min(found) > 0 for found in steps]  # As years do.
    odd, far = [0] * (len(_numbers(cells)) > 2 < len(rows) and rises[0] and sum(rises) == 1), []
    for j, (top, *below) in enumerate(zip(*(row.cells for row in rows), strict=False)):
        numbers, words = _numbers(below), set(map(key, below))
        odd += [j] * (numeric[j] and not is_number(top) and key(top) not in MISSING)
        if len(numbers) >= _ENOUGH_ROWS and (spread := max(numbers) - min(numbers)) > 0:
            far += [j] * (abs(to_number(top) - min(numbers) - spread / 2) > 2 * spread)
            odd += [j] * (counts and all(number % 1 for number in numbers))
        elif len(below) >= _ENOUGH_ROWS and not any(numeric):
            odd += [j] * (len(words) == 2 and key(top) not in words)
    for j in odd or far * (len(far) >= max(2, len(cells) / 2)):
        raise ValueError(
            f"{file.name}, line {line}, column {j + 1}: {cells[j]!r} is unlike the cells below it. "
            f"Pass {yes} if this row names the columns, or {no} if it is data."
        )
    return False


def _numbers(cells: Sequence[str]) -> list[float]:
    return [value for value in map(to_number, cells) if not math.isnan(value)]
