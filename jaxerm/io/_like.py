"""Reading new rows, with or without labels, into the features of a data set read before."""

import ast
import contextlib
import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxerm._core.caller import warn
from jaxerm.io import _cells, _columns, _libsvm, _npz, _spelling
from jaxerm.io._layout import find_layout
from jaxerm.io._open import File
from jaxerm.io._options import Guess, Options, Parsed, Schema, as_list, listing
from jaxerm.io._read import complete_rows, opened
from jaxerm.io._scan import Table
from jaxerm.io._table import as_labels

_ONE_HOT = "One-hot encoded the text columns ("


class Model(NamedTuple):
    """The data set to match. A level of None stands for one whose name was not recorded."""

    features: Sequence[str]
    label: str
    schema: Schema
    had_titles: bool
    """Whether lines around its header were passed over, as those of new files may then be."""
    untrained: dict[str, list[str]]
    """The categories of each column that were read, but are in no row that trained the run."""

    @classmethod
    def of(cls, results: dict[str, Any]) -> "Model":
        """Read what a run's results say of its data."""
        about = results["data"]
        schema = Schema(**about["schema"]) if "schema" in about else _schema_of_format_1(about)
        had_titles = any("text above the data" in note for note in about["notes"])
        untrained = about["untrained"] if "untrained" in about else _untrained(results, schema)
        return cls(about["features"], about["label"], schema, had_titles, untrained)


def read_like(
    path: str, model: Model, options: Options, keep: Sequence[str] = ()
) -> tuple[Parsed, dict[str, np.ndarray]]:
    """Match columns by name. Also return each "row", from 1, and the cells of those to `keep`."""
    with opened([path], options) as (form, (file,), notes):
        if form != model.schema.format:
            raise ValueError(f"{path} is in {form} format, and the run's in {model.schema.format}.")
        if form == "table":
            parsed, kept = _from_table(file, model, options, keep)
        elif keep:
            raise ValueError(f"{path} is {form}, which has no column {keep[0]!r}.")
        else:
            parsed, kept = (_from_npz if form == "NPZ" else _from_libsvm)(file, model, options), {}
    numbered = parsed.aside | {"": np.arange(len(parsed.labels), dtype=float)}
    parsed = parsed._replace(features=list(model.features), schema=model.schema, aside=numbered)
    parsed = complete_rows(parsed, [path], options, labelled=False)
    rows = parsed.aside.pop("").astype(int)
    copied = {"row": rows + 1} | {name: cells[rows] for name, cells in kept.items()}
    for note in (note for note in parsed.notes if isinstance(note, Guess)):
        warn(f"{path}: {note}")
    return parsed._replace(notes=notes + parsed.notes), copied


def _from_table(
    file: File, model: Model, options: Options, keep: Sequence[str]
) -> tuple[Parsed, dict[str, np.ndarray]]:
    options.refuse("CSV and TSV", "zero_based")
    schema, notes, owners = model.schema, list[str](), model.schema.columns(model.features)
    if len(set(model.features)) < len(model.features):
        raise ValueError("Some columns of the run share a name, so new ones cannot be matched.")
    names, aside = list(dict.fromkeys(owners)), as_list(options.aside)
    numbered = all(map(str.isdecimal, [*names, model.label]))
    if options.header is None and not numbered:
        options = dataclasses.replace(options, header=True)
    are_words = all(name in schema.categories for name in names)
    known = names if options.header and (are_words or not model.had_titles) else []
    table = Table([find_layout(file, options, notes, known, narrow=len(names) == 1)])
    table.semicolons |= schema.decimal == ","  # Either makes 1.234 doubtful.
    if numbered and table.headings is None and len(table.names) != schema.width:
        table.names = [str(j) for j in range(1, schema.width + 1) if str(j) != model.label]
        if len(table.names) != (width := len(table.layouts[0].places)):
            raise ValueError(
                f"{file.name} has {width} columns and no header, but the run's data had "
                f"{schema.width}, of which the label may be left out."
            )
    places, copied = _places(table, [*names, *aside], model.label), _places(table, keep)
    texts = [places[name] for name in names if name in schema.categories]
    cells = table.scan(sorted({places[name] for name in [*names, *aside]}), texts, notes)
    columns = {name: cells.columns[places[name]]._replace(name=name) for name in [*names, *aside]}
    numeric = [name for name in columns if name not in schema.categories]
    faults = {name: _columns.fault(columns[name], cells.decimal, False) for name in numeric}
    _columns.refuse(faults, options, "use the columns that the run was given")
    levels = {name: _levels(columns[name], model) for name in names if name not in numeric}
    if unseen := [found for _, found in levels.values() if found]:
        raise ValueError(f"{' '.join(unseen[:8])} Mend those rows, or fit again with such rows.")
    featured: dict[str, list[str]] = {name: [] for name in levels}
    for feature, name in zip(model.features, owners, strict=True):
        featured.get(name, []).append(feature[len(name) + 1 :])
    parts = [(columns[n], levels[n][0] if n in levels else None, featured.get(n)) for n in names]
    X, labels = _columns.encode(file.name, parts, options)[0], np.full(len(cells.lines), np.nan)
    table.options = dataclasses.replace(options, decimal=cells.decimal)
    if (j := places.get(model.label)) is not None:
        labels = as_labels(table, table.scan([j], [], []), j)
    kept = [table.scan([j], [j], []).columns[j] for j in copied.values()]
    others, place = {name: columns[name].values for name in aside}, columns[names[0]].place
    parsed = Parsed(X, [], labels, model.label, cells.files, place, notes, schema, others)
    return parsed, {column.name: np.array(column.words, object)[column.codes] for column in kept}


