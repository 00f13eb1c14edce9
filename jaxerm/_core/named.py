"""Arrays that remember the column names, and any pandas index, of the frame that they came from.

Feature maps return these, so that their results index and multiply as arrays do, while a fit still
learns the names. Selecting rows, copying, casting and pickling keep them, and all else drops them.
"""

import functools
from typing import Any

import numpy as np


class Named:
    """The part that the dense and the sparse array share."""

    feature_names: tuple[Any, ...] | None = None
    row_index: Any = None

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)  # type: ignore[misc]
        rows, *others = key if isinstance(key, tuple) and key else (key,)
        are_rows = rows is not ... and all(
            other is ... or (isinstance(other, slice) and other == slice(None)) for other in others
        )
        if self.feature_names and are_rows and np.ndim(part) == 2:
            part.feature_names = self.feature_names
            if self.row_index is not None:
                part.row_index = self.row_index[np.arange(len(self.row_index))[rows]]
        return part

    def copy(self, *arguments: Any, **options: Any) -> Any:
        return self._like(super().copy(*arguments, **options))  # type: ignore[misc]

    def astype(self, *arguments: Any, **options: Any) -> Any:
        return self._like(super().astype(*arguments, **options))  # type: ignore[misc]

    def _like(self, other: Any) -> Any:
        if isinstance(other, Named):
            other.feature_names, other.row_index = self.feature_names, self.row_index
        return other


class NamedArray(Named, np.ndarray):
    """A NumPy array of shape (n, d) with `feature_names`."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return named, (np.asarray(self), self.feature_names, self.row_index)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar or not array.ndim else np.asarray(array)


@functools.cache
def _named_csr() -> type:
    """Make the sparse class only when it is needed, since SciPy's takes 0.1 s to import."""
    from scipy.sparse import csr_array

    return type("NamedCSR", (Named, csr_array), {"__module__": __name__})


def __getattr__(name: str) -> type:
    if name != "NamedCSR":  # Pickles look the class up by this name.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _named_csr()


def named(X: Any, names: tuple[Any, ...], row_index: Any) -> Any:
    """Attach names to a concrete array or to a SciPy CSR array."""
    X = _named_csr()(X) if hasattr(X, "tocsr") else np.require(X, requirements="W").view(NamedArray)
    X.feature_names, X.row_index = names, row_index
    return X
