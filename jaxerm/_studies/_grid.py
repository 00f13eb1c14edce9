"""Running a study or a prediction for each of a grid of radii or strengths."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxerm._core.arrays import to_array
from jaxerm._core.checks import is_staged, is_traced
from jaxerm._runtime.chunks import split_marked, take
from jaxerm._runtime.machine import refuse_oversized
from jaxerm.distributions import Distribution
from jaxerm.distributions._checks import aligned_regularizer
from jaxerm.regularizers import Regularizer

_RESULT_BYTES = 2**13
"""About what the Python objects of one member's result take."""


def over_grid(
    function: Callable[[Any], Any], regularizer: Any, population: Distribution, nbytes: int = 0
) -> Any:
    """Call a function of one regularizer, or stack its results along the regularizer's grid.

    As in `sweep`, the first axis of a radius, a strength or a matrix of weights is the grid's, and
    a length of 1 is shared by all members. The arrays of each member's result take `nbytes`.
    """
    if not isinstance(regularizer, Regularizer):
        return function(regularizer)
    regularizer = aligned_regularizer(regularizer, population, grid=True)
    numbers = regularizer.map_numbers(lambda number: to_array(number, type(regularizer).__name__))
    weights = numbers._weight_fields()
    strengths = numbers._unweighted().map_numbers(lambda a: a[:, 0] if a.shape[1:] == (1,) else a)
    marks = strengths.map_numbers(lambda a: a.ndim > 0)
    marks = marks.replace(**jax.tree.map(lambda a: a.ndim > 1, weights))
    grids, merge = split_marked(strengths.replace(**weights), marks)
    if not grids:
        return function(regularizer)
    if len(lengths := {len(grid) for grid in grids} - {1} or {1}) > 1 or 0 in lengths:
        raise ValueError(f"A grid must have one positive length, but has {sorted(lengths)}.")
    (size,) = lengths
    refuse_oversized(
        f"A grid of {size:,} members", size * (nbytes + _RESULT_BYTES), "Use a coarser grid."
    )
    grids = [grid if len(grid) == size else grid.repeat(size, axis=0) for grid in grids]
    # The strength that labels the members: of several, the one that varies most.
    labels = [a.reshape(len(a), -1).min(1) if a.ndim else a for a in jax.tree.leaves(strengths)]
    variety = [a.size if is_traced(a) else len(np.unique(a)) for a in labels]

    def member(values: list[Any]) -> Any:
        result = function(own := merge(values))
        label = jax.tree.leaves(own._unweighted())[np.argmax(variety)].min()
        return result.replace(grid=label.astype(result.optimum.dtype))

    if is_staged(grids):
        return jax.vmap(member)(grids)
    return stack([member(take(grids, i)) for i in range(size)])


def stack(results: list[Any]) -> Any:
    """Stack results along a new first axis, keeping the notes of all."""
    if hasattr(results[0], "notes"):
        notes = tuple(dict.fromkeys(note for result in results for note in result.notes))
        results = [result.replace(notes=notes) for result in results]
    if is_traced(results):
        return jax.tree.map(lambda *values: jnp.stack(values), *results)
    return jax.device_put(jax.tree.map(lambda *values: np.stack(values), *results))