def _places(table: Table, needed: Sequence[str], *optional: str) -> dict[str, int]:
    """Find each column by its name as written, or else in any letter case."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    wanted = {*needed, *optional}
    for j, name in enumerate(table.names):
        exact.setdefault(name, []).append(j)
        if name not in wanted:
            loose.setdefault(_cells.key(name), []).append(j)
    found = {name: exact.get(name) or loose.get(_cells.key(name)) for name in [*needed, *optional]}
    path = table.layouts[0].file.name
    if missing := [name for name in needed if not found[name]]:
        raise ValueError(
            f"{path} has no column {listing(missing, 20)}. Its columns are {listing(table.names)}."
        )
    claims = Counter(places[0] for places in found.values() if places)
    if shared := [name for name, places in found.items() if places and claims[places[0]] > 1]:
        raise ValueError(f"{path} has one column for {listing(shared)}. Spell them as the run did.")
    if repeated := [name for name, places in found.items() if places and len(places) > 1]:
        raise ValueError(f"{path} has several columns called {listing(repeated)}.")
    return {name: places[0] for name, places in found.items() if places}


def _levels(column: _columns.Column, model: Model) -> tuple[np.ndarray, str | None]:
    """Spell each cell as the run did, or as None if it is missing. Also describe unseen ones."""
    levels: Any = model.schema.categories[column.name]
    named = [level for level in levels if level is not None]
    known = [level for level in levels if level not in model.untrained.get(column.name, ())]
    if column.name in model.schema.verbatim:
        found: dict[str, Any] = {word: _cells.clean(word) for word in column.words}
    else:
        found = _spelling.match(column.counts(), named)
    spellings = {word: level for word, level in found.items() if level in named and level in known}
    new = [word for word in found if word not in spellings]
    others = {_cells.key(word) for word in new}
    if None in known and len(others) == 1 and others.isdisjoint(map(_cells.key, named)):
        warn(
            f"The run, stored in format 1, names only the value {named[0]!r} of column "
            f"{column.name!r}. {new[0]!r} is taken to be its other value."
        )
        return column.spelt(spellings | dict.fromkeys(new, new[0])), None
    if not new:
        return column.spelt(spellings), None
    row = np.argmax(column.codes == column.words.index(new[0]))
    seen = listing([level for level in known if level is not None])
    unnamed = ", and one other whose name a run stored in format 1 lacks" * (None in known)
    return (
        column.codes,
        f"{column.where(row)}: the run never saw {listing(new)}, only {seen}{unnamed}.",
    )


def _from_libsvm(file: File, model: Model, options: Options) -> Parsed:
    """Indices that the run has no coefficient for are left out, as new words in a text are."""
    as_written = dataclasses.replace(options, zero_based=True, sparse=True)
    parsed, theirs = _libsvm.parse([file], as_written, False), model.schema.base
    X, base = parsed.X, theirs if options.zero_based is None else int(not options.zero_based)
    if base == 1 and 0 in X.indices:
        raise ValueError(
            f"{file.name} has an index 0, but indices were to count from 1. If its features count "
            f"from 0, pass {options.spell('zero_based', True)}."
        )
    indices = np.array(model.features, int) - theirs + base
    new = np.setdiff1d(X.indices, indices).tolist()
    X.resize(X.shape[0], max(X.shape[1], indices.max() + 1))
    notes = [f"Left out {len(new):,} features that the run has not: {listing(new)}."] * bool(new)
    return parsed._replace(X=X[:, indices], notes=notes)


def _from_npz(file: File, model: Model, options: Options) -> Parsed:
    parsed = _npz.parse([file], dataclasses.replace(options, target=model.label), False)
    if (width := parsed.X.shape[1]) != model.schema.width:
        raise ValueError(
            f"{file.name} has {width} columns, but the run's had {model.schema.width}."
        )
    return parsed._replace(X=parsed.X[:, np.array(model.features, int) - 1])


def _untrained(results: dict[str, Any], schema: Schema) -> dict[str, list[str]]:
    """Recover the categories without training rows, which formats 1 and 2 do not list.

    Their features were constant, so they have the scale 1 and no coefficient.
    """
    moments = results.get("standardized", {"mean": 0, "scale": 1})  # Not in format 1's certify.
    features = results["data"]["features"]
    sizes = np.abs(results["coefficients"]).reshape(len(features), -1).max(1)
    is_constant = (moments["scale"] == 1) & (sizes < 1e-12)
    return schema.absent(features, np.where(is_constant, moments["mean"], np.nan))


def _schema_of_format_1(about: dict[str, Any]) -> Schema:
    """Recover what the names of the features and the notes tell."""
    features, notes = about["features"], about["notes"]
    listed = next((note[len(_ONE_HOT) : -2] for note in notes if note.startswith(_ONE_HOT)), "")
    texts: list[Any] = []
    with contextlib.suppress(SyntaxError, ValueError):
        texts = ast.literal_eval(f"[{listed}]")
    categories: dict[str, list[Any]] = {}
    for feature in (feature for feature in features if "=" in feature):
        unlisted = feature.partition("=")[0] if ... in texts else None
        if name := next((n for n in texts if feature.startswith(f"{n}=")), unlisted):
            categories.setdefault(name, []).append(feature[len(name) + 1 :])
    categories = {name: [None] * (len(found) == 1) + found for name, found in categories.items()}
    names = [*Schema("", 0, categories, []).columns(features), about["label"]]
    width = max((int(name) for name in names if name.isdecimal()), default=0)
    said = " ".join(notes)
    form = "NPZ" if ".npz" in about["source"].lower() else "table"
    form = "LIBSVM" if "LIBSVM format" in said else form
    decimal = "," if "decimal comma" in said else "."
    return Schema(form, width, categories, [], decimal, int("counted from 0" not in said))
