"""From tables to features and a label: which column is the label, and which only name the rows."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxerm._core.names import listed
from jaxerm.io import _columns
from jaxerm.io._cells import AMOUNT, MEASURE, is_number, key, match
from jaxerm.io._frames import Table, open_table
from jaxerm.io._open import File
from jaxerm.io._options import Guess, Options, Parsed, Schema

_LABEL_NAMES = ("label", "labels", "class", "target", "y", "outcome")
_IDENTIFIER = re.compile(
    r"(?i:#|no|nr|(.*[ ._-])?id|idx|index|rows?([ ._]?(names?|number))?|names?|unnamed: 0"
    r"|(sample|obs|observation|case|record|subject|patient|serial)([ ._]?(no|number))?)\.?"
    r"|.*[a-z]I[dD]"
)
_HINTS_AT_IDENTIFIER = re.compile(r"(?i:(?<![a-z])(u?id|ident|key|serial|n[or]\b|idx|index))|I[dD]")
_FEWEST_ROWS = 6
"""In fewer rows, cells may differ or count up by chance."""


def parse(files: Sequence[File], options: Options, notes: list[str]) -> Parsed:
    """Read tables together, so that they share their columns and categories."""
    tables = [open_table(file, notes) for file in files]
    headings = next((table.headings for table in tables if table.headings), None)
    tables = [_aligned(table, tables[0], headings) for table in tables]
    names = [name or str(j + 1) for j, name in enumerate(headings or [""] * len(tables[0].places))]
    dropped, verbatim, aside = (options.find(o, names) for o in ("drop", "categorical", "aside"))
    used = [j for j in range(len(names)) if j not in dropped + aside]
    target = _find_target(names, used, options)
    declared = {t.places.index(j) for t in tables for j in t.declared if j in t.places}
    for table, j in itertools.product(tables, aside):  # Floats would merge long identifiers.
        if any(re.fullmatch(r"\d{16,}", row.cells[table.places[j]]) for row in table.sample):
            declared.add(j)
    numeric = [j for j in used + aside if j not in verbatim and j not in declared]
    cells = _columns.read_cells(tables, names, numeric, [*verbatim, *declared], options)
    if cells.decimal == ",":
        notes.append("Numbers were read with a decimal comma, so any point marks thousands.")

    def interpreted(j: int) -> Any:
        if j in verbatim and j != target and j not in aside:
            column = _columns.as_written(cells.columns[j])  # A test file may write 2 as 2.0.
            first = set(column[cells.files == 0].unique())
            found = match(column.categories, first, exact=True)
            return _columns.categorical(column.codes, [found[s] or s for s in column.categories])
        raw = cells.columns[j]
        is_long = j in aside and raw.dtype.kind in "iu" and raw.abs().max() >= 2**53
        is_text = j != target and (j in declared or j in verbatim or is_long)

        def note(text: str) -> None:
            notes.append(f"In column {names[j]!r}, {text}")

        return _columns.interpreted(
            raw,
            None if is_text else cells.decimal,
            note,
            j not in verbatim,
            {"", "?"} if j in declared else None,
        )

    columns = {j: interpreted(j) for j in dict.fromkeys(used + aside)}
    used.remove(target)
    for j in [j for j in used if j not in verbatim]:
        heading = headings[j] if headings else None
        if _names_rows(columns[j], j, heading, cells.files, len(used) == 1, options):
            used.remove(j)
            kind, see = str if options.row_names else Guess, options.spell("row_names", False)
            notes.append(kind(f"Left out column {names[j]!r}, which names rows (see {see})."))
        elif doubt := _doubt(columns[j], names[j], options):
            notes.append(
                Guess(f"Column {names[j]!r} {doubt} (see {options.spell('drop', names[j])}).")
            )
    texts = [j for j in used if columns[j].dtype.kind != "f"]
    checked = [j for j in texts if j not in verbatim] + [target] * _holds_amounts(
        columns[target], options
    )
    faults = {names[j]: _columns.fault(columns[j], cells.decimal, j in declared) for j in checked}
    _columns.refuse(faults, cells, options)
    if texts:
        notes.append(f"One-hot encoded the text columns ({listed([names[j] for j in texts])}).")
    source = " and ".join(file.name for file in files)
    X, features = _columns.design(
        [columns[j] for j in used], [names[j] for j in used], source, options
    )

    advice = f" If the label is another column, name it with {options.spell('target')}"
    binary = [names[j] for j in used if len(set(columns[j][:1000].tolist())) == 2]
    advice += f"; those with two values are {listed(binary)}." if binary else "."
    if headings is None:
        advice += f" If the first row names the columns, pass {options.spell('header', True)}."
    categories = {names[j]: list(columns[j].categories) for j in texts}
    schema = Schema("table", len(names), categories, [names[j] for j in verbatim], cells.decimal)
    labels, others = columns[target].copy(), {names[j]: columns[j] for j in aside}
    return Parsed(
        X, features, labels, names[target], cells.files, cells.place, schema, others, advice
    )


def _aligned(table: Table, first: Table, headings: list[str] | None) -> Table:
    """Put a file's columns in the order of the headings, if it has names for them."""
    keys, wanted = (list(map(key, names or [])) for names in (table.headings, headings))
    if len(table.places) != len(first.places) or (keys and sorted(keys) != sorted(wanted)):
        odd = sorted(set(keys) ^ set(wanted)) if keys else []
        raise ValueError(
            f"{table.file.name} has {len(table.places)} columns and {first.file.name} has "
            f"{len(first.places)}"
            + (f"; only one of them has {listed(odd)}." if odd else ", and they must match.")
        )
    if not (table.headings and headings):
        return table
    own, theirs = np.lexsort([table.headings, keys]), np.lexsort([headings, wanted])
    return table._replace(places=[table.places[own[k]] for k in np.argsort(theirs)])


