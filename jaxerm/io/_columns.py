"""What the cells of a column mean: numbers or categories."""

import collections
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxerm._core.names import listed
from jaxerm.io import _cells
from jaxerm.io._cells import AMOUNT, DATE, MEASURE, as_text, clean, key, to_number
from jaxerm.io._frames import Table
from jaxerm.io._options import Options

MANY_CATEGORIES = 12
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|mean|average):?")


class Cells(NamedTuple):
    """The columns of one or more files by their index, stacked, as their parsers gave them."""

    columns: dict[int, Any]
    decimal: str
    files: np.ndarray
    place: Callable[[int], str]


def read_cells(
    tables: Sequence[Table],
    names: list[str],
    numeric: list[int],
    texts: list[int],
    options: Options,
) -> Cells:
    """Read the files, leaving `texts` as written. The `numeric` columns settle the decimal mark."""
    likely = any(t.comma_likely for t in tables) or bool(options.run and options.run.decimal == ",")
    first = (row.cells[t.places[j]] for t in tables for row in t.sample for j in numeric)
    decimal = options.decimal or _cells.decimal_mark(first, likely)
    frames = [t.read({t.places[j] for j in texts}, decimal)[t.places] for t in tables]
    lines, sources = [frame.index for frame in frames], [table.file for table in tables]
    files = np.repeat(np.arange(len(tables), dtype=np.int32), [*map(len, lines)])

    def place(row: int) -> str:
        file, line = sources[files[row]], lines[files[row]][row - files.searchsorted(files[row])]
        return f"{file.name}, {'line' if file.form == 'text' else 'row'} {line}"

    for k, (file, frame) in enumerate(zip(sources, frames, strict=True)):
        if not len(frame):
            raise ValueError(f"{file.name} has no rows of data.")
        firsts = frame.iloc[:, 0]
        if _TOTAL.fullmatch(key(as_text(last := firsts.iloc[-1]))) and (firsts == last).sum() == 1:
            row = place(int(files.searchsorted(k, "right")) - 1)
            raise ValueError(f"{row}: {last!r} seems to sum up the other rows. Remove that row.")
    frames = [frame.set_axis(range(len(names)), axis=1).reset_index(drop=True) for frame in frames]
    columns = dict((pd.concat(frames, ignore_index=True) if frames[1:] else frames[0]).items())
    if decimal is None:
        words = {j: columns[j].unique() for j in numeric if columns[j].dtype.kind == "O"}
        found = [(j, s) for j in words for s in words[j] if isinstance(s, str)]
        decimal = _cells.decimal_mark((clean(s) for _, s in found), likely)
        for j, s in () if decimal else found:
            if abs((point := to_number(clean(s))) - (comma := to_number(clean(s), ","))) > 0:
                raise ValueError(
                    f"{place((columns[j] == s).argmax())}, column {names[j]!r}: {s!r} may be "
                    f"{point:g} or {comma:g}. Name the decimal mark with "
                    f"{options.spell('decimal', '.')} or {options.spell('decimal', ',')}"
                )
    return Cells(columns, decimal or ".", files, place)


def interpreted(
    cells: Any, decimal: str | None = ".", notes: Any = None, merge: bool = True, gaps: Any = None
) -> Any:
    """Return floats if all cells are numbers or missing, and else a pandas Categorical.

    With no `decimal` mark, no cell is a number. `notes` is told of the spellings that are merged.
    `gaps` replaces the usual marks of a missing value.
    """
    if cells.dtype.kind in "iuf" and decimal:
        dtype = np.float32 if cells.dtype in (np.float16, np.float32) else np.float64
        return cells.to_numpy(dtype, na_value=np.nan) if isinstance(cells, pd.Series) else cells
    codes, found = pd.factorize(cells)
    found = found.tolist()
    words = [clean(as_text(cell)) for cell in found]
    if {word.lower() for word in words} <= {"true", "false"}:  # As pandas and Python write them.
        words = [word.capitalize() for word in words]
    gaps = gaps or _cells.MISSING - ({"-"} if "+" in words else set())  # Beside "+", it is a class.
    numbers = np.full(len(found) + 1, np.nan)  # The last is for the code -1 of a missing cell.
    for k, (cell, word) in enumerate(zip(found, words, strict=True) if decimal else ()):
        numbers[k] = to_number(word, str(decimal) if isinstance(cell, str) else ".")
        if np.isnan(numbers[k]) and key(word) not in gaps:
            break
    else:
        if decimal:
            return numbers[codes]
    counts: collections.Counter[str] = collections.Counter()
    for word, count in zip(words, np.bincount(codes[codes >= 0]).tolist(), strict=True):
        counts.update({} if key(word) in gaps else {word: count})
    spellings = _cells.unify(counts) if merge else {word: word for word in counts}
    cases: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for word in sorted(counts) if notes else ():
        cases[key(word)][word.removesuffix(".")] = spellings[word]
    for same in [same for same in cases.values() if len(same) > 1][:3]:
        meaning = "one word" if len(set(same.values())) == 1 else "different codes"
        notes(f"{listed([*same])} were read as {meaning}.")
    return categorical(codes, [*map(spellings.get, words)])


