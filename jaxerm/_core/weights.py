"""Row weights, which count only by their ratios."""

from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxerm._core.checks import cast, namespace

_LEAST, _GREATEST = 2.0**-40, 2.0**80
"""A largest weight between these leaves float32 room for the small ones, and for their sum."""


def cast_weights(weights: Any, dtype: DTypeLike) -> Any:
    """Cast vectors of weights, first dividing any that is tiny or huge by its largest entry."""
    xp = namespace(weights)
    weights = xp.asarray(weights)
    if not xp.issubdtype(weights.dtype, xp.floating) or weights.dtype.itemsize < 4:
        return cast(weights, dtype)
    largest = weights.max(-1, keepdims=True)
    tiny, huge = largest < _LEAST, (largest > _GREATEST) & (largest < np.inf)
    if xp is np and not np.any(tiny | huge):
        return cast(weights, dtype)
    with np.errstate(all="ignore"):
        moved = xp.where(tiny, _lifted(xp.where(tiny, weights, 0)), weights * _LEAST)
    unit = xp.where(tiny | huge, moved.max(-1, keepdims=True), 0)
    unit = unit if xp is np else jax.lax.stop_gradient(unit)
    return cast(xp.where(unit > 0, moved / xp.where(unit > 0, unit, 1), weights), dtype)


def _lifted(values: Any) -> Any:
    """Multiply by 1/ε, which makes subnormal numbers normal.

    XLA takes those for zero in arithmetic, so they are read from their bits.
    """
    xp, kind = namespace(values), np.finfo(values.dtype)
    bits = values.view(f"int{kind.bits}")
    units = bits & (2 ** (kind.bits - 1) - 1)
    subnormal = xp.where(bits < 0, -units, units).astype(values.dtype) * kind.tiny
    return xp.where((units > 0) & (units < 2**kind.nmant), subnormal, values / kind.eps)
