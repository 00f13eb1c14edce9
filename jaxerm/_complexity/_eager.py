"""An eager estimate for a linear class on a CPU, which compiles only its draws.

The draws and the formulas are those of `_average.py`. Hadamard signs take one native pass over X,
and the work on the products Xᵀσ runs in NumPy.
"""

import functools
import os
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxerm import _native
from jaxerm._complexity._average import as_complexity, block_moments, mean_and_stderr
from jaxerm._complexity._plan import SIGNS, Plan
from jaxerm._complexity._results import Complexity
from jaxerm._core.checks import is_traced
from jaxerm._core.namespace import using_numpy
from jaxerm._runtime.compilation import Program
from jaxerm._runtime.devices import placed_like
from jaxerm._runtime.formula import numpy_serves
from jaxerm.classes import FunctionClass, Linear
from jaxerm.classes._linear import linear_extent
from jaxerm.classes._signs import Hadamard
from jaxerm.regularizers import L1Ball, L2Ball, LpBall


def estimate_eagerly(
    key: Array, function_class: FunctionClass, X: Any, plan: Plan
) -> Complexity | None:
    """Return None if the call needs the compiled estimator, as it does when some rows are heavy."""
    if type(function_class) is not Linear or os.environ.get("JAXERM_ENGINE") == "xla":
        return None
    is_plain = type(function_class.ball) in (L1Ball, L2Ball, LpBall)
    if not (is_plain and numpy_serves((function_class, X)) and not is_traced(key)):
        return None
    if (kernels := _native.kernels()) is None:
        return None
    linear, rows = function_class.map_numbers(np.asarray), np.asarray(X)
    each, squares = [], None
    sums: Any
    codes: Any = None if plan.heavy is None else np.asarray(_codes(len(X), key))
    for first in range(0, plan.draws, plan.block):
        if plan.heavy is None:
            sums = np.asarray(_products(plan, key, np.uint32(first), X))
        else:
            block = first, plan.block, plan.cores
            sums, squares, longest = _native.hadamard(kernels, rows, codes, *block)
            if not plan.heavy * longest < squares.sum() < np.finfo(X.dtype).max:
                return None
        if not np.isfinite(sums).all():
            return None
        with using_numpy():
            suprema = (linear.support(sums) / len(X)).astype(X.dtype)[:, None]
            each.append(block_moments(suprema, first + np.arange(plan.block) < plan.draws))
    with using_numpy():
        _, value, stderr = mean_and_stderr(jax.tree.map(lambda *a: np.stack(a), *each), plan, 0)
        squares = np.einsum("ij,ij->j", rows, rows, dtype=float) if squares is None else squares
        # Squares that underflow are made up for.
        lengths = np.sqrt(squares + 4 * len(X) * float(np.finfo(X.dtype).tiny)).astype(X.dtype)
        extent = linear_extent(linear, linear.ball, rows, lengths)
        found = as_complexity(value, stderr, extent, len(X), plan, linear.symmetric)
    return placed_like(jax.tree.map(lambda leaf: np.asarray(leaf, X.dtype), found), X)


@functools.partial(Program, static=1)
def _codes(n: int, key: Array) -> Array:
    return Hadamard(key, np.uint32(0), 1, n, np.dtype("f4")).codes()  # type: ignore[arg-type]


@functools.partial(Program, static=1)
def _products(plan: Plan, key: Array, first: Array, X: Array) -> Array:
    return SIGNS[plan.signs](key, first, plan.block, len(X), X.dtype, plan.cores).times(X)
