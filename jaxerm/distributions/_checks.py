"""Checks of a distribution's fields, and of the losses and regularizers that are used with it."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxerm._core.arrays import to_array
from jaxerm._core.checks import finite, require, with_dtype
from jaxerm._fitting.alignment import aligned
from jaxerm._runtime.machine import refuse_oversized
from jaxerm.losses import Loss, Square
from jaxerm.losses._base import convexity_requirements
from jaxerm.regularizers import Regularizer
from jaxerm.regularizers._penalties import NoPenalty

if TYPE_CHECKING:
    from jaxerm.distributions._base import Distribution


def refuse_oversized_sample(n: int, d: int, dtype: Any) -> None:
    """Refuse a sample that would not fit in memory."""
    nbytes = n * (d + 1) * np.dtype(dtype).itemsize
    refuse_oversized(f"A sample of {n:,} rows and {d:,} features", nbytes, "Draw fewer rows.")


def require_trainable(loss: Loss, distribution: "Distribution") -> None:
    """Refuse a loss that serves evaluation only."""
    if not loss.trainable or not loss.convex:
        raise ValueError(f"{type(loss).__name__} cannot be minimised. Use a convex surrogate.")
    require(convexity_requirements(loss, getattr(distribution, "y", None)))


def aligned_regularizer(regularizer: Any, law: "Distribution", grid: bool) -> Any:
    """Put labelled strengths, weights and groups in the order of the features."""
    if not isinstance(regularizer, Regularizer):
        return regularizer
    # The loss matters to the alignment only if it has a batch axis, which it cannot have here.
    return aligned(law._frame(), Square(), regularizer, {}, {} if grid else None)[0]


def checked_regularizer(regularizer: Any, distribution: "Distribution") -> tuple[Regularizer, Any]:
    """Return one regularizer in the distribution's dtype, and whether it is valid if traced."""
    regularizer = NoPenalty() if regularizer is None else regularizer
    if not isinstance(regularizer, Regularizer):
        raise ValueError(
            f"regularizer must be a ball, a penalty or None, such as L2Ball(1.0), but it is "
            f"{regularizer!r}."
        )
    regularizer = with_dtype(regularizer, distribution._dtype)
    shapes = [(), (distribution.dimension,)] if regularizer.separable else [()]
    regularizer._check_shapes(distribution.dimension)
    for leaf in jax.tree.leaves(regularizer._unweighted()):
        if leaf.shape not in shapes:
            raise ValueError(
                f"The numbers of {type(regularizer).__name__} must have shape "
                f"{' or '.join(map(str, shapes))}, not {leaf.shape}. Use jax.vmap for a batch."
            )
    requirements = list(regularizer.requirements())
    for name, weights in regularizer._weight_fields().items():
        if weights is not None:
            require_shape(f"The penalty's {name}", weights, weights.shape[-1:])
            wanted = "finite for a distribution (leave out a feature instead of holding it at zero)"
            requirements.append(finite(f"the penalty's {name}", weights)._replace(wanted=wanted))
    return regularizer, require(requirements)


def require_shape(name: str, value: Any, *shapes: tuple[int, ...]) -> None:
    """Refuse a field whose shape is none of these."""
    if np.shape(value) not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must have shape {wanted}, but has shape {np.shape(value)}.")


def length_of(name: str, vector: Any, least: int = 1) -> int:
    """Return the length of a field that must be a vector."""
    shape = to_array(vector, name).shape
    if len(shape) != 1 or shape[0] < least:
        raise ValueError(
            f"{name} must be a vector with one entry per feature, at least {least}, but has "
            f"shape {shape}."
        )
    return shape[0]
