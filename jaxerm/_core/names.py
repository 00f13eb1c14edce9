"""The names on data frames: features are matched by name, and rows must agree in any index."""

import contextlib
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxerm._core.named import Named, named
from jaxerm._core.tensors import from_tensors

Names = tuple[Any, ...]


def is_pandas(value: Any) -> bool:
    """Tell whether this is a Series or a DataFrame, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


def pandas_parts(value: Any) -> list[Any]:
    """List the pandas objects in an argument: itself, or the members of a list."""
    return list(filter(is_pandas, value if isinstance(value, list | tuple) else [value]))


def unindexed_frame(value: Any) -> Any:
    """Wrap a frame of polars, Arrow or the like in narwhals, and return None for anything else."""
    if not hasattr(type(value), "schema"):  # This spares other calls the import.
        return None
    import narwhals

    if type(value).__name__ == "RecordBatch":  # narwhals takes only Arrow's tables.
        value = sys.modules["pyarrow"].table(value)
    frame = narwhals.from_native(value, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        raise ValueError(f"A {type(value).__name__} has no values yet. Collect it first.")
    return frame if isinstance(frame, narwhals.DataFrame) else None


def labelled_parts(value: Any) -> list[Any]:
    """Do as `pandas_parts`, with the frames of other libraries and the results of maps too."""
    return [
        part
        for part in (value if isinstance(value, list | tuple) else [value])
        if is_pandas(part)
        or (isinstance(part, Named) and part.feature_names)
        or unindexed_frame(part) is not None
    ]


def names_of(value: Any) -> Names | None:
    """Return the names along the last axis of a `Fit`, a frame, a Series or a list of such."""
    first = next(iter(labelled_parts(value)), value)
    if is_pandas(first):
        return tuple(map(plain_name, first.axes[-1].tolist()))
    if (frame := unindexed_frame(first)) is not None:
        return tuple(frame.columns)
    return getattr(first, "feature_names", None)


def index_of(value: Any) -> Any:
    """Return the pandas index of the rows, which a feature map hands on, or None."""
    return value.index if is_pandas(value) else getattr(value, "row_index", None)


def plain_name(name: Any) -> Any:
    """Keep a name that equals itself and can be stored as JSON, and write any other as text."""
    if isinstance(name, tuple):
        return tuple(map(plain_name, name))
    name = name.item() if isinstance(name, np.number) else name
    kept = isinstance(name, str | int) or (isinstance(name, float) and math.isfinite(name))
    return name if kept else str(name)


def are_positions(names: Names) -> bool:
    """Tell whether these are 0, 1, 2, ..., which pandas gives to whatever has no names."""
    return names == tuple(range(len(names)))


def listed(names: Sequence[Any], most: int = 8) -> str:
    """Write the first few names."""
    return ", ".join(map(repr, names[:most])) + ", ..." * (len(names) > most)


def by_name(
    value: Any, wanted: Names | None, name: str, owner: str = "X", kind: str = "features"
) -> Any:
    """Put the last axis of the argument `name` in the order of `owner`'s features, `wanted`.

    It may be a `Fit`, a frame, a Series or a list of such. What has no names is left alone.
    """
    if wanted is None or (found := names_of(value)) is None:
        return value
    if isinstance(value, list | tuple):
        return [by_name(part, wanted, f"{name}[{k}]", owner, kind) for k, part in enumerate(value)]
    if (order := _order(found, wanted, name, owner, kind)) is None:
        return value
    if is_pandas(value):
        return value.take(order, axis=value.ndim - 1)
    if isinstance(value, Named):
        return named(value[:, order], wanted, value.row_index)
    if (frame := unindexed_frame(value)) is not None:
        return frame[:, order.tolist()].to_native()
    theta = value.theta[..., order, :] if value.outputs else value.theta[..., order]
    return value.replace(theta=theta, feature_names=wanted)


def by_output(value: Any, wanted: Names | None, name: str, owner: str) -> Any:
    """Do as `by_name` for frames with a column for each output, and leave all else alone."""
    frames = any(len(part.shape) == 2 and part.shape[1] > 1 for part in labelled_parts(value))
    return by_name(value, wanted, name, owner, "outputs") if frames else value


def numbered(labels: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct labels, sorted, and the place of each label among them."""
    with contextlib.suppress(TypeError, ValueError):
        values = np.asarray(from_tensors(labels))
        # NumPy would write a NaN among text as "nan".
        values = np.asarray(labels, object) if values.dtype.kind == "U" else values
        distinct, index = np.unique(values, return_inverse=True)
        if values.ndim == 1 and np.all(distinct == distinct):
            return distinct, index
    raise ValueError(
        f"{name} must be one vector of labels, all numbers or all text, and none may be missing."
    )


