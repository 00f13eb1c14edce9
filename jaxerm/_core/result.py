"""The base of results: they print as a short table and convert to a DataFrame."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxerm._core.module import Module

if TYPE_CHECKING:
    import pandas

SHOWN_ROWS = 16


class Result(Module):
    """A pytree of outputs that can be read as a table with one row per member."""

    def __init_subclass__(cls) -> None:
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]  # Or dataclass writes its own.
        super().__init_subclass__()

    def columns(self) -> dict[str, Any]:
        """Return the table's columns by name. They must broadcast to one shape."""
        raise NotImplementedError

    def heading(self) -> str:
        """Return the line printed above the table."""
        return type(self).__name__

    def _printed_columns(self) -> dict[str, Any]:
        return self.columns()

    def _details(self) -> str:
        """Return what is printed below the table."""
        return ""

    def to_frame(self) -> "pandas.DataFrame":
        """Return the table as a pandas DataFrame, with batch axes flattened into rows."""
        import pandas

        return pandas.DataFrame(_flatten(self.columns()))

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if all(_is_concrete(leaf) for leaf in leaves) and leaves:
            table = format_table(self._printed_columns(), SHOWN_ROWS)
            return f"{self.heading()}\n{table}{self._details()}"
        fields = (f"{f.name}={getattr(self, f.name)!r}" for f in dataclasses.fields(self))
        return f"{type(self).__name__}({', '.join(fields)})"


def _is_concrete(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return is_array and not isinstance(leaf, jax.core.Tracer) and leaf.dtype != jax.dtypes.float0


def _flatten(columns: dict[str, Any]) -> dict[str, np.ndarray]:
    arrays = np.broadcast_arrays(*map(np.asarray, columns.values()))
    return {name: array.ravel() for name, array in zip(columns, arrays, strict=True)}


def format_table(columns: dict[str, Any], most_rows: int | None = None) -> str:
    """Lay columns out as right-aligned text, leaving out the middle of a long table."""
    laid_out = []
    for name, values in _flatten(columns).items():
        shown = values.tolist()
        if most_rows is not None and len(shown) > most_rows:
            shown = [*shown[:4], "...", *shown[-4:]]
        cells = [name, *(f"{v:.4g}" if isinstance(v, float) else str(v) for v in shown)]
        width = max(map(len, cells))
        laid_out.append([cell.rjust(width) for cell in cells])
    return "\n".join("  ".join(row) for row in zip(*laid_out, strict=True))
