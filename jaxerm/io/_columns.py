"""What a column of a table means: numbers, categories or the names of the rows."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array, hstack

from jaxerm.io import _cells, _spelling
from jaxerm.io._options import Options, listing

_IDENTIFIER = re.compile(
    r"|#|no|nr|(.*[ ._-])?id|idx|index|rows?([ ._]?(names?|number))?|names?|unnamed: 0"
    r"|(sample|obs|observation|case|record|subject|patient|serial)([ ._]?(no|number))?"
)
_CAMEL_CASE_ID = re.compile(r".*[a-z]I[dD]")
_NAMES_AN_IDENTIFIER = re.compile(r"(?i:(?<![a-z])(u?id|ident|key|serial|n[or]\b|idx|index))|I[dD]")
_MANY_CATEGORIES = 12
_LARGEST_EXACT = 2**53


class Column(NamedTuple):
    """The cells of a column. Each is a number, or else NaN and an index into `words`."""

    name: str
    values: np.ndarray
    rows: np.ndarray
    """The rows that hold words."""
    codes: np.ndarray
    words: list[str]
    place: Callable[[int], str]

    def where(self, row: Any) -> str:
        return f"{self.place(int(row))}, column {self.name!r}"

    def counts(self) -> dict[str, int]:
        """Count each word, leaving out those that mark a missing value."""
        gaps = _cells.missing_among(self.words)
        counts = zip(self.words, np.bincount(self.codes).tolist(), strict=True)
        return {word: count for word, count in counts if word not in gaps}

    def spelt(self, spellings: Mapping[str, Any]) -> np.ndarray:
        """Return the cells of a column of words, in other spellings or as None."""
        return np.array([spellings.get(word) for word in self.words], object)[self.codes]


def names_rows(column: Column, files: np.ndarray, j: int, heading: str | None) -> bool:
    """Tell whether a column only identifies rows, and so would leak a label that they sort by."""
    is_called_so = heading is not None and bool(
        _IDENTIFIER.fullmatch(_cells.key(heading)) or _CAMEL_CASE_ID.fullmatch(heading)
    )
    if j > 0 and not (heading and is_called_so):
        return False
    values, exact = column.values, np.abs(column.values) < _LARGEST_EXACT
    for own, cells in [(files[exact], values[exact]), (files[column.rows], column.codes)]:
        if len(np.unique(own + 1j * cells)) < len(cells):
            return False
    if len(column.rows) == len(values):
        first = _cells.clean(column.words[column.codes[0]])
        is_quantity = _cells.is_quantity(first, dates=False) or _cells.MEASURE.fullmatch(first)
        return is_called_so or (len(values) > 5 and not is_quantity)
    if is_called_so:
        return bool((np.floor(values) == values).all())
    return heading is None and counts_rows(values[files == 0])


def counts_rows(values: np.ndarray) -> bool:
    """Tell whether numbers run 0, 1, 2, ... or 1, 2, 3, ..., for too long to be chance."""
    return len(values) > 5 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def may_name_rows(column: Column) -> bool:
    """Tell whether a column counts the rows, or has many whole numbers under an id's name."""
    values, name = column.values, column.name
    if not (_NAMES_AN_IDENTIFIER.search(name) or _IDENTIFIER.fullmatch(_cells.key(name))):
        return counts_rows(values)
    whole = values[np.floor(values) == values]
    return len(whole) == len(values) - len(column.rows) and 2 * len(np.unique(whole)) > len(values)


def fault(column: Column, decimal: str, categories: bool = True) -> str | None:
    """Say why a column is neither numbers nor, if they are allowed, categories."""
    if not (counts := column.counts()):
        return None
    code = next(i for i in column.codes if column.words[i] in counts)
    row, word, numbers = column.rows[column.codes == code][0], column.words[code], column.values
    numbers, levels = np.flatnonzero(~np.isnan(numbers)), set(_spelling.unify(counts).values())
    measures = sum(bool(_cells.MEASURE.fullmatch(level)) for level in levels)
    amounts = 2 * sum(map(_cells.is_quantity, levels)) > len(levels)
    mark = f"number with the decimal mark {decimal!r}"
    if amounts or measures > max(_MANY_CATEGORIES, len(levels) / 2):
        return f"{column.where(row)}: {word!r} looks like a quantity or a date, not a plain {mark}."
    if 0 < len(numbers) < sum(counts.values()):
        number = f"{column.values[numbers[0]]:.15g}"
        return f"{column.where(numbers[0])}: {number} is a number, unlike {word!r} in that column."
    if len(numbers) or not categories:
        return f"{column.where(row)}: {word!r} is not a {mark}, unlike others in that column."
    if len(levels) > max(_MANY_CATEGORIES, len(column.values) / 2):
        return (
            f"{column.where(row)}: {word!r} is one of {len(levels)} different texts in "
            f"{len(column.values)} rows, too many to be categories."
        )
    return None


def refuse(faults: Mapping[str, str | None], options: Options, remedy: str = "") -> None:
    """Raise one error for all columns that have a fault."""
    if names := [name for name, found in faults.items() if found]:
        drop, categorical = (options.spell(option, names) for option in ("drop", "categorical"))
        remedy = remedy or f"pass {drop}, or {categorical} if these are categories"
        raise ValueError(
            f"{' '.join(str(faults[name]) for name in names[:8])} Mend {listing(names, 100)}, with "
            f"any currency sign or unit taken off and {options.spell('decimal')} set; or {remedy}."
        )


def encode(
    source: str,
    columns: Sequence[tuple[Column, np.ndarray | None, list[str] | None]],
    options: Options,
) -> tuple[Any, list[str]]:
    """Put columns side by side: as numbers, or as their cells, one-hot in the given levels."""
    features = [
        feature
        for column, _, levels in columns
        for feature in ([column.name] if levels is None else [f"{column.name}={s}" for s in levels])
    ]
    size = len(columns[0][0].values) if columns else 0
    nonzeros = sum(np.count_nonzero(column.values) for column, _, _ in columns)
    sparse = options.stays_sparse(source, (size, len(features)), int(nonzeros))
    X, blocks, j = np.zeros((size, len(features) * (not sparse))), [], 0
    for column, cells, levels in columns:
        rows, places, values = _entries(column, cells, levels)
        width = 1 if levels is None else len(levels)
        if sparse:
            blocks.append(coo_array((values, (rows, places)), (size, width)))
        else:
            X[rows, j + places] = values
        j += width
    return hstack(blocks, format="csr") if sparse and blocks else X, features


def _entries(column: Column, cells: Any, levels: list[str] | None) -> tuple[np.ndarray, ...]:
    """List the rows, places and values of nonzeros. A missing category is a NaN in the first."""
    if levels is None:
        rows = np.flatnonzero(column.values.view(np.int64)).astype(np.int32)
        return rows, 0 * rows, column.values[rows]
    index: dict[Any, int] = {level: k for k, level in enumerate(levels)}
    codes = np.array([index.get(cell, -1) for cell in cells], np.int32)
    missing = np.equal(cells, np.array(None))
    rows = np.flatnonzero((codes >= 0) | (missing & bool(levels))).astype(np.int32)
    return rows, np.maximum(codes[rows], 0), np.where(missing[rows], np.nan, 1)
