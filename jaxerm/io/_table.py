"""CSV, TSV and other delimited tables."""

from collections.abc import Sequence

import numpy as np

from jaxerm.io import _cells, _columns, _spelling
from jaxerm.io._columns import Column
from jaxerm.io._layout import find_layout
from jaxerm.io._open import File
from jaxerm.io._options import Guess, Options, Parsed, Schema, find_columns, listing
from jaxerm.io._scan import Cells, Table

_LABEL_NAMES = ("label", "labels", "class", "target", "y", "outcome")


def parse(files: Sequence[File], options: Options) -> Parsed:
    """Read tables together, so that they share their columns and categories."""
    options.refuse("CSV and TSV", "zero_based")
    notes: list[str] = []
    table = Table([find_layout(file, options, notes) for file in files])
    dropped, verbatim, aside = (
        find_columns(options, option, table.names) for option in ("drop", "categorical", "aside")
    )
    used = [j for j in range(len(table.names)) if j not in dropped + aside]
    target = _find_target(table.names, used, options)
    cells = table.scan(sorted({*used, *aside}), verbatim, notes)
    used = _without_row_names(table, cells, [j for j in used if j != target], verbatim, notes)
    columns, label = cells.columns, cells.columns[target]

    faults = {
        table.names[j]: _columns.fault(columns[j], cells.decimal) for j in used if j not in verbatim
    }
    if target not in verbatim and _holds_amounts(label, options):
        faults[label.name] = _columns.fault(label, cells.decimal)
    _columns.refuse(faults, options)
    # As pandas spells them, where the decimal mark is in no doubt.
    booleans = not (table.semicolons or verbatim or cells.decimal == ",")
    words = {j: words_of(columns[j], j in verbatim, booleans) for j in used}
    levels = {
        j: sorted(set(found) - {None}, key=lambda level: (_cells.key(level), level))
        for j, found in words.items()
        if found is not None
    }
    if levels:
        named = listing([table.names[j] for j in levels])
        notes.append(f"One-hot encoded the text columns ({named}).")
    for j in (j for j in [*levels, target] if j not in verbatim):
        notes += _spelling.case_notes(table.names[j], columns[j].counts())
    kept = {j: found[1:] if len(found) == 2 else found for j, found in levels.items()}
    source = " and ".join(file.name for file in files)
    X, features = _columns.encode(
        source, [(columns[j], words[j], kept.get(j)) for j in used], options
    )

    binary = [table.names[j] for j in used if _is_binary(levels.get(j, columns[j].values))]
    advice = f" If the label is another column, name it with {options.spell('target')}"
    advice += f"; those with two values are {listing(binary)}." if binary else "."
    if table.headings is None:
        advice += (
            f" If line {cells.lines[0]} names the columns, pass {options.spell('header', True)}."
        )
    categories = {table.names[j]: found for j, found in levels.items()}
    schema = Schema(
        "table", len(table.names), categories, [table.names[j] for j in verbatim], cells.decimal
    )
    others = {table.names[j]: as_labels(table, cells, j) for j in dict.fromkeys(aside)}
    labels = as_labels(table, cells, target, booleans)
    return Parsed(
        X, features, labels, label.name, cells.files, label.place, notes, schema, others, advice
    )


def words_of(column: Column, verbatim: bool, booleans: bool = False) -> np.ndarray | None:
    """Return a column's categories, with None for a gap, or None if it holds numbers."""
    if verbatim:
        return column.spelt({word: _cells.clean(word) for word in column.words})
    counts = column.counts()
    return column.spelt(_respelt(_spelling.unify(counts), booleans)) if counts else None


def as_labels(table: Table, cells: Cells, j: int, booleans: bool = False) -> np.ndarray:
    """Return a column as floats if it has no word, and else just as it is written."""
    column = cells.columns[j]
    if not column.counts():
        return column.values.copy()
    if len(column.rows) < len(column.values):
        column = table.scan([j], [j], []).columns[j]
    return column.spelt(_respelt({word: word for word in column.words}, booleans))


def _respelt(spellings: dict[str, str], booleans: bool) -> dict[str, str]:
    if booleans and {word.lower() for word in spellings} <= {"true", "false"}:
        return {word: word.capitalize() for word in spellings}
    return spellings


def _is_binary(values: Sequence[str] | np.ndarray) -> bool:
    if isinstance(values, np.ndarray) and len(set(values[:64].tolist())) > 3:
        return False
    return sum(value == value for value in np.unique(values)) == 2


def _holds_amounts(label: Column, options: Options) -> bool:
    """Tell whether labels that are meant as numbers have a currency or a unit."""
    counts = label.counts()
    as_classes = options.task == "multiclass" or options.positive is not None
    are_many = options.task == "regression" or len({_cells.key(word) for word in counts}) > 2
    amounts = sum(_cells.is_quantity(_cells.clean(word)) for word in counts)
    return are_many and not as_classes and 2 * amounts > len(counts)


def _without_row_names(
    table: Table, cells: Cells, used: list[int], verbatim: list[int], notes: list[str]
) -> list[int]:
    options = table.options
    for j in [j for j in used if j not in verbatim]:
        column, heading = cells.columns[j], table.headings[j] if table.headings else None
        if options.row_names is not None:
            is_name = options.row_names and j == 0
        else:
            is_name = len(used) > 1 and _columns.names_rows(column, cells.files, j, heading)
        if is_name:
            used.remove(j)
            kind, see = str if options.row_names else Guess, options.spell("row_names", False)
            notes.append(kind(f"Left out column {column.name!r}, which names rows (see {see})."))
        elif options.row_names is None and _columns.may_name_rows(column):
            notes.append(
                f"Column {column.name!r} seems to number the rows, and is kept. If they are sorted "
                f"by label, it gives the label away (see {options.spell('drop', column.name)})."
            )
    return used


def _find_target(names: list[str], used: list[int], options: Options) -> int:
    if options.target is None:
        if not used:
            raise ValueError(f"{options.spell('drop')} leaves no column.")
        rivals = [names[j] for j in used[:-1] if _cells.key(names[j]) in _LABEL_NAMES]
        if rivals and _cells.key(names[used[-1]]) not in _LABEL_NAMES:
            first, last = (options.spell("target", name) for name in (rivals[0], names[used[-1]]))
            raise ValueError(
                f"The label may be the column called {rivals[0]!r}, or the last one, "
                f"{names[used[-1]]!r}. Pass {first} or {last}."
            )
        return used[-1]
    found = find_columns(options, "target", names)
    if len(found) != 1 or found[0] not in used:
        given = options.spell("target", options.target)
        raise ValueError(f"{given} must name one column that is not dropped or set aside.")
    return found[0]
