"""Reading a data set, whatever its format."""

import contextlib
import dataclasses
import importlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxerm._core.arrays import is_sparse
from jaxerm._core.caller import warn
from jaxerm._core.checks import nonfinite_entries
from jaxerm._core.names import listed
from jaxerm.io import _labels, _libsvm
from jaxerm.io._open import open_file
from jaxerm.io._options import Guess, Options, Parsed, Schema
from jaxerm.io._write import PathLike


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A file as it was read. It prints as an account of that.

    Attributes:
        X: The features, of shape (n, d): a NumPy array or, if sparse, a SciPy CSR array.
        y: -1/+1 for two classes, indices into `classes` for "multiclass", or else the targets.
        features: A name for each column of X; a one-hot column is called "column=value".
        label: The name of the label's column.
        classes: The names of the classes in the order of their codes, or None for regression.
        source: The file's path.
        notes: Each decision that the reader took, in words.
        schema: The format and the categories, from which `jaxerm predict` reads new rows alike.
        aside: The columns that were set aside, by name, as numbers or as text.
    """

    X: Any
    y: np.ndarray
    features: tuple[str, ...]
    label: str
    classes: tuple[str, ...] | None
    source: str
    notes: tuple[str, ...] = ()
    schema: Schema | None = None
    aside: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        if self.classes is None:
            labels = f"numbers from {self.y.min():.6g} to {self.y.max():.6g}"
        else:
            codes = range(len(self.classes)) if self.y.dtype.kind == "i" else (-1, 1)
            sign = "" if self.y.dtype.kind == "i" else "+"
            labels = "classes " + ", ".join(
                f"{name!r} as {code:{sign}d} ({(self.y == code).sum():,} rows)"
                for name, code in zip(self.classes, codes, strict=True)
            )
        size = f"{len(self.y):,} rows, {self.X.shape[1]:,} feature columns"
        size += f", sparse with {self.X.nnz:,} nonzeros" if is_sparse(self.X) else ""
        lines = [f"Read {self.source}: {size}.", f"Label {self.label!r}: {labels}.", *self.notes]
        return "\n  ".join(lines)


def load(path: PathLike, *more: PathLike, **options: Any) -> tuple[Any, ...]:
    """Read a CSV, Parquet, Excel, ARFF, LIBSVM or NPZ file as `(X, y)`, with `read`'s options.

    Several files are read together, and give `(X, y, X_test, y_test, ...)`. There is one warning if
    a guess may be wrong, as when it left out lines or columns; `read` returns such notes instead.

    >>> path = getfixture("tmp_path") / "data.csv"
    >>> _ = path.write_text("dose;group;cured\\n0,5;a;no\\n1,5;b;yes\\n")
    >>> je.io.load(path)
    (array([[0.5, 0. ], [1.5, 1. ]]), array([-1.,  1.]))
    """
    datasets = read_together([path, *more], **options)
    if options.get("aside"):
        raise ValueError("load returns X and y alone. Use read for columns that are set aside.")
    if guesses := [note for note in datasets[0].notes if isinstance(note, Guess)]:
        remedy = "An option that leaves no guess ends this warning."
        warn(" ".join([f"{datasets[0].source}:", *guesses, remedy]))
    return tuple(array for data in datasets for array in (data.X, data.y))


def read(path: PathLike, **options: Any) -> Dataset:
    """Read a data file with its names, and an account of how it was read.

    The format and gzip, bzip2, xz or zstd compression are told from the content. What is ambiguous
    or broken raises `ValueError`, naming the line, the column and the option that settles it.
    A column is given by its name, by a Python index, or by its number from 1 as text.

    Args:
        path: The file.
        **options:
            target: The label's column, by default the last; in NPZ, the label's array.
            positive: The class or classes coded as +1; by default the later of two in order.
            drop: Columns to leave out.
            aside: Columns to return apart from X, such as an exposure or the groups of the rows.
            task: "classification", "multiclass" or "regression"; by default told from the labels.
            categorical: Columns to one-hot encode just as they are written.
            missing: "error", or "drop" to leave out the rows that lack a value.
            header, row_names, delimiter, decimal, encoding, zero_based: Detected unless given.
            skip: The number of lines to pass over at the top.
            sheet: The sheet of a workbook, needed if several have cells.
            sparse: True for a SciPy CSR array, which is never dense on the way if the file is
                LIBSVM or a table; None to get one only if it is large and mostly zeros.
            limit: The most bytes that X may take; by default JAXERM_DENSE_LIMIT, or 2 GiB.
    """
    return read_together([path], **options)[0]


def read_together(paths: Sequence[PathLike], **options: Any) -> list[Dataset]:
    """Read training and test files with one index base, width, set of categories and label coding.

    The options are those of `read`.
    """
    known = {field.name for field in dataclasses.fields(Options)} - {"command", "run"}
    if unknown := sorted(set(options) - known):
        raise TypeError(f"Unknown option {unknown[0]!r}; help(jaxerm.io.read) lists the options.")
    if isinstance(paths, str | os.PathLike) or not paths:
        raise ValueError("paths must be a list of one or more files.")
    return read_files([os.fspath(path) for path in paths], Options(**options))


def read_files(sources: list[str], options: Options) -> list[Dataset]:
    notes: list[str] = []
    with opened(sources, options, notes) as (form, files):
        module = importlib.import_module(f"jaxerm.io._{form.lower()}")  # Some import pandas.
        parsed = module.parse(files, options, notes)
    if not parsed.features:
        raise ValueError(f"{sources[0]} has no feature columns beside its label {parsed.label!r}.")
    parsed = complete_rows(parsed, sources, options, notes)
    y, classes = _labels.encode(parsed, options)
    ends = np.searchsorted(parsed.files, np.arange(len(sources) + 1))
    schema = parsed.schema._replace(encoding=options.encoding, delimiter=options.delimiter)
    names, datasets = (tuple(parsed.features), parsed.label, classes), []
    for rows, source in zip(map(slice, ends, ends[1:]), sources, strict=True):
        aside = {name: np.array(column[rows]) for name, column in parsed.aside.items()}
        datasets.append(Dataset(parsed.X[rows], y[rows], *names, source, (*notes,), schema, aside))
    return datasets


@contextlib.contextmanager
def opened(paths: list[str], options: Options, notes: list[str]) -> Iterator[tuple[str, Any]]:
    """Unpack files for as long as they are read. Give their `Schema.format`, and the files."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        files = [open_file(p, Path(folder, str(k)), options, notes) for k, p in enumerate(paths)]
        forms = {file.form for file in files}
        is_libsvm = any(file.form == "text" and _libsvm.recognises(file) for file in files)
        if len(forms) > 1 and (is_libsvm or "NPZ" in forms):
            raise ValueError(f"Files read together must have one format, unlike {listed(paths)}.")
        yield "LIBSVM" if is_libsvm else "NPZ" if "NPZ" in forms else "table", files


