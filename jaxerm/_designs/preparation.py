"""From a user's X to a design: centred for an intercept, and reduced to its row space if wide."""

import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.arithmetic import epsilon, matmul, norm
from jaxerm._core.tolerances import QR_ROUNDING_UNITS
from jaxerm._designs.base import Design
from jaxerm._designs.dense import Dense
from jaxerm._designs.form import Form
from jaxerm._designs.variables import Centered, RowSpace, Variables
from jaxerm._runtime.linalg import qr
from jaxerm._runtime.machine import Machine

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
    (n, size), machine = design.shape, design.form.machine
    # Householder QR keeps the digits of small columns only if the large ones come first.
    order = jnp.argsort(-design.column_max[: size - design.intercept])
    rows = design.take_columns(order)
    if not design.intercept:
        basis, matrix = _orthonormalize(rows, machine)
    else:
        # θ lies among the differences of the rows, so one dimension is spare. Taking the most
        # central row off, and putting it last, makes that one exactly zero.
        central = jnp.argmin(jnp.where(weights > 0, jnp.abs(rows).sum(1), jnp.inf))
        places = lax.iota(central.dtype, n)
        moved = jnp.where(places == n - 1, central, places + (places >= central))
        basis, differences = _orthonormalize(rows[moved] - rows[central], machine)
        matrix = jnp.zeros_like(differences).at[moved].set(differences)
        matrix = _with_ones(matrix + matmul(rows[central], basis))
    variables = RowSpace(jnp.zeros_like(basis).at[order].set(basis), design.variables)
    return Dense.of(matrix, weights, variables, design.form), variables


def _orthonormalize(rows: Array, machine: Machine) -> tuple[Array, Array]:
    """Return a basis of the rows as columns, and the rows in it, with zeros for spare dimensions.

    A row that repeats others leaves a direction in which all scores are rounding. Solvers rescale
    columns, so they would take it for a feature.
    """
    basis, triangle = qr(rows.T, machine)
    # Each is a bound on an entry's rounding. The first is the sharper if columns differ in size.
    sizes = jnp.minimum(matmul(norm(rows, axis=0), jnp.abs(basis)), norm(rows)[:, None])
    noise = jnp.abs(triangle.T) <= QR_ROUNDING_UNITS * epsilon(rows) * sizes
    return jnp.where(noise.all(0), 0, basis), jnp.where(noise, 0, triangle.T)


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