def _find_target(names: list[str], used: list[int], options: Options) -> int:
    if options.target is not None:
        if len(found := options.find("target", names)) != 1 or found[0] not in used:
            given = options.spell("target", options.target)
            raise ValueError(f"{given} must name one column that is not dropped or set aside.")
        return found[0]
    if not used:
        raise ValueError(f"{options.spell('drop')} leaves no column.")
    rivals = [names[j] for j in used[:-1] if key(names[j]) in _LABEL_NAMES]
    if rivals and key(last := names[used[-1]]) not in _LABEL_NAMES:
        raise ValueError(
            f"The label may be the column called {rivals[0]!r}, or the last one, {last!r}. Pass "
            f"{options.spell('target', rivals[0])} or {options.spell('target', last)}."
        )
    return used[-1]


def _names_rows(
    column: Any, j: int, heading: str | None, files: np.ndarray, is_alone: bool, options: Options
) -> bool:
    """Tell whether a column only identifies rows, and so would leak a label that they sort by."""
    if options.row_names is not None or is_alone:
        return bool(options.row_names) and j == 0
    is_numeric, is_called_so = (
        column.dtype.kind == "f",
        heading == "" or _IDENTIFIER.fullmatch(heading or ""),
    )
    if is_numeric and not is_called_so:
        counts = column[0] in (0, 1) and (np.diff(own := column[files == 0]) == 1).all()
        return bool(counts and len(own) >= _FEWEST_ROWS)
    if j > 0 and not (heading and is_called_so):
        return False
    if not is_numeric and len(column.categories) < files.searchsorted(1):
        return False
    values = column if is_numeric else column.codes
    exact = np.abs(values) < 2**53  # Longer identifiers may be rounded to equal floats.
    if len(np.unique(files[exact] + 1j * values[exact])) < exact.sum():
        return False
    if is_numeric:
        return bool((np.floor(values) == values).all())
    words = [
        s
        for s in column.categories
        if not (is_number(s) or AMOUNT.fullmatch(s) or MEASURE.fullmatch(s))
    ]
    return bool(is_called_so) or (len(values) >= _FEWEST_ROWS and 2 * len(words) > len(values))


def _doubt(column: Any, name: str, options: Options) -> str | None:
    """Say why a column that is kept may be an identifier, or names of people or things."""
    if column.dtype.kind != "f":
        counts = np.bincount(column.codes[column.codes >= 0])
        is_many = (once := (counts == 1).sum()) > max(_columns.MANY_CATEGORIES, len(counts) / 4)
        return f"gives {len(counts):,} features, {once:,} for one row only" if is_many else None
    is_hinted = _HINTS_AT_IDENTIFIER.search(name) or _IDENTIFIER.fullmatch(name)
    is_whole = is_hinted and options.row_names is None and not np.any(np.floor(column) < column)
    if is_whole and 2 * len(np.unique(column)) > len(column):
        return "seems to number the rows. If they are sorted by label, it gives the label away"
    return None


def _holds_amounts(label: Any, options: Options) -> bool:
    """Tell whether labels that are meant as numbers have a currency or a unit."""
    if label.dtype.kind == "f" or options.task == "multiclass" or options.positive is not None:
        return False
    words = [word for word in label.categories if not is_number(word)]
    are_many = options.task == "regression" or len(label.categories) > 2
    return are_many and 2 * sum(bool(AMOUNT.fullmatch(word)) for word in words) > len(words)