def complete_rows(parsed: Parsed, paths: list[str], options: Options, notes: list[str]) -> Parsed:
    """Refuse infinite values, and refuse or leave out the rows with missing ones."""
    others = parsed.aside | ({} if options.run else {parsed.label: parsed.labels})
    names, size = [*parsed.schema.columns(parsed.features), *others], len(parsed.files)
    found = [nonfinite_entries(parsed.X)]
    for j, column in enumerate(others.values(), len(parsed.features)):
        values = column if column.dtype.kind == "f" else np.where(column.isna(), np.nan, 0)
        rows, columns, values = nonfinite_entries(values[:, None])
        found.append((rows, columns + j, values))
    rows, columns, values = map(np.concatenate, zip(*found, strict=True))
    if not len(rows):
        return parsed
    first, spell = np.lexsort([columns, rows, np.isnan(values)])[0], options.spell
    name, kept = names[columns[first]], np.flatnonzero(np.bincount(rows, minlength=size) == 0)
    cell, advice = f"{parsed.place(rows[first])}, column {name!r}: the value is", ""
    if not options.run and columns[first] < len(parsed.features):
        advice = f", or leave the column out with {spell('drop', name)}"
        if name in parsed.schema.categories:
            advice += f", or make the gap a category with {spell('categorical', name)}"
    if np.isinf(values[first]):
        raise ValueError(f"{cell} infinite. Mend it{advice}.")
    count, place = f"{size - len(kept):,} of {size:,} rows", parsed.place
    if options.missing == "error" or not len(kept):
        raise ValueError(
            f"{cell} missing, and {count} lack one. Fill them in, or leave those rows out with "
            f"{spell('missing', 'drop')}{advice}."
        )
    for index in np.setdiff1d(np.arange(len(paths)), parsed.files[kept]):
        raise ValueError(f"{paths[index]} has no complete row of data.")
    notes.append(f"Left out {count}, for missing values.")
    return parsed._replace(
        X=parsed.X[kept],
        labels=parsed.labels[kept],
        aside={name: column[kept] for name, column in parsed.aside.items()},
        files=parsed.files[kept],
        place=lambda row: place(kept[row]),
    )