def _order(found: Names, wanted: Names, name: str, owner: str, kind: str) -> np.ndarray | None:
    """Return where each wanted name is found, or None to go by position."""
    if found == wanted:
        return None
    places, known = {feature: k for k, feature in enumerate(found)}, set(wanted)
    if places.keys() == known and len(found) == len(wanted) == len(known):
        return np.array([places[feature] for feature in wanted])
    if known.isdisjoint(found) and (are_positions(found) or are_positions(wanted)):
        return None
    both = f"{name} names the {kind} {listed(found)}, but {owner} has {listed(wanted)}."
    missing = [feature for feature in wanted if feature not in places]
    extra = [feature for feature in found if feature not in known]
    faults = [f" Missing: {listed(missing)}."] * bool(missing)
    faults += [f" Unknown: {listed(extra)}."] * bool(extra)
    raise ValueError(
        f"{both}{''.join(faults) or ' Some names repeat.'} Select or rename them, or pass an "
        "array to match them by position."
    )


def check_rows(X: Any, by_member: Collection[str] = (), **vectors: Any) -> None:
    """Require X and the arguments with an entry for each row to have the same pandas index.

    A frame has the rows as its index, unless it is named in `by_member`: then it has a row for each
    member of a batch, and the rows as its columns. A list has an object for each member.
    """
    arguments = {"X": X, **vectors}
    lists = {
        name: value
        for name, value in arguments.items()
        if isinstance(value, list | tuple)
        and any(index_of(part) is not None and part.ndim > (name == "X") for part in value)
    }
    for k in range(min(map(len, lists.values()), default=1)):
        indexes = {}
        for name, value in arguments.items():
            if name in lists and (index := index_of(value[k])) is not None:
                indexes[f"{name}[{k}]"] = index
            elif (index := index_of(value)) is not None:
                indexes[name] = value.axes[-1] if name in by_member and is_pandas(value) else index
        check_indexes("rows", indexes)


def check_indexes(paired: str, indexes: Mapping[str, Any]) -> None:
    """Require pandas indexes to agree. One of another length is left to the checks of shapes."""
    given = list(indexes.items())
    for name, index in given[1:]:
        owner, first = given[0]
        if len(index) != len(first) or index.equals(first):
            continue
        pairs = enumerate(zip(map(plain_name, index), map(plain_name, first), strict=True))
        for k, (found, wanted) in pairs:
            if found != wanted:
                raise ValueError(
                    f"The index of {name} differs from that of {owner}: at position {k} it has "
                    f"{found!r}, not {wanted!r}. Align the {paired} with .loc or .reindex, or pass "
                    ".to_numpy() to pair them by position."
                )


def check_categories(X: Any, name: str = "X") -> None:
    """Refuse columns of text or categories, whose digits or codes would be taken for quantities."""
    others = []
    for part in labelled_parts(X):
        if is_pandas(part) and part.ndim == 2:
            kinds = enumerate(part.dtypes)
            others += [
                part.columns[j] for j, k in kinds if k.kind in "OU" and _is_coded(part.iloc[:, j])
            ]
        elif (frame := unindexed_frame(part)) is not None:
            schema = frame.schema.items()
            others += [k for k, kind in schema if not (kind.is_numeric() or kind.is_boolean())]
    if others:
        raise ValueError(
            f"{name} has columns that are not numbers, {listed([*dict.fromkeys(others)])}. One-hot "
            "encode text and categories with je.features.encode, or cast them to floats if they "
            "are quantities."
        )


def _is_coded(column: Any) -> bool:
    if column.dtype.name == "category":
        return not set(column.cat.categories) <= {0, 1}
    kind = sys.modules["pandas"].api.types.infer_dtype(column)
    return kind == "string" or column.dtype.name.startswith("dictionary")