def as_written(cells: Any) -> pd.Categorical:
    """Make each cell a category, numbers and marks of missing values included."""
    codes, found = pd.factorize(cells, use_na_sentinel=False)
    return categorical(codes, ["" if pd.isna(cell) else clean(as_text(cell)) for cell in found])


def categorical(codes: np.ndarray, words: Sequence[str | None]) -> pd.Categorical:
    """Give each row its word, where words may repeat. None and the code -1 are missing."""
    levels = sorted({word for word in words if word is not None}, key=lambda s: (key(s), s))
    index: dict[Any, int] = {level: k for k, level in enumerate(levels)}
    places = np.array([*(index.get(word, -1) for word in words), -1], np.int32)
    return pd.Categorical.from_codes(places[codes], pd.Index(levels, object))


def fault(column: Any, decimal: str, declared: bool = False) -> tuple[int, str] | None:
    """Say in which row, and why, a column of words is not one of categories."""
    levels, counts = list(column.categories), np.bincount(column.codes[column.codes >= 0])
    is_number = np.array([not np.isnan(to_number(level, decimal)) for level in levels], bool)
    words = [level for level, number in zip(levels, is_number, strict=True) if not number]
    amounts = sum(
        bool(_cells.is_number(s) or AMOUNT.fullmatch(s) or DATE.fullmatch(s)) for s in words
    )
    measures = sum(bool(MEASURE.fullmatch(word)) for word in words)
    odd, mark = ~is_number, f"number with the decimal mark {decimal!r}"
    if not declared and (
        2 * amounts > len(words) or measures > max(MANY_CATEGORIES, len(words) / 2)
    ):
        reason = f"looks like a quantity or a date, not a plain {mark}"
    elif not declared and 0 < counts[is_number].sum() < counts[odd].sum():
        odd, reason = is_number, f"is a number, unlike {words[0]!r} in that column"
    elif not declared and is_number.any():
        reason = f"is not a {mark}, unlike others in that column"
    elif len(levels) > max(MANY_CATEGORIES, len(column) / 2):
        odd, reason = counts > 0, f"is one of {len(levels)} texts, too many to be categories"
    else:
        return None
    row = int(np.append(odd, False)[column.codes].argmax())
    return row, f"{column[row]!r} {reason}."


def refuse(faults: Mapping[str, Any], cells: Cells, options: Options) -> None:
    """Raise one error for all columns that have a fault."""
    if names := [name for name, found in faults.items() if found]:
        drop, coded = (options.spell(option, names) for option in ("drop", "categorical"))
        remedy = f"; or pass {drop}, or {coded} if these are categories" * (options.run is None)
        found = (f"{cells.place(faults[n][0])}, column {n!r}: {faults[n][1]}" for n in names[:8])
        plain = f", as plain numbers with no currency sign or unit (see {options.spell('decimal')})"
        are_amounts = any("quantity" in faults[name][1] for name in names)
        raise ValueError(
            f"{' '.join(found)} Mend {listed(names, 100)}{plain * are_amounts}{remedy}."
        )


def design(columns: Collection[Any], names: list[str], source: str, options: Options) -> Any:
    """Return X and its features' names, by `je.features.encode`'s map. NaN marks a missing cell."""
    from jaxerm.features import Encode

    levels = tuple(None if c.dtype.kind == "f" else tuple(c.categories) for c in columns)
    encoding = Encode(tuple(range(len(names))), levels, "if_binary")
    features = list(encoding.replace(feature_names=names).output_names)
    frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
    nonzeros = sum(
        np.count_nonzero(c) for c in columns if c.dtype.kind == "f" and options.sparse is not False
    )
    sparse = options.stays_sparse(source, (len(frame), len(features)), int(nonzeros))
    return encoding.replace(sparse=sparse)._design(frame, options.limit), features
