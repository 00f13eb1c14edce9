"""From a frame of numbers, text and categories to a design."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from jaxerm._core.arrays import check_dense_size
from jaxerm._core.checks import nonfinite_entries
from jaxerm._core.module import static
from jaxerm._core.names import Names, is_pandas, listed, names_of, plain_name, unindexed_frame
from jaxerm.features._base import FeatureMap


class Encode(FeatureMap):
    """Numbers as they are, and a 0/1 feature for each value of the other columns. See `encode`.

    Attributes:
        feature_names: The columns that it reads.
        levels: For each column, its values in the order of their features, or None for numbers.
    """

    feature_names: Names = static()
    levels: tuple[Names | None, ...] = static()
    drop_first: bool | str = static(default=False)
    sparse: bool = static(default=False)

    @property
    def output_names(self) -> Names:
        """The name of each feature: that of its column, or "column=value"."""
        return tuple(
            feature
            for name, levels in zip(self.feature_names, self.levels, strict=True)
            for feature in (
                [name] if levels is None else [f"{name}={v}" for v in levels[self._first(levels) :]]
            )
        )

    @property
    def groups(self) -> np.ndarray:
        """The index of each feature's column, as the `groups` of a group penalty."""
        return np.repeat(np.arange(len(self.levels)), [*map(self._width, self.levels)])

    def _first(self, levels: Names) -> int:
        return int(len(levels) == 2 if self.drop_first == "if_binary" else self.drop_first)

    def _width(self, levels: Names | None) -> int:
        return 1 if levels is None else len(levels) - self._first(levels)

    def _matched(self, X: Any) -> Any:
        return X

    def _output_names(self, input_names: Names | None) -> Names:
        return self.output_names

    def _transform(self, X: Any) -> Any:
        design = self._design(X)
        for row, j, value in zip(*nonfinite_entries(design), strict=True):
            raise ValueError(
                f"Column {self.feature_names[self.groups[j]]!r} is "
                f"{'missing' if np.isnan(value) else 'infinite'} in the row at position {row}. "
                "Drop or fill in such entries."
            )
        return design

    def _design(self, frame: Any, limit: float | None = None) -> Any:
        """Encode the rows. A missing category is a NaN in its column's first feature."""
        columns = _columns(frame)
        if missing := [name for name in self.feature_names if name not in columns]:
            raise ValueError(f"X has no column {listed(missing)}. It has {listed([*columns])}.")
        own = [columns[name] for name in self.feature_names]
        dtype = np.float32 if _are_float32(own) else np.float64
        parts = map(self._entries, self.feature_names, self.levels, own)
        starts = np.cumsum([0, *map(self._width, self.levels)])
        shape = len(frame), int(starts[-1])
        if self.sparse:
            return _sparse(parts, starts, shape, dtype)
        check_dense_size("The encoded X (see sparse=True)", shape, 8, limit)
        return _dense(parts, starts, shape, dtype)

    def _entries(self, name: Any, levels: Names | None, column: Any) -> tuple[Any, np.ndarray]:
        """Return each row's place among the column's features, if it has several, and its value."""
        if levels is None:
            if not _holds_numbers(name, column):
                raise ValueError(f"Column {name!r} held numbers, but now holds {column.dtype}.")
            return None, column.to_numpy(np.float64, na_value=np.nan)
        codes, found = _factorize(column)
        known = {level: k for k, level in enumerate(levels)}
        if unseen := [value for value in found if value not in known]:
            raise ValueError(
                f"Column {name!r} has {listed(unseen)}, which the map never saw. It knows "
                f"{listed(levels)}."
            )
        places = np.array([*(known[value] - self._first(levels) for value in found), 0])[codes]
        return np.maximum(places, 0), np.where(codes < 0, np.nan, places >= 0)


def encode(
    frame: Any,
    *,
    categorical: Any = (),
    drop_first: bool | str = False,
    sparse: bool = False,
) -> Encode:
    """Learn to turn a frame of pandas, polars or Arrow into numbers, by one-hot encoding.

    A column of text or categories gets a 0/1 feature "column=value" for each value that occurs in
    `frame`. The values are sorted, unless a pandas Categorical or a polars Enum gives their order.
    Numbers and booleans stay as they are. The map finds its columns by name and ignores others. It
    raises for a column or an entry that is missing, and for a value that it never saw.

    Args:
        frame: The rows to learn from.
        categorical: The names of columns whose numbers are codes, and not quantities.
        drop_first: Leave out each column's first value, as a fit with an intercept and no penalty
            needs. With "if_binary", do so only in columns of two values.
        sparse: Return a SciPy CSR array.

    >>> import pandas as pd
    >>> frame = pd.DataFrame({"size": [2.0, 3.0, 5.0], "soil": ["sand", "clay", "sand"]})
    >>> X = je.features.encode(frame)(frame)
    >>> X.feature_names, X[0].tolist()
    (('size', 'soil=clay', 'soil=sand'), [2.0, 0.0, 1.0])
    """
    if drop_first not in (False, True, "if_binary") or sparse not in (False, True):
        raise ValueError(
            "sparse must be True or False, and drop_first one of those or 'if_binary', but they "
            f"are {sparse!r} and {drop_first!r}."
        )
    columns = _columns(frame)
    coded = [categorical] if np.isscalar(categorical) else list(categorical)
    if unknown := [name for name in coded if name not in columns]:
        raise ValueError(f"categorical names {listed(unknown)}, but X has {listed([*columns])}.")
    levels = tuple(
        _levels(name, column) if not _holds_numbers(name, column) or name in coded else None
        for name, column in columns.items()
    )
    encoding = Encode(tuple(columns), levels, drop_first, sparse)
    if not (len(frame) and encoding.output_names):
        raise ValueError(f"The frame gives no features: it has shape {frame.shape}.")
    return encoding


