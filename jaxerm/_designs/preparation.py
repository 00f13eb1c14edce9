"""From a user's X to a design: centred for an intercept, and reduced to its row space if wide."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.arithmetic import epsilon, matmul, norm
from jaxerm._core.namespace import numpy_version, stop_gradient, xp
from jaxerm._designs.base import Design
from jaxerm._designs.dense import Dense
from jaxerm._designs.form import Form
from jaxerm._designs.matrices import with_ones
from jaxerm._designs.outputs import Outputs
from jaxerm._designs.sparse_design import Sparse
from jaxerm._designs.sparse_matrix import Matrix, SparseMatrix
from jaxerm._designs.variables import Centered, RowSpace, Variables
from jaxerm._runtime.linalg import qr

_QR_UNITS = 8
"""An entry of a row, written in a basis of the rows, is zero if within this many ε of its length.

ε is that of the user's X, whose own rounding moves a row by about as much.
"""
_SPARE_UNITS = 2**12
"""A dimension is spare if no row has more ε of float64 in it than this.

The rounding that is left of a dependent row grows with the coefficients of its dependence.
"""
_SAMPLED_ROWS = 32
_CENTRAL_SHARES = 3 / 8, 5 / 8
_argmax = numpy_version(lambda values, axis, dtype: values.argmax(axis))(lax.argmax)


def prepare(
    X: Matrix, weights: Array, intercept: bool, form: Form, outputs: int | None = None
) -> Design:
    """Build a design. The weights sum to one, and need only resemble those of the problem."""
    build: Any = _sparse if isinstance(X, SparseMatrix) else _dense
    design = build(X, weights, intercept, form)
    whole = Outputs.of(design, outputs) if outputs else design
    return in_row_space(whole, weights) if form.row_space else whole


def _dense(X: Array, weights: Array, intercept: bool, form: Form) -> Dense:
    variables, entries, smallest = Variables(), lax.stop_gradient(X), None
    if X.dtype == jnp.float64:
        counted = (entries != 0) & (weights > 0)[..., None]
        smallest = jnp.where(counted, jnp.abs(entries), jnp.inf).min(0)
    if intercept:
        variables = Centered(centre := centre_of(entries, weights))
        X = with_ones(X - centre)
        smallest = None if smallest is None else jnp.append(smallest, 1)
    return Dense.of(X, weights, variables, form).replace(column_min=smallest)


def _sparse(X: SparseMatrix, weights: Array, intercept: bool, form: Form) -> Sparse:
    variables, places, d = Variables(), X._places, X.shape[1]
    full = _dense(X._full, weights, intercept, form) if intercept or places.size else None
    if full and isinstance(full.variables, Centered):
        variables = Centered(jnp.zeros(d, X.dtype).at[places].set(full.variables.centre))
        places = jnp.append(places, jnp.int32(d))
    return Sparse.of(X._rows, X._columns, full, places, lax.stop_gradient(weights), variables, form)


def in_row_space(design: Design, weights: Array) -> Design:
    """Write θ in a basis of the row space, which has n dimensions rather than d."""
    if design.outputs:
        return Outputs.of(in_row_space(design.for_one_output(), weights), *design.outputs)
    size, form = design.shape[1], design.form
    # Householder QR keeps the digits of small columns only if the large ones come first.
    order = jnp.argsort(-design.column_norms(weights)[: size - design.intercept])
    rows = design.take_columns(order)
    if not design.intercept:
        basis, matrix = _orthonormalize(rows, weights, form)
    else:
        # θ lies among the differences of the rows, so one dimension is spare. Taking the most
        # central row off makes that one exactly zero.
        central = rows[jnp.argmin(jnp.where(weights > 0, jnp.abs(rows).sum(1), jnp.inf))]
        basis, differences = _orthonormalize(rows - central, weights, form)
        matrix = with_ones(differences + matmul(central, basis))
    variables = RowSpace(jnp.zeros_like(basis).at[order].set(basis), design.variables)
    return Dense.of(matrix, weights, variables, design.form).replace(unreduced=design)


def _orthonormalize(rows: Array, weights: Array, form: Form) -> tuple[Array, Array]:
    """Return a basis of the rows as columns, and the rows in it, with zeros for spare dimensions.

    A row that repeats others leaves a direction in which all scores are rounding. Solvers rescale
    columns, so they would take it for a feature.
    """
    # A long row that came late would be long in every coordinate, and hide the others.
    lengths = norm(rows)
    order = jnp.argsort(jnp.where(weights > 0, -lengths, 0))
    basis, triangle = qr(rows[order].T, form.machine)
    matrix = jnp.zeros_like(triangle).at[order].set(triangle.T)
    # Each is a bound on an entry's rounding. The first is the sharper if columns differ in size.
    sizes = jnp.minimum(matmul(norm(rows, axis=0), jnp.abs(basis)), lengths[:, None])
    noise = jnp.abs(matrix) <= _QR_UNITS * form.data_eps * sizes
    if rows.dtype == jnp.float64:
        noise |= jnp.all(jnp.abs(matrix) <= _SPARE_UNITS * epsilon(rows) * sizes, 0)
    return jnp.where(noise.all(0), 0, basis), jnp.where(noise, 0, matrix)


def centred_with_ones(X: Matrix, weights: Array) -> tuple[Matrix, Array]:
    """Return [X - centre, 1] and the centre, which is zero for the columns stored sparsely."""
    if not isinstance(X, SparseMatrix):
        centre = centre_of(stop_gradient(X), weights)
        return with_ones(X - centre), centre
    own = centre_of(stop_gradient(X._full), weights)
    centre = jnp.zeros(X.shape[1], X.dtype).at[X._places].set(own)
    return with_ones(X.replace(_full=X._full - own)), centre


def centre_of(values: Array, weights: Array) -> Array:
    """Return the mean over the rows, held between two central quantiles of a few of them.

    Any point amid the data serves. A mean that outliers made would round the other rows away, and
    one that is itself rounded would leave a trace of a constant.
    """
    n, weights = len(values), stop_gradient(weights)
    stride = -(-n // _SAMPLED_ROWS)
    if weights.ndim:
        blocks = xp.pad(weights, (0, -n % stride)).reshape(-1, stride)
        chosen = _argmax(blocks, 1, np.int32) + np.arange(0, n, stride, dtype=np.int32)
        few, counts = values[chosen], xp.sign(blocks.max(1))
    else:
        few = values[::stride]
        counts = xp.ones(len(few), values.dtype)
    counts = counts.reshape(-1, *[1] * (values.ndim - 1))
    ranks = xp.sum(counts[:, None] * (few[:, None] <= few), 0)
    low, high = (xp.where(ranks >= q * counts.sum(), few, xp.inf).min(0) for q in _CENTRAL_SHARES)
    return xp.clip(matmul(xp.broadcast_to(weights, n), values), low, high)
