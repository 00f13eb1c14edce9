"""NumPy archives, read without pickles."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxerm._core.arrays import check_dense_size, to_scipy
from jaxerm._core.names import listed
from jaxerm.io._columns import interpreted
from jaxerm.io._open import File, damage_named
from jaxerm.io._options import TEXT_OPTIONS, Options, Parsed, Schema

_FEATURES = ("x", "data", "features")
_LABELS = ("y", "target", "labels", "label")


def parse(files: Sequence[File], options: Options, notes: list[str]) -> Parsed:
    """Read a matrix and its labels from each archive."""
    options.refuse("NPZ", "categorical", "row_names", "zero_based", "sheet", "aside", *TEXT_OPTIONS)
    matrices, labels, names = zip(*(_read_pair(file, options) for file in files), strict=True)
    if len(widths := {X.shape[1] for X in matrices}) > 1:
        raise ValueError(f"The files have different numbers of columns: {listed(sorted(widths))}.")
    indices = np.repeat(np.arange(len(files)), [len(X) for X in matrices])

    def place(row: int) -> str:
        return f"{files[indices[row]].name}, row {row - indices.searchsorted(indices[row]) + 1}"

    features = [str(j + 1) for j in range(matrices[0].shape[1])]
    kept = np.delete(np.arange(len(features)), options.find("drop", features))
    X, y = np.concatenate(matrices).take(kept, 1), interpreted(np.concatenate(labels))
    X, schema = to_scipy(X, "X") if options.sparse else X, Schema("NPZ", len(features), {}, [])
    return Parsed(X, [features[j] for j in kept], y, names[0], indices, place, schema, {})


def _read_pair(file: File, options: Options) -> tuple[np.ndarray, np.ndarray, str]:
    with damage_named(file.name, "NPZ"), np.load(file.path) as archive:
        members = [name for name in archive.zip.namelist() if name.endswith(".npy")]
        headers = {name.removesuffix(".npy"): _header(archive.zip, name) for name in members}
    shapes = {name: shape for name, (shape, _, _) in headers.items() if 0 not in shape}
    held = f"{file.name} holds " + ", ".join(f"{n} {header[0]}" for n, header in headers.items())
    columns = [name for name, shape in shapes.items() if shape and shape[1:] in ((), (1,))]
    label = _choose([name for name in columns if options.target in (None, name)], _LABELS)
    if label is None and options.run is None:
        raise ValueError(f"{held}. Name the array of labels with {options.spell('target')}.")
    matrices = [n for n, shape in shapes.items() if n != label and len(shape) == 2]
    fitting = [n for n in matrices if label is None or shapes[n][0] == shapes[label][0]]
    if (matrix := _choose(fitting, _FEATURES)) is None:
        raise ValueError(
            f"{held}, but needs one matrix with a row for each entry of {label}. Write it with "
            "numpy.savez(path, X=X, y=y)."
        )
    check_dense_size(f"{matrix} in {file.name}", shapes[matrix], 8, options.limit)
    for name, kinds in {matrix: "biuf", label: "biufUS"}.items():
        if name and (dtype := headers[name][2]).kind not in kinds:
            raise ValueError(
                f"{file.name}: {name} has dtype {dtype}. Pickles are never loaded, so save it as "
                "real numbers, or labels as strings."
            )
    with damage_named(file.name, "NPZ"), np.load(file.path) as archive:
        X = archive[matrix]
        y = archive[label].ravel() if label else np.full(len(X), np.nan)
    y = np.char.decode(y, "utf-8", "backslashreplace") if y.dtype.kind == "S" else y
    return _widened(X), y.astype(object) if y.dtype.kind == "U" else _widened(y), label or ""


def _widened(array: np.ndarray) -> np.ndarray:
    is_short = array.dtype.kind == "f" and array.itemsize <= 4
    return array.astype(np.float32 if is_short else np.float64, copy=False)


def _choose(names: list[str], usual: Sequence[str]) -> str | None:
    """Pick the one array with a usual name, or the only one there is."""
    names = [name for name in names if name.casefold() in usual] or names
    return names[0] if len(names) == 1 else None


def _header(archive: Any, name: str) -> tuple[Any, ...]:
    """Read a shape, an order and a dtype alone, so that too large an array is never unpacked."""
    with archive.open(name) as member:
        if np.lib.format.read_magic(member) == (1, 0):
            return np.lib.format.read_array_header_1_0(member)
        return np.lib.format.read_array_header_2_0(member)