def _columns(frame: Any) -> dict[Any, Any]:
    """Return the columns as pandas Series, whatever the frame's library."""
    if is_pandas(frame) and frame.ndim == 2:
        columns = [
            column.astype(object).astype("category")
            if column.dtype.kind == "O" and "dictionary" in column.dtype.name
            else column
            for _, column in frame.items()
        ]
    elif (other := unindexed_frame(frame)) is not None:
        columns = [*map(_as_pandas, other.iter_columns())]
    else:
        raise ValueError(
            f"encode needs a frame of pandas, polars or Arrow, not a {type(frame).__name__}."
        )
    names = names_of(frame) or ()
    if len(set(names)) < len(names):
        repeated = [name for name in dict.fromkeys(names) if names.count(name) > 1]
        raise ValueError(f"X has several columns called {listed(repeated)}. Rename them.")
    return dict(zip(names, columns, strict=True))


def _as_pandas(series: Any) -> Any:
    """Convert a narwhals Series. Its own `to_pandas` would need pyarrow for one of polars."""
    import narwhals
    import pandas as pd

    values, kind = pd.Series(series.to_numpy()), series.dtype
    values = values.mask(series.is_null().to_numpy()) if series.null_count() else values
    if kind == narwhals.Enum:
        return values.astype(pd.CategoricalDtype(kind.categories))
    return values.astype("category") if kind == narwhals.Categorical else values


def _holds_numbers(name: Any, column: Any) -> bool:
    """Tell numbers and booleans from text and categories, and refuse anything else."""
    from pandas.api.types import infer_dtype

    kind = infer_dtype(column)
    if kind in ("floating", "integer", "boolean", "mixed-integer-float", "decimal", "empty"):
        return True
    if kind in ("string", "categorical"):
        return False
    raise ValueError(
        f"Column {name!r} holds {kind} values, which are neither all numbers nor all text. Convert "
        "it, as a date to a number of days, or leave it out."
    )


def _are_float32(columns: Collection[Any]) -> bool:
    """Tell whether some columns are float32 or narrower, and float32 holds all others exactly."""
    sizes = [
        [getattr(c.dtype, "itemsize", 8) for c in columns if c.dtype.kind in kinds]
        for kinds in ("f", "iu")
    ]
    return max(sizes[0], default=8) <= 4 and max(sizes[1], default=0) <= 2


def _factorize(column: Any) -> tuple[np.ndarray, Names]:
    """Return the values that occur, in order, and each row's index in them, or -1 if missing."""
    codes, found = column.factorize(sort=True)
    return codes, tuple(map(plain_name, found.tolist()))


def _levels(name: Any, column: Any) -> Names:
    if not (levels := _factorize(column)[1]):
        raise ValueError(f"Column {name!r} has no value in any row. Leave it out.")
    return levels


def _dense(parts: Iterator[Any], starts: np.ndarray, shape: tuple[int, int], dtype: Any) -> Any:
    X = np.zeros(shape, dtype, order="F")
    for j, end, (places, values) in zip(starts, starts[1:], parts, strict=False):
        if places is None:
            X[:, j] = values
        elif end > j:
            X.T.reshape(-1)[(j + places) * len(X) + np.arange(len(X))] = values
    return X


def _sparse(parts: Iterator[Any], starts: np.ndarray, shape: tuple[int, int], dtype: Any) -> Any:
    from scipy.sparse import csr_array

    entries = []
    for j, end, (places, values) in zip(starts, starts[1:], parts, strict=False):
        rows = np.flatnonzero(values if end > j else []).astype(np.int32)
        columns = np.full_like(rows, j) if places is None else (j + places[rows]).astype(np.int32)
        entries.append((values[rows].astype(dtype), rows, columns))
    values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    return csr_array((values, (rows, columns)), shape)
