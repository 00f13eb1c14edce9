"""Reading what has an entry for each row: targets, weights and offsets."""

from typing import Any

import numpy as np

from jaxerm._core.arrays import check_rounding, to_exact_array
from jaxerm._core.checks import cast, check_shape
from jaxerm._core.module import Requirement
from jaxerm._core.weights import cast_weights
from jaxerm._runtime.formula import eagerly


def rows_last(y: Any, rows: tuple[int, ...], matrix: bool) -> tuple[Any, int | None]:
    """Return y with the rows last, and its number of columns if it is a `matrix` of two or more.

    `rows` is the shape that a single target for each row has.
    """
    columns = y.shape[-1] if matrix and y.shape[:-1] == rows and y.shape[-1] > 1 else None
    check_shape(y, "y", (*rows, columns) if columns else rows)
    return transposed(y) if columns else y, columns


def rounded_targets(y: Any, dtype: Any) -> Any:
    """Cast targets whose rows are last."""
    check_rounding("y", y, rounded := cast(y, dtype), -1, None)
    return rounded


def read_weights(weights: Any, rows: tuple[int, ...], dtype: Any) -> Any:
    """Accept one weight for each row, with or without the batch axes."""
    if weights is None:
        return None
    weights = to_exact_array(weights, "weights")
    check_shape(weights, "weights", rows[-max(weights.ndim, 1) :])
    return cast_weights(weights, dtype)


def read_offset(offset: Any, rows: tuple[int, ...], dtype: Any, outputs: int | None) -> Any:
    """Return an offset with the rows last, after the outputs, and any batch axes first.

    It may be a scalar, or have an entry for each row, or for each score.
    """
    if offset is None:
        return None
    exact = to_exact_array(offset, "offset")
    own = (rows[-1], outputs) if outputs else rows[-1:]
    allowed = dict.fromkeys([rows[-1:], own, (*rows[:-1], *own)])
    if exact.shape and exact.shape not in allowed:
        raise ValueError(
            f"offset must be a scalar or have shape {' or '.join(map(str, allowed))}, but has "
            f"shape {exact.shape}."
        )
    offset = cast(exact, dtype)
    if offset.ndim < len(own):
        return eagerly(lambda a: a.__array_namespace__().broadcast_to(a, own[::-1]), offset)
    return transposed(offset) if outputs else offset


def transposed(values: Any) -> Any:
    """Swap the last two axes."""
    return eagerly(lambda a: a.swapaxes(-1, -2), values)


def as_given(requirement: Requirement, swapped: bool) -> Requirement:
    """Make a failure name its entry as the user would index it: by row, then output."""
    value: Any = requirement.value
    holds: Any = requirement.holds
    if not swapped or np.shape(holds) != value.shape:
        return requirement
    return requirement._replace(value=transposed(value), holds=transposed(holds))
