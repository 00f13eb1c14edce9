"""Reading new rows, with or without labels, into the features of a stored run."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxerm._core.caller import warn
from jaxerm._core.names import listed
from jaxerm.io import _columns, _libsvm, _npz, _upgrade
from jaxerm.io._cells import MISSING, as_text, key, match, to_number
from jaxerm.io._frames import open_table
from jaxerm.io._open import File
from jaxerm.io._options import Guess, Options, Parsed, as_list, matching
from jaxerm.io._read import complete_rows, opened


def read_like(
    path: str, results: dict[str, Any], options: Options, keep: Sequence[str], notes: list[str]
) -> tuple[Parsed, dict[str, np.ndarray]]:
    """Match columns by name. Also return each "row", from 1, and the cells of those to `keep`."""
    about, schema = results["data"], _upgrade.schema_of(results["data"])
    options, kept = dataclasses.replace(options, run=schema), dict[str, Any]()
    with opened([path], options, notes) as (form, (file,)):
        if form != (schema.format or form):
            raise ValueError(f"{path} is in {form} format, and the run's in {schema.format}.")
        if form == "table":
            parsed, kept = _from_table(file, results, keep, notes)
        elif keep:
            raise ValueError(f"{path} is {form}, which has no column {keep[0]!r}.")
        elif form == "LIBSVM":
            parsed = _from_libsvm(
                file, np.array(about["features"], int) - schema.base, schema.base, notes
            )
        else:
            parsed = _npz.parse([file], dataclasses.replace(options, target=about["label"]), notes)
            if (width := parsed.X.shape[1]) != schema.width:
                raise ValueError(f"{path} has {width} columns, but the run's had {schema.width}.")
            parsed = parsed._replace(X=parsed.X[:, np.array(about["features"], int) - 1])
    numbered = parsed.aside | {"": np.arange(len(parsed.files), dtype=float)}
    parsed = parsed._replace(features=list(about["features"]), aside=numbered)
    parsed = complete_rows(parsed, [path], options, notes)
    rows = parsed.aside.pop("").astype(int)
    for note in (note for note in notes if isinstance(note, Guess)):
        warn(f"{path}: {note}")
    return parsed, {"row": rows + 1} | {name: cells[rows] for name, cells in kept.items()}


def _from_table(
    file: File, results: dict[str, Any], keep: Sequence[str], notes: list[str]
) -> tuple[Parsed, dict[str, np.ndarray]]:
    about, options = results["data"], file.options
    features, label, schema = about["features"], about["label"], _upgrade.schema_of(about)
    if len(set(features)) < len(features):
        raise ValueError("Some columns of the run share a name, so new ones cannot be matched.")
    is_numbered = all(map(str.isdecimal, [*schema.columns(features), label]))
    known = [] if is_numbered else [*schema.columns(features), *features]
    if options.header is None and not is_numbered and file.form != "Parquet":
        file = file._replace(options=dataclasses.replace(options, header=True))
    table = open_table(file, notes, known)
    from_zero = [str(j) for j in range(len(table.places))]
    if is_numbered and table.headings == from_zero and "0" not in [*features, label]:
        table = table._replace(headings=None)  # pandas' names for columns that have none.
    found = [
        name or str(j + 1) for j, name in enumerate(table.headings or [""] * len(table.places))
    ]
    if is_numbered and table.headings is None and len(found) != schema.width:
        found = [str(j) for j in range(1, schema.width + 1) if str(j) != label]
        if len(found) != len(table.places):
            raise ValueError(
                f"{file.name} has {len(table.places)} columns and no header, but the run's data "
                f"had {schema.width}, of which the label may be left out."
            )
    schema = _upgrade.schema_of(about, found)
    names, aside = list(dict.fromkeys(schema.columns(features))), as_list(options.aside)
    places, copied = _places(file, found, [*names, *aside], label), _places(file, found, keep)
    numeric = [j for name, j in places.items() if name not in schema.categories]
    cells = _columns.read_cells(
        [table], found, numeric, [*{*places.values()} - {*numeric}, *copied.values()], options
    )
    columns = {
        n: _columns.interpreted(cells.columns[j], cells.decimal)
        for n, j in places.items()
        if j in numeric
    }
    labels = columns.pop(label, np.full(len(cells.files), np.nan))
    faults = {n: _not_numbers(c, cells.decimal) for n, c in columns.items() if c.dtype.kind != "f"}
    _columns.refuse(faults, cells, options)
    untrained = _upgrade.untrained(results, schema)
    for name in (name for name in names if name in schema.categories):
        raw, exact = cells.columns[places[name]], name in schema.verbatim
        gaps = MISSING - set(map(key, schema.categories[name]))
        column = _columns.interpreted(raw, None, merge=False, gaps=gaps)
        column = _columns.as_written(raw) if exact else column
        levels = _upgrade.with_unnamed(schema.categories[name], column.categories, name)
        spelt = match(column.categories, levels, exact)
        seen = dict.fromkeys(level for level in levels if level not in untrained.get(name, ()))
        if new := [word for word, level in spelt.items() if level not in seen]:
            raise ValueError(
                f"{cells.place(int((column == new[0]).argmax()))}, column {name!r}: the run never "
                f"saw {listed(new)}, only {listed([*seen])}. Mend such rows, or train on some."
            )
        codes = np.append(pd.Index(levels).get_indexer([spelt[s] for s in column.categories]), -1)
        columns[name] = pd.Categorical.from_codes(codes[column.codes], levels)
    X = _columns.design([columns[name] for name in names], names, file.name, options)[0]
    others = {name: columns[name] for name in aside}
    kept = {found[j]: cells.columns[j].map(as_text).to_numpy(object) for j in copied.values()}
    return Parsed(X, [], labels, label, cells.files, cells.place, schema, others), kept


def _not_numbers(column: Any, decimal: str) -> tuple[int, str]:
    row = next(i for i, s in enumerate(column) if s == s and np.isnan(to_number(s, decimal)))
    return _columns.fault(column, decimal) or (row, f"{column[row]!r} is not a number.")


def _places(file: File, found: list[str], needed: Sequence[str], *optional: str) -> dict[str, int]:
    """Find each column by its name as written, or else in a letter case that no other wants."""
    wanted, exact = {*needed, *optional}, {name: [j] for j, name in enumerate(found)}
    places = {
        name: exact.get(name) or [j for j in matching(name, found) if found[j] not in wanted]
        for name in [*needed, *optional]
    }
    if missing := [name for name in needed if not places[name]]:
        encoding = f" If it is not {file.encoding} text, set {file.options.spell('encoding')}."
        raise ValueError(
            f"{file.name} has no column {listed(missing, 20)}. Its columns are {listed(found)}."
            + encoding * (file.encoding == "Windows-1252")
        )
    claims, repeats = Counter(j for own in places.values() for j in own), Counter(found)
    for name, own in places.items():
        if len(own) > 1 or any(claims[j] * repeats[found[j]] > 1 for j in own):
            raise ValueError(f"{file.name} has not exactly one column for {name!r}. Rename them.")
    return {name: own[0] for name, own in places.items() if own}


def _from_libsvm(file: File, features: np.ndarray, base: int, notes: list[str]) -> Parsed:
    """Indices that the run has no coefficient for are left out, as new words in a text are."""
    options = file.options
    parsed = _libsvm.parse([file], dataclasses.replace(options, zero_based=True, sparse=True), [])
    X, base = parsed.X, base if options.zero_based is None else int(not options.zero_based)
    if base == 1 and 0 in X.indices:
        raise ValueError(
            f"{file.name} has an index 0, but indices were to count from 1. If its features count "
            f"from 0, pass {options.spell('zero_based', True)}."
        )
    if new := np.setdiff1d(X.indices, features + base).tolist():
        notes.append(f"Left out {len(new):,} features that the run has not: {listed(new)}.")
    X.resize(X.shape[0], max(X.shape[1], features.max() + base + 1))
    return parsed._replace(X=X[:, features + base])
