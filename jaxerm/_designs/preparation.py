"""From a user's X to a design: centred for an intercept, and reduced to its row space if wide."""

import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.arithmetic import matmul
from jaxerm._designs.base import Design
from jaxerm._designs.dense import Dense
from jaxerm._designs.form import Form
from jaxerm._designs.variables import Centered, RowSpace, Variables
from jaxerm._runtime.linalg import qr

_FAR_OUTLIER = 16
"""An entry this many mean deviations from the mean is left out of the centre."""
_ROWS_FOR_CENTRE = 2048


def prepare(X: Array, weights: Array, intercept: bool, form: Form) -> Design:
    """Build a design. The weights sum to one, and need only resemble those of the problem."""
    variables = Variables()
    if intercept:
        variables = Centered(centre := trimmed_centre(lax.stop_gradient(X), weights))
        X = _with_ones(X - centre)
    design = Dense.of(X, weights, variables, form)
    return in_row_space(design, weights)[0] if form.row_space else design


def in_row_space(design: Design, weights: Array) -> tuple[Design, RowSpace]:
    """Write θ in a basis of the row space, which has n dimensions rather than d."""
    d = design.shape[1] - design.intercept
    # Householder QR keeps the digits of small columns only if the large ones come first.
    order = jnp.argsort(-design.column_max[:d])
    basis, triangle = qr(design.take_columns(order).T, design.form.machine)
    variables = RowSpace(jnp.zeros_like(basis).at[order].set(basis), design.variables)
    matrix = _with_ones(triangle.T) if design.intercept else triangle.T
    return Dense.of(matrix, weights, variables, design.form), variables


def _with_ones(matrix: Array) -> Array:
    return lax.pad(matrix, jnp.ones((), matrix.dtype), [(0, 0, 0), (0, 1, 0)])


def trimmed_centre(values: Array, weights: Array) -> Array:
    """Average over the rows, leaving out far outliers: their mean would round the others away.

    The second pass removes a constant exactly. Any point amid the data serves as a centre, so a
    few thousand rows are enough if all count alike.
    """
    if weights.ndim == 0 and len(values) >= 2 * _ROWS_FOR_CENTRE:
        values = values[:: len(values) // _ROWS_FOR_CENTRE]
        weights = jnp.full_like(weights, 1 / len(values))
    weights = jnp.broadcast_to(lax.stop_gradient(weights), values.shape[0])
    rough = matmul(weights, values)
    distance = jnp.abs(values - rough)
    spread = matmul(weights, distance)
    kept = ~(distance > _FAR_OUTLIER * spread)
    # A mean that outliers made is no pivot: subtracting it would round the others away.
    pivot = jnp.where(jnp.abs(rough) > spread, rough, 0)
    moment, mass = jnp.where(kept, values - pivot, 0), kept.astype(values.dtype)
    return pivot + matmul(weights, moment) / matmul(weights, mass)
