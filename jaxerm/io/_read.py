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
from jaxerm.io import _labels, _libsvm, _npz
from jaxerm.io._open import File, as_text, unpack
from jaxerm.io._options import Guess, Options, Parsed, Schema, listing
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
    """Read a LIBSVM, CSV, TSV or NPZ file as `(X, y)`, with the options of `read`.

    Several files are read together, and give `(X, y, X_test, y_test, ...)`. There is one warning if
    a guess left out lines or columns; `read` returns such notes instead.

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
            sparse: True for a SciPy CSR array, which is never dense on the way if the file is
                LIBSVM or a table; None to get one only if it is large and mostly zeros.
            limit: The most bytes that X may take; by default JAXERM_DENSE_LIMIT, or 2 GiB.
    """
    return read_together([path], **options)[0]


def read_together(paths: Sequence[PathLike], **options: Any) -> list[Dataset]:
    """Read training and test files with one index base, width, set of categories and label coding.

    The options are those of `read`.
    """
    known = {field.name for field in dataclasses.fields(Options)} - {"command"}
    if unknown := sorted(set(options) - known):
        raise TypeError(f"Unknown option {unknown[0]!r}; help(jaxerm.io.read) lists the options.")
    if isinstance(paths, str | os.PathLike) or not paths:
        raise ValueError("paths must be a list of one or more files.")
    return read_files([os.fspath(path) for path in paths], Options(**options))


def read_files(sources: list[str], options: Options) -> list[Dataset]:
    with opened(sources, options) as (form, files, notes):
        parsed = complete_rows(parser_of(form).parse(files, options), sources, options)
    y, classes = _labels.encode(parsed, options)
    if y.dtype.kind == "f":
        y = y.astype(parsed.X.dtype)
    if is_sparse(parsed.X):
        parsed.X.eliminate_zeros()
    ends = np.searchsorted(parsed.files, np.arange(len(sources) + 1))
    names = tuple(parsed.features), parsed.label, classes
    about, datasets = ((*notes, *parsed.notes), parsed.schema), []
    for rows, source in zip(map(slice, ends, ends[1:]), sources, strict=True):
        aside = {name: column[rows] for name, column in parsed.aside.items()}
        datasets.append(Dataset(parsed.X[rows], y[rows], *names, source, *about, aside))
    return datasets


@contextlib.contextmanager
def opened(paths: list[str], options: Options) -> Iterator[tuple[str, list[File], list[str]]]:
    """Unpack files for as long as they are read. Give their format, the files, and notes."""
    options.check()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        files = [unpack(path, Path(folder, str(k)), options) for k, path in enumerate(paths)]
        if all(archives := [_npz.recognises(file) for file in files]):
            yield "NPZ", files, []
            return
        if any(archives):
            raise ValueError(f"Files read together must have one format, unlike {listing(paths)}.")
        files = [as_text(file, options) for file in files]
        see = options.spell("encoding")
        notes = [
            f"{file.name} is not UTF-8, so it was read as Windows-1252 (see {see})."
            for file in files
            if file.encoding == "cp1252" and not options.encoding
        ]
        yield "LIBSVM" if any(map(_libsvm.recognises, files)) else "table", files, notes


def parser_of(form: str) -> Any:
    """Import a format's module only now, since tables need pandas."""
    return importlib.import_module(f"jaxerm.io._{form.lower()}")


def complete_rows(
    parsed: Parsed, paths: list[str], options: Options, labelled: bool = True
) -> Parsed:
    """Refuse infinite values, and refuse or leave out the rows with missing ones."""
    if not parsed.features:
        raise ValueError(f"{paths[0]} has no feature columns beside its label {parsed.label!r}.")
    labels, aside = (
        _labels.tidy(parsed.labels, parsed.label in parsed.schema.verbatim),
        {k: _labels.tidy(v, k in parsed.schema.verbatim) for k, v in parsed.aside.items()},
    )
    others = aside | ({parsed.label: labels} if labelled else {})
    numbers = [
        np.where(np.equal(v, np.array(None)), np.nan, 0) if v.dtype == object else v
        for v in others.values()
    ]
    names, spell = [*parsed.schema.columns(parsed.features), *others], options.spell

    def find(test: Any) -> tuple[np.ndarray, str, str]:
        """Mark the rows with such a cell. Give the place of the first, and advice on its column."""
        rows, columns = _cells_where(test, parsed.X)
        beside = test(np.reshape(numbers, (-1, len(labels))))
        marked = beside.any(0) | (np.bincount(rows, minlength=len(labels)) > 0)
        row = int(marked.argmax())
        found = [*columns[rows == row], *(len(parsed.features) + np.flatnonzero(beside[:, row]))]
        name = names[j := min(found, default=0)]
        advice = ""
        if labelled and j < len(parsed.features):
            advice = f", or leave the column out with {spell('drop', name)}"
            if name in parsed.schema.categories:
                advice += f", or make the gap a category with {spell('categorical', name)}"
        return marked, f"{parsed.place(row)}, column {name!r}", advice

    infinite, first, advice = find(np.isinf)
    if infinite.any():
        raise ValueError(f"{first}: the value is infinite. Mend it{advice}.")
    incomplete, first, advice = find(np.isnan)
    count = f"{incomplete.sum():,} of {len(labels):,} rows"
    if incomplete.any() and (options.missing == "error" or incomplete.all()):
        raise ValueError(
            f"{first}: the value is missing, and {count} lack one. Fill them in, or leave those "
            f"rows out with {spell('missing', 'drop')}{advice}."
        )
    kept = np.flatnonzero(~incomplete)
    for index in set(range(len(paths))) - set(parsed.files[kept].tolist()):
        raise ValueError(f"{paths[index]} has no complete row of data.")
    if not incomplete.any():
        return parsed._replace(labels=labels, aside=aside)
    return parsed._replace(
        X=parsed.X[kept],
        labels=labels[kept],
        aside={name: column[kept] for name, column in aside.items()},
        files=parsed.files[kept],
        place=lambda row: parsed.place(int(kept[row])),
        notes=[*parsed.notes, f"Left out {count}, for missing values."],
    )


def _cells_where(test: Any, X: Any) -> tuple[np.ndarray, ...]:
    """Return the rows and the columns of the entries that pass a test, which zeros do not."""
    if not is_sparse(X):
        return np.nonzero(test(X))
    entries = X.tocoo()
    return tuple(places[test(entries.data)] for places in entries.coords)
